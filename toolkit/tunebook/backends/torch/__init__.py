"""LoRA training on torch: CPU, CUDA or MPS."""
