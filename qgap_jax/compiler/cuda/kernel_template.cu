// The loops around a lane's functions. layout.py and codegen.py generate the constants, structs and
// functions that this file uses, and staging.py describes those functions. lane_threads.cu and
// planning_loops.cu precede it. In an episode:
//
// 1. Each thread samples the random numbers of its step.
// 2. The threads follow the policy together, and each keeps the transition of its step.
// 3. If necessary, the bootstrap values are propagated backwards, and the policy is evaluated.
// 4. Each thread updates the tables of its step.
// 5. If the agent plans, the threads compute the next policy together. If it is federated and the
//    round ends, each thread aggregates the visited states of its step.

extern __shared__ u64 shared[];

// All of a lane's threads run each step in turn, and each keeps the transition of its own step.
DEVICE void roll_out_sequentially(Thread thread, const Lane& lane, i64 episode, int slot,
                                  Noise noise, Carry& carry, Step& step) {
  Transition thread_transition = {};
#pragma unroll
  for (int i = 0; i < THREADS_PER_LANE; i++) {
    const int h = slot * THREADS_PER_LANE + i;
    if (h >= H) break;
    const Transition transition =
        step_environment(lane, h, episode, shuffle_struct(noise, thread.lane_start + i), carry);
    carry = get_next_carry(transition);
    if (h == thread.get_step(slot)) thread_transition = transition;
  }
  step.transition = thread_transition;
}

// Each thread runs its own step from a guessed carry, and then takes its predecessor's result as
// the next guess, until a fixed point. Each iteration finalises at least one more step, and often
// many, because trajectories with the same noise merge. Returns the number of iterations.
DEVICE int roll_out_in_parallel(Thread thread, const Lane& lane, i64 episode, int slot,
                                Noise noise, Carry& carry, Step& step) {
  const int h = thread.get_step(slot), position = h - slot * THREADS_PER_LANE;
  const int predecessor = thread.lane_start + (position ? position - 1 : 0);
  int iteration_count = 0;
  Carry guess;
  if (position == 0) step.guess = carry;
  do {
    guess = step.guess;
    step.transition = step_environment(lane, h, episode, noise, guess);
    const Carry received = shuffle_struct(get_next_carry(step.transition), predecessor);
    if (position) step.guess = received;
    iteration_count++;
  } while (__any_sync(ALL_THREADS, structs_differ(step.guess, guess)));
  const int last_thread = thread.lane_start + THREADS_PER_LANE - 1;
  if (slot < SLOT_COUNT - 1) carry = shuffle_struct(get_next_carry(step.transition), last_thread);
  return iteration_count;
}

// Sets the transition of each of the thread's steps, and returns the episode's initial state.
//
// Both rollouts give the same result, and which is faster depends on the MDP. `credit` is the time
// that parallel rollouts have recently saved this warp. While it is negative, rollouts are
// sequential and each adds 1, so the parallel one is retried at a small cost.
DEVICE i32 follow_policy(Thread thread, const Lane& lane, i64 episode, Step* steps, int& credit) {
  enum { STEP_COST = 16, ITERATION_COST = 24, MAX_CREDIT = 16 * H * STEP_COST };
  Carry carry = reset_episode(lane, thread.get_step(0), episode, steps[0].invariants);
  const i32 initial_state = carry.STATE_MEMBER;
  const bool is_parallel = HAS_PARALLEL_ROLLOUT && credit >= 0;
  credit += is_parallel ? H * STEP_COST : 1;
  FOR_EACH_SLOT(slot) {
    Step& step = steps[slot];
    const Noise noise =
        sample_noise(lane, thread.get_step(slot), episode, step.invariants, step.accumulators);
    if (is_parallel)
      credit -=
          ITERATION_COST * roll_out_in_parallel(thread, lane, episode, slot, noise, carry, step);
    else
      roll_out_sequentially(thread, lane, episode, slot, noise, carry, step);
  }
  if (credit > MAX_CREDIT) credit = MAX_CREDIT;
  return initial_state;
}

#if HAS_BOOTSTRAP
// The value that a step sends back may depend on the one that it receives, but usually does not. So
// all steps run in parallel, until a fixed point. Each iteration finalises at least one more step.
DEVICE void compute_bootstrap_values(Thread thread, const Lane& lane, i64 episode, Step* steps) {
  Bootstrap from_next_slot = {};
#pragma unroll 1
  for (int slot = SLOT_COUNT - 1; slot >= 0; slot--) {
    Step& step = steps[slot];
    const int h = thread.get_step(slot);
    const bool is_last = h == H - 1 || thread.index == THREADS_PER_LANE - 1;
    const Intermediates intermediates =
        prepare_bootstrap(lane, h, episode, step.invariants, step.transition);
    Bootstrap received = from_next_slot, sent;
    Bootstrap next =
        propagate_bootstrap(lane, h, episode, step.transition, intermediates, received);
    do {
      sent = next;
      received = shuffle_struct(sent, thread.lane_start + thread.index + !is_last);
      if (is_last) received = from_next_slot;
      next = propagate_bootstrap(lane, h, episode, step.transition, intermediates, received);
    } while (__any_sync(ALL_THREADS, structs_differ(next, sent)));
    step.bootstrap = received;
    if (slot) from_next_slot = shuffle_struct(sent, thread.lane_start);
  }
}
#endif

#if EVALUATES_POLICY
// Returns V* - V^pi at `initial_state`, by backward induction. The states are divided among the
// lane's threads.
DEVICE f64 evaluate_policy(Thread thread, const Lane& lane, i64 episode, i32 initial_state) {
  for (int s = thread.index; s < S; s += THREADS_PER_LANE) SUBOPTIMALITY[H % 2][s] = 0;
  for (int h = H - 1; h >= 0; h--) {
    __syncwarp();
    for (int s = thread.index; s < S; s += THREADS_PER_LANE)
      SUBOPTIMALITY[h % 2][s] =
          compute_suboptimality(lane, h, episode, s, SUBOPTIMALITY[(h + 1) % 2]);
  }
  __syncwarp();
  return SUBOPTIMALITY[0][initial_state];
}
#endif

#ifdef CLIENT_COUNT
// Ends the round if it is due, and any of the lane's steps has requested that.
DEVICE void end_round(Thread thread, const Lane& lane, i64 episode, Step* steps) {
  if (u64(episode) % CLIENT_COUNT != CLIENT_COUNT - 1) return;
  bool has_request = false;
  FOR_EACH_SLOT(slot) has_request |= steps[slot].accumulators.SHOULD_END_MEMBER;
  if (!__any_sync(ALL_THREADS, has_request)) return;

  const bool should_end = or_over_lane(thread, has_request);
  FOR_EACH_SLOT(slot) {
    Accumulators& accumulators = steps[slot].accumulators;
    accumulators.SHOULD_END_MEMBER = should_end;
    while (__any_sync(ALL_THREADS, accumulators.SHOULD_END_MEMBER)) {
      __syncwarp();
      accumulators = aggregate_state(lane, thread.get_step(slot), accumulators,
                                     StoreBarrier{thread.has_step(slot)});
    }
  }
}
#endif

DEVICE void run_episode(Thread thread, const Lane& lane, i64 episode, Step* steps, int& credit) {
  __syncwarp();  // the previous episode's stores precede this one's loads
  [[maybe_unused]] const i32 initial_state = follow_policy(thread, lane, episode, steps, credit);
  f64 suboptimality = 0;
#if HAS_BOOTSTRAP
  compute_bootstrap_values(thread, lane, episode, steps);
#endif
#if EVALUATES_POLICY
  suboptimality = evaluate_policy(thread, lane, episode, initial_state);
#endif
  update_steps(thread, steps, [&](int h, const Step& step, StoreBarrier should_store) {
    return update_tables(lane, h, episode, step.invariants, step.accumulators, step.transition,
                         step.bootstrap, suboptimality, should_store);
  });
#ifdef CLIENT_COUNT
  end_round(thread, lane, episode, steps);
#endif
}

// Returns one of the totals, summed in the order of the steps.
DEVICE f64 sum_over_steps(Thread thread, const Step* steps, int total_index) {
  f64 sum = 0;
  FOR_EACH_SLOT(slot) {
    const f64 term = get_total(steps[slot].accumulators, total_index);
    for (int i = 0; i < THREADS_PER_LANE && slot * THREADS_PER_LANE + i < H; i++)
      sum += __shfl_sync(ALL_THREADS, term, thread.lane_start + i);
  }
  return sum;
}

// Runs `lane_count` lanes from episode_bounds[0] to episode_bounds[sync_count], and records their
// totals at each bound after the first. A block's lanes are divided evenly among its warps.
extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, MIN_BLOCKS) run_lanes(
    Record* records,                         // (lane_count,)
    const u64* __restrict__ inputs,          // (lane_count, input_count): what `make_lane` reads
    const i64* __restrict__ episode_bounds,  // (sync_count + 1,)
    f64* totals,                             // (TOTAL_COUNT, lane_count, sync_count)
    u64* has_error,                          // set to 1 if any lane has an error flag
    i64 lane_count, i64 input_count, i64 sync_count, i64 lanes_per_block,
    i64 needs_init  // whether the records must first be set to the initial state
) {
  const int warp_count = blockDim.x / 32;
  const int lanes_per_warp = (lanes_per_block + warp_count - 1) / warp_count;
  const i64 block_start = blockIdx.x * lanes_per_block, remaining_lanes = lane_count - block_start;
  const int block_lane_count =
      remaining_lanes < lanes_per_block ? remaining_lanes : lanes_per_block;
  const int warp_start = threadIdx.x / 32 * lanes_per_warp;
  if (warp_start >= block_lane_count) return;

  // A thread without a lane duplicates the warp's first thread, including its stores. So every mask
  // is `ALL_THREADS`, whereas a variable mask would be checked at each shuffle and barrier.
  int thread_in_warp = threadIdx.x % 32, lane_in_warp = thread_in_warp / THREADS_PER_LANE;
  if (lane_in_warp >= lanes_per_warp || warp_start + lane_in_warp >= block_lane_count)
    thread_in_warp = lane_in_warp = 0;
  const Thread thread = {lane_in_warp * THREADS_PER_LANE, thread_in_warp % THREADS_PER_LANE};
  const int lane_in_block = warp_start + lane_in_warp;
  const i64 lane_index = block_start + lane_in_block;

  Record& record = records[lane_index];
  SharedPart& shared_part =
      USES_SHARED_MEMORY ? ((SharedPart*)shared)[lane_in_block] : record.shared_part;
  const Lane lane = make_lane(shared_part, record.global_part, inputs + lane_index * input_count);
  if (USES_SHARED_MEMORY)
    copy_words(thread, &shared_part, needs_init ? nullptr : &record.shared_part);
  if (needs_init) copy_words<GlobalPart>(thread, &record.global_part, nullptr);
  __syncwarp();

  Step steps[SLOT_COUNT] = {};
  FOR_EACH_SLOT(slot) {
    const int h = thread.get_step(slot);
    steps[slot].invariants = compute_invariants(lane, h);
    steps[slot].accumulators = record.global_part.accumulators[h];
    for (int s = 0; needs_init && thread.has_step(slot) && s < S; s++)
      steps[slot].accumulators.ERROR_FLAGS_MEMBER |=
          initialize_state(lane, h, s, [] { return true; });
  }
#if PLANS
  if (needs_init) compute_plan(thread, lane, 0, steps, true, true);
  const i64 final_episode = episode_bounds[sync_count];
#endif

  int rollout_credit = 0;
  for (i64 sync_index = 0; sync_index < sync_count; sync_index++) {
    const i64 stop_episode = episode_bounds[sync_index + 1];
#pragma unroll 1
    for (i64 episode = episode_bounds[sync_index]; episode < stop_episode; episode++) {
      run_episode(thread, lane, episode, steps, rollout_credit);
#if PLANS
      plan_after_episode(thread, lane, episode, steps, episode + 1 == final_episode);
#endif
    }
    for (int total_index = 0; total_index < TOTAL_COUNT; total_index++) {
      const f64 sum = sum_over_steps(thread, steps, total_index);
      if (thread.index == 0)
        totals[(total_index * lane_count + lane_index) * sync_count + sync_index] = sum;
    }
  }

  __syncwarp();
  if (USES_SHARED_MEMORY) copy_words(thread, &record.shared_part, &shared_part);
  FOR_EACH_SLOT(slot) {
    if (!thread.has_step(slot)) continue;
    record.global_part.accumulators[thread.get_step(slot)] = steps[slot].accumulators;
    if (steps[slot].accumulators.ERROR_FLAGS_MEMBER) *has_error = 1;
  }
}
