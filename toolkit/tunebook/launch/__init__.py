"""Taking charge of a run folder, then training in this process or in another."""
