"""The export with format "merged": a plain model with its tokenizer, which needs neither Tunebook
nor peft. The base is loaded afresh, so it works after a restart and on another machine."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tunebook import hub
from tunebook.backends import frameworks
from tunebook.custom import pretrained
from tunebook.custom.loading import load_into
from tunebook.custom.record import CustomRecord
from tunebook.errors import TunebookError, require, tell
from tunebook.runs import atomic, export
from tunebook.runs.reader import RunReader, Step

_CARD, _CONFIG = "README.md", "config.json"
_BY_HAND = "Give your model the weights with `run.load_into(model)`, and save that"


def export_merged(run: RunReader, out: Path, step: Step, base: object = None) -> Path:
    """Writes the model into the folder `out`. It replaces an earlier merged export, and no other
    file. `base` is where the base model is, if the run's own name for it does not hold here."""
    record = run.record
    if not isinstance(record, CustomRecord):
        raise TunebookError(
            f'{run.folder}: format "merged" is for a model of transformers or mlx-lm that tb.train '
            'trained. For a diffusion model, choose "diffusers" or "comfyui"'
        )
    if not (run.folder / pretrained.CONFIG).exists():
        raise TunebookError(
            f"{run.folder}: holds no config from which to make its model again. It has one only "
            f"if that was transformers' or mlx-lm's own class, without peft. {_BY_HAND}"
        )
    if base is not None and not isinstance(base, str | os.PathLike):
        raise TunebookError(f"`base` should be a folder or a name on the hub. {_BY_HAND}")
    name = os.path.expanduser(base) if base else record.user_config.model
    earlier, adapter = _earlier_files(out, name), run.adapter(step)
    library = frameworks.pretrained(record.config.backend)
    require(library.EXTRA, "A merged export", library.LIBRARY)
    with atomic.writing(out), hub.quiet(), frameworks.generators_kept():
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(atomic.PARTIAL, f".{out.name}.", out.parent) as scratch:
            configs, made = Path(scratch, "configs"), Path(scratch, "model")
            pretrained.unpack(run.folder / pretrained.CONFIG, configs)
            model = _trained_model(run, adapter.step, name, configs, is_other_base=bool(base))
            if library.save_merged(model, made, configs):
                tell("The weights are saved in float32, since 16 bits would round the update away.")
            _add_tokenizer(run, name, made)
            files = [path.relative_to(made).as_posix() for path in sorted(made.rglob("*.*"))]
            readers = f"{library.LIBRARY}, with no adapter"
            (made / _CARD).write_bytes(export.merged_card(adapter, readers, files))
            _move(made, files, out, earlier)
    tell(f"{out}: loads with {readers}")
    return out


def _trained_model(
    run: RunReader, step: int | None, name: str, configs: Path, is_other_base: bool
) -> Any:
    backend = run.record.config.backend
    try:
        given = name if is_other_base or backend == "mlx" else None
        model, unquantised = frameworks.pretrained(backend).load_base(given, configs)
    except Exception as error:  # of the hub, or of the library that reads the files
        cause = str(error).strip().partition("\n")[0]
        raise TunebookError(
            f"{name}: cannot be loaded as the base of {run.folder} ({cause:.300}). Give the "
            "model's folder or its name on the hub as `base`"
        ) from error
    advice = f"Give the model that it began from as `base`. Or: {_BY_HAND}"
    load_into(model, run, step, unchecked=unquantised, advice=advice)
    if unquantised:
        tell(
            "The run trained beside quantised weights, and is merged into the unquantised ones, so "
            "its outputs differ a little from those in training."
        )
    return model


def _add_tokenizer(run: RunReader, base: str, folder: Path) -> None:
    """A run that was not given one gets its base's, unless that cannot be the one that it had."""
    if (run.folder / pretrained.TOKENIZER).exists():
        pretrained.unpack(run.folder / pretrained.TOKENIZER, folder)
        return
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
        files = pretrained.files_of(
            AutoProcessor.from_pretrained(base, trust_remote_code=False, backend="pil")
        )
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
    earlier = export.merged_files(out)
    if earlier is None and out.is_dir() and any(not p.name.startswith(".") for p in out.iterdir()):
        raise TunebookError(
            f"{out}: holds files that are not a merged export of Tunebook's; choose another folder"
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
        shutil.move(made / name, out / name)
    atomic.sync_folder(out)
