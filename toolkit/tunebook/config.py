"""`tb.Config`: the settings of any job that trains on a folder, and the choice of that job."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from tunebook.data.config import FolderConfig, OptionalFolder
from tunebook.diffusion.config import DiffusionConfig
from tunebook.errors import DamagedError, TunebookError, warn
from tunebook.launch.finding import usual_folder
from tunebook.midi.config import MidiConfig
from tunebook.runs.job import Job
from tunebook.text import parse_json, parse_toml, read_text
from tunebook.training.config import revise
from tunebook.values import MAX_CONFIG_BYTES, explain

if TYPE_CHECKING:
    from tunebook.runs.record import Record

_MOST_LIST_ITEMS = 20_000


class Config(MidiConfig, DiffusionConfig):
    """The settings of one run; docs/config.md describes each. None takes the model's default.

    Paths become absolute at once, so a later change of working folder does not move the run.

    Without `out`, the same config finds its run in `runs/`, and any change starts the next.

    Example: `tb.Config(model="google/ddpm-cifar10-32", data="photos", out="runs/mine")`
    """

    out: OptionalFolder = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML or JSON file, or mflux's train.json. Paths are relative to the file."""
        file = Path(os.path.expanduser(path))
        try:
            text = read_text(file, MAX_CONFIG_BYTES, lambda doubt: warn(f"{file}: {doubt}"))
            is_json = file.suffix.lower() == ".json" or text.lstrip().startswith("{")
            is_yaml = file.suffix.lower() in (".yaml", ".yml") and not is_json
            values = {} if is_yaml else parse_json(text) if is_json else parse_toml(text)
            # No other trainer has `out`, nor only our keys with these two among them.
            keys = values.keys() if isinstance(values, dict) else set[str]()
            if "out" in keys or {"model", "data"} <= keys <= cls.model_fields.keys():
                _refuse_outsized(values)
            else:
                values = _translate_or_refuse(values, file, is_yaml)
            return cls.model_validate(values, context={"folder": file.parent})
        except ValidationError as error:
            raise TunebookError(f"{file}: {explain(error)}") from None
        except (ValueError, RecursionError) as error:
            raise TunebookError(f"{file}: {error}") from None


def read_config(source: Config | str | os.PathLike[str]) -> Config:
    """A Config is validated again, since pydantic's `model_copy(update=...)` checks nothing."""
    if isinstance(source, Config):
        return revise(source, {})
    if not isinstance(source, str | os.PathLike):
        raise TunebookError(f"give a tb.Config or a config file, not a {type(source).__name__}")
    return Config.load(source)


def as_config(job_config: FolderConfig) -> Config:
    """Returns a job's own config as the class that users know."""
    return Config.model_construct(**dict(job_config))


def choose_job(
    source: Config | str | os.PathLike[str], stored: "Record | None" = None
) -> tuple[Job[Any, Any, Any], FolderConfig]:
    """Returns the job that trains a config or a config file, and the config in that job's class.

    It raises for a setting that the job does not have. `stored` is the record of the run that is
    to go on, if that is not the one in the config's `out`. Without `out`, it gets the usual one.
    """
    config = read_config(source)
    if config.out is None:
        config = config.model_copy(update={"out": usual_folder(config.data, config.model)})
    job: Job[Any, Any, Any]
    if _is_for_midi(config, stored):
        from tunebook.midi import job as midi

        job, cause = midi.JOB, "trains on MIDI"
    else:
        from tunebook.diffusion import job as diffusion

        job, cause = diffusion.JOB, "is not a T5 model for MIDI"
    for key, field in Config.model_fields.items():
        if key in job.config.model_fields or (value := getattr(config, key)) == field.default:
            continue
        if value is not False:
            raise TunebookError(f"{config.model}: {cause}, so {key} does not apply")
        warn(f"{key} = False has no effect: {config.model} {cause}")
    return job, job.config.model_construct(**dict(config))


def _is_for_midi(config: Config, stored: "Record | None") -> bool:
    """Returns whether the model is a T5. Asking the hub may download, so a run that knows its
    model answers first, and a name on the hub is looked up only if there are songs to train on."""
    from tunebook.data.examples import file_names
    from tunebook.data.scan import SONG_FILES
    from tunebook.runs import record as records

    if stored is None and records.is_run(config.out):
        with suppress(DamagedError):
            stored = records.read(config.out)
    if stored and stored.model_fingerprint and stored.user_config.model == config.model:
        return stored.job == "midi"
    is_folder = os.path.isabs(config.model) and os.path.isdir(config.model)
    suffixes = tuple(SONG_FILES.suffixes)
    if not is_folder and not any(name.endswith(suffixes) for name in file_names(config)):
        return False
    from tunebook.midi.t5 import is_t5

    return is_t5(config.model)


def _translate_or_refuse(values: Any, file: Path, is_yaml: bool) -> Any:
    """Translates mflux's train.json, and raises ValueError for any other trainer's config."""
    from tunebook.importers import train_json
    from tunebook.importers.translation import foreign_trainer

    if trainer := "another trainer" if is_yaml else foreign_trainer(values):
        raise ValueError(
            f"looks like a config of {trainer}; convert it with `tunebook import "
            f"{shlex.quote(file.name)} OUT.toml`"
        )
    _refuse_outsized(values)
    return train_json.translate(values, file.parent) if train_json.recognise(values) else values


def _refuse_outsized(values: Any) -> None:
    """Raises ValueError for values whose faults would take long to list, or cannot be printed."""
    pending, items = [values], 0
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
            items += len(value)
        elif isinstance(value, int) and value.bit_length() > 1024:
            raise ValueError("has a number that is too large")
        if items > _MOST_LIST_ITEMS:
            raise ValueError(f"has more than the limit of {_MOST_LIST_ITEMS:,} items in its lists")
