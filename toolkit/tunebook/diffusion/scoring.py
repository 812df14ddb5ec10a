"""`run.scores`: what each checkpoint's samples are like, by the DreamBooth paper's measures."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunebook.data import looks, similarity, words
from tunebook.data.samples import read_strip
from tunebook.diffusion import embeddings, sampling
from tunebook.diffusion.checks import preview_prompts
from tunebook.diffusion.record import DiffusionRecord, record_of
from tunebook.diffusion.views.training_pictures import MOST_PICTURES, crop_files
from tunebook.errors import (
    DamagedError,
    TunebookError,
    collected_notes,
    listed,
    require,
    tell,
    warn,
)
from tunebook.launch.progress import tracked
from tunebook.launch.sampling_process import ask, call
from tunebook.runs import cache
from tunebook.runs import scores as stored
from tunebook.runs.reader import RunReader
from tunebook.runs.scores import BySeed, Scores
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels

IMAGE_MODEL, TEXT_MODEL = looks.MODEL, "google/siglip-base-patch16-224"
# A prompt that the run never trained on shows whether the model still listens.
_PLACES = ("in the snow", "in a city street at night")
_AT_A_TIME = 8  # pictures


def score(
    run: RunReader, given: Mapping[str, Any], settings: Mapping[str, Any], progress: bool
) -> Scores:
    """Scores the steps that are not yet. `given` has `prompts`, `steps`, `seeds`, `image_model` and
    `text_model`. One that is None is as at the last scoring, or else the default."""
    record, last = sampling.diffusion_record(run), stored.read(run.folder)
    given = {key: value for key, value in given.items() if value is not None}
    choices, is_changed = _defaults(record) | last.method | given, bool(given or settings)
    settings = {**sampling.as_settings(last.method.get("look", {})), **settings}
    steps = given["steps"] if "steps" in given else [0, *(run.checkpoints() or [None])]
    axes = {"prompts": choices["prompts"], "seeds": choices["seeds"], "steps": steps}
    adapters = sampling.Adapters(run)
    request = sampling.make_request(adapters, axes, settings)
    if len(request.seeds) < 2:
        raise TunebookError("scores need at least two seeds, to tell a difference from chance")
    if choices["text_model"] and not sampling.reads_text(record):
        raise TunebookError(f"{run.config.model}: reads no text; leave out text_model")

    held_out, trained = _pictures(run, True), _pictures(run, False)
    subject = list(held_out) or _centres(trained)
    method = request.model_dump(mode="json", include={"prompts", "seeds", "look"})
    method |= {key: embeddings.name_of(choices[key]) for key in ("image_model", "text_model")}
    for key, files in (("pictures", subject), ("training_pictures", list(trained))):
        method[key] = cache.digest([file.name for file in files])
    known = stored.read(run.folder, method)
    if not (missing := [step for step in request.steps if step not in known.by_step]):
        with suppress(TunebookError):  # a folder that cannot be written can still be read
            if method != last.method:
                stored.choose(run.folder, method)
        return known
    for step in missing:
        with suppress(TunebookError):  # its samples may be drawn already; if not, it is told below
            adapters.hold([step])
    if last.by_step and not is_changed and not importlib.util.find_spec("torch"):
        warn(f"{run.folder}: the last scoring is out of date, and another needs torch")
        return last
    require("torch", "Scoring samples", "torch", "diffusers", "transformers")
    if any(request.prompts) and "prompts" not in given and not last.method:
        tell(listed("The samples are scored on these prompts:", request.prompts))
    drawing = sampling.sampler_record(run, request, settings)

    def reproduce(pictures: list[Pixels]) -> Sequence[Pixels]:
        return ask(sampling.Sampler, drawing, sampling.Sampler.reproduce, pictures)

    judge = _Judge.of(method, subject, trained, reproduce, progress)
    with collected_notes() as notes:  # each step would repeat them
        for step in tracked(missing, "Scoring checkpoints", progress):
            grid = request.model_copy(update={"steps": (step,)})
            if "steps" in given or not step or _is_whole(adapters, step):
                sampling.fill(grid, adapters, settings, progress=False)
                pictures = [partial(sampling.read_still, run, grid, cell) for cell in grid.cells]
                stored.write(run.folder, method, step, judge.scores(pictures))
    for note in dict.fromkeys(notes):
        warn(note)
    return stored.read(run.folder, method)


def _is_whole(adapters: sampling.Adapters, step: int) -> bool:
    """Warns of a checkpoint that is damaged, or that a live run had already pruned."""
    try:
        return bool(adapters.get(step))
    except TunebookError as error:
        warn(f"{error}; it is not scored")
        return False


def _defaults(record: DiffusionRecord) -> dict[str, Any]:
    if not sampling.reads_text(record):
        return {"prompts": "", "seeds": range(8), "image_model": IMAGE_MODEL, "text_model": ""}
    subject, previews = (
        record.trigger,
        record.user_config.preview_prompts and preview_prompts(record),
    )
    prompts = [prompt for prompt in previews or () if words.has_trigger(prompt, subject)]
    prompts = prompts or [record.usual_prompt, *(f"{subject} {at}".strip() for at in _PLACES)]
    models = {"image_model": IMAGE_MODEL, "text_model": TEXT_MODEL}
    return {"prompts": prompts, "seeds": range(4), **models}


def _pictures(run: RunReader, held_out: bool) -> dict[Path, int]:
    """Returns the run's own copies of its pictures as the model got them, and which example each
    is of. Of a clip, it has middle frames."""
    examples = [example for example in record_of(run).in_use if example.held_out == held_out]
    crops = sorted(
        (turn, example.digest, file, at)
        for at, (example, files) in enumerate(zip(examples, crop_files(run, examples), strict=True))
        for turn, file in enumerate(files)
    )
    return {file: at for *_, file, at in crops[:MOST_PICTURES]}


def _centres(crops: Mapping[Path, int]) -> list[Path]:
    """Returns the first crop of each example, in the same order."""
    firsts: dict[int, Path] = {}
    return [file for file, at in crops.items() if firsts.setdefault(at, file) == file]


@dataclass(frozen=True)
class _Judge:
    image_model: Path
    text_model: Path | None
    prompts: Floats  # (prompts, width), or (1, 0) with no text model
    subject: Floats  # (pictures, width)
    trained: Floats
    apart: float | None  # how far a training picture usually is from the nearest other one

    @classmethod
    def of(
        cls,
        method: Mapping[str, Any],
        subject: Sequence[Path],
        trained: Mapping[Path, int],
        reproduce: Callable[[list[Pixels]], Sequence[Pixels]],
        progress: bool,
    ) -> "_Judge":
        """Copying is judged against the training pictures as the VAE `reproduce`s them. Its faults
        would otherwise make even an exact copy look unlike its original."""
        whole = set(filter(_is_readable, dict.fromkeys([*subject, *trained])))
        subject = [file for file in subject if file in whole]
        trained = {file: at for file, at in trained.items() if file in whole}
        if not trained or not subject:
            raise TunebookError("the run's copies of its pictures, in `inputs`, are missing")
        image_model = embeddings.locate(method["image_model"])
        text_model = embeddings.locate(method["text_model"], True) if method["text_model"] else None
        prompts = np.zeros((len(method["prompts"]), 0), np.float32)
        if text_model:
            prompts = call(embeddings.of_texts, text_model, method["prompts"])
        reproduced = _embed(
            image_model, [partial(_read, file) for file in trained], progress, reproduce
        )
        centres = _centres(trained)
        apart = _usual_distance(
            reproduced[[file in centres for file in trained]], map(_read, centres)
        )
        if apart is None:
            tell("There is no copying score, which needs two training pictures that differ.")
        real = _embed(image_model, [partial(_read, file) for file in subject], progress)
        return cls(image_model, text_model, prompts, real, reproduced, apart)

    def scores(self, pictures: Sequence[Callable[[], Pixels]]) -> BySeed:
        """Takes a picture for each prompt and seed, and averages over the prompts."""
        shape = len(self.prompts), len(pictures) // len(self.prompts), -1
        samples = _embed(self.image_model, pictures).reshape(shape)
        found = {"likeness": (samples @ self.subject.T).mean(axis=2)}
        if self.apart:
            nearest = (1 - (samples @ self.trained.T).max(axis=2)).clip(0)
            # The worst prompt's, since one for a new scene would hide the copies of another.
            found["copying"] = max(self.apart / (self.apart + nearest), key=np.mean)[None]
        if self.text_model:
            seen = _embed(self.text_model, pictures).reshape(shape)
            found["prompt_match"] = np.einsum("psw,pw->ps", seen, self.prompts)
        distances = (1 - samples @ samples.transpose(0, 2, 1)).clip(0)
        found["variety"] = distances.sum(axis=2) / (shape[1] - 1)
        return {name: values.mean(axis=0).tolist() for name, values in found.items()}


def _usual_distance(vectors: Floats, pictures: Iterable[Pixels]) -> float | None:
    """Returns the median cosine distance from a picture to the nearest that is no copy of it."""
    distances = 1 - vectors @ vectors.T
    outlines = np.stack([similarity.outline(Image.fromarray(picture)) for picture in pictures])
    for at, copies in enumerate(similarity.near_duplicates(outlines)):
        distances[at, [at, *copies]] = np.inf
    nearest = distances.min(axis=1)
    return float(np.median(nearest[np.isfinite(nearest)])) if np.isfinite(nearest).any() else None


def _is_readable(file: Path) -> bool:
    try:
        return bool(_read(file).size)
    except DamagedError as error:
        warn(f"{error}; the scores leave it out")
        return False


def _read(file: Path) -> Pixels:
    picture: Pixels = read_strip(file)[0]
    return picture


def _embed(
    model: Path,
    pictures: Sequence[Callable[[], Pixels]],
    progress: bool = False,
    change: Callable[[list[Pixels]], Sequence[Pixels]] = list,
) -> Floats:
    groups = [pictures[start : start + _AT_A_TIME] for start in range(0, len(pictures), _AT_A_TIME)]
    shown = tracked(groups, "Reading the run's pictures", progress and len(groups) > 4)
    changed = (change([read() for read in some]) for some in shown)
    return np.concatenate([call(embeddings.of_pictures, model, some) for some in changed])
