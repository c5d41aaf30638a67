"""The GPU target: generates CUDA C++ from a lowered lane. Start at `kernel_template.cu`."""
