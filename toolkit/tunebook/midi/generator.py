"""Datasets, augmenters and batches of tokens and texts, for a training loop of your own."""

import numbers
import os
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from tunebook.data.data_file import DataFile
from tunebook.data.examples import survey
from tunebook.data.folders import finder
from tunebook.errors import TunebookError, require, warn
from tunebook.midi import songs, t5
from tunebook.midi.batches import pack, padded
from tunebook.midi.config import MidiConfig
from tunebook.midi.music import Midi, Vocab
from tunebook.midi.score import recaption, shifts, varied
from tunebook.midi.songs import SONGS, Song, song_of
from tunebook.midi.vocab import FOLDED, Losses, Tokens, in_words
from tunebook.training.config import revise
from tunebook.training.streams import Purpose, stream

ORDERS = ("random", "id")
_SHUFFLE_BUFFER = 16  # songs in memory at a time, whose phrases are shuffled together


@dataclass(frozen=True)
class RawExample:
    """A piece of music. Each use picks one of its `descs`, and one of any `accomps` to accompany
    it.

    Example: `RawExample("a", ["low bass"], Midi.read("bass.mid"))`
    """

    id: Any
    descs: Sequence[str]
    example: Any  # a Midi, or whatever `Midi.read` takes
    accomps: Sequence[Any] = ()


class Dataset(ABC):
    """A source of examples. Split 0 is for training, and split 1 is held out."""

    @abstractmethod
    def num_examples(self) -> Mapping[int, int]:
        """Returns the number of examples in each split, over all ranks."""

    @abstractmethod
    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterable[RawExample]:
        """Yields one rank's share of a split. `ranksize` is (rank, world size)."""

    def shuffle(self) -> None:  # noqa: B027 (a dataset may have only one order)
        """Moves on to another "random" order."""

    def stream_examples(
        self, split: int = 0, ranksize: tuple[int, int] = (0, 1), order: str = "random"
    ) -> Iterator[RawExample]:
        """Returns one rank's examples of a split. `ranksize` is (rank, world size), and `order` is
        "random" or "id".
        """
        if order not in ORDERS:
            raise TunebookError(f'order is "random" or "id", not {order!r}')
        if not 0 <= ranksize[0] < ranksize[1]:
            raise TunebookError(f"ranksize is (rank, world size), so it cannot be {ranksize}")
        if split not in (splits := self.num_examples()):
            raise TunebookError(f"there is no split {split!r}; there are {list(splits)}")
        return iter(self.stream_examples_impl(split, ranksize, order))


class _Listed(NamedTuple):
    example: DataFile
    first_id: int
    phrases: int


class FolderDataset(Dataset):
    """The phrases that a run on the folder `root` would train on and hold out.

    A phrase is up to `bars` long. `held_out_share` of the songs go into split 1, and `seed` decides
    the random order. Every file is checked at once, and only its name and caption stay in memory.

    Example: `FolderDataset("songs", bars=2).num_examples()`
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        bars: int = 4,
        held_out_share: float = 0.1,
        seed: int = 0,
    ) -> None:
        keys = {"data": root, "bars": bars, "held_out_share": held_out_share, "seed": seed}
        # Long enough to cut no phrase: how much fits in a row is the generator's business.
        base = MidiConfig(model="-", data=Path(), out=Path(), sequence_length=4096)
        self._config = revise(base, {**keys, "caption_variants": True})
        self._find, self._epoch = finder(self._config.data), 0
        self._splits: dict[int, list[_Listed]] = {0: [], 1: []}
        self.losses = Counter[str]()  # what the songs have and their phrases do not
        count = 0
        for example in survey(self._config.dataset, [SONGS]).examples:
            song = self._read(example)
            self._splits[example.held_out].append(_Listed(example, count, len(song.phrases)))
            count += len(song.phrases)
            lost = {**song.score.unread, "tempo changes": len(song.score.tempos) - 1}
            self.losses += Counter(lost)

    def __repr__(self) -> str:
        counts = self.num_examples()
        sizes = (
            f"{counts[k]:,} phrases of {len(listed):,} songs" for k, listed in self._splits.items()
        )
        return "<{}: {}, and held out, {}>".format(self._config.data.name, *sizes)

    def num_examples(self) -> dict[int, int]:
        return {
            split: sum(song.phrases for song in listed) for split, listed in self._splits.items()
        }

    def songs(self, split: int = 0) -> list[str]:
        """Returns the paths of a split's songs, within the folder."""
        return [listed.example.path for listed in self._splits.get(split, ())]

    def shuffle(self) -> None:
        self._epoch += 1

    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterator[RawExample]:
        """Yields one rank's phrases. Ranks take turns, so their shares differ by at most one."""
        random, listed = stream(self._config.seed, Purpose.ORDER, self._epoch), self._splits[split]

        def ordered(items: list[Any]) -> list[Any]:
            return [items[at] for at in random.permutation(len(items))] if order != "id" else items

        (rank, world_size), listed, passed = ranksize, ordered(listed), 0
        for start in range(0, len(listed), _SHUFFLE_BUFFER):
            group = listed[start : start + _SHUFFLE_BUFFER]
            places = ordered(
                [(entry, number) for entry in group for number in range(entry.phrases)]
            )
            share = places[(rank - passed) % world_size :: world_size]
            passed += len(places)
            read = {entry: self._read(entry.example) for entry in dict(share)}
            for entry, number in share:
                song = read[entry]
                phrase = Midi.read(song.phrase(number))
                others = [Midi.read(song.backing(other)) for other in song.backings(number)]
                yield RawExample(entry.first_id + number, song.captions(phrase), phrase, others)

    def _read(self, example: DataFile) -> Song:
        return song_of(songs.read_again(self._find(example.path), example), example, self._config)


@dataclass(frozen=True)
class TrivialAugmenter:
    """An augmenter that changes nothing."""

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return example


@dataclass(frozen=True)
class Transposer:
    """Transposes an example and its accompaniments together, by up to `semitones` either way.

    It takes no note of the example below `lowest_pitch` or above `highest_pitch`.

    Example: `DataGenerator(dataset, augmenter=Transposer(semitones=3))`
    """

    semitones: int = 5
    lowest_pitch: int = 0
    highest_pitch: int = 127

    def __post_init__(self) -> None:
        if (
            self.semitones not in range(128)
            or not 0 <= self.lowest_pitch <= self.highest_pitch <= 127
        ):
            raise TunebookError(
                f"{self}: needs whole semitones from 0 up, and a range within 0 to 127"
            )

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        lead, *others = map(Midi.read, (example.example, *example.accomps))
        inside = shifts([lead], self.semitones, self.lowest_pitch, self.highest_pitch)
        playable = shifts([lead, *others], self.semitones, 0, 127)
        start, stop = max(inside.start, playable.start), min(inside.stop, playable.stop)
        return _varied(example, int(random.randint(start, stop)), 0)


@dataclass(frozen=True)
class VelocityAugmenter:
    """Makes all of an example louder or softer, by up to `amount` of MIDI's 127.

    Example: `DataGenerator(dataset, augmenter=[Transposer(), VelocityAugmenter(8)])`
    """

    amount: int = 12

    def __post_init__(self) -> None:
        if self.amount not in range(128):
            raise TunebookError(f"{self}: amount is a whole number from 0 to 127")

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return _varied(example, 0, int(random.randint(-self.amount, self.amount + 1)))


def _varied(example: RawExample, semitones: int, louder: int) -> RawExample:
    """Returns the varied example. Generated captions are rewritten, and a user's own are kept."""
    scores = [Midi.read(source) for source in (example.example, *example.accomps)]
    lead, *others = (varied(score, semitones, louder) for score in scores)
    descs = example.descs
    if semitones and not isinstance(descs, str):
        descs = [recaption(text, lead) for text in descs]
    return replace(example, descs=descs, example=lead, accomps=others)


class Piece(NamedTuple):
    """An example's tokens, or some of them."""

    tokens: Tokens
    text: str
    id: object
    start: int = 0  # where in the example it begins

    def cut(self, count: int) -> tuple["Piece", "Piece | None"]:
        rest = self._replace(tokens=self.tokens[count:], start=self.start + count)
        return self._replace(tokens=self.tokens[:count]), rest if len(rest.tokens) else None


Rows = list[list[Piece]]


def whole_rows(examples: Iterable[Piece], count: int, width: int, packed: bool) -> Iterator[Rows]:
    """Yields batches of `count` rows. Only an example that is longer than a row is cut."""
    pieces = (piece for example in examples for piece in _fitting(example, width))
    rows = pack(pieces, lambda piece: len(piece.tokens), width) if packed else ([p] for p in pieces)
    while batch := list(islice(rows, count)):
        yield batch + [[] for _ in range(count - len(batch))]


def _fitting(example: Piece | None, width: int) -> Iterator[Piece]:
    while example:
        piece, example = example.cut(width)
        yield piece


def continuous_rows(
    examples: Iterable[Piece], count: int, width: int, packed: bool
) -> Iterator[Rows]:
    """Yields batches in which what overflows a row goes on in the same row of the next batch."""
    source, left = iter(examples), list[Piece | None]([None] * count)
    while True:
        batch: Rows = [[] for _ in range(count)]
        for lane, row in enumerate(batch):
            room = width
            while room and (packed or not row) and (example := left[lane] or next(source, None)):
                piece, left[lane] = example.cut(room)
                row.append(piece)
                room -= len(piece.tokens)
        if not any(batch):
            return
        yield batch


_END, _FIRST_BYTE = 1, 3  # as in ByT5, where 0 is padding


class Embedder:
    """A frozen T5 encoder and its tokenizer, from a hub name or a folder, on a `device`.

    With `load_pretrained_weights=False` it downloads nothing, and is a small random T5 with a token
    for each byte.

    Example:
        embedder = Embedder()
        encodings = embedder(**embedder.tokenize(["low bass"]))
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "google-t5/t5-small",
        *,
        load_pretrained_weights: bool = True,
        device: Any = "cpu",
    ) -> None:
        require("torch", "An Embedder", "torch", "transformers")

        self._tokenizer, self._device = None, device
        if load_pretrained_weights:
            path = os.path.expanduser(model)
            found = t5.locate(os.path.realpath(path) if os.path.isdir(path) else path)
            self._model, self._tokenizer = t5.load(found.folder), t5.tokenizer(found.folder)
        else:
            self._model = t5.untrained(_FIRST_BYTE + 256)
        self._model.to(device)
        self.width: int = self._model.config.d_model

    def tokenize(self, texts: str | Sequence[str]) -> dict[str, Any]:
        """Returns `input_ids` and `attention_mask`, each (texts, longest)."""
        import torch

        rows = [
            np.array(self._ids(text)) for text in ([texts] if isinstance(texts, str) else texts)
        ]
        return {
            "input_ids": torch.from_numpy(padded(rows)),
            "attention_mask": torch.from_numpy(padded([np.ones_like(row) for row in rows])),
        }

    def detokenize(self, input_ids: Any) -> list[str]:
        """Returns a text for each row of (texts, tokens)."""
        rows = input_ids.reshape(-1, input_ids.shape[-1]).tolist()
        if self._tokenizer:
            return list(self._tokenizer.batch_decode(rows, skip_special_tokens=True))
        raws = (bytes(token - _FIRST_BYTE for token in row if token >= _FIRST_BYTE) for row in rows)
        return [_text(raw) for raw in raws]

    def __call__(self, input_ids: Any, attention_mask: Any) -> Any:
        """Returns the encodings as (texts, tokens, `width`), with no gradient."""
        ids, mask = input_ids.to(self._device), attention_mask.to(self._device)
        return self._model(ids, mask).last_hidden_state

    def _ids(self, text: str) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text, verbose=False))
        return [*(byte + _FIRST_BYTE for byte in text.encode(errors="surrogatepass")), _END]


def _text(raw: bytes) -> str:
    try:
        return raw.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # cut within a letter
        return raw.decode(errors="replace")


Augmenter = Callable[[RawExample, np.random.RandomState], RawExample]
_FIELDS = ("segments", "positions", "texts", "ids", "encoder_input_ids", "encoder_attention_mask")
_LEAST = {"batch_size": 1, "seq_len": 1, "min_seq_len": 0, "workers": 0, "seed": 0}


class Batch(SimpleNamespace):
    """A batch of tokens and texts. Displaying it shows its rows."""

    def _repr_png_(self) -> bytes:
        from tunebook.midi.views.rolls import packing_figure
        from tunebook.views.style import png

        tokens = next(iter(vars(self).values()))
        return png(packing_figure(tokens.cpu().numpy(), self.segments.cpu().numpy()))


@dataclass(eq=False)
class DataGenerator:
    """Batches a dataset as tokens of (`batch_size`, `seq_len`, columns), with their texts.

    With `pack`, a row holds several examples. With `continuous`, what overflows a row goes on in
    the next batch. `tokenize` turns the texts into ids, and `augmenter` varies each example.
    Nothing is read until `generate` is iterated. docs/midi.md describes the other arguments.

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
    epoch: int = field(default=0, init=False)
    losses: Losses = field(default_factory=Counter, init=False)  # of the latest `generate`

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            _refuse_under(least, name, getattr(self, name))
        if self.max_text_tokens is not None:
            _refuse_under(1, "max_text_tokens", self.max_text_tokens)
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
        self.epoch += 1
        self.dataset.shuffle()

    def generate(self, force_batches: int | None = None, order: str = "random") -> Iterator[Batch]:
        """Yields an epoch's batches. With `force_batches`, it yields exactly that many: it stops
        early, or goes on with batches that are all padding."""
        if force_batches is not None:
            _refuse_under(0, "force_batches", force_batches)
        self.losses = lost = Losses()
        batches = epoch = self._rows(order, lost)
        if force_batches is not None:
            empty: Rows = [[]] * self.batch_size
            batches = islice(chain(batches, repeat(empty)), force_batches)
        for batch in batches:
            yield self._collate(batch, lost)
        if +lost:
            warn(f"this epoch left out or changed these: {in_words(+lost)}")
        if force_batches is not None and next(epoch, None):
            lost["epochs cut short by force_batches"] += 1  # which was asked for, so no warning

    def num_batches(self, order: str = "random") -> int:
        """Returns the number of batches in this epoch. It tokenises every example to find out."""
        return sum(1 for _ in self._rows(order, Losses()))

    def _rows(self, order: str, lost: Losses) -> Iterator[Rows]:
        lay_out = continuous_rows if self.continuous else whole_rows
        return lay_out(self._examples(order, lost), self.batch_size, self.seq_len, self.pack)

    def _examples(self, order: str, lost: Losses) -> Iterator[Piece]:
        raw = self.dataset.stream_examples(self.split, self.ranksize, order)
        work = (partial(self._encode, example, self.epoch, at) for at, example in enumerate(raw))
        for piece, example_lost in _in_order(work, self.workers):
            if len(piece.tokens) < self.min_seq_len:
                lost["examples shorter than min_seq_len"] += 1
                continue
            if len(piece.tokens) > self.seq_len and not self.continuous:
                lost["examples split over rows, being longer than seq_len"] += 1
            lost.update(example_lost)
            yield piece

    def _encode(self, raw: RawExample, epoch: int, place: int) -> tuple[Piece, Losses]:
        """Encodes an example. Its randomness is seeded by its place, so all workers agree."""
        rank, world_size = self.ranksize
        random = stream(self.seed, Purpose.CHOICE, epoch << 48 | place * world_size + rank)
        try:
            for augment in [self.augmenter] if callable(self.augmenter) else self.augmenter or ():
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
        return Piece(tokens, text, raw.id), lost

    def _collate(self, batch: Rows, lost: Losses) -> Batch:
        import torch

        shape = self.batch_size, self.seq_len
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
        arrays = tokens, segments, positions, *self._tokenize_texts(texts, lost)
        moved = [a if a is None else torch.as_tensor(a).to(self.device) for a in arrays]
        names = self.token_field, *_FIELDS
        return Batch(**dict(zip(names, (*moved[:3], texts, ids, *moved[3:]), strict=True)))

    def _tokenize_texts(self, texts: list[str], lost: Losses) -> tuple[Any, Any]:
        if self.tokenize is None:
            return None, None
        encoded, most = self.tokenize(texts), self.max_text_tokens
        ids, mask = (np.asarray(encoded[key]) for key in ("input_ids", "attention_mask"))
        if most:
            lost["texts cut to max_text_tokens"] += int(mask[:, most:].any(1).sum())
        return ids[:, :most], mask[:, :most]


def _refuse_under(least: int, name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise TunebookError(f"{name} is a whole number from {least} up, not {value!r}")


def _in_order(work: Iterable[Callable[[], Any]], workers: int) -> Iterator[Any]:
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
