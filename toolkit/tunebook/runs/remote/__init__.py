"""Runs that are not on this disk: writing a mirror, and following or fetching a remote run."""
