"""Drawing a phrase from the decoder, a token at a time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunebook.midi import network
from tunebook.midi import vocab as v
from tunebook.midi.decoder import ORDER, Decoder, Steps
from tunebook.midi.examples import TEMPERATURE, Recipe
from tunebook.midi.score import DRUMS
from tunebook.midi.vocab import Tokens
from tunebook.training.streams import Floats, Purpose, stream
from tunebook.training.task import Arrays

_TOP_P = 0.98  # a small model spreads the rest thinly over nonsense


def decoder(recipe: Recipe, weights: Arrays) -> Decoder:
    """Returns the decoder on the CPU, since one token of a small model is too little for a GPU."""
    model = network.skeleton(recipe, weights["text_in.weight"].shape[1])
    model.load_state_dict({name: torch.tensor(w) for name, w in weights.items()}, assign=True)
    return model.requires_grad_(False)


class Memory:
    """The keys and values of a text and of the tokens so far, so that each is worked on once."""

    def __init__(self, model: Decoder, text: Floats) -> None:
        self._model, self._text = model, model.read(torch.tensor(text)[None])
        self._past: list[list[torch.Tensor]] = [[] for _ in model.blocks]
        self._hints, self._count = model.hints(torch.tensor(text)[None]), 0

    def after(self, tokens: Tokens) -> torch.Tensor:
        """Returns the hidden state after these tokens, which must extend the last call's."""
        steps = network.steps_of(torch.tensor(tokens)[None])
        new = Steps(*(each[:, self._count :] for each in vars(steps).values()))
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
    random, memory = stream(seed, Purpose.NOISE, 0), Memory(model, text)
    tokens = np.array([[v.BEGIN, *[0] * (len(ORDER) - 1)]]) if given is None else given
    while tokens[-1, v.TYPE] != v.END:
        state, token = memory.after(tokens), np.zeros(len(ORDER), np.int64)
        for column in ORDER:
            options = _valid(recipe, tokens, token, column)
            if len(options) > 1:
                logits = memory.logits(column, state).numpy()
                options = options[[_draw(logits[options], temperature, random.random_sample())]]
            token[column] = options[0]
            state = model.told(column, state, torch.tensor(options))
        # Holding a late note within the last bar would pile notes up at its end.
        if token[v.GAP] > _room(recipe, tokens):
            token[:], token[v.TYPE] = 0, v.END
        tokens = np.vstack([tokens, token])
    return tokens


def _room(recipe: Recipe, tokens: Tokens) -> int:
    """Returns the ticks from the latest note to the last tick of the phrase."""
    passed = int(tokens[tokens[:, v.TYPE] == v.NOTE, v.GAP].sum())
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
    is_first = last[v.TYPE] != v.NOTE
    longest = min(_room(recipe, tokens), vocab.longest_gap) if is_first else vocab.longest_gap
    is_drums = (token if column == v.PITCH else last)[v.INSTRUMENT] == DRUMS
    low, high = (v.FIRST_DRUM, v.FIRST_DRUM + 127) if is_drums else vocab.pitch_range(v.NOTE)
    # A chord rises, as in every training sequence, so no note is played twice at once.
    can_stack = is_first or last[v.PITCH] < high
    if column == v.TYPE:
        if last[v.TYPE] == v.BEGIN:
            return np.array([v.TEMPO])
        if is_first:
            return np.array([v.NOTE])
        can_go_on = len(tokens) + 1 < recipe.sequence_length
        return np.array([v.NOTE, v.END] if can_go_on else [v.END])
    if not v.scored(token[v.TYPE])[column]:
        return np.array([0])
    least, most = {
        v.TEMPO_COLUMN: (v.SLOWEST, v.FASTEST),
        v.INSTRUMENT: (0, DRUMS) if is_first else (last[v.INSTRUMENT], last[v.INSTRUMENT]),
        v.GAP: (int(not can_stack), longest),
        v.PITCH: (low if is_first or token[v.GAP] else last[v.PITCH] + 1, high),
        v.DURATION: (vocab.shortest_duration, vocab.longest_duration),
        v.VELOCITY: (0, vocab.sizes[v.VELOCITY] - 1),
    }[column]
    return np.arange(least, most + 1)
