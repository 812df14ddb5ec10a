"""Prior preservation: pictures of the class, the base model's or the user's, trained on beside the
subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels
from tunebook.core.settings import Settings, Size
from tunebook.data.buckets import mismatch, nearest
from tunebook.data.examples import repeated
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
    if not settings.class_prompt or settings.class_data:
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


def own_class_pictures(record: Record, sizes: Sequence[Size]) -> dict[Size, list[int]]:
    """Returns the user's class pictures for each of the subject's buckets, with their repeats.
    Each goes to the nearest shape. A bucket that gets none borrows the nearest ones."""
    shapes = {i: (record.examples[i].width, record.examples[i].height) for i in record.class_active}
    homes = {index: nearest(shape, sizes) for index, shape in shapes.items()}
    found = {}
    for size in sizes if shapes else ():
        own = [index for index in shapes if homes[index] == size]
        ranked = sorted(shapes, key=lambda index: mismatch(shapes[index], size))
        chosen = own or ranked[: max(len(shapes) // len(sizes), 1)]
        times = zip(chosen, repeated(record, chosen), strict=True)
        found[size] = [index for index, count in times for _ in range(count)]
    return found


def _lost() -> Pixels:
    raise TunebookError("a class picture in inputs/ is missing or damaged; resume to draw it again")
