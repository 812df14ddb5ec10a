"""What the jobs on a folder share: its files, captions and edits, and their config and record."""
