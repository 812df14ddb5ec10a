"""A form for the settings that a DreamBooth run most often needs."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
from pydantic import ValidationError

from tunebook.core.config import Config
from tunebook.core.errors import TunebookError
from tunebook.core.values import explain
from tunebook.views.markup import RED, text

STAND_IN = "stand-in-"
_MODELS = (
    f"{STAND_IN}flux-dev",
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-schnell",
    "black-forest-labs/FLUX.2-klein-base-4B",
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "stabilityai/stable-diffusion-xl-base-1.0",
    "Lightricks/LTX-Video",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
)
# A config key: its label, and what an empty field means.
_FIELDS = {
    "model": ("Model", "a hub name or a folder; type to see some"),
    "data": ("Folder of pictures", ""),
    "prompt": ("Prompt", "for pictures with no caption"),
    "trigger": ("Trigger word", "none: captions stay as they are"),
    "class_prompt": ("Class prompt", "none: no prior preservation"),
    "steps": ("Steps", "the model's default"),
    "resolution": ("Resolution", "the model's own"),
    "quantize": ("Frozen weights", ""),
    "out": ("Run folder", "runs/<pictures>-<model>"),
}
_BITS = {"as they are": "", "8 bits": 8, "4 bits": 4}


class Form(w.VBox):  # type: ignore[misc]
    """`config` is what the fields say at that moment."""

    def __init__(self, values: Mapping[str, Any], stand_in: Callable[[str], Any]) -> None:
        self._stand_in = stand_in
        self._given = {"model": _MODELS[0], **values}
        self._fields = {key: _field(key, self._given.get(key)) for key in _FIELDS}
        self._initial = {key: field.value for key, field in self._fields.items()}
        self._note = w.HTML().add_class("tunebook-note")
        for field in self._fields.values():
            field.observe(self._comment, "value")
        super().__init__([*self._fields.values(), self._note])
        self._comment()

    def __repr__(self) -> str:
        return "<Tunebook form>"

    @property
    def config(self) -> Config:
        config = self._read()
        if not config.model.startswith(STAND_IN):
            return config
        return self._read(model=self._stand_in(config.model.removeprefix(STAND_IN)))

    def _read(self, **changes: Any) -> Config:
        values = dict(self._given)
        for key, field in self._fields.items():
            if field.value != self._initial[key]:
                values[key] = field.value.strip() if isinstance(field.value, str) else field.value
        values = {key: value for key, value in values.items() if value not in ("", None)}
        names = (
            os.path.basename(os.path.abspath(values.get(key, ""))) for key in ("data", "model")
        )
        try:
            return Config(**{"out": f"runs/{'-'.join(names)}", **values, **changes})
        except ValidationError as error:
            raise TunebookError(explain(error)) from None

    def _comment(self, _: object = None) -> None:
        try:
            config = self._read()
        except TunebookError as error:
            self._note.value = text(str(error), RED)
            return
        if not config.data.is_dir():
            self._note.value = text(f"{config.data}: no such folder", RED)
        elif os.path.basename(config.model).startswith(STAND_IN):
            self._note.value = text(
                "This model is a small stand-in with random weights: it shows every step in "
                "a minute, and draws only noise. Change Model to train a real one."
            )
        else:
            self._note.value = ""


def _field(key: str, value: Any) -> Any:
    label, empty = _FIELDS[key]
    look = {
        "description": label,
        "style": {"description_width": "120px"},
        "layout": {"width": "100%", "max_width": "560px"},
    }
    if key == "quantize":
        field = w.Dropdown(options=_BITS, value=value if value in _BITS.values() else "", **look)
    else:
        shown = {"value": "" if value is None else str(value), "placeholder": empty}
        field = (
            w.Combobox(options=_MODELS, **shown, **look)
            if key == "model"
            else w.Text(**shown, **look)
        )
    return field.add_class(f"tunebook-{key}")
