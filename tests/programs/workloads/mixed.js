// Parses, matches, sorts and recurses, for about as many seconds as the argument says.
const fibonacci = (n) => (n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2));

for (let round = 0; round < process.argv[2] * 80; round++) {
  const rows = Array.from({ length: 3000 }, (_, n) => ({ id: n, name: `row ${(n * 7919) % 1000}`, tags: [n, [n / 3]] }));
  const text = JSON.stringify(rows);
  JSON.parse(text).sort((a, b) => (a.name < b.name ? -1 : 1));
  text.replace(/\d+/g, (found) => found.length);
  fibonacci(26);
}
