"""A Keras model as a Ray checkpoint. All that it needs to load is in its folder's file names, so it
still loads when Ray hands it back as a plain Checkpoint."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from tunebook.errors import TunebookError, require
from tunebook.keras import loading
from tunebook.runs.atomic import writing

require("ray", "TensorflowCheckpoint", "ray", "pyarrow")
from ray import cloudpickle  # noqa: E402
from ray.train import Checkpoint  # noqa: E402

_PREPROCESSOR = "preprocessor.pkl"
Place = str | os.PathLike[str]


class TensorflowCheckpoint(Checkpoint):  # type: ignore[misc]
    """A Ray checkpoint. `from_` methods that take a model fill `path`, or a temporary folder."""

    @classmethod
    def from_model(cls, model: Any, *, preprocessor: Any = None, path: Place | None = None) -> Self:
        """Returns a checkpoint of a Keras 3 or tf-keras model, with its optimizer."""
        if not hasattr(model, "save"):
            raise TunebookError(f"from_model takes a Keras model, not {type(model).__name__}")
        return cls._filled(path, preprocessor, lambda to: model.save(str(to / loading.KERAS)))

    @classmethod
    def from_h5(
        cls, file_path: Place, *, preprocessor: Any = None, path: Place | None = None
    ) -> Self:
        """Returns a checkpoint that holds a copy of an HDF5 file."""
        source = Path(os.path.expanduser(file_path))
        loading.h5_facts(source)
        return cls._filled(path, preprocessor, lambda to: shutil.copyfile(source, to / loading.H5))

    @classmethod
    def from_saved_model(
        cls, dir_path: Place, *, preprocessor: Any = None, path: Place | None = None
    ) -> Self:
        """Returns a checkpoint that holds a copy of a SavedModel folder."""
        source = Path(os.path.expanduser(dir_path))
        if not (source / loading.SAVED_MODEL).is_file():
            raise TunebookError(f"{source}: is not a SavedModel; it has no {loading.SAVED_MODEL}")
        if path and Path(os.path.expanduser(path)).resolve().is_relative_to(source.resolve()):
            raise TunebookError(f"{path}: lies within the model that it would copy")
        return cls._filled(
            path, preprocessor, lambda to: shutil.copytree(source, to, dirs_exist_ok=True)
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Wraps the files of a plain Checkpoint, such as `result.checkpoint`."""
        if not isinstance(checkpoint, Checkpoint):
            raise TunebookError(f"from_checkpoint takes a Ray Checkpoint, not {checkpoint!r}")
        return cls(checkpoint.path, checkpoint.filesystem)

    def get_model(
        self, custom_objects: Mapping[str, Any] | None = None, *, safe_mode: bool = True
    ) -> Any:
        """Returns the model, in the Keras that saved it. A Lambda layer is Python code, and is
        refused unless `safe_mode` is False."""
        with self.as_directory() as folder:
            return loading.load(Path(folder), dict(custom_objects or {}), safe_mode)

    def get_preprocessor(self) -> Any:
        """Returns the preprocessor, or None. This unpickles a file, which can run any code: call it
        only on a checkpoint that you trust."""
        with self.as_directory() as folder:
            file = Path(folder, _PREPROCESSOR)
            if not Path(folder).is_dir():
                raise TunebookError(f"{folder}: no such checkpoint")
            try:
                return cloudpickle.loads(file.read_bytes()) if file.exists() else None
            except Exception as error:  # unpickling raises whatever the file's code does
                raise TunebookError(f"{file}: cannot be unpickled ({error!r})") from error

    @classmethod
    def _filled(cls, path: Place | None, preprocessor: Any, fill: Callable[[Path], object]) -> Self:
        folder = Path(os.path.expanduser(path or tempfile.mkdtemp(prefix="tunebook-"))).absolute()
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise TunebookError(f"{folder}: `path` should be a new or empty folder")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                fill(folder)
                if preprocessor is not None:
                    (folder / _PREPROCESSOR).write_bytes(cloudpickle.dumps(preprocessor))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        checkpoint: Self = cls.from_directory(folder)
        return checkpoint
