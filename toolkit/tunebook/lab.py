"""The notebooks and samples that come with Tunebook, and JupyterLab opened on them."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from tunebook.backends import import_bitsandbytes
from tunebook.errors import TunebookError, require, suggest
from tunebook.runs import atomic

_FIRST = "01_quickstart.ipynb"
_TRAINED = "little-flux"
# Left alone, JupyterLab asks outside servers for news, updates and extensions.
_OFFLINE = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)
# No option keeps JupyterLab from asking whether to fetch news, but a default in this folder does.
_JUPYTER_CONFIG = Path(__file__).with_name("jupyter_config")


def sample_data(name: str) -> Path:
    """Returns `data/<name>` in the working folder, and copies the sample there on first use.

    `name` is that of a dataset that comes with Tunebook; any other raises with the nearest ones.

    Example: `tb.check(tb.sample_data("corgi"))`
    """
    samples = _bundled("data")
    names = [path.name for path in _datasets()]
    if name not in names:
        raise TunebookError(f'there is no sample called "{name}"; {suggest(name, names)}')
    target = Path("data", name)
    if not target.exists():
        _copy_missing(samples, target.parent, "README.md")  # the credits
        _copy_sample(samples / name, target)
    return target


def sample_model(name: str) -> Path:
    """Returns a small pipeline in the working folder's `models`, and puts it there on first use.

    The `name` "little-flux" is a trained teaching model, which draws "a red circle on a white
    background". The others, such as "flux-dev", are stand-ins in the real one's layout, with random
    weights.

    Example: `tb.Config(model=tb.sample_model("little-flux"), data="photos", out="runs/a")`
    """
    if name == _TRAINED:
        if not (target := Path("models", name)).exists():
            _copy_sample(_bundled("data") / name, target)
        return target
    require("torch", "A stand-in model", "torch", "diffusers", "transformers")
    import_bitsandbytes()
    from tunebook.diffusion.families import stand_ins

    if name not in stand_ins.BUILDERS:
        names = [_TRAINED, *stand_ins.BUILDERS]
        raise TunebookError(f'there is no stand-in for "{name}"; {suggest(name, names)}')
    target = Path("models", f"stand-in-{name}")
    if not target.exists():
        with atomic.folder(target) as scratch:
            stand_ins.save(name, scratch)
    return target


def open_lab(folder: Path, jupyter_options: list[str]) -> NoReturn:
    """Copies the notebooks and samples into a folder, then execs JupyterLab there."""
    require("lab", "tunebook lab", "jupyterlab")
    _copy_missing(_bundled("notebooks"), folder, "*.ipynb")
    _copy_missing(_bundled("data"), folder / "data", "*")
    for sample in _datasets():
        if not (folder / "data" / sample.name).exists():  # a user may have removed a photo
            _copy_sample(sample, folder / "data" / sample.name)
    os.chdir(folder)
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{_FIRST}"]
    if os.geteuid() == 0:
        command.append("--allow-root")  # as on most rented machines
    # This environment's own kernel, even where the user has installed another called python3.
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    config_path = [os.environ.get("JUPYTER_CONFIG_PATH"), str(_JUPYTER_CONFIG)]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, config_path))
    os.execv(sys.executable, [*command, *_OFFLINE, *jupyter_options])


def _datasets() -> list[Path]:
    return [path for path in _bundled("data").iterdir() if path.is_dir() and path.name != _TRAINED]


def _bundled(name: str) -> Path:
    """Returns a bundled folder: in the package for a wheel, or at the top of a checkout."""
    package = Path(__file__).parent
    bundled = package / "bundled"
    return (bundled if bundled.exists() else package.parents[1]) / name


def _copy_sample(source: Path, target: Path) -> None:
    with atomic.folder(target) as scratch:
        _copy_missing(source, scratch, "**/*")


def _copy_missing(source: Path, target: Path, pattern: str) -> None:
    """Copies the matching files that `target` lacks, so a user's changed copy is kept."""
    for path in source.glob(pattern):
        copy = target / path.relative_to(source)
        if path.is_file() and not copy.exists():
            atomic.copy(path, copy)
