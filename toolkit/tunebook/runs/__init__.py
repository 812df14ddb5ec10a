"""The run folder: what training writes, and what everything else reads back."""
