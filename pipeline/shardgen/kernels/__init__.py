"""A decoder's operations in torch, C and Triton, what the machine offers, and the gate."""
