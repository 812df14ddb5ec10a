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

from tunebook import hub
from tunebook.backends.memory import advising, release
from tunebook.backends.torch.device import half_precision, repeatable
from tunebook.diffusion import parts
from tunebook.diffusion.models import INDEX, Pretrained
from tunebook.training.task import Arrays, Shapes


@dataclass(frozen=True)
class Reading:
    """How a family reads a caption."""

    encode: Callable[[Any, Any], Mapping[str, torch.Tensor]]  # (pipeline, text) -> a batch of one
    shapes: Shapes  # of what that gives, for the longest text; `text` is (tokens, width)
    tokenizer: str = "tokenizer"  # the one that reads furthest
    wrap: Callable[[Any, str], str] = lambda tokenizer, text: text  # in a chat template, say
    pipeline: str | None = None  # the class that reads it, if that is not the model's own
    # For an encoder that reads a whole text with its control: `encode` then takes the pair.
    processor: Callable[[Path], Any] | None = None
    version: int = 1  # raised when the same weights and text come to give another encoding


def identity(source: Pretrained, reading: Reading, precision: str) -> str:
    folder = source.folder
    used = parts.names(folder, "text_encoder") + parts.names(folder, "tokenizer")
    prints = [parts.fingerprint(source, part) for part in sorted(used)]
    if reading.processor:  # whose pipelines each have a template of their own
        prints += [parts.fingerprint(source, "processor"), source.index["_class_name"]]
    if reading.version > 1:
        prints.append(f"version {reading.version}")
    return repr((prints, _options(folder), reading.shapes, precision))


def encode(
    source: Pretrained,
    reading: Reading,
    device: torch.device,
    dtype: torch.dtype,
    texts: Iterable[Any],
) -> Iterator[Arrays]:
    """Encodes texts one at a time, so that an encoding's bits do not depend on the other texts."""
    cure = "close what else uses that memory, or use a model with a smaller encoder"
    if dtype == torch.float32 and half_precision(device) == "bfloat16":
        cure = 'resume with precision = "bfloat16"'
    with advising(device, "text encoder", cure):
        pipeline = source.read(_pipeline, source, reading, device, dtype)
    try:
        for text in texts:
            with torch.no_grad(), repeatable(device), advising(device, "text encoder", cure):
                encoded = reading.encode(pipeline, text)
            yield {name: value[0].float().cpu().numpy() for name, value in encoded.items()}
    finally:
        del pipeline
        release()


def lost_words(folder: Path, reading: Reading, texts: Iterable[str]) -> dict[str, str]:
    """Returns the end of each overlong text, from the start of the first word that is cut."""
    if reading.processor:
        return {}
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
    """Returns the pipeline's own settings, such as SDXL's force_zeros_for_empty_prompt."""
    index = hub.read_config(folder / INDEX)
    return {key: value for key, value in index.items() if isinstance(value, bool)}


def _pipeline(
    source: Pretrained, reading: Reading, device: torch.device, dtype: torch.dtype
) -> Any:
    """Returns the stock pipeline with only its tokenizers and text encoders loaded."""
    folder = source.folder
    with hub.quiet():
        kind = getattr(diffusers, reading.pipeline or source.index["_class_name"])
    accepted = inspect.signature(kind).parameters
    given: dict[str, Any] = {name: None for name, p in accepted.items() if p.default is p.empty}
    given |= _options(folder) | {"requires_safety_checker": False, "add_watermarker": False}
    given |= {name: parts.tokenizer(folder, name) for name in parts.names(folder, "tokenizer")}
    for name in parts.names(folder, "text_encoder"):
        given[name] = parts.load(source, name, device, dtype)
    if reading.processor:
        given["processor"] = reading.processor(folder / "processor")
    return kind(**{name: value for name, value in given.items() if name in accepted})
