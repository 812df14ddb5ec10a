"""Figures of songs: piano rolls, packed batches and loss by column."""
