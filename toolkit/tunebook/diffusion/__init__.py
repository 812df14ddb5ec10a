"""The job that trains LoRA on picture and video diffusion models."""
