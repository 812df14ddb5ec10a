"""Figures of pictures and clips: datasets, plans and batches."""
