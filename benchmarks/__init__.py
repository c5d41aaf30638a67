"""Speed and memory, beside compiled loops and textbook JAX. See `python -m benchmarks -h`."""
