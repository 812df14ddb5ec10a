"""Text encoders, run by the stock pipeline's own `encode_prompt`."""

import bisect
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch

from tunebook.backends.memory import advising, release
from tunebook.backends.torch.device import half_precision, repeatable
from tunebook.core.protocols import Arrays, Shapes
from tunebook.models import INDEX, Pretrained, files, parts


@dataclass(frozen=True)
class Reading:
    """How a family reads a caption."""

    encode: Callable[[Any, str], Mapping[str, torch.Tensor]]  # (pipeline, text) -> a batch of one
    shapes: Shapes  # of what that gives, for one text; `text` is (tokens, width)
    tokenizer: str = "tokenizer"  # the one that reads furthest
    wrap: Callable[[Any, str], str] = lambda tokenizer, text: text  # in a chat template, say


def identity(source: Pretrained, reading: Reading, precision: str) -> str:
    folder = source.folder
    used = parts.names(folder, "text_encoder") + parts.names(folder, "tokenizer")
    prints = [parts.fingerprint(source, part) for part in sorted(used)]
    return repr((prints, _options(folder), reading.shapes, precision))


def encode(
    source: Pretrained,
    reading: Reading,
    device: torch.device,
    dtype: torch.dtype,
    texts: Iterable[str],
) -> Iterator[Arrays]:
    """One text at a time, so that its bits do not depend on which others were missing."""
    cure = "close what else uses that memory, or use a model with a smaller encoder"
    if dtype == torch.float32:
        cure = f'resume with precision = "{half_precision(device)}"'
    with advising(device, "text encoder", cure):
        pipeline = _pipeline(source, device, dtype)
    try:
        for text in texts:
            with torch.no_grad(), repeatable(device), advising(device, "text encoder", cure):
                encoded = reading.encode(pipeline, text)
            yield {name: value[0].float().cpu().numpy() for name, value in encoded.items()}
    finally:
        del pipeline
        release()


def lost_words(folder: Path, reading: Reading, texts: Iterable[str]) -> dict[str, str]:
    """The end of each text that is too long, from the start of the first word that is cut."""
    tokenizer = parts.tokenizer(folder, reading.tokenizer)
    room: int = reading.shapes["text"][0] - tokenizer.num_special_tokens_to_add()
    ending = reading.wrap(tokenizer, "\0").partition("\0")[2]

    def fits(words: str) -> bool:
        wrapped = reading.wrap(tokenizer, words).removesuffix(ending)
        return len(tokenizer.encode(wrapped, add_special_tokens=False, verbose=False)) <= room

    def rest(text: str) -> str:
        # Not every script has spaces.
        ends = [word.end() for word in re.finditer(r"\S{1,30}", text)]
        kept = bisect.bisect(ends, False, key=lambda end: not fits(text[:end]))
        return text[ends[kept - 1] if kept else 0 :].strip()

    return {text: lost for text in texts if not fits(text) and (lost := rest(text))}


def _options(folder: Path) -> dict[str, Any]:
    """The pipeline's own settings, such as SDXL's force_zeros_for_empty_prompt."""
    index = files.read_config(folder / INDEX)
    return {key: value for key, value in index.items() if isinstance(value, bool)}


def _pipeline(source: Pretrained, device: torch.device, dtype: torch.dtype) -> Any:
    """With its tokenizers and text encoders, and nothing else."""
    folder = source.folder
    with files.quiet():
        kind = getattr(diffusers, files.read_config(folder / INDEX)["_class_name"])
    accepted = inspect.signature(kind).parameters
    given: dict[str, Any] = {name: None for name, p in accepted.items() if p.default is p.empty}
    given |= _options(folder) | {"requires_safety_checker": False, "add_watermarker": False}
    given |= {name: parts.tokenizer(folder, name) for name in parts.names(folder, "tokenizer")}
    for name in parts.names(folder, "text_encoder"):
        given[name] = parts.load(source, name, device, dtype)
    return kind(**{name: value for name, value in given.items() if name in accepted})
