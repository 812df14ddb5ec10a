"""Prior preservation: the base model's own pictures of the class, trained on beside the subject."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels
from tunebook.core.settings import Settings, Size
from tunebook.data.inputs import Input
from tunebook.store import cache
from tunebook.store.record import Record


@dataclass(frozen=True)
class ClassPicture:
    size: Size
    seed: int
    input: Input


def class_pictures(
    record: Record, settings: Settings, counts: Mapping[Size, int]
) -> list[ClassPicture]:
    """Shared among the buckets as the examples are, with at least one in each.

    Their seeds do not depend on the run's, so every run with this class shares them.
    """
    if not settings.class_prompt:
        return []
    drawing = record.defaults["preview_steps"], record.defaults["preview_guidance"]
    # Not in the name: a run that moves to another machine keeps the pictures that it has.
    maker = f"{settings.backend} {settings.device} {settings.precision} {settings.quantize}"
    pictures, total, passed = [], sum(counts.values()), 0
    for size, count in counts.items():
        before, after = (settings.class_images * n // total for n in (passed, passed + count))
        passed += count
        for seed in range(max(after - before, 1)):
            key = cache.digest(record.model_fingerprint, settings.class_prompt, drawing, size, seed)
            pictures.append(ClassPicture(size, seed, Input(f"class_{key}", _lost, maker)))
    return pictures


def _lost() -> Pixels:
    raise TunebookError("a class picture in inputs/ is missing or damaged; resume to draw it again")
