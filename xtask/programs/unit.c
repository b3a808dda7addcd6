// A compilation unit with a thousand functions and no global name, so that it can be linked any number of times.

static inline unsigned mix(unsigned state, unsigned key) { return (state ^ key) * 2654435761u + (state >> 7); }

static inline unsigned stir(unsigned state, unsigned key) { return mix(mix(state, key), key + 1); }

#define FUNCTION(n) \
    __attribute__((noipa, used)) static unsigned function_##n(unsigned state) { \
        for (unsigned turn = 0; turn < 100000; turn++) state = stir(state, n + turn); \
        return state; \
    }
#define TEN(M, n) M(n##0) M(n##1) M(n##2) M(n##3) M(n##4) M(n##5) M(n##6) M(n##7) M(n##8) M(n##9)
#define HUNDRED(M, n) \
    TEN(M, n##0) TEN(M, n##1) TEN(M, n##2) TEN(M, n##3) TEN(M, n##4) \
    TEN(M, n##5) TEN(M, n##6) TEN(M, n##7) TEN(M, n##8) TEN(M, n##9)

HUNDRED(FUNCTION, 10) HUNDRED(FUNCTION, 11) HUNDRED(FUNCTION, 12) HUNDRED(FUNCTION, 13) HUNDRED(FUNCTION, 14)
HUNDRED(FUNCTION, 15) HUNDRED(FUNCTION, 16) HUNDRED(FUNCTION, 17) HUNDRED(FUNCTION, 18) HUNDRED(FUNCTION, 19)

#define CALL(n) state = function_##n(state);

static unsigned call_ten(unsigned state) {
    TEN(CALL, 100)
    return state;
}

__attribute__((used, section("units"))) static unsigned (*const entry)(unsigned) = call_ten;
