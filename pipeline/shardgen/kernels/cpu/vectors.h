// Vector types and helpers for the widest registers of the machine that compiles them.
#include <float.h>
#include <math.h>
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, ACROSS = 4 };  // ACROSS vectors by ROWS, and their inputs, fill the registers
#elif defined(__aarch64__)
enum { LANES = 4, ACROSS = 4 };
#else
enum { LANES = 8, ACROSS = 2 };
#endif
enum { ROWS = 6, PANEL = LANES * ACROSS, DEPTH = 768, ROW_BLOCK = 32 * ROWS, CHUNK = 8 * PAGE, LINE = 16 };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)
// Calls with a constant count, so that the callee's loops unroll into registers.
#define CASE(count, call, ...) case count: call(count, __VA_ARGS__); break;
#define UP_TO_ROWS(count, ...) switch (count) { CASE(1, __VA_ARGS__) CASE(2, __VA_ARGS__) CASE(3, __VA_ARGS__) \
                                                CASE(4, __VA_ARGS__) CASE(5, __VA_ARGS__) CASE(6, __VA_ARGS__) }

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }

INLINE vec either(ivec condition, vec a, vec b) { return (vec)(((ivec)a & condition) | ((ivec)b & ~condition)); }
INLINE vec larger(vec a, vec b) { return either(a > b, a, b); }
INLINE vec all(float value) { return (vec){0} + value; }

INLINE float largest(vec x) {
    float best = x[0];
    for (int lane = 1; lane < LANES; lane++) best = x[lane] > best ? x[lane] : best;
    return best;
}

INLINE float summed(vec x) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

// For x <= 0, to float32's precision: 2^n times a series in the remainder. It gives 0 far below, and keeps NaN.
INLINE vec exponential(vec x) {
    vec n = (x * 1.44269504f + 12582912.f) - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return (vec)((ivec)(series * (vec)((__builtin_convertvector(n, ivec) + 127) << 23)) & ~(x < -87.f));
}
