"""An adapter's layers on the text encoders, and `clip_skip`.

CLIP encoders that train are part of the denoiser's module, under their names in the pipeline, and
each pass encodes its captions afresh. Any other layers go on an encoder only while it fills the
cache, so that no encoder is in memory during a step.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from tunebook.adapters.names import TEXT_ENCODER
from tunebook.backends.torch import lora, tensors
from tunebook.diffusion import parts
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Family
from tunebook.diffusion.latent import Clip, TextToImage
from tunebook.errors import TunebookError
from tunebook.runs.cache import digest_of_layers
from tunebook.training.task import Arrays, Shapes, State

_TOKENS = "tokens_of_"  # in a batch, before an encoder's name


def layers(family: Family) -> Shapes:
    """Returns the layers of every text encoder, under the names that they have in an adapter."""
    if not isinstance(family, TextToImage):
        return {}
    names = parts.names(family.source.folder, TEXT_ENCODER)
    skeletons = {name: parts.named_as_in_files(_skeleton(family, name)) for name in names}
    return lora.layers(nn.ModuleDict(skeletons))


def for_run(family: Family, config: DiffusionConfig, fixed: State) -> tuple[Family, Family]:
    """Returns the family as the config reads its text: with no layers on its text encoders, and
    with the `fixed` ones and any CLIP that trains."""
    if not isinstance(family, TextToImage):
        return family, family
    base = _with_clip_skip(family, config)
    is_live = config.text_encoder_learning_rate and base.clip
    return base, _with_fixed_layers(_with_live_clip(base) if is_live else base, fixed)


def _skeleton(family: TextToImage, part: str) -> Any:
    return family.source.read(parts.skeleton, family.source.folder, part)


def _with_clip_skip(family: TextToImage, config: DiffusionConfig) -> TextToImage:
    """Returns the family with its text read at the config's layer of CLIP."""
    skip = config.clip_skip
    if not skip:
        return family
    if not family.clip or not family.clip.skip:
        raise TunebookError(f"{config.model}: is not SD or SDXL, so clip_skip does not apply")
    depth = min(_skeleton(family, part).config.num_hidden_layers for part in family.clip.parts)
    if not family.clip.skip <= skip <= depth:
        raise TunebookError(
            f"{config.model}: clip_skip counts CLIP's layers from the last, and here goes from "
            f"{family.clip.skip}, which is the model's own, to {depth}"
        )
    if skip == family.clip.skip:
        return family
    clip, spec = replace(family.clip, skip=skip), family.text_encoder
    tokenize = _tokenizer(family)

    def encode(pipeline: Any, text: str) -> Mapping[str, torch.Tensor]:
        encoders = [getattr(pipeline, part) for part in clip.parts]
        tokens = {k: torch.from_numpy(v)[None] for k, v in tokenize(text).items()}
        return _encoded(clip, encoders, {**spec.encode(pipeline, text), **tokens})

    spec_with_skip = replace(spec, encode=encode, variant=(*spec.variant, f"clip_skip {skip}"))
    return replace(family, clip=clip, text_encoder=spec_with_skip)


def _with_fixed_layers(family: TextToImage, fixed: State) -> TextToImage:
    """Returns the family with these layers on its text encoders whenever they fill the cache."""
    if not fixed.alphas:
        return family
    spec = family.text_encoder

    def prepare(pipeline: Any) -> None:
        names = {layer.partition(".")[0] for layer in fixed.alphas}
        encoders = nn.ModuleDict({k: parts.named_as_in_files(getattr(pipeline, k)) for k in names})
        lora.attach(encoders, fixed)
        tensors.load(encoders, fixed.buffers)

    return replace(
        family,
        text_encoder=replace(
            spec, prepare=prepare, variant=(*spec.variant, digest_of_layers(fixed))
        ),
    )


def _with_live_clip(family: TextToImage) -> TextToImage:
    """Returns the family with its CLIP encoders in the model that is trained."""
    clip = family.clip
    assert clip

    def predict(model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
        encoders = [parts.callable_of(getattr(model, part)) for part in clip.parts]
        return family.predict(model, _encoded(clip, encoders, batch))

    spec = replace(family.text_encoder, tokenize=_tokenizer(family))
    return replace(family, predict=predict, text_encoder=spec, live_parts=clip.parts)


def _encoded(clip: Clip, encoders: list[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a batch with what CLIP now makes of its tokens, in place of the cached encoding."""
    pairs = zip(encoders, clip.parts, strict=True)
    tokens = [given[_TOKENS + part].long().to(encoder.device) for encoder, part in pairs]
    found = {name: value for name, value in given.items() if not name.startswith(_TOKENS)}
    for name, value in clip.encode(encoders, tokens, clip.skip).items():
        # SDXL's pipeline gives zeros for no caption, whatever its encoders would.
        has_text = given[name].flatten(1).any(1).to(value.device)
        found[name] = value * has_text.view(-1, *[1] * (value.ndim - 1))
    return found


def _tokenizer(family: TextToImage) -> Callable[[str], Arrays]:
    """Returns a function that gives a text's tokens for each CLIP encoder, padded to its length."""
    assert family.clip
    source, names = family.source, family.clip.parts
    load = cache(partial(source.read, parts.tokenizer, source.folder))

    @lru_cache(1 << 14)
    def tokenize(text: str) -> Arrays:
        tokenizers = {part: load(part.replace("text_encoder", "tokenizer")) for part in names}
        return {
            _TOKENS + part: np.array(each(text, padding="max_length", truncation=True).input_ids)
            for part, each in tokenizers.items()
        }

    return tokenize
