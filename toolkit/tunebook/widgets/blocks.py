"""Sliders that scale an adapter's blocks, and the samples that come of it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import ipywidgets as w
from matplotlib.figure import Figure

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import scale
from tunebook.core.noise import Pixels
from tunebook.views import markup
from tunebook.views.blocks import blocks_figure
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot

Draw = Callable[[Adapter, int, str], Pixels]  # with a seed and a prompt


class BlockSliders(Instrument):
    def __init__(
        self, adapter: Adapter, blocks: Sequence[str], draw: Draw, seed: int, prompt: str | None
    ) -> None:
        """`prompt` is None for a model that reads none."""
        self._whole = adapter
        self._sliders = {block: _slider(block) for block in blocks}
        self._strength = _slider("strength")
        seeds = w.BoundedIntText(
            seed % 2**31,
            max=2**31,
            description="Seed",
            style=controls.TIGHT,
            layout={"width": "140px"},
        )
        words = w.Text(
            prompt or "", description="Prompt", continuous_update=False, style=controls.TIGHT,
            layout={"flex": "1 1 260px", "display": "none" if prompt is None else None},
        )  # fmt: skip
        buttons = [controls.button(f"All to {value}") for value in (0, 1)]
        for value, each in enumerate(buttons):
            each.on_click(partial(self._set_all, value))
        plot, note = Plot("blocks"), w.HTML().add_class("tunebook-note")

        @lru_cache(8)
        def drawn(seed: int, prompt: str, by: float, /, **factors: float) -> Pixels:
            return draw(scale(adapter, by, factors), seed, prompt)

        def update() -> None:
            (by, factors), how = self._factors(), (seeds.value, words.value)

            def figure() -> Figure:
                note.value = markup.text("Drawing…")
                mixes = {"base model": drawn(*how, 0.0), "whole adapter": drawn(*how, 1.0)}
                return blocks_figure(mixes | {"these sliders": drawn(*how, by, **factors)})

            plot.show((by, *factors.items(), how), figure)
            note.value = markup.text(f"This mix is tb.scale(adapter, {by:g}, {factors})")

        columns = "repeat(auto-fill, minmax(280px, 1fr))"
        grid = w.GridBox(
            list(self._sliders.values()),
            layout={
                "grid_template_columns": columns,
                "max_height": "260px",
                "overflow": "hidden auto",
            },
        )
        children = [controls.row(self._strength, *buttons, seeds, words), grid, note, plot.box]
        super().__init__(f"Block sliders of {adapter.name}", children, update)

    @property
    def adapter(self) -> Adapter:
        """As the sliders stand."""
        return scale(self._whole, *self._factors())

    def _factors(self) -> tuple[float, dict[str, float]]:
        values = {block: round(slider.value, 4) for block, slider in self._sliders.items()}
        return round(self._strength.value, 4), {k: v for k, v in values.items() if v != 1}

    def _set_all(self, value: float, _: object) -> None:
        for slider in self._sliders.values():
            slider.value = value


def _slider(name: str) -> w.FloatSlider:
    short = name.replace("transformer_blocks", "block").replace("single_block", "single")
    return w.FloatSlider(
        1,
        min=0,
        max=2,
        step=0.05,
        description=short.replace("$", ""),  # a label is typeset
        tooltip=name,
        continuous_update=False,
        style={"description_width": "105px"},
        layout={"width": "auto", "min_width": "270px"},
    )
