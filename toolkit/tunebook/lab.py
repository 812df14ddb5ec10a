"""The notebooks and samples that come with Tunebook, and JupyterLab opened on them."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from tunebook.backends.offline import import_bitsandbytes
from tunebook.core.errors import TunebookError, require, suggest
from tunebook.store import atomic

_FIRST = "01_quickstart.ipynb"
# Left alone, JupyterLab asks outside servers for news, updates and extensions.
_OFFLINE = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def sample_data(name: str) -> Path:
    """`data/<name>` under the working folder. A bundled sample is copied there on first use."""
    samples = _bundled("data")
    names = [path.name for path in samples.iterdir() if path.is_dir()]
    if name not in names:
        raise TunebookError(f'there is no sample called "{name}"; {suggest(name, names)}')
    target = Path("data", name)
    if not target.exists():
        _copy_missing(samples, target.parent, "README.md")  # the credits
        _copy_sample(samples / name, target)
    return target


def sample_model(name: str) -> Path:
    """`models/stand-in-<name>` under the working folder: a small pipeline with random weights, in
    the real one's layout. It is made on first use."""
    require("torch", "A stand-in model", "torch", "diffusers", "transformers")
    import_bitsandbytes()
    from tunebook.models import stand_ins

    if name not in stand_ins.BUILDERS:
        raise TunebookError(
            f'there is no stand-in for "{name}"; {suggest(name, stand_ins.BUILDERS)}'
        )
    target = Path("models", f"stand-in-{name}")
    if not target.exists():
        with _whole(target) as scratch:
            stand_ins.save(name, scratch)
    return target


def open_lab(folder: Path, jupyter_options: list[str]) -> NoReturn:
    """Copy the notebooks and samples into a folder, then become JupyterLab there."""
    require("lab", "tunebook lab", "jupyterlab")
    _copy_missing(_bundled("notebooks"), folder, "*.ipynb")
    _copy_missing(_bundled("data"), folder / "data", "*")
    for sample in filter(Path.is_dir, _bundled("data").iterdir()):
        if not (folder / "data" / sample.name).exists():  # a user may have removed a photo
            _copy_sample(sample, folder / "data" / sample.name)
    os.chdir(folder)
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{_FIRST}"]
    if os.geteuid() == 0:
        command.append("--allow-root")  # as on most rented machines
    # This environment's own kernel, even where the user has installed another called python3.
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    os.execv(sys.executable, [*command, *_OFFLINE, *jupyter_options])


def _bundled(name: str) -> Path:
    """Inside the package in a wheel, and at the top of the repository in a checkout."""
    package = Path(__file__).parent
    return (
        package / "bundled" / name if (package / "bundled").exists() else package.parents[1] / name
    )


@contextmanager
def _whole(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which gets its name only once it is complete."""
    with atomic.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            yield Path(scratch, target.name)
            Path(scratch, target.name).rename(target)


def _copy_sample(source: Path, target: Path) -> None:
    with _whole(target) as scratch:
        _copy_missing(source, scratch, "**/*")


def _copy_missing(source: Path, target: Path, pattern: str) -> None:
    """Never overwrites: the user may have changed their copy."""
    for path in source.glob(pattern):
        copy = target / path.relative_to(source)
        if path.is_file() and not copy.exists():
            atomic.copy(path, copy)
