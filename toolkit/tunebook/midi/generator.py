"""Batches of tokens and texts, for a training loop of your own."""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from tunebook.data.resumable import (
    Position,
    Resumable,
    ResumableIterator,
    State,
    refuse_other_state,
    refuse_under,
    worker_share,
)
from tunebook.errors import TunebookError, require, warn
from tunebook.midi.datasets import Dataset, RawExample, Transposer, VelocityAugmenter, by_index
from tunebook.midi.embedder import Embedder
from tunebook.midi.music import Midi, Vocab
from tunebook.midi.rows import Layout, Piece, Rows
from tunebook.midi.score import recaption
from tunebook.midi.vocab import FOLDED, Losses, in_words
from tunebook.training.streams import Purpose, stream

require("torch", "A DataGenerator", "torch")

import torch  # noqa: E402
from torch.utils.data import IterableDataset  # noqa: E402

Augmenter = Callable[[RawExample, np.random.RandomState], RawExample]
_FIELDS = ("segments", "positions", "texts", "ids", "encoder_input_ids", "encoder_attention_mask")
_LEAST = {"batch_size": 1, "seq_len": 1, "min_seq_len": 0, "workers": 0, "seed": 0}
_LAYOUT = (
    "split",
    "ranksize",
    "batch_size",
    "seq_len",
    "min_seq_len",
    "continuous",
    "pack",
    "seed",
)
_ONLY_FOR_BATCHES = ("batch_size", "min_seq_len", "workers", "device", "continuous", "pack")
_TEXT_TOKENS = 128  # of an example that is read by index, without max_text_tokens


class Batch(SimpleNamespace):
    """A batch of tokens and texts. Displaying it shows its rows."""

    def _repr_png_(self) -> bytes:
        from tunebook.midi.views.rolls import packing_figure
        from tunebook.views.style import png

        tokens = next(iter(vars(self).values()))
        return png(packing_figure(tokens.cpu().numpy(), self.segments.cpu().numpy()))


@dataclass
class _Progress:
    """How far an epoch's layout has got. A resume goes on from this, and so encodes only the
    examples that are `unfinished`."""

    order: str
    batches: int = 0
    read: int = 0  # examples
    last: int = 0  # a checksum of the last example that was read, to tell other data by
    unfinished: list[Any] = field(default_factory=list)  # the items of `Layout.unfinished`
    lost: Losses = field(default_factory=Counter)


@dataclass(eq=False)
class DataGenerator(Resumable, IterableDataset[Any]):
    """Batches a dataset as tokens of (`batch_size`, `seq_len`, columns), with their texts.

    With `pack`, a row holds several examples. With `continuous`, what overflows a row goes on in
    the next batch. `tokenize` turns the texts into ids, and `augmenter` varies each example.
    Nothing is read until `generate` is iterated. docs/midi.md describes the other arguments.

    It is also a dataset. Iterating it gives each epoch in turn, and `state_dict` saves the
    position. Its length and its index are of single examples, for `tb.train`.

    Example:
        for batch in DataGenerator(FolderDataset("songs"), pack=True).generate():
            print(batch.tokens.shape, batch.texts)
    """

    dataset: Dataset
    vocab: Vocab = field(default_factory=Vocab)
    split: int = 0
    ranksize: tuple[int, int] = (0, 1)
    batch_size: int = 8
    seq_len: int = 256
    min_seq_len: int = 1
    max_text_tokens: int | None = None
    token_field: str = "tokens"
    workers: int = 1
    device: Any = "cpu"
    tokenize: Callable[[list[str]], Mapping[str, Any]] | None = None
    continuous: bool = False
    pack: bool = False
    augmenter: Augmenter | Sequence[Augmenter] = ()
    seed: int = 0
    losses: Losses = field(default_factory=Counter, init=False)  # of the latest `generate`

    def __post_init__(self) -> None:
        Resumable.__init__(self)
        self._warned_of: set[str] = set()
        self._shuffled_for = 0  # the epoch whose order this process has given the dataset
        for name, least in _LEAST.items():
            refuse_under(least, name, getattr(self, name))
        if self.max_text_tokens is not None:
            refuse_under(1, "max_text_tokens", self.max_text_tokens)
        if not isinstance(self.dataset, Dataset):
            raise TunebookError("dataset should be a Dataset, such as FolderDataset(folder)")
        if isinstance(self.augmenter, type):
            raise TunebookError(f"augmenter is a class; give {self.augmenter.__name__}()")
        if isinstance(self.tokenize, Embedder):
            raise TunebookError("tokenize is an Embedder; give its `tokenize`")
        if self.token_field in _FIELDS:
            raise TunebookError(
                f'a batch already has "{self.token_field}"; name the tokens otherwise'
            )

    def shuffle(self) -> None:
        """Goes to the next epoch: another order, and other descriptions and augmentations."""
        self._go_to(epoch := self.epoch + 1)
        self._shuffle_for(epoch)

    def generate(self, force_batches: int | None = None, order: str = "random") -> Iterator[Batch]:
        """Yields an epoch's batches, or after `load_state_dict` the rest of them. With
        `force_batches`, the epoch has exactly that many: it stops early, or goes on with batches
        that are all padding."""
        if force_batches is not None:
            refuse_under(0, "force_batches", force_batches)
        at = self._begin(moves_on=False)
        yield from self._batches(at, order, force_batches, lambda: force_batches or 0, (0, 1))

    def __iter__(self) -> ResumableIterator[Batch]:
        """Returns an iterator over the next epoch. A rank with fewer batches than another adds
        batches of padding, so that none is left waiting."""
        return ResumableIterator(self, self._epoch_from)

    def num_batches(self, order: str = "random") -> int:
        """Returns the number of batches in this epoch. It tokenises every example to find out."""
        return self._count_batches(self.epoch, self.ranksize[0], order)

    def state_dict(self) -> State:
        """Returns the position as JSON values. With a DataLoader's workers, save a
        StatefulDataLoader's state instead.

        Example: `torch.save({"step": step, "data": generator.state_dict()}, path)`
        """
        state = super().state_dict()
        return state | {"shuffles": self._shuffles_for(state["epoch"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `generate` or iterator go on from `state`, which `state_dict` gave. It
        raises if that was with other data or settings.

        Example: `generator.load_state_dict(torch.load(path)["data"])`
        """
        refuse_other_state(state, {}, "shuffles")
        self._position_in(state)  # which refuses another's before the dataset is touched
        self.dataset._shuffle_to(state["shuffles"], self.seed)
        super().load_state_dict(state)
        self._shuffled_for = state["epoch"]

    def __len__(self) -> int:
        """Returns the number of examples in the split. For the batches, see `num_batches`."""
        return self.dataset.num_examples().get(self.split, 0)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Returns an example as one row of a batch, in a dict. Its randomness is drawn from NumPy's
        global generator, which `tb.train` seeds for each use of an example."""
        random = stream(self.seed, Purpose.CHOICE, int(np.random.randint(1 << 62)))
        piece, lost = self._encode(self._by_index[index], index, random)
        if (spare := len(piece.tokens) - self.seq_len) > 0:
            lost["examples cut to a random stretch, being longer than seq_len"] += 1
            start = random.randint(spare + 1)
            piece = piece._replace(tokens=piece.tokens[start:][: self.seq_len], start=start)
        most = self.max_text_tokens or _TEXT_TOKENS
        fields = self._fields([[piece]], most, lost)
        if new := [what for what in +lost if what not in self._warned_of]:
            self._warned_of.update(new)
            warn(f"example {piece.id!r} lost these, as others may: {in_words(+lost)}")
        row = {name: values[0] for name, values in fields.items() if values is not None}
        for name in row.keys() & _FIELDS[-2:]:
            row[name] = np.pad(row[name], (0, most - len(row[name])))
        return row

    @cached_property
    def _by_index(self) -> Sequence[RawExample]:
        if tuple(self.ranksize) != (0, 1):
            raise TunebookError("tb.train shares the examples out itself; leave ranksize out")
        defaults = vars(DataGenerator)
        if idle := [name for name in _ONLY_FOR_BATCHES if getattr(self, name) != defaults[name]]:
            warn(
                "whatever reads by index, as tb.train does, makes its own batches of one example "
                f"a row. These of the DataGenerator's settings have no effect: {', '.join(idle)}"
            )
        return by_index(self.dataset._checked(self.split, (0, 1), "id"))

    def _settings(self) -> State:
        return {
            "data": self.dataset._identity(),
            **{name: getattr(self, name) for name in _LAYOUT},
            "vocab": repr(self.vocab),
            "augmenter": list(map(_name_of, self._augmenters())),
            "max_text_tokens": self.max_text_tokens,
        }

    def _augmenters(self) -> Sequence[Augmenter]:
        return [self.augmenter] if callable(self.augmenter) else self.augmenter or ()

    def _shuffles_for(self, epoch: int) -> int:
        """The dataset may also have been shuffled by itself, or by another generator."""
        return self.dataset._times_shuffled + epoch - self._shuffled_for

    def _shuffle_for(self, epoch: int) -> None:
        self.dataset._shuffle_to(self._shuffles_for(epoch), self.seed)
        self._shuffled_for = epoch

    def _epoch_from(self, at: Position) -> Iterator[Batch]:
        def most_of_other_ranks() -> int:
            others = (rank for rank in range(self.ranksize[1]) if rank != self.ranksize[0])
            return max((self._count_batches(at.epoch, r, "random") for r in others), default=0)

        return self._batches(at, "random", None, most_of_other_ranks, worker_share())

    def _count_batches(self, epoch: int, rank: int, order: str) -> int:
        return sum(1 for _ in self._rows(epoch, rank, _Progress(order)))

    def _batches(
        self,
        at: Position,
        order: str,
        most: int | None,
        least: Callable[[], int],
        share: tuple[int, int],
    ) -> Iterator[Batch]:
        """Each of a DataLoader's workers lays out every batch and collates its `share`, so their
        number changes no batch."""
        progress, (worker, workers) = _Progress(**(at.notes or {"order": order})), share
        if progress.order != order:
            raise TunebookError(
                f'the loaded state is of the order "{progress.order}", not "{order}"'
            )
        self.losses = progress.lost = lost = Losses(progress.lost)
        epoch = self._rows(at.epoch, self.ranksize[0], progress)

        def padding() -> Iterator[Rows]:
            for _ in range(progress.batches, least()):
                progress.batches += 1
                yield [[]] * self.batch_size

        with closing(epoch):
            batches = chain(epoch, padding())
            while (most is None or progress.batches < most) and (rows := next(batches, None)):
                if progress.batches > at.place + worker:
                    batch = self._collate(rows, lost)
                    at.place += workers
                    at.notes = vars(progress) | {"lost": dict(lost)}
                    yield batch
            at.has_ended = True
            if +lost and not worker:
                warn(f"this epoch left out or changed these: {in_words(+lost)}")
            if most is not None and next(epoch, None):
                lost["epochs cut short by force_batches"] += 1  # which was asked for, so no warning

    def _rows(self, epoch: int, rank: int, progress: _Progress) -> Generator[Rows, None, None]:
        """Yields a rank's batches from `progress` on, and keeps that up to date."""
        self._shuffle_for(epoch)
        world_size, unfinished = self.ranksize[1], dict(progress.unfinished)
        raws = self.dataset._checked(self.split, (rank, world_size), progress.order)
        earlier, later = _split_at(raws, progress.read, {*unfinished, progress.read - 1})
        last = earlier.get(progress.read - 1)
        if progress.read and (last is None or _checksum(last) != progress.last):
            raise TunebookError(
                "the loaded state is of other data: the last example before it is now another. A "
                "dataset must give the same order after the same number of calls of `shuffle`"
            )

        def encode(place: int, raw: RawExample) -> tuple[RawExample, Piece, Losses]:
            """Its randomness is seeded by its place, so all workers agree."""
            random = stream(self.seed, Purpose.CHOICE, epoch << 48 | place * world_size + rank)
            return raw, *self._encode(raw, place, random)

        def usable(encoded: Iterable[tuple[RawExample, Piece, Losses]]) -> Iterator[Piece]:
            nonlocal last
            for raw, piece, lost in encoded:
                last, progress.read = raw, piece.place + 1
                if len(piece.tokens) < self.min_seq_len:
                    progress.lost["examples shorter than min_seq_len"] += 1
                    continue
                if len(piece.tokens) > self.seq_len and not self.continuous:
                    progress.lost["examples split over rows, being longer than seq_len"] += 1
                progress.lost.update(lost)
                yield piece

        resumed = [(encode(place, earlier[place])[1], given) for place, given in unfinished.items()]
        work = (partial(encode, *pair) for pair in enumerate(later, progress.read))
        shape = self.batch_size, self.seq_len
        with closing(_in_order(work, self.workers)) as encoded:
            layout = Layout(resumed, usable(encoded), *shape, self.continuous, self.pack)
            for rows in layout:
                assert last
                progress.batches, progress.last = progress.batches + 1, _checksum(last)
                progress.unfinished = list(layout.unfinished.items())
                yield rows
        if last:  # which may have been left out, after the last batch
            progress.last = _checksum(last)

    def _encode(
        self, raw: RawExample, place: int, random: np.random.RandomState
    ) -> tuple[Piece, Losses]:
        try:
            for augment in self._augmenters():
                raw = augment(raw, random)
            descs = [raw.descs] if isinstance(raw.descs, str) else raw.descs or [""]
            text = descs[random.randint(len(descs))]
            other = None
            if raw.accomps:
                other = Midi.read(raw.accomps[random.randint(len(raw.accomps))])
            tokens, lost = self.vocab.encode(Midi.read(raw.example), other)
            text = recaption(text, self.vocab.decode(tokens)) if lost[FOLDED] else text
        except Exception as error:
            error.add_note(f"in example {getattr(raw, 'id', place)!r}")
            raise
        return Piece(tokens, text, raw.id, place), lost

    def _collate(self, batch: Rows, lost: Losses) -> Batch:
        fields = self._fields(batch, self.max_text_tokens, lost)
        arrays = {name: each for name, each in fields.items() if isinstance(each, np.ndarray)}
        return Batch(**fields | {k: torch.as_tensor(a).to(self.device) for k, a in arrays.items()})

    def _fields(self, batch: Rows, most_text: int | None, lost: Losses) -> dict[str, Any]:
        shape = len(batch), self.seq_len
        tokens = np.zeros((*shape, len(self.vocab.columns)), np.int64)
        segments, positions, pieces = np.full(shape, -1), np.zeros(shape, np.int64), list[Piece]()
        for number, row in enumerate(batch):
            end = 0
            for piece in row:
                span = number, slice(end, end + len(piece.tokens))
                end += len(piece.tokens)
                tokens[span], segments[span] = piece.tokens, len(pieces)
                positions[span] = piece.start + np.arange(len(piece.tokens))
                pieces.append(piece)
            # Without packing, row n has text n. With it, an empty batch still has one to encode.
            if not row and not (self.pack and pieces):
                pieces.append(Piece(tokens[0, :0], "", None))
        texts, ids = [piece.text for piece in pieces], [piece.id for piece in pieces]
        values = tokens, segments, positions, texts, ids, *self._tokenized(texts, most_text, lost)
        return dict(zip((self.token_field, *_FIELDS), values, strict=True))

    def _tokenized(self, texts: list[str], most: int | None, lost: Losses) -> tuple[Any, Any]:
        if self.tokenize is None:
            return None, None
        encoded = self.tokenize(texts)
        ids, mask = (np.asarray(encoded[key]) for key in ("input_ids", "attention_mask"))
        if most:
            lost["texts cut to max_text_tokens"] += int(mask[:, most:].any(1).sum())
        return ids[:, :most], mask[:, :most]


def _name_of(augmenter: Augmenter) -> str:
    """Returns a name that is the same in every process. Ours have their settings in it."""
    if isinstance(augmenter, Transposer | VelocityAugmenter):
        return repr(augmenter)
    return getattr(augmenter, "__name__", type(augmenter).__name__)


def _checksum(raw: RawExample) -> int:
    notes = Midi.read(raw.example).notes
    content = [notes[column].tobytes() for column in ("start", "duration", "pitch", "velocity")]
    return zlib.crc32(b"".join([*content, ascii(list(raw.descs or ())).encode()]))


def _split_at(
    examples: Iterable[RawExample], place: int, wanted: set[int]
) -> tuple[dict[int, RawExample], Iterator[RawExample]]:
    """Returns the `wanted` examples before a place, and all from there on."""
    if isinstance(examples, Sequence):
        earlier = {at: examples[at] for at in sorted(wanted) if 0 <= at < len(examples)}
        return earlier, map(examples.__getitem__, range(place, len(examples)))
    rest = iter(examples)
    return {at: raw for at, raw in enumerate(islice(rest, place)) if at in wanted}, rest


def _in_order(work: Iterable[Callable[[], Any]], workers: int) -> Generator[Any, None, None]:
    """Yields results in order, computing a few ahead. An error is raised in its turn too."""
    if workers <= 1:
        yield from (call() for call in work)
        return
    pool, waiting = ThreadPoolExecutor(workers, "tunebook-midi"), deque[Future[Any]]()

    def submitted() -> Iterator[Future[Any]]:
        try:
            yield from map(pool.submit, work)
        except Exception as error:  # the dataset's own
            failed = Future[Any]()
            failed.set_exception(error)
            yield failed

    try:
        for future in submitted():
            waiting.append(future)
            if len(waiting) > 4 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
