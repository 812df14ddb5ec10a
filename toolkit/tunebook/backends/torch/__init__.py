"""Training on torch: CPU, CUDA or MPS."""
