"""The folders, captions and buckets of a kohya config, as Config values."""

import math
import os
import re
from pathlib import Path
from typing import Any

from tunebook.data.buckets import usual_sizes
from tunebook.importers import recipe
from tunebook.importers.recipe import Folder
from tunebook.importers.translation import (
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    as_number,
    flatten,
    is_kohyas_dataset,
    parse_config,
)

_DATA: dict[str, tuple[str, Any]] = {
    "flip": ("flip_aug", False),
    "shuffle_tags": ("shuffle_caption", False),
    "keep_tags": ("keep_tokens", 0),
    "tag_dropout": ("caption_tag_dropout_rate", 0),
    "caption_dropout": ("caption_dropout_rate", 0),
    "held_out_share": ("validation_split", 0),
}
_ENDING = "caption_extension"
_CAPTION_EDITS = "caption_prefix caption_suffix enable_wildcard"
_TAG_SEPARATORS = "secondary_separator", "keep_tokens_separator"


def _subsets(draft: Translation) -> list[Folder]:
    """Returns the folders of the dataset config, which is read first if it is another file."""
    key = "dataset_config"
    if draft.text(key):
        file = draft.path(key)
        if file and file.is_file():
            try:
                if not is_kohyas_dataset(values := parse_config(file)):
                    raise ValueError("is not a dataset config of kohya's, which has subsets")
                flat = flatten(values)
            except ValueError as error:
                raise ValueError(f"{key}: {file}: {error}") from None
            for name, value in flat.items():
                draft.theirs[
                    name if name.startswith(("general.", "datasets[")) else f"{key}.{name}"
                ] = value
            draft.mark(TRANSLATED, "its keys are read too", key)
        else:
            draft.mark(UNSUPPORTED, "was not found, so its folders and settings are missing", key)
            draft.to_fill[key] = "was not found; correct it in their config, and import again"
    else:
        draft.mark(IDLE, OFF, key)
    found = (re.match(r"(datasets\[\d+\]\.)subsets\[\d+\]\.", name) for name in draft.theirs)
    scopes = dict.fromkeys((match[0], match[1], "general.", "") for match in found if match)
    folders, seen = [], set()
    for folder in (Folder(f"{scope[0]}image_dir", scope) for scope in scopes):
        source = folder.scopes[0] + "metadata_file"
        place = folder.scopes[1], draft.text(source) or draft.text(folder.key)
        if draft.number(_repeats_key(draft, folder), 1) < 1 or place in seen:
            skipped = (key for key in draft.theirs if key.startswith(folder.scopes[0]))
            draft.mark(IDLE, "kohya skips a subset that has 0 repeats or is listed twice", *skipped)
        else:
            folders.append(folder)
            seen.add(place)
    if scopes and not folders:
        raise ValueError("datasets: every subset has 0 repeats")
    return folders


def translate(draft: Translation, is_training: bool) -> tuple[list[Folder], int]:
    """Returns the folders that are trained on, and how many of kohya's epochs make one of ours."""
    if draft.text("dataset_class"):
        raise ValueError("dataset_class: its code chooses the data, so it cannot be imported")
    every = _subsets(draft) or _command_line_folders(draft)
    classes = [folder for folder in every if _is_class(draft, folder)]
    if not (folders := [folder for folder in every if folder not in classes]):
        raise ValueError("datasets: has only class pictures (is_reg), and none to train on")
    every = folders + classes
    sizes = {folder: _size(draft, folder) for folder in folders}
    sides = {round(math.sqrt(width * height)) for width, height in sizes.values()}
    names = recipe.home(draft, "data", folders)
    names += recipe.home(draft, "class_data", classes) if classes else []
    draft.mark(TRANSLATED, "subsets", *(folder.scopes[0] + "is_reg" for folder in every))

    keys = [folder.setting(draft, "resolution") for folder in folders]
    if draft.flag(buckets := recipe.shared(draft, folders, "enable_bucket")) or len(sides) > 1:
        recipe.resolutions(draft, list(sides), *keys, buckets)
    else:
        draft.put("resolution", list(sizes[folders[0]]), *keys, buckets, why="one size, no buckets")
    _buckets(draft, folders, sides)
    recipe.carry_shared(draft, folders, _DATA)
    if share := draft.values.get("held_out_share"):
        why = "as many pictures, but Tunebook chooses which"
        draft.put("held_out_share", share, *draft.sources["held_out_share"], why=why)
    if draft.number(key := recipe.shared(draft, folders, "prior_loss_weight"), 1) != 1:
        draft.carry("prior_weight", key, 1)
    draft.sort_rest({OFF: "prior_loss_weight=1"}, IDLE)
    _drop_other_tags(draft, folders)

    tables = [_subset(draft, folder, name) for folder, name in zip(every, names, strict=True)]
    passes = recipe.subsets(draft, "kohya", tables, len(sides))
    if any(table.get("wildcards") for table in tables):
        draft.put("caption_variants", True)
    if draft.flag("masked_loss", not is_training):
        recipe.partner(draft, "masks", folders, "conditioning_data_dir")
        if "masks" in draft.values:
            draft.mark(TRANSLATED, "masks", "masked_loss")
    shared = [*(theirs for theirs, _ in _DATA.values()), "resolution", "enable_bucket"]
    scopes = {scope for folder in classes for scope in folder.scopes[:2] if scope}
    class_keys = {scope + name for scope in scopes for name in (*shared, "batch_size")}
    draft.mark(
        UNSUPPORTED,
        "class pictures follow the subject's settings",
        *class_keys - draft.fates.keys(),
    )
    unused = [*shared, *_TAG_SEPARATORS, _CAPTION_EDITS, "caption_exten?ion class_tokens in_json"]
    unused.append("num_repeats dataset_repeats train_data_dir reg_data_dir")
    draft.sort_rest(
        {"another key takes its place, or kohya does not read it": " ".join(unused)}, IDLE
    )
    return folders, passes


def _buckets(draft: Translation, folders: list[Folder], sides: set[int]) -> None:
    """Marks the settings of buckets that kohya does not read, or that ours agree with."""
    names = "min_bucket_reso", "max_bucket_reso", "bucket_reso_steps", "bucket_no_upscale"
    keys = [[folder.setting(draft, name) for name in names] for folder in folders]
    if not any(draft.flag(folder.setting(draft, "enable_bucket")) for folder in folders):
        draft.mark(IDLE, "there are no buckets", *(key for each in keys for key in each))
        return
    if not all(512 <= side <= 4096 for side in sides):
        return
    ours = [[length for size in usual_sizes(side) for length in size] for side in sides]
    for shortest, longest, step, no_upscale in keys:
        if draft.flag(no_upscale):
            draft.mark(IDLE, "kohya ignores it with bucket_no_upscale", shortest, longest)
            continue
        meaning = "Tunebook's buckets are within this limit too, though none is wider than 4 to 1"
        if draft.number(shortest) <= min(map(min, ours)):
            draft.mark(TRANSLATED, meaning, shortest)
        if draft.number(longest) >= max(map(max, ours)):
            draft.mark(TRANSLATED, meaning, longest)
        if {math.gcd(*lengths) for lengths in ours} == {draft.number(step)}:
            draft.mark(TRANSLATED, "Tunebook's buckets have this step too", step)


def _command_line_folders(draft: Translation) -> list[Folder]:
    """Returns the folders of a config that has no dataset config, or one that was not found."""
    if draft.text("dataset_config"):
        return [Folder("dataset_config.image_dir", ("",))]
    if draft.text("image_folder"):  # for which the GUI's fine-tuning writes a metadata file
        return [Folder("image_folder", ("",))]
    folders = [Folder("train_data_dir", ("",))]
    if draft.text("reg_data_dir") and not draft.text("in_json"):
        folders.append(Folder("reg_data_dir", ("",)))
    return folders


def _is_class(draft: Translation, folder: Folder) -> bool:
    return folder.key == "reg_data_dir" or draft.flag(folder.scopes[0] + "is_reg")


def _repeats_key(draft: Translation, folder: Folder) -> str:
    key = folder.setting(draft, "num_repeats")
    return key if key != "num_repeats" else "dataset_repeats"


def _subset(draft: Translation, folder: Folder, name: str) -> dict[str, Any]:
    """Returns the table for one of their folders, which is at `name` within ours."""
    table: dict[str, Any] = {"folder": name, "is_class": _is_class(draft, folder), "repeats": 1}
    is_listed = bool(folder.scopes[0])
    if draft.text(key := folder.scopes[0] + "metadata_file" if is_listed else "in_json"):
        table["metadata_file"] = _metadata_file(draft, key)
    else:
        table["numbered"] = folder.key in ("train_data_dir", "reg_data_dir")
        has_typo = draft.get("caption_extention") and folder.setting(draft, _ENDING) == _ENDING
        key = "caption_extention" if has_typo else _ENDING
        table[_ENDING] = recipe.subset_setting(draft, folder, key, ".caption")
        if is_listed:
            table["prompt"] = recipe.subset_setting(draft, folder, "class_tokens")
    if not table.get("numbered"):
        table["repeats"] = draft.count(key := _repeats_key(draft, folder))
        draft.mark(TRANSLATED, "subsets", key)
    if caches_captions(draft):  # as they are written, so none of the rest is ever done to them
        return table
    for key in ("caption_prefix", "caption_suffix"):
        table[key] = recipe.subset_setting(draft, folder, key)
    table["wildcards"] = draft.flag(key := folder.setting(draft, "enable_wildcard"))
    draft.mark(TRANSLATED, "subsets", key)
    has_tags = draft.flag(folder.setting(draft, "shuffle_caption"))
    has_tags |= bool(draft.number(folder.setting(draft, "caption_tag_dropout_rate")))
    keys = _TAG_SEPARATORS if has_tags else _TAG_SEPARATORS[:1]
    separators = (recipe.subset_setting(draft, folder, key) for key in keys)
    return table | {"tag_separators": [separator for separator in separators if separator]}


def caches_captions(draft: Translation) -> bool:
    """Returns whether kohya would encode each caption once, before training."""
    return draft.flag("cache_text_encoder_outputs") or draft.flag(
        "cache_text_encoder_outputs_to_disk"
    )


def _metadata_file(draft: Translation, key: str) -> str:
    """Returns the path of a metadata file from `data`."""
    draft.mark(TRANSLATED, "subsets", key)
    file, data = draft.path(key), draft.values["data"]
    if file and isinstance(data, Path):
        if not file.exists():
            draft.to_fill["subsets"] = f"{file} was not found"
        if file.is_relative_to(data):
            return str(file.relative_to(data))
        return os.path.relpath(file.resolve(), data.resolve())
    draft.to_fill["subsets"] = "give each metadata_file, by its path from `data`"
    return recipe.PLACEHOLDER


def _drop_other_tags(draft: Translation, folders: list[Folder]) -> None:
    """Takes back shuffling and dropping if kohya's tags are not just what commas divide."""
    for folder in folders:
        separators = [draft.text(folder.setting(draft, key)) for key in _TAG_SEPARATORS]
        if any(separators) or draft.text(folder.setting(draft, "caption_separator"), ",") != ",":
            for ours in ("shuffle_tags", "tag_dropout"):
                draft.retract(ours, UNSUPPORTED, "separators group the tags there; here they stay")


def _size(draft: Translation, folder: Folder) -> tuple[int, int]:
    value = draft.get(key := folder.setting(draft, "resolution"), 512)
    parts = [
        as_number(part) for part in (value if isinstance(value, list) else str(value).split(","))
    ]
    sides = [part for part in parts if isinstance(part, int) and 0 < part < 10**6]
    if len(sides) != len(parts) or len(sides) not in (1, 2):
        raise ValueError(f"{key}: should be a side, or a width and a height")
    return sides[0], sides[-1]
