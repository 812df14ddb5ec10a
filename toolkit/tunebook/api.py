"""The functions that a user calls. Each imports its job when it is called, so that training one
kind of model loads nothing of another."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from tunebook.adapters import diff as comparing
from tunebook.adapters import edit
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.base_model import BaseSource
from tunebook.errors import TunebookError, amount, require
from tunebook.launch.claim import claim
from tunebook.launch.finding import find_or_begin
from tunebook.launch.progress import tracked
from tunebook.launch.train import launch
from tunebook.run import Run
from tunebook.runs import cache
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.export import export
from tunebook.training.config import revise

if TYPE_CHECKING:
    from tunebook.comparing import Comparison
    from tunebook.config import Config
    from tunebook.config_form import Form
    from tunebook.diffusion.plan import Plan
    from tunebook.sweeps import Sweep
    from tunebook.views.run_set import Sources

ConfigLike: TypeAlias = "Config | str | os.PathLike[str]"


def fit(config: ConfigLike, *, progress: bool = True) -> Run:
    """Trains here, from a Config or a config file. It goes on if `out` holds this run unfinished.
    Without `out`, the same config finds its run in `runs/`, and any change starts the next.

    Ctrl-C or Jupyter's interrupt saves, then raises KeyboardInterrupt. `progress` shows a bar.

    Example: `run = tb.fit(tb.Config(model="google/ddpm-cifar10-32", data="photos", out="runs/a"))`
    """
    return _train_config(config, background=False, progress=progress)


def start(config: ConfigLike) -> Run:
    """Trains as `fit` does, in a process that outlives this one, or attaches to a run in training.

    Example: `tb.start(config).wait()`
    """
    return _train_config(config, background=True)


def _train_config(source: ConfigLike, *, background: bool, progress: bool = True) -> Run:
    from tunebook.config import choose_job, read_config

    given = read_config(source)
    job, config = choose_job(given)
    if given.out is None:
        folder, run = find_or_begin(job, config, None, attach=background)
    else:
        folder, run = config.out, claim(job, config, inputs=None, attach=background)
    if run:
        launch(job, run, background=background, progress=progress)
    return Run(folder)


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
    A mirror is first copied into `out`, by default its own name in `runs/`.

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
    out: str | os.PathLike[str] | None = None,
    mirror: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    targets: Any = None,
    also_train: str | Sequence[str] | None = None,
    held_out: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    length: Callable[[Any], float] | Literal[False] | None = None,
    loaders: int = 0,
    optimizer: Any = None,
    sample: Callable[[Any], Any] | None = None,
    show: Callable[[Any], Any] | None = None,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    tokenizer: Any = None,
    maximize: str | None = None,
    minimize: str | None = None,
    patience: int | None = None,
    notes: str | None = None,
    params: Mapping[str, Any] | None = None,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Trains your own model, and returns the `Run`. Called again, it attaches to its run, or goes
    on from its last checkpoint, to the same bits as if it had never stopped. After any edit, it
    starts the next run in `runs/` and says what changed.

    Example:
        def loss(model, batch):
            inputs, labels = batch
            return cross_entropy(model(inputs), labels, reduction="none")

        run = tb.train(model, data, loss, steps=200)

    Args:
        model: A `torch.nn.Module` or an `mlx.nn.Module`. It is trained in place, except with
            `background`; then `run.load_into(model)` gives it the result.
        data: Anything with a length and an index, such as a list or a dataset.
        loss: `loss(model, batch)` gives a number for each example, or those numbers and a dict of
            metrics, which become curves. For a mean over tokens, see `tb.weighted`.
        out: A folder of your own choice. If the code is edited, a run there that has finished is
            refused, and one that trains on has the step marked.
        mirror: A second home for the run, such as "s3://bucket/run", "ssh://user@host/~/run" or a
            folder on a mounted drive. The same call on another machine goes on from it.
        steps: The total of optimizer steps. The default is 1,000, and a higher one extends a run.
        epochs: The same total, in passes over the data.
        batch_size: Examples in a step. The default is 8.
        learning_rate: The default is the optimizer's own, or else 0.001.
        targets: The ends of the names of layers that get LoRA, such as `["q_proj", "v_proj"]`, at
            `rank` and `alpha`, or "all-linear". A transformers model's new head trains too.
            Without `targets`, whatever is trainable is trained.
        also_train: Layers or weights that train in full beside LoRA, such as `["classifier"]`.
        held_out: A dataset that is measured and never trained on.
        collate: `collate(examples)` makes a batch. The default stacks them, and pads tokenised
            examples, which are dicts with `input_ids`.
        length: `length(example)` gives its size in tokens, or frames. A batch is then computed in
            passes of like length, to the same gradient with less padding. For tokenised examples
            that is the default, and False turns it off.
        loaders: The number of processes that read examples ahead. It changes no result.
        optimizer: A name such as "muon", or a function: `optimizer(parameters)` makes one. The
            default is "adamw".
        sample: `sample(model)` gives text, a picture, a sound as `(waveform, sample_rate)`, or a
            list or a dict of those, for the dashboard.
        show: `show(example)` gives the same, for the batch viewer, the ranking and the mistakes.
        evaluate: `evaluate(model)` gives a dict of further numbers at each evaluation, such as F1.
        tokenizer: A tokenizer or an image processor, which the run keeps for a merged export.
            The datasets of `tb.chat` and `tb.classifier` bring their own, and a `show`.
        maximize: The metric that decides the best checkpoint, such as "held_out_accuracy".
        minimize: The same, where lower is better. The default is the held-out loss.
        patience: Ends the run once that metric has not improved in so many evaluations.
        notes: Your words about the run. Changing them trains nothing.
        params: Values of your own that define the run, each of which gets a column in `tb.compare`.
        background: Whether to train in a process that outlives this one, and return at once.
        accept_changed_data: Whether to go on though the data is not what the run began with.
        progress: Whether to show a progress bar.
        **settings: Any of `seed`, `adapter`, `rank`, `alpha`, `lora_dropout`, `lokr_factor`,
            `lokr_full_rank`, `schedule`, `restarts`, `warmup_steps`, `weight_decay`, `betas`,
            `optimizer_args`, `ema_decay`, `max_grad_norm`, `checkpoint_every`,
            `keep_checkpoints`, `evaluate_every`, `preview_every`, `micro_batch_size`, `precision`,
            `compile`, `device`, `deterministic`, `workers` and `ray_address`.
    """
    from tunebook.custom.task import UserCode
    from tunebook.custom.train import train_user_model

    if isinstance(optimizer, str):
        optimizer, settings = None, settings | {"optimizer": optimizer}
    code = UserCode(
        model,
        data,
        loss,
        held_out,
        collate,
        optimizer,
        sample,
        show,
        evaluate,
        length,
        tokenizer,
        progress=progress,
    )
    settings |= {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    settings |= {"targets": targets, "also_train": also_train or None, "epochs": epochs}
    settings |= {"maximize": maximize, "minimize": minimize, "patience": patience}
    settings |= {"notes": notes, "params": params, "loaders": loaders, "mirror": mirror}
    options = {"background": background, "accept_changed_data": accept_changed_data}
    return Run(train_user_model(code, out, settings, **options))


def sweep(
    config: "ConfigLike | Callable[..., object]",
    *,
    out: str | os.PathLike[str] | None = None,
    race: bool = False,
    mirror: str | os.PathLike[str] | None = None,
    **grid: Iterable[Any],
) -> "Sweep":
    """Trains a run for every combination of these values, one at a time and in another process,
    and returns at once. Called again, it goes on with those that are left.

    Example:
        def experiment(out, learning_rate, seed=0):
            model = make_model()
            return tb.train(model, data, loss, out=out, learning_rate=learning_rate, seed=seed)

        tb.sweep(experiment, out="runs/rates", race=True, learning_rate=[1e-4, 1e-3, 1e-2]).wait()

    Args:
        config: A config, whose keys the values replace; or a function, which gets a run's folder
            and the values by name, and trains a run there.
        out: The folder for the runs' folders. The default is the config's, or else one in `runs/`.
        race: Whether to pause each run after a ninth and a third of its steps, and go on only with
            those that lead.
        mirror: A second home for the runs, each of which gets a folder there. The default is the
            config's.
        **grid: A list of values for each name.
    """
    from tunebook.config import read_config
    from tunebook.sweeps import sweep_config, sweep_function

    if not isinstance(race, bool) or not isinstance(out, str | os.PathLike | None) or out == "":
        raise TunebookError("race is True or False and out is a folder, so neither can be swept")
    if callable(config):
        return sweep_function(config, out, race, grid, mirror)
    places = {key: value for key, value in (("out", out), ("mirror", mirror)) if value is not None}
    return sweep_config(revise(read_config(config), places), race, grid)


def compare(
    runs: "Sources",
    metric: str | None = None,
    *,
    over: str | None = "seed",
    higher_is_better: bool | None = None,
) -> "Comparison":
    """Says which setting leads, by how much, and whether that is more than noise. The result has
    `best`, `is_clear`, `verdict`, `runs` and `dataframe()`, and displays as a table that sorts.

    Example: `tb.compare("runs", metric="held_out_accuracy").best`

    Args:
        runs: A list of runs, a sweep, or a folder, whose later runs then join in.
        metric: What to rank by. The default is what the runs themselves are judged by.
        over: The setting whose values are repeats, such as "seed" or a "fold" in `params`.
        higher_is_better: Needed only if neither the runs nor the metric's name say.
    """
    from tunebook.comparing import Comparison
    from tunebook.views.run_set import Question

    if not isinstance(metric, str | None) or not isinstance(over, str | None):
        raise TunebookError("metric and over are names; give the runs as one list, as in [a, b]")
    return Comparison(runs, Question(metric, over, higher_is_better))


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


def load_adapter(source: Source, *, base: BaseSource | None = None) -> Adapter:
    """Reads the adapter of a run, a checkpoint, or another tool's LoRA, DoRA, LoKr or LoHa file.

    A DoRA's update depends on the base model. `base` is that model's folder, safetensors file or
    hub name, or a torch module. By default it is the model that the adapter names, if that is on
    this machine. The adapter remembers it, and nothing is downloaded.

    Example: `tb.load_adapter("dora.safetensors", base="models/sdxl")`
    """
    return as_adapter(source, base=base)


def save_adapter(
    adapter: Source,
    out: str | os.PathLike[str],
    format: str | None = None,
    *,
    base: BaseSource | None = None,
) -> Path:
    """Writes it as `Run.export` does, and returns `out`. The default format is "diffusers", or
    "peft" for a LoKr and for a peft adapter of a model that Tunebook does not know. `base` is as
    in `load_adapter`."""
    return export(as_adapter(adapter, base=base), Path(os.path.expanduser(out)), format)


def diff(a: Source, b: Source, *, base: BaseSource | None = None) -> comparing.Difference:
    """Returns the norms, distance and cosine of two adapters' updates, by layer and in `total`.
    `base` is as in `load_adapter`.

    Example: `tb.diff(run.adapter(50), run.adapter(100)).total.distance`
    """
    return comparing.diff(*(as_adapter(each, whole=False, base=base) for each in (a, b)))


def merge(
    adapters: Iterable[Source],
    weights: Iterable[float] | None = None,
    *,
    rank: int | None = None,
    base: BaseSource | None = None,
) -> Adapter:
    """Returns the weighted sum of the updates: a DoRA if any of them is one, and else a LoRA. It is
    exact, at the sum of their ranks, unless each layer is cut to `rank`. `base` is as in
    `load_adapter`.

    Example: `tb.merge(["style.safetensors", "runs/corgi"], [0.7, 0.3], rank=32)`
    """
    if isinstance(adapters, Adapter | str | os.PathLike) or isinstance(weights, int | float):
        raise TunebookError(
            "give a list of adapters and one of weights, as in merge([a, b], [0.7, 0.3])"
        )
    sources = [as_adapter(each, whole=False, base=base).as_layers() for each in adapters]
    return edit.merge(sources, None if weights is None else list(weights), rank)


def resize(adapter: Source, rank: int, *, base: BaseSource | None = None) -> tuple[Adapter, float]:
    """Returns the adapter with each layer cut to `rank`, and its relative error. A DoRA stays one,
    and any other kind becomes the nearest LoRA. `base` is as in `load_adapter`."""
    return edit.resize(as_adapter(adapter, whole=False, base=base).as_layers(), rank)


def scale(
    adapter: Source,
    by: float = 1,
    blocks: Mapping[str, float] | None = None,
    *,
    base: BaseSource | None = None,
) -> Adapter:
    """Returns the adapter with every update times `by` and its block's factor. 0 mutes a block.
    `base` is as in `load_adapter`."""
    if not isinstance(blocks, Mapping | None):
        raise TunebookError('blocks: give a factor for each, as in {"mid_block": 0}')
    return edit.scale(as_adapter(adapter, base=base).as_layers(), by, blocks)
