"""Batches of tokens and texts, for a training loop of your own."""

import numbers
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tunebook.errors import TunebookError, require, warn
from tunebook.midi import model_files
from tunebook.midi.batches import pack, padded
from tunebook.midi.datasets import Dataset, RawExample
from tunebook.midi.music import Midi, Vocab
from tunebook.midi.score import recaption
from tunebook.midi.vocab import FOLDED, Losses, Tokens, in_words
from tunebook.training.streams import Purpose, stream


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
    """A frozen T5 encoder and its tokenizer. Without pretrained weights, it downloads nothing and
    is a small random T5 with a token for each byte."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "google-t5/t5-small",
        *,
        load_pretrained_weights: bool = True,
        device: Any = "cpu",
    ) -> None:
        require("torch", "An Embedder", "torch", "transformers")
        from tunebook.midi import t5

        self._tokenizer, self._device = None, device
        if load_pretrained_weights:
            path = os.path.expanduser(model)
            found = model_files.locate(os.path.realpath(path) if os.path.isdir(path) else path)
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
        raws = (bytes(each - _FIRST_BYTE for each in row if each >= _FIRST_BYTE) for row in rows)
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
    """Batches a dataset, reading nothing until `generate` is iterated. See docs/midi.md."""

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
        work = (partial(self._encode, each, self.epoch, at) for at, each in enumerate(raw))
        for piece, own in _in_order(work, self.workers):
            if len(piece.tokens) < self.min_seq_len:
                lost["examples shorter than min_seq_len"] += 1
                continue
            if len(piece.tokens) > self.seq_len and not self.continuous:
                lost["examples split over rows, being longer than seq_len"] += 1
            lost.update(own)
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
        yield from (each() for each in work)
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
