"""The parts of a translation that several trainers share: model, layers, optimizer and data."""

import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.adapters.names import FAMILIES
from tunebook.importers.translation import (
    CARRIED,
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    as_number,
    is_off,
    parse_config,
    plain,
)
from tunebook.training.config import optimizer_args_for

PLACEHOLDER = "./FILL-IN"
# What it means that a key is left out, where trainers have the same kind of key.
SPEED = "changes only speed, memory or rounding, for which Tunebook has its own settings"
RECORDS = "changes only logs, uploads or saved files, and not the adapter"
SAMPLES = "changes only the samples, which are drawn at the size of training from the run's seed"
CACHED = "Tunebook always caches latents, and the outputs of text encoders that do not train"
T5 = "of the text encoders, only CLIP is trained, in SD, SDXL and FLUX.1"
DENOISER = "the denoiser is always trained"
OTHER_ADAPTER = "of the kinds of adapter, only LoRA, DoRA and LoKr are trained; this is a LoRA"
FULL = "full fine-tuning and embeddings are not supported; a LoRA is trained, at Tunebook's rate"
LAYERS = "the layers, ranks and rates are only those in `targets`, which you can edit"
DROPOUT = "the adapter has no such dropout or norm limit, so it may overfit sooner"
NOISE = "timesteps, noise and loss are the family's own in Tunebook, so the result will differ"
CAPTIONS = "captions are read as they are written, without this"
CROPS = "pictures are only fitted to Tunebook's own buckets, with a centre crop (see `crops`)"
PARTS = "the parts are those of the model, or of its `pipeline`, with nothing merged in"
RESUME = "training starts afresh; give an adapter as `start_from` to go on from it"
SCHEDULE = "the schedule has no such setting, so the rate will follow another curve"
PRECISIONS = {"no": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# Their name: ours, and the weight decay that they have by default.
_OPTIMIZERS = {
    **{name: (name, 0.01) for name in ("adamw", "adamw8bit")},
    **{name: (name, 0) for name in ("adafactor", "prodigy")},
    **dict.fromkeys(("pagedadamw", "pagedadamw32bit"), ("adamw", 0.01)),
    **dict.fromkeys(("adam8bit", "adam8", "adamw8"), ("adamw8bit", 0)),
    **{"pagedadamw8bit": ("adamw8bit", 0.01), "adam": ("adamw", 0), "prodigy8bit": ("prodigy", 0)},
}
# The libraries' own defaults, where Tunebook's differ.
LIBRARY_ARGS: Mapping[str, Mapping[str, Any]] = {
    "adafactor": {"scale_parameter": True, "relative_step": True},
    "prodigy": {"use_bias_correction": False, "safeguard_warmup": False},
}
_UNET = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]

Settings = Mapping[str, tuple[str, Any]]  # our key: theirs, and their default


def model(draft: Translation, key: str, refused: str = "") -> None:
    """Sets the model, unless it is of a family that is `refused`."""
    text, path = draft.text(key), draft.path(key)
    suffix = path.suffix.lower() if path else ""
    if refused or suffix in (".ckpt", ".gguf", ".pt", ".bin"):
        cause = f"does not train {refused:.60}" if refused else f"does not load {suffix} files"
        draft.put("model", PLACEHOLDER)
        draft.to_fill["model"] = f"Tunebook {cause}; give another model"
        draft.mark(UNSUPPORTED, f"Tunebook {cause}", key)
    elif path and re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not _is_local(path):
        draft.relative.discard(path)
        draft.put("model", text, key)
    else:
        place(draft, "model", path, key)


def _is_local(path: Path) -> bool:
    return os.path.exists(path) or path.suffix.lower() in (".safetensors", ".sft")


def place(draft: Translation, ours: str, path: Path | None, *keys: str) -> None:
    """Sets a path that must be there for training, and asks for it if it is not."""
    draft.put(ours, path or PLACEHOLDER, *(key for key in keys if key in draft.theirs))
    if path is None:
        draft.to_fill[ours] = "their config gives no path that can be used on this machine"
        draft.mark(TRANSLATED, f"{ours}, which must be filled in", *keys)
    elif not os.path.exists(path):
        draft.to_fill[ours] = f"{path} was not found"


def places(draft: Translation, ours: str, paths: Sequence[Path | None], *keys: str) -> None:
    """Sets one path as `place` does, or a list of them, of which the first missing one is named."""
    for path in reversed(paths):
        place(draft, ours, path, *keys)
    if len(paths) > 1:
        draft.values[ours] = [path or PLACEHOLDER for path in paths]


def optional_place(draft: Translation, ours: str, key: str) -> None:
    """Sets a path as `place` does, if their config gives one."""
    if is_off(draft.get(key)):
        draft.mark(IDLE, OFF, key)
    else:
        place(draft, ours, draft.path(key), key)


def out(draft: Translation, folder: str, name: str) -> None:
    """Sets a folder of the run's own, since theirs holds many runs."""
    run_name = re.sub(r"[^\w. -]|^\.+", "_", draft.text(name) or draft.file.stem)
    parent = draft.path(folder)
    why = "the run has a folder of its own" if parent else "there is no usable folder, so `runs`"
    given = (key for key in (folder, name) if key in draft.theirs)
    draft.put("out", parent / run_name if parent else f"./runs/{run_name}", *given, why=why)


def targets(family: str, stacks: Sequence[str] = ()) -> list[Any]:
    """Returns every linear layer of a family's transformer blocks, or of these stacks of them."""
    if family == "unet":
        return list(_UNET)
    found: dict[str, list[str]] = {}
    for layer in (path for paths in FAMILIES[family].table.values() for path in paths):
        stack, _, name = layer.partition(".#.")
        if name and (not stacks or stack in stacks):
            found.setdefault(stack, []).append(name)
    if family == "wan":  # by name alone, for both experts; only some models have the `add_` layers
        return [name for name in found["blocks"] if "add_" not in name]
    return [{"blocks": [stack], "layers": layers} for stack, layers in found.items()]


def convolutions(rank: float, alpha: float) -> list[Any]:
    """Returns LoCon's further targets, of which only the 3×3 ones have a rank of their own."""
    three_by_three = {"layers": ["conv1", "conv2", "conv"], "rank": rank, "alpha": alpha}
    return ["time_emb_proj", "conv_shortcut", three_by_three]


def optimizer(
    draft: Translation,
    key: str,
    name: str,
    arguments: str,
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Sets the optimizer, once the learning rate is set. `arguments` starts its own keys, and
    `defaults` has what each optimizer is given there where they are unset."""
    name = name.lower().rpartition(".")[2]
    nearest = "prodigy" if "dadapt" in name else "muon" if "muon" in name else "adamw"
    ours, decay = _OPTIMIZERS.get(name, (nearest, 0.01))
    draft.put("optimizer", ours, key, why="" if ours == name else "the nearest kind")
    if name not in _OPTIMIZERS:
        other = "is for a Muon that may scale its steps in another way"
        if ours != name:
            draft.mark(UNSUPPORTED, f"there is no {name:.40}; {ours} takes its place", key)
            other = "is for another optimizer"
        draft.retract("learning_rate", UNSUPPORTED, f"{other}; the default is used")
        draft.sort_rest({other: f"{arguments}*"})
        return
    given = f"{arguments}weight_decay"
    is_coupled = name == "adam" or not draft.flag(f"{arguments}decouple", True)
    if draft.number(given) and is_coupled and ours != "prodigy":
        draft.put("weight_decay", 0)
        draft.mark(UNSUPPORTED, "is added to the gradient there, unlike ours; there is none", given)
    elif given in draft.theirs or decay != 0.01:
        draft.put("weight_decay", draft.number(given, decay), given)
    if (betas := draft.get(f"{arguments}betas")) and ours != "adafactor":
        draft.put("betas", _argument(betas), f"{arguments}betas")
    _optimizer_args(draft, ours, arguments, (defaults or {}).get(ours, {}))


def _optimizer_args(
    draft: Translation, optimizer: str, arguments: str, defaults: Mapping[str, Any]
) -> None:
    table, keys = dict(defaults), []
    rest = [key for key in draft.theirs if key.startswith(arguments) and key not in draft.fates]
    for key in sorted(rest):  # so relative_step comes before warmup_init, which needs it
        name, value = key.removeprefix(arguments), _argument(draft.theirs[key])
        if value is None or (name, value) == ("growth_rate", "inf"):
            draft.mark(IDLE, OFF, key)
            continue
        try:
            optimizer_args_for(optimizer, table | {name: value})
        except ValueError:
            meaning = "Tunebook's optimizer does not take this, or not this value; it is left out"
            draft.mark(UNSUPPORTED, meaning, key)
        else:
            table[name] = value
            keys.append(key)
    if table:
        draft.put("optimizer_args", table, *keys)
        draft.mark(CARRIED, "optimizer_args", *keys)
    for name, value in defaults.items():
        if arguments + name not in keys:
            draft.notes.append(f"optimizer_args has {name} = {plain(value)}, as it is there")


def _argument(given: Any) -> Any:
    """Returns an optimizer's argument, which may be Python's text for it, as a TOML value."""
    if isinstance(given, str) and "," in given:
        given = given.strip("()[] ").split(",")
    if isinstance(given, list):
        return [as_number(part) for part in given]
    word = plain(given).strip()
    if word in ("true", "false", "none"):
        return {"true": True, "false": False}.get(word)
    return word if (number := as_number(given)) is None else number


def text_encoder(draft: Translation, family: str, rate: float, *keys: str) -> None:
    """Turns on the text encoder's adapter at their rate, once the optimizer is set."""
    ours, values, problem = "text_encoder_learning_rate", draft.values, ""
    if family not in ("unet", "flux"):
        problem = T5
    elif values["optimizer"] == "prodigy" and rate != values.get("learning_rate", 1):
        draft.put(ours, values.get("learning_rate", 1))
        problem = "Prodigy has one rate, so the text encoder trains at the denoiser's"
    elif values.get("optimizer_args", {}).get("relative_step"):
        draft.put(
            ours, rate, *keys, why="it only turns the training on, as Adafactor sets the rate"
        )
    elif "learning_rate" in values or values["optimizer"] == "prodigy":
        draft.put(ours, rate, *keys)
    else:
        problem = f"the rate is for another optimizer, so the text encoder is frozen; set {ours}"
    if problem:
        draft.mark(UNSUPPORTED, problem, *keys)
        draft.notes.append(f"this config trains the text encoder; {problem}")
        return
    for key in set(keys) & set(draft.sources.get("learning_rate", ())):
        draft.mark(TRANSLATED, f"learning_rate and {ours} = {rate}", key)
    if not any(key.endswith(("text_encoder_lr", "train_text_encoder")) for key in keys):
        draft.notes.append(f"the text encoder trains by default there, so {ours} = {rate}")


def dropout(draft: Translation, key: str, place: str = "between its two matrices") -> None:
    """Sets the adapter's dropout, which their trainer applies at another `place`."""
    why = f"it acts on the adapter's input here, and {place} there"
    draft.put("lora_dropout", draft.number(key), key, why=why)


def batch(draft: Translation, size: int, times: int, *keys: str) -> None:
    """Sets the batch, once the class pictures are known, from `times` slices of `size`."""
    whole, why = size * times, "the whole batch, with accumulation" if times > 1 else ""
    if "class_data" in draft.values and whole % 2 == 0:
        whole, why = whole // 2, "class pictures are not counted in it here, and double it"
    elif "class_data" in draft.values:
        why = "as many class pictures are added, so the same steps see twice the pictures"
    draft.put("batch_size", whole, *keys, why=why)
    if times > 1:
        draft.put("micro_batch_size", size)


def prompts(draft: Translation, texts: Sequence[str], *keys: str, why: str = "") -> None:
    """Sets the prompts of the previews, with one picture for each."""
    if not why and len(texts) > 16:
        why = "only the first 16 are drawn"
    draft.put("preview_prompts", list(texts[:16]), *keys, why=why)
    draft.put("preview_count", 1)


def sample(line: str) -> tuple[str, dict[str, str]]:
    """Returns the prompt and the options of a line such as `a dog --n blurry --s 20`."""
    prompt, *options = line.split(" --")
    pairs = (option.strip().partition(" ") for option in options)
    return prompt.strip(), {name.lower(): value.strip() for name, _, value in pairs}


def sample_option(draft: Translation, ours: str, key: str, values: Sequence[str | None]) -> None:
    """Sets what each of their samples may have its own value of, and reports it under `key`."""
    if not (given := [value for value in values[:16] if value]):
        return
    draft.theirs[key] = given[0]
    draft.carry(ours, key, "" if ours == "negative_prompt" else 0)
    if len(set(values[:16])) > 1:
        draft.mark(UNSUPPORTED, f"differs among the samples; the first is {ours} for all", key)


@dataclass(frozen=True)
class Folder:
    """One entry of their list of datasets."""

    key: str  # of its path
    scopes: tuple[str, ...]  # the starts of the keys that apply to it, the nearest first

    def setting(self, draft: Translation, name: str) -> str:
        keys = [scope + name for scope in self.scopes]
        return next((key for key in keys if draft.get(key) is not None), name)


def shared(draft: Translation, folders: Sequence[Folder], name: str) -> str:
    """Returns the key of the first folder's setting, which here counts for all the data."""
    first, *others = keys = [folder.setting(draft, name) for folder in folders]
    every = {scope + name for folder in folders for scope in folder.scopes}
    draft.mark(IDLE, "empty, or another key takes its place", *(every - set(keys)))
    for key in dict.fromkeys(key for key in others if key != first):
        values = draft.get(key), draft.get(first)
        if plain(values[0]) == plain(values[1]) or all(map(is_off, values)):
            draft.twins |= {key: first} if first in draft.theirs else {}
            draft.mark(IDLE, OFF, key)
        else:
            draft.mark(UNSUPPORTED, "the first folder's value counts for all the data", key)
            draft.notes.append(f"{name} differs among the folders; the first one's counts for all")
    return first


def carry_shared(draft: Translation, folders: Sequence[Folder], table: Settings) -> None:
    """Copies the settings that count for all the data here, if all their folders agree on them."""
    for ours, (theirs, default) in table.items():
        keys = [folder.setting(draft, theirs) for folder in folders]
        if len({"" if is_off(draft.get(key)) else plain(draft.get(key)) for key in keys}) > 1:
            draft.mark(UNSUPPORTED, f"differs among the folders, so {ours} is left off", *keys)
        else:
            draft.carry(ours, shared(draft, folders, theirs), default)


def home(draft: Translation, ours: str, folders: Sequence[Folder]) -> list[str]:
    """Sets `data` or `class_data` to the folder above all of theirs, and returns the path of each
    within it."""
    paths = [draft.path(folder.key) for folder in folders]
    found = [str(path) for path in paths if path]
    keys = [folder.key for folder in folders]
    if len(found) == len(folders):
        place(draft, ours, Path(above := os.path.commonpath(found)), *keys)
        if missing := [path for path in found if not os.path.exists(path)]:
            draft.to_fill[ours] = f"{missing[0]} was not found"
        return [os.path.relpath(path, above) for path in found]
    texts = [posixpath.normpath("/" + draft.text(key).replace("\\", "/")) for key in keys]
    texts = ["/" + text.lstrip("/") for text in texts]
    names = [posixpath.relpath(text, posixpath.commonpath(texts)) for text in texts]
    place(draft, ours, None, *keys)
    if len(set(names)) > 1:
        draft.to_fill[ours] = f"give the folder that holds {', '.join(dict.fromkeys(names))}"
    return names


def subsets(draft: Translation, layout: str, tables: Sequence[dict[str, Any]], sides: int) -> int:
    """Sets the layout and its subsets, from a table for each folder at each of its resolutions.

    Here every folder is seen at all the `sides`. Returns how many of their epochs make one of
    ours, which is 1 unless only more than that keeps the folders' shares.
    """
    times = Counter[str]()
    for table in tables:
        settings = {key: value for key, value in table.items() if value not in (None, False, [])}
        times[json.dumps(settings | {"repeats": 1})] += table["repeats"]
    merged = [json.loads(table) | {"repeats": repeats} for table, repeats in times.items()]
    subjects = [table for table in merged if not table.get("is_class")]
    if is_even := not any(table["repeats"] % sides for table in subjects):
        for table in merged:
            table["repeats"] = max(table["repeats"] // sides, 1)
    else:
        draft.notes.append("every folder is seen at each of `resolutions`, with the share it had")
    draft.put("layout", layout)
    draft.put("subsets", [{k: v for k, v in t.items() if (k, v) != ("repeats", 1)} for t in merged])
    return 1 if is_even else sides


def subset_setting(draft: Translation, folder: Folder, name: str, default: str = "") -> str | None:
    """Returns a text setting of one folder, which goes into its subset."""
    draft.mark(TRANSLATED, "subsets", key := folder.setting(draft, name))
    return draft.text(key, default) or None


def entries(folder: Path | None) -> list[Path]:
    """Returns what a folder holds, without hidden files, or nothing if it cannot be listed."""
    try:
        return sorted(e for e in folder.iterdir() if not e.name.startswith(".")) if folder else []
    except OSError:
        return []


def partner(draft: Translation, ours: str, folders: Sequence[Folder], name: str) -> None:
    """Sets the folder of masks or controls, whose files are matched by their names in `data`."""
    keys = [key for folder in folders if draft.get(key := folder.setting(draft, name))]
    if keys and len({draft.path(folder.key) for folder in folders}) > 1:
        place(draft, ours, None, *keys)
        draft.to_fill[ours] = "give one folder, with the same subfolders as the data"
    else:
        optional_place(draft, ours, shared(draft, folders, name))


def resolutions(draft: Translation, sides: Sequence[int], *keys: str) -> None:
    """Sets `resolution`, or `resolutions` if there are several sides."""
    why = "buckets of about that area"
    if len(distinct := sorted(set(sides))) > 1:
        draft.put("resolutions", distinct, *keys, why=f"{why}, and each picture at each size")
    else:
        draft.put("resolution", distinct[0], *keys, why=why)


def prediction(draft: Translation, key: str, is_sd2: bool) -> None:
    """Sets what a UNet predicts. The other trainers go by their config alone, never by the file."""
    draft.put("v_prediction", is_velocity := draft.flag(key), key)
    if is_sd2 and "pipeline" not in draft.values:
        draft.put("pipeline", "stabilityai/stable-diffusion-2-1" + ("" if is_velocity else "-base"))
    with suppress(ValueError, AttributeError):  # the model is not a folder on this machine
        scheduler = parse_config(Path(draft.values["model"], "scheduler/scheduler_config.json"))
        if is_velocity != (scheduler.get("prediction_type") == "v_prediction"):
            draft.to_fill["model"] = f"its scheduler's prediction_type contradicts {key}; mend it"
            draft.values["model"] = PLACEHOLDER


def drop_unsuited(draft: Translation, family: str | None) -> None:
    """Takes back the settings that Tunebook would refuse for this model, or call idle."""
    values = draft.values
    if family not in (None, "unet"):
        draft.retract("min_snr_gamma", UNSUPPORTED, "Tunebook has this only for UNet models")
    model = str(values["model"])
    if model != PLACEHOLDER and not model.lower().endswith((".safetensors", ".sft")):
        meaning = "a folder or a model on the hub has this in its own files"
        draft.retract("pipeline", IDLE, meaning)
        if not values.get("v_prediction"):  # or else training checks it against the scheduler
            draft.retract("v_prediction", IDLE, meaning)
    if not (values.get("shuffle_tags") or values.get("tag_dropout")):
        draft.retract("keep_tags", IDLE, "no tags are shuffled or dropped")
    if "class_data" not in values and "class_word" not in values:
        draft.retract("prior_weight", IDLE, "there are no class pictures")
    if values.get("preview_every") == 0:
        for key in ("preview_prompts", "preview_count", "preview_steps", "preview_guidance"):
            draft.retract(key, IDLE, "no samples are drawn")
        draft.retract("negative_prompt", IDLE, "no samples are drawn")
