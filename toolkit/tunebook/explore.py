"""The instruments: a widget for each question. docs/instruments.md describes them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunebook.adapters import layout
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import scale
from tunebook.analysis import album
from tunebook.analysis.album import RESOLUTION
from tunebook.analysis.comparison import Sources, find_runs
from tunebook.analysis.setlist import Setlist, is_music
from tunebook.core.errors import TunebookError, warn
from tunebook.core.noise import Pixels
from tunebook.core.settings import Size
from tunebook.core.values import one_or_many
from tunebook.launch.sampler import Sampler, fill_samples
from tunebook.midi import Composer, Midi
from tunebook.store import checkpoints as saved
from tunebook.store import record as records
from tunebook.store.adapter_files import Source, as_adapter
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.widgets import training
from tunebook.widgets.adapters import adapter_diff
from tunebook.widgets.blocks import BlockSliders
from tunebook.widgets.checkpoints import checkpoint_picker
from tunebook.widgets.dataset import dataset_browser
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.runs import run_comparison
from tunebook.widgets.songs import prompt_box, song_browser

__all__ = [
    "adapters",
    "batch",
    "blocks",
    "checkpoints",
    "dataset",
    "loss",
    "prompt",
    "ranking",
    "runs",
]

# A cell that is run again gets the same widget, or each time would add a thread that draws.
_open: dict[tuple[object, ...], Instrument] = {}


def dataset(source: album.Source, *, resolution: int | Size = RESOLUTION) -> Instrument:
    """Is my data right? A folder is cropped as for `resolution`, a plan as its run will be, and
    a run as it really was."""
    if is_music(source):
        return song_browser(Setlist(source))
    if run := _as_run(source):
        return _shared(("dataset", run.folder), lambda: dataset_browser(run, resolution))
    return dataset_browser(source, resolution)


def batch(run: RunLike, step: int | None = None) -> Instrument:
    """What did the model see at this step? Without one, it follows the run."""
    reader = as_run(run)
    return _shared(("batch", reader.folder, step), lambda: training.batch_viewer(reader, step))


def loss(run: RunLike) -> Instrument:
    """Is it learning?"""
    reader = as_run(run)
    return _shared(("loss", reader.folder), lambda: training.loss_explorer(reader))


def ranking(run: RunLike) -> Instrument:
    """Which picture hurts?"""
    reader = as_run(run)
    return _shared(("ranking", reader.folder), lambda: training.picture_ranking(reader))


def checkpoints(run: RunLike) -> Instrument:
    """Which checkpoint do I keep?"""
    reader = as_run(run)
    return _shared(
        ("checkpoints", reader.folder),
        lambda: checkpoint_picker(reader, lambda steps: fill_samples(reader, steps)),
    )


def adapters(*sources: Any) -> Instrument:
    """What changed in the adapter? Compares any two of these files, adapters and runs'
    checkpoints."""
    if len(sources) == 1 and not isinstance(sources[0], Adapter | str | os.PathLike):
        sources = tuple(sources[0])  # a list, or a sweep
    if not sources:
        raise TunebookError("give a run, or some adapters to compare")
    opened = [_as_run(source) or as_adapter(source) for source in sources]
    for run in (each for each in opened if isinstance(each, RunReader)):
        if run._record().is_midi or run._record().is_keras:
            run.adapter().as_lora()  # raises, and says what it is instead
    folders = [each.folder for each in opened if isinstance(each, RunReader)]
    if len(folders) == len(opened):
        return _shared(("adapters", *folders), lambda: adapter_diff(opened))
    return adapter_diff(opened)


def runs(runs: Sources) -> Instrument:
    """Which run is better? Takes a list of runs, or the folder that holds them."""
    found = find_runs(runs)
    return _shared(("runs", *(run.folder for run in found)), lambda: run_comparison(found))


def blocks(source: Source, *, blocks: Sequence[str] | None = None, **config: Any) -> BlockSliders:
    """What does each block do? Loads the model: a run's own, or `model`, or the one that the
    adapter names. `config` is keys such as `prompt`, `seed`, `resolution` and `quantize`."""
    adapter = as_adapter(source)
    home = None if isinstance(source, Adapter) else saved.home(Path(os.path.expanduser(source)))
    run = _as_run(home or source)
    sampler = Sampler(run._record(), config) if run else Sampler.for_adapter(adapter, config)
    own, labels, is_prompted = sampler.describe(adapter)
    if adapter.biases:
        warn(f"{adapter.name}: its changes to biases are kept, but not used in samples")
    if left := len(adapter.alphas) - len(own):
        warn(f"{adapter.name}: its {left} text-encoder layers are kept, but not used in samples")
    blocks = one_or_many(blocks or layout.in_order(map(layout.stage, own)))
    scale(adapter, blocks=dict.fromkeys(blocks, 1))  # refuses a block that it lacks
    seed, prompt = labels[0]
    # A text-to-image model takes seconds for a picture, so it draws one unless asked for more.
    is_slow = is_prompted and "preview_count" not in config
    count = 1 if is_slow else min(len({seed for seed, _ in labels}), 6)

    def draw(mix: Adapter, seed: int, prompt: str) -> Pixels:
        return sampler.draw(mix, [(seed + at, prompt) for at in range(count)]).stills

    prompt = config.get("prompt") or prompt
    return BlockSliders(adapter, blocks, draw, seed, prompt if is_prompted else None)


def prompt(source: RunLike, step: int | None = None, *, accompany: Any = None) -> Instrument:
    """What does it play? Loads a text-to-MIDI run as `tunebook.midi.Composer` does."""
    composer = Composer(source, step)  # here, since no model may load in a widget's thread

    def compose(text: str, seed: int, temperature: float) -> Midi:
        return composer(text, seed=seed, temperature=temperature, accompany=accompany)

    return prompt_box(composer._name, composer._prompts[0], compose)


def _as_run(source: object) -> RunReader | None:
    if isinstance(source, str | os.PathLike) and records.is_run(Path(os.path.expanduser(source))):
        return as_run(source)
    return None


def _shared(key: tuple[object, ...], make: Callable[[], Instrument]) -> Instrument:
    if key not in _open or _open[key].comm is None:
        _open[key] = make()
    return _open[key]
