"""With no `out`, the same call finds its run, and any change starts the next."""

import ast
import itertools
import linecache
import shutil
import threading

import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, assert_equal, torch_loss, torch_model, torch_values
from tests.helpers import ROOT, python, snapshot
from tunebook.config import choose_job
from tunebook.errors import collected_notes
from tunebook.launch.finding import find_or_begin

CELL = """
import functools, pathlib, torch, tunebook as tb
from torch import nn

class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.inner, self.outer = nn.Linear(3, width), nn.Linear(width, 1)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return self.outer(self.drop(self.inner(x).relu()))[:, 0]

def target(x, power=1):
    return x.sum(1) ** power

def collate(examples):
    return torch.stack(examples) * 1.0

def scaled(by):
    return lambda losses: losses * by

criterion, shrink = nn.SmoothL1Loss(reduction="none", beta=1.0), scaled(0.5)
settings, WEIGHT = {"scale": 1.0, "unused": 1}, torch.tensor([1.0, 1.0, 1.0])

def loss(model, x):
    factor = float(pathlib.Path("factor.txt").read_text())
    losses = criterion(model(x * WEIGHT), target(x)) * settings["scale"] * factor
    if len(x) > 1 and factor > 0:
        losses = shrink(losses)
    return losses, {"small": losses < 0.5}

torch.manual_seed(0)
examples = list(torch.randn(40, 3))
torch.manual_seed(1)
model = Net()
run = tb.train(
    model, examples[:32], loss, held_out=examples[32:], steps=6, batch_size=4, collate=collate,
    optimizer=functools.partial(torch.optim.SGD, momentum=0.9), learning_rate=0.01,
    evaluate=lambda model: {"bias": model.outer.bias.item()}, params={"augment": "weak"},
    checkpoint_every=3, progress=False,
)
"""
# What is replaced, by what, and what the line should then say.
EDITS = {
    "the loss's formula": ('* settings["scale"]', '/ settings["scale"] / 2', "`loss` is not"),
    "a criterion's class": (
        'SmoothL1Loss(reduction="none", beta=1.0)',
        'L1Loss(reduction="none")',
        "criterion.class was 'SmoothL1Loss' and is now 'L1Loss'",
    ),
    "a criterion's setting": ("beta=1.0", "beta=0.5", "criterion.beta was 1.0 and is now 0.5"),
    "a dict's entry": ('"scale": 1.0', '"scale": 1.001', "settings.scale was 1.0 and is now 1.001"),
    "a tensor that the loss reads": ("[1.0, 1.0, 1.0]", "[1.0, 2.0, 1.0]", "WEIGHT was"),
    "a helper": ("x.sum(1)", "x.mean(1)", "`loss.target` is not"),
    "a helper's default": ("power=1", "power=2", "power was 1 and is now 2"),
    "a closure": ("scaled(0.5)", "scaled(0.25)", "by was 0.5 and is now 0.25"),
    "a metric": ("losses < 0.5", "losses < 0.4", "`loss` is not"),
    "forward": (".relu()", ".tanh()", "`model.Net.forward` is not"),
    "a layer's setting": ("Dropout(0.1)", "Dropout(0.2)", "`model.layers` is not"),
    "the model's width": ("model = Net()", "model = Net(16)", "inner.weight has another shape"),
    "the initial weights": ("manual_seed(1)", "manual_seed(2)", "starts from other values"),
    "a frozen layer": (
        "model = Net()",
        "model = Net(); model.inner.requires_grad_(False)",
        "trainable",
    ),
    "collate": ("* 1.0\n", "* 2.0\n", "`collate` is not"),
    "one example": (
        "torch.manual_seed(1)",
        "examples[17] += 1; torch.manual_seed(1)",
        "`data` has as many",
    ),
    "fewer examples": ("examples[:32]", "examples[:30]", "`data` had 32 examples, and has 30"),
    "the held-out set": ("examples[32:]", "examples[33:]", "`held_out` had 8"),
    "the learning rate": ("rate=0.01", "rate=0.02", "was 0.01 and is now 0.02"),
    "the batch size": ("size=4", "size=2", "batch_size was 4 and is now 2"),
    "more steps": (
        "steps=6",
        "steps=9",
        "steps was 6 and is now 9. To go on with that one instead",
    ),
    "fewer steps": ("steps=6", "steps=3", "and is now 3."),
    "the seed": ("steps=6", "steps=6, seed=1", "seed was 0 and is now 1"),
    "the optimizer's setting": ("momentum=0.9", "momentum=0.8", "momentum was 0.9 and is now 0.8"),
    "LoRA": ("steps=6", "steps=6, targets=['inner']", "targets was None"),
    "the precision": ("steps=6", "steps=6, precision='bfloat16'", "precision was 'float32'"),
    "evaluate": (".bias.item()", ".bias.abs().item()", "`evaluate` is not"),
    "params": ('"weak"', '"strong"', "params was {'augment': 'weak'}"),
}
_CELLS = itertools.count()


def run_cell(text, has_source=True):
    """Runs a text as a notebook does, and returns its names, with what it said as `said`."""
    name = f"<cell {next(_CELLS)}>"
    if has_source:
        linecache.cache[name] = len(text), None, text.splitlines(True), name
    with collected_notes() as notes:
        exec(compile(text, name, "exec"), names := {"__name__": "__main__"})
    return names | {"said": "\n".join(notes)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "factor.txt").write_text("1")
    return tmp_path


def test_each_kind_of_edit_starts_the_next_run_and_undoing_it_brings_the_first_back(folder):
    first = run_cell(CELL)
    assert first["said"] == "runs/Net: a new run."
    before = snapshot(first["run"])
    for number, (kind, (old, new, line)) in enumerate(EDITS.items(), 2):
        assert CELL.count(old) == 1, kind
        edited = run_cell(CELL.replace(old, new))
        assert edited["run"].folder == folder / f"runs/Net-{number}", kind
        assert edited["run"].metrics()["step"][0] == 1
        assert line in edited["said"], kind
        assert edited["said"].count("\n") == 0, kind
    (folder / "factor.txt").write_text("2")  # which no source shows
    assert "step 1 had a loss of" in run_cell(CELL)["said"]
    (folder / "factor.txt").write_text("1")

    again = run_cell(CELL)
    assert (again["run"].folder, snapshot(again["run"])) == (first["run"].folder, before)
    assert "nothing to train" in again["said"]
    assert_equal(torch_values(again["model"]), torch_values(first["model"]))
    for number, (old, new, _) in list(enumerate(EDITS.values(), 2))[::5]:
        assert run_cell(CELL.replace(old, new))["run"].folder.name == f"Net-{number}"


@pytest.mark.parametrize("has_source", [True, False])
def test_reformatting_finds_the_same_run(has_source):
    first = run_cell(CELL, has_source)["run"].folder
    spread = CELL.replace("(x * WEIGHT)", "(\n  x  # weighted\n  * WEIGHT,\n)").replace(
        "if len(x) > 1 and factor > 0:", "if (\n len(x) > 1\n and factor > 0\n):"
    )
    documented = CELL.replace("def loss(model, x):", 'def loss(model, x):\n    """The loss."""')
    unused = CELL.replace('"unused": 1', '"unused": 2')
    for text in (ast.unparse(ast.parse(CELL)), "\n\n" + spread, documented, unused):
        assert run_cell(text, has_source)["run"].folder == first


def test_a_new_process_finds_the_run_wherever_its_folder_has_moved(folder):
    run_cell(CELL.replace("rate=0.01", "rate=0.02"))
    run_cell(CELL)
    (folder / "cell.py").write_text(CELL + "print(run.folder.name)")
    shutil.copytree(folder, moved := folder / "moved")
    done = python("import runpy; runpy.run_path('cell.py', run_name='__main__')", cwd=moved)
    assert (done, sorted(p.name for p in moved.glob("runs/N*"))) == (
        "Net-2\n",
        ["Net", "Net-2"],
    )


def test_new_notes_train_nothing_and_a_call_without_any_keeps_them():
    first = run_cell(CELL)["run"]
    noted = run_cell(CELL.replace("steps=6", "steps=6, notes='the baseline'"))["run"]
    assert (noted.folder, run_cell(CELL)["run"].notes) == (first.folder, "the baseline")


def test_what_evaluate_reads_from_a_file_or_a_loader_is_part_of_the_call(folder):
    def evaluate(model):
        return {"score": float((folder / "factor.txt").read_text()) + next(iter(loader))[0].sum()}

    names = []
    for text, label in (("1", 0), ("1", 0), ("2", 0), ("2", 5), ("1", 0)):
        (folder / "factor.txt").write_text(text)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor([label])))
        names.append(train(evaluate=evaluate, maximize="score").folder.name[-1])
    assert names == ["l", "l", "2", "3", "l"]
    assert tb.compare("runs").best is None


def test_code_that_is_named_after_a_long_list_is_still_read():
    def loss_of(factor):
        def loss(model, batch):
            return torch_loss(model, batch)[0] * (factor if a_table[0][0] > 99 else 1)

        return loss

    a_table = [[row, row, row] for row in range(9000)]
    assert train(loss=loss_of(1)).folder != train(loss=loss_of(2)).folder


def test_a_mistake_before_the_first_step_leaves_no_run_behind(folder):
    with pytest.raises(tb.TunebookError, match="NameError"):
        run_cell(CELL.replace("target(x))", "tagret(x))"))
    assert run_cell(CELL)["said"] == "runs/Net: a new run."


def train(model=None, loss=torch_loss, **changes):
    values = {"steps": 8, "batch_size": 4, "checkpoint_every": 2, "progress": False}
    return tb.train(model or torch_model(), DATA, loss, **values | changes)


def test_a_stopped_run_goes_on_to_the_same_bits_and_an_edited_one_never_does(folder):
    def stop(_):
        (folder / "runs/Sequential/stop").touch()
        return "stop"

    def show(example):
        return stop(example) if (folder / "stop now").exists() else "go on"

    (folder / "stop now").touch()
    stopped = train(model := torch_model(), show=show)
    (folder / "stop now").unlink()
    assert (stopped.status.state, stopped.status.step) == ("stopped", 1)
    edited = train(loss=lambda model, batch: 2 * torch_loss(model, batch)[0], show=show)
    assert (edited.folder.name, stopped.status.step) == ("Sequential-2", 1)
    assert train(model, show=show).folder == stopped.folder
    train(straight := torch_model(), out="straight")
    assert_equal(torch_values(model), torch_values(straight))


def test_beginning_from_trained_weights_is_said_and_recorded(folder):
    first = train(model := torch_model())
    assert train(model).folder == first.folder, "the same call, on the model that it trained"
    with collected_notes() as notes:
        second = train(model, learning_rate=0.01)
    assert "begins from weights that an earlier one trained: Sequential, step 8" in notes[1]
    assert (first.provenance.starts_from, second.provenance.starts_from) == (
        None,
        "Sequential, step 8",
    )
    assert "starts from" in tb.compare("runs").dataframe()

    torch.save(first.load_into(torch_model(), 4).state_dict(), "saved.pt")
    script = (
        "import torch, tunebook as tb; from tests.custom.models import *\n"
        "model = torch_model(); model.load_state_dict(torch.load('saved.pt'))\n"
        "print(tb.train(model, DATA, torch_loss, steps=1).provenance.starts_from)"
    )
    assert python(f"import sys; sys.path.append({str(ROOT)!r})\n{script}") == "Sequential, step 4\n"
    elsewhere = train(first.load_into(torch_model(), 2), out="elsewhere")
    assert elsewhere.provenance.starts_from == "Sequential, step 2"
    assert train(torch_model(seed=5)).provenance.starts_from is None


def test_lora_on_the_same_model_begins_afresh_and_is_found_again():
    model = torch.nn.Sequential(torch.nn.Linear(6, 3))
    runs = [train(model, targets=["0"], rank=rank) for rank in (2, 4, 2)]
    assert [run.folder.name for run in runs] == ["Sequential", "Sequential-2", "Sequential"]
    assert runs[1].provenance.starts_from is None
    first = train(model := torch_model(), targets=["0"])  # whose BatchNorm keeps its statistics
    assert train(model, targets=["4"]).provenance.starts_from == f"{first.folder.name}, step 8"


def test_a_config_without_out_finds_its_run_and_so_does_the_form(configure, photos, folder):
    config = configure().model_copy(update={"out": None})
    first = tb.fit(config, progress=False)
    with collected_notes() as notes:
        second = tb.fit(config.model_copy(update={"rank": 4}), progress=False)
    assert second.folder.name == f"{first.folder.name}-2"
    assert notes[0].endswith(f"Against {first.folder.name}, rank was 2 and is now 4.")
    (photos / "0.txt").rename(folder / "caption.txt")
    assert tb.fit(config, progress=False).folder.name.endswith("-3")
    (folder / "caption.txt").rename(photos / "0.txt")
    copy = shutil.copytree(photos, folder / "copy" / photos.name)
    assert tb.fit(config.model_copy(update={"data": copy})).folder == first.folder

    shutil.rmtree(first.folder)
    values = config.model_dump(exclude_defaults=True) | {"rank": 4, "data": copy}
    form = tb.form(**values)
    assert form.run.folder == second.folder
    form.close()


def test_two_callers_at_once_never_share_a_folder(configure):
    configs = [configure(seed=seed).model_copy(update={"out": None}) for seed in (0, 1, 0)]
    found = {}

    def call(at):
        found[at] = find_or_begin(*choose_job(configs[at]), None, attach=True)

    threads = [threading.Thread(target=call, args=[at]) for at in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    claimed = [run for _, run in found.values() if run]
    assert (found[0][0] == found[2][0] != found[1][0], len(claimed)) == (True, 2)
    for run in claimed:
        with run.lock:
            pass
