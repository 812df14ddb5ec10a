"""Comparing a transformers model with the files that its name stands for.

Nothing on a weight tells that it was edited in place, as a merged adapter's are, so its values are
compared. The files are mapped and never loaded, and nothing is downloaded.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor

_FILE = "model.safetensors"  # pytorch_model.bin is a pickle, and so is not read
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # any other is quantised
_BLOCK = re.compile(r".*?\.\d+\.|")
_CHUNK = 1 << 20  # values that are converted at a time


def differing(model: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of those of the model's tensors that have other values in its files. One
    that is quantised, or that the files on this machine lack, is taken to be the same."""
    files = _published(model.name_or_path)
    # The files may have a block's weights fused or split, which takes a copy of the block to redo.
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if files and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in _PLAIN:
            blocks[_BLOCK.findall(name)[0]][name] = tensor
    prefix, found = f"{model.base_model_prefix}.", []
    for block in blocks.values():
        saved = _as_saved(model, block)
        changed, only_renamed = set(), set(saved.values()) & set(block.values())
        for key, tensor in saved.items():
            keys = (key, key.removeprefix(prefix), prefix + key)
            published = next((files[each] for each in keys if each in files), None)
            if published is not None and _differs(tensor, published):
                changed.add(tensor)
        if changed - only_renamed:
            changed |= set(block.values()) - only_renamed
        found += [name for name, tensor in block.items() if tensor in changed]
    return found


@torch.no_grad()
def _as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors with the names and the layout that they have in the model's files."""
    from transformers.core_model_loading import revert_weight_conversion

    try:
        return dict(revert_weight_conversion(model, tensors))
    except Exception:  # a conversion that has no inverse, or that needs a weight left out here
        return tensors


def _differs(tensor: Tensor, published: Tensor) -> bool:
    """A model that was loaded in 16 bits and then widened still counts as the published one."""
    if published.shape != tensor.shape or published.dtype not in _PLAIN:
        return False
    ours, theirs = (each.detach().reshape(-1).split(_CHUNK) for each in (tensor, published))
    return not any(
        all(
            torch.equal(part, other.to(part.device).to(loaded_as).to(part.dtype))
            for part, other in zip(ours, theirs, strict=True)
        )
        for loaded_as in (tensor.dtype, torch.bfloat16, torch.float16)
    )


def _published(name: str) -> dict[str, Tensor]:
    """Returns the tensors in a local folder, or in the Hugging Face cache."""
    try:
        if path := _find(name, _FILE):
            return load_file(path)
        if index := _find(name, f"{_FILE}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return {k: v for each in shards for k, v in load_file(index.parent / each).items()}
    except Exception:  # each reader has its own errors, and a file that none can read tells nothing
        return {}
    return {}


def _find(name: str, file: str) -> Path | None:
    path = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
    return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None
