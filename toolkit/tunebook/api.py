"""The functions that a user calls. Each imports its job when it is called, so that training one
kind of model loads nothing of another."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tunebook.adapters import diff as comparing
from tunebook.adapters import edit
from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError, amount, require
from tunebook.launch import sampling_process
from tunebook.launch.claim import claim
from tunebook.launch.progress import tracked
from tunebook.launch.train import launch
from tunebook.run import Run
from tunebook.runs import cache
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.export import export
from tunebook.runs.record import is_run

if TYPE_CHECKING:
    from tunebook.config import Config
    from tunebook.config_form import Form
    from tunebook.diffusion.plan import Plan
    from tunebook.sweeps import Sweep

ConfigLike: TypeAlias = "Config | str | os.PathLike[str]"


def fit(config: ConfigLike, *, progress: bool = True) -> Run:
    """Trains here, from a Config or a config file. It goes on if `out` holds this run unfinished.

    Ctrl-C or Jupyter's interrupt saves, then raises KeyboardInterrupt. `progress` shows a bar.

    Example: `run = tb.fit(tb.Config(model="google/ddpm-cifar10-32", data="photos", out="runs/a"))`
    """
    from tunebook.config import choose_job

    job, job_config = choose_job(config)
    if run := claim(job, job_config, inputs=None):
        launch(job, run, progress=progress)
    return Run(job_config.out)


def start(config: ConfigLike) -> Run:
    """Trains as `fit` does, in a process that outlives this one, or attaches to a run in training.

    Example: `tb.start(config).wait()`
    """
    from tunebook.config import choose_job

    job, job_config = choose_job(config)
    if run := claim(job, job_config, inputs=None, attach=True):
        launch(job, run, background=True)
    return Run(job_config.out)


def resume(
    source: Run | str | os.PathLike[str],
    *,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Goes on from a run's newest checkpoint, or from one checkpoint file.

    `changes` are config keys that do not define the run: `steps=300` extends it, `data=...` says
    where its files are now, and `out=...` goes on in a new folder and leaves the old one alone.

    Example: `tb.resume("runs/mine", steps=300)`
    """
    from tunebook.resuming import resume_run

    options = {"background": background, "accept_changed_data": accept_changed_data}
    return Run(resume_run(source, changes, progress=progress, **options))


def train(
    model: Any,
    data: Any,
    loss: Callable[[Any, Any], Any],
    *,
    out: str | os.PathLike[str],
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    targets: Any = None,
    also_train: str | Sequence[str] | None = None,
    held_out: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    optimizer: Any = None,
    sample: Callable[[Any], Any] | None = None,
    show: Callable[[Any], Any] | None = None,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Trains your own model, and returns the `Run`. Called again, it attaches to the run in `out`,
    or goes on from its last checkpoint, to the same bits as if it had never stopped. If the code
    was edited meanwhile, it refuses a run that has finished, and marks the step if it trains on.

    Example:
        def loss(model, batch):
            inputs, labels = batch
            return cross_entropy(model(inputs), labels, reduction="none")

        run = tb.train(model, data, loss, out="runs/mine", steps=200)

    Args:
        model: A `torch.nn.Module` or an `mlx.nn.Module`. It is trained in place, except with
            `background`; then `run.load_into(model)` gives it the result.
        data: Anything with a length and an index, such as a list or a dataset.
        loss: `loss(model, batch)` gives a number for each example, or those numbers and a dict of
            metrics, which become curves. For a mean over tokens, see `tb.weighted`.
        out: The run's folder.
        steps: The total of optimizer steps. The default is 1,000, and a higher one extends a run.
        batch_size: Examples in a step. The default is 8.
        learning_rate: The default is the optimizer's own, or else 0.001.
        targets: The ends of the names of layers that get LoRA, such as `["q_proj", "v_proj"]`, at
            `rank` and `alpha`, or "all-linear". A transformers model's new head trains too.
            Without `targets`, whatever is trainable is trained.
        also_train: Layers or weights that train in full beside LoRA, such as `["classifier"]`.
        held_out: A dataset that is measured and never trained on.
        collate: `collate(examples)` makes a batch. The default stacks them.
        optimizer: A name such as "muon", or a function: `optimizer(parameters)` makes one. The
            default is "adamw".
        sample: `sample(model)` gives text, a picture, a sound as `(waveform, sample_rate)`, or a
            list or a dict of those, for the dashboard.
        show: `show(example)` gives the same, for the batch viewer and the ranking.
        background: Whether to train in a process that outlives this one, and return at once.
        accept_changed_data: Whether to go on though the data is not what the run began with.
        progress: Whether to show a progress bar.
        **settings: Any of `seed`, `rank`, `alpha`, `schedule`, `restarts`, `warmup_steps`,
            `weight_decay`, `betas`, `ema_decay`, `max_grad_norm`, `checkpoint_every`,
            `keep_checkpoints`, `evaluate_every`, `preview_every`, `micro_batch_size`, `precision`,
            `device`, `deterministic`, `workers` and `ray_address`.
    """
    from tunebook.custom.task import UserCode
    from tunebook.custom.train import train_user_model

    if isinstance(optimizer, str):
        optimizer, settings = None, settings | {"optimizer": optimizer}
    code = UserCode(
        model, data, loss, held_out, collate, optimizer, sample, show, progress=progress
    )
    settings |= {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    settings |= {"targets": targets, "also_train": also_train or None}
    options = {"background": background, "accept_changed_data": accept_changed_data}
    return Run(train_user_model(code, out, settings, **options))


def sweep(config: ConfigLike, **grid: Iterable[Any]) -> "Sweep":
    """Queues a run for every combination of these values, in folders within `config.out`. They
    train one at a time, in another process. Called again, it goes on with those that are left.

    Example: `tb.sweep(config, learning_rate=[1e-4, 1e-3], rank=[4, 16]).wait()`
    """
    from tunebook.config import choose_job, read_config
    from tunebook.launch.queue import enqueue
    from tunebook.sweeps import Sweep, expand

    base = read_config(config)
    configs = expand(base, grid)
    if is_run(base.out):
        raise TunebookError(f"{base.out}: is a run; give the sweep an `out` of its own")
    sampling_process.unload()  # training needs the memory
    enqueue(map(choose_job, configs))
    return Sweep(base.out, [Run(trial.out) for trial in configs])


def plan(config: ConfigLike) -> "Plan":
    """Checks a config against its data and its model, without loading or downloading weights.

    Example: `tb.plan(config).memory`
    """
    from tunebook.config import choose_job
    from tunebook.diffusion import job as diffusion
    from tunebook.diffusion.config import DiffusionConfig

    _, job_config = choose_job(config)
    if not isinstance(job_config, DiffusionConfig):
        raise TunebookError(
            f"{job_config.model}: trains on MIDI, which has no buckets to plan; see its phrases "
            "with tb.explore.dataset(config.data)"
        )
    return diffusion.plan(job_config)


@dataclass(frozen=True, repr=False)
class Cached:
    """A config's share of the cache, by kind of entry."""

    folder: Path
    counts: dict[str, int]
    sizes: dict[str, int]  # in bytes

    @classmethod
    def of(cls, folder: Path, entries: Iterable[Path]) -> Self:
        counts, sizes = Counter[str](), Counter[str]()
        for path in sorted(entries):
            counts[path.parent.name] += 1
            sizes[path.parent.name] += path.stat().st_size
        return cls(folder, dict(counts), dict(sizes))

    def __repr__(self) -> str:
        if not self.counts:
            return "Nothing to precompute: this model has no encoders"
        kinds = (f"{kind}: {n:,}, {amount(self.sizes[kind])}" for kind, n in self.counts.items())
        return "\n  ".join([f"{amount(sum(self.sizes.values()))} of the cache is ready", *kinds])


def precompute(config: ConfigLike, *, progress: bool = True) -> Cached:
    """Encodes all that a config trains on into the cache. It goes on where it was interrupted."""
    from tunebook.config import choose_job
    from tunebook.diffusion.config import DiffusionConfig
    from tunebook.midi.config import MidiConfig

    _, job_config = choose_job(config)
    require("torch", "Reading a model", "torch", "diffusers", "transformers")
    cache.sweep()
    track = partial(tracked, shown=progress)
    if isinstance(job_config, MidiConfig):
        from tunebook.midi import job as midi

        return Cached.of(cache.folder(), midi.precompute(job_config, track))
    from tunebook.diffusion import job as diffusion

    assert isinstance(job_config, DiffusionConfig)
    return Cached.of(cache.folder(), diffusion.precompute(job_config, track))


def form(**values: Any) -> "Form":
    """Returns a widget for the commonest config keys, which starts from these values. What is typed
    into it is kept in the working folder, so it outlasts the cell and the kernel.

    Its `config` is what it says now, `train()` starts that, and `run` is the run of it.

    Example: `tb.form(data="photos", prompt="a photo of sks dog", rank=16)`
    """
    from tunebook.config_form import Form
    from tunebook.views.instrument import shared

    make = partial(Form, values, start)
    shown = shared(("form", os.getcwd(), repr(values)), [], make)
    shown._recall()
    return shown


def load_adapter(source: Source) -> Adapter:
    """Reads the adapter of a run, a checkpoint, or a peft, diffusers, kohya or mflux file."""
    return as_adapter(source)


def save_adapter(adapter: Source, out: str | os.PathLike[str], format: str | None = None) -> Path:
    """Writes it as `Run.export` does, and returns `out`. The default format is "diffusers", or
    "peft" for a peft adapter of a model that Tunebook does not know."""
    return export(as_adapter(adapter), Path(os.path.expanduser(out)), format)


def diff(a: Source, b: Source) -> comparing.Difference:
    """Returns the norms, distance and cosine of two adapters' updates, by layer and in `total`.

    Example: `tb.diff(run.adapter(50), run.adapter(100)).total.distance`
    """
    return comparing.diff(as_adapter(a, whole=False), as_adapter(b, whole=False))


def merge(adapters: Iterable[Source], weights: Iterable[float] | None = None) -> Adapter:
    """Returns the exact weighted sum of the updates. A layer's rank is the sum of its ranks."""
    if isinstance(adapters, Adapter | str | os.PathLike) or isinstance(weights, int | float):
        raise TunebookError(
            "give a list of adapters and one of weights, as in merge([a, b], [0.7, 0.3])"
        )
    return edit.merge(list(map(_as_lora, adapters)), None if weights is None else list(weights))


def resize(adapter: Source, rank: int) -> tuple[Adapter, float]:
    """Returns the nearest adapter with no layer above `rank`, and its relative error."""
    return edit.resize(_as_lora(adapter), rank)


def scale(adapter: Source, by: float = 1, blocks: Mapping[str, float] | None = None) -> Adapter:
    """Returns the adapter with every update times `by` and its block's factor. 0 mutes a block."""
    if not isinstance(blocks, Mapping | None):
        raise TunebookError('blocks: give a factor for each, as in {"mid_block": 0}')
    return edit.scale(_as_lora(adapter), by, blocks)


def _as_lora(source: Source) -> Adapter:
    return as_adapter(source).as_lora()
