"""Datasets whose items are listed before they are read, so that a rank decodes only its own, and a
resume decodes none that it skips."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from torch.utils.data import IterableDataset

from tunebook.backends.torch.framework import stack
from tunebook.custom.data import stacked
from tunebook.custom.fingerprints import digest
from tunebook.data import layout
from tunebook.data.folders import refuse_blocking, within_folder
from tunebook.data.resumable import Position, Resumable, ResumableIterator, State, worker_share
from tunebook.data.scan import PICTURES, VIDEO, scan
from tunebook.errors import TunebookError, listed, warn
from tunebook.text import ordinary

Sample = dict[str, Any]
Share = tuple[int, int]  # a rank, and the world size
WHOLE = 0, 1


@dataclass(frozen=True)
class Pending:
    """An item that is known but for its pixels. Calling it gives a new dict each time."""

    facts: Sample
    key: str = ""  # under which the item has what `decode` gives, if it has more than `facts`
    decode: Callable[[], Any] = dict
    # Returns a digest that changes with the pixels, or None if they are new in each epoch.
    version: Callable[[], str | None] = str

    def __call__(self) -> Sample:
        return self.facts | ({self.key: self.decode()} if self.key else {})

    @property
    def label(self) -> str:
        """A digest of its name, window and caption, which is the same wherever its folder is."""
        path, start, caption = map(self.facts.get, ("path", "start", "caption"))
        return digest([Path(str(path)).name, repr(start), caption])


Unit = Pending | list[Pending]  # what one step of an iterator gives: an item, or a batch


def members(unit: Unit) -> list[Pending]:
    return unit if isinstance(unit, list) else [unit]


def batch_of(items: Sequence[Any]) -> Any:
    """Stacks the items' tensors and numbers, and lists their other values."""
    try:
        return stacked(items, stack)
    except (TunebookError, KeyError) as error:
        raise TunebookError(
            f"the items of a batch do not have the same keys and shapes "
            f"({error.__cause__ or error}). Pad texts to one length, or leave out batch_size"
        ) from error


class NoLengthError(TunebookError, TypeError):
    """`list` and `tqdm` ask for a length, and go on without one after a TypeError."""


class Listed(Resumable, IterableDataset[Sample]):
    """A dataset that can name its items without decoding them."""

    infinite = False
    seed = 0
    is_split = False  # among a DataLoader's workers, by what it reads from

    def one_pass(
        self, epoch: int, share: Share = WHOLE
    ) -> Iterator[tuple[int, Callable[[], Unit]]]:
        """Yields a share of an epoch, as ascending places, each with a function that gives what is
        there. An item is in the same share in every epoch."""
        raise NotImplementedError

    def __iter__(self) -> "Stream":
        return Stream(self)

    def _refuse_infinite(self) -> None:
        if self.infinite:
            raise NoLengthError("an infinite dataset has no length; leave out infinite=True")


class Stream(ResumableIterator[Any]):
    """An iterator from which a preprocessor can also take items that are not yet decoded."""

    def __init__(self, dataset: Listed) -> None:
        self.dataset, self._share = dataset, WHOLE
        super().__init__(dataset, self._units)

    def __next__(self) -> Sample:
        if (unit := self.take(WHOLE)) is None:
            raise StopIteration
        return dict(batch_of([item() for item in unit])) if isinstance(unit, list) else unit()

    @property
    def is_superseded(self) -> bool:
        """Whether it has ended, and the dataset has since been given another iterator or epoch."""
        return self._position.has_ended and self.dataset._position is not self._position

    def take(self, share: Share) -> Unit | None:
        """Returns a rank's next item or batch, or None at the end or if it has none at all."""
        if share != self._share:
            self._share, self._items = share, self._read(self._position)
        return next(self._items, None)

    def _units(self, at: Position) -> Iterator[Unit]:
        """A DataLoader asks its workers in turn, so each takes every nth, across epochs too."""
        dataset = self.dataset
        worker, workers = WHOLE if dataset.is_split else worker_share()
        while True:
            end = 0
            for place, unit_there in dataset.one_pass(at.epoch + at.lap, self._share):
                end = place + 1
                if place >= at.place + worker:
                    at.place, unit = place - worker + workers, unit_there()
                    at.notes = {"last": [at.lap, place, members(unit)[0].label]}
                    yield unit
                elif at.notes.get("last", ())[:2] == [at.lap, place]:
                    _refuse_other_item(unit_there(), at.notes["last"][2])
            if not (dataset.infinite and end):
                at.has_ended = True
                return
            at.lap, at.place = at.lap + 1, at.place - end


def _refuse_other_item(unit: Unit, label: str) -> None:
    """A source with no length has no digest, so this is all that shows it to be another."""
    if members(unit)[0].label != label:
        raise TunebookError(
            "this state is of other data: the last item before it is now another. A dataset of "
            "your own must give its items in the same order each time"
        )


def take(source: Iterator[Sample], share: Share) -> Unit | None:
    """Returns this rank's next item from an iterator of which every rank has its own copy."""
    if isinstance(source, Stream):
        return source.take(share)
    taken = list(islice(source, share[1]))[share[0] :]
    return Pending(dict(taken[0])) if taken else None


def digest_of_samples(samples: Sequence[Mapping[str, Any]]) -> str:
    """Returns a digest of undecoded items that is the same for a copy of their files."""
    return digest([{k: _mark(k, value) for k, value in sample.items()} for sample in samples])


_END = 4096  # the bytes that are read at each end of a file, since a folder may hold terabytes


def _mark(key: str, value: Any) -> Any:
    if key not in ("video", "image") or not isinstance(value, str | os.PathLike):
        return value
    path = Path(os.path.expanduser(value))
    with suppress(OSError), ordinary(path).open("rb") as file:
        head, size = file.read(_END), file.seek(0, os.SEEK_END)
        file.seek(max(size - _END, 0))
        return f"{path.name} {size} {zlib.crc32(head + file.read())}"
    return path.name


class Folder(Listed):
    key: ClassVar[str]

    def __init__(self, root: str | os.PathLike[str], infinite: bool = False) -> None:
        super().__init__()
        self.infinite = infinite
        folder = Path(os.path.expanduser(root)).resolve()
        media = VIDEO if self.key == "video" else [PICTURES]
        found = scan(folder, media)
        # A held-out file is no more for training than an excluded one.
        files = {name: file.file for name, file in found.files.items() if not file.mark}
        problems = within_folder(folder, found.problems + layout.pair_problems(files))
        refuse_blocking(problems)
        lines = list(map(str, problems))
        lines += [f"{f}: has no caption" for name, f in files.items() if name not in found.captions]
        if lines:
            warn(listed("reading goes on despite these problems:", lines))
        self.samples = [
            {self.key: file, "caption": found.captions.get(name, "")}
            for name, file in files.items()
        ]
        self._digest = digest_of_samples(self.samples)

    def __len__(self) -> int:
        self._refuse_infinite()
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return dict(self.samples[index])

    def one_pass(
        self, epoch: int, share: Share = WHOLE
    ) -> Iterator[tuple[int, Callable[[], Unit]]]:
        for place in range(share[0], len(self.samples), share[1]):
            yield place, partial(Pending, self.samples[place])

    def _settings(self) -> State:
        return {"data": self._digest, "infinite": self.infinite}


class VideoCaptionFilePairDataset(Folder):
    """The clips and pictures in the folder `root`, in order of name. If `infinite`, it repeats.

    Each item has `video`, which is the file, and its `caption`.

    Example: `next(iter(VideoCaptionFilePairDataset("clips")))["caption"]`
    """

    key = "video"


class ImageCaptionFilePairDataset(Folder):
    """The pictures in the folder `root`, in order of name. If `infinite`, it repeats.

    Each item has `image`, which is the file, and its `caption`.

    Example: `next(iter(ImageCaptionFilePairDataset("photos")))["caption"]`
    """

    key = "image"
