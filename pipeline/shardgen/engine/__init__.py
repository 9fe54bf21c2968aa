"""Generating tokens: the scheduler, the KV cache, sampling, speculative decoding, and the two engines."""
