"""LoRA adapters and their file formats. No ML framework."""
