"""Which of a run's files may appear in what is shared of it."""

from tunebook.media.data_file import DataFile
from tunebook.media.record import FolderRecord


def trained_on(record: FolderRecord) -> list[DataFile]:
    """Returns the files that a run trains on now, class pictures included. Those that are held out,
    were taken out at a resume, or have no weight in a branch are not among them."""
    left_out = set(record.left_out)
    active = (index for index in (*record.active, *record.class_active) if index not in left_out)
    return [record.examples[index] for index in active if not record.examples[index].held_out]
