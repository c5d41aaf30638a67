// Emulates the subset of CUDA that the kernel uses, so that its unmodified source runs on the host.
//
// Each thread of a warp is a fiber, which runs until its next shuffle, vote or barrier. The fibers
// are resumed in ascending or descending order at random, which exposes races between such calls.

#include <setjmp.h>
#include <ucontext.h>

extern "C" {
void* memcpy(void*, const void*, unsigned long);
#define UNARY(name) double name(double);
UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round) UNARY(cbrt) UNARY(lgamma)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(exp2) UNARY(expm1) UNARY(log1p)
double pow(double, double), fmod(double, double), atan2(double, double);
double fma(double, double, double);
float sqrtf(float), fabsf(float), floorf(float), ceilf(float), rintf(float);
}

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __ldg(pointer) (*(pointer))

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace host {
typedef unsigned long long Word;
enum WaitReason { FINISHED, BARRIER, SHUFFLE, VOTE };
enum Error { NONE, THREADS_DISAGREE, SHUFFLE_FROM_OUTSIDE, SHARED_OVERRUN };

static struct Fiber {
  jmp_buf context;
  WaitReason wait_reason;
  unsigned mask;
  Word payload;
  alignas(16) char stack[1 << 18];
} fibers[32];
static jmp_buf scheduler;
static Word payloads[32];  // a snapshot from when all threads had arrived
static Error error;
static void (*body)();

static void synchronize_warp(WaitReason wait_reason, unsigned mask, Word payload) {
  Fiber& fiber = fibers[threadIdx.x % 32];
  fiber.wait_reason = wait_reason, fiber.mask = mask, fiber.payload = payload;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

static void run_fiber() {
  body();
  synchronize_warp(FINISHED, 0, 0);
}

static void resume_fiber(unsigned thread, bool is_first) {
  static ucontext_t start;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[thread % 32];
  if (!is_first) _longjmp(fiber.context, 1);
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack, start.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&start, run_fiber, 0);
  setcontext(&start);
}

// All live threads must wait at the same kind of call, with a mask of exactly the live threads.
inline void run_warp(unsigned warp) {
  static Word random = 1;
  for (unsigned live_mask = ~0u, is_first = true; live_mask && !error; is_first = false) {
    random = random * 6364136223846793005ull + 1442695040888963407ull;
    for (unsigned i = 0; i < 32; i++) {
      unsigned thread = random >> 63 ? i : 31 - i;
      if (live_mask >> thread & 1) resume_fiber(32 * warp + thread, is_first);
    }
    for (unsigned i = 0; i < 32; i++)
      if (fibers[i].wait_reason == FINISHED) live_mask &= ~(1u << i);
    for (unsigned i = 0; i < 32; i++) {
      payloads[i] = fibers[i].payload;
      if (!(live_mask >> i & 1)) continue;
      if (fibers[i].mask != live_mask || fibers[i].wait_reason != fibers[__builtin_ctz(live_mask)].wait_reason)
        error = THREADS_DISAGREE;
    }
  }
}
}  // namespace host

inline void __syncwarp() { host::synchronize_warp(host::BARRIER, ~0u, 0); }

template <class T> T __shfl_sync(unsigned mask, T value, int thread) {
  host::Word word = 0;
  memcpy(&word, &value, sizeof value);
  if (thread < 0 || thread > 31 || !(mask >> thread & 1)) host::error = host::SHUFFLE_FROM_OUTSIDE;
  host::synchronize_warp(host::SHUFFLE, mask, word);
  memcpy(&value, &host::payloads[thread & 31], sizeof value);
  return value;
}

inline bool __any_sync(unsigned mask, bool value) {
  host::synchronize_warp(host::VOTE, mask, value);
  for (host::Word word : host::payloads)
    if (word) return true;
  return false;
}
