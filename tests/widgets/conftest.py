from html import unescape

import ipywidgets as w
import pytest

from tests.helpers import until
from tunebook.launch import sampler
from tunebook.views.style import png
from tunebook.widgets.instrument import parts


class Panel:
    """An instrument, handled as a user handles it: by what its controls say."""

    def __init__(self, instrument):
        self.instrument, self.used = instrument, set()

    def controls(self):
        kinds = w.Button | w.Checkbox | w.Dropdown | w.Text | w.BoundedIntText
        kinds |= w.IntSlider | w.IntRangeSlider | w.FloatSlider
        return [part for part in parts(self.instrument) if isinstance(part, kinds)]

    def __getitem__(self, label):
        self.used.add(label)
        return next(each for each in self.controls() if label in (each.description, each.tooltip))

    def __setitem__(self, label, value):
        setattr(self[label], "label" if isinstance(self[label], w.Dropdown) else "value", value)

    def picture(self, name):
        return next(p for p in parts(self.instrument) if f"tunebook-{name}" in p._dom_classes).value

    def shows(self, name, figure):
        expected = png(figure)
        return until(lambda: bytes(self.picture(name)) == expected, 30)

    def html(self):
        return "".join(part.value for part in parts(self.instrument) if isinstance(part, w.HTML))

    def says(self, text):
        return until(lambda: text in unescape(self.html()), 30)

    def unused(self):
        return {each.description or each.tooltip for each in self.controls()} - self.used


@pytest.fixture
def handle():
    panels = []
    yield lambda instrument: panels.append(Panel(instrument)) or panels[-1]
    for panel in panels:
        panel.instrument.close()
    sampler.unload()
