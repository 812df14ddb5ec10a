"""The loop, and what it needs: a Task, example order and schedules. It loads no ML framework."""
