"""Edit the loss, run the cell again, and read what changed: in Chromium, and after a restart."""

import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import shoot
from tests.custom.models import DATA, torch_loss, torch_model

TRAIN = """import torch, tunebook as tb

def loss(model, batch):
    logits = model(batch[0])
    losses = torch.nn.functional.cross_entropy(logits, batch[1], reduction="none")
    return losses, {"accuracy": logits.argmax(1) == batch[1]}

torch.manual_seed(0)
data = [(x, int(x[0] > x[1])) for x in torch.randn(90, 4)]
run = tb.train(
    torch.nn.Linear(4, 2), data[:50], loss, held_out=data[50:], steps=20, learning_rate=0.05,
    show=lambda example: f"<i>{example[0][0]:.2f}</i>", progress=False,
)"""
OLD, NEW = 'reduction="none")', 'reduction="none") ** 3'


def retype(lab, cell, text):
    cell.locator(".cm-content").click()
    lab.page.keyboard.press("Control+a")
    lab.page.keyboard.insert_text(text)


def reads_the_edit(comparison):
    expect(comparison.locator(".tb-diff del")).to_have_text([f"-{TRAIN.splitlines()[4]}"])
    expect(comparison.locator(".tb-diff ins")).to_have_text([f"+{TRAIN.splitlines()[4]} ** 3"])
    expect(comparison.locator(".tb-verdict")).to_contain_text("held_out_accuracy")
    expect(comparison.locator(".tb-runs td b")).to_have_count(2)


@pytest.mark.slow
def test_an_edited_loss_is_read_in_the_comparison_before_and_after_a_restart(lab, page):
    train, comparison, mistakes = lab.open(
        "loop.ipynb",
        TRAIN,
        "import tunebook as tb; tb.compare('runs')",
        "tb.explore.mistakes('runs/Linear')",
    )
    page.set_viewport_size({"width": 1085, "height": 3000})
    lab.run(train)
    expect(train).to_contain_text("runs/Linear: a new run.")
    lab.run(comparison)
    expect(comparison).to_contain_text("One run")
    retype(lab, train, TRAIN.replace(OLD, NEW))
    lab.run(train)
    expect(train).to_contain_text("runs/Linear-2: a new run. Against Linear, `loss` is not")
    reads_the_edit(comparison)  # which follows the folder

    lab.restart()
    expect(comparison).to_contain_text("Disconnected")
    lab.run(comparison)
    expect(comparison.locator(".tb-connection")).to_be_empty()
    reads_the_edit(comparison)
    for order in (["1. Linear", "2. Linear-2"], ["2. Linear-2", "1. Linear"]):
        comparison.locator(".tb-runs").get_by_role("button", name="loss").first.click()
        expect(comparison.locator(".tb-waiting")).to_have_count(0)
        expect(comparison.locator(".tb-runs td b")).to_have_text(order)
    shoot(comparison, "edited")
    comparison.get_by_label("Metric", exact=True).select_option("held_out_loss")
    expect(comparison.locator(".tb-verdict")).to_contain_text("measures different things")

    lab.run(mistakes)
    expect(mistakes.locator(".tb-table .tb-text").first).to_contain_text("<i>")
    shoot(mistakes, "mistakes")
    lab.run(train)
    expect(train).to_contain_text("runs/Linear-2: the same call trained this run")
    retype(lab, train, TRAIN)
    lab.run(train)
    expect(train).to_contain_text("runs/Linear: the same call trained this run")
    assert sorted(path.name for path in lab.folder.glob("runs/L*")) == ["Linear", "Linear-2"]


def test_the_mistakes_follow_the_step_and_the_page(handle, tmp_path):
    settings = {"held_out": DATA[8:], "steps": 4, "checkpoint_every": 2, "progress": False}
    runs = [
        tb.train(torch_model(seed), DATA[:8], torch_loss, out=tmp_path / str(seed), **settings)
        for seed in (0, 3)
    ]
    panel = handle(tb.explore.mistakes(runs[0]))
    panel["Step"], panel["Page"] = "2", 2
    listed = [f"held-out example {mistake.index}" for mistake in runs[0].mistakes(2)[10:]]
    assert panel.text("td b").splitlines() == listed
    assert panel.saves(tb.views.plot_mistakes(runs[0], step=2, page=2))
    assert handle(tb.explore.mistakes(*runs)).saves(tb.views.plot_mistakes(*runs))
