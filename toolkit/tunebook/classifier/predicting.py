"""A pretrained model with a head for the classes of some data, and its loss."""

import os
from collections.abc import Mapping
from typing import Any

from tunebook import hub
from tunebook.backends.frameworks import generators_kept, seed_generators
from tunebook.classifier.reading import Labelled, folded, is_for_pictures
from tunebook.errors import TunebookError

_WHERE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def model(name: str | os.PathLike[str], data: Labelled, *, seed: int = 0, **options: Any) -> Any:
    """Returns a pretrained model of transformers, in float32, with a head for the data's classes.
    The same `seed` gives the same head, so `tb.train` finds its run again. Any `options` go to
    `from_pretrained`.

    Example: `model = tb.classifier.model("distilbert/distilbert-base-uncased", data)`
    """
    import transformers

    # This imports torch, which must be there before it can be seeded.
    from tunebook.backends.torch.pretrained import without_conversion

    if not isinstance(data, Labelled):
        raise TunebookError("`data` should be what tb.classifier.read gave, or a part of that")
    names = dict(enumerate(data.classes))
    usual = {"id2label": names, "label2id": {label: number for number, label in names.items()}}
    usual |= {"dtype": "float32", "ignore_mismatched_sizes": True, "use_safetensors": True}
    usual |= {"problem_type": "single_label_classification"}
    task = "Image" if is_for_pictures(data.tokenizer) else "Sequence"
    loader = getattr(transformers, f"AutoModelFor{task}Classification")
    with generators_kept(), hub.quiet(), without_conversion():
        seed_generators(seed)
        made, report = loader.from_pretrained(name, output_loading_info=True, **usual | options)
        drawn = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        body = f"{made.base_model_prefix}."
        if lacking := sorted(key for key in drawn if key.startswith(body) and "pooler" not in key):
            raise TunebookError(
                f"{name}: has no fitting weights for {lacking[0]}, which is no head's"
            )
        where = {key: options[key] for key in _WHERE if key in options}
        published = transformers.PreTrainedConfig.get_config_dict(name, **where)[0]
        _fit_head(made, published.get("id2label", {}), data.classes)
    if getattr(made.config, "summary_type", None) == "last":
        raise TunebookError(f"{name}: needs its texts padded on the left; write your own `collate`")
    if task == "Sequence":  # a decoder such as GPT-2 finds the end of each text by it
        made.config.get_text_config().pad_token_id = data.tokenizer.pad_token_id
    return made


def _fit_head(made: Any, published: Mapping[Any, str], classes: list[str]) -> None:
    """transformers keeps a trained head of the right size, whatever its rows stood for. They are
    put in the order of the classes if they have the same names, and otherwise drawn anew."""
    *_, head = (each for each in made.modules() if getattr(each, "out_features", 0) == len(classes))
    if not getattr(head.weight, "_is_hf_initialized", False):
        return
    rows = {folded(label): int(number) for number, label in published.items()}
    is_known = len(rows) == len(classes) and rows.keys() == set(map(folded, classes))
    for weight in head.parameters():
        if is_known:
            weight.data = weight.data[[rows[folded(label)] for label in classes]]
        else:
            weight.data.normal_(0, 0.02 if weight.ndim > 1 else 0)
        weight._is_hf_initialized = False  # so that it trains in full, beside LoRA


def loss(
    model: Any, batch: Mapping[str, Any], *, label_smoothing: float = 0
) -> tuple[Any, dict[str, Any]]:
    """The `loss` of `tb.train` for a classifier: each example's cross-entropy, and as `accuracy`
    whether the model gets it right.

    Example: `tb.train(model, data, tb.classifier.loss, targets="all-linear")`
    """
    from torch.nn.functional import cross_entropy

    labels = batch["labels"]
    logits = model(**{key: each for key, each in batch.items() if key != "labels"}).logits.float()
    losses = cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    return losses, {"accuracy": logits.argmax(1) == labels}
