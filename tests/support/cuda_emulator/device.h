// CUDA's language on one CPU thread. A block's threads are coroutines that yield at barriers.
// The `ptx_` functions follow NVIDIA's PTX manual, and replace those of kernels/gpu/ptx.py.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define VECTORS(T, name)                                                \
  struct alignas(8) name##2 { T x, y; };                                \
  struct alignas(16) name##4 { T x, y, z, w; };                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(unsigned, uint)
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }

struct Place { unsigned x, y, z; };
static Place threadIdx, blockIdx;

namespace emulator {
struct Barrier { unsigned alive, arrived, round; };
struct Thread { jmp_buf state; bool started, done; };
static Thread threads[1024];
static Barrier block, warps[32];
static jmp_buf scheduler;
static unsigned current;
static void (*kernel)(void**);
static void** arguments;
static unsigned words[1024][6];
// An asynchronous copy happens as late as it may, so that a missing wait shows.
struct Copy { void* to; const void* from; unsigned group; };
static struct { Copy waiting[64]; unsigned count, groups; } copies[1024];

static void yield() { if (!_setjmp(threads[current].state)) _longjmp(scheduler, 1); }
static void release(Barrier& b) { if (b.arrived == b.alive) b.arrived = 0, b.round++; }
static void wait(Barrier& b) {
  unsigned round = b.round;
  for (b.arrived++, release(b); b.round == round;) yield();
}
static void work() {
  for (;; yield()) {
    copies[current].count = 0, kernel(arguments);
    threads[current].done = true;
    block.alive--, release(block), warps[current / 32].alive--, release(warps[current / 32]);
  }
}
__attribute__((noinline)) static void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.state, 1);
  static ucontext_t context;
  thread.started = true, getcontext(&context);
  context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
  makecontext(&context, work, 0), setcontext(&context);
}
static Place place(unsigned n, unsigned* size) {
  return {n % size[0], n / size[0] % size[1], n / size[0] / size[1]};
}
static bool launch(void (*function)(void**), unsigned* grid, unsigned* size, void** given) {
  kernel = function, arguments = given;
  unsigned count = size[0] * size[1] * size[2];
  for (unsigned b = 0; b < grid[0] * grid[1] * grid[2]; b++) {
    blockIdx = place(b, grid), block.alive = count;
    for (unsigned t = 0; t < count; t++) threads[t].done = false, warps[t / 32].alive++;
    // Every other block runs its threads backwards, so that no order hides a missing barrier.
    for (unsigned turn = 0; block.alive; turn++) {
      current = b % 2 ? count - 1 - turn % count : turn % count;
      if (!threads[current].done) threadIdx = place(current, size), resume(threads[current]);
    }
  }
  return true;
}
static float from_lane(float value, unsigned lane) {
  unsigned first = current / 32 * 32;
  words[current][0] = *(unsigned*)&value, wait(warps[first / 32]);
  value = *(float*)&words[first + lane][0], wait(warps[first / 32]);
  return value;
}

// A small float with E bits of exponent and M of mantissa, whose largest finite code is TOP.
template <int E, int M, unsigned TOP> struct Small {
  static constexpr int BITS = 1 + E + M, BIAS = (1 << (E - 1)) - 1;
  static constexpr unsigned SIGN = 1 << (E + M);
  static float value(unsigned code) {
    unsigned size = code & (SIGN - 1), exponent = size >> M, mantissa = size % (1 << M);
    float x = ldexpf(mantissa + (exponent ? 1 << M : 0), max(exponent, 1u) - BIAS - M);
    if (size > TOP) x = mantissa ? NAN : INFINITY;
    return code & SIGN ? -x : x;
  }
  static unsigned code(float x) {
    if (x != x) return SIGN - 1;
    float size = min(fabsf(x), BITS == 8 ? value(TOP) : 3.4e38f);  // FP8 saturates.
    int exponent = max(ilogbf(size), 1 - BIAS);
    unsigned steps = rintf(ldexpf(size, M - exponent));
    return (signbit(x) ? SIGN : 0) | min(((exponent + BIAS - 1) << M) + steps, TOP + 1);
  }
  static const float* table() {
    static float values[1 << BITS];
    if (!values[1]) for (unsigned n = 0; n < 1 << BITS; n++) values[n] = value(n);
    return values;
  }
};
using f16 = Small<5, 10, 0x7BFF>;
using bf16 = Small<8, 7, 0x7F7F>;
using e4m3 = Small<4, 3, 0x7E>;
using e5m2 = Small<5, 2, 0x7B>;

template <class A, class B> void mma(float* d, const unsigned (&given)[6]) {
  unsigned first = current / 32 * 32, g = current % 32 / 4, t = current % 4;
  const unsigned each = 32 / A::BITS, mask = (1 << A::BITS) - 1;
  const float *a = A::table(), *b = B::table();
  for (int n = 0; n < 6; n++) words[current][n] = given[n];
  wait(warps[first / 32]);
  for (unsigned n = 0; n < 4; n++) {
    unsigned row = g + n / 2 * 8, column = t * 2 + n % 2;
    for (unsigned k = 0; k < 8 * each; k++) {
      unsigned word = k / each, shift = k % each * A::BITS;
      unsigned left = words[first + row % 8 * 4 + word % 4][word / 4 * 2 + row / 8];
      unsigned right = words[first + column * 4 + word % 4][4 + word / 4];
      d[n] += a[left >> shift & mask] * b[right >> shift & mask];
    }
  }
  wait(warps[first / 32]);
}
}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block); }
inline unsigned __activemask() { return ~0u; }
inline float __shfl_sync(unsigned, float value, unsigned lane, unsigned width) {
  return emulator::from_lane(value, emulator::current % 32 / width * width + lane % width);
}
inline float __shfl_down_sync(unsigned, float value, unsigned by, unsigned width) {
  unsigned lane = emulator::current % 32;
  return emulator::from_lane(value, lane % width + by < width ? lane + by : lane);
}

inline float ptx_low(unsigned pair) { return emulator::f16::table()[pair & 0xFFFF]; }
inline float ptx_high(unsigned pair) { return emulator::f16::table()[pair >> 16]; }
inline unsigned ptx_mask_and_set(unsigned a, unsigned b, unsigned c) { return a & b | c; }
inline float ptx_exp2(float x) { return exp2f(x); }
inline void ptx_store_half(void* to, int high, unsigned pair) { ((short*)to)[high] = pair; }
inline unsigned ptx_permute(unsigned low, unsigned high, unsigned choice) {
  unsigned word = 0;
  for (int n = 0; n < 4; n++, choice >>= 4) {
    unsigned byte = (choice & 4 ? high : low) >> choice % 4 * 8 & 255;
    word |= (choice & 8 ? byte / 128 * 255 : byte) << n * 8;
  }
  return word;
}
inline unsigned ptx_fma_bf16(unsigned a, unsigned b, unsigned c) {
  const float* value = emulator::bf16::table();
  auto half = [&](int at) {
    auto own = [&](unsigned pair) { return value[pair >> at & 0xFFFF]; };
    return emulator::bf16::code(fmaf(own(a), own(b), own(c))) << at;
  };
  return half(0) | half(16);
}
inline void ptx_begin_copy(void* to, const void* from) {
  auto& own = emulator::copies[emulator::current];
  own.waiting[own.count++] = {to, from, own.groups};
}
inline void ptx_commit_copies() { emulator::copies[emulator::current].groups++; }
inline void await_copies(unsigned pending) {
  auto& own = emulator::copies[emulator::current];
  unsigned left = 0;
  for (unsigned n = 0; n < own.count; n++) {
    auto copy = own.waiting[n];
    if (copy.group + pending < own.groups) *(uint4*)copy.to = *(const uint4*)copy.from;
    else own.waiting[left++] = copy;
  }
  own.count = left;
}
#define AWAIT(N) inline void ptx_await_copies_##N() { await_copies(N); }
AWAIT(0) AWAIT(1) AWAIT(2)
#define LOAD_ONCE(N, T) \
  inline void ptx_load_once_##N(unsigned* to, const void* from) { T own = *(const T*)from; __builtin_memcpy(to, &own, 4 * N); }
LOAD_ONCE(1, unsigned) LOAD_ONCE(2, uint2) LOAD_ONCE(4, uint4)
// It reads, so that an address outside the tensor shows.
inline void ptx_prefetch(const void* from) { *(const volatile char*)from; }
inline void ptx_start_next_kernel() {}
inline void ptx_wait_for_earlier_kernels() {}
#define EXCHANGE(N) \
  inline float ptx_exchange_##N(float x) { return emulator::from_lane(x, emulator::current % 32 ^ N); }
EXCHANGE(1) EXCHANGE(2) EXCHANGE(4) EXCHANGE(8) EXCHANGE(16)
#define PACK(T)                                                              \
  template <class... Floats> unsigned ptx_pack_##T(Floats... values) {       \
    unsigned word = 0, place = 0;                                            \
    ((word |= emulator::T::code(values) << place++ * emulator::T::BITS), ...); \
    return word;                                                             \
  }
PACK(f16) PACK(bf16) PACK(e4m3) PACK(e5m2)
#define MMA(A, B)                                                              \
  template <class... Words> void ptx_mma_##A##_##B(float* d, Words... words) { \
    emulator::mma<emulator::A, emulator::B>(d, {words...});                    \
  }
MMA(f16, f16) MMA(bf16, bf16) MMA(e4m3, e4m3) MMA(e4m3, e5m2)
