"""Sliders that scale an adapter's blocks, and the samples that come of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tunebook.adapters import names
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import layer_factors, scale
from tunebook.data.samples import Samples
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.record import DiffusionRecord, record_of
from tunebook.diffusion.sampling import Sampler, for_sampling
from tunebook.errors import TunebookError, warn
from tunebook.launch.sampling_process import ask
from tunebook.runs import checkpoints
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.reader import as_run
from tunebook.runs.record import is_run
from tunebook.runs.remote.replica import local_path
from tunebook.training.task import Pixels
from tunebook.values import one_or_many
from tunebook.views import markup
from tunebook.views.gallery import Card, Gallery, Media, Row
from tunebook.views.instrument import Instrument
from tunebook.views.page import Page

_SAME_NOISE = "The same noise each time, so only the adapter makes the difference"
Draw = Callable[
    [Mapping[str, float], int, str], Pixels
]  # with each layer's strength, a seed and a prompt


class BlockSliders(Instrument):
    def __init__(
        self, adapter: Adapter, blocks: Sequence[str], draw: Draw, seed: int, prompt: str | None
    ) -> None:
        """`prompt` is None for a model that reads none."""
        self._whole, self._blocks, self._seed, self._prompt = adapter, blocks, seed % 2**31, prompt

        @lru_cache(8)
        def drawn(seed: int, prompt: str, by: float, /, **factors: float) -> Pixels:
            return draw(layer_factors(adapter, by, factors), seed, prompt)

        self._drawn = drawn
        super().__init__(f"Block sliders of {adapter.name}", self._show)

    @property
    def adapter(self) -> Adapter:
        """The adapter as the sliders have scaled it."""
        return scale(self._whole, *self._controls(Page(self._memory))[1:])

    def _controls(self, page: Page) -> tuple[tuple[int, str], float, dict[str, float]]:
        """Returns the seed and the prompt, the strength, and the blocks' factors that are not 1."""
        with page.row():
            by = page.slider("strength", 1, 2)
            for value in (0, 1):
                page.button(
                    f"All to {value}",
                    partial(page.values.update, dict.fromkeys(self._blocks, value)),
                )
            seed = page.number("Seed", self._seed, 0, 2**31)
            prompt = "" if self._prompt is None else page.text("Prompt", self._prompt)
        with page.row("div.tb-sliders"):
            factors = {block: page.slider(block, 1, 2, _short(block)) for block in self._blocks}
        return (
            (seed, prompt),
            by,
            {block: factor for block, factor in factors.items() if factor != 1},
        )

    def _show(self, page: Page) -> None:
        request, by, factors = self._controls(page)
        page.add(markup.words("p", f"This mix is tb.scale(adapter, {by:g}, {factors})"))
        mixes = {
            "base model": self._drawn(*request, 0.0),
            "whole adapter": self._drawn(*request, 1.0),
        }
        mixes["these sliders"] = self._drawn(*request, by, **factors)
        cards = [Card(list(map(Media, samples)), name) for name, samples in mixes.items()]
        width = 220 if len(mixes["base model"]) == 1 else 700
        gallery = Gallery(_SAME_NOISE, [Row(cards)], card_width=width)
        key = by, *factors.items(), request
        page.show("samples", key, gallery.html)
        page.save(key, gallery.figure)


def _short(block: str) -> str:
    return block.replace("transformer_blocks", "block").replace("single_block", "single")


def block_sliders(
    source: Source, blocks: Sequence[str] | None, config: dict[str, Any]
) -> BlockSliders:
    adapter = as_adapter(source).as_layers()
    adapter.refuse_extras("which the sliders cannot use")
    record = for_sampling(_record_of(source, adapter, config), config)
    layers, labels, is_prompted = ask(Sampler, record, Sampler.describe, adapter)
    if adapter.biases:
        warn(f"{adapter.name}: its changes to biases are kept, but not used in samples")
    if left := len(adapter.alphas) - len(layers):
        warn(f"{adapter.name}: {left} of its text-encoder layers are not in this model")
    blocks = one_or_many(blocks or names.in_model_order(map(names.stage, layers)))
    layer_factors(adapter, 1, dict.fromkeys(blocks, 1))  # refuses a block that it lacks
    seed, prompt = labels[0]
    # A text-to-image model takes seconds for a picture, so it draws one unless asked for more.
    is_slow = is_prompted and "preview_count" not in config
    count = 1 if is_slow else min(len({seed for seed, _ in labels}), 6)

    def draw(mix: Mapping[str, float], seed: int, prompt: str) -> Pixels:
        drawn: Samples = ask(
            Sampler,
            record,
            Sampler.draw,
            adapter,
            mix,
            [(seed + at, prompt) for at in range(count)],
        )
        return drawn.stills

    prompt = config.get("prompt") or prompt
    return BlockSliders(adapter, blocks, draw, seed, prompt if is_prompted else None)


def _record_of(source: Source, adapter: Adapter, config: dict[str, Any]) -> DiffusionRecord:
    """Returns the record of the adapter's own diffusion run, or one that names only its model."""
    if not isinstance(source, Adapter):
        path = local_path(source)
        if is_run(folder := checkpoints.home(path) or path):
            return record_of(as_run(folder))
    if not (model := config.get("model") or adapter.base_model):
        raise TunebookError(f"{adapter.name}: does not name its model; give `model`")
    return DiffusionRecord(
        DiffusionConfig(
            model=model,
            data=Path(),
            out=Path(),
            prompt=adapter.trigger,
            clip_skip=adapter.clip_skip,
        ),
        "diffusion",
    )
