"""Folders of pictures, clips and captions: finding, decoding, checking and bucketing them."""
