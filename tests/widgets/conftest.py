import base64
import io
import itertools
import json

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from tests.helpers import until
from tests.views.conftest import trained  # noqa: F401
from tunebook.launch import sampling_process
from tunebook.views.style import png

CLOCK = itertools.count(1)


class Panel:
    """An instrument, handled through the messages that a browser sends."""

    def __init__(self, shown):
        self.instrument = shown._dashboard() if hasattr(shown, "_dashboard") else shown
        self.used = set()

    def html(self):
        state = self.instrument.get_state()
        return "".join(state[f"part_{at}"] for at in range(state["part_count"]))

    def find(self, selector):
        return BeautifulSoup(f"<main>{self.html()}</main>", "html.parser").select(selector)

    def text(self, selector="main"):
        return "\n".join(each.get_text("\n") for each in self.find(selector))

    def says(self, text):
        return until(lambda: text in self.text(), 120)

    def send(self, **message):
        time = next(CLOCK)
        self.instrument._handle_custom_msg(message | {"time": time}, [])
        until(lambda: self.instrument.answered == time, 90)

    def __getitem__(self, label):
        """The value that a control shows."""
        control = self.find(f'[name="{label}"]')[-1]
        if control.name == "select":
            return control.select_one("[selected]").get_text()
        return control.has_attr("checked") if control["type"] == "checkbox" else control["value"]

    def __setitem__(self, label, value):
        controls = self.find(f'[name="{label}"], [data-control="{label}"]')
        assert controls, f"there is no control called {label}"
        if controls[-1].name == "select":
            assert value in [option.get_text() for option in controls[-1].select("option")]
        self.used.add(label)
        self.send(set=label, value=value if isinstance(value, bool | list) else str(value))

    def can_press(self, label):
        return bool(self.find(f'button[data-name="{label}"]:not([disabled])'))

    def press(self, label):
        assert self.can_press(label)
        self.used.add(label)
        self.send(press=label)

    def unused(self):
        controls = self.find("input, select, button[data-name]")
        return {each.get("name") or each["data-name"] for each in controls} - self.used

    def charts(self, at=0, which="charts"):
        return json.loads(self.find(".tb-charts")[at][f"data-{which}"])

    def pictures(self, selector=".tb-sample img"):
        return [pixels_of(each) for each in self.find(selector)]

    def saves(self, *figures):
        """Whether the picture for a saved notebook comes to be these figures."""
        expected = np.vstack([decoded(png(figure)) for figure in figures])

        def is_so():
            saved = decoded(self.instrument._repr_mimebundle_()["image/png"])
            return np.array_equal(saved, expected)

        return until(is_so, 30)


def decoded(raw):
    return np.asarray(Image.open(io.BytesIO(raw)).convert("RGB"))


def pixels_of(image):
    return decoded(base64.b64decode(image["src"].partition(",")[2]))


@pytest.fixture
def handle():
    panels = []
    yield lambda shown: panels.append(Panel(shown)) or panels[-1]
    for panel in panels:
        panel.instrument.close()
    sampling_process.unload()
