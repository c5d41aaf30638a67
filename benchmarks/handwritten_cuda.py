"""A hand-written CUDA kernel for the paper's four agents: the baseline for a GPU.

A lane keeps its tables in shared memory, or in global memory, for a whole launch. It has H threads
of one warp, which all follow the rollout and then each learn from one step. H and A are at most 32.
It draws the same random bits as qgap_jax, so its visits can be compared exactly.
"""

import numpy as np

AGENT_IDS = {"ucb-hoeffding": 0, "ulcb-hoeffding": 1, "refined-amb": 2, "amb": 3}

SOURCE = r"""
typedef unsigned long long u64;
struct __align__(8) Lane {
  double upper[H*S*A], v_upper[H*S];
#if AGENT
  double lower[H*S*A], v_lower[H*S];
  unsigned candidates[H*S];
#endif
  unsigned visits[H*S*A];
  unsigned char action[H*S];  // with 128 added once the state is decided
};
__device__ u64 splitmix64(u64 key, u64 k) {
  u64 z = key + (k + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ z >> 27) * 0x94D049BB133111EBULL;
  return z ^ z >> 31;
}
extern "C" __global__ void run_lanes(Lane* states, const u64* __restrict__ alias,
    const double* __restrict__ reward, u64 c_bits, u64 lane_count, u64 lanes_per_warp,
    u64 start_episode, u64 count) {
  const double c = __longlong_as_double(c_bits);
  const int n = lane_count, per_warp = lanes_per_warp;
  extern __shared__ Lane shared[];
  int warp_lane = threadIdx.x % 32 / H, h = threadIdx.x % 32 % H, base = warp_lane * H;
  int slot = threadIdx.x / 32 * per_warp + warp_lane, lane = blockIdx.x * (blockDim.x / 32 * per_warp) + slot;
  unsigned mask = __ballot_sync(~0u, warp_lane < per_warp && lane < n);
  if (warp_lane >= per_warp || lane >= n) return;
  Lane& x = SHARED ? shared[slot] : states[lane];
  if (SHARED) for (int i = h; i < sizeof(Lane) / 8; i += H) ((u64*)&x)[i] = ((u64*)&states[lane])[i];
  u64 key = splitmix64(splitmix64(splitmix64(splitmix64(0, lane), 0), 1), h);
  for (u64 k = start_episode; k < start_episode + count; k++) {
    __syncwarp(mask);
    u64 w = splitmix64(key, k);
    unsigned thread_column = __umulhi(w >> 32, S), thread_uniform = w, row = 0, node = 0, chosen = 0;
#pragma unroll
    for (int i = 0; i < H; i++) {
      u64 entry = alias[row + __shfl_sync(mask, thread_column, base + i)];
      unsigned s = (__shfl_sync(mask, thread_uniform, base + i) < entry >> 32 ? entry >> 16 : entry) & 0xffff;
      unsigned a = x.action[i * S + s];
      if (i == h) node = i * S + s, chosen = a;
      row = S + ((i * S + s) * A + (a & 127)) * S;
    }
    unsigned pair = node * A + (chosen & 127);
    bool decided = AGENT >= 2 && chosen >> 7;
    double r = reward[pair], t = ++x.visits[pair];
    double up = x.v_upper[node], next_up, low = 0, next_low = 0;
#if AGENT
    low = x.v_lower[node];
#endif
    for (int i = AGENT >= 2 && __any_sync(mask, decided) ? H : 1; i--;) {
      next_up = __shfl_down_sync(mask, up, 1);
      if (AGENT) next_low = __shfl_down_sync(mask, low, 1);
      if (h == H - 1) next_up = next_low = 0;
      if (decided) up = r + next_up, low = r + next_low;
    }
    if (decided) continue;
    double eta = (H + 1) / (H + t), bonus = c * H * sqrt(H / t);
    double u = x.upper[pair] + eta * (r + next_up + bonus - x.upper[pair]);
    x.upper[pair] = AGENT == 3 && u > H ? H : u;
    double best = -1e300, max_upper = -1e300, max_lower = AGENT == 3 ? -1e300 : 0;
    unsigned action = 0, candidates = ~0u;
#if AGENT
    double l = x.lower[pair] + eta * (r + next_low - bonus - x.lower[pair]);
    x.lower[pair] = AGENT == 3 && l < 0 ? 0 : l;
    candidates = x.candidates[node];
#pragma unroll
    for (int a = 0; a < A; a++) if (candidates >> a & 1 && x.lower[node * A + a] > max_lower) max_lower = x.lower[node * A + a];
#endif
#pragma unroll
    for (int a = 0; a < A; a++) {
      double upper = x.upper[node * A + a], score = upper;
#if AGENT
      score -= x.lower[node * A + a];
      if (upper < max_lower - 1e-10) candidates &= ~(1u << a);
#endif
      score -= (a + 1) * (1e-10 / A);
      if (candidates >> a & 1 && upper > max_upper) max_upper = upper;
      if (candidates >> a & 1 && score > best) best = score, action = a;
    }
    x.v_upper[node] = AGENT != 3 && max_upper > H ? H : max_upper;
    x.action[node] = action | (AGENT && __popc(candidates) == 1) << 7;
#if AGENT
    x.v_lower[node] = max_lower, x.candidates[node] = candidates;
#endif
  }
  __syncwarp(mask);
  if (SHARED) for (int i = h; i < sizeof(Lane) / 8; i += H) ((u64*)&states[lane])[i] = ((u64*)&x)[i];
}
"""


def generate_source(name, shape, shared):
    """Return the kernel for one agent and (H, S, A), with tables in shared or global memory."""
    values = dict(zip("HSA", shape, strict=True), AGENT=AGENT_IDS[name], SHARED=int(shared))
    return "".join(f"#define {key} {value}\n" for key, value in values.items()) + SOURCE


def make_initial_state(name, shape):
    """Return one `Lane` struct before its first episode, as a NumPy record."""
    H, S, A = shape
    fields = [("upper", "f8", shape, H), ("v_upper", "f8", (H, S), H)]
    if AGENT_IDS[name]:
        fields += [
            ("lower", "f8", shape, 0),
            ("v_lower", "f8", (H, S), 0),
            ("candidates", "u4", (H, S), 2**A - 1),
        ]
    fields += [("visits", "u4", shape, 0), ("action", "u1", (H, S), 0)]
    return np.array(tuple(f[3] for f in fields), np.dtype([f[:3] for f in fields], align=True))
