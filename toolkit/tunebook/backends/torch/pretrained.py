"""`frameworks.Pretrained` for transformers' models. That interface says what each function does."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tunebook.backends.torch import huggingface, lora
from tunebook.backends.torch.mergeable import rounded_away
from tunebook.backends.weights import MOST_ROUNDED_AWAY
from tunebook.errors import TunebookError

LIBRARY, EXTRA = "transformers", "torch"
_CONFIG, _GENERATION = "config.json", "generation_config.json"
_LOADING = "loading.json"  # what the config does not say of how the model was loaded
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def answer_losses(
    model: Any,
    batch: Mapping[str, Tensor],
    rows: NDArray[Any],
    columns: NDArray[Any],
    counts: NDArray[Any],
) -> tuple[Tensor, Tensor]:
    """The output layer is given only the states that count. So whatever the model does to its
    logits afterwards, such as Gemma's capping, is still done."""
    ids, is_selected = batch["input_ids"], False
    places = tuple(torch.as_tensor(each, device=ids.device) for each in (rows, columns))

    def selected(values: Tensor) -> Tensor:  # a learnt prompt puts tokens of its own first
        return values[:, -ids.shape[1] :][tuple(each.to(values.device) for each in places)]

    def select(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_selected
        is_selected = True
        return selected(inputs[0])[None], *inputs[1:]

    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise TunebookError(
            "the model gives no logits for tokens; load it with AutoModelForCausalLM"
        )
    inputs = {key: each for key, each in batch.items() if key != "labels"}
    with model.get_output_embeddings().register_forward_pre_hook(select):
        output = model(**inputs, use_cache=False)
    logits = (output.logits[0] if is_selected else selected(output.logits)).float().to(ids.device)
    wanted = batch["labels"][:, 1:][places]
    divisors = torch.as_tensor(counts, device=ids.device)

    def means(values: Tensor) -> Tensor:  # not `index_add`, whose order of sums varies on a GPU
        return values.new_zeros(ids.shape).index_put(places, values).sum(1) / divisors

    losses = means(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
    if isinstance(balance := getattr(output, "aux_loss", None), Tensor):  # of a mixture of experts
        config = model.config.get_text_config()
        share = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0))
        losses = losses + share * balance.to(losses)
    return losses, means((logits.argmax(1) == wanted).float())


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[list[int]], stops: Sequence[int], most: int
) -> list[list[int]]:
    width, filler = max(map(len, prompts)), stops[0] if stops else 0
    ids = torch.tensor([[filler] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    how: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": True}
    how |= {"max_new_tokens": most, "eos_token_id": list(stops) or None, "pad_token_id": filler}
    with ExitStack() as undo:
        # The model's own settings, such as a penalty for repeating, would fill in the rest.
        for part in (each for each in model.modules() if "generation_config" in vars(each)):
            undo.callback(setattr, part, "generation_config", part.generation_config)
            part.generation_config = type(part.generation_config)()
        tokens = model.generate(
            input_ids=ids.to(model.device), attention_mask=mask.to(model.device), **how
        )
    return list(tokens[:, width:].tolist())


@contextmanager
def without_conversion() -> Iterator[None]:
    """Asked for safetensors that a model on the hub lacks, transformers would have a service there
    convert it, and open a pull request."""
    before, os.environ[_NO_CONVERSION] = os.environ.get(_NO_CONVERSION), "1"
    try:
        yield
    finally:
        del os.environ[_NO_CONVERSION]
        os.environ.update({} if before is None else {_NO_CONVERSION: before})


def config_files(model: Any) -> dict[str, bytes]:
    plain: Any = lora.unwrapped(model)
    is_published = type(plain).__module__.startswith("transformers.models.")
    if not (is_published and hasattr(plain, "save_pretrained")) or hasattr(plain, "peft_config"):
        return {}
    config = copy.deepcopy(plain.config)
    config.architectures, config.dtype = [type(plain).__name__], plain.dtype
    files = {_CONFIG: config.to_json_string().encode()}
    if plain.can_generate():
        files[_GENERATION] = plain.generation_config.to_json_string().encode()
    cached = huggingface.find_file(plain.name_or_path, _CONFIG) if plain.name_or_path else None
    is_from_hub = cached and cached.parents[1].name == "snapshots"
    wide = (name for name, each in plain.named_parameters() if each.dtype == torch.float32)
    loading = {
        "commits": {plain.name_or_path: cached.parent.name} if cached and is_from_hub else {},
        "float32": list(wide) if plain.dtype != torch.float32 else [],
    }
    return files | {_LOADING: json.dumps(loading).encode()}


def load_base(name: str, configs: Path) -> tuple[Any, list[str]]:
    import transformers

    content, loading = (json.loads((configs / each).read_bytes()) for each in (_CONFIG, _LOADING))
    was_quantised = content.pop("quantization_config", None)
    content.pop("transformers_weights", None)  # which may name a pickle
    (configs / _CONFIG).write_text(json.dumps(content))
    model_class = getattr(transformers, content["architectures"][0])
    config = model_class.config_class.from_json_file(configs / _CONFIG)
    # Another kind of attention may be a kernel that is fetched from the hub.
    how = {"dtype": config.dtype, "attn_implementation": "eager"}
    if name:
        revision = loading["commits"].get(name)
        published = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]
        if "quantization_config" in published:
            raise ValueError("its weights are quantised")
        how |= {"revision": revision, "use_safetensors": True, "ignore_mismatched_sizes": True}
        with without_conversion():
            model = model_class.from_pretrained(name, config=config, **how)
        vars(model)["_published_config"] = published
    else:
        model = model_class._from_config(config, **how)
    dtypes = {key: each.dtype for key, each in model.named_parameters()}
    if any(dtypes.get(key, torch.float32) != torch.float32 for key in loading["float32"]):
        model.float()  # or what was trained in those would be rounded
    return model, [f"{layer}.weight" for layer in lora.layers(model)] if was_quantised else []


def save_merged(model: Any, folder: Path, configs: Path) -> bool:
    if is_widened := rounded_away(model) > MOST_ROUNDED_AWAY:
        model.float()
    if model.can_generate():  # the run's is copied, since transformers refuses to save some
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder)
    if (configs / _GENERATION).exists():
        (configs / _GENERATION).replace(folder / _GENERATION)

    saved = json.loads((folder / _CONFIG).read_bytes())
    both = _with_earlier_names(saved, vars(model).get("_published_config", {}))
    (configs / _CONFIG).write_text(json.dumps(both, indent=2, sort_keys=True))
    read = type(model.config).from_json_file
    with suppress(KeyError, TypeError, ValueError):  # a config that takes no such keys
        plain, now = (read(each / _CONFIG).to_dict() for each in (folder, configs))
        if _holds(now, plain):
            (configs / _CONFIG).replace(folder / _CONFIG)
    return is_widened


def _with_earlier_names(saved: dict[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps `rope_theta` and the like in `rope_parameters`. mlx-lm and
    transformers 4 would take their defaults in silence, so a config gets both."""
    earlier = {k: v for k, v in published.items() if k.startswith(("rope_", "rotary_", "partial_"))}
    earlier |= {"torch_dtype": saved["dtype"]} if "dtype" in saved else {}
    by_kind = saved.get("rope_parameters") or {}
    rope = dict(by_kind.get("full_attention", by_kind) or {})
    earlier |= {
        key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope
    }
    if "rope_type" in rope:
        earlier["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if local := by_kind.get("sliding_attention"):
        earlier["rope_local_base_freq"] = local.get("rope_theta")
    if inner := saved.get("text_config"):
        saved = saved | {
            "text_config": _with_earlier_names(inner, published.get("text_config", {}))
        }
    return earlier | saved


def _holds(whole: Any, part: Any) -> bool:
    """Returns whether one config has every value of another."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(_holds(whole.get(key), value) for key, value in part.items())
    return bool(whole == part)
