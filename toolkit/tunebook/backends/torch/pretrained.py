"""`frameworks.Pretrained` for transformers' models. That interface says what each function does."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tunebook.backends.torch import lora
from tunebook.backends.torch.mergeable import rounded_away
from tunebook.backends.weights import MOST_ROUNDED_AWAY
from tunebook.errors import TunebookError

LIBRARY, EXTRA = "transformers", "torch"
_CONFIG, _GENERATION = "config.json", "generation_config.json"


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
        losses = losses + model.config.get_text_config().router_aux_loss_coef * balance.to(losses)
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
    tokens = model.generate(
        input_ids=ids.to(model.device), attention_mask=mask.to(model.device), **how
    )
    return list(tokens[:, width:].tolist())


def config_files(model: Any) -> dict[str, bytes]:
    plain: Any = lora.unwrapped(model)
    is_published = type(plain).__module__.startswith("transformers.models.")
    if not is_published or getattr(plain, "peft_config", None):
        return {}
    config = copy.deepcopy(plain.config)
    config.architectures, config.dtype = [type(plain).__name__], plain.dtype
    content = json.loads(config.to_json_string())
    content |= {"_name_or_path": plain.name_or_path, "_commit_hash": _commit(plain.config)}
    files = {_CONFIG: json.dumps(content).encode()}
    if plain.can_generate():
        files[_GENERATION] = plain.generation_config.to_json_string().encode()
    return files


def _commit(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def load_base(name: str | None, configs: Path) -> tuple[Any, list[str]]:
    import transformers

    content = json.loads((configs / _CONFIG).read_bytes())
    own, commit = content.pop("_name_or_path"), content.pop("_commit_hash")
    was_quantised = content.pop("quantization_config", None)
    model_class = getattr(transformers, content["architectures"][0])
    config = model_class.config_class.from_dict(content)
    # Another kind of attention may be a kernel that is fetched from the hub.
    how = {"dtype": config.dtype, "attn_implementation": "eager"}
    if not (source := name or own):
        return model_class._from_config(config, **how), []
    how |= {"revision": None if name else commit, "use_safetensors": True}
    published = transformers.PreTrainedConfig.get_config_dict(source, revision=how["revision"])[0]
    if "quantization_config" in published:
        raise ValueError("its weights are quantised")
    model = model_class.from_pretrained(source, config=config, ignore_mismatched_sizes=True, **how)
    vars(model)["_published_config"] = published
    return model, [f"{layer}.weight" for layer in lora.layers(model)] if was_quantised else []


def save_merged(model: Any, folder: Path, configs: Path) -> bool:
    if is_widened := rounded_away(model) > MOST_ROUNDED_AWAY:
        model.float()
    if model.can_generate():  # the run's is copied, since transformers refuses to save some
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder)
    if (configs / _GENERATION).exists():
        (configs / _GENERATION).replace(folder / _GENERATION)
    _keep_published_keys(model, folder / _CONFIG)
    return is_widened


def _keep_published_keys(model: Any, path: Path) -> None:
    """transformers 5 writes `rope_theta` and the like under new names. mlx-lm and transformers 4
    would take their defaults in silence, so the base's keys stay unless they change a value."""
    saved, config_class = json.loads(path.read_bytes()), type(model.config)
    published = vars(model).get("_published_config", {})
    kept = {k: v for k, v in published.items() if k.startswith(("rope_", "rotary_", "partial_rot"))}
    kept |= {"torch_dtype": saved["dtype"]}

    def values(content: dict[str, Any]) -> list[Any]:
        config = config_class.from_dict(copy.deepcopy(content))
        return [getattr(config, key, None) for key in saved if not key.endswith("config")]

    theta = (saved.get("rope_parameters") or {}).get("rope_theta")
    kept |= {"rope_theta": theta} if theta else {}
    if values(kept | saved) == values(saved):
        path.write_text(json.dumps(kept | saved, indent=2, sort_keys=True))
