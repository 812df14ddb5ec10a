"""Scores, their tokens and their sound, in NumPy alone."""
