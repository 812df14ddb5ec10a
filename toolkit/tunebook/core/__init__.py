"""Config, example order, random streams, schedules and the loop. NumPy only."""
