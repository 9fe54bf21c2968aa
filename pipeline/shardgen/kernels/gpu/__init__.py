"""The CUDA path: our Triton kernels, and the calls to fla and causal-conv1d. Importing it needs Triton."""
