"""The CPU target: generates LLVM IR from a lowered lane. Start reading at `loop_nest`."""
