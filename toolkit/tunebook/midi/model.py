"""The text-to-MIDI model: a transformer decoder over tokens with cross-attention to a text, its
loss on packed phrases, and drawing a phrase from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from tunebook.midi.score import DRUMS
from tunebook.midi.songs import TEMPERATURE, Recipe
from tunebook.midi.vocab import (
    BEGIN,
    DURATION,
    END,
    FASTEST,
    FIRST_DRUM,
    GAP,
    INSTRUMENT,
    NOTE,
    PITCH,
    SLOWEST,
    TEMPO,
    TEMPO_COLUMN,
    TYPE,
    VELOCITY,
    Tokens,
    Vocabulary,
    scored,
)
from tunebook.training.streams import Floats, Purpose, gaussian, position_of, stream
from tunebook.training.task import Arrays, Shapes

HEAD_WIDTH = 32
# A head sees the columns before its own, so a token's values suit each other.
ORDER = (TYPE, TEMPO_COLUMN, INSTRUMENT, GAP, PITCH, DURATION, VELOCITY)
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
        self._reach = _LEAP if column == PITCH else 0
        self._bar = vocab.beats_per_bar * vocab.ticks_per_beat if column == GAP else 0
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

    def text_keys_and_values(self, text: Tensor) -> list[Pair]:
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
        leap = (steps.tokens[..., PITCH] - steps.pitch_before).clamp(-_LEAP, _LEAP) + _LEAP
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

    def conditioned(self, column: int, state: Tensor, values: Tensor) -> Tensor:
        """Returns the state with one column's values added, for the heads that come after it."""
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


def skeleton(recipe: Recipe, text_width: int) -> Decoder:
    """Returns a decoder on the meta device, so that it takes no memory."""
    with torch.device("meta"):
        return Decoder(recipe.vocab, text_width, recipe.decoder_width, recipe.decoder_layers)


def weight_shapes(recipe: Recipe, text_width: int) -> Shapes:
    return {name: tuple(w.shape) for name, w in skeleton(recipe, text_width).named_parameters()}


def initial_weights(seed: int, wanted: Shapes) -> Arrays:
    """Returns first weights. Heads and block outputs are zero, so the first guess is uniform."""
    weights = {}
    for name, shape in wanted.items():
        spread = 0.1 if name.startswith(("embedding", "given")) else shape[-1] ** -0.5
        if name.startswith("heads") or name.endswith("_out.weight"):
            spread = 0.0
        noise = gaussian(seed, Purpose.INITIAL_WEIGHTS, position_of(name), shape)
        weights[name] = np.float32(spread) * noise
    return weights


def steps_of(tokens: Tensor) -> Steps:
    """Returns the decoder's inputs for whole sequences, one to a row."""
    passed = tokens[..., GAP].cumsum(1)
    # The notes start again from tick 0 after the accompaniment.
    restart = (passed * (tokens[..., TYPE] == TEMPO)).cummax(1).values
    position = torch.arange(tokens.shape[1], device=tokens.device).expand(passed.shape)
    before = functional.pad(tokens[:, :-1, PITCH], (1, 0))
    return Steps(tokens, position, passed - restart, before)


class _Packing:
    """Moves (n, longest, ...) to its place in (rows, width, ...)."""

    def __init__(self, row: Tensor, offset: Tensor, length: Tensor) -> None:
        self.shape = int(row.max()) + 1, int((offset + length).max())
        inside = torch.arange(int(length.max()), device=row.device) < length[:, None]
        self.example, self.position = inside.nonzero().T
        self.slot = (row * self.shape[1] + offset)[self.example] + self.position
        self.owner = self.place(self.example + 1)  # 0 for padding

    def place(self, values: Tensor) -> Tensor:
        packed = values.new_zeros((self.shape[0] * self.shape[1], *values.shape[1:]))
        packed[self.slot] = values
        return torch.unflatten(packed, 0, self.shape)

    def __call__(self, padded: Tensor) -> Tensor:
        return self.place(padded[self.example, self.position])


def phrase_losses(model: Decoder, batch: Mapping[str, Tensor]) -> Tensor:
    """Returns (n, columns): each phrase's loss in nats a token, after its accompaniment."""
    tokens, row, words = batch["tokens"], batch["row"] - batch["row"].min(), batch["text_length"]
    notes = _Packing(row, batch["offset"], batch["length"])
    texts = _Packing(row, ((row[:, None] == row) * words).tril(-1).sum(1), words)
    owner = notes.owner[:, None, :, None]
    own_past = (owner == notes.owner[:, None, None]).tril()
    own_text = (owner == texts.owner[:, None, None]) | (owner == 0)  # padding must see something
    packed = Steps(*map(notes, vars(steps_of(tokens)).values()))
    states = model(packed, model.text_keys_and_values(texts(batch["text"])), (own_past, own_text))

    flat = tokens[notes.example, notes.position]
    (rows,) = (flat[:, TYPE] >= TEMPO).nonzero(as_tuple=True)
    target, before, example = flat[rows], flat[rows - 1], notes.example[rows]
    slots = notes.slot[rows] - 1
    state, onset = states.flatten(0, 1).index_select(0, slots), packed.onset.flatten()[slots]
    found = state.new_zeros((len(ORDER), len(tokens)), dtype=torch.float32)
    masks = scored(target[:, TYPE])
    hints = model.hints(batch["text"])
    for column in ORDER:
        (predicted,) = masks[column].nonzero(as_tuple=True)
        hint = hints[column].index_select(0, example[predicted])
        logits = model.heads[column](
            state.index_select(0, predicted), hint, before[predicted], onset[predicted]
        )
        nats = functional.cross_entropy(logits, target[predicted, column], reduction="none")
        found[column] = nats.new_zeros(len(tokens)).index_add(0, example[predicted], nats)
        state = model.conditioned(column, state, target[:, column])
    return torch.div(found, (tokens[..., TYPE] >= TEMPO).sum(1)).T


_TOP_P = 0.98  # a small model spreads the rest thinly over nonsense


def load_decoder(recipe: Recipe, weights: Arrays) -> Decoder:
    """Returns the decoder on the CPU, since one token of a small model is too little for a GPU."""
    model = skeleton(recipe, weights["text_in.weight"].shape[1])
    model.load_state_dict({name: torch.tensor(w) for name, w in weights.items()}, assign=True)
    return model.requires_grad_(False)


class KeyValueCache:
    """The keys and values of a text and of the tokens so far, so that each is worked on once."""

    def __init__(self, model: Decoder, text: Floats) -> None:
        self._model, self._text = model, model.text_keys_and_values(torch.tensor(text)[None])
        self._past: list[list[torch.Tensor]] = [[] for _ in model.blocks]
        self._hints, self._count = model.hints(torch.tensor(text)[None]), 0

    def after(self, tokens: Tokens) -> torch.Tensor:
        """Returns the hidden state after these tokens, which must extend the last call's."""
        steps = steps_of(torch.tensor(tokens)[None])
        new = Steps(*(field[:, self._count :] for field in vars(steps).values()))
        earlier = new.position[0, :, None] >= steps.position
        self._count, self._last = len(tokens), (new.tokens[:, -1], new.onset[:, -1])
        state: torch.Tensor = self._model(new, self._text, (earlier, None), self._past)[:, -1]
        return state

    def logits(self, column: int, state: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model.heads[column](state, self._hints[column], *self._last)[0]
        return logits


def compose(
    model: Decoder,
    recipe: Recipe,
    text: Floats,
    seed: int,
    temperature: float = TEMPERATURE,
    given: Tokens | None = None,
) -> Tokens:
    """Samples a whole sequence: one instrument, at least one note, and no more bars than a phrase.
    `given` is its start, up to and including its `tempo` token."""
    random, memory = stream(seed, Purpose.NOISE, 0), KeyValueCache(model, text)
    tokens = np.array([[BEGIN, *[0] * (len(ORDER) - 1)]]) if given is None else given
    while tokens[-1, TYPE] != END:
        state, token = memory.after(tokens), np.zeros(len(ORDER), np.int64)
        for column in ORDER:
            options = _valid(recipe, tokens, token, column)
            if len(options) > 1:
                logits = memory.logits(column, state).numpy()
                options = options[[_draw(logits[options], temperature, random.random_sample())]]
            token[column] = options[0]
            state = model.conditioned(column, state, torch.tensor(options))
        # Holding a late note within the last bar would pile notes up at its end.
        if token[GAP] > _room(recipe, tokens):
            token[:], token[TYPE] = 0, END
        tokens = np.vstack([tokens, token])
    return tokens


def _room(recipe: Recipe, tokens: Tokens) -> int:
    """Returns the ticks from the latest note to the last tick of the phrase."""
    passed = int(tokens[tokens[:, TYPE] == NOTE, GAP].sum())
    return recipe.beats * recipe.vocab.ticks_per_beat - 1 - passed


def _draw(logits: Floats, temperature: float, chance: float) -> int:
    order = np.argsort(-logits, kind="stable")
    below = logits[order].astype(float) - logits.max()
    summed = np.cumsum(np.exp(below / max(temperature, 1e-6)))
    kept = summed[np.searchsorted(summed, _TOP_P * summed[-1])]
    return int(order[np.searchsorted(summed, chance * kept)])


def _valid(recipe: Recipe, tokens: Tokens, token: Tokens, column: int) -> NDArray[Any]:
    """Returns the values that the next token's column may have, given those before it in ORDER."""
    vocab, last = recipe.vocab, tokens[-1]
    is_first = last[TYPE] != NOTE
    longest = min(_room(recipe, tokens), vocab.longest_gap) if is_first else vocab.longest_gap
    is_drums = (token if column == PITCH else last)[INSTRUMENT] == DRUMS
    low, high = (FIRST_DRUM, FIRST_DRUM + 127) if is_drums else vocab.pitch_range(NOTE)
    # A chord rises, as in every training sequence, so no note is played twice at once.
    can_stack = is_first or last[PITCH] < high
    if column == TYPE:
        if last[TYPE] == BEGIN:
            return np.array([TEMPO])
        if is_first:
            return np.array([NOTE])
        can_go_on = len(tokens) + 1 < recipe.sequence_length
        return np.array([NOTE, END] if can_go_on else [END])
    if not scored(token[TYPE])[column]:
        return np.array([0])
    least, most = {
        TEMPO_COLUMN: (SLOWEST, FASTEST),
        INSTRUMENT: (0, DRUMS) if is_first else (last[INSTRUMENT], last[INSTRUMENT]),
        GAP: (int(not can_stack), longest),
        PITCH: (low if is_first or token[GAP] else last[PITCH] + 1, high),
        DURATION: (vocab.shortest_duration, vocab.longest_duration),
        VELOCITY: (0, vocab.sizes[VELOCITY] - 1),
    }[column]
    return np.arange(least, most + 1)
