// Enough of CUDA for a product on matrix units to run on the host, from the PTX manual's account of each instruction.
// Each thread is a fibre. A warp runs on for as long as it can, and a copy lands as late as it may, so that races show.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

#define VECTORS(name, T) \
    struct name##2 { T x, y; }; inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    struct name##4 { T x, y, z, w; }; inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float) VECTORS(double, double)
template <class A, class B> auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> auto max(A a, B b) { return a < b ? +b : +a; }
template <class To, class From> To as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(unsigned a) { return as<float>(a); }
inline unsigned __float_as_uint(float a) { return as<unsigned>(a); }
inline double __longlong_as_double(long long a) { return as<double>(a); }
inline long long __double_as_longlong(double a) { return as<long long>(a); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __clz(unsigned a) { return a ? __builtin_clz(a) : 32; }
template <class T, class V> T atomicAdd(T* at, V value) { T old = *at; *at += value; return old; }
template <class T, class V> T atomicMin(T* at, V value) { T old = *at; *at = min(old, value); return old; }
template <class T, class V> T atomicMax(T* at, V value) { T old = *at; *at = max(old, value); return old; }
template <class T, class V> T atomicExch(T* at, V value) { T old = *at; *at = value; return old; }
template <class T, class V, class W> T atomicCAS(T* at, V was, W value) { T old = *at; if (old == was) *at = value; return old; }
inline void __threadfence() {}

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
alignas(1024) static uint4 krn_dynamic[(228 << 10) / 16];

namespace sim {
// Addresses of local memory count from here, so that its arrays are not aligned by luck.
static char* const local = (char*)krn_dynamic - (1 << 17) - 48;
struct Copy { char* to; const char* from; unsigned size, present, group; };
struct Thread {
    unsigned mask;  // of the threads that it waits for in its warp
    ucontext_t context;
    int waits;  // 1 for its warp, 2 for its block, 3 for good
    const void* given[3];
    Copy copies[512];
    unsigned first_copy, last_copy, copy_groups, groups;
    bool is_fenced;
    struct { unsigned group; const char* at; char seen[16]; } reads[256];
    unsigned first_read, last_read;
};
static Thread threads[1024];
static ucontext_t scheduler;
static const unsigned long long* buffers;  // the begin and end of each, and then zeros
static const char* failure;

inline Thread& self() { return threads[threadIdx.x]; }
inline void wait(int how) { self().waits = how; swapcontext(&self().context, &scheduler); }
inline void require(bool holds, const char* otherwise) { if (!holds && !failure) failure = otherwise; }

// Runs `work` once, with all that the threads of a warp's `mask` have given.
template <class F> void together(const void* a, const void* b, const void* c, F work, unsigned mask = ~0u) {
    Thread* warp = threads + threadIdx.x / 32 * 32;
    self().given[0] = a, self().given[1] = b, self().given[2] = c, self().mask = mask;
    int waiting = 0;
    for (int lane = 0; lane < 32; ++lane) waiting += warp[lane].waits == 1 && warp[lane].mask == mask;
    if (waiting < __builtin_popcount(mask) - 1) return wait(1);
    work([=](int lane, int number) { return (void*)warp[lane].given[number]; });
    for (int lane = 0; lane < 32; ++lane) if (mask >> lane & 1) warp[lane].waits = 0;
}

template <class T> T shuffle(T value, unsigned from, unsigned mask = ~0u) {
    T result;
    together(&value, &from, &result, [=](auto of) {
        for (int lane = 0; lane < 32; ++lane) if (mask >> lane & 1) *(T*)of(lane, 2) = *(T*)of(*(unsigned*)of(lane, 1), 0);
    }, mask);
    return result;
}

inline bool everywhere(bool holds) {
    for (int distance = 1; distance < 32; distance *= 2) holds &= shuffle(holds, threadIdx.x % 32 ^ distance);
    return holds;
}

inline void copy(unsigned to, unsigned long long from, unsigned size, unsigned present) {
    bool is_inside = !present;
    for (auto own = buffers; own[1]; own += 2) is_inside |= own[0] <= from && from + present <= own[1];
    require(is_inside, "a copy leaves its buffer");
    require(to % size == 0 && from % size == 0 && present <= size, "a copy is not aligned");
    memset(local + to, 0xff, size);
    self().copies[self().last_copy++ % 512] = {local + to, (char*)from, size, is_inside * present, self().copy_groups};
}

inline void await_copies(unsigned pending, bool fenced) {
    for (Thread& own = self(); own.first_copy < own.last_copy; ++own.first_copy) {
        const Copy& each = own.copies[own.first_copy % 512];
        if (each.group + pending >= own.copy_groups) break;
        memset(each.to, 0, each.size);
        memcpy(each.to, each.from, each.present);
    }
    self().is_fenced = fenced;
}

inline void load_fragment(unsigned* words, unsigned row, bool transposed) {
    require(row % 16 == 0, "a fragment's row is not aligned");
    together(words, local + row, 0, [=](auto of) {
        for (int square = 0; square < 4; ++square) {
            unsigned banks = 0;
            for (int lane = 0; lane < 32; ++lane) {
                auto at = [&](int r, int c) { return (unsigned)((unsigned short*)of(8 * square + r, 1))[c]; };
                const int g = lane / 4, t = lane % 4 * 2;
                ((unsigned*)of(lane, 0))[square] = transposed ? at(t, g) | at(t + 1, g) << 16 : at(g, t) | at(g, t + 1) << 16;
                banks |= 1 << (size_t)of(8 * square + g, 1) / 16 % 8;
            }
            require(banks == 255, "a fragment has bank conflicts");
        }
    });
}

struct bf16 { unsigned short bits; operator double() const { return as<float>((unsigned)bits << 16); } };
using f16 = _Float16;
using i8 = signed char;
using u8 = unsigned char;
using f64 = double;

template <class A, class B> void add(double& sum, const A* a, const B* b, int count) {
    for (int k = 0; k < count; ++k) sum = fma(a[k], b[k], sum);
}
template <class S, class A, class B> void add(S& sum, const A* a, const B* b, int count) {
    for (int k = 0; k < count; ++k) sum = (unsigned)sum + a[k] * b[k];
}
template <class A, class B> void add(float& sum, const A* a, const B* b, int count) {
    const int least = __is_same(A, f16) ? -14 : -126;
    for (int first = 0; first < count; first += TERMS) {
        double plain = sum;
        int top = sum != 0 && isfinite(sum) ? max(ilogb(sum), -126) : -133;
        for (int k = first; k < first + TERMS; ++k) {
            const double x = a[k], y = b[k];
            plain += x * y;
            if (x * y != 0 && isfinite(x * y)) top = max(top, max(ilogb(x), least) + max(ilogb(y), least));
        }
        double whole = trunc(ldexp((double)sum, FRACTION_BITS - top));
        for (int k = first; k < first + TERMS; ++k) whole += trunc(ldexp((double)a[k] * (double)b[k], FRACTION_BITS - top));
        const double exact = ldexp(whole, top - FRACTION_BITS);
        sum = isfinite(plain) ? exact : plain;
        if (isfinite(plain) && fabs(sum) > fabs(exact) && fabs(exact) < 0x1p128) sum = nextafterf(sum, 0);
    }
}

template <class A, class B, class S> void multiply(S* sums, const void* a, const void* b) {
    together(sums, a, b, [](auto of) {
        const int each = sizeof(A) == 8 ? 1 : 4 / sizeof(A), steps = 8 * each;  // in a register, and in all
        A rows[16][steps];
        B columns[8][steps];
        for (int lane = 0; lane < 32; ++lane) {
            for (int at = 0; at < 4 * each; ++at) {
                const int word = at / each, step = lane % 4 * each + at % each;
                memcpy(&rows[lane / 4 + word % 2 * 8][word / 2 * steps / 2 + step], (A*)of(lane, 1) + at, sizeof(A));
                if (word < 2) memcpy(&columns[lane / 4][word * steps / 2 + step], (B*)of(lane, 2) + at, sizeof(B));
            }
        }
        for (int lane = 0; lane < 32; ++lane) {
            for (int at = 0; at < 4; ++at) add(((S*)of(lane, 0))[at], rows[lane / 4 + at / 2 * 8], columns[lane % 4 * 2 + at % 2], steps);
        }
    });
}

template <class T> const char* element(unsigned long long descriptor, bool turned, int place, int step) {
    require(descriptor >> 62 == 1, "a descriptor has another swizzle");
    const unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
    const unsigned stride = (descriptor >> 32 & 0x3fff) << 4, size = sizeof(T);
    const unsigned at = (1 << 17) + (start - (1 << 17)) % (1 << 18) + (turned
        ? place / 64 * leading + place % 64 * size + step / 8 * stride + step % 8 * 128
        : place / 8 * stride + place % 8 * 128 + step * size);
    return local + (at ^ (at >> 7 & 7) << 4);
}

template <class A, class B, class S>
void multiply_group(S* sums, unsigned long long a, unsigned long long b, int width, bool turned_a, bool turned_b) {
    const int steps = 32 / sizeof(A), warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    require(self().is_fenced, "a warpgroup reads without a fence");
    for (int at = 0; at < width / 2; ++at) {
        const int row = 16 * warp + lane / 4 + at / 2 % 2 * 8, column = at / 4 * 8 + lane % 4 * 2 + at % 2;
        A x[steps];
        B y[steps];
        for (int k = 0; k < steps; ++k) {
            memcpy(x + k, element<A>(a, turned_a, row, k), sizeof(A));
            memcpy(y + k, element<B>(b, turned_b, column, k), sizeof(B));
        }
        add(sums[at], x, y, steps);
    }
    auto& read = self().reads[self().last_read++ % 256];
    read = {self().groups, element<B>(b, turned_b, threadIdx.x % width / 8 * 8, 0)};
    memcpy(read.seen, read.at, 16);
}

inline void await_group(unsigned pending) {
    for (Thread& own = self(); own.first_read < own.last_read; ++own.first_read) {
        const auto& read = own.reads[own.first_read % 256];
        if (read.group + pending >= own.groups) break;
        require(!memcmp(read.seen, read.at, 16), "a buffer changes while a warpgroup may still read it");
    }
}

static void (*body)(const char*);
static const char* parameters;
template <class T> T take(const char*& from) { T value; memcpy(&value, from, sizeof value); from += sizeof value; return value; }
struct Call { template <class F, class... T> Call(F function, T... values) { function(values...); } };
template <class... T> void call(void (*function)(T...), const char* from) { Call{function, take<T>(from)...}; }

inline const char* launch(void (*entry)(const char*), int blocks, int count, const char* given, const unsigned long long* all) {
    static char stacks[1024][32 << 10];
    body = entry, parameters = given, buffers = all, failure = 0, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) {
        memset(krn_dynamic, 0xff, sizeof krn_dynamic);
        for (int number = 0; number < count; ++number) {
            Thread& own = threads[number];
            own.waits = own.first_copy = own.last_copy = own.copy_groups = own.groups = own.first_read = own.last_read = 0;
            getcontext(&own.context);
            own.context.uc_stack = {stacks[number], 0, sizeof stacks[number]};
            makecontext(&own.context, [] { body(parameters); wait(3); }, 0);
        }
        for (bool goes_on = true; goes_on;) {
            for (int number = 0; number < count; ++number) {
                if (threads[threadIdx.x = number].waits) continue;
                swapcontext(&scheduler, &threads[number].context);
                number = number / 32 * 32 - 1;
            }
            goes_on = false;
            for (int number = 0; number < count; ++number) {
                require(threads[number].waits != 1, "a warp has parted");
                if (threads[number].waits == 2) threads[number].waits = 0, goes_on = true;
            }
        }
    }
    return failure;
}
}  // namespace sim

inline void __syncthreads() { sim::wait(2); }
inline size_t __cvta_generic_to_global(const void* at) { return (size_t)at; }
inline size_t __cvta_generic_to_shared(const void* at) { return (char*)at - sim::local; }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
    return sim::shuffle(value, threadIdx.x % 32 - (threadIdx.x % 32 >= distance) * distance);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return sim::shuffle(value, threadIdx.x % 32 ^ bits, mask);
}
inline void __syncwarp(unsigned mask = ~0u) { sim::shuffle(0, threadIdx.x % 32, mask); }
// Where a warp may have parted, each thread is taken to be alone.
inline unsigned __activemask() { return 1u << threadIdx.x % 32; }
template <class T> T __shfl_sync(unsigned, T value, unsigned) { return value; }
inline bool __all_sync(unsigned, bool holds) { return holds; }
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at) result |= (((unsigned long long)b << 32 | a) >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at;
    return result;
}
