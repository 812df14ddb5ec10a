"""LoRA adapters and their file formats. NumPy only."""
