"""How well `tb.check(look=True)` flags pictures, and how its time and memory grow.

python benchmarks/look.py scale
python benchmarks/look.py accuracy DATASET   # `dataset` in a clone of google/dreambooth
"""

import os
import shutil
import sys
import tempfile
import time
import tracemalloc
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from props import pictures

import tunebook as tb
from tunebook.data import looks
from tunebook.diffusion import embeddings
from tunebook.training.task import untracked

LIMITS = np.arange(0.2, 0.96, 0.05)


def share(flags):
    return f"{np.sum(flags):,} of {len(flags):,} ({np.mean(flags):.1%})"


def accuracy(dataset):
    items = tb.check(dataset, look=True).items
    folders = sorted({Path(each.path).parent.name for each in items})
    subjects = [[each for each in items if each.path.startswith(f"{f}/")] for f in folders]
    print("All 30 subjects in one folder, flagged:", share([each.outlier for each in items]))
    print("Called blurred:", share([each.blurred for each in items]))
    print("Called copies:", [(each.path, each.copy_of) for each in items if each.copy_of])

    choosing, testing = subjects[::2], subjects[1::2]
    planted, good = (np.array([ratio for ratio, _ in own]) for own in plantings(choosing))
    fine = [x for x in LIMITS if (planted < x).mean() >= 0.95 and (good < x).mean() <= 0.03]
    print(f"Limits from {fine[0]:.2f} to {fine[-1]:.2f} meet both targets on the first half")
    print(f"Their middle is {np.median(fine):.3f}, and the limit in use is {looks.APART}")
    planted, good = ([is_flagged for _, is_flagged in own] for own in plantings(testing))
    print(f"On the other half: planted {share(planted)}, good {share(good)}")

    chance, flags = np.random.default_rng(0), []
    for size in (6, 15, 30) * 20:
        some = [chance.choice(subjects[at]) for at in chance.choice(len(subjects), size, False)]
        flags += [look.outlier for look in looks.judge(some).looks.values()]
    print("Folders with one photo of each subject, as of a style:", share(flags))

    for name, change in changes(chance).items():
        found = [flag for own in testing for flag in with_changed(own, change, name)]
        print(f"{name}: {share(found)}")


def plantings(subjects):
    """Returns, for the planted photos and for the good ones of clean folders, each one's likeness
    over its folder's median, and whether it is flagged."""

    def judged(files):
        found = list(looks.judge(files).looks.values())
        usual = np.median([look.likeness for look in found])
        return [(look.likeness / usual, look.outlier) for look in found]

    others = ((own, e) for own in subjects for other in subjects if other is not own for e in other)
    planted = [judged([*own, each])[-1] for own, each in others]
    return planted, [each for own in subjects for each in judged(own)]


def changes(chance):
    def cropped(photo):
        size = chance.uniform(0.6, 0.9, 2) * photo.size
        corner = chance.uniform(0, photo.size - size)
        return photo.crop((*corner, *(corner + size)))

    return {
        "cropped to 60-90% of each side": cropped,
        "mirrored": ImageOps.mirror,
        "red and blue swapped": lambda photo: Image.merge("RGB", photo.split()[::-1]),
        "cropped, mirrored and grey": lambda photo: ImageEnhance.Color(
            ImageOps.mirror(cropped(photo))
        ).enhance(0),
        "blurred by 2 pixels in 512": lambda photo: photo.filter(ImageFilter.GaussianBlur(2)),
    }


def with_changed(files, change, name):
    """Yields for each photo whether a changed copy is found, in a folder with it and its kin."""
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            for each in files:
                shutil.copy(each.file, folder)
            photo = ImageOps.exif_transpose(Image.open(file.file)).convert("RGB")
            photo.thumbnail((512, 512))
            change(photo).save(Path(folder, "new.jpg"), quality=85)
            new = tb.check(folder, look=True, progress=False).items[-1]
        yield new.blurred if name.startswith("blurred") else bool(new.copy_of)


def scale():
    """A one-layer DINOv2 stands in at the larger sizes, where the real one would take an hour. That
    is the harder case, since what grows faster than the embedding is not hidden by it."""
    from transformers import Dinov2Config, Dinov2Model
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    sizes = {"hidden_size": 384, "num_attention_heads": 6, "mlp_ratio": 1, "patch_size": 112}
    Dinov2Model(Dinov2Config(num_hidden_layers=1, **sizes)).save_pretrained("small")
    AutoImageProcessor.from_pretrained(looks.MODEL, backend="pil").save_pretrained("small")
    for model, counts in ((looks.MODEL, (50, 500)), (os.path.abspath("small"), (2000, 20_000))):
        os.environ["TUNEBOOK_CACHE"] = tempfile.mkdtemp(dir=".")
        embeddings.embed_files(
            tb.check(tb.sample_data("corgi")).items, model, untracked
        )  # loads it
        results = np.array([measured(model, count) for count in counts])
        for count, (first, second, memory, made) in zip(counts, results, strict=True):
            print(f"{Path(model).name}, {count:,} pictures: {first:.1f} s, again {second:.1f} s")
            print(f"  the second look held {memory / 1e6:.0f} MB and embedded {made:.0f}")
        first, second, memory = results[1, :3] / results[0, :3]
        print(
            f"  ten times the pictures: time {first:.1f}, again {second:.1f}, memory {memory:.1f}"
        )


def measured(model, count):
    os.environ["TUNEBOOK_CACHE"] = cache = tempfile.mkdtemp(dir=".")
    folder, seconds = pictures(count), []
    for _ in range(2):
        before, began = {f: f.stat().st_mtime_ns for f in Path(cache).glob("looks/*")}, time.time()
        looks._last.clear()  # as in a new process
        tb.check(folder, look=True, image_model=model, progress=False)
        seconds.append(time.time() - began)
    made = sum(before.get(f) != f.stat().st_mtime_ns for f in Path(cache).glob("looks/*"))
    looks._last.clear()
    tracemalloc.start()
    tb.check(folder, look=True, image_model=model, progress=False)
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return *seconds, memory, made


if __name__ == "__main__":
    dataset = sys.argv[2:] and Path(sys.argv[2]).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["TUNEBOOK_CACHE"] = f"{scratch}/cache"
        accuracy(dataset) if sys.argv[1:2] == ["accuracy"] else scale()
