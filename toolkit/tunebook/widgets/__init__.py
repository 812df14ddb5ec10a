"""Widgets over the views. They only read the run folder."""
