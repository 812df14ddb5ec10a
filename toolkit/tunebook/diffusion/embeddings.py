"""Pictures and texts as unit vectors, by models such as DINOv2 and SigLIP, and what those add to
`tb.check(folder, look=True)`. The models run on the CPU."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunebook import hub
from tunebook.data import looks, similarity
from tunebook.data.data_file import DataFile
from tunebook.errors import TunebookError, require
from tunebook.launch.sampling_process import call
from tunebook.runs import cache
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Pixels, Track

_FILES = ("*.json", "model*.safetensors", "*.model", "merges.txt")
_NEEDED = [["config.json"], ["preprocessor_config.json"], ["model*.safetensors"]]


def locate(model: str, reads_text: bool = False) -> Path:
    """Returns the folder of a model, which it downloads if it must. This loads no framework."""
    needed = [*_NEEDED, ["tokenizer_config.json"]] if reads_text else _NEEDED
    folder, _ = hub.fetch(model, None, _FILES, hub.has_one_of_each(needed))
    if not hub.has_one_of_each(_NEEDED)(folder):
        raise TunebookError(
            f"{model}: is no model that reads pictures, with its preprocessor and its weights in "
            "safetensors form"
        )
    return folder


def name_of(model: str | os.PathLike[str]) -> str:
    """Returns a hub name as it is, and a folder as an absolute path."""
    path = os.path.expanduser(model)
    return os.path.realpath(path) if os.path.isdir(path) else path


def of_pictures(folder: Path, pictures: Sequence[Pixels]) -> Floats:
    """Returns (len(pictures), width). For DINOv2, these are the class token's."""
    import torch

    model, processor = _load(folder)
    given = processor([Image.fromarray(picture) for picture in pictures], return_tensors="pt")
    with torch.no_grad():
        return _unit(getattr(model, "get_image_features", model)(**given))


def of_texts(folder: Path, texts: Sequence[str]) -> Floats:
    """Returns (len(texts), width). SigLIP was trained on texts that were padded to full length."""
    import torch
    import transformers

    model, _ = _load(folder)
    if not hasattr(model, "get_text_features"):
        raise TunebookError(f"{folder}: reads no text; give a model such as SigLIP or CLIP")
    with hub.quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    length = model.config.text_config.max_position_embeddings
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    words = tokenizer([text.lower() for text in texts], return_tensors="pt", **options).input_ids
    with torch.no_grad():
        return _unit(model.get_text_features(words))


@lru_cache(2)
def _load(folder: Path) -> tuple[Any, Any]:
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with hub.quiet():
        model = hub.load_whole(transformers.AutoModel, folder, dtype=torch.float32)
        return model, AutoImageProcessor.from_pretrained(folder, backend="pil")


def _unit(output: Any) -> Floats:
    vectors = output.pooler_output.flatten(1).numpy()
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


_AT_A_TIME = 8


def judge(files: Sequence[DataFile], model: str, track: Track) -> looks.Verdict:
    """Embeds these files, and returns what their embeddings say of them."""
    embed_files(files, model, track)
    return looks.judge(files, _identity(model), track)


def embed_files(files: Sequence[DataFile], model: str, track: Track) -> None:
    """Puts in the cache what it lacks of these files. If it lacks nothing, no model loads."""

    def encode(given: Iterable[Any]) -> Iterator[Arrays]:
        require("torch", "Looking at pictures", "torch", "transformers")
        folder, pictures = locate(model), iter(given)
        while some := list(islice(pictures, _AT_A_TIME)):
            vectors = call(of_pictures, folder, list(map(np.asarray, some)))
            for picture, vector in zip(some, vectors, strict=True):
                yield {"vector": vector, **looks.measure(picture)}

    readers = (partial(similarity.poster, file, looks.SIDE) for file in files)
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
