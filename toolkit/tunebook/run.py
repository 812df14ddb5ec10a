"""Run: a run folder with its controls, and the way it shows itself in a notebook."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tunebook import jobs, urls
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.base_model import BaseSource, as_base
from tunebook.errors import TunebookError, in_a_notebook, printable, require, warn
from tunebook.launch.branch import branch
from tunebook.launch.finding import usual_folder
from tunebook.launch.progress import run_progress, tracked
from tunebook.runs import checkpoints, heartbeat, judging, lock, status
from tunebook.runs.atomic import writing
from tunebook.runs.export import MERGED, export, usual_format
from tunebook.runs.provenance import Provenance
from tunebook.runs.reader import RunReader, Step
from tunebook.runs.remote.pull import pull
from tunebook.runs.status import Status
from tunebook.runs.tensorboard import TensorboardLog
from tunebook.text import downloaded
from tunebook.training.task import Arrays
from tunebook.what_if import Moment, RateSearch, find_rate, moment_before

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument
    from tunebook.views.mistakes import Mistake
    from tunebook.views.ranking import Rank
    from tunebook.views.scores import Recommendation

_POLL_SECONDS = 0.2
Model = TypeVar("Model")


class _RemoteCheckpoints(Mapping[int, Path]):
    """A remote run's checkpoint files by step. Each is downloaded when it is looked up."""

    def __init__(self, saved: dict[int, Path]) -> None:
        self._saved = saved

    def __getitem__(self, step: int) -> Path:
        return downloaded(self._saved[step])

    def __iter__(self) -> Iterator[int]:
        return iter(self._saved)

    def __reversed__(self) -> Iterator[int]:
        return reversed(self._saved)

    def __contains__(self, step: object) -> bool:
        return step in self._saved

    def __len__(self) -> int:
        return len(self._saved)

    def __repr__(self) -> str:
        return f"<Remote checkpoints of steps {list(self)}>"


class Run:
    """Any run: live, finished, or on another machine. Displaying it shows a dashboard.

    Every answer comes from the folder as it is at that moment. Given the `url` of a mirror, or of a
    run on an ssh host, it is at most a second older, and a file is downloaded when it is needed.

    Example: `tb.Run("runs/mine").fixed_loss()`, or `tb.Run("ssh://me@gpu/~/runs/mine")`
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._reader = RunReader(folder)
        self.folder, remote = self._reader.folder, self._reader.remote
        self.url = remote.url if remote else None

    def __fspath__(self) -> str:
        return self.url or str(self.folder)

    @property
    def config(self) -> Any:
        """The run's settings, with the model's defaults filled in once the model has loaded."""
        config = self._reader.config
        if self._reader.job.name not in jobs.FOLDER_JOBS:
            return config
        from tunebook.config import as_config

        return as_config(config)

    @property
    def status(self) -> Status:
        """The run's `state`, `step`, `steps`, `seconds_left`, `message`, `pid` and `alive`; the
        `host` that trains it, if that is elsewhere; and how far its `mirror` has come."""
        return self._reader.status

    @property
    def code(self) -> dict[str, str]:
        """The text of the model, the loss, your helpers that they call and the plain values that
        they read, by name. What looked like a secret was never stored."""
        return self._reader.record.provenance.code

    @property
    def provenance(self) -> Provenance:
        """What else made the run: the git `commit`, whether it `has_uncommitted_changes`, the
        versions of `libraries`, and any earlier run whose weights it `starts_from`."""
        return self._reader.record.provenance

    @property
    def notes(self) -> str | None:
        return self._reader.record.user_config.notes

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._reader.record.user_config.params or {})

    def metrics(self) -> Arrays:
        """Returns arrays with a row a step: `step`, `loss`, `grad_norm`, `learning_rate`, `seconds`
        and each metric that the loss names, as (steps,); and `example_loss`, and for diffusion
        `timestep`, as (steps, examples in a batch). A Keras run has only what Keras tells."""
        table = self._reader.log.table()
        steps = table["step"].astype(int)
        found: Arrays = {"step": steps}
        if self._reader.job.read_batch is None:
            return found | {key: table[key].copy() for key in ("loss", "learning_rate", "seconds")}
        for key in ("loss", "grad_norm", "learning_rate", "seconds", "example_loss"):
            found[key] = table[key].copy()
        first = self._reader.log.line(int(steps[0])) if len(steps) else None
        for key in self._reader.record.LOG_COLUMNS:
            # Whole numbers stay whole, unless a step is padded.
            dtype = type(first[key][0]) if first and not np.isnan(table[key]).any() else float
            found[key] = np.array(table[key], dtype, order="C")
        for name, (at, values) in self._reader.log.named().items():
            if not name.startswith(("fixed_", "held_out_")):
                found[name] = np.full(len(steps), np.nan)
                found[name][np.isin(steps, at)] = values[np.isin(at, steps)]
        return found

    def dataframe(self) -> Any:
        """Returns a pandas DataFrame by step, with a column for each curve, and NaN where one has
        no point."""
        require("pandas", "A DataFrame", "pandas")
        import pandas as pd

        curves = self._reader.log.numbers()
        series = {key: pd.Series(y, index=x.astype(int)) for key, (x, y) in curves.items()}
        return pd.DataFrame(series).sort_index().rename_axis("step")

    def fixed_loss(self) -> dict[int, float]:
        """Returns the loss on training examples that never change, by step."""
        return self._reader.fixed_loss()

    def held_out_loss(self) -> dict[int, float]:
        """Returns the loss on the held-out examples, by step. It is empty if there are none."""
        return self._reader.held_out_loss()

    def batch(self, step: int) -> Any:
        """Returns the examples of a step, with their losses. Steps start at 1."""
        return self._reader.batch(step)

    def sample_steps(self) -> list[int]:
        """Returns the steps that have previews."""
        return self._reader.sample_steps()

    def samples(self, step: int | None = None) -> Any:
        """Returns the samples of a step, by default the latest. Pictures are (n, height, width, 3)
        and clips (n, frames, height, width, 3). Of `tb.train`, it is a list."""
        return self._reader.samples(step)

    def checkpoints(self) -> Mapping[int, Path]:
        """Returns the checkpoint files by step, oldest first. A remote run's is downloaded when it
        is looked up."""
        saved = self._reader.checkpoints()
        return _RemoteCheckpoints(saved) if self.url else saved

    def best_step(self) -> int | None:
        """Returns the checkpoint that is best by `maximize` or `minimize`. By default that is the
        one with the lowest held-out loss, or failing that, fixed loss."""
        return self._reader.best_step()

    def adapter(self, step: Step = None) -> Adapter:
        """Returns the trained weights of a checkpoint: a step's, the "best", or by default the
        newest that is whole."""
        return self._reader.adapter(step)

    def __repr__(self) -> str:
        try:
            now = self.status
        except TunebookError as error:
            return f"<Run {error}>"
        cause = f"\n{now.message}" if now.has_failed else ""
        where = " elsewhere" if now.host and now.alive else ""
        return printable(f"<Run {self.folder.name}: {now.state}{where} at step {now.step}>{cause}")

    def stop(self, *, wait: bool = True) -> None:
        """Has the trainer finish its step, save and stop. An idle run is left as it is."""
        if wait:
            lock.release_abandoned(self.folder)
        if remote := self._reader.remote:
            remote.update()
            if self.status.alive:
                remote.stop()
        elif lock.is_held(self.folder):
            with writing(self.folder / status.STOP):
                (self.folder / status.STOP).touch()
        elif status.is_alive_elsewhere(self.folder):
            raise TunebookError(
                f"{self.folder}: is a copy of a run that is training on {self.status.host}. To "
                "stop that, open its mirror, or its own folder over ssh"
            )
        began = time.monotonic()
        while wait and self.status.state == "stopping":
            heard, waited = heartbeat.from_elsewhere(self.folder), time.monotonic() - began
            if heard and min(waited, heard.seconds_ago) > heartbeat.MISSED_BEATS * heard.every + 5:
                raise TunebookError(
                    f"{self.folder}: {heard.host} does not answer. It stops if it comes back"
                )
            time.sleep(_POLL_SECONDS)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> None:
        """Blocks until training ends, and raises with the cause if it failed.

        An interrupt ends the wait and not the training, because Jupyter also interrupts a kernel
        that it is about to restart.
        """
        try:
            for _ in self._watch(timeout, progress):
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("training goes on; run.stop() saves and stops it") from None

    async def wait_async(self, timeout: float | None = None, *, progress: bool = True) -> None:
        """Waits as `wait` does. A kernel hears the dashboard's buttons while a cell awaits, and
        not while one blocks."""
        for _ in self._watch(timeout, progress):
            await asyncio.sleep(_POLL_SECONDS)

    def _watch(self, timeout: float | None, progress: bool) -> Iterator[None]:
        """Yields for as long as the run trains, for the caller to sleep in its own way."""
        lock.release_abandoned(self.folder)
        began = time.monotonic()
        with run_progress(self.folder.name, progress) as show:
            while (now := self.status).alive:
                if timeout is not None and time.monotonic() - began > timeout:
                    raise TimeoutError(f"{self.folder}: still training after {timeout} s")
                show(now)
                deliver_news()
                yield
            show(now)
        if now.has_failed:
            raise TunebookError(f"{self.folder}: {now.message}")
        if now.mirror and now.mirror.error:
            warn(now.mirror.describe(now.step, is_over=True))

    def pull(self, out: str | os.PathLike[str] | None = None, *, progress: bool = True) -> "Run":
        """Copies a remote run, with all its checkpoints, and returns the copy. Called again, it
        fetches only what is new. `out` is by default the run's own name in `runs/`.

        Example: `tb.Run("s3://bucket/dog").pull("runs/dog")`
        """
        if not (remote := self._reader.remote):
            raise TunebookError(f"{self.folder}: is on this machine already")
        folder = Path(urls.out_folder(out or usual_folder(self.folder)))
        pull(remote, folder, partial(tracked, shown=progress))
        return Run(folder)

    def branch(
        self,
        step: int,
        out: str | os.PathLike[str],
        *,
        background: bool = False,
        progress: bool = True,
        **changes: Any,
    ) -> "Run":
        """Trains a new run that is this one up to `step`, and then has these changes. It sees the
        same examples and noise, so the two differ by the changes alone. Called again, it goes on.

        Example: `slower = run.branch(50, "runs/slower", learning_rate=1e-3)`

        Args:
            step: The last step that the two share, from 0 to the latest.
            out: The branch's folder.
            background: Whether to train in a process that outlives this one, and return at once.
            progress: Whether to show a progress bar.
            **changes: Any of `learning_rate`, `schedule`, `warmup_steps`, `restarts`,
                `weight_decay`, `max_grad_norm`, `optimizer`, `betas`, `optimizer_args`,
                `text_encoder_learning_rate` and `steps`; `without`, the files or the positions of
                examples that get no weight; and what a resume may change, such as `device`. For a
                run of `tb.train`, also `model`, `data`, `loss` and its other functions, if this
                process does not have them.
        """
        return Run(
            branch(self._reader, step, out, changes, background=background, progress=progress)
        )

    def at(self, step: int, *, progress: bool = True, **given: Any) -> Moment:
        """Rebuilds the moment before a step in this process. It has the live `model`, the `batch`
        as tensors, `losses`, `layer_norms` and `example_norms` of the gradient, and `loss()`, which
        runs the pass again. If a number is not finite, `fault` says where that arose.

        `given` is `model`, `backend`, `device`, `precision`, `quantize` or `micro_batch_size`; or
        for a run of `tb.train`, what that was given, if this process does not have it.

        Example: `run.at(37).layer_norms`
        """
        return moment_before(self._reader, step, given, progress)

    def find_rate(
        self,
        step: int,
        out: str | os.PathLike[str],
        *,
        rates: Iterable[float] | None = None,
        steps: int = 20,
        progress: bool = True,
        **given: Any,
    ) -> RateSearch:
        """Tries learning rates as short branches from one step, in folders within `out`. Returns
        the `rate` whose losses were lowest, the `reason`, and the `runs`.

        Example: `run.find_rate(0, "runs/rates").rate`

        Args:
            rates: From 2 to 64 of them. The default is the run's own, and 3 and 10 times more and
                less.
            steps: How many each branch takes, which is at least 6.
            **given: As for `branch`.
        """
        return find_rate(self._reader, step, out, rates, steps, given, progress, Run)

    def export(
        self,
        out: str | os.PathLike[str],
        format: str | None = None,
        step: Step = None,
        *,
        base: BaseSource | None = None,
    ) -> Path:
        """Writes a checkpoint's adapter, by default the newest, into the folder `out`, with a
        model card. `step` may be "best", and the file records which step it is.

        `format` is "peft", "diffusers", "comfyui" or "kohya". For all but the first, `out` may be a
        .safetensors file. The default is "peft", or "diffusers" if text encoders were trained.
        A DoRA for ComfyUI needs the base model's weights: give their folder as `base` if the run's
        model is not on this machine.

        `format="merged"` writes a plain model with its tokenizer in the place of an adapter, for a
        model of transformers or mlx-lm. It loads the base model afresh, from `base` if given.

        Example: `run.export("adapters/corgi", "comfyui", step="best")`
        """
        if format == MERGED:
            from tunebook.custom.merged import export_merged

            return export_merged(self._reader, Path(os.path.expanduser(out)), step, base)
        adapter = replace(self.adapter(step), base=as_base(base))
        return export(adapter, Path(os.path.expanduser(out)), format or usual_format(adapter))

    def load_into(
        self, model: Model, step: Step = None, *, accept_changed_weights: bool = False
    ) -> Model:
        """Gives a torch or MLX model the weights of a checkpoint, by default the newest, and
        returns it. It gains LoRA layers if the run has any. A model whose frozen weights are not
        those that the run began with is refused, unless `accept_changed_weights`.

        Example: `model = run.load_into(model, "best")`
        """
        from tunebook.custom.loading import load_into

        load_into(model, self._reader, step, accept_changed_weights)
        return model

    def sample(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        steps: Step | Iterable[Step] = None,
        seeds: int | Iterable[int] | None = None,
        strengths: float | Iterable[float] = 1.0,
        progress: bool = True,
        **settings: Any,
    ) -> Any:
        """Draws every combination, during training or after it, and returns a grid with `pixels`,
        `cells` and `save(out)`. The run keeps each sample, so one is drawn only once.

        Example: `run.sample(["sks dog in the snow"], steps=[0, 50, 150], seeds=[0, 1])`

        Args:
            prompts: By default those of the previews. A model that reads no text takes none.
            steps: Checkpoints, by default the newest. One may be "best", and 0 is the base model.
            seeds: By default those of the previews.
            strengths: What the adapter is multiplied by.
            progress: Whether to show a progress bar.
            **settings: Any of the config keys `resolution`, `frames`, `preview_bucket`,
                `preview_steps`, `preview_guidance`, `preview_control`, `quantize`, `model`,
                `pipeline`, `offloaded_blocks`, `backend`, `device` and `precision`.
        """
        from tunebook.diffusion.grids import sample

        self._reader.require_here("sampling")
        axes = {"prompts": prompts, "steps": steps, "seeds": seeds, "strengths": strengths}
        return sample(self._reader, axes, settings, progress)

    def scores(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        steps: Step | Iterable[Step] = None,
        seeds: Iterable[int] | None = None,
        image_model: str | os.PathLike[str] | None = None,
        text_model: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> dict[int, dict[str, float]]:
        """Scores what each checkpoint draws, and returns `likeness`, `copying`, `prompt_match` and
        `variety` by step, each with its `_spread` over the seeds. Step 0 is the base model. The run
        keeps the scores, and an argument that is left out is as it was the last time.

        Example: `run.scores()[150]["likeness"]`

        Args:
            prompts: Texts that ask for the subject. The default is the `preview_prompts` that name
                it, or else the run's prompt and the subject in two other places.
            steps: The checkpoints to score, by default all.
            seeds: At least two. The default is four, or eight for a model that reads no text.
            image_model: A hub name or a folder. The default is DINOv2-small, of 88 MB.
            text_model: The same for `prompt_match`, or "" for none. The default is SigLIP base, of
                813 MB.
            progress: Whether to show progress bars.
            **settings: As for `sample`.
        """
        from tunebook.diffusion.scoring import score

        self._reader.require_here("scoring")
        given = {"prompts": prompts, "steps": steps, "seeds": seeds}
        models = {"image_model": image_model, "text_model": text_model}
        return score(self._reader, given | models, settings, progress).summary()

    def recommend(self) -> "Recommendation":
        """Returns the `step` that the stored scores speak for, and the `reason` in a sentence.

        Example: `run.export("adapter", step=run.recommend().step)`
        """
        from tunebook.views.scores import recommend, unscored

        if not (chosen := recommend(self._reader)):
            raise TunebookError(f"{self.folder}: has no checkpoint with scores; call run.scores()")
        if gap := unscored(self._reader):
            warn(gap)
        return chosen

    def ranking(self) -> "list[Rank]":
        """Returns the training examples by their loss, hardest first. What a loss owes to the stage
        of training, or to a diffusion timestep, is taken out."""
        from tunebook.views.ranking import ranking

        return list(ranking(self._reader))

    def mistakes(self, step: Step = "best") -> "list[Mistake]":
        """Returns the held-out examples of a run of `tb.train`, with the highest loss first. Each
        has its `index` into `held_out`, its `loss` and its `metrics`."""
        from tunebook.views.mistakes import mistakes

        return mistakes(self._reader, step)

    def report(self, out: str | os.PathLike[str], *, code: bool = False) -> Path:
        """Writes the run as one HTML page that needs nothing else, and returns `out`. It has your
        source only with `code`."""
        from tunebook.views.report import write_report

        return write_report(self._reader, Path(os.path.expanduser(out)), code)

    def tensorboard(self, logdir: str | os.PathLike[str]) -> Path:
        """Copies the curves and samples into a folder within `logdir`, and returns that.
        While the run trains and this process lives, the copy keeps up."""
        log = TensorboardLog(self._reader, Path(os.path.expanduser(logdir)).absolute())
        is_alive = self.status.alive
        log.update()
        if is_alive:
            threading.Thread(target=log.follow, name="tunebook-tensorboard", daemon=True).start()
        return log.folder

    def prune(self, keep: int) -> list[Path]:
        """Deletes all but the newest `keep` checkpoints and the best, and returns those deleted."""
        self._reader.require_here("pruning")
        if keep < 1:
            raise TunebookError("keep must be at least 1, or the run could not resume")
        with lock.acquire(self.folder):
            saved = self.checkpoints()
            # A damaged checkpoint must not take the place of a whole one.
            for step in {*list(saved)[-keep:], self.best_step() or 0} & saved.keys():
                checkpoints.read(saved[step])
            scores = judging.scores(self._reader.record, self._reader.log)
            return checkpoints.prune(self.folder, keep, scores)

    def _resume_in_background(self) -> None:
        from tunebook.resuming import resume_run

        resume_run(self.folder, {}, background=True)

    def _branch_in_background(self, step: int, out: str, changes: Mapping[str, Any]) -> Path:
        return branch(self._reader, step, out, changes, background=True)

    def _dashboard(self) -> "Instrument":
        from tunebook.views.dashboard import Dashboard
        from tunebook.views.instrument import Instrument, code_for, shared

        stop, resume = partial(self.stop, wait=False), self._resume_in_background
        build = Dashboard(self._reader, stop, resume, self._branch_in_background).build
        title, code = f"Dashboard of {self.folder.name}", code_for("Run", self.folder)
        make = partial(Instrument, title, build, lambda: [self.folder], code=code)
        return shared("dashboard", [self._reader], make)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return self._dashboard()._repr_mimebundle_() | {"text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        if in_a_notebook():
            self._dashboard()._ipython_display_()
        else:
            print(self)


def deliver_news() -> None:
    """Keeps any instruments up to date while a cell waits. A script has none, and imports none."""
    if instruments := sys.modules.get("tunebook.views.instrument"):
        instruments.deliver_news()
