"""`tb.check(folder, look=True)`: embeds each picture once, and adds what that shows to a check."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tunebook import hub
from tunebook.diffusion import embeddings
from tunebook.errors import TunebookError, require
from tunebook.launch.sampling_process import call
from tunebook.media import looks, stills
from tunebook.media.buckets import usual_sizes, words
from tunebook.media.check import Findings
from tunebook.media.data_file import DataFile
from tunebook.media.folders import Problem
from tunebook.media.window import Size
from tunebook.runs import cache
from tunebook.training.task import Arrays, Track

_AT_A_TIME = 8


def look(findings: Findings, model: str, resolution: int | Size, track: Track) -> Findings:
    usual_sizes(resolution)  # refuses a bad one
    files = [each for each in findings.items if each.size]
    if findings.items and not files:
        raise TunebookError(f"{findings.folder}: has no picture or clip to look at")
    embed(files, model, track)
    verdict = looks.judge(files, _identity(model), track)
    gains = {each.path: looks.enlargement(each, resolution) for each in files}
    at = f"resolution {resolution if isinstance(resolution, int) else words(resolution)}"
    problems = findings.problems + verdict.problems
    problems += [
        Problem(path, f"would be scaled up {gain:.1f} times at {at}", blocks_training=False)
        for path, gain in gains.items()
        if gain
    ]
    items = [
        looks.Looked(**vars(each), **vars(own), scaled_up=bool(gains[each.path]))
        if (own := verdict.looks.get(each.path))
        else each
        for each in findings.items
    ]
    problems.sort(key=lambda problem: problem.path)
    return replace(findings, items=items, problems=problems, notes=findings.notes + verdict.notes)


def embed(files: Sequence[DataFile], model: str, track: Track) -> None:
    """Puts in the cache what it lacks of these files. If it lacks nothing, no model loads."""

    def encode(given: Iterable[Any]) -> Iterator[Arrays]:
        require("torch", "Looking at pictures", "torch", "transformers")
        folder, pictures = embeddings.locate(model), iter(given)
        while some := list(islice(pictures, _AT_A_TIME)):
            vectors = call(embeddings.of_pictures, folder, list(map(np.asarray, some)))
            for picture, vector in zip(some, vectors, strict=True):
                yield {"vector": vector, **looks.measure(picture)}

    readers = (partial(stills.poster, each, looks.SIDE) for each in files)
    inputs = dict(zip(looks.entries(files, _identity(model)), readers, strict=True))
    cache.sweep()
    for _ in cache.attempts(cache.folder()):
        cache.fill(inputs, cache.Encoder(model, encode), track, "Looking at pictures")
        if all(map(Path.exists, inputs)):
            return


def _identity(model: str) -> str:
    if not os.path.isabs(model):
        return model
    return hub.fingerprint(hub.matches(Path(model), ["*.json", "model*.safetensors"]))
