"""The decoder's operations in C, for float32 on a CPU."""
