// A virtual call, a template and a frame with a destructor to run.
#include <memory>

#include "pace.h"

namespace shapes {

template <typename Number> FRAME void integrate(Number) { BURN(); }

struct Shape {
    virtual ~Shape() = default;
    virtual void area() const = 0;
};

struct Circle : Shape {
    FRAME void area() const override { integrate(1.0); }
};

struct Guard {
    ~Guard() { __asm__ volatile("nop"); }
};

FRAME void measure(const Shape &shape) {
    Guard guard;
    shape.area();
}

}  // namespace shapes

int main() {
    auto circle = std::make_unique<shapes::Circle>();
    while (running()) shapes::measure(*circle);
    _exit(0);
}
