"""The loop, and what it needs: a Task, example order, random streams and schedules. NumPy only."""
