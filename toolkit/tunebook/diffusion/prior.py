"""Prior preservation: class pictures, the base model's or the user's, trained with the subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunebook.config import Config
from tunebook.diffusion.inputs import Input
from tunebook.errors import TunebookError
from tunebook.media.buckets import mismatch, nearest
from tunebook.media.examples import repeated
from tunebook.media.record import FolderRecord
from tunebook.media.window import Size
from tunebook.runs import cache
from tunebook.training.task import Pixels


@dataclass(frozen=True)
class ClassPicture:
    size: Size
    seed: int
    input: Input


def class_pictures(record: FolderRecord, counts: Mapping[Size, int]) -> list[ClassPicture]:
    """Returns the class pictures to draw: at least one a bucket, in proportion to its examples.

    Their seeds do not depend on the run's, so every run with this class shares them.
    """
    config: Config = record.config
    if not config.class_prompt or config.class_data:
        return []
    drawing = record.defaults["preview_steps"], record.defaults["preview_guidance"]
    # Not in the name: a run that moves to another machine keeps the pictures that it has.
    maker = f"{config.backend} {config.device} {config.precision} {config.quantize}"
    pictures, total, passed = [], sum(counts.values()), 0
    for size, count in counts.items():
        before, after = (config.class_images * n // total for n in (passed, passed + count))
        passed += count
        for seed in range(max(after - before, 1)):
            key = cache.digest(record.model_fingerprint, config.class_prompt, drawing, size, seed)
            pictures.append(ClassPicture(size, seed, Input(f"class_{key}", _lost, maker)))
    return pictures


def own_class_pictures(record: FolderRecord, sizes: Sequence[Size]) -> dict[Size, list[int]]:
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
