/* The operators of formulas, which give dimensions, domains, grids and a program's integers. */

#include <stdbool.h>
#include <stdint.h>

/* A formula may compare a value with itself, or with a number that its type settles. */
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"

__extension__ typedef __int128 krn_wide;
__extension__ typedef unsigned __int128 krn_unsigned_wide;

#define KRN_WIDE(high, low) ((krn_wide)((krn_unsigned_wide)(high) << 64 | (low)))
#define KRN_HIGHEST KRN_WIDE(INT64_MAX, UINT64_MAX)
#define KRN_LOWEST KRN_WIDE(INT64_MIN, 0)

/* Exact operators. A result that does not fit becomes the nearest that does. */

static inline bool krn_fits(krn_wide a) { return a == (int64_t)a; }
static inline krn_wide krn_min(krn_wide a, krn_wide b) { return a < b ? a : b; }
static inline krn_wide krn_max(krn_wide a, krn_wide b) { return a > b ? a : b; }
static inline krn_wide krn_shl(krn_wide a, krn_wide b) { return (krn_wide)((krn_unsigned_wide)a << b); }

static inline krn_wide krn_add(krn_wide a, krn_wide b) {
    krn_wide sum;
    return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? KRN_LOWEST : KRN_HIGHEST) : sum;
}

static inline krn_wide krn_sub(krn_wide a, krn_wide b) {
    krn_wide difference;
    return __builtin_sub_overflow(a, b, &difference) ? (a < 0 ? KRN_LOWEST : KRN_HIGHEST) : difference;
}

static inline krn_wide krn_mul(krn_wide a, krn_wide b) {
    if ((krn_fits(a) && krn_fits(b)) || !a || !b) return a * b;
    const krn_unsigned_wide first = a < 0 ? -(krn_unsigned_wide)a : (krn_unsigned_wide)a;
    const krn_unsigned_wide second = b < 0 ? -(krn_unsigned_wide)b : (krn_unsigned_wide)b;
    if (first <= (krn_unsigned_wide)KRN_HIGHEST / second) return a * b;
    return (a < 0) != (b < 0) ? KRN_LOWEST : KRN_HIGHEST;
}

static inline krn_wide krn_div(krn_wide a, krn_wide b) {
    if (b == 0 || b == -1) return b ? krn_sub(0, a) : 0;
    const krn_wide quotient = krn_fits(a) && krn_fits(b) ? (int64_t)a / (int64_t)b : a / b;
    return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

static inline krn_wide krn_mod(krn_wide a, krn_wide b) {
    if (b == 0 || b == -1) return 0;
    const krn_wide rest = krn_fits(a) && krn_fits(b) ? (int64_t)a % (int64_t)b : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline int64_t krn_bit_length(krn_wide a) {
    const uint64_t high = (uint64_t)(a >> 64);
    return high ? 128 - __builtin_clzll(high) : a ? 64 - __builtin_clzll((uint64_t)a) : 0;
}

/* For sizes, which must not wrap. */
static inline int64_t krn_clamped(krn_wide a) { return (int64_t)krn_max(INT64_MIN, krn_min(a, INT64_MAX)); }

/* The language's operators, which wrap. */

enum {
    KRN_CAST, KRN_ADD, KRN_SUB, KRN_MUL, KRN_DIV, KRN_MOD, KRN_NEG, KRN_ABS, KRN_MIN, KRN_MAX, KRN_AND, KRN_OR, KRN_XOR,
    KRN_NOT, KRN_SHL, KRN_SHR, KRN_POPCOUNT, KRN_CLZ, KRN_MULHI, KRN_EQ, KRN_NE, KRN_LT, KRN_LE, KRN_GT, KRN_GE
};
/* The number of bits, negative for a signed type. */
enum {
    KRN_BOOL = 1, KRN_U8 = 8, KRN_U16 = 16, KRN_U32 = 32, KRN_U64 = 64,
    KRN_I8 = -8, KRN_I16 = -16, KRN_I32 = -32, KRN_I64 = -64
};

static inline krn_wide krn_unwrapped(int op, int bits, krn_wide a, krn_wide b) {
    const krn_unsigned_wide product = (krn_unsigned_wide)a * (krn_unsigned_wide)b;
    const uint64_t pattern = (uint64_t)a & UINT64_MAX >> (64 - bits);
    const int count = b >= 0 && b < bits ? (int)b : bits;
    switch (op) {
    case KRN_ADD: return a + b;
    case KRN_SUB: return a - b;
    case KRN_MUL: return (krn_wide)product;
    case KRN_DIV: return krn_div(a, b);
    case KRN_MOD: return krn_mod(a, b);
    case KRN_NEG: return -a;
    case KRN_ABS: return a < 0 ? -a : a;
    case KRN_MIN: return krn_min(a, b);
    case KRN_MAX: return krn_max(a, b);
    case KRN_AND: return a & b;
    case KRN_OR: return a | b;
    case KRN_XOR: return a ^ b;
    case KRN_NOT: return ~a;
    case KRN_SHL: return krn_shl(a, count);
    case KRN_SHR: return a >> count;
    case KRN_POPCOUNT: return __builtin_popcountll(pattern);
    case KRN_CLZ: return bits - krn_bit_length(pattern);
    case KRN_MULHI: return (krn_wide)(product >> bits);
    case KRN_EQ: return a == b;
    case KRN_NE: return a != b;
    case KRN_LT: return a < b;
    case KRN_LE: return a <= b;
    case KRN_GT: return a > b;
    case KRN_GE: return a >= b;
    default: return a;
    }
}

static inline krn_wide krn_typed(int op, int type, krn_wide a, krn_wide b) {
    const int bits = type < 0 ? -type : type;
    const uint64_t high = (uint64_t)krn_unwrapped(op, bits, a, b) << (64 - bits);
    return type < 0 ? (krn_wide)((int64_t)high >> (64 - bits)) : (krn_wide)(high >> (64 - bits));
}
