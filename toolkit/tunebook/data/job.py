"""What the jobs that train on a folder share: describing a call, reopening a run, and warning of
settings that take no effect."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.base_model import find_base
from tunebook.data import examples
from tunebook.data.config import DatasetConfig, FolderConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import HELD_OUT
from tunebook.data.record import FolderRecord, FolderRecordT, other_start
from tunebook.data.scan import Medium
from tunebook.errors import TunebookError, listed, require
from tunebook.runs import migrate
from tunebook.runs.adapter_files import read_any
from tunebook.runs.identity import Difference, Part, differences, texts
from tunebook.runs.job import OpenRun, Planner
from tunebook.runs.paths import paths_in_words
from tunebook.runs.record import is_run
from tunebook.training.config import Role, optimizer_warnings
from tunebook.training.workers import Workers
from tunebook.values import MAX_CAPTION_BYTES


class Resume:
    """The inputs of `tb.resume`, whose config is the run's own. So `start_from` is not read again,
    and a path that differs was given as a change."""


def describe_folder(
    record: FolderRecordT,
    earlier: FolderRecordT | None,
    resume: Resume | None,
    media: Sequence[Medium],
    fingerprint: Callable[[FolderRecordT], str],
) -> FolderRecordT:
    """Reads and checks every file, and returns the record with them as its examples.

    `record` has the call's config, and is otherwise new or the `earlier` run's. `fingerprint`
    computes that of a record's model.
    """
    config = record.user_config.dataset
    files, notes, excluded = examples.survey(config, media, record.rules)
    if earlier is None:
        _refuse_long_texts(config)
        return replace(_adopt(record, files, excluded), notes=tuple(notes))
    files = _as_known(earlier, config, files)
    _refuse_other_batches(earlier, files)
    findings = [] if _is_same_start(earlier, config, bool(resume)) else [other_start(config)]
    if resume:
        old = examples.relocate(earlier)
        findings += [
            Difference(
                Part.OPTION, key, f"{key} = {paths_in_words(getattr(record.user_config, key))}"
            )
            for key in old.keys_with(Role.PATH)
            if getattr(record.user_config, key) != getattr(old, key)
        ]
    record = _with_model_fingerprint(record, earlier, fingerprint)
    return replace(_adopt(record, files, excluded), findings=tuple(findings))


def _adopt(
    record: FolderRecordT, now: Sequence[DataFile], excluded: Sequence[str]
) -> FolderRecordT:
    """Returns the record with `now` in use. Earlier examples keep their indices in the log."""
    indices = {example: index for index, example in enumerate(record.examples)}
    places = [(indices.setdefault(example, len(indices)), example.is_class) for example in now]
    measured = dict(zip(now, now, strict=True))  # equal, but with a size if the run stored none
    return replace(
        record,
        excluded=tuple(excluded),
        marked_held_out=tuple(file.path for file in now if file.mark == HELD_OUT),
        examples=tuple(measured.get(e, e) for e in indices),
        active=tuple(index for index, is_class in places if not is_class),
        class_active=tuple(index for index, is_class in places if is_class),
    )


def _as_known(record: FolderRecord, config: DatasetConfig, now: list[DataFile]) -> list[DataFile]:
    """Returns the files on disk as a run that has begun takes them."""
    if record.rules.decodes_tables_by_line:
        stored = {file.path: file.caption or "" for file in record.in_use + record.class_in_use}
        now = [
            replace(file, caption=stored[file.path])
            if file.caption and migrate.is_caption_by_line(stored.get(file.path, ""), file.caption)
            else file
            for file in now
        ]
    return _keep_split(record, config, now)


def _keep_split(record: FolderRecord, config: DatasetConfig, now: list[DataFile]) -> list[DataFile]:
    """Returns the examples, with those that the run knows kept in their train or held-out split.
    A new file goes with any known one that has the same content."""
    share = config.held_out_share
    is_by_share = share or (share is None and any(file.notes for file in now))  # as songs are
    if config.held_out or record.user_config.held_out or not is_by_share:
        return now
    if not any(file.held_out for file in (*now, *record.in_use)):
        return now
    marked = set(record.marked_held_out)  # whose mark may be gone by now
    every = (*record.examples, *record.in_use)
    known = [file for file in every if not file.is_class and file.path not in marked]
    was_held_out = {key: file.held_out for file in known for key in (file.path, file.digest)}
    sides = [(file, was_held_out.get(file.digest, was_held_out.get(file.path))) for file in now]
    copies = {file.content: side for file, side in sides if file.content and side is not None}
    kept = []
    for file, side in sides:
        held_out = copies.get(file.content, file.held_out) if side is None else side
        kept.append(file if file.is_class else replace(file, held_out=held_out))
    kept = examples.with_marked_held_out(kept)
    if all(file.held_out for file in kept):
        raise TunebookError(
            f"{config.data}: every {now[0].noun} is held out; none is left to train on"
        )
    return kept


def as_one_note(record: FolderRecordT) -> FolderRecordT:
    """Returns a new run's record with its notes on the folder under one heading."""
    if not record.notes:
        return record
    heading = f"{record.user_config.data}: is read as follows"
    return replace(record, notes=(listed(heading, record.notes, len(record.notes)),))


def reopen_folder(
    run: OpenRun[FolderRecordT, None],
    given: Mapping[str, Any],
    plan: Planner[FolderRecordT],
    fingerprint: Callable[[FolderRecordT], str],
) -> FolderRecordT:
    """Returns the record of a branch, or of a look at one step. A run has its own copy of each
    example, so its folder of data is not read, and may have changed."""
    require("torch", "Training", *FolderConfig.NEEDS)
    old, folder = run.record, run.record.user_config.out
    start = None if run.checkpoint else old.user_config.start_from
    if start and not _began_with(old, read_start(old.user_config, old.family, old.model_revision)):
        raise TunebookError(
            f"{start}: is no longer the adapter that {folder} began with, so only what follows "
            "its first checkpoint can be computed again"
        )
    record = plan(old, given)
    if texts(differences(old, _with_model_fingerprint(record, old, fingerprint)), Part.MODEL):
        raise TunebookError(
            f"{record.user_config.model}: has other weights than {folder} began with"
        )
    return record


def _with_model_fingerprint(
    record: FolderRecordT, earlier: FolderRecordT, fingerprint: Callable[[FolderRecordT], str]
) -> FolderRecordT:
    """Returns the record with the fingerprint that its model is compared by. Two models on the hub
    go by name. A folder or a file goes by content, since it may have moved or been fetched."""
    models = record.user_config.model, earlier.user_config.model
    if earlier.model_fingerprint and any(map(os.path.isabs, models)):
        return replace(record, model_fingerprint=fingerprint(record))
    return record if models[0] == models[1] else replace(record, model_fingerprint=None)


def _refuse_other_batches(record: FolderRecord, examples: Sequence[DataFile]) -> None:
    """Raises if class pictures came or went: they double each batch, and a log has one size."""
    has = any(example.is_class for example in examples)
    if not record.user_config.dataset.class_prompt and has != bool(record.class_active):
        raise TunebookError(
            f"{record.user_config.out}: began {'without' if has else 'with'} class pictures, "
            "and must go on so. A new run need not, and can have this one as start_from"
        )


def _is_same_start(record: FolderRecord, config: FolderConfig, is_resume: bool) -> bool:
    """Returns whether the file in `start_from` may be the adapter that the run began with. It is
    not needed after the first checkpoint, so it may be gone. A run that was given as the start may
    have trained on since."""
    old, path = record.user_config.start_from, config.start_from
    if path is None or old is None:
        return True  # the records show if only one has a start
    if not path.exists():
        return not old.exists()
    if path == old and (is_resume or is_run(path) or not record.rules.checks_start_file):
        return True
    return record.start_fingerprint is None or _began_with(
        record, read_start(config, record.family, record.model_revision)
    )


def read_start(config: FolderConfig, family: str | None, revision: str | None) -> Adapter:
    """Returns the adapter in `start_from`. Some forms of DoRA are read against its model."""
    assert config.start_from
    is_on_hub = revision and not os.path.isabs(config.model)
    base = find_base(f"{config.model}@{revision}" if is_on_hub else config.model)
    return read_any(config.start_from, family, base=base.source if base else None)


def _began_with(record: FolderRecord, adapter: Adapter) -> bool:
    if adapter_fingerprint(adapter) == record.start_fingerprint:
        return True
    if not record.rules.names_t5_third_encoder:
        return False
    weights = {migrate.as_third_encoder(name): value for name, value in adapter.weights.items()}
    alphas = {migrate.as_third_encoder(name): value for name, value in adapter.alphas.items()}
    return (
        adapter_fingerprint(replace(adapter, weights=weights, alphas=alphas))
        == record.start_fingerprint
    )


def _refuse_long_texts(config: DatasetConfig) -> None:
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


def refuse_unlike_nodes(record: FolderRecord, fingerprint: str, workers: Workers) -> None:
    if len(set(workers.gather(fingerprint))) > 1:
        raise TunebookError(
            f"{record.user_config.model}: has other weights on some nodes than on others"
        )


def idle_settings(record: FolderRecord, job_causes: Mapping[str, object]) -> dict[str, str]:
    """Returns a warning, by its key, for each setting that another one leaves without effect.

    `job_causes` says the same of the job's own settings: why each has no effect, or else a false
    value.
    """
    given, config = record.user_config, record.config
    has_chosen_draws = given.evaluation_draws != record.defaults.get("evaluation_draws")
    is_evaluated = config.evaluate_every or config.keep_checkpoints
    causes = {
        **job_causes,
        "preview_prompts": given.preview_every == 0 and "preview_every is 0",
        "held_out_share": given.held_out and "held_out names the files that are held out",
        "evaluation_draws": has_chosen_draws and not is_evaluated and "evaluate_every is 0",
        "restarts": config.schedule == "constant" and "the schedule is constant",
        **dict.fromkeys(("shard", "ray_address"), given.workers == 1 and "there is one worker"),
    }
    return {
        key: f"{key} = {value!r} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and (value := getattr(given, key)) != type(given).model_fields[key].default
    }


def rate_warnings(record: FolderRecord) -> list[str]:
    """Returns a warning for each of the user's settings that does not suit the optimizer."""
    given = record.user_config
    found = optimizer_warnings(given, record.config.optimizer)
    for key in ("learning_rate", "text_encoder_learning_rate"):
        if (
            (rate := getattr(given, key, None))
            and given.optimizer != "prodigy"
            and 0.5 <= rate <= 2
        ):
            found.append(
                f"{key} = {rate:g} is taken as the optimizer's own rate, where "
                f'{record.defaults["learning_rate"]:g} is usual. A rate near 1 is for "prodigy"'
            )
    return found
