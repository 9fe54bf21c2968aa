// Vector types and helpers for the widest registers of the machine that compiles them.
// kernels/portable.py says what each operation computes. PAGE and BFLOAT16 come from the command line.
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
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
INLINE vec all(float value) { return (vec){0} + value; }

#if defined(__AVX512F__)
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float largest(vec x) { return _mm512_reduce_max_ps(x); }
INLINE float summed(vec x) { return _mm512_reduce_add_ps(x); }
#else
INLINE vec larger(vec a, vec b) { return either(a > b, a, b); }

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
#endif

// For x <= 0, to float32's precision: 2^n times a series in the remainder. It gives 0 far below, and keeps NaN.
INLINE vec exponential(vec x) {
    vec n = (x * 1.44269504f + 12582912.f) - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return (vec)((ivec)(series * (vec)((__builtin_convertvector(n, ivec) + 127) << 23)) & ~(x < -87.f));
}

// `real` is what tensors hold. Sums are always float32. Products take 32-bit words, which hold one float32 or two
// bfloat16 numbers, so one loop serves both.
#if !BFLOAT16
typedef float real;
enum { PER_WORD = 1 };
INLINE float wide(real x) { return x; }
INLINE real narrow(float x) { return x; }
INLINE vec load(const real *from) { return AT(from); }
INLINE void put(real *to, vec x) { AT(to) = x; }
INLINE vec words_of(const real *first, const real *second) { return AT(first); }
INLINE vec multiply_add(vec sums, const real *word, vec words) { return sums + *word * words; }
INLINE vec exponential_for_real(vec x) { return exponential(x); }
#elif !defined(__AVX512BF16__)
#error "this processor has no bfloat16 instructions"
#else
typedef uint16_t real;
typedef union { float value; uint32_t bits; } Bits;
enum { PER_WORD = 2 };
INLINE float wide(real x) { return (Bits){.bits = (uint32_t)x << 16}.value; }

INLINE real narrow(float x) {
    uint32_t bits = (Bits){x}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and a tie to the even one
}

INLINE __m256i lanes_at(const real *from) { return _mm256_loadu_si256((const __m256i *)from); }
INLINE vec load(const real *from) { return (vec)((uvec)_mm512_cvtepu16_epi32(lanes_at(from)) << 16); }
INLINE void put(real *to, vec x) { _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x)); }

// Each lane's word has that lane's number from both rows.
INLINE vec words_of(const real *first, const real *second) {
    uvec picks = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (32 << 16);
    return (vec)_mm512_permutex2var_epi16(_mm512_castsi256_si512(lanes_at(first)), (__m512i)picks,
                                          _mm512_castsi256_si512(lanes_at(second)));
}

INLINE vec multiply_add(vec sums, const real *word, vec words) {
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    return _mm512_dpbf16_ps(sums, (__m512bh)words, (__m512bh)_mm512_set1_epi32(bits));
}

// As `exponential`, within 6e-5, which rounding to bfloat16 hides.
INLINE vec exponential_for_real(vec x) {
    vec power = larger(all(-200), x * 1.44269504f), n = _mm512_roundscale_ps(power, 0), r = power - n;
    return _mm512_scalef_ps(1 + r * (0.69314718f + r * (0.24022651f + r * (0.05550411f + r * 0.00961813f))), n);
}
#endif
