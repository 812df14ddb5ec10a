"""A widget that stays open while its page stalls, and while its runs and files change under it."""

import json
import shutil

import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import centre, drag, shoot
from tests.helpers import edit_json, snapshot
from tests.widgets.test_instruments import recorded_step
from tunebook.sweeps import Sweep

# Puts some code before the script of the next widget that opens.
BEFORE_LOADING = """code => {
  const make = URL.createObjectURL;
  URL.createObjectURL = (blob) => {
    if (blob.type !== "text/javascript") return make(blob);
    URL.createObjectURL = make;
    return make(new Blob([code, blob], { type: blob.type }));
  };
}"""
# A loop that blocked the page would leave it to chance whether anywidget's timer comes first.
STALL = "await new Promise((resolve) => setTimeout(resolve, 2300));"
FOR_EVER = "await new Promise(() => {});"
CHEAP = {"steps": 4, "evaluate_every": 2, "preview_every": 4, "preview_count": 1}


def press(cell, name):
    cell.get_by_role("button", name=name, exact=True).click()


def copy_with_best_loss(run, folder, loss):
    copy = shutil.copytree(run.folder, run.folder.with_name(".copy"))
    lines = (copy / "metrics.jsonl").read_text()
    (copy / "metrics.jsonl").write_text(lines.replace(repr(run.fixed_loss()[4]), repr(loss)))
    config = json.loads((copy / "run.json").read_text())["config"]
    edit_json(copy / "run.json", config=config | {"params": {"name": folder.name}})
    return tb.Run(copy.rename(folder))


def outlives_a_stall(lab, board):
    """The first widget never loads. The cell is run again, and the next loads too late."""
    page = lab.page
    for delay in (FOR_EVER, STALL):
        page.evaluate(BEFORE_LOADING, delay)
        with page.expect_event("pageerror", lambda error: "Failed to initialize" in error.message):
            lab.run(board)
    expect(board).to_contain_text("a: finished, step 4 of 4")
    board.get_by_label("Batch of step", exact=True).fill("2")
    page.keyboard.press("Enter")
    expect(board).to_contain_text("Batch of step 2:")  # which only the kernel can tell
    board.locator(".cm-content").click()


def asks_before_replacing(lab, picker, photos):
    exported, before = lab.folder / "mine.safetensors", snapshot(photos)
    picker.get_by_label("Format").select_option("comfyui")
    picker.get_by_label("Export to").fill(str(photos / "adapter"))
    press(picker, "Export")
    expect(picker.locator(".tb-error")).to_contain_text("is among the training data")
    assert snapshot(photos) == before

    exported.write_text("someone else's")
    picker.get_by_label("Export to").fill(exported.name)
    picker.get_by_label("Choose step 4").click()
    press(picker, "Export")
    expect(picker.locator(".tb-error")).to_contain_text("did not export")
    exported.unlink()
    expect(picker.locator(".tb-error")).to_have_count(0)

    picker.get_by_role("button", name="Export").dblclick()
    expect(picker).to_contain_text("This is the adapter of step 4.")
    picker.get_by_label("Checkpoint", exact=True).select_option("step 2")
    for answer, step in (("Keep it", 4), ("Replace", 2)):
        press(picker, "Export")
        expect(picker).to_contain_text("Replace it with step 2?")
        assert recorded_step(exported) == 4
        shoot(picker, "replace")
        press(picker, answer)
        expect(picker).not_to_contain_text("Replace it")
        assert recorded_step(exported) == step


@pytest.mark.slow
def test_open_widgets_stay_live_and_true(lab, page, configure, photos):
    run = tb.fit(configure("lab/runs/a", **CHEAP))
    (lab.folder / "sweep").mkdir()
    for name, loss in (("rank=4", 0.003), ("rank=8", 0.002)):
        copy_with_best_loss(run, lab.folder / "sweep" / name, loss)
    start, board, picker, runs = lab.open(
        "open.ipynb",
        "import tunebook as tb",
        "tb.Run('runs/a')",
        "tb.explore.checkpoints('runs/a')",
        "tb.explore.runs('sweep')",
    )
    page.set_viewport_size({"width": 900, "height": 4000})
    lab.run(start)
    outlives_a_stall(lab, board)

    lab.run(runs)
    leading = runs.locator("tr.tb-leading")
    expect(leading).to_contain_text("rank=8")
    copy_with_best_loss(run, lab.folder / "sweep/rank=2", 0.001)
    expect(leading).to_contain_text("3. rank=2")
    shoot(runs, "joined")

    lab.run(picker)
    asks_before_replacing(lab, picker, photos)

    area = board.locator(".tb-area").first
    drag(page, centre(area, 0.3), centre(area, 0.8))
    expect(board.get_by_role("button", name="Reset zoom")).to_be_visible()
    expect(board.locator(".tb-waiting")).to_have_count(0)
    shutil.rmtree(run.folder)
    anew = tb.fit(configure("lab/runs/a", **CHEAP | {"steps": 6, "checkpoint_every": 3}))
    expect(board).to_contain_text("Batch of step 6:")
    expect(board.get_by_role("button", name="Reset zoom")).to_have_count(0)
    expect(picker.get_by_label("To step")).to_have_value("6")
    expect(picker.get_by_label("Checkpoint", exact=True)).to_have_value(f"step {anew.best_step()}")
    expect(picker).not_to_contain_text("This is the adapter")
    expect(page.locator(".tb-error, .tb-connection:not(:empty)")).to_have_count(0)
    shoot(board, "anew")


def test_a_cell_that_is_run_again_inherits_nothing_from_an_earlier_run(configure, handle, photos):
    run = tb.fit(configure(**CHEAP))
    picker = handle(tb.explore.checkpoints(run))
    picker["Checkpoint"], picker["Export to"] = "step 2", photos
    picker.press("Export")
    assert picker.text(".tb-error")
    picker = handle(tb.explore.checkpoints(run))
    picker.instrument.refresh()
    assert (picker["Checkpoint"], picker.text(".tb-error")) == ("step 2", "")

    tb.resume(run, steps=5)
    assert picker.says("step 5")
    assert picker["Checkpoint"] == "step 2"

    viewer = handle(tb.explore.batch(run, 2))
    shutil.rmtree(run.folder)
    anew = tb.fit(configure(**CHEAP | {"steps": 3, "checkpoint_every": 3}))
    picker = handle(tb.explore.checkpoints(anew))
    picker.instrument.refresh()
    assert (picker["Checkpoint"], picker["Export to"]) == ("step 3", "")
    assert handle(tb.explore.batch(anew, 2))["Batch of step"] == viewer["Batch of step"] == "2"


def test_errors_go_once_their_files_are_mended(configure, handle, photos, stopped_at):
    run = stopped_at(configure(**CHEAP), 2)
    inputs = snapshot(run.folder / "inputs")
    for path in inputs:
        path.write_text("cut short")
    (photos / "0.txt").write_text("another caption")
    board = handle(run)
    board.press("Resume")

    def errors():
        board.instrument.refresh()
        return [each.text for each in board.find(".tb-error")]

    refusal, damage = errors()
    assert ("0.png" in refusal, "missing or damaged" in damage) == (True, True)
    (photos / "0.txt").write_text("caption 0")
    assert ["missing or damaged" in each for each in errors()] == [True]
    for path, content in inputs.items():
        path.write_bytes(content)
    assert errors() == []


def test_a_displayed_sweep_takes_in_the_runs_of_a_wider_one(configure, handle, tmp_path):
    run, folder = tb.fit(configure(**CHEAP)), tmp_path / "sweep"
    folder.mkdir()
    runs = [copy_with_best_loss(run, folder / f"rank={n}", n / 1000) for n in (4, 8)]
    panel = handle(tb.explore.runs(Sweep(folder, [run.folder.name for run in runs])))
    copy_with_best_loss(run, folder / "rank=2", 0.002)
    assert panel.says("3. rank=2")
    assert [row.b.text for row in panel.find("tr.tb-leading")] == ["3. rank=2"]
