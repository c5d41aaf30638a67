"""Compiles the lane of a step agent to LLVM IR or CUDA C++.

`lane_lowering` traces each stage of an episode, and `jaxpr_lowering` translates its jaxpr to the
scalar IR of `ir`, with one rule from `rules` for each primitive. A target, `llvm` or `cuda`, then
transforms the stages with the shared `passes`, and generates the loops around them. `verifier`
checks the IR after lowering and after the passes.
"""
