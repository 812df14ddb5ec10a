"""A file for each family of diffusion models, with their MLX ports and their stand-ins."""
