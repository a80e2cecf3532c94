/* The language's integer arithmetic, for dimensions and domains. A u64 travels as its bits. */

enum {
    KRN_CAST, KRN_ADD, KRN_SUB, KRN_MUL, KRN_DIV, KRN_MOD, KRN_NEG, KRN_ABS, KRN_MIN, KRN_MAX, KRN_AND, KRN_OR, KRN_XOR,
    KRN_NOT, KRN_SHL, KRN_SHR, KRN_POPCOUNT, KRN_CLZ, KRN_MULHI, KRN_EQ, KRN_NE, KRN_LT, KRN_LE, KRN_GT, KRN_GE
};
/* The number of bits, negative for a signed type. */
enum {
    KRN_BOOL = 1, KRN_U8 = 8, KRN_U16 = 16, KRN_U32 = 32, KRN_U64 = 64,
    KRN_I8 = -8, KRN_I16 = -16, KRN_I32 = -32, KRN_I64 = -64
};

__extension__ typedef __int128 krn_wide;
__extension__ typedef unsigned __int128 krn_unsigned_wide;

static inline krn_wide krn_exactly(int op, int bits, krn_wide a, krn_wide b) {
    const krn_unsigned_wide product = (krn_unsigned_wide)a * (krn_unsigned_wide)b;
    const krn_wide quotient = b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
    const uint64_t pattern = (uint64_t)a & UINT64_MAX >> (64 - bits);
    const int count = b >= 0 && b < bits ? (int)b : bits;
    switch (op) {
    case KRN_ADD: return a + b;
    case KRN_SUB: return a - b;
    case KRN_MUL: return (krn_wide)product;
    case KRN_DIV: return quotient;
    case KRN_MOD: return b ? a - quotient * b : 0;
    case KRN_NEG: return -a;
    case KRN_ABS: return a < 0 ? -a : a;
    case KRN_MIN: return a < b ? a : b;
    case KRN_MAX: return a > b ? a : b;
    case KRN_AND: return a & b;
    case KRN_OR: return a | b;
    case KRN_XOR: return a ^ b;
    case KRN_NOT: return ~a;
    case KRN_SHL: return (krn_wide)((krn_unsigned_wide)a << count);
    case KRN_SHR: return a >> count;
    case KRN_POPCOUNT: return __builtin_popcountll(pattern);
    case KRN_CLZ: return pattern ? __builtin_clzll(pattern) - (64 - bits) : bits;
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

static inline int64_t krn_fold(int op, int type, int64_t a, int64_t b) {
    const int bits = type < 0 ? -type : type;
    const krn_wide first = type == KRN_U64 ? (krn_wide)(uint64_t)a : a;
    const krn_wide second = type == KRN_U64 ? (krn_wide)(uint64_t)b : b;
    const uint64_t high = (uint64_t)krn_exactly(op, bits, first, second) << (64 - bits);
    return type < 0 ? (int64_t)high >> (64 - bits) : (int64_t)(high >> (64 - bits));
}

/* For sizes, which must not wrap: a result that does not fit becomes the greatest that does. */
static inline int64_t krn_size(int op, int64_t a, int64_t b) {
    const krn_wide exact = krn_exactly(op, 64, a, b);
    return exact > INT64_MAX || exact < INT64_MIN ? INT64_MAX : (int64_t)exact;
}
