"""Finding a T5 model's files, by folder or hub name. Importing this loads no ML framework."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunebook import hub
from tunebook.data.record import FolderRecord
from tunebook.errors import TunebookError

_CONFIG, _PIPELINE = "config.json", "model_index.json"


@dataclass(frozen=True)
class T5Files:
    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str


def is_t5(model: str) -> bool:
    """Returns whether the model is a T5. This downloads no more than its config."""
    return _is_t5(_fetch_config(model, None)[0])


def locate(model: str, revision: str | None = None) -> T5Files:
    folder, revision = _fetch_config(model, revision)
    if not _is_t5(folder):
        raise TunebookError(f"{model}: is not a T5 model")
    tensors = ["model.safetensors", "model-?????-of-?????.safetensors"]
    needed = [[_CONFIG], ["tokenizer.json", "spiece.model"], tensors]
    patterns = [name for group in needed for name in group]
    patterns += ["tokenizer_config.json", "model.safetensors.index.json"]
    hub.fetch(model, revision, patterns, hub.has_one_of_each(needed))
    for group in needed:
        if not hub.matches(folder, group):
            hint = "; pickled .bin weights are never opened" if group is tensors else ""
            raise TunebookError(f"{model}: has no {group[0]}{hint}")
    return T5Files(folder, revision, hub.fingerprint(hub.matches(folder, [_CONFIG, *tensors])))


def encoder_of(record: FolderRecord) -> T5Files:
    """Returns the model that a run began with."""
    found = locate(record.user_config.model, record.model_revision)
    if record.model_fingerprint not in (None, found.fingerprint):
        raise TunebookError(
            f"{record.user_config.model}: has other weights than the run began with"
        )
    return found


def _fetch_config(model: str, revision: str | None) -> tuple[Path, str | None]:
    def is_known(folder: Path) -> bool:
        return (folder / _PIPELINE).exists() or _is_t5(folder)

    return hub.fetch(model, revision, [_PIPELINE], is_known, extra=[_CONFIG])


def _is_t5(folder: Path) -> bool:
    with suppress(TunebookError):
        is_pipeline = (folder / _PIPELINE).exists()
        return not is_pipeline and hub.read_config(folder / _CONFIG).get("model_type") == "t5"
    return False
