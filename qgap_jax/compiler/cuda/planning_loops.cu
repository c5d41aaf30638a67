// The loops in which a lane plans: backward induction, with two phases in each step. The lane's
// threads divide the pairs to compute the step's Q-values, and then the states to select actions.
// A linear agent's regression precedes them, with the features divided among the threads.

#if PLANS
enum {
  PAIR_COUNT = S * A,
  PAIRS_PER_THREAD = (PAIR_COUNT + THREADS_PER_LANE - 1) / THREADS_PER_LANE,
  // A thread computes a batch of Q-values before it stores any, so that their latencies overlap.
  BATCH_COUNT = (PAIRS_PER_THREAD + MAX_BATCH_SIZE - 1) / MAX_BATCH_SIZE,
  BATCH_SIZE = (PAIRS_PER_THREAD + BATCH_COUNT - 1) / BATCH_COUNT,
};

#ifdef FEATURE_COUNT
// Calls `function(iteration, feature, should_store)` once for each iteration and feature.
template <class Function>
DEVICE void map_features(Thread thread, u32 iteration_count, Function function) {
#pragma unroll 1
  for (u32 first = 0; first < iteration_count * FEATURE_COUNT; first += THREADS_PER_LANE) {
    const bool is_active = first + thread.index < iteration_count * FEATURE_COUNT;
    const u32 index = is_active ? first + thread.index : first;
    function(index / FEATURE_COUNT, index % FEATURE_COUNT, StoreBarrier{is_active});
  }
  __syncwarp();
}

DEVICE void fit_regression(Thread thread, const Lane& lane, int h, i64 episode) {
#define RUN_LOOP(function, iteration_count)                                              \
  map_features(thread, iteration_count, [&](int i, int j, StoreBarrier should_store) { \
    function(lane, h, episode, i, j, should_store);                                      \
  });
  FOR_EACH_REGRESSION_LOOP(RUN_LOOP)
}
#endif

// Computes the Q-values of step h. They also go to the lane's Q tables if `should_store_q`.
template <bool IS_LAST_STEP>
DEVICE void back_up_pairs(Thread thread, const Lane& lane, int h, i64 episode,
                          bool should_store_q) {
#pragma unroll 1
  for (int batch = 0; batch < BATCH_COUNT; batch++) {
    u32 pairs[BATCH_SIZE];
    bool is_active[BATCH_SIZE];
    Intermediates q[BATCH_SIZE];
#pragma unroll
    for (int i = 0; i < BATCH_SIZE; i++) {
      u32 pair = (batch * BATCH_SIZE + i) * THREADS_PER_LANE + thread.index;
      is_active[i] = pair < PAIR_COUNT;
      if (!is_active[i]) pair = PAIR_COUNT - 1;  // a thread without a pair repeats the last
      pairs[i] = pair;
      q[i] = IS_LAST_STEP ? back_up_last(lane, H - 1, episode, pair % S, pair / S, pair)
                          : back_up(lane, h, episode, pair % S, pair / S, pair);
    }
#ifdef FEATURE_COUNT
    __syncwarp();  // a thread without a lane also updates the variances of thread 0
#endif
#pragma unroll
    for (int i = 0; i < BATCH_SIZE; i++)
      store_step_q(lane, h, pairs[i] % S, pairs[i] / S, pairs[i], q[i],
                   [&] { return is_active[i]; });
    if (!should_store_q) continue;
#pragma unroll
    for (int i = 0; i < BATCH_SIZE; i++)
      store_q(lane, h, pairs[i] % S, pairs[i] / S, q[i], [&] { return is_active[i]; });
  }
}

// Stores the actions and values of step h, and adds their flags and switches to its accumulators.
DEVICE void select_actions(Thread thread, const Lane& lane, int h, i64 episode, Step* steps,
                           bool should_plan) {
  i32 error_flags = 0, switch_count = 0;
#pragma unroll 1
  for (int first_state = 0; first_state < S; first_state += THREADS_PER_LANE) {
    const int s = first_state + thread.index;
    const bool is_active = should_plan && s < S;
    const Accumulators result =
        select_action(lane, h, episode, s < S ? s : S - 1, StoreBarrier{is_active});
    if (is_active) error_flags |= result.ERROR_FLAGS_MEMBER;
#ifdef SWITCH_COUNT_MEMBER
    if (is_active) switch_count += result.SWITCH_COUNT_MEMBER != 0;
#endif
  }
  if (!__any_sync(ALL_THREADS, error_flags | switch_count)) return;

  const int slot = SLOT_COUNT == 1 ? 0 : h / THREADS_PER_LANE;
  const bool owns_step = thread.get_step(slot) == h;
  error_flags = or_over_lane(thread, error_flags);
  if (owns_step) steps[slot].accumulators.ERROR_FLAGS_MEMBER |= error_flags;
#ifdef SWITCH_COUNT_MEMBER
  switch_count = reduce_over_lane(thread, switch_count, [](i32 x, i32 y) { return x + y; });
  if (owns_step) steps[slot].accumulators.SWITCH_COUNT_MEMBER += switch_count;
#endif
}

// Plans after `completed_episodes`. Unless `should_plan`, the lane stores nothing.
DEVICE void compute_plan(Thread thread, const Lane& lane, i64 completed_episodes, Step* steps,
                         bool should_plan, bool should_store_q) {
#pragma unroll 1
  for (int h = H - 1; h >= 0; h--) {
    __syncwarp();
#ifdef FEATURE_COUNT
    fit_regression(thread, lane, h, completed_episodes);
#endif
    if (should_plan && h == H - 1)
      back_up_pairs<true>(thread, lane, h, completed_episodes, should_store_q);
    else if (should_plan)
      back_up_pairs<false>(thread, lane, h, completed_episodes, should_store_q);
    __syncwarp();
    select_actions(thread, lane, h, completed_episodes, steps, should_plan);
  }
}

#ifdef SHOULD_REFRESH_MEMBER
// Applies the refreshes that the episode's steps have requested, and plans if there were any.
DEVICE void plan_after_episode(Thread thread, const Lane& lane, i64 episode, Step* steps, bool) {
  bool has_request = false;
  FOR_EACH_SLOT(slot) has_request |= steps[slot].accumulators.SHOULD_REFRESH_MEMBER;
  if (!__any_sync(ALL_THREADS, has_request)) return;

  __syncwarp();
  update_steps(thread, steps, [&](int h, const Step& step, StoreBarrier should_store) {
    Accumulators accumulators = step.accumulators;
#pragma unroll 1
    for (int s = 0; s < S; s++)
      refresh_transitions(lane, h, episode + 1, accumulators, step.transition, s, should_store);
    accumulators.SHOULD_REFRESH_MEMBER =
        refresh_pair(lane, h, episode + 1, accumulators, step.transition, should_store);
    return accumulators;
  });
  // Any plan may be the last of the launch, so each stores its Q-values.
  const bool should_plan = or_over_lane(thread, has_request);
  compute_plan(thread, lane, episode + 1, steps, should_plan, true);
}
#else
// Plans. Apart from per-visit probes, only the host reads the Q tables, after the final episode.
DEVICE void plan_after_episode(Thread thread, const Lane& lane, i64 episode, Step* steps,
                               bool is_final_episode) {
  compute_plan(thread, lane, episode + 1, steps, true, PROBES_READ_Q || is_final_episode);
}
#endif
#endif
