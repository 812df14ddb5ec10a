import itertools
import json

import pytest
import torch

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo
from tunebook.cli import main
from tunebook.config import choose_job
from tunebook.diffusion import budget
from tunebook.diffusion.job import make_task, new_record
from tunebook.diffusion.models import model_of
from tunebook.diffusion.training import DiffusionSetup, assemble
from tunebook.runs.job import OpenRun
from tunebook.runs.reader import as_run
from tunebook.training.task import untracked
from tunebook.training.workers import ALONE, Workers
from tunebook.views.settings import differences


def budget_for(config, **how):
    """The least budget that leaves room for training in this way: a gigabyte and a tenth more."""
    need = tb.plan(config.model_copy(update=how)).memory["training"]
    return int((need + 1e9) / 0.9) + 10


def chosen(run):
    return run.config.micro_batch_size, run.config.checkpointed_blocks


@pytest.fixture
def flux(tune):
    """Makes configs for four blocks, at a batch of five."""
    return lambda name="run", **changes: tune("flux-schnell", name, batch_size=5, **changes)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *[(text, 12 * 10**9) for text in (12, 12.0, "12", "12GB", " 12 gb ", "12G", 12e9)],
        *[("1.5 GiB", 3 * 2**29), ("800MB", 8 * 10**8), (0.5, 5 * 10**8), (2**33, 2**33)],
    ],
)
def test_a_budget_is_written_as_people_write_sizes(configure, given, size):
    config = configure(memory_budget=given)
    assert config.memory_budget == tb.Config(**dict(config)).memory_budget == size


@pytest.mark.parametrize("given", [0, -4, True, "lots", "12 GBs", "1,5 GB", "0.1MB", float("inf")])
def test_what_is_no_size_is_refused(configure, given):
    with pytest.raises(ValueError, match="memory_budget"):
        configure(memory_budget=given)


@pytest.mark.parametrize(
    ("room_for", "choice"),
    [((5, 0), (5, 0)), ((4, 0), (3, 0)), ((2, 0), (2, 0)), ((1, 0), (1, 0)), ((1, 2), (1, 2))],
)
def test_it_checkpoints_as_few_blocks_as_fit_and_then_cuts_as_few_even_slices(
    flux, room_for, choice
):
    how = dict(zip(("micro_batch_size", "checkpointed_blocks"), room_for, strict=True))
    plan = tb.plan(flux(memory_budget=budget_for(flux(), **how)))
    assert (tuple(plan.chosen.values()), plan.warnings) == (choice, [])
    assert f"micro_batch_size = {choice[0]}, checkpointed_blocks = {choice[1]}" in repr(plan)


@pytest.mark.parametrize(
    ("asked", "choice"),
    [
        ({"micro_batch_size": 2}, (2, 0)),
        ({"gradient_checkpointing": True}, (5, 4)),
        ({"checkpointed_blocks": 1}, (5, 1)),
        ({"workers": 2}, (3, 0)),
        ({"class_prompt": "a dog"}, (10, 0)),
    ],
    ids=str,
)
def test_it_chooses_only_what_the_user_left_open(flux, asked, choice):
    assert tuple(tb.plan(flux(memory_budget=3, **asked)).chosen.values()) == choice


def test_a_run_trains_as_chosen_and_a_resume_keeps_to_it_whatever_is_estimated(
    flux, stopped_at, monkeypatch
):
    how = {"micro_batch_size": 1, "checkpointed_blocks": 2}
    straight = tb.fit(flux("straight", **how))
    config = flux(memory_budget=budget_for(flux(), **how))
    run = stopped_at(config, 3)
    assert json.loads((run.folder / "run.json").read_text())["memory_fit"]["chosen"] == how
    monkeypatch.setattr(budget, "_FRAMEWORKS", 0)
    assert tb.plan(config).chosen != how
    assert_same_bits(tb.fit(config), straight)
    lone = run.checkpoints()[2].rename(run.folder.parent / "lone.zip")
    assert tb.resume(lone).adapter().to_bytes() == straight.adapter().to_bytes()


def test_another_budget_chooses_again_and_none_goes_back_to_the_defaults(flux):
    run = tb.fit(flux(steps=1, memory_budget=budget_for(flux(), checkpointed_blocks=0) - 1000))
    assert chosen(run) == (3, 0)
    with pytest.warns(tb.TunebookWarning, match="micro_batch_size was 3 and is 5"):
        assert chosen(tb.resume(run, steps=2, memory_budget="3GB")) == (5, 0)
    assert main(["resume", str(run.folder), "--steps", "3", "--memory-budget", "none"]) == 0
    assert chosen(tb.Run(run.folder)) == (None, None)


def test_a_run_that_cannot_fit_is_warned_of_before_any_weights_load(flux, monkeypatch):
    for name in ("prepare", "learner"):
        monkeypatch.setattr(DiffusionSetup, name, lambda *_: pytest.fail("loaded"))
    with pytest.raises(tb.TunebookWarning, match=r"needs about .* a memory_budget of 900 MB"):
        tb.fit(flux(memory_budget="900MB"))


def test_it_then_trains_in_the_least_memory_and_keeps_the_warning(flux):
    with pytest.warns(tb.TunebookWarning):
        run = tb.fit(flux(memory_budget="900MB", steps=1))
    assert chosen(run)[0] == 1
    assert chosen(run)[1] >= 3
    assert "training needs about" in run.status.message


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ({}, 'precision = "bfloat16", or quantize = 4, or a lower resolution'),
        ({"quantize": 4, "precision": "bfloat16"}, "a lower resolution"),
        ({"quantize": 4, "micro_batch_size": 5}, "leaving out micro_batch_size, or precision"),
    ],
)
def test_the_advice_is_what_has_not_been_tried(flux, configure, asked, advice):
    (warning,) = (w for w in tb.plan(flux(memory_budget=1, **asked)).warnings if "training" in w)
    assert warning.partition("; try ")[2].startswith(advice)
    assert tb.plan(configure(memory_budget=1)).warnings[0].endswith("; try a lower resolution")


def test_the_bucket_with_the_most_tokens_counts_though_another_has_more_pixels(film, footage):
    save_photo(footage[0] / "large.png", 0, size=(128, 96))

    def working(*buckets):
        return tb.plan(film("ltx-video", buckets=buckets, prompt="a")).needs["training"].working

    assert working((1, 96, 128), (9, 32, 64)) == working((1, 96, 128)) > working((9, 32, 64))


def test_workers_all_take_the_most_frugal_choice(flux):
    config = flux(memory_budget=3, steps=1)
    tb.fit(config)
    frugal = {"chosen": {"micro_batch_size": 1, "checkpointed_blocks": 2}}
    workers = Workers(0, 2, lambda own: [own, frugal if isinstance(own, dict) else own])
    settings = make_task(OpenRun(as_run(tb.Run(config.out)).record, None, None, workers=workers))[
        1
    ].config
    assert (settings.slice_size, settings.checkpointed_blocks) == (1, 2)


def test_runs_differ_in_their_budget_and_not_in_what_it_chose(flux):
    least = budget_for(flux(), micro_batch_size=1, checkpointed_blocks=0)
    runs = [tb.fit(flux(str(size), memory_budget=size, steps=1)) for size in (least, 3)]
    assert chosen(runs[0]) != chosen(runs[1])
    assert differences([*map(as_run, runs)]) == {"memory_budget": ["1.1 GB", "3.0 GB"]}


def test_a_budget_above_the_machines_memory_is_warned_of(configure):
    (warning,) = tb.plan(configure(memory_budget="900 TB")).warnings
    assert warning.startswith("memory_budget is 900000.0 GB, and")


@pytest.mark.parametrize("family", ["sdxl", "flux-dev", "flux2-klein", "wan"])
def test_the_estimate_covers_what_torch_allocates_and_little_more(tune, film, family):
    peaks = []
    for blocks in (0, 1, 99):
        make = film if family == "wan" else tune
        size = {"buckets": [9, 32, 64]} if family == "wan" else {"resolution": (32, 32)}
        config = make(
            family, str(blocks), checkpointed_blocks=blocks, batch_size=3, device="cpu", **size
        )
        record = new_record(choose_job(config)[1])
        job, state = assemble(config.out, record, model_of(record), None)
        job.prepare(state, ALONE, untracked)
        learner, batch = job.learner(state, 0), job.data.load(job.data.plan(1))
        learner.step(batch, 0)
        with torch.profiler.profile(profile_memory=True) as profile:
            learner.step(batch, 0)
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        peaks.append(max(itertools.accumulate(change for _, change in changes)))
        with_gaps = 1.5 * peaks[-1]  # what the plan allows for a CPU's allocator
        assert 0.6 < with_gaps / tb.plan(config).needs["training"].working < 1.05
    assert peaks[2] < 0.9 * peaks[0]
