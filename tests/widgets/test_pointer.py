"""The instruments under a real pointer and keyboard, in a window 900 pixels wide."""

import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors import safe_open

import tunebook as tb
from tests.browser import centre, drag, shoot
from tests.helpers import save_photos, until, update
from tests.views.conftest import plant_spike
from tunebook.data.samples import encode_strip, strip_labels
from tunebook.runs import samples

pytestmark = pytest.mark.slow
CAPTION = r"=1+1 <b>costs $5 or $\frac$6</b> 柴犬のしゃしん"
NAMES = ("loss", "ranking", "checkpoints", "adapters", "blocks")
# The size of the smallest text, and the least contrast of any with the page, as WCAG defines it.
LEGIBILITY = """roots => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colour) => {
    paint.fillStyle = getComputedStyle(roots[0]).backgroundColor;
    paint.fillRect(0, 0, 1, 1);
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((v) => (v / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const texts = roots.flatMap((root) => [...root.querySelectorAll("text, span, b, h4, p, th, div")])
    .filter((node) => node.firstChild?.nodeType === Node.TEXT_NODE).map((e) => getComputedStyle(e));
  const ratios = texts.map((style) => light(style.color) / light("transparent"));
  return [
    Math.min(...texts.map((style) => parseFloat(style.fontSize))),
    Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))),
  ];
}"""


def ticks(chart, axis):
    return [
        float(text.replace(",", "")) for text in chart.locator(f".tb-{axis}").all_text_contents()
    ]


def point(chart, index):
    """Where on the screen a chart's first line has one of its points."""
    chart.scroll_into_view_if_needed()
    place = """(line, at) => {
        const { x, y } = line.points[at].matrixTransform(line.getScreenCTM());
        return [x, y];
    }"""
    return chart.locator("polyline").first.evaluate(place, index)


def type_into(cell, label, text):
    cell.get_by_label(label, exact=True).fill(text)
    cell.page.keyboard.press("Enter")


@contextmanager
def laptop_window(page):
    size = page.viewport_size
    page.set_viewport_size(size | {"height": 720})
    yield
    page.set_viewport_size(size)


def enlarge_samples(run, side):
    for step in run.sample_steps():
        path, small = samples.path_of(run.folder, step, ".png"), run.samples(step)
        large = small.repeat(side // small.shape[1], 1).repeat(side // small.shape[2], 2)
        path.write_bytes(encode_strip(large, strip_labels(path)))


def steps_through_samples(place):
    page, viewer = place.page, place.page.locator(".tb-viewer")
    place.locator('.tb-sample[data-row="0"][data-step="0"]').click()
    expect(viewer).to_contain_text("Step 0: seed 0")
    picture, size = viewer.locator("img"), page.viewport_size
    until(lambda: picture.evaluate("e => e.naturalWidth == 512 && e.width > 800"))
    page.set_viewport_size(size | {"height": 400})
    until(lambda: 300 < picture.evaluate("e => e.height") < 400)
    expect(picture).to_be_in_viewport(ratio=0.99)
    picture.click()
    expect(picture).to_have_js_property("width", 512)
    page.set_viewport_size(size)
    page.keyboard.press("ArrowRight")
    expect(viewer).to_contain_text("Step 10: seed 0")
    page.keyboard.press("ArrowDown")
    expect(viewer).to_contain_text("Step 10: seed 1")
    shoot(viewer, "viewer")
    page.keyboard.press("Escape")
    expect(viewer).to_have_count(0)


def reads_zooms_and_picks(lab, cell, board, busy, run):
    page, losses = lab.page, run.metrics()["loss"]
    training, fixed = cell.locator(".tb-chart").first, cell.locator(".tb-chart").nth(1)
    lab.run(busy)
    expect(page.get_by_text("Python 3 (ipykernel) | Busy")).to_be_visible()
    page.mouse.move(*point(training, 6))
    expect(cell.locator(".tb-tip")).to_contain_text("step 7")
    expect(cell.locator(".tb-tip")).to_contain_text(f"each step: {losses[6]:.4g}")
    drag(page, np.add(point(training, 9), (3, 0)), np.add(point(training, 19), (-3, 0)))
    until(lambda: ticks(training, "x")[:: len(ticks(training, "x")) - 1] == [10, 20])
    seen, marks = run.fixed_loss(), ticks(fixed, "y")
    margin = abs(seen[10] - seen[20]) / 10
    assert (
        min(seen[10], seen[20]) - margin
        <= min(marks)
        < max(marks)
        <= max(seen[10], seen[20]) + margin
    )
    expect(fixed.locator(".tb-legend")).to_contain_text(f"pictures: {seen[20]:.3g} (")
    page.wait_for_timeout(4500)  # until the page has given up on an answer
    board.locator('.tb-sample[data-row="0"][data-step="0"]').click()
    enlarged = board.locator(".tb-viewer img")
    (lab.folder / "free").touch()
    until(lambda: enlarged.evaluate("e => e.naturalWidth") == 512)  # which only the kernel has
    page.keyboard.press("Escape")

    lab.wait_for_kernel()
    expect(cell.locator(".tb-waiting")).to_have_count(0)
    with laptop_window(page):
        training.evaluate("chart => chart.scrollIntoView()")
        page.mouse.click(*centre(training.locator(".tb-spike").first))
        expect(cell).to_contain_text("Batch of step 15:")
        expect(cell.locator(".tb-card").first).to_be_in_viewport(ratio=0.99)
    cell.get_by_role("button", name="Branch from here").click()
    expect(cell.locator(".tb-code")).to_contain_text(".branch(15, ")
    shoot(cell, "branch-form")
    cell.get_by_role("button", name="Close").click()
    expect(cell.locator(".tb-code")).to_have_count(0)
    cell.get_by_label("Batch of step slider").press("ArrowLeft")
    expect(cell).to_contain_text("Batch of step 14:")


def tells_twenty_runs_apart(cell):
    chart, names = cell.locator(".tb-chart").first, cell.locator(".tb-legend button")
    looks = "lines => lines.map(line => line.style.stroke + line.style.strokeDasharray)"
    assert len(set(chart.locator("polyline").evaluate_all(looks))) == names.count() == 20
    names.nth(11).hover()
    expect(chart.locator("g[data-line]:not(.tb-faded)")).to_have_count(1)
    names.nth(11).click()
    expect(chart.locator("polyline")).to_have_count(19)
    expect(cell.locator(".tb-table")).not_to_contain_text("12. ")
    assert chart.locator(".tb-faded").count() == 0
    cell.get_by_label("Along").select_option("minutes")
    expect(chart).to_contain_text("minutes of training")
    expect(chart.locator("polyline")).to_have_count(19)


def test_every_instrument_answers_the_pointer(lab, page, configure):
    photos = save_photos(lab.folder / "photos", range(17))
    (photos / "016.txt").write_text(CAPTION)
    often = dict.fromkeys(("evaluate_every", "preview_every", "checkpoint_every"), 10)
    run = plant_spike(tb.fit(configure("lab/runs/a", data=photos, steps=30, **often)), 15)
    enlarge_samples(run, 512)
    for number in range(20):
        shutil.copytree(run.folder, lab.folder / f"many/{number:02}")
    board, data, loss, ranking, picker, adapters, blocks, runs, other, busy = cells = lab.open(
        "look.ipynb",
        "import os, time, tunebook as tb\nrun = tb.Run('runs/a')\nopen('free', 'w').close()\nrun",
        "tb.explore.dataset('photos')",
        *(f"tb.explore.{name}(run)" for name in NAMES),
        "tb.explore.runs('many')",
        "tb.explore.checkpoints('many/00')",
        "while not os.path.exists('free'): time.sleep(0.1)",
    )
    page.set_viewport_size({"width": 900, "height": 9000})
    lab.run_all()
    expect(busy.locator(".jp-InputPrompt")).to_have_text("[10]:")
    (lab.folder / "free").unlink()
    reads_zooms_and_picks(lab, loss, board, busy, run)
    steps_through_samples(board)
    tells_twenty_runs_apart(runs)

    data.get_by_label("Next page").click()
    expect(data.get_by_text(CAPTION)).to_be_visible()
    (photos / "015.png").write_text("spoilt while the browser is open")
    expect(data.locator(".tb-error")).to_contain_text("015.png")
    ranking.get_by_label("Next page").click()
    expect(ranking).to_contain_text("17. ")

    picker.get_by_label("Choose step 20").click()
    other.get_by_label("Choose step 10").click()
    expect(other.get_by_label("Checkpoint", exact=True)).to_have_value("step 10")
    expect(picker.get_by_label("Choose step 20")).to_be_checked()
    picker.get_by_label("Format").select_option("comfyui")
    picker.get_by_label("Export to").fill("mine.safetensors")
    picker.get_by_role("button", name="Export").click()
    expect(picker).to_contain_text("This is the adapter of step 20.")
    with safe_open(lab.folder / "mine.safetensors", "np") as file:
        assert file.metadata()["ss_steps"] == "20"
    assert tb.diff(lab.folder / "mine.safetensors", run.adapter(20)).total.cosine > 0.9999

    layer = "mid_block.attentions.0.to_v"
    adapters.locator(f'td[data-value="{layer}"]').first.click()
    expect(adapters.locator(".tb-chart").first).to_contain_text(layer)
    norm = np.linalg.norm(update(run.adapter(), layer))
    expect(adapters.locator(".tb-tip")).to_contain_text(f"{norm:.4g}")
    adapters.get_by_label("A", exact=True).select_option("a, step 20")

    mix = blocks.locator(".tb-card img").last
    before = mix.get_attribute("src")
    type_into(blocks, "up_blocks.1", "0")
    expect(blocks).to_contain_text("{'up_blocks.1': 0.0}")
    expect(mix).not_to_have_attribute("src", before)

    roots = page.locator(".tunebook")
    for theme in ("Dark", "Light"):
        lab.choose_theme(theme)
        for name, cell in zip(("dashboard", "dataset", *NAMES, "runs"), cells, strict=False):
            shoot(cell, f"{name}-{theme}")
        size, contrast = roots.evaluate_all(LEGIBILITY)
        assert (size >= 12, contrast >= 4.5) == (True, True), (theme, size, contrast)
    assert not any(roots.evaluate_all("all => all.map(e => e.scrollWidth > e.clientWidth + 4)"))
    expect(page.locator("mjx-container, [data-mime-type$=stderr]")).to_have_count(0)
    expect(page.locator(".jp-RenderedImage:visible, .tb-saved:visible")).to_have_count(0)
    assert len(json.dumps(lab.save("look.ipynb"))) < 3e6

    # As the run goes on, what was chosen stays chosen.
    shutil.copy(save_photos(lab.root / "mended", [15]) / "015.png", photos)
    tb.resume(run, steps=40)
    expect(ranking.get_by_label("To step")).to_have_value("40")
    expect(adapters).to_contain_text(re.compile("A is a, step 20; B is a, step 40"))
    assert max(ticks(loss.locator(".tb-chart").first, "x")) == 20
    loss.get_by_role("button", name="Reset zoom").click()
    until(lambda: max(ticks(loss.locator(".tb-chart").first, "x")) == 40)


def test_a_report_enlarges_its_samples_and_fetches_nothing(page, configure, tmp_path):
    run = tb.fit(configure(steps=10, preview_every=10, checkpoint_every=10))
    enlarge_samples(run, 512)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address := run.report(tmp_path / "report.html").as_uri())
    steps_through_samples(page.locator("body"))
    assert [url for url in fetched if not url.startswith("data:")] == [address]
    shoot(page.locator("body"), "report")
