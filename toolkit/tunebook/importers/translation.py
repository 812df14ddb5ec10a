"""Reading another trainer's config, and tracking what becomes of each of its keys."""

import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.errors import warn
from tunebook.text import parse_json, parse_toml, read_text
from tunebook.values import MAX_CONFIG_BYTES

KOHYA, KOHYA_GUI, AI_TOOLKIT, MFLUX = "kohya sd-scripts", "kohya_ss", "ai-toolkit", "mflux"
_KOHYA_KEYS = {"pretrained_model_name_or_path", "train_data_dir", "dataset_config"}
_KOHYA_KEYS |= {"network_module", "network_dim"}
_GUI_KEYS = {"LoRA_type", "epoch", "max_resolution", "model_list", "additional_parameters"}
# Of musubi-tuner, SimpleTuner and diffusers' scripts, which share other keys with kohya.
_OTHER_KEYS = {"dit", "data_backend_config", "instance_data_dir", "num_train_epochs", "rank"}
_OTHER_KEYS |= {"checkpointing_steps", "lora_rank"}
AI_TOOLKIT_TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer")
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
    keys = set(values).union(*(section for section in values.values() if isinstance(section, dict)))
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
    return all(isinstance(dataset, dict) and "subsets" in dataset for dataset in datasets)


def read_config_text(file: Path) -> str:
    """Returns the text of a config, or of a file that it names. Raises ValueError."""
    return read_text(file, MAX_CONFIG_BYTES, lambda doubt: warn(f"{file}: {doubt}"))


def parse_config(file: Path) -> Any:
    """Returns the values of a TOML, JSON or YAML file. Raises ValueError with the cause, which
    quotes no line, since one may hold a token."""
    text, suffix = read_config_text(file), file.suffix.lower()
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
            if size > 2 * MAX_CONFIG_BYTES:
                raise ValueError("is too large once its aliases are filled in")
            if node.id == "mapping":
                seen = set()
                for key in (key for key, _ in node.value if key.id == "scalar"):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(f'line {line}: "{key.value:.60}" is given twice')
                    seen.add(key.value)
                nodes += [child for pair in node.value for child in pair]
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
            for name, child in value.items():
                yield from leaves(f"{key}.{name}", child)
        elif value and isinstance(value, list) and all(isinstance(v, dict) for v in value):
            for index, child in enumerate(value):
                yield from leaves(f"{key}[{index}]", child)
        else:
            yield key, value

    flat = dict(pair for key, value in values.items() for pair in leaves(f"{prefix}{key}", value))
    if len(flat) > _MOST_KEYS:
        raise ValueError(f"has more than the limit of {_MOST_KEYS:,} keys")
    return flat


CARRIED, TRANSLATED, UNSUPPORTED, IDLE = "carried over", "translated", "unsupported", "no effect"
OFF = "turned off, empty, or not used with these settings"
UNKNOWN = UNSUPPORTED, "not known to the importer, and left out"
_ELSEWHERE = re.compile(r"[A-Za-z]:/|\w+://|.*\$\{")  # a Windows drive, an address, a variable


@dataclass
class Translation:
    """A draft of our config, with what has become of each key of theirs so far.

    Its methods raise ValueError, with the key, for a value of the wrong type.
    """

    file: Path
    theirs: dict[str, Any]  # by dotted key
    # Returns the examples in one pass over "data" or "class_data", or None if it cannot be read.
    count_examples: Callable[["Translation", str], int | None]
    values: dict[str, Any] = field(default_factory=dict)  # Config's
    sources: dict[str, list[str]] = field(default_factory=dict)  # their keys behind each of ours
    fates: dict[str, tuple[str, str]] = field(default_factory=dict)  # a fate, and what it means
    twins: dict[str, str] = field(default_factory=dict)  # keys that share another's fate
    notes: list[str] = field(default_factory=list)
    blocking: list[str] = field(default_factory=list)  # the data's problems that stop training
    to_fill: dict[str, str] = field(default_factory=dict)
    relative: set[Path] = field(default_factory=set)  # the paths that they gave as relative ones
    base: Path | None = None  # the folder in which the first of those was found

    def get(self, key: str, default: Any = None) -> Any:
        value = self.theirs.get(key)
        return default if value is None or value == "" else value

    def text(self, key: str, default: str = "") -> str:
        if isinstance(value := self.get(key, default), list | dict):
            raise ValueError(f"{key}: should be text")
        return str(value).strip()

    def number(self, key: str, default: float = 0) -> Any:
        """Returns an int if the number is whole. A GUI's "4" and YAML's 1e-4 arrive as text."""
        if (number := as_number(self.get(key, default))) is None:
            raise ValueError(f"{key}: should be a number")
        return number

    def count(self, key: str, default: int = 1) -> int:
        """Returns a whole number from 1 up; 0 stands for the default."""
        if not isinstance(number := self.number(key) or default, int) or number < 1:
            raise ValueError(f"{key}: should be a whole number above 0")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        word = str(self.get(key, default)).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ValueError(f"{key}: should be true or false")
        return word in ("true", "1")

    def path(self, key: str, base: Path | None = None) -> Path | None:
        """Returns None for an empty path, or one that cannot be on this machine.

        Most trainers start a path from their working folder, which no config records. So it is
        sought from this one, then from the config's folder and the two above that.
        """
        text = os.path.expanduser(self.text(key).strip('"').replace("\\", "/"))
        if not text or _ELSEWHERE.match(text):
            return None
        if os.path.isabs(text):
            return Path(os.path.normpath(text))
        if base is None:
            bases = [self.base or Path.cwd(), Path.cwd(), *self.file.parents[:3]]
            found = next((folder for folder in bases if os.path.exists(folder / text)), None)
            base, self.base = found or bases[0], self.base or found
        self.relative.add(path := Path(os.path.realpath(base / text)))
        return path

    def mark(self, fate: str, meaning: str, *keys: str) -> None:
        """Records the fate of those of these keys that their config has."""
        self.fates |= {key: (fate, meaning) for key in keys if key in self.theirs}

    def put(self, ours: str, value: Any, *keys: str, why: str = "") -> None:
        """Sets one of our keys from some of theirs. With a `why`, that is a translation; without
        any of the keys, the value is their default."""
        self.values[ours] = value
        self.sources[ours] = given = [key for key in keys if key in self.theirs]
        if given and value and not why and all(is_off(self.get(key)) for key in given):
            why = "the default there"
        shown = str(value).lower() if isinstance(value, bool) else value
        is_long = isinstance(value, dict | Path) or len(str(value)) > 50
        setting = ours if is_long else f"{ours} = {shown}"
        meaning = f"{setting}; {why}" if why else setting
        self.mark(TRANSLATED if why else CARRIED, meaning, *given)
        if keys and not given:
            self.notes.append(f"{keys[0]} is not set, so its default there gives {meaning}")

    def carry(self, ours: str, key: str, default: Any) -> None:
        """Copies a value of the same type as their default. Where that is off, so is ours."""
        read: Any = {bool: self.flag, str: self.text}.get(type(default), self.number)
        if (value := read(key, default)) or default:
            self.put(ours, value, key)
        else:
            self.mark(IDLE, OFF, key)

    def retract(self, ours: str, fate: str, meaning: str) -> None:
        """Takes back one of our keys, if it is set."""
        if self.values.pop(ours, None) is not None:
            self.mark(fate, meaning, *self.sources.pop(ours))
            self.notes = [note for note in self.notes if f" gives {ours} = " not in note]

    def sort_rest(self, table: Mapping[str, str], fate: str = UNSUPPORTED) -> None:
        """Gives a fate to the keys that have none, from a table of meanings and their keys.

        A key there is a pattern for the end of theirs. It has no effect if it is off, or, when it
        is written as `key=1|2`, at one of those values.
        """
        for meaning, words in table.items():
            rest = self.theirs.keys() - self.twins.keys()
            for pattern, _, idle in (word.partition("=") for word in words.split()):
                matches = re.compile(fnmatch.translate(f"*.{pattern}")).match
                for key in rest:
                    if key not in self.fates and matches(f".{key}"):
                        value = self.get(key)
                        is_idle = is_off(value) if not idle else value is None
                        is_idle |= bool(idle) and plain(value) in idle.lower().split("|")
                        self.mark(*((IDLE, OFF) if is_idle else (fate, meaning)), key)

    def outcome(self) -> dict[str, tuple[str, str]]:
        """Returns the fate of every key of theirs, in their order."""
        return {key: self.fates.get(self.twins.get(key, key), UNKNOWN) for key in self.theirs}


def as_number(value: Any) -> int | float | None:
    """Returns a finite number, as an int if it is whole, or None for any other value."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(value) if isinstance(value, int) else int(number) if number % 1 == 0 else number


def plain(value: Any) -> str:
    """Returns one spelling for 1, 1.0 and "1", and one for True and "true"."""
    number = None if isinstance(value, bool) else as_number(value)
    return str(value if number is None else number).lower()


def is_off(value: Any) -> bool:
    """Returns whether a value is empty, zero, false or none, in any spelling."""
    return not value or plain(value) in ("0", "false", "none")
