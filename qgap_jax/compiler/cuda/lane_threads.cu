// How a lane's steps are assigned to threads.
//
// A lane has THREADS_PER_LANE adjacent threads of one warp. Each thread owns at most one step; or,
// if the horizon exceeds the warp size, one step in each of SLOT_COUNT slots.
//
// All 32 threads of a warp execute the same shuffles and barriers, whatever their lanes do.

enum { SLOT_COUNT = (H + THREADS_PER_LANE - 1) / THREADS_PER_LANE };

struct Thread {
  int lane_start;  // the index of its lane's first thread in the warp
  int index;       // among its lane's threads

  // In the last slot, a thread without a step repeats step H - 1, and stores nothing.
  __device__ bool has_step(int slot) const {
    return SLOT_COUNT * THREADS_PER_LANE == H || slot * THREADS_PER_LANE + index < H;
  }
  __device__ int get_step(int slot) const {
    return has_step(slot) ? slot * THREADS_PER_LANE + index : H - 1;
  }
};

// What a thread keeps for one step. It stays in registers if there is only one slot.
struct Step {
  Invariants invariants;
  Accumulators accumulators;
  Carry guess;  // the carry that this step received in the latest parallel rollout
  Transition transition;
  Bootstrap bootstrap;
};

#define FOR_EACH_SLOT(slot) _Pragma("unroll 1") for (int slot = 0; slot < SLOT_COUNT; slot++)

// The lane's threads copy a struct of whole words together, or clear it if `source` is null.
template <class T> DEVICE void copy_words(Thread thread, T* destination, const T* source) {
  for (u64 i = thread.index; i < sizeof(T) / 8; i += THREADS_PER_LANE)
    ((u64*)destination)[i] = source ? ((const u64*)source)[i] : 0;
}

// Returns the reduction of `value` over the lane's threads, to all of them.
template <class Operation>
DEVICE i32 reduce_over_lane(Thread thread, i32 value, Operation combine) {
  for (int offset = 1; offset < THREADS_PER_LANE; offset *= 2) {
    const bool has_source = thread.index + offset < THREADS_PER_LANE;
    const int source = thread.lane_start + thread.index + (has_source ? offset : 0);
    const i32 received = __shfl_sync(ALL_THREADS, value, source);
    if (has_source) value = combine(value, received);
  }
  return __shfl_sync(ALL_THREADS, value, thread.lane_start);
}

[[maybe_unused]] DEVICE i32 or_over_lane(Thread thread, i32 value) {
  return reduce_over_lane(thread, value, [](i32 x, i32 y) { return x | y; });
}

// A generated function calls its `should_store` between its loads and its stores. This one waits
// for the loads of the whole warp. It has a named type, because NVRTC 13.0 rejects generic lambdas.
struct StoreBarrier {
  bool is_enabled;

  __device__ bool operator()() const {
    __syncwarp();
    return is_enabled;
  }
};

// Replaces the accumulators of each step by `function(h, step, should_store)`.
template <class Function> DEVICE void update_steps(Thread thread, Step* steps, Function function) {
  FOR_EACH_SLOT(slot) {
    Step& step = steps[slot];
    const int h = thread.get_step(slot);
#if IS_POOLED
    // The steps share their tables, so they run in order. The other threads discard their results.
#pragma unroll 1
    for (int i = 0; i < THREADS_PER_LANE && slot * THREADS_PER_LANE + i < H; i++) {
      const Accumulators accumulators = function(h, step, StoreBarrier{thread.index == i});
      if (h == slot * THREADS_PER_LANE + i) step.accumulators = accumulators;
      __syncwarp();
    }
#else
    // A step may read the next step's tables, so all loads of a slot must precede its stores.
    step.accumulators = function(h, step, StoreBarrier{thread.has_step(slot)});
#endif
  }
}
