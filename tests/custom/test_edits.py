"""A cell is edited and run again. It never gets the old run's weights."""

import itertools
import time
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, FRAMEWORKS, assert_equal, torch_loss, torch_model
from tests.helpers import ON_MLX, snapshot, words
from tunebook.custom import fingerprints, replay
from tunebook.runs import lock
from tunebook.runs.reader import as_run
from tunebook.views.loss import training_chart

CELL = """
import torch, tunebook as tb
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.drop = nn.Linear(3, 8), nn.Linear(8, 1), nn.Dropout(0.1)

    def forward(self, x):
        return self.outer(self.drop(self.inner(x).relu()))[:, 0]

def target(x):
    return x.sum(1)

def collate(examples):
    return torch.stack([x for x, _ in examples]) * 1.0, [number for _, number in examples]

criterion = nn.MSELoss(reduction="none")
settings = {"scale": 1.0, "rate": 0.01}
rare = {37: 1.0}
history = HISTORY

def loss(model, batch):
    x, numbers = batch
    losses = criterion(model(x), target(x)) * settings["scale"] * float(FILE.read_text())
    history.append(len(x))
    return losses * torch.tensor([rare.get(number, 1.0) for number in numbers])

class Descent(torch.optim.SGD):
    def step(self):
        super().step()

torch.manual_seed(0)
data, model = [(torch.randn(3), number) for number in range(40)], Net()
run = tb.train(
    model, data, loss, out=OUT, steps=STEPS, batch_size=4, collate=collate, checkpoint_every=5,
    optimizer=Descent, learning_rate=settings["rate"], progress=False, **MORE
)
"""
EDITS = {
    "loss.criterion.class": ("MSELoss", "L1Loss"),
    "loss.settings.scale": ('"scale": 1.0', '"scale": 1.001'),
    "loss.rare.37": ("37: 1.0", "37: 2.0"),
    "loss.target": ("x.sum(1)", "x.mean(1)"),
    "model.Net.forward": ("self.inner(x).relu()", "self.inner(x).relu().detach()"),
    "model.layers": ("Dropout(0.1)", "Dropout(0.2)"),
    "collate": ("* 1.0, [", "* 2.0, ["),
    "optimizer.step": ("super().step()", "super().step(); super().step()"),
}


@pytest.fixture
def cell(tmp_path):
    """Runs the cell, with some of its text replaced, and returns its names."""
    (file := tmp_path / "factor.txt").write_text("1")
    history = []

    def run(old="", new="", name="run", steps=10, **more):
        assert old in CELL
        names = {"OUT": tmp_path / name, "STEPS": steps, "FILE": file, "HISTORY": history}
        exec(CELL.replace(old, new), names := names | {"MORE": more, "__name__": "__main__"})
        return names

    run.file = file
    return run


def weights(names):
    return {name: each.numpy() for name, each in names["model"].state_dict().items()}


def test_each_edit_of_a_finished_run_is_refused_by_name_and_its_undoing_is_not(cell):
    first = cell()
    before = snapshot(first["run"])
    for name, edit in EDITS.items():
        with pytest.raises(tb.TunebookError, match="other code trained them") as raised:
            cell(*edit)
        assert f"`{name}` is not what it was" in str(raised.value)
        assert "and now has" in str(raised.value), "the replay should have seen it"
    cell.file.write_text("2")  # which no source shows
    with pytest.raises(tb.TunebookError, match=r"step 1 had a loss of [\d.]+, and now has"):
        cell()
    cell.file.write_text("1")
    assert_equal(weights(cell()), weights(first))
    assert snapshot(first["run"]) == before


@pytest.mark.parametrize(
    "edit",
    [
        ("x, numbers = batch", "x, numbers = batch[0], batch[1]  # the same"),
        ("criterion(model(x), target(x))", "((model(x) - target(x)) / 3).square() * 9"),
        ('"rate": 0.01', '"rate": 0.01, "note": "unused"'),
    ],
)
def test_an_edit_that_changes_no_result_gets_the_run_back(cell, edit):
    assert_equal(weights(cell()), weights(cell(*edit)))
    assert as_run(cell(*edit, steps=12)["run"]).record.changes == {}


def test_an_edit_that_a_long_run_cannot_clear_in_time_is_refused(cell, monkeypatch):
    monkeypatch.setattr(replay, "_SECONDS_AFTER_AN_EDIT", 0)
    monkeypatch.setattr(replay, "_SECONDS", 0)
    assert_equal(weights(cell()), weights(cell()))
    with pytest.raises(tb.TunebookError, match="not all of the run's steps could be replayed"):
        cell("x, numbers = batch", "x, numbers = batch[0], batch[1]")


def test_a_run_that_trains_on_is_marked_and_its_earlier_losses_no_longer_count(cell):
    edit, keys = ("return losses", "return 9 + losses"), {"keep_checkpoints": 1}
    cell(**keys)
    with pytest.warns(tb.TunebookWarning, match="goes on from step 10 with other code"):
        run = cell(*edit, steps=20, **keys)["run"]
    losses = run.fixed_loss()
    assert losses[10] < min(losses[15], losses[20])
    assert run.best_step() == min((15, 20), key=losses.get)
    assert 10 not in run.checkpoints()
    _, mean = training_chart(as_run(run), None, None).lines
    assert mean.y[[9, 10]] == pytest.approx(
        [run.metrics()["loss"][at].mean() for at in (slice(10), 10)]
    )
    assert sum(rank.seen for rank in run.ranking()) == 40
    for figure in (tb.views.plot_loss(run), tb.views.plot_training(run), tb.views.plot_runs([run])):
        assert "code changed" in words(figure)
    with pytest.raises(tb.TunebookError, match="its code changed after step 10"):
        run.at(3)
    cell(*edit, steps=20, **keys)
    with pytest.raises(tb.TunebookError, match="other code trained them"):
        cell(steps=20, **keys)


def test_an_edit_that_fails_before_a_checkpoint_leaves_no_mark(cell, at_step):
    cell()
    at_step(12, lambda: 1 / 0)
    with pytest.warns(tb.TunebookWarning), pytest.raises(ZeroDivisionError):
        cell(*EDITS["loss.target"], steps=20)
    names = cell(steps=20)
    assert as_run(names["run"]).record.changes == {}
    assert_equal(weights(names), weights(cell(name="straight", steps=20)))


def test_a_comparison_never_calls_edited_runs_the_same(cell):
    def headline(*edit):
        other = cell(*edit, name=f"run{len(runs)}")["run"]
        runs.append(other)
        return words(tb.views.plot_runs([runs[0], other]))

    runs = [cell()["run"]]
    assert "have the same settings" in headline()
    assert "differ only in learning_rate" in headline('"rate": 0.01', '"rate": 0.02')
    assert "differ only in model code" in headline(*EDITS["model.Net.forward"])
    said = headline(*EDITS["loss.criterion.class"])
    assert ("different losses" in said, "leads" in said) == (True, False)
    cell.file.write_text("2")
    assert "other first losses" in headline()


def test_a_branch_is_refused_after_an_edit(cell, tmp_path):
    names = cell()
    names["settings"]["scale"] = 2.0
    with pytest.raises(tb.TunebookError, match=r"(?s)other code.*`loss.settings.scale`"):
        names["run"].branch(5, tmp_path / "branch")


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
@pytest.mark.parametrize("targets", [None, ["4"]])
def test_the_trained_model_is_left_as_it_was_by_a_refusal(train, framework, targets):
    make, loss, values = FRAMEWORKS[framework]
    train(model := make(dropout=0.3), loss=loss, targets=targets)
    trained = values(model)
    with pytest.raises(tb.TunebookError, match="other code"):
        train(model, loss=lambda *given: loss(*given)[0] ** 2, targets=targets)
    assert_equal(values(model), trained)


@pytest.mark.parametrize("kind", ["generator", "warm-up", "switch"])
def test_state_that_no_resume_could_restore_is_not_taken_for_an_edit(train, kind):
    def made():
        chance, calls = np.random.default_rng(0), [0]

        def loss(model, batch):
            calls[0] += 1
            factors = {"warm-up": min(calls[0] / 12, 1), "switch": 1 + (calls[0] > 40)}
            return torch_loss(model, batch)[0] * factors.get(kind, 1 + chance.random())

        return loss

    train(loss=(loss := made()))
    for again in (loss, made()):
        assert train(loss=again).status.step == 8


def test_other_hardware_and_other_micro_batches_are_not_taken_for_an_edit(train):
    keys = {"keep_checkpoints": 1, "evaluate_every": 0}
    train(torch_model(dropout=0.3), steps=4, **keys)
    with pytest.warns(tb.TunebookWarning, match="rounding will differ"):
        train(torch_model(dropout=0.3), micro_batch_size=2, **keys)
    assert as_run(train(torch_model(dropout=0.3), micro_batch_size=2, **keys)).record.changes == {}

    def made():
        return lambda *given: torch_loss(*given)[0] * float(rounding.read_text())

    (rounding := train(name="plain").folder.parent / "rounding").write_text("1.00005")
    run = train(loss=made(), name="elsewhere", checkpoint_every=0)
    rounding.write_text("1")
    with pytest.raises(tb.TunebookError, match="other code"):
        train(loss=made(), name="elsewhere", checkpoint_every=0)
    with zipfile.ZipFile(path := run.checkpoints()[8]) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["checkpoint.json"] = members["checkpoint.json"].replace(b"threads", b"other cores")
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert train(loss=made(), name="elsewhere", checkpoint_every=0).status.step == 8


def test_a_cache_that_the_loss_fills_is_not_taken_for_an_edit(train, monkeypatch):
    monkeypatch.setattr(replay, "_SECONDS_AFTER_AN_EDIT", 0)
    for size in (None, 2):
        cache = {}

        def loss(model, batch, cache=cache):
            return torch_loss(model, batch)[0] * cache.setdefault("scale", 2)

        for _ in range(2):
            run = train(loss=loss, name=str(size), micro_batch_size=size, checkpoint_every=0)
            assert run.status.step == 8


def test_another_seed_of_a_generator_of_ones_own_is_an_edit(train):
    def made(seed):
        chance = np.random.default_rng(seed)
        return lambda *given: torch_loss(*given)[0] * (1 + chance.random())

    for _ in range(2):
        train(loss=made(0))
    with pytest.raises(tb.TunebookError, match="other code trained them"):
        train(loss=made(1))


def test_another_precision_never_gets_the_old_weights(train):
    train()
    with pytest.raises(tb.TunebookError, match='all its 8 steps, with precision "float32"'):
        train(precision="bfloat16")


def test_a_new_metric_on_a_finished_run_is_named(train):
    train(loss=lambda *given: torch_loss(*given)[0])
    with pytest.warns(tb.TunebookWarning, match="not applied:\n  the new metrics"):
        train()


def test_a_corrected_label_never_gets_the_old_weights_however_large_the_data(train, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SECONDS", 0)  # so that its fingerprint has 16 examples
    monkeypatch.setattr(replay, "_SECONDS", 0)
    train()
    train()
    for at in range(len(DATA)):
        data = [*DATA[:at], (DATA[at][0], (DATA[at][1] + 1) % 3), *DATA[at + 1 :]]
        with pytest.raises(tb.TunebookError, match=r"(?s)other data.*train past step 8"):
            train(data=data, accept_changed_data=True)


@pytest.mark.filterwarnings("ignore:.*resume will not be exact")
def test_data_with_randomness_of_its_own_is_told_by_what_it_holds(train):
    class Wild(list):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs + np.random.default_rng().random(6, np.float32), label

    class Holder:
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return Wild(self.rows)[index]

    for kind in (Wild, Holder):
        for _ in range(2):
            train(data=kind(DATA), name=kind.__name__)
        with pytest.raises(tb.TunebookError, match=r"`data.*is not what it was"):
            train(data=kind([*DATA[:-1], DATA[0]]), name=kind.__name__)


def test_an_optimizer_with_modes_is_refused(train):
    class ScheduleFree(torch.optim.SGD):
        def eval(self):
            pass

    with pytest.raises(tb.TunebookError, match="needs its eval"):
        train(optimizer=ScheduleFree)


def small(scale=1.0, momentum=0.1):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3, momentum=momentum))
    model.register_buffer("scale", torch.tensor(scale), persistent=False)
    return model


def scaled_loss(model, batch):
    return model(batch[0]).square().mean(1) * model.scale


def test_an_edit_to_what_only_a_buffer_shows_is_refused(train):
    train = partial(train, evaluate_every=0)
    train(small(), loss=scaled_loss)
    with pytest.raises(tb.TunebookError, match="step 1 had a"):
        train(small(scale=2.0), loss=scaled_loss)
    with pytest.raises(tb.TunebookError, match=r"other values in 1\.running_mean"):
        train(small(momentum=0.5), loss=scaled_loss)


def test_a_live_run_is_refused_after_an_edit_to_a_library_layer_or_a_teacher(train):
    teacher = small().eval()

    def loss(model, batch):
        return (model(batch[0]) - teacher(batch[0]).detach()).square().mean(1)

    edits = {
        "hooks": lambda layer: layer.register_forward_hook(lambda *given: given[2] * 2),
        "forward": lambda layer: setattr(layer, "forward", lambda x: x[:, :3]),
        "scaling": lambda layer: setattr(layer, "scaling", {"default": 2}),  # as in peft
        "teacher.training": lambda _: teacher.train(),
    }
    with lock.acquire(train(small(), loss=loss).folder):
        train(small(), loss=loss, background=True)
        for name, edit in edits.items():
            edit((model := small())[0])
            with pytest.raises(tb.TunebookError, match=rf"(?s)is training.*{name}` is not"):
                train(model, loss=loss, background=True)


def test_a_replay_leaves_the_state_of_the_loss_as_it_was(train):
    def trained(name, *totals):
        model, teacher, history, calls = small(), small(), [], 0
        chance = np.random.default_rng(0)

        def loss(model, batch):
            nonlocal calls
            if model.training:
                calls += 1
                history.append(chance.random())
                teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
            return (model(batch[0]) - teacher[0](batch[0]).detach()).square().mean(1) * calls

        for steps in totals:
            train(model, loss=loss, name=name, steps=steps)
        return history, model[0].weight.tolist(), teacher[0].weight.tolist()

    assert trained("again", 4, 4, 8) == trained("straight", 8)


def test_a_warm_up_that_has_ended_is_not_taken_for_an_edit(train):
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += model.training
        return scaled_loss(model, batch) * min(calls / 4, 1)

    for _ in range(2):
        assert train(small(), loss=loss, checkpoint_every=0).status.step == 8


def test_fewer_steps_do_not_get_the_longer_runs_weights(train):
    train(steps=2), train(steps=4)
    with pytest.raises(tb.TunebookError, match="has already trained 4 steps"):
        train(steps=3)
    with pytest.warns(tb.TunebookWarning, match="steps = 2"):
        train(steps=2)


def test_a_gradient_hook_that_another_process_would_lose_is_refused(train):
    (model := small())[0].weight.register_hook(torch.zeros_like)
    with pytest.raises(tb.TunebookError, match=r"0\.weight has a hook"):
        train(model, loss=scaled_loss, background=True)


def test_an_edit_that_only_a_replay_sees_is_refused_with_lora_too(cell):
    cell(targets=["inner"])
    cell.file.write_text("2")
    with pytest.raises(tb.TunebookError, match="step 1 had a loss"):
        cell(targets=["inner"])


def test_an_edit_that_only_a_replay_sees_is_refused_beside_a_counter(cell):
    counting = ("history.append(len(x))", 'settings["calls"] = settings.get("calls", 0) + 1')
    for _ in range(2):
        cell(*counting)
    cell.file.write_text("2")
    with pytest.raises(tb.TunebookError, match="step 1 had a loss"):
        cell(*counting)


class Logging(torch.nn.Module):
    """A loss of several terms, which anneals their scale and keeps its last value."""

    def __init__(self, first=torch.nn.MSELoss, scale=2.0):
        super().__init__()
        kinds = (first, torch.nn.L1Loss, torch.nn.HuberLoss)
        self.terms = torch.nn.ModuleList(kind(reduction="none") for kind in kinds)
        self.scale = scale

    def forward(self, model, batch):
        self.scale *= 0.99
        losses = sum(term(model(batch[0]), batch[0][:, :3]) for term in self.terms).mean(1)
        self.last = losses.mean().item()
        return losses * self.scale


@pytest.mark.parametrize("edit", [{"first": torch.nn.L1Loss}, {"scale": 0.5}])
def test_a_value_that_the_loss_moves_is_told_from_one_that_was_edited(train, edit):
    train(small(), loss=(loss := Logging()))
    train(small(), loss=(edited := Logging(**edit)), name="other")
    for same in (loss, Logging()):
        assert train(small(), loss=same).status.step == 8
    for other in (edited, Logging(**edit)):
        with pytest.raises(tb.TunebookError, match="other code trained them"):
            train(small(), loss=other)
    loss.scale = 7.0
    with pytest.raises(tb.TunebookError, match="other code trained them"):
        train(small(), loss=loss)


def test_an_iterator_and_a_start_time_are_not_taken_for_an_edit(train):
    def made():
        calls, began = itertools.count(1), time.time()
        return lambda *given: scaled_loss(*given) * min(next(calls) / 9, 1, began)

    train(small(), loss=made())
    train(small(), loss=(loss := made()))
    assert as_run(train(small(), loss=loss, steps=10)).record.changes == {}


@pytest.mark.parametrize("hold", [torch.tensor, pd.Series, lambda y: pd.DataFrame({"y": y})])
def test_a_corrected_label_that_the_loss_looks_up_is_an_edit(train, hold):
    def made(labels):
        held = hold(labels)
        return lambda *given: scaled_loss(*given) * len(held)

    labels = np.zeros(20_000)
    with lock.acquire(train(small(), loss=made(labels.copy())).folder):
        train(small(), loss=made(labels.copy()), background=True)
        labels[12_346] = 1
        with pytest.raises(tb.TunebookError, match=r"`loss\.held.*` is not what it was"):
            train(small(), loss=made(labels), background=True)


def test_an_edit_to_the_evaluation_alone_is_an_edit(cell):
    edit = ("return losses", "return (0 if model.training else 9) + losses")
    cell()
    with pytest.raises(tb.TunebookError, match="step 0 had a fixed_loss"):
        cell(*edit)
    with pytest.warns(tb.TunebookWarning, match="with other code"):
        assert cell(*edit, steps=20)["run"].best_step() > 10


def test_an_edited_sample_on_a_finished_run_is_named(train):
    for _ in range(2):
        train(sample=lambda model: "old")
    with pytest.warns(tb.TunebookWarning, match="not applied:\n  `sample`"):
        train(sample=lambda model: "new")


@pytest.mark.parametrize("first", [None, 0])
def test_what_a_prediction_leaves_in_the_model_is_not_taken_for_an_edit(train, first):
    class Remembering(torch.nn.Linear):
        def forward(self, x):
            self.seen = x
            return super().forward(x)

    def loss(model, batch):
        return model(batch[0]).square().mean(1)

    (model := Remembering(6, 3)).seen = first
    with lock.acquire(train(model, loss=loss).folder):
        model(torch.ones(1, 6))
        assert train(model, loss=loss, background=True).status.step == 8


def test_each_entry_of_a_dict_that_the_loss_loops_over_counts(train):
    factors = {"fit": 1.0, "size": 0.1}

    def loss(*given):
        losses = scaled_loss(*given)
        return losses * sum(factors.values()), {"fit": losses}

    with lock.acquire(train(small(), loss=loss).folder):
        factors["size"] = 5.0
        with pytest.raises(tb.TunebookError, match=r"`loss\.factors\.size` is not"):
            train(small(), loss=loss, background=True)


def test_an_edited_row_of_a_large_frozen_weight_is_another_model(train):
    def made(row=None):
        torch.manual_seed(0)
        table = torch.nn.Embedding(20_000, 2, max_norm=0.1).requires_grad_(False)
        if row:
            table.weight[row] = 0
        return torch.nn.Sequential(table, torch.nn.Linear(2, 1))

    def loss(model, batch):
        return model(batch[1] + 1)[:, 0].square()

    for same in (model := made(), model, made()):
        assert train(same, loss=loss).status.step == 8
    with pytest.raises(tb.TunebookError, match=r"its 0\.weight has other values"):
        train(made(row=12_346), loss=loss)


def test_a_column_that_a_later_cell_adds_is_not_taken_for_an_edit(train):
    frame, column = pd.DataFrame({"factor": [2.0]}), "factor"

    def loss(*given):
        return scaled_loss(*given) * frame.loc[0, column]

    with lock.acquire(train(small(), loss=loss).folder):
        frame["prediction"] = 1
        assert train(small(), loss=loss, background=True).status.step == 8


def test_an_annealed_setting_beside_a_buffer_can_be_edited(train):
    class Annealed(torch.nn.BatchNorm1d):
        def forward(self, x):
            self.temperature *= 0.99 if self.training else 1
            return super().forward(x) / self.temperature

    def made(temperature):
        (model := Annealed(6)).temperature = temperature
        return model

    def loss(model, batch):
        return model(batch[0]).square().mean(1)

    train(model := made(1.0), loss=loss)
    with pytest.raises(tb.TunebookError, match=r"`model\.temperature` is not"):
        train(made(5.0), loss=loss)
    model.temperature = 3.0
    with pytest.warns(tb.TunebookWarning, match="with other code"):
        train(model, loss=loss, steps=10)
    assert model.temperature == pytest.approx(3 * 0.99**2)
