"""Datasets whose items are listed before they are read, so that a rank decodes only its own."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from torch.utils.data import IterableDataset, get_worker_info

from tunebook.data import layout
from tunebook.data.scan import PICTURES, VIDEO, scan
from tunebook.errors import TunebookError, listed, warn

Sample = dict[str, Any]
Pending = Callable[[], Sample]  # gives a new dict each time


class Listed(IterableDataset[Sample]):
    """A dataset that can name its items without decoding them."""

    infinite = False
    is_split = False  # among a DataLoader's workers, by what it reads from

    def one_pass(self) -> Iterator[Pending]:
        raise NotImplementedError

    def __iter__(self) -> "Stream":
        return Stream(self)


class Stream(Iterator[Sample]):
    """An iterator that shards each pass afresh, so an item always goes to the same rank."""

    def __init__(self, dataset: Listed) -> None:
        self._dataset = dataset
        self._items, self._has_given = enumerate(dataset.one_pass()), False

    def __next__(self) -> Sample:
        worker = None if self._dataset.is_split else get_worker_info()
        pending = self.take(worker.id, worker.num_workers) if worker else self.take(0, 1)
        if pending is None:
            raise StopIteration
        return pending()

    def take(self, rank: int, world_size: int) -> Pending | None:
        """Returns this rank's next item, or None at the end or if a whole pass has none for it."""
        while True:
            for place, pending in self._items:
                if place % world_size == rank:
                    self._has_given = True
                    return pending
            if not (self._dataset.infinite and self._has_given):
                return None
            self._items, self._has_given = enumerate(self._dataset.one_pass()), False


def take(source: Iterator[Sample], rank: int, world_size: int) -> Pending | None:
    """Returns this rank's next item from an iterator of which every rank has its own copy."""
    if isinstance(source, Stream):
        return source.take(rank, world_size)
    taken = [item for place, item in enumerate(islice(source, world_size)) if place == rank]
    return partial(dict, taken[0]) if taken else None


class _Folder(Listed):
    key: ClassVar[str]

    def __init__(self, root: str | os.PathLike[str], infinite: bool = False) -> None:
        self.infinite = infinite
        folder = Path(os.path.expanduser(root)).resolve()
        media = VIDEO if self.key == "video" else [PICTURES]
        found = scan(folder, media)
        # A held-out file is no more for training than an excluded one.
        self._files = {name: file.file for name, file in found.files.items() if not file.mark}
        self._captions, problems = (
            found.captions,
            found.problems + layout.pair_problems(self._files),
        )
        lines = [f"{folder / problem.path}: {problem.message}" for problem in problems]
        if any(problem.blocks_training for problem in problems):
            raise TunebookError(listed("the data has problems:", lines))
        lines += [f"{f}: has no caption" for n, f in self._files.items() if n not in self._captions]
        if lines:
            warn(listed("reading goes on despite these problems:", lines))

    def one_pass(self) -> Iterator[Pending]:
        for name, file in self._files.items():
            yield partial(dict, {self.key: file, "caption": self._captions.get(name, "")})


class VideoCaptionFilePairDataset(_Folder):
    """The clips and pictures in the folder `root`, in order of name. If `infinite`, it repeats.

    Each item has `video`, which is the file, and its `caption`.

    Example: `next(iter(VideoCaptionFilePairDataset("clips")))["caption"]`
    """

    key = "video"


class ImageCaptionFilePairDataset(_Folder):
    """The pictures in the folder `root`, in order of name. If `infinite`, it repeats.

    Each item has `image`, which is the file, and its `caption`.

    Example: `next(iter(ImageCaptionFilePairDataset("photos")))["caption"]`
    """

    key = "image"
