// Gives a compiler templates to instantiate and optimise.
#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <vector>

template <typename Key> std::string tally(std::vector<Key> keys) {
    std::stable_sort(keys.begin(), keys.end());
    std::map<Key, int> counts;
    for (const Key &key : keys) counts[key]++;
    std::ostringstream out;
    for (const auto &[key, count] : counts) out << key << ' ' << count << '\n';
    return out.str();
}

template std::string tally(std::vector<int>);
template std::string tally(std::vector<std::string>);
