"""Hand-written UCBVI with the Hoeffding bonus, in C and in CUDA: the baselines for planning.

Both draw the same random bits as qgap_jax, so their visits can be compared exactly. Both cache the
reward plus the bonus, and 1 / n, for each state and action, and count transitions in 32 bits.
"""

import ctypes
import subprocess
import tempfile

import numpy as np

from qgap_jax.backends.cpu import get_vector_width

COMMON_SOURCE = r"""
typedef unsigned long long u64;
typedef struct {  // SP is S, padded to the vector width on a CPU
  double base[H][A][SP], inverse_count[H][A][SP];
  int transitions[H][S][A][SP], visits[H][A][SP], policy[H][SP];
} Lane;
FUNCTION u64 hash_word(u64 key, u64 index) {
  u64 z = key + (index + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ z >> 27) * 0x94D049BB133111EBULL;
  return z ^ z >> 31;
}
FUNCTION u64 make_key(int seed, int h) {
  return hash_word(hash_word(hash_word(hash_word(0, seed), 0), 1), h);
}
FUNCTION int sample_state(const u64* row, u64 word) {
  u64 entry = row[(word >> 32) * S >> 32];
  return ((unsigned)word < entry >> 32 ? entry >> 16 : entry) & 0xffff;
}
FUNCTION void update_model(Lane* x, const double* reward, double c, int h, int s, int a, int next) {
  double inverse = 1.0 / ++x->visits[h][a][s];
  x->transitions[h][next][a][s]++;
  x->inverse_count[h][a][s] = inverse;
  x->base[h][a][s] = reward[(h * S + s) * A + a] + c * sqrt(inverse) + (H - h) * inverse;
}
"""

# One lane at a time; the vector holds neighbouring states.
CPU_SOURCE = r"""
typedef double f64v __attribute__((vector_size(8 * W), aligned(8)));
typedef int i32v __attribute__((vector_size(4 * W), aligned(4)));
typedef long long i64v __attribute__((vector_size(8 * W), aligned(8)));
#define SELECT(mask, a, b) ((f64v)(((i64v)(a) & (mask)) | ((i64v)(b) & ~(mask))))
void run_lanes(Lane* lanes, const u64* alias, const double* reward, double c, int lane_count,
               u64 first_episode, u64 episode_count) {
  for (int lane = 0; lane < lane_count; lane++) {
    Lane* x = lanes + lane;
    u64 keys[H + 1];
    for (int h = 0; h <= H; h++) keys[h] = make_key(lane, h);
    for (u64 k = first_episode; k < first_episode + episode_count; k++) {
      int s = sample_state(alias, hash_word(keys[0], k));
      for (int h = 0; h < H; h++) {
        int a = x->policy[h][s];
        int next = sample_state(alias + S + ((h * S + s) * A + a) * S, hash_word(keys[h + 1], k));
        update_model(x, reward, c, h, s, a, next);
        s = next;
      }
      double values[2][SP] = {0};
      for (int h = H - 1; h >= 0; h--)
        for (int first = 0; first < SP; first += W) {
          f64v zero = {0}, cap = zero + (double)(H - h), best = zero - 1, value = best, action = zero;
          f64v sums[A] = {0};
          for (int next = 0; next < S; next++)
#pragma GCC unroll 16
            for (int a = 0; a < A; a++)
              sums[a] += TO_DOUBLE(x->transitions[h][next][a] + first) * values[~h & 1][next];
#pragma GCC unroll 16
          for (int a = 0; a < A; a++) {
            f64v q = *(f64v*)(x->base[h][a] + first) + sums[a] * *(f64v*)(x->inverse_count[h][a] + first);
            q = MIN(q, cap);
            f64v score = q - (a + 1) * (1e-10 / A);
            action = SELECT(score > best, zero + (double)a, action);
            best = MAX(best, score), value = MAX(value, q);
          }
          *(f64v*)(values[h & 1] + first) = value;
          *(i32v*)(x->policy[h] + first) = __builtin_convertvector(action, i32v);
        }
    }
  }
}
"""

CPU_PRELUDE = r"""
#include <immintrin.h>
#include <math.h>
#define FUNCTION static inline
#if W == 8
#define TO_DOUBLE(p) _mm512_cvtepi32_pd(_mm256_loadu_si256((void*)(p)))
#define MIN _mm512_min_pd
#define MAX _mm512_max_pd
#else
#define TO_DOUBLE(p) _mm256_cvtepi32_pd(_mm_loadu_si128((void*)(p)))
#define MIN _mm256_min_pd
#define MAX _mm256_max_pd
#endif
"""

# A lane has THREADS = max(H, S) threads of one warp: one per state to plan, one per step to learn.
GPU_SOURCE = r"""
extern "C" __global__ void run_lanes(Lane* lanes, const u64* __restrict__ alias,
    const double* __restrict__ reward, double c, int lane_count, int lanes_per_warp,
    u64 first_episode, u64 episode_count) {
  extern __shared__ Lane shared[];
  const int slot = threadIdx.x / THREADS, rank = threadIdx.x % THREADS, first = slot * THREADS;
  const int lane = blockIdx.x * lanes_per_warp + slot;
  const bool active = slot < lanes_per_warp && lane < lane_count;
  const unsigned mask = __ballot_sync(~0u, active);
  if (!active) return;
  Lane* x = SHARED ? shared + slot : lanes + lane;
  if (SHARED) for (int i = rank; i < sizeof(Lane) / 4; i += THREADS) ((int*)x)[i] = ((int*)(lanes + lane))[i];
  const u64 key = make_key(lane, rank);
  const int state = rank < S ? rank : S - 1;
  for (u64 k = first_episode; k < first_episode + episode_count; k++) {
    __syncwarp(mask);
    const u64 word = hash_word(key, k);
    int s = sample_state(alias, __shfl_sync(mask, word, first)), own_s, own_a, own_next;
#pragma unroll
    for (int h = 0; h < H; h++) {
      const int a = x->policy[h][s];  // the last next state is never used, as its value is 0
      const u64* row = alias + S + ((h * S + s) * A + a) * S;
      const int next = h < H - 1 ? sample_state(row, __shfl_sync(mask, word, first + h + 1)) : 0;
      if (h == rank) own_s = s, own_a = a, own_next = next;
      s = next;
    }
    if (rank < H) update_model(x, reward, c, rank, own_s, own_a, own_next);
    __syncwarp(mask);
    double value = 0;
    for (int h = H - 1; h >= 0; h--) {
      double sums[A] = {0}, best = -1;
#pragma unroll
      for (int next = 0; next < S; next++) {
        const double next_value = __shfl_sync(mask, value, first + next);
#pragma unroll
        for (int a = 0; a < A; a++) sums[a] += x->transitions[h][next][a][state] * next_value;
      }
      int action = 0;
      value = -1;
#pragma unroll
      for (int a = 0; a < A; a++) {
        const double q = fmin(x->base[h][a][state] + sums[a] * x->inverse_count[h][a][state], double(H - h));
        const double score = q - (a + 1) * (1e-10 / A);
        if (score > best) best = score, action = a;
        value = fmax(value, q);
      }
      if (rank < S) x->policy[h][state] = action;
    }
  }
  __syncwarp(mask);
  if (SHARED) for (int i = rank; i < sizeof(Lane) / 4; i += THREADS) ((int*)(lanes + lane))[i] = ((int*)x)[i];
}
"""


def format_defines(shape, **values):
    """Return a `#define` for H, S, A and each keyword."""
    values = dict(zip("HSA", shape, strict=True), **values)
    return "".join(f"#define {name} {value}\n" for name, value in values.items())


def make_initial_state(shape, padded_state_count, lane_count):
    """Return `lane_count` structs `Lane` before their first episode, as NumPy records."""
    H, S, A = shape
    pair_shape = (H, A, padded_state_count)
    fields = [
        ("base", "f8", pair_shape),
        ("inverse_count", "f8", pair_shape),
        ("transitions", "i4", (H, S, A, padded_state_count)),
        ("visits", "i4", pair_shape),
        ("policy", "i4", (H, padded_state_count)),
    ]
    lanes = np.zeros(lane_count, np.dtype(fields, align=True))
    lanes["base"] = 2 * H
    return lanes


def get_visits(lanes, state_count):
    """Return the visit counts in an array of structs `Lane`, (lanes, H, S, A)."""
    return lanes["visits"][..., :state_count].swapaxes(-1, -2)


def get_tables(environment):
    """Return the alias rows of the first state and of each pair, and the rewards."""
    alias_tables = (environment.initial_alias_table, environment.alias_table)
    return np.concatenate([np.ravel(table) for table in alias_tables]), np.array(environment.reward)


def generate_gpu_source(shape, use_shared):
    """Return the CUDA kernel, with its lanes in shared or in global memory."""
    defines = format_defines(
        shape, SP="S", THREADS=max(shape[:2]), SHARED=int(use_shared), FUNCTION="__device__ inline"
    )
    return defines + COMMON_SOURCE + GPU_SOURCE


def compile_cpu_loop(environment, shape):
    """Compile the C loop with gcc. It maps the numbers of episodes and lanes to the visits."""
    width = get_vector_width() if shape[1] > 4 else 4
    padded_state_count = -(-shape[1] // width) * width
    defines = format_defines(shape, SP=padded_state_count, W=width)
    options = ["-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as directory:
        command = ["gcc", *options, "-xc", "-", "-o", f"{directory}/ucbvi.so"]
        source = defines + CPU_PRELUDE + COMMON_SOURCE + CPU_SOURCE
        subprocess.run(command, input=source, text=True, check=True)
        kernel = ctypes.CDLL(f"{directory}/ucbvi.so").run_lanes
    pointer, word = ctypes.c_void_p, ctypes.c_uint64
    kernel.argtypes = [pointer, pointer, pointer, ctypes.c_double, ctypes.c_int, word, word]
    tables = get_tables(environment)

    def run_loop(episodes, lane_count):
        lanes = make_initial_state(shape, padded_state_count, lane_count)
        kernel(*(array.ctypes.data for array in (lanes, *tables)), 1.0, lane_count, 0, episodes)
        return get_visits(lanes, shape[1])

    return run_loop
