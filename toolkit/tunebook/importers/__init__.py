"""Other trainers' configs, as ours."""
