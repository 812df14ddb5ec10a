"""The notebooks as a user meets them: `tunebook lab` in Chromium."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import tunebook as tb
from tests import shapes
from tests.browser import PATIENCE, centre, playing, shoot
from tests.helpers import ROOT, nbval, shortened, until

pytestmark = pytest.mark.slow
QUICKSTART = ROOT / "notebooks/01_quickstart.ipynb"
SUBJECT = ROOT / "notebooks/02_subject.ipynb"
UNSEEN = ["green", "black"]  # behind the fox


def distances(samples, photos):
    """From each sample to the nearest photo: root mean square, in levels out of 255."""
    gaps = samples[:, None].astype(float) - photos[None]
    return np.sqrt(np.square(gaps).mean(axis=(2, 3, 4))).min(axis=1)


def detail(pictures):
    return np.abs(np.diff(pictures.astype(float), axis=2)).mean()


def test_the_quickstart_stops_resumes_teaches_the_corgi_and_renders(lab, page, tmp_path):
    """The run is slow, so the browser, nbval and the demo share one."""
    notebook = tmp_path / QUICKSTART.name
    changes = {
        # Samples are still soft at the notebook's 60 steps, where a blurred preview would not show.
        "steps=60": "steps=90, evaluate_every=90, preview_every=90",
        "inference_steps=20": "inference_steps=2",
    }
    notebook.write_text(shortened(QUICKSTART, changes))
    shutil.copy(notebook, lab.folder)
    page.goto(lab.address)
    expect(page.locator(".jp-OutputArea img").nth(1)).to_be_visible()  # before anything has run
    lab.run_all()

    status = page.locator("b.tb-status")

    def step_shown():
        found = re.search(r"running, step (\d+)", status.inner_text())
        return int(found[1]) if found else 0

    def sees_the_curve_grow():
        before = until(step_shown, 600)  # a download
        curve = page.locator('g[data-line="each step"] polyline')
        until(lambda: curve.evaluate("line => line.points.length") > before)

    # All this happens while a later cell awaits the end of the run.
    sees_the_curve_grow()
    page.get_by_role("button", name="Stop").click()
    expect(status).to_contain_text("stopped")
    run = tb.Run(tmp_path / "lab/runs/corgi")
    stopped = run.status.step
    assert 0 < stopped == max(run.checkpoints()) < 90
    expect(status).to_contain_text(f"step {stopped} of 90")

    page.get_by_role("button", name="Resume").click()
    expect(status).not_to_contain_text("stopped")
    assert "stopping" not in status.inner_text()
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
    lab.stop_kernels()  # or a dashboard would go on drawing, on the core that trains

    nbval(notebook, tmp_path / "lab")
    render = [sys.executable, ROOT / "tools/render.py", notebook, tmp_path / "lab"]
    subprocess.run(render, check=True)
    assert run.fixed_loss()[90] < 0.6 * run.fixed_loss()[0]
    photos = np.stack([Image.open(f).resize((32, 32)) for f in (ROOT / "data/corgi").iterdir()])
    assert distances(run.samples(90), photos).mean() < distances(run.samples(0), photos).mean() / 2

    # Sharp: neighbouring pixels differ nearly as much as they do in the photos.
    assert detail(run.samples(90)) > 0.7 * detail(photos)

    demo = (tmp_path / "lab/01_quickstart.html").read_text()
    assert demo.count("data:image/png;base64") >= 4
    assert not re.search(r"<script|src=\"http", demo)


@pytest.mark.usefixtures("fast_matmul")
def test_a_messy_folder_trains_as_was_typed_before_a_restart_and_the_fox_appears(lab, page):
    mine = shutil.copytree(ROOT / "data/foxes", lab.folder / "mine")
    (mine / "02 copy.txt").write_text("a sks fox")  # which spares the captioning model one
    page.set_viewport_size({"width": 900, "height": 14000})
    form, look, weed, browser, _, _, grid, _, picker = lab.open(SUBJECT.name, theme="Dark")[:9]
    lab.run(form)
    expect(form).to_contain_text("This is a teaching model")
    form.get_by_label("Steps", exact=True).fill("lots")
    expect(form.locator(".tb-field:has([aria-invalid])")).to_contain_text("Type a whole number")
    expect(form.get_by_role("button", name="Train", exact=True)).to_be_disabled()
    shoot(form, "form-fault")
    for label, text in {"Folder of pictures": "mine", "Steps": "200"}.items():
        form.get_by_label(label, exact=True).fill("")
        form.get_by_label(label, exact=True).press_sequentially(text)
    form.get_by_label("Frozen weights").select_option("as they are")
    expect(form.locator(".tb-code")).to_contain_text("steps=200")

    for cell in (look, weed):
        lab.run(cell)
    expect(weed).to_contain_text("1 caption written", timeout=2 * PATIENCE)
    lab.run(browser)
    browser.get_by_label("Caption of 06.png").fill("a sks fox on a purple background")
    page.keyboard.press("Enter")
    expect(browser).to_contain_text("Last edit: the caption of 06.png")
    browser.get_by_role("button", name="Exclude 02 copy.jpg").click()
    until(lambda: "02 copy.jpg" in (mine / "tunebook-marks.json").read_text())

    lab.restart()
    expect(form).to_contain_text("Disconnected")
    lab.run_all()
    until(lambda: list(lab.folder.glob("adapters/*/mine.safetensors")), 900)
    expect(form.locator("b.tb-status")).to_contain_text("finished, step 200 of 200")
    run = tb.Run(lab.folder / "runs/mine-little-flux")
    assert run.config.data == mine.resolve()
    trained = {item.path: item.caption for item in tb.check(mine).items}
    assert trained == {item.path: item.caption for item in tb.check(ROOT / "data/mascot").items}
    for step, count in ((0, [0]), (200, [3, 4])):
        foxes = run.sample(
            [f"a sks fox on a {c} background" for c in UNSEEN], steps=step, seeds=[0, 1]
        ).pixels
        assert sum(map(shapes.is_fox, foxes)) in count
        assert [shapes.seen(each)[2] for each in foxes[::2]] == UNSEEN
    assert {shapes.seen(each) for each in run.samples(200)[2:]} == {("blue", "square", "white")}
    scores = run.scores()
    assert scores[200]["likeness"] > scores[0]["likeness"] + 0.1

    lab.wait_for_kernel()
    expect(picker).to_contain_text(run.recommend().reason)
    expect(picker.get_by_label(f"Choose step {run.recommend().step}")).to_be_checked()
    page.mouse.move(*centre(picker.locator(".tb-area").first, 0.97))
    expect(picker.locator(".tb-tip")).to_contain_text(f"{scores[200]['likeness']:.4g} ± ")
    shoot(form, "form"), shoot(picker, "scores"), shoot(grid, "grid")
    grid.get_by_label("Prompts").fill("a [trigger] on a pink background | a black circle on white")
    grid.get_by_label("Steps", exact=True).fill("200")
    grid.get_by_role("button", name="Draw").click()
    grid.get_by_label("a black circle on white, step 200, seed 1").click()
    expect(page.locator(".tb-viewer")).to_contain_text("64 × 64")
    page.keyboard.press("Escape")

    blocks = lab.cells.last
    blocks.locator(".cm-content").fill("tb.explore.blocks(form.run)")
    lab.run(blocks)
    mix = blocks.locator(".tb-card img").last
    whole = mix.get_attribute("src")
    blocks.get_by_label("single_transformer_blocks.0", exact=True).fill("0")
    page.keyboard.press("Enter")
    expect(mix).not_to_have_attribute("src", whole)
    shoot(blocks, "fox-blocks")
    page.context.browser.close()
    lab.stop_kernels()

    nbval(SUBJECT, lab.folder)
    assert len(list(lab.folder.glob("adapters/**/*.safetensors"))) == 2


def test_the_video_notebook_plays_its_clips_exports_and_runs_again(lab, page, tmp_path):
    page.set_viewport_size({"width": 900, "height": 9000})
    cells = lab.open("08_video.ipynb")
    lab.run_all()

    browser = cells[2]
    until(lambda: playing(browser) == [[400, 224, "1.4"], [288, 160, "1.4"]])
    browser.get_by_label("Clip", exact=True).select_option("phone.mp4")
    until(lambda: playing(browser) == [[224, 400, "1.4"], [160, 288, "1.4"]])
    expect(page.locator("b.tb-status")).to_contain_text("finished", timeout=3 * PATIENCE)
    for cell in cells[6:8]:  # the dashboard's sample, and a batch
        until(lambda cell=cell: playing(cell))
    shoot(browser, "clip"), shoot(cells[6], "video-dashboard")
    cells[6].locator(".tb-sample").first.click()
    until(lambda: playing(page.locator(".tb-viewer")) == [[288, 160, "1.4"]])
    until(lambda: list(tmp_path.glob("lab/adapters/bunny/*.safetensors")))
    page.goto(
        (run := tb.Run(tmp_path / "lab/runs/bunny")).report(tmp_path / "report.html").as_uri()
    )
    until(lambda: [288, 160, "1.4"] in playing(page))
    page.context.browser.close()

    nbval(ROOT / "notebooks/08_video.ipynb", tmp_path / "lab")
    assert run.samples().shape == (1, 33, 160, 288, 3)
    assert tb.load_adapter(tmp_path / "lab/adapters/bunny").family == "ltx"
    assert tb.diff(tmp_path / "lab/adapters/bunny", run).total.cosine > 0.9999
    assert run.fixed_loss()[60] < run.fixed_loss()[0]


@pytest.mark.usefixtures("fast_matmul")
def test_a_folder_is_captioned_corrected_and_weeded_and_then_trains_so(lab, page, stand_in):
    page.set_viewport_size({"width": 900, "height": 7000})
    photos = lab.folder / "data/chow"
    for kept in ("02.txt", "03.txt", "06.txt"):  # which the model must leave, and that saves time
        (photos / kept).write_text("sks dog, as typed")
    look, _, browser, last = lab.open(
        "dataset.ipynb",
        "import tunebook as tb\n(report := tb.check('data/chow', look=True))",
        "odd = [item.path for item in report.items if item.outlier or item.copy_of or item.blurred]"
        "\ntb.exclude('data/chow', odd), tb.caption('data/chow', trigger='sks dog')",
        "tb.explore.dataset('data/chow', trigger='sks dog', model=tb.sample_model('little-flux'))",
        "tb.explore.dataset(tb.plan(tb.Config(model='models/little-flux', data='data/chow')))",
    )
    lab.run_all()
    expect(last).to_contain_text("chow: 5 pictures, 5 with a caption", timeout=4 * PATIENCE)
    expect(browser.get_by_role("button", name="2 model-written")).to_be_visible()
    shoot(look, "look")

    def field(file):
        return browser.get_by_label(f"Caption of {file}")

    def press(label):
        browser.get_by_role("button", name=label, exact=True).click()

    expect(field("01.jpg")).to_have_value(re.compile(r"^sks dog, .*\b(dog|chow)\b"))
    press("Accept 08.jpg")
    field("01.jpg").fill("sks dog, lying down")
    field("01.jpg").press("Shift+Enter")
    field("01.jpg").press("Backspace")
    field("01.jpg").press_sequentially(" on moss")
    field("02.jpg").click()  # leaving a field saves it, while the next is typed in
    field("02.jpg").fill("sks dog, walking")
    until(lambda: (photos / "01.txt").read_text() == "sks dog, lying down on moss\n")
    field("02.jpg").press("Enter")
    expect(browser).to_contain_text("Last edit: the caption of 02.jpg")
    expect(browser).not_to_contain_text("model-written caption")
    press("Include 05.jpg"), press("Exclude 06.jpg"), press("Hold out 03.jpg"), press("Caption")
    press("Write captions")
    expect(field("05.jpg")).to_have_value(re.compile("^sks dog, "), timeout=2 * PATIENCE)
    shoot(browser, "workshop-caption")
    press("Look")
    expect(browser).to_contain_text("5 pictures looked at, 1 flagged")
    shoot(browser, "workshop-look")
    press("Change words")
    browser.get_by_label("Match", exact=True).select_option("Words anywhere")
    browser.get_by_label("Change", exact=True).select_option("Replace")
    for label, text in (("Word", "sks"), ("With", "ohwx")):
        browser.get_by_label(label, exact=True).fill(text)
        page.keyboard.press("Enter")
    expect(browser.locator("ins").first).to_have_text("ohwx")
    shoot(browser, "workshop")
    shown = {f"0{n}.jpg": field(f"0{n}.jpg").input_value() for n in (1, 2, 5, 8)}
    press("Apply")
    expect(field("02.jpg")).to_have_value("ohwx dog, walking")

    lab.restart()
    expect(browser).to_contain_text("Disconnected")
    browser.locator(".cm-content").fill("import tunebook as tb; tb.explore.dataset('data/chow')")
    lab.run(browser)
    expect(browser).not_to_contain_text("Disconnected")
    press("Undo")
    expect(field("02.jpg")).to_have_value("sks dog, walking")
    keys = f"model='{stand_in('sd15')}', data='data/chow', out='runs/a', resolution=32, steps=2"
    keys += ", batch_size=2, preview_every=0, evaluate_every=0"
    last.locator(".cm-content").fill(f"tb.fit(tb.Config({keys})).status.state")
    lab.run(last)
    expect(last).to_contain_text("'finished'")
    batches = map(tb.Run(lab.folder / "runs/a").batch, (1, 2))
    assert {k: v for b in batches for k, v in zip(b.paths, b.captions, strict=True)} == shown
    assert len(list(photos.glob("*.jpg"))) == 8
