"""What a notebook shows after a stop, a restart or a mistake, and once it is saved."""

import base64
import re

import numpy as np
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import shoot
from tests.helpers import random_adapter, until
from tests.widgets.conftest import decoded
from tunebook.runs.reader import as_run
from tunebook.views.dashboard import summary_figure
from tunebook.views.style import png

pytestmark = pytest.mark.slow
LOOK = "import tunebook as tb\ntb.Run('runs/a')"


def saved_pixels(cell):
    (data,) = (out.data["image/png"] for out in cell.outputs if "image/png" in out.get("data", {}))
    return decoded(base64.b64decode(data))


def test_a_dashboard_owns_up_to_a_restart_and_is_saved_as_it_ends(lab, page, configure):
    theme = "Dark"  # in which a saved picture is the harder to read
    rarely = dict.fromkeys(("evaluate_every", "preview_every", "checkpoint_every"), 100)
    run = tb.start(configure("lab/runs/a", steps=100_000, **rarely))
    (cell,) = lab.open("look.ipynb", LOOK, theme=theme)
    lab.run_all()
    status = cell.locator("b.tb-status")
    expect(status).to_contain_text("running")

    lab.restart()
    notice = cell.locator(".tb-stale .tb-connection")
    expect(notice).to_contain_text(re.compile(r'Disconnected.* tb\.Run\("runs/a"\)'))
    expect(status).to_be_hidden()
    expect(cell.get_by_role("button", name="Stop")).to_be_disabled()
    shoot(cell, f"disconnected-{theme}")

    lab.run(cell)
    expect(status).to_be_visible()
    cell.get_by_role("button", name="Stop").click()
    expect(status).to_contain_text("stopped")
    expected = decoded(png(summary_figure(as_run(run))))
    until(lambda: np.array_equal(saved_pixels(lab.save("look.ipynb").cells[0]), expected), 60)
    page_of_it = HTMLExporter().from_notebook_node(saved := lab.save("look.ipynb"))[0]
    assert saved.cells[0].outputs[-1].data["image/png"].strip() in page_of_it

    lab.stop_kernels()
    lab.open("look.ipynb", theme=theme)
    expect(cell.locator(".jp-RenderedImage img")).to_be_visible()
    expect(cell.get_by_text("This is a saved picture")).to_be_visible()
    lab.wait_for_kernel()
    shoot(cell, f"reopened-{theme}")
    assert not re.search("Loading widget|model not found", cell.inner_text())

    stopped = run.status
    lab.run(cell)
    expect(status).to_contain_text(f"stopped, step {stopped.step:,}")
    assert run.status == stopped, "looking has trained"


def test_an_error_is_its_message_and_a_warning_is_a_note(lab, page):
    for name, layer in (("a", "one"), ("b", "other")):
        layers = {layer: (4, 4, 2, 2)}
        tb.save_adapter(random_adapter(0, layers), lab.folder / name, format="peft")
    note, error, traceback = lab.open(
        "mistakes.ipynb",
        "import tunebook as tb\ntb.diff('a', 'b');",
        "tb.Run('nowhere')",
        "%tb",
    )
    for cell in (note, error, traceback):
        lab.run(cell)
        expect(cell.locator(".jp-OutputArea-output").first).to_be_visible()
    shoot(page.locator(".jp-WindowedPanel-viewport").last, "messages")
    said = [
        cell.locator(".jp-OutputArea").inner_text().strip() for cell in (note, error, traceback)
    ]
    assert re.fullmatch(r"Note: .* share no layer.*", said[0]), said[0]
    assert re.fullmatch(r"TunebookError: .*nowhere: .*", said[1]), said[1]
    assert "reader.py" in said[2]
