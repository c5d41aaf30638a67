"""The "cuda" backend: step agents on NVIDIA GPUs, as one kernel generated from the lane."""
