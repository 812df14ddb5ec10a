"""Loading a saved model with the Keras that wrote it, and with none of the Python code in it."""

import importlib
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError, require

KERAS, H5, SAVED_MODEL = "model.keras", "model.h5", "saved_model.pb"
# How each format marks a function that is stored as bytecode. Keras checks only some of them.
_BYTECODE = re.compile(r'"class_name":\s*"__lambda__"|"\w*(?:type|function)":\s*"lambda"')


def load(folder: Path, custom_objects: dict[str, Any], safe_mode: bool) -> Any:
    if (file := folder / KERAS).exists():
        version, config = _archive_facts(file)
    elif (file := folder / H5).exists():
        version, config = h5_facts(file)
    elif (folder / SAVED_MODEL).exists():
        file, facts = folder, folder / "keras_metadata.pb"
        # Keras 3 exports a graph alone.
        version, config = ("2", facts.read_text("latin-1")) if facts.exists() else ("", "")
    else:
        raise TunebookError(f"{folder}: holds no {KERAS}, {H5} or {SAVED_MODEL}")
    if safe_mode and _BYTECODE.search(config):
        raise TunebookError(
            f"{file}: has a Lambda layer or function, which is Python code; if you trust it, pass "
            "safe_mode=False"
        )
    name = {"2": "tf_keras", "": "tensorflow"}.get(version[:1], "keras")
    require("keras", f"Loading {file}", name)
    library = importlib.import_module(name)
    try:
        if name == "tensorflow":
            return library.saved_model.load(str(file))
        # Keras 3 cannot read back the losses that it writes into HDF5.
        options = {"compile": False} if name == "keras" and file.name == H5 else {}
        return library.models.load_model(str(file), custom_objects, safe_mode=safe_mode, **options)
    except Exception as error:  # Keras raises many types, according to what is missing
        cause = str(error).strip().rpartition("Exception encountered: ")[2]
        raise TunebookError(
            f"{file}: cannot be loaded. If it has layers, losses or metrics of your own, give them "
            f"in custom_objects ({cause:.600})"
        ) from error


def _archive_facts(file: Path) -> tuple[str, str]:
    try:
        with zipfile.ZipFile(file) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return str(version), json.dumps(json.loads(archive.read("config.json")))
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise TunebookError(f"{file}: cut short, damaged or not a Keras model ({error})") from error


def h5_facts(file: Path) -> tuple[str, str]:
    """Returns the Keras version that wrote an HDF5 file, and the JSON that describes its model."""
    require("keras", "An HDF5 model", "h5py")
    import h5py

    try:
        with h5py.File(file, "r") as opened:
            facts = {k: v.decode() if isinstance(v, bytes) else v for k, v in opened.attrs.items()}
        parts = [json.loads(facts["model_config"]), json.loads(facts.get("training_config", "{}"))]
        return str(facts.get("keras_version", "2")), json.dumps(parts)
    except KeyError:
        raise TunebookError(f"{file}: holds weights alone; save it with model.save") from None
    except (OSError, ValueError) as error:
        raise TunebookError(f"{file}: missing, damaged or not an HDF5 model ({error})") from error
