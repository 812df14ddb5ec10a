"""Folders of pictures and captions, from the check to a batch of arrays."""
