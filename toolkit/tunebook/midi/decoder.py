"""The text-to-MIDI model: a transformer decoder over tokens, with cross-attention to a text."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunebook.midi import vocab as columns
from tunebook.midi.vocab import Vocabulary

HEAD_WIDTH = 32
# A head sees the columns before its own, so a token's values suit each other.
ORDER = (
    *(columns.TYPE, columns.TEMPO_COLUMN, columns.INSTRUMENT, columns.GAP),
    *(columns.PITCH, columns.DURATION, columns.VELOCITY),
)
_LEAP = 24  # semitones; the widest interval that is known as one
_BANDS = (1, 6, 8, 12, 2, 1, 16)  # by column
_BARS = 64
_HINT_SCALE = 0.5  # at 0.25 rare instruments are learnt too slowly, and at 1 the loss is worse

Pair = tuple[Tensor, Tensor]  # keys and values, each (rows, heads, positions, HEAD_WIDTH)


@dataclass(frozen=True)
class Steps:
    """Tokens, and where each stands in its own sequence. All are (rows, positions, ...)."""

    tokens: Tensor
    position: Tensor
    onset: Tensor  # in ticks
    pitch_before: Tensor


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.own_out = _linear(width, 3 * width), _linear(width, width)
        self.ask, self.text_out = _linear(width, width), _linear(width, width)
        self.text = _linear(width, 2 * width)
        self.up, self.up_out = _linear(width, 3 * width), _linear(3 * width, width)

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        text: Pair,
        masks: tuple[Tensor | None, ...],
        past: list[Tensor],
    ) -> Tensor:
        """Runs the block. `past` holds earlier tokens' keys and values, and gains the new ones."""
        query, key, value = _heads(self.own(_norm(x)), 3)
        query, key = _rotate(query, rope), _rotate(key, rope)
        if past:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        past[:] = key, value
        x = x + self.own_out(_attend(query, key, value, masks[0]))
        x = x + self.text_out(_attend(_heads(self.ask(_norm(x)), 1)[0], *text, masks[1]))
        out: Tensor = x + self.up_out(functional.gelu(self.up(_norm(x))))
        return out


class Head(nn.Module):
    """Scores one column's values. A few songs have few of them, so a value is also scored in ways
    that carry over to other songs: by its band of neighbours, by its step from the token before,
    and for a gap, by where in the bar it lands."""

    def __init__(self, width: int, text_width: int, column: int, vocab: Vocabulary) -> None:
        super().__init__()
        self._column, self._size, self._band = column, vocab.sizes[column], _BANDS[column]
        self._reach = _LEAP * (column == columns.PITCH)
        self._bar = vocab.beats_per_bar * vocab.ticks_per_beat * (column == columns.GAP)
        self._parts = [self._size, -(-self._size // self._band), 2 * self._reach + 1, self._bar]
        self.scores = nn.Linear(width, sum(self._parts))
        # Only a phrase's first note needs the text for its instrument and register. Through
        # attention alone, that is too faint to be learnt in minutes.
        self.hint = _linear(text_width, self._parts[1])

    def forward(self, state: Tensor, hint: Tensor, before: Tensor, onset: Tensor) -> Tensor:
        """Returns (n, values) logits, from a `state` conditioned on the earlier columns, this
        head's `hint` of the text, and the previous token with its onset."""
        scores, size = self.scores(functional.gelu(state)).float(), self._size
        values, bands, steps, places = scores.split(self._parts, 1)
        values = values + (bands + hint)[..., None].expand(-1, -1, self._band).flatten(1)[:, :size]
        if self._bar:
            lands = (onset[:, None] + torch.arange(size, device=onset.device)) % self._bar
            values = values + places.gather(1, lands)
        reach = torch.arange(-self._reach, self._reach + 1, device=before.device)
        near = before[:, self._column, None] + reach
        inside = steps * ((near >= 0) & (near < size))
        out: Tensor = values.scatter_add(1, near.clamp(0, size - 1), inside)
        return out


class Decoder(nn.Module):
    def __init__(self, vocab: Vocabulary, text_width: int, width: int, layers: int) -> None:
        super().__init__()
        sizes = vocab.sizes
        self._bar = vocab.beats_per_bar * vocab.ticks_per_beat
        features = (*sizes, self._bar, _BARS, 2 * _LEAP + 1)
        self._starts = [sum(features[:at]) for at in range(len(features))]
        self.embedding = nn.EmbeddingBag(sum(features), width, mode="sum")
        self.text_in = _linear(text_width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.mix = _linear(width, width)
        self.given = nn.Embedding(sum(sizes), width)
        self.heads = nn.ModuleList(Head(width, text_width, at, vocab) for at in range(len(sizes)))

    def hints(self, text: Tensor) -> list[Tensor]:
        """Returns each head's hint for zero-padded encoded texts: (n, longest, text width)."""
        pooled = _HINT_SCALE * _norm(text.sum(1))
        return [head.get_submodule("hint")(pooled) for head in self.heads]

    def read(self, text: Tensor) -> list[Pair]:
        """Returns each block's keys and values for an encoded (rows, positions, width) text."""
        text = _norm(self.text_in(_norm(text)))
        pairs = (_heads(block.get_submodule("text")(text), 2) for block in self.blocks)
        return [(key, value) for key, value in pairs]

    def forward(
        self,
        steps: Steps,
        text: list[Pair],
        masks: tuple[Tensor | None, Tensor | None],
        past: list[list[Tensor]] | None = None,
    ) -> Tensor:
        """Returns the hidden states, (rows, positions, width). `masks` say which tokens, and which
        of the text, each position may see."""
        leap = (steps.tokens[..., columns.PITCH] - steps.pitch_before).clamp(-_LEAP, _LEAP) + _LEAP
        bar = (steps.onset // self._bar).clamp(max=_BARS - 1)
        more = torch.stack([steps.onset % self._bar, bar, leap], -1)
        features = torch.cat([steps.tokens, more], -1) + more.new_tensor(self._starts)
        x = self.embedding(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        speeds = 1000 ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device=x.device)
        angles = steps.position[:, None, :, None] * speeds
        rope = torch.stack([angles.cos(), angles.sin()])
        for at, block in enumerate(self.blocks):
            x = block(x, rope, text[at], masks, past[at] if past else [])
        out: Tensor = self.mix(_norm(x))
        return out

    def told(self, column: int, state: Tensor, values: Tensor) -> Tensor:
        out: Tensor = state + self.given(values + self._starts[column])
        return out


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _heads(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    return torch.unflatten(x, -1, (parts, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    (cos, sin), (a, b) = rope.to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    seen = functional.scaled_dot_product_attention(query, key, value, mask)
    return seen.transpose(1, 2).flatten(2)
