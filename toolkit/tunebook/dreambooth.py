"""mflux's DreamBooth interface, over the same engine as `tunebook train`.

Like that command, it prints its warnings.
"""

import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tunebook import api
from tunebook.config import Config
from tunebook.diffusion import models
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError, printed_warnings
from tunebook.resuming import find_origin, place
from tunebook.run import Run

__all__ = ["DreamBooth", "DreamBoothInitializer", "ZipUtil"]
_Path = str | os.PathLike[str]
_Loaded = TypeVar("_Loaded")


class DreamBoothInitializer:
    """Reads what `DreamBooth.train` needs from a config file or a checkpoint."""

    @staticmethod
    def initialize(
        config_path: _Path | None = None, checkpoint_path: _Path | None = None
    ) -> tuple[Pretrained, Config, Path, Path | None]:
        """Returns the arguments of `DreamBooth.train`: the model's files, the Config, the file that
        it came from, and the checkpoint to go on from. It changes no run.

        Give `config_path` to start a run, or `checkpoint_path` to go on with one.
        """
        if (config_path is None) == (checkpoint_path is None):
            raise TunebookError("give either config_path or checkpoint_path")
        source = place(config_path or checkpoint_path or "")
        with printed_warnings():
            if checkpoint_path is None:
                config = Config.load(source)
                return models.of(config), config, source, None
            config, _, checkpoint = find_origin(source, {})
        known = checkpoint.record if checkpoint else None
        found = models.of(config, known if isinstance(known, DiffusionRecord) else None)
        return found, config, source, source


class DreamBooth:
    """Trains a run.

    Example: `DreamBooth.train(*DreamBoothInitializer.initialize("train.json"))`
    """

    @staticmethod
    def train(
        flux: Pretrained,
        runtime_config: Config,
        training_spec: Path,
        training_state: Path | None,
    ) -> Run:
        """Trains what `initialize` returned. The Config and the checkpoint decide everything."""
        with printed_warnings():
            if training_state is None:
                return api.fit(runtime_config)
            return api.resume(training_state, **dict(runtime_config))


class ZipUtil:
    """Reads one file of a checkpoint.

    Example: `ZipUtil.unzip(checkpoint, "0000100_adapter.safetensors", load_file)`
    """

    @staticmethod
    def unzip(zip_path: _Path, filename: str, loader: Callable[[str], _Loaded]) -> _Loaded:
        """Returns what `loader` makes of a zip member, given as a temporary file of that name."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                with zipfile.ZipFile(os.path.expanduser(zip_path)) as archive:
                    if filename not in archive.namelist():
                        held = ", ".join(archive.namelist())
                        raise TunebookError(f"{zip_path}: has no {filename}; it holds {held}")
                    member = archive.extract(filename, folder)
            except (OSError, zipfile.BadZipFile) as error:
                raise TunebookError(f"{zip_path}: cannot be read ({error})") from error
            return loader(member)
