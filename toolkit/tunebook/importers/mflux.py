"""mflux's train.json, in its present form and its older one, as Config values."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunebook.adapters import names
from tunebook.importers import recipe, train_json
from tunebook.importers.translation import (
    IDLE,
    OFF,
    UNSUPPORTED,
    Translation,
    flatten,
    read_config_text,
)
from tunebook.values import explain

_KLEIN = re.compile(r"(?:flux2-klein|flux2|klein)(-base)?(?:-([49])b)?")
_Z_IMAGE = re.compile(r"z-?image(-turbo)?")
_LEFT_OUT = {
    recipe.NOISE: "timestep_low timestep_high timestep_type",
    recipe.SAMPLES: "preview_width preview_height",
    recipe.RECORDS: "smooth_loss*",
    recipe.SPEED: "low_ram cache_limit_gb",
    recipe.RESUME: "*state_path",
    "the cosine ends at the run's last step": "lr_total_steps",
}


def translate_older(draft: Translation, values: dict[str, Any]) -> None:
    """Translates the older form, which `train_json` maps, and notes where each value came from."""
    draft.theirs = flatten(values)
    try:
        settings = train_json.settings(values, draft.file.parent)
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    draft.mark(IDLE, OFF, *draft.theirs)
    for ours, (value, sources, is_copy) in settings.items():
        if value not in (None, {}):
            keys = [key for key in draft.theirs if key.startswith(tuple(sources.split()))]
            draft.put(ours, value, *keys, why="" if is_copy else "as mflux reads it")
    recipe.place(
        draft,
        "data",
        draft.path("examples.path", draft.file.parent) or draft.file.parent,
        "examples.path",
    )
    draft.values["out"] = draft.path("save.output_path", Path.cwd()) or settings["out"].value
    model = settings["model"].value
    if model == draft.get("model") or Path(model).is_absolute():
        recipe.model(draft, "model")


def translate(draft: Translation, values: dict[str, Any]) -> None:
    """Translates the present form."""
    draft.theirs = flatten(values)
    family = _model(draft)
    recipe.place(draft, "data", folder := draft.path("data", draft.file.parent), "data")
    files = recipe.entries(folder)
    draft.put("layout", "mflux")
    draft.put("caption_variants", False)
    pictures = [path for path in files if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")]
    if any(path.stem.endswith("_out") for path in pictures):
        draft.put("controls", folder)
        if previews := [path for path in pictures if path.stem.startswith("preview")]:
            draft.put("preview_control", previews[0])
    draft.count_examples(draft, "data")
    key = "checkpoint.output_path"
    draft.put("out", draft.path(key, Path.cwd()) or f"./runs/{draft.file.stem}", key)
    draft.put("seed", draft.number("seed"), "seed")
    draft.carry("epochs", "training_loop.num_epochs", 1)
    keys = "training_loop.batch_size", "optimizer.gradient_accumulation_steps"
    recipe.batch(draft, draft.count(keys[0]), slices := draft.count(keys[1]), *keys)
    if draft.number("max_resolution"):
        recipe.resolutions(draft, [draft.count("max_resolution")], "max_resolution")
    else:
        draft.mark(IDLE, OFF, "max_resolution")
        draft.notes.append("with no max_resolution, pictures are trained at the model's own size")
    draft.mark(IDLE, OFF, "quantize")
    if bits := draft.number("quantize"):
        why = "" if bits in (4, 8) else "the nearest"
        draft.put("quantize", 4 if bits < 6 else 8, "quantize", why=why)
    draft.carry("gradient_checkpointing", "gradient_checkpointing", False)

    draft.carry("learning_rate", "optimizer.learning_rate", 0)
    recipe.optimizer(
        draft,
        "optimizer.name",
        draft.text("optimizer.name", "AdamW"),
        "optimizer.optimizer_params.",
    )
    draft.sort_rest({OFF: "optimizer_params"}, IDLE)
    draft.notes.append(
        "mflux's Adam has no bias correction, so its early steps are larger than these"
    )
    is_cosine = draft.text("optimizer.lr_schedule") == "cosine" and draft.number(
        "optimizer.lr_total_steps"
    )
    draft.put("schedule", "cosine" if is_cosine else "constant", "optimizer.lr_schedule")
    draft.carry("warmup_steps", "optimizer.lr_warmup_steps", 0)
    draft.put("max_grad_norm", draft.number("optimizer.max_grad_norm"), "optimizer.max_grad_norm")

    watches = any(key.startswith("monitoring.") for key in draft.theirs)
    draft.mark(IDLE, OFF, "monitoring")
    for ours, key, default in (
        ("checkpoint_every", "checkpoint.save_frequency", 0),
        ("evaluate_every", "monitoring.plot_frequency", 20 * watches),
        ("preview_every", "monitoring.generate_image_frequency", 0),
    ):
        why = "only optimizer steps count here" if slices > 1 else ""
        draft.put(ours, math.ceil(draft.number(key, default) / slices), key, why=why)
    draft.carry("preview_steps", "steps", 0)
    draft.put("preview_guidance", guidance := draft.number("guidance"), "guidance")
    if family == "z-image" and (0 < guidance <= 1 or "turbo" in draft.text("model").lower()):
        draft.put("preview_guidance", 0, "guidance", why="mflux draws without guidance here")
    texts = []
    for file in (path for path in files if path.match("preview*.txt") and path.is_file()):
        try:
            texts.append(read_config_text(file).strip())
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    if texts:
        recipe.prompts(draft, texts)
    _targets(draft, family)
    recipe.drop_unsuited(draft, family)
    draft.sort_rest(_LEFT_OUT)


def _model(draft: Translation) -> str:
    """Sets the model, and returns its family."""
    name = draft.text("model")
    if found := _KLEIN.fullmatch(name.lower()):
        hub_name = f"black-forest-labs/FLUX.2-klein{found[1] or ''}-{found[2] or 4}B"
    elif found := _Z_IMAGE.fullmatch(name.lower()):
        hub_name = "Tongyi-MAI/Z-Image-Turbo" if found[1] else "Tongyi-MAI/Z-Image"
    family = "flux2" if re.search("klein|flux2", name, re.I) else "z-image"
    is_known = found or re.search("klein|z-?image", name, re.I)
    draft.mark(IDLE, "empty, or another key takes its place", "model", "model_path")
    if is_known and draft.get("model_path"):
        recipe.model(draft, "model_path")
        draft.notes.append("model_path must be a diffusers pipeline, and not one that mflux saved")
    elif found:
        draft.put("model", hub_name, "model", why="its name on the hub")
    else:
        recipe.model(draft, "model", "" if is_known else name)
    if is_known and "turbo" in name.lower():
        draft.notes.append(
            "mflux trains Z-Image Turbo with a helper adapter; Tunebook loads none, so the model "
            "may lose its few-step sampling"
        )
    return family if is_known else "other"


def _targets(draft: Translation, family: str) -> None:
    tables: dict[tuple[Any, ...], list[str]] = {}
    starts = dict.fromkeys(
        k.removesuffix("module_path") for k in draft.theirs if k.endswith("].module_path")
    )
    used = []
    for start in starts:
        keys = [key for key in draft.theirs if key.startswith(start)]
        path = draft.text(f"{start}module_path")
        table = names.FAMILIES[family].table if family != "other" else {}
        layers = table and (
            table.get(path) or names.layers_of(path.replace("{block}", "0"), family)
        )
        if not layers:
            draft.mark(UNSUPPORTED, "Tunebook trains no such layer", *keys)
            continue
        blocks: tuple[str, ...] = ()
        if "{block}" in path:
            stack = path.partition(".{block}")[0]
            spans = draft.get(f"{start}blocks.indices")
            if not isinstance(spans, list):
                first, end = (draft.number(f"{start}blocks.{edge}") for edge in ("start", "end"))
                spans = [f"{first}-{end - 1}"]
            if not all(re.fullmatch(r"\d+(-\d+)?", str(span)) for span in spans):
                raise ValueError(f"{start}blocks: should have indices, or a start and an end")
            blocks = tuple(f"{stack}.{span}" for span in spans)
            layers = [layer.removeprefix(f"{stack}.0.") for layer in layers]
        rank = draft.count(f"{start}rank", 0)
        tables.setdefault((blocks, rank, draft.number(f"{start}alpha") or rank), []).extend(layers)
        used += [
            k
            for k in keys
            if re.fullmatch(
                r"module_path|rank|alpha|blocks(\.(start|end|indices))?", k.removeprefix(start)
            )
        ]
    targets = [
        ({"blocks": list(blocks)} if blocks else {})
        | {"layers": layers, "rank": rank, "alpha": alpha}
        for (blocks, rank, alpha), layers in tables.items()
    ]
    if targets:
        draft.put("targets", targets, *used, why="the same layers, under diffusers' names")
