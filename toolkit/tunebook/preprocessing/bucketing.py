"""From a dataset of files to one of tensors, each at the size of its bucket."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch.utils.data import IterableDataset

from tunebook.custom.fingerprints import digest
from tunebook.data.buckets import View, centred_views, refuse_huge, words
from tunebook.data.data_file import Bucket
from tunebook.data.resumable import State
from tunebook.diffusion.noise import from_pixels
from tunebook.errors import TunebookError, counted, listed, warn
from tunebook.preprocessing import media
from tunebook.preprocessing.media import Measure
from tunebook.preprocessing.streams import (
    WHOLE,
    Folder,
    Listed,
    NoLengthError,
    Pending,
    Sample,
    Share,
    Unit,
    digest_of_samples,
    members,
)
from tunebook.training.streams import Purpose, Remainder, epoch_batches, stream
from tunebook.values import Buckets, Count, Positive, Rate, Side, Table, Windows, explain

_MOST_SKIPPED = 10_000  # before the first item that can be used


class _Options(Table):
    video_resolution_buckets: Buckets | None = None
    image_resolution_buckets: (
        Annotated[tuple[tuple[Side, Side], ...], Field(min_length=1)] | None
    ) = None
    reshape_mode: Literal["bicubic", "center_crop", "resize_crop", "random_crop"] = "bicubic"
    fps: Rate | None = None
    windows: Windows = 1
    seed: Count = 0
    id_token: str | None = None
    shuffle: bool = False
    batch_size: Positive | None = None
    remainder: Remainder = "keep"
    rank: Count = 0
    world_size: Positive = 1


def wrap_iterable_dataset_for_preprocessing(
    dataset: Iterable[Sample], dataset_type: str, config: Mapping[str, Any]
) -> "Bucketed":
    """Returns a dataset whose items are decoded to the size of their buckets, in [-1, 1].

    With a `dataset_type` of "video", an item's `video` is (frames, 3, height, width). With "image",
    its `image` is (3, height, width). `config` gives the buckets and the other keys that
    docs/preprocessing.md lists, such as `shuffle`, `seed` and `batch_size`. An unusable file is
    left out, with a warning of why. The result has `state_dict` and `load_state_dict`, and can be
    given to `tb.train`.

    Example:
        config = {"video_resolution_buckets": [[49, 256, 448]], "shuffle": True, "batch_size": 2}
        clips = wrap_iterable_dataset_for_preprocessing(files, "video", config)
    """
    if dataset_type not in ("video", "image"):
        raise TunebookError(f'dataset_type is "video" or "image", not {dataset_type!r}')
    try:
        options = _Options.model_validate(config)
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    stills = [(1, *size) for size in options.image_resolution_buckets or ()]
    buckets = list(options.video_resolution_buckets or ()) if dataset_type == "video" else stills
    if not buckets:
        raise TunebookError(f"config needs {dataset_type}_resolution_buckets")
    for bucket in buckets:
        refuse_huge(bucket)
    if options.rank >= options.world_size:
        raise TunebookError(f"rank is from 0 to world_size - 1, not {options.rank}")
    if options.remainder != "keep" and not options.batch_size and options.world_size == 1:
        raise TunebookError("remainder has no effect without batch_size or world_size")
    return Bucketed(dataset, dataset_type, buckets, stills or buckets, options)


class _Entry(NamedTuple):
    """One window of one of the source's items."""

    row: int  # the item's index in the source
    key: str  # under which the source has the file, the PIL image or the tensor
    name: str
    measure: Measure
    view: View


class Bucketed(Listed):
    """What `wrap_iterable_dataset_for_preprocessing` returns."""

    def __init__(
        self, source: Any, key: str, buckets: list[Bucket], stills: list[Bucket], options: _Options
    ) -> None:
        super().__init__()
        self.infinite, self.seed = isinstance(source, Listed) and source.infinite, options.seed
        self._key, self._options, self._buckets, self._stills = key, options, buckets, stills
        self._problems: dict[str, str] = {}
        self._source = source.samples if isinstance(source, Folder) else source
        self._has_index = not isinstance(self._source, IterableDataset) and all(
            hasattr(self._source, method) for method in ("__len__", "__getitem__")
        )
        # By torch's convention, an IterableDataset sees to that itself.
        self.is_split = (
            source.is_split if isinstance(source, Listed) else isinstance(source, IterableDataset)
        )
        if isinstance(source, Listed):
            self._digest = digest(source._settings())
        elif isinstance(source, list | tuple):
            self._digest = digest_of_samples(source)
        else:  # whose items may be slow to read, or come only once
            self._digest = f"{len(source)} items" if self._has_index else ""
        self._is_planned = bool(options.shuffle or options.batch_size or options.world_size > 1)
        if self._is_planned:  # now, or each of a DataLoader's workers would measure every file
            self._check_plan()

    def __len__(self) -> int:
        """Returns how many items or batches this rank gets in an epoch."""
        self._refuse_infinite()
        return self._length

    def __getitem__(self, index: int) -> Sample:
        """Returns an item. A random crop is drawn from NumPy's global generator, which `tb.train`
        seeds for each use of an example. Its `path` is only the file's name, so that a run can go
        on where the folder has another place."""
        is_random = self._options.reshape_mode == "random_crop"
        item = self.pending(index, int(np.random.randint(1 << 31)) if is_random else 0)()
        return item | {"path": os.path.basename(str(item["path"]))}

    @property
    def indices_by_bucket(self) -> list[list[int]]:
        """The indices of the items that can share a batch. `tb.train` reads this."""
        return self._grouped(range(len(self._entries)))

    def pending(self, index: int, position: int = 0) -> Pending:
        """Returns an item by its index, with the crop of a `position` in the random stream."""
        if self._is_planned:
            raise TunebookError(
                "whatever reads by index, as tb.train does, shuffles and batches the items itself. "
                "Take shuffle, batch_size and world_size out of the dataset's config"
            )
        return self._item(index, position)

    def one_pass(
        self, epoch: int, share: Share = WHOLE
    ) -> Iterator[tuple[int, Callable[[], Unit]]]:
        options, first = self._options, (epoch + 1) << 40
        if not self._is_planned:
            for place, found in islice(enumerate(self._listing(epoch)), share[0], None, share[1]):
                yield place, partial(self._pending, *found, first + place)
            return
        if share != WHOLE and options.world_size > 1:
            raise TunebookError(
                "the dataset's config and the preprocessor both share the data out among ranks; "
                "give the preprocessor already_sharded=True"
            )
        for place, batch in enumerate(self._plan(epoch, share)[options.rank :: options.world_size]):
            yield place, partial(self._unit, batch, first)

    def _settings(self) -> State:
        kind = {"dataset_type": self._key, "infinite": self.infinite}
        return {"data": self._digest, **kind, **self._options.model_dump()}

    def _unit(self, batch: list[int], first: int) -> Unit:
        items = [self._item(index, first + index) for index in batch]
        return items if self._options.batch_size else items[0]

    def _item(self, index: int, position: int) -> Pending:
        entry = self._entries[index]
        return self._pending(entry, self._source[entry.row], position)

    @cached_property
    def _length(self) -> int:
        return len(self._plan(0)) // self._options.world_size

    @cached_property
    def _entries(self) -> list[_Entry]:
        if not self._has_index:
            raise NoLengthError(
                "a length, shuffle, batch_size and world_size need a source with a length and an "
                f"index, such as a folder's dataset or a list, not a {type(self._source).__name__}"
            )
        return [entry for entry, _ in self._listing(0)]

    def _grouped(self, indices: Iterable[int]) -> list[list[int]]:
        """A clip's item has keys that a tensor's lacks, so the two share no batch."""
        groups = defaultdict(list)
        for index in indices:
            entry = self._entries[index]
            groups[entry.view.bucket, entry.measure.is_timed and self._key == "video"].append(index)
        return list(groups.values())

    def _plan(self, epoch: int, share: Share = WHOLE) -> list[list[int]]:
        """Returns an epoch's batches, for all of the config's ranks."""
        options, indices = self._options, range(len(self._entries))[share[0] :: share[1]]
        buckets: Sequence[Sequence[int]] = (
            self._grouped(indices) if options.batch_size else [indices]
        )
        sizes = options.batch_size or 1, options.world_size
        seed = options.seed if options.shuffle else None
        return epoch_batches(seed, epoch, buckets, *sizes, options.remainder)

    def _check_plan(self) -> None:
        options, count = self._options, len(self._plan(0))
        ranks, noun = options.world_size, "batches" if options.batch_size else "items"
        if not count:
            raise TunebookError(
                f"{counted(len(self._entries), 'item')} fill no batch for each rank; lower "
                'batch_size, or set remainder to "repeat"'
            )
        if count % ranks and (count < ranks or not self.infinite):
            raise TunebookError(
                f"{count} {noun} cannot be shared equally among {ranks} ranks, and a rank with "
                'fewer would leave the others waiting. Set remainder to "repeat" or "drop"'
            )
        for bucket in self.indices_by_bucket if options.remainder == "drop" else ():
            if len(bucket) < (options.batch_size or 1):
                warn(
                    f"the bucket {words(self._entries[bucket[0]].view.bucket)} is never used: it "
                    f'has only {counted(len(bucket), "item")}, and remainder is "drop"'
                )

    def _samples(self, epoch: int) -> Iterable[Sample]:
        source = self._source
        if isinstance(source, Listed):
            return (item() for _, unit in source.one_pass(epoch) for item in members(unit()))
        samples: Iterable[Sample] = source
        return map(source.__getitem__, range(len(source))) if self._has_index else samples

    def _listing(self, epoch: int) -> Iterator[tuple[_Entry, Sample]]:
        has_given, skipped = False, set[str]()
        for index, sample in enumerate(self._samples(epoch)):
            keys = (self._key, "video", "image")
            key = next((option for option in keys if sample.get(option) is not None), None)
            if key is None:
                raise TunebookError(f'item {index} has no "{self._key}"; it has {list(sample)}')
            value = sample[key]
            name = os.fspath(value) if isinstance(value, str | os.PathLike) else f"item {index}"
            try:
                measure = media.measure(value, name)
                views = self._views(measure)
            except ValueError as error:
                if name not in self._problems:
                    warn(f"{name}: is left out, since it {error}")
                self._problems[name] = f"{name}: {error}"
                if not has_given and (name in skipped or len(skipped) >= _MOST_SKIPPED):
                    break  # an endless dataset that has nothing to give
                skipped.add(name)
                continue
            has_given = True
            for view in views:
                yield _Entry(index, key, name, measure, view), sample
        if skipped and not has_given:
            raise TunebookError(listed("no item can be used:", list(self._problems.values())))

    def _views(self, measure: Measure) -> list[View]:
        options, frames = self._options, measure.frames if self._key == "video" else 0
        among = self._buckets if frames else self._stills
        fps = options.fps if measure.is_timed else None
        return centred_views(measure.size, frames, measure.seconds, among, fps, options.windows)

    def _pending(self, entry: _Entry, sample: Sample, position: int) -> Pending:
        value, window = sample[entry.key], entry.view.window
        assert window
        facts = {"path": entry.name} | {k: each for k, each in sample.items() if k != entry.key}
        if self._key == "video" and entry.measure.is_timed:
            facts |= {"fps": window.fps, "start": window.start}
        if token := self._options.id_token:
            facts["caption"] = f"{token} {facts.get('caption') or ''}".strip()
        decode = partial(self._decode, entry, value, position)
        return Pending(facts, self._key, decode, partial(self._version, entry, value))

    def _version(self, entry: _Entry, value: Any) -> str | None:
        mode = self._options.reshape_mode
        return None if mode == "random_crop" else f"{media.version(value)} {entry.view} {mode}"

    def _decode(self, entry: _Entry, value: Any, position: int) -> torch.Tensor:
        options, view, place = self._options, entry.view, 0.5
        if options.reshape_mode == "random_crop":
            place = stream(options.seed, Purpose.CHOICE, position).random_sample()
        assert view.window
        try:
            opened = media.open_media(value, entry.name)
            if view not in self._views(opened.measure):
                raise ValueError("has changed, and no longer suits its bucket; wrap the data again")
            pixels = opened.read(view.window, view.size, place, options.reshape_mode == "bicubic")
        except ValueError as error:
            raise TunebookError(f"{entry.name}: {error}") from error
        values = torch.from_numpy(from_pixels(pixels))
        return values if self._key == "video" else values[0]
