"""Text to MIDI: a decoder that is trained whole, on packed phrases, beside a frozen T5."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunebook.midi import examples
from tunebook.midi.decoder import ORDER, Decoder, Steps
from tunebook.midi.examples import Recipe
from tunebook.midi.vocab import GAP, PITCH, TEMPO, TYPE, scored
from tunebook.training.streams import Purpose, gaussian, position_of
from tunebook.training.task import Arrays, Shapes

DEFAULTS = {
    **examples.DEFAULTS,
    **{"steps": 300, "batch_size": 32, "learning_rate": 4e-3, "max_grad_norm": 1},
    **{"schedule": "cosine", "warmup_steps": 30, "caption_variants": True},
    **{"checkpoint_every": 100, "evaluate_every": 50, "preview_every": 100, "preview_count": 1},
}
PROMPTS = ("low bass", "high synth lead", "mid-range piano", "busy drums")


def skeleton(recipe: Recipe, text_width: int) -> Decoder:
    with torch.device("meta"):
        return Decoder(recipe.vocab, text_width, recipe.decoder_width, recipe.decoder_layers)


def shapes(recipe: Recipe, text_width: int) -> Shapes:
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


def losses(model: Decoder, batch: Mapping[str, Tensor]) -> Tensor:
    """Returns (n, columns): each phrase's loss in nats a token, after its accompaniment."""
    tokens, row, words = batch["tokens"], batch["row"] - batch["row"].min(), batch["text_length"]
    notes = _Packing(row, batch["offset"], batch["length"])
    texts = _Packing(row, ((row[:, None] == row) * words).tril(-1).sum(1), words)
    owner = notes.owner[:, None, :, None]
    own_past = (owner == notes.owner[:, None, None]).tril()
    own_text = (owner == texts.owner[:, None, None]) | (owner == 0)  # padding must see something
    packed = Steps(*map(notes, vars(steps_of(tokens)).values()))
    states = model(packed, model.read(texts(batch["text"])), (own_past, own_text))

    flat = tokens[notes.example, notes.position]
    (rows,) = (flat[:, TYPE] >= TEMPO).nonzero(as_tuple=True)
    target, before, example = flat[rows], flat[rows - 1], notes.example[rows]
    slots = notes.slot[rows] - 1
    state, onset = states.flatten(0, 1).index_select(0, slots), packed.onset.flatten()[slots]
    found = state.new_zeros((len(ORDER), len(tokens)), dtype=torch.float32)
    masks = scored(target[:, TYPE])
    hints = model.hints(batch["text"])
    for column in ORDER:
        (own,) = masks[column].nonzero(as_tuple=True)
        hint = hints[column].index_select(0, example[own])
        logits = model.heads[column](state.index_select(0, own), hint, before[own], onset[own])
        nats = functional.cross_entropy(logits, target[own, column], reduction="none")
        found[column] = nats.new_zeros(len(tokens)).index_add(0, example[own], nats)
        state = model.told(column, state, target[:, column])
    return torch.div(found, (tokens[..., TYPE] >= TEMPO).sum(1)).T
