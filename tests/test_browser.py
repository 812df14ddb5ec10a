"""The notebooks as a user meets them: `tunebook lab` in Chromium."""

import os
import re
import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import expect, sync_playwright

import tunebook as tb
from tests.helpers import TUNEBOOK, serving, until

pytestmark = pytest.mark.slow
PATIENCE = 90_000  # milliseconds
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
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text(entry, exact=True).click()


def test_the_curve_grows_and_stop_and_resume_work(lab, page, tmp_path):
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
