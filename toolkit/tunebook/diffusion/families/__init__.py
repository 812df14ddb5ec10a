"""One file for each family of diffusion models."""
