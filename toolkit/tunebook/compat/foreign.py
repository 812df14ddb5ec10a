"""Reading another trainer's config file, and telling whose it is."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunebook.errors import warn
from tunebook.text import parse_json, parse_toml, read_text

KOHYA, KOHYA_GUI, AI_TOOLKIT, MFLUX = "kohya sd-scripts", "kohya_ss", "ai-toolkit", "mflux"
_KOHYA_KEYS = {"pretrained_model_name_or_path", "train_data_dir", "dataset_config"}
_KOHYA_KEYS |= {"network_module", "network_dim"}
_GUI_KEYS = {"LoRA_type", "epoch", "max_resolution", "model_list", "additional_parameters"}
# Of musubi-tuner, SimpleTuner and diffusers' scripts, which share other keys with kohya.
_OTHER_KEYS = {"dit", "data_backend_config", "instance_data_dir", "num_train_epochs", "rank"}
_OTHER_KEYS |= {"checkpointing_steps", "lora_rank"}
AI_TOOLKIT_TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer")
_MAX_BYTES = 1 << 20
_MAX_YAML_BYTES = 64 << 10  # PyYAML takes up to two seconds for this much
_MOST_KEYS = 10_000
_LONGEST_KEY = 300
_LONGEST_TEXT = 64 << 10


def foreign_trainer(values: Any) -> str | None:
    """Returns the name of the trainer whose config these parsed values look like. It is None for
    what `Config.load` reads itself, which includes mflux's older train.json."""
    if not isinstance(values, dict) or "out" in values:
        return None
    if values.keys() >= {"job", "config"} or values.get("type") in AI_TOOLKIT_TRAINERS:
        return AI_TOOLKIT
    if "training_loop" in values:
        is_older = values.keys() & {"examples", "save"}
        return MFLUX if values.keys() & {"data", "checkpoint"} and not is_older else None
    if "accelerate_launch" in values:  # the defaults of kohya_ss's own forms, and not a run
        return None
    keys = set(values).union(*(each for each in values.values() if isinstance(each, dict)))
    if keys & _OTHER_KEYS or ("datasets" in values and not is_kohyas_dataset(values)):
        return None
    if keys & _KOHYA_KEYS or "LoRA_type" in values:
        return KOHYA_GUI if values.keys() & _GUI_KEYS and "network_module" not in keys else KOHYA
    if len(values.keys() & _GUI_KEYS) > 1:
        return KOHYA_GUI
    return KOHYA if "datasets" in values else None


def is_kohyas_dataset(values: Any) -> bool:
    """Returns whether these values have datasets that all have subsets, unlike musubi-tuner's."""
    datasets = values.get("datasets") if isinstance(values, dict) else None
    if not datasets or not isinstance(datasets, list):
        return False
    return all(isinstance(each, dict) and "subsets" in each for each in datasets)


def read(file: Path) -> str:
    """Returns the text of a config, or of a file that it names. Raises ValueError."""
    return read_text(file, _MAX_BYTES, lambda doubt: warn(f"{file}: {doubt}"))


def parse(file: Path) -> Any:
    """Returns the values of a TOML, JSON or YAML file. Raises ValueError with the cause, which
    quotes no line, since one may hold a token."""
    text, suffix = read(file), file.suffix.lower()
    try:
        if suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip()[:1] == "{"):
            return parse_json(text)
        is_yaml = suffix in (".yaml", ".yml") or (
            suffix != ".toml" and re.search("(?m)^job:", text)
        )
        return _parse_yaml(text) if is_yaml else parse_toml(text)
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    if len(text) > _MAX_YAML_BYTES:
        raise ValueError(f"is larger than the limit of {_MAX_YAML_BYTES >> 10} KiB for YAML")
    try:
        # An alias is one node however often it is used, so the size is known before it is built.
        nodes, size = [yaml.compose(text, yaml.SafeLoader)], 0
        while nodes and (node := nodes.pop()) is not None:
            size += len(node.value) * (1 if node.id == "scalar" else 20)
            if size > 2 * _MAX_BYTES:
                raise ValueError("is too large once its aliases are filled in")
            if node.id == "mapping":
                seen = set()
                for key in (key for key, _ in node.value if key.id == "scalar"):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(f'line {line}: "{key.value:.60}" is given twice')
                    seen.add(key.value)
                nodes += [each for pair in node.value for each in pair]
            elif node.id == "sequence":
                nodes += node.value
        try:
            return yaml.safe_load(text)
        except (ValueError, LookupError, AttributeError):  # PyYAML's own, for `!!int x` and such
            raise ValueError("has a date or a tagged value that is not valid") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {error.problem}" if mark else "it has a control character"
        raise ValueError(f"is not valid YAML; {cause}") from None


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested values under keys such as `datasets[0].subsets[1].image_dir`."""

    def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if len(key) > _LONGEST_KEY:
            raise ValueError("is nested too deeply, or has too long a key")
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise ValueError(f"{key}: is longer than the limit of {_LONGEST_TEXT >> 10} KiB")
        if value and isinstance(value, dict):
            for name, each in value.items():
                yield from leaves(f"{key}.{name}", each)
        elif value and isinstance(value, list) and all(isinstance(v, dict) for v in value):
            for index, each in enumerate(value):
                yield from leaves(f"{key}[{index}]", each)
        else:
            yield key, value

    flat = dict(pair for key, value in values.items() for pair in leaves(f"{prefix}{key}", value))
    if len(flat) > _MOST_KEYS:
        raise ValueError(f"has more than the limit of {_MOST_KEYS:,} keys")
    return flat
