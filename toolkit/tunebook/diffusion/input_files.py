"""The names and paths of a run's inputs: its pictures and clips as the model gets them."""

import re
from collections import defaultdict
from pathlib import Path

from tunebook.media.record import FolderRecord
from tunebook.media.window import Size, Window
from tunebook.runs.record import INPUTS

_WINDOW = re.compile(r"_(\d+)f_([\d.]+)fps_from(\d+)$")
_INPUT = re.compile(
    rf"([0-9a-f]{{32}})_(\d+)(?:x(\d+))?(?:_at(\d+))?(_mirrored)?({_WINDOW.pattern})?"
)
Crop = tuple[Size, float, bool, Window | None]


def input_name(
    digest: str, size: Size, place: float = 0.5, flip: bool = False, window: Window | None = None
) -> str:
    """Names a file's content, scaled to `size` and cropped at `place` along its spare side."""
    shape = str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
    crop = "" if place == 0.5 else f"_at{place * 100:.0f}"
    when = f"_{window.frames}f_{window.fps}fps_from{window.first}" if window else ""
    return f"{digest[:32]}_{shape}{crop}{'_mirrored' if flip else ''}{when}"


def window_of(name: str) -> Window | None:
    found = _WINDOW.search(name)
    return Window(int(found[3]), int(found[1]), float(found[2])) if found else None


def crops(folder: Path) -> dict[str, list[Crop]]:
    """Returns how each input in a run was made, by the first 32 characters of its file's digest.
    The most central and the earliest come first."""
    found = defaultdict(list)
    for path in sorted((folder / INPUTS).glob("*.png")):
        if name := _INPUT.fullmatch(path.stem):
            size = int(name[2]), int(name[3] or name[2])
            place = int(name[4] or 50) / 100
            found[name[1]].append((size, place, bool(name[5]), window_of(path.stem)))
    return {
        digest: sorted(
            own, key=lambda crop: (crop[2], abs(crop[1] - 0.5), (crop[3] and crop[3].first) or 0)
        )
        for digest, own in found.items()
    }


def input_path(folder: Path, name: str) -> Path:
    """Returns the file of a picture, or of a clip's middle frame."""
    return folder / INPUTS / f"{name}.png"


def movie_path(folder: Path, name: str) -> Path:
    return folder / INPUTS / f"{name}.mp4"


def latent_path(folder: Path, name: str, record: FolderRecord) -> Path:
    # A run that failed before its first step may be taken over by another model.
    return folder / INPUTS / f"{name}.{(record.model_fingerprint or '')[:8]}.safetensors"
