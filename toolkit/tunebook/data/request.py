"""A request to train a Config: which job takes it, and whether it is the run in its `out`."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from tunebook import jobs
from tunebook.adapters.adapter import Adapter
from tunebook.config import Config
from tunebook.data import examples
from tunebook.data.check import PICTURES, Medium
from tunebook.data.data_file import DataFile
from tunebook.data.notices import untrained_prompt
from tunebook.data.record import FolderRecord, record_of
from tunebook.errors import DamagedError, TunebookError, listed, require, tell, warn
from tunebook.launch import identity
from tunebook.launch.claim import Reopened, refuse_unusable, trained_record
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.adapter_files import read_any
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.reader import RunReader
from tunebook.runs.record import is_run
from tunebook.training.config import revise
from tunebook.training.task import Track
from tunebook.training.workers import Workers
from tunebook.values import MAX_CAPTION_BYTES


@dataclass(frozen=True)
class FolderJob:
    """A job that trains a published model on a folder."""

    name: str
    media: Sequence[Medium]  # all that it can read
    # (config, its files' names, its run if that knows the model) -> what this model reads, which
    # is nothing if the config is for another job
    media_for: Callable[[Config, Sequence[str], FolderRecord | None], Sequence[Medium]]
    fingerprint: Callable[[Config, FolderRecord], str]  # of its model, in the form that a run has
    plan: Callable[[FolderRecord, list[str]], Any]  # given what was understood of the folders
    precompute: Callable[[FolderRecord, Track], Iterable[Path]]  # returns its entries in the cache


class FolderRequest:
    """A request to train on a folder. Making one reads and checks every file. With `is_resume`, a
    path that is given is a change, and not only a new place."""

    needs = ("torch", "diffusers")

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint | None = None,
        *,
        is_resume: bool = False,
        accept_changed_data: bool = False,
        is_for_a_run: bool = True,
    ) -> None:
        if config.workers > 1 and config.shard and config.quantize:
            raise TunebookError("a quantised model cannot be sharded; choose shard or quantize")
        if config.workers > 1 and config.shard and config.offloaded_blocks:
            raise TunebookError("a sharded model cannot be offloaded; choose one or the other")
        self.config, self._is_resume, self._accepts_data = config, is_resume, accept_changed_data
        if is_for_a_run:
            refuse_unusable(config)
        stored = _stored(config.out, checkpoint) if is_for_a_run else None
        if stored and not config.steps and (steps := stored.steps_for(config)):
            self.config = config = revise(config, {"steps": steps})
        known = (
            stored
            if stored and stored.family and stored.user_config.model == config.model
            else None
        )
        names = examples.file_names(config)
        self.job, self._media = next(
            (job, media)
            for job in jobs.offered("job", "FOLDER_JOB")
            if (media := job.media_for(config, names, known))
        )
        self.kind: str = self.job.name
        first_format = stored.first_format if stored else records.FORMAT
        self._examples, self.notes, self._excluded = examples.survey(
            config, self._media, first_format
        )

    def surveyed(self) -> FolderRecord:
        """Returns the record of a new run, with its examples."""
        _refuse_long_texts(self.config)
        return examples.adopt(FolderRecord(self.config, self.kind), self._examples, self._excluded)

    def first_record(self) -> FolderRecord:
        record = self.surveyed()
        if notes := self.notes + (untrained_prompt(record) if PICTURES in self._media else []):
            tell(listed(f"{self.config.data}: is read as follows", notes, len(notes)))
        return record

    def next_record(self, earlier: FolderRecord, checkpoint: Checkpoint | None) -> FolderRecord:
        config = self.config
        identity.refuse_other_run(earlier, config, self._other_weights(earlier))
        self._examples = examples.as_known(earlier, config, self._examples)
        saved = earlier
        if checkpoint:
            saved = cast(FolderRecord, checkpoint.record)
            identity.refuse_stray(checkpoint, earlier)
        _refuse_other_batches(earlier, self._examples)
        if not self._accepts_data and (since := examples.differences(saved, self._examples)):
            if checkpoint is None or examples.differences(earlier, self._examples):
                raise self._other_data(earlier)
            warn(listed(f"{checkpoint.path}: going on with data accepted later", since))
        return examples.adopt(earlier, self._examples, self._excluded)

    def differences(self, earlier: FolderRecord) -> list[str]:
        """Returns a line for each way in which the files on disk, the model's included, are not
        those that a run trains on."""
        now = examples.as_known(earlier, self.config, self._examples)
        return self._other_weights(earlier) + examples.differences(earlier, now, self._excluded)

    def _other_weights(self, earlier: FolderRecord) -> list[str]:
        config, others = self.config, []
        if not _is_same_model(self.job, earlier, config):
            others.append(f"model {config.model} has other weights than the run began with")
        if not _is_same_start(earlier, config.start_from, self._is_resume):
            others.append(
                f"start_from {config.start_from} is not the adapter that the run began with"
            )
        return others

    def unapplied(self, earlier: FolderRecord) -> list[str]:
        old = examples.relocate(earlier)
        paths = {key: getattr(self.config, key) for key in Config.PATHS if self._is_resume}
        changes = [f"{key} = {path}" for key, path in paths.items() if path != getattr(old, key)]
        if changed := examples.differences(earlier, self._examples):
            heading = f"{old.out}: is finished or still training, so it cannot take the new data"
            raise TunebookError(
                listed(heading, changed)
                + "\nStop it if it is training, and resume it with more `steps`; or train in a "
                "new `out`"
            )
        return changes

    def _other_data(self, record: FolderRecord) -> TunebookError:
        heading = f"{record.user_config.out}: was trained on other data than {self.config.data}"
        return TunebookError(
            listed(heading, examples.differences(record, self._examples, self._excluded))
            + "\nPut the files back, choose another `out`, or go on with the new data: "
            "resume(run, accept_changed_data=True), or `tunebook resume --accept-changed-data`"
        )


def _is_same_model(job: FolderJob, record: FolderRecord, config: Config) -> bool:
    """Compares two hub models by name, and a folder or a file by its content, since it may have
    moved or been fetched from the hub."""
    models = config.model, record.user_config.model
    if record.model_fingerprint and any(map(os.path.isabs, models)):
        return bool(job.fingerprint(config, record) == record.model_fingerprint)
    return config.model == record.user_config.model


@contextmanager
def reopen_folder_run(
    job: FolderJob, run: RunReader, given: Mapping[str, Any], point: Checkpoint | None
) -> Iterator[Reopened]:
    """A run has its own copy of each example, so its folder of data is not read, and may have
    changed."""

    def adopt(record: FolderRecord) -> tuple[FolderRecord, None]:
        if not _is_same_model(job, old, new := record.user_config):
            raise TunebookError(f"{new.model}: has other weights than {run.folder} began with")
        if old.first_format == 1 and not all(each.size for each in old.in_use):
            measured = FolderRequest(examples.relocate(old), is_resume=True).next_record(old, None)
            return replace(record, examples=measured.examples), None  # it stored no sizes
        return record, None

    require("torch", "Training", "torch", "diffusers")
    old = record_of(run)
    start = None if point else old.user_config.start_from
    if start and not _began_with(old, read_any(start, old.family)):
        raise TunebookError(
            f"{start}: is no longer the adapter that {run.folder} began with, so only what follows "
            "its first checkpoint can be computed again"
        )
    yield Reopened(given, adopt)


def _stored(folder: Path, checkpoint: Checkpoint | None) -> FolderRecord | None:
    """Returns the record of a run that has trained, before its folder is locked."""
    try:
        record = checkpoint.record if checkpoint else trained_record(folder, None)
    except DamagedError:
        with warnings.catch_warnings(action="ignore"):  # it is read again, under the lock
            record = spare.record if (spare := checkpoints.newest(folder)) else None
    return record if isinstance(record, FolderRecord) else None


def _refuse_other_batches(record: FolderRecord, examples: Sequence[DataFile]) -> None:
    """Raises if class pictures came or went: they double each batch, and a log has one size."""
    has = any(example.is_class for example in examples)
    if not record.user_config.class_prompt and has != bool(record.class_active):
        raise TunebookError(
            f"{record.user_config.out}: began {'without' if has else 'with'} class pictures, "
            "and must go on so. To change that, train in a new `out`, with this run as "
            "start_from"
        )


def _is_same_start(record: FolderRecord, path: Path | None, resuming: bool) -> bool:
    """Returns whether `path` is the adapter that the run began with. The file is not needed after
    the first checkpoint, so it may be gone, and a resume does not read it. A run given as the start
    may have trained on since. Before format 7, some files were read under other names, and so have
    another fingerprint."""
    old = record.user_config.start_from
    if path is None or old is None:
        return path == old
    if not path.exists():
        return not old.exists()
    if path == old and (resuming or is_run(path) or record.first_format < 7):
        return True
    return record.start_fingerprint is None or _began_with(record, read_any(path, record.family))


def _began_with(record: FolderRecord, adapter: Adapter) -> bool:
    """Returns whether it is the run's `start_from`. Before format 9, T5 was the third encoder."""
    t5 = re.compile(r"^text_encoder(_2)?(?=\.encoder\.block\.)")
    weights = {t5.sub("text_encoder_3", name): each for name, each in adapter.weights.items()}
    alphas = {t5.sub("text_encoder_3", name): each for name, each in adapter.alphas.items()}
    forms = adapter, Adapter(weights, alphas, "")
    return any(adapter_fingerprint(each) == record.start_fingerprint for each in forms)


def _refuse_long_texts(config: Config) -> None:
    """Holds a new run's texts to the caption limit. A stored run is exempt, so it still opens."""
    texts = {key: getattr(config, key) or "" for key in ("prompt", "trigger", "class_prompt")}
    texts |= {f"examples: {name}": text for name, text in (config.examples or {}).items()}
    texts |= {"preview_prompts": max(config.preview_prompts or [""], key=len)}
    for name, text in texts.items():
        if len(text.encode(errors="replace")) > MAX_CAPTION_BYTES:
            raise TunebookError(
                f"{name}: is longer than the limit of {MAX_CAPTION_BYTES >> 10} KiB"
            )


def adapter_fingerprint(adapter: Adapter) -> str:
    """Returns a digest of the weights and alphas alone."""
    return hashlib.sha256(Adapter(adapter.weights, adapter.alphas, "").to_bytes()).hexdigest()


def for_sampling(record: FolderRecord, changes: Mapping[str, Any]) -> FolderRecord:
    """Returns a run's model and preview settings with no data, for whatever this machine has."""
    require("torch", "Drawing samples", "torch", "diffusers")
    no_data = dict.fromkeys(
        [
            "examples",
            "repeats",
            "masks",
            "held_out",
            "class_prompt",
            "class_data",
            "preview_control",
        ]
    )
    here = {"backend": None, "device": "auto", "prompt": record.usual_prompt, "optimizer": "adamw"}
    if changes.keys() & {"resolution", "frames"}:  # which then shape a video model's samples
        here |= {"buckets": None, "preview_bucket": None, "resolutions": None}
        record = replace(record, defaults=record.defaults | {"preview_bucket": None})
    asked = revise(record.user_config, {**no_data, **here, **changes})
    return replace(record, user_config=asked, examples=(), active=(), class_active=())


def refuse_unlike_nodes(record: FolderRecord, fingerprint: str, workers: Workers) -> None:
    if len(set(workers.gather(fingerprint))) > 1:
        raise TunebookError(
            f"{record.user_config.model}: has other weights on some nodes than on others"
        )
