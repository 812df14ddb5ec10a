"""The instruments: a widget for each question. docs/instruments.md describes them."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError
from tunebook.run import Run
from tunebook.runs import record as records
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.remote.replica import local_path
from tunebook.views.adapters import show_diff
from tunebook.views.batch import BATCH, require_batches, show_batch
from tunebook.views.checkpoints import CheckpointPicker
from tunebook.views.effect import show_effect
from tunebook.views.instrument import Instrument, code_for, shared
from tunebook.views.job_views import dataset_views
from tunebook.views.loss import show_loss
from tunebook.views.mistakes import require_examples, show_mistakes
from tunebook.views.page import Page
from tunebook.views.ranking import show_ranking
from tunebook.views.run_set import Question, RunSet, Sources
from tunebook.views.runs import show_runs

if TYPE_CHECKING:
    from tunebook.diffusion.views.blocks import BlockSliders

__all__ = [
    "adapters",
    "batch",
    "blocks",
    "checkpoints",
    "dataset",
    "effect",
    "loss",
    "mistakes",
    "prompt",
    "ranking",
    "runs",
    "samples",
]


def dataset(
    source: Any,
    *,
    resolution: int | tuple[int, int] = 512,
    trigger: str | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Instrument:
    """Is my data right? A folder is cropped as for `resolution`, a plan as its run will be, and
    a run as it really was. A folder's captions can be edited there, and its pictures excluded. It
    shows which captions lack the `trigger`, and which the text encoder of `model` cuts off."""
    browser = dataset_views(source).dataset_browser
    assert browser
    make: Callable[[], Instrument] = partial(browser, source, resolution)
    if isinstance(source, str | os.PathLike):
        folder = local_path(source).resolve()
        shown = shared(("dataset", browser, folder, str(resolution)), [], make)
    else:
        shown = make()
    if prefill := getattr(shown, "prefill", None):
        prefill(trigger, model and os.fspath(model))
    elif trigger or model:
        raise TunebookError("trigger and model are for a folder of pictures or clips")
    return shown


def batch(run: RunLike, step: int | None = None) -> Instrument:
    """What did the model see at this step? Without one, it follows the run."""
    reader = as_run(run)
    require_batches(reader)
    if step is not None:
        reader.batch(step)  # raises, and names the nearest steps
    build = partial(show_batch, run=reader)
    viewer = _of_a_run("batch", "Batch viewer", reader, build, step)
    viewer.set_value(BATCH, "" if step is None else step)  # wherever its slider was left
    viewer.refresh()
    return viewer


def loss(run: RunLike) -> Instrument:
    """Is it learning?"""
    reader = as_run(run)
    build = partial(show_loss, run=reader, start=Run(reader)._branch_in_background)
    return _of_a_run("loss", "Loss explorer", reader, build)


def ranking(run: RunLike) -> Instrument:
    """Which example hurts?"""
    reader = as_run(run)
    reader.require(reader.job.read_batch, "record of its examples")
    build = partial(show_ranking, run=reader, start=Run(reader)._branch_in_background)
    shown = _of_a_run("ranking", "Ranking", reader, build)
    shown.forget()  # a look at the data changes the flags
    return shown


def checkpoints(run: RunLike) -> Instrument:
    """Which checkpoint do I keep? Choose one there, by its samples and scores, and export it."""
    reader = as_run(run)
    sample = score = merge = None
    if reader.job.name == "diffusion" and not reader.remote:
        from tunebook.diffusion import sampling

        sample = partial(sampling.fill_samples, reader)
        score = partial(Run(reader).scores, progress=False)
    elif reader.job.name == "midi" and not reader.remote:
        from tunebook.midi.composer import fill_samples

        sample = partial(fill_samples, reader)
    elif reader.job.name == "custom":
        from tunebook.custom import merged

        merge = partial(merged.export_merged, reader) if merged.can_merge(reader) else None
    starts_from_base = reader.record.HAS_ADAPTER and not getattr(reader.config, "start_from", None)
    picker = CheckpointPicker(reader, sample, score, starts_from_base, merge)
    return _of_a_run("checkpoints", "Checkpoint picker", reader, picker.build)


def samples(run: RunLike) -> Instrument:
    """What does it draw? Shows the grids that `run.sample` stored, and draws more."""
    from tunebook.diffusion.views.grids import grid_viewer

    return grid_viewer(as_run(run))


def adapters(*sources: Any) -> Instrument:
    """What changed in the adapter? Compares any two of these files, adapters and runs'
    checkpoints."""
    if len(sources) == 1 and not isinstance(sources[0], Adapter | str | os.PathLike):
        sources = tuple(sources[0])  # a list, or a sweep
    if not sources:
        raise TunebookError("give a run, or some adapters to compare")
    opened = [_as_run(source) or as_adapter(source) for source in sources]
    readers = [item for item in opened if isinstance(item, RunReader)]
    for run in (item for item in readers if not item.record.HAS_ADAPTER):
        run.adapter().as_lora()  # raises, and says what it is instead
    build = partial(show_diff, sources=opened)
    make = partial(Instrument, "Adapter diff", build, lambda: [run.folder for run in readers])
    return shared("adapters", readers, make) if len(readers) == len(opened) else make()


def runs(runs: Sources) -> Instrument:
    """Which run is better? Takes a list of runs, a sweep, or the folder that holds them. A run
    that is added to that sweep or folder later joins the comparison."""
    return comparison_of(RunSet(runs), Question())


def comparison_of(every: RunSet, question: Question) -> Instrument:
    """Returns the widget of `runs` and of `tb.compare`."""
    build = partial(show_runs, every=every, question=question)
    make = partial(Instrument, "Comparison of runs", build, every.folders)
    return shared(("runs", every.sources, every.only, question), [], make)


def mistakes(run: RunLike, other: RunLike | None = None) -> Instrument:
    """What does it get wrong? Lists the held-out examples with the highest loss, as `show` gave
    them. With `other`, it lists those that each run gets right and the other wrong."""
    readers = [as_run(source) for source in (run, other) if source is not None]
    for reader in readers:
        require_examples(reader)
    title = f"Mistakes of {' and '.join(reader.folder.name for reader in readers)}"
    build, folders = partial(show_mistakes, runs=readers), [reader.folder for reader in readers]
    return shared("mistakes", readers, partial(Instrument, title, build, lambda: folders))


def effect(run: RunLike, branch: RunLike) -> Instrument:
    """What did the change do? Shows two runs' samples on the same seeds, how each example's loss
    differs, and how their weights do."""
    both = as_run(run), as_run(branch)
    title, build = f"Effect of {both[1].folder.name}", partial(show_effect, a=both[0], b=both[1])
    return shared(
        "effect", both, lambda: Instrument(title, build, lambda: [r.folder for r in both])
    )


def blocks(source: Source, *, blocks: Sequence[str] | None = None, **config: Any) -> "BlockSliders":
    """What does each block do? Loads the model: a run's own, or `model`, or the one that the
    adapter names. `config` is keys such as `prompt`, `seed`, `resolution` and `quantize`."""
    from tunebook.diffusion.views.blocks import block_sliders

    return block_sliders(source, blocks, config)


def prompt(source: RunLike, step: int | None = None, *, accompany: Any = None) -> Instrument:
    """What does it play? Loads a text-to-MIDI run as `tunebook.midi.Composer` does."""
    from tunebook.midi.composer import Composer
    from tunebook.midi.views.songs import show_prompt_box

    composer = Composer(source, step)  # here, since no model may load in a widget's thread
    compose = partial(composer, accompany=accompany)
    build = partial(show_prompt_box, compose=compose, first_prompt=composer._prompts[0])
    return Instrument(f"Prompt box of {composer._name}", build)


def _of_a_run(
    name: str, title: str, run: RunReader, build: Callable[[Page], None], step: int | None = None
) -> Instrument:
    code = code_for(f"explore.{name}", run.folder)
    make = partial(
        Instrument, f"{title} of {run.folder.name}", build, lambda: [run.folder], code=code
    )
    return shared((name, step), [run], make)


def _as_run(source: object) -> RunReader | None:
    if isinstance(source, str | os.PathLike) and records.is_run(local_path(source)):
        return as_run(source)
    return None
