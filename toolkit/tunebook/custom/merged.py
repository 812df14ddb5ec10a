"""The export with format "merged": a plain model with its tokenizer, which needs neither Tunebook
nor peft. The base is loaded afresh, so it works after a restart and on another machine."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunebook import hub
from tunebook.backends import frameworks
from tunebook.custom import pretrained
from tunebook.custom.loading import load_into
from tunebook.custom.record import CustomRecord, record_at
from tunebook.errors import TunebookError, require, tell
from tunebook.runs import atomic, cards, export
from tunebook.runs.paths import as_tuple
from tunebook.runs.reader import RunReader, Step

_CARD, _CONFIG = "README.md", "config.json"
_GIVE_BASE = "Give the model's folder or its name on the hub as `base`"
_BY_HAND = "Give your model the weights with `run.load_into(model)`, and save that"


def can_merge(run: RunReader) -> bool:
    """Returns whether a run has what it takes to make its model again."""
    record = run.record
    return (
        isinstance(record, CustomRecord)
        and pretrained.path_of(run.folder, record, "config").exists()
    )


def export_merged(run: RunReader, out: Path, step: Step, base: object = None) -> Path:
    """Writes the model into the folder `out`. It replaces an earlier merged export, and no other
    file. `base` is where the base model is, if the run's own name for it does not hold here."""
    if not isinstance(run.record, CustomRecord):
        raise TunebookError(
            f'{run.folder}: format "merged" is for a model of transformers or mlx-lm that tb.train '
            'trained. For a diffusion model, choose "diffusers" or "comfyui"'
        )
    if base is not None and not isinstance(base, str | os.PathLike):
        raise TunebookError(f"`base` should be a folder or a name on the hub. {_BY_HAND}")
    checkpoint = run.checkpoint(step)
    config, tokenizer = (
        pretrained.path_of(run.folder, record_at(checkpoint), part)
        for part in ("config", "tokenizer")
    )
    if not config.exists():
        raise TunebookError(
            f"{run.folder}: holds no config from which to make its model again. It has one only "
            "for transformers' or mlx-lm's own classes, without peft, and on MLX only if tb.train "
            f"had the tokenizer. {_BY_HAND}"
        )
    library = frameworks.pretrained(run.record.config.backend)
    require(library.EXTRA, "A merged export", library.LIBRARY)
    readers = f"{library.LIBRARY}, with no adapter"
    with tempfile.TemporaryDirectory() as unpacked, hub.quiet(), frameworks.generators_kept():
        pretrained.unpack(config, configs := Path(unpacked))
        origin = pretrained.Origin(**json.loads((configs / pretrained.ORIGIN).read_bytes()))
        name = os.path.expanduser(base) if base else _base_of(origin)
        _earlier_files(out, name)  # which refuses a place before anything is loaded
        model = _trained_model(run, checkpoint.step, name, configs)
        with _scratch_in(out) as made:
            if library.save_merged(model, made, configs):
                tell("The weights are saved in float32, since 16 bits would round the update away.")
            _add_end_tokens(origin.end_tokens, made)
            if tokenizer.exists():
                pretrained.unpack(tokenizer, made)
            else:
                _add_published_tokenizer(name, made)
            files = [path.relative_to(made).as_posix() for path in sorted(made.rglob("*.*"))]
            card = cards.merged_card(export.without_paths(checkpoint.adapter), readers, files)
            (made / _CARD).write_bytes(card)
            _move(made, files, out, _earlier_files(out, name))
    tell(f"{out}: has step {checkpoint.step:,} of {run.folder.name}, and loads with {readers}")
    return out


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Yields a hidden folder within `out`. Meanwhile any other export to `out` waits."""
    scratch = out / f".model{atomic.PARTIAL}"
    with atomic.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with atomic.locked(out):
            shutil.rmtree(scratch, ignore_errors=True)  # of an export that was killed
            try:
                scratch.mkdir()
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)


def _base_of(origin: pretrained.Origin) -> str:
    """A folder that has gone must not be asked for on the hub, where anyone may have its name."""
    if not origin.folder:
        return origin.name
    for folder in filter(os.path.isdir, (origin.folder, origin.name)):
        return folder
    raise TunebookError(f"{origin.folder}: was this run's base model, and has gone. {_GIVE_BASE}")


def _trained_model(run: RunReader, step: int | None, name: str, configs: Path) -> Any:
    try:
        library = frameworks.pretrained(run.record.config.backend)
        model, unquantised = library.load_base(name, configs)
    except Exception as error:  # of the hub, or of the library that reads the files
        cause = str(error).strip().partition("\n")[0]
        raise TunebookError(
            f"{name}: cannot be loaded as the base of {run.folder} ({cause:.300}). {_GIVE_BASE}"
        ) from error
    advice = (
        "Give the model that it began from as `base`. If you changed or quantised that after "
        "loading it, make it so again, call `run.load_into(model)`, and save it yourself"
    )
    load_into(model, run, step, unchecked=unquantised, advice=advice)
    if unquantised:
        tell(
            "The run trained beside quantised weights, and is merged into the unquantised ones, so "
            "its outputs differ a little from those in training."
        )
    return model


def _add_end_tokens(tokens: list[int], folder: Path) -> None:
    """A base model that was given a chat template would not stop at the end of its answer."""
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    usual = json.loads((folder / _CONFIG).read_bytes()).get("eos_token_id")
    own = as_tuple(settings.get("eos_token_id", usual))
    if new := [token for token in tokens if token not in own]:
        path.write_text(json.dumps(settings | {"eos_token_id": [*own, *new]}, indent=2))


def _add_published_tokenizer(base: str, folder: Path) -> None:
    """A run that was not given one gets its base's, unless that cannot be the one that it had."""
    from transformers import AutoConfig, AutoProcessor

    try:
        trained, published = (
            getattr(config.get_text_config(), "vocab_size", None)
            for config in (
                AutoConfig.from_pretrained(each, trust_remote_code=False) for each in (folder, base)
            )
        )
        if trained != published:
            raise ValueError("the model has other tokens than its base")
        how = {} if trained else {"backend": "pil"}
        tokenizer = AutoProcessor.from_pretrained(base, trust_remote_code=False, **how)
        if pretrained.is_empty(tokenizer):
            raise ValueError("its base has none")
        files = pretrained.files_of(tokenizer)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        tell(
            f"The export has no tokenizer, since tb.train was given none ({cause:.100}). Add yours "
            "with its `save_pretrained`."
        )
        return
    for name, content in files.items():
        atomic.write(folder / name, content, sync=False)
    tell(f"tb.train was given no `tokenizer`, so the export has that of {base}, as published.")


def _earlier_files(out: Path, base: str) -> list[str]:
    """Returns the files of the merged export that is in `out`. Raises if it holds anything else
    that a loader could take for a part of the model."""
    if out.suffix.lower() in export.FILE_SUFFIXES and not out.is_dir():
        raise TunebookError(f'{out}: names a file, and format "merged" is a folder; name one')
    if out.exists() and os.path.exists(base) and out.samefile(base):
        raise TunebookError(f"{out}: is the base of this run; choose another folder")
    earlier = cards.merged_files(out)
    if earlier is None and out.is_dir() and any(not p.name.startswith(".") for p in out.iterdir()):
        raise TunebookError(
            f"{out}: holds files that are not a merged export of Tunebook's; choose another folder"
        )
    if earlier is not None and cards.is_edited(out / _CARD):
        raise TunebookError(
            f"{out / _CARD}: has been edited, and an export would replace it; choose another folder"
        )
    return earlier or []


def _move(made: Path, files: list[str], out: Path, earlier: list[str]) -> None:
    """The config goes first and comes last, so that no mix of two exports ever loads."""
    if theirs := [name for name in files if (out / name).exists() and name not in earlier]:
        raise TunebookError(f"{out / theirs[0]}: is not from an export; choose another folder")
    mode = (made / _CARD).stat().st_mode  # safetensors makes files that only their owner can read
    for name in sorted(earlier, key=lambda name: name != _CONFIG):
        (out / name).unlink(missing_ok=True)
    for name in sorted([_CARD, *files], key=lambda name: name == _CONFIG):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with (made / name).open("rb") as file:
            os.fsync(file.fileno())
        (made / name).chmod(mode)
        os.replace(made / name, out / name)
    atomic.sync_folder(out)
