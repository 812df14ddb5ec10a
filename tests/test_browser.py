"""The notebooks as a user meets them: `tunebook lab` in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import Error, expect, sync_playwright

import tunebook as tb
from tests.helpers import ROOT, TUNEBOOK, nbval, save_photos, serving, until
from tests.music import heard, listed
from tunebook.midi import Composer
from tunebook.views.style import png

pytestmark = pytest.mark.slow
PATIENCE = 90_000  # milliseconds
QUICKSTART = ROOT / "notebooks/01_quickstart.ipynb"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def page():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    # No name resolves, so the browser can reach only the address that it is given.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[offline, "--disable-quic"])
        page = browser.new_page(viewport={"width": 1400, "height": 2400})
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


@pytest.fixture
def lab(tmp_path):
    with serving(TUNEBOOK, tmp_path) as address:
        yield address
    for folder in tmp_path.glob("lab/runs/*"):
        with suppress(tb.TunebookError):
            tb.Run(folder).stop()


def run_menu(page, entry="Run All Cells"):
    expect(page.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute("data-status", "idle")
    # That indicator may say so before there is a kernel, and cells are then skipped in silence.
    expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text(entry, exact=True).click()


def stop_kernels(lab):
    """A dashboard would go on drawing for nobody, on the core that trains."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for kernel in json.load(direct.open(lab.replace("?", "api/kernels?"))):
        address = lab.replace("?", f"api/kernels/{kernel['id']}?")
        direct.open(urllib.request.Request(address, method="DELETE")).close()


def distances(samples, photos):
    """From each sample to the nearest photo: root mean square, in levels out of 255."""
    gaps = samples[:, None].astype(float) - photos[None]
    return np.sqrt(np.square(gaps).mean(axis=(2, 3, 4))).min(axis=1)


def test_the_quickstart_stops_resumes_teaches_the_corgi_and_renders(lab, page, tmp_path):
    """The run takes minutes, so the browser, nbval and the demo share one."""
    page.goto(lab)
    expect(page.locator(".jp-OutputArea img").nth(1)).to_be_visible()  # before anything has run
    run_menu(page)

    status = page.locator(".tunebook-status")

    def step_shown():
        found = re.search(r"running, step (\d+)", status.inner_text())
        return int(found[1]) if found else 0

    def sees_the_curve_grow():
        curve, before = page.locator("img.tunebook-loss"), until(step_shown, 600)  # a download
        for _ in range(2):
            expect(curve).not_to_have_attribute("src", curve.get_attribute("src"))
        until(lambda: step_shown() > before)
        assert curve.evaluate("image => image.decode().then(() => image.naturalWidth)") == 900

    # All this happens while a later cell awaits the end of the run.
    sees_the_curve_grow()
    page.get_by_role("button", name="Stop").click()
    expect(status).to_contain_text("stopped")
    run = tb.Run(tmp_path / "lab/runs/corgi")
    stopped = run.status.step
    assert 0 < stopped == max(run.checkpoints()) < 150
    expect(status).to_contain_text(f"step {stopped} of 150")

    page.get_by_role("button", name="Resume").click()
    sees_the_curve_grow()
    assert step_shown() > stopped
    steps = run.metrics()["step"].tolist()
    assert steps == list(range(1, len(steps) + 1))

    # Another cell works meanwhile.
    cell = page.locator(".jp-CodeCell .cm-content").first
    cell.fill("print('answer', 6 * 7)")
    cell.press("Control+Enter")
    expect(page.get_by_text("answer 42")).to_be_visible()
    assert run.status.state == "running"
    page.context.browser.close()
    stop_kernels(lab)

    nbval(QUICKSTART, tmp_path / "lab")
    assert run.fixed_loss()[150] < 0.6 * run.fixed_loss()[0]
    photos = np.stack([Image.open(f).resize((32, 32)) for f in (ROOT / "data/corgi").iterdir()])
    assert distances(run.samples(150), photos).mean() < distances(run.samples(0), photos).mean() / 2

    render = [sys.executable, ROOT / "tools/render.py", QUICKSTART, tmp_path / "lab"]
    subprocess.run(render, check=True)
    demo = (tmp_path / "lab/01_quickstart.html").read_text()
    assert demo.count("data:image/png;base64") >= 4
    assert not re.search(r"<script|src=\"http", demo)


def test_what_is_typed_in_the_form_is_trained(lab, page, tmp_path):
    page.goto(lab.replace("?", "lab/tree/02_dreambooth.ipynb?"))
    cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")
    cells.first.locator(".jp-InputPrompt").click()
    run_menu(page, "Run Selected Cell")
    note = page.locator(".tunebook-note")
    expect(note).to_contain_text("stand-in with random weights")
    page.get_by_label("Steps", exact=True).fill("lots")
    expect(note).to_contain_text("steps: Input should be a valid integer")
    page.get_by_label("Model", exact=True).fill("stand-in-sd15")
    page.get_by_label("Frozen weights").select_option("4 bits")
    page.get_by_label("Steps", exact=True).fill("12")
    expect(note).to_contain_text("stand-in with random weights")

    cells.nth(1).locator(".jp-InputPrompt").click()
    run_menu(page, "Run Selected Cell and All Below")
    expect(page.locator(".tunebook-status")).to_contain_text("finished, step 12 of 12")
    expect(page.get_by_alt_text("The buckets and the memory needed")).to_be_visible()
    until(lambda: list(tmp_path.glob("lab/adapters/*/corgi.safetensors")))
    expect(page.locator(".widget-slider", has_text="Batch of step")).to_contain_text("12")
    assert tb.Run(tmp_path / "lab/runs/corgi-stand-in-sd15").config.quantize == 4


INSTRUMENTS = [
    "import tunebook as tb\nrun = tb.Run('runs/a')\ntb.explore.dataset('photos')",
    *(
        f"tb.explore.{name}(run)"
        for name in ("loss", "ranking", "checkpoints", "adapters", "blocks")
    ),
    "tb.explore.runs('runs')",
]


def test_the_instruments_answer_clicks_in_a_narrow_dark_window(lab, page, configure, tmp_path):
    caption = r"=1+1 <b>costs $5 or $\frac$6</b>"
    photos = save_photos(tmp_path / "lab/photos", range(17))
    (photos / "016.txt").write_text(caption)
    run, _ = (
        tb.fit(configure(f"lab/runs/{n}", data=photos, rank=r, steps=30))
        for n, r in (("a", 2), ("b", 4))
    )
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, INSTRUMENTS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "lab/look.ipynb")

    (settings := tmp_path / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension").mkdir(
        parents=True
    )
    (settings / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    page.set_viewport_size({"width": 900, "height": 8000})
    page.goto(lab.replace("?", "lab/tree/look.ipynb?"))
    cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")
    cells.first.locator(".jp-InputPrompt").click()
    expect(page.locator("body")).to_have_attribute("data-jp-theme-name", "JupyterLab Dark")
    run_menu(page)
    data, loss, ranking, checkpoints, adapters, blocks, runs = map(cells.nth, range(7))
    expect(runs.locator("img.tunebook-runs")).to_be_visible()

    def shows(cell, name, figure):
        fetch = "async image => [...new Uint8Array(await (await fetch(image.src)).arrayBuffer())]"
        image, expected = cell.locator(f"img.tunebook-{name}"), png(figure)

        def is_shown():
            with suppress(Error):  # the picture was replaced meanwhile
                return bytes(image.evaluate(fetch)) == expected

        return until(is_shown)

    def type_into(cell, slider, value):
        readout = cell.locator(".widget-slider", has_text=slider).locator(".widget-readout")
        readout.fill(value)
        readout.press("Enter")

    data.get_by_title("Next page").click()
    expect(data.get_by_text(caption, exact=True)).to_be_visible()
    data.get_by_label("Show").select_option("no caption")
    assert shows(data, "dataset", tb.views.plot_dataset(photos, show="no caption"))

    # The click goes by where the ring is drawn, and not by where its button is.
    type_into(loss, "Steps", "5 - 25")
    figure = tb.views.plot_training(run, 5, 25)
    assert shows(loss, "training", figure)
    ring = figure.axes[0].collections[0].get_offsets()[0]
    x, y = figure.axes[0].transData.transform(ring)
    box = loss.locator("img.tunebook-training").bounding_box()
    assert box["width"] < 900
    shrink = box["width"] / 900
    page.mouse.click(box["x"] + x * shrink, box["y"] + box["height"] - y * shrink)
    assert shows(loss, "batch", tb.views.plot_batch(run, 5 + run.metrics()["loss"][4:25].argmax()))

    ranking.get_by_title("Next page").click()
    assert shows(ranking, "ranking", tb.views.plot_ranking(run, 2))
    checkpoints.get_by_label("nearest picture").uncheck()
    assert shows(checkpoints, "checkpoints", tb.views.plot_checkpoints(run, nearest=False))
    layer = "mid_block.attentions.0.to_v"
    adapters.get_by_label("Layer", exact=True).select_option(layer)
    adapters.get_by_label("A", exact=True).select_option("a, step 10")
    assert shows(adapters, "spectrum", tb.views.plot_spectrum(run.adapter(10), run, layer=layer))
    expect(adapters.get_by_label("Layer", exact=True)).to_have_value(layer)
    before = blocks.locator("img.tunebook-blocks").get_attribute("src")
    type_into(blocks, "up_blocks.1", "0")
    expect(blocks).to_contain_text("{'up_blocks.1': 0.0}")
    expect(blocks.locator("img.tunebook-blocks")).not_to_have_attribute("src", before)
    runs.get_by_label("Along").select_option("minutes")
    assert shows(runs, "runs", tb.views.plot_runs(run.folder.parent, x="minutes"))

    # As the run goes on, a zoom at its end follows, and what was chosen stays chosen.
    tb.resume(run, steps=60, background=True).wait(progress=False)
    assert shows(ranking, "ranking", tb.views.plot_ranking(run, 2))
    assert shows(adapters, "spectrum", tb.views.plot_spectrum(run.adapter(10), run, layer=layer))
    expect(ranking.locator(".widget-readout")).to_have_text(re.compile(r"0 . 60"))
    expect(loss.locator(".widget-readout").first).to_have_text(re.compile(r"5 . 25"))
    expect(adapters.get_by_label("A", exact=True)).to_have_value("a, step 10")

    assert page.locator("mjx-container").count() == 0
    too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth + 4).length"
    assert page.locator(".jp-OutputArea .widget-box").evaluate_all(too_wide) == 0


def test_the_video_notebook_plays_its_clips_exports_and_runs_again(lab, page, tmp_path):
    page.set_viewport_size({"width": 1100, "height": 9000})
    page.goto(lab.replace("?", "lab/tree/05_video.ipynb?"))
    cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")
    cells.first.locator(".jp-InputPrompt").click()
    run_menu(page)

    def playing(place):
        """The width, height and seconds of each clip there that is moving."""
        facts = """all => all.filter(video => video.currentTime > 0)
            .map(video => [video.videoWidth, video.videoHeight, video.duration.toFixed(1)])"""
        return place.locator("video").evaluate_all(facts)

    browser = cells.nth(2)
    until(lambda: playing(browser) == [[400, 224, "1.4"], [288, 160, "1.4"]])
    browser.get_by_label("Clip").select_option("phone.mp4")
    until(lambda: playing(browser) == [[224, 400, "1.4"], [160, 288, "1.4"]])
    expect(page.locator(".tunebook-status")).to_contain_text("finished", timeout=3 * PATIENCE)
    for cell in (cells.nth(5), cells.nth(6)):  # the dashboard's sample, and a batch
        until(lambda cell=cell: playing(cell))
    until(lambda: list(tmp_path.glob("lab/adapters/bunny/*.safetensors")))
    page.goto(
        (run := tb.Run(tmp_path / "lab/runs/bunny")).report(tmp_path / "report.html").as_uri()
    )
    until(lambda: playing(page) == [[288, 160, "1.4"]])
    page.context.browser.close()

    nbval(ROOT / "notebooks/05_video.ipynb", tmp_path / "lab")
    assert run.samples().shape == (1, 33, 160, 288, 3)
    assert tb.load_adapter(tmp_path / "lab/adapters/bunny").family == "ltx"


def test_a_typed_prompt_plays_and_downloads(lab, page, rehearse, tmp_path):
    run = tb.fit(rehearse("lab/runs/songs"))
    cell = nbformat.v4.new_code_cell("import tunebook as tb\ntb.explore.prompt('runs/songs')")
    notebook = nbformat.v4.new_notebook(cells=[cell])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "lab/play.ipynb")
    page.goto(lab.replace("?", "lab/tree/play.ipynb?"))
    page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-InputPrompt").first.click()
    run_menu(page)
    page.get_by_label("Prompt", exact=True).fill("high flute")
    page.get_by_label("Prompt", exact=True).press("Enter")
    expect(page.get_by_text("high flute, seed 0")).to_be_visible()
    page.locator(".jp-OutputArea audio").evaluate("audio => audio.play()")
    until(lambda: page.locator(".jp-OutputArea audio").evaluate("audio => audio.currentTime"))
    with page.expect_download() as started:
        page.get_by_text("Download .mid").click()
    assert started.value.suggested_filename == "high-flute-seed-0.mid"
    assert heard(started.value.path()) == listed(Composer(run)("high flute"))
