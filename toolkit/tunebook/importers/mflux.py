"""mflux's train.json, in its present form and its older one, as Config values."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunebook.adapters import names
from tunebook.importers import recipe, train_json, translation
from tunebook.importers.translation import (
    IDLE,
    OFF,
    UNSUPPORTED,
    Translation,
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


def translate_older(job: Translation, values: dict[str, Any]) -> None:
    job.theirs = translation.flatten(values)
    try:
        settings = train_json.settings(values, job.file.parent)
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    job.mark(IDLE, OFF, *job.theirs)
    for ours, (value, sources, is_copy) in settings.items():
        if value not in (None, {}):
            keys = [key for key in job.theirs if key.startswith(tuple(sources.split()))]
            job.put(ours, value, *keys, why="" if is_copy else "as mflux reads it")
    recipe.place(
        job, "data", job.path("examples.path", job.file.parent) or job.file.parent, "examples.path"
    )
    job.values["out"] = job.path("save.output_path", Path.cwd()) or settings["out"].value
    model = settings["model"].value
    if model == job.get("model") or Path(model).is_absolute():
        recipe.model(job, "model")


def translate(job: Translation, values: dict[str, Any]) -> None:
    job.theirs = translation.flatten(values)
    kind = _model(job)
    recipe.place(job, "data", folder := job.path("data", job.file.parent), "data")
    files = recipe.entries(folder)
    job.put("layout", "mflux")
    job.put("caption_variants", False)
    pictures = [each for each in files if each.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")]
    if any(each.stem.endswith("_out") for each in pictures):
        job.put("controls", folder)
        if previews := [each for each in pictures if each.stem.startswith("preview")]:
            job.put("preview_control", previews[0])
    job.count_examples(job, "data")
    key = "checkpoint.output_path"
    job.put("out", job.path(key, Path.cwd()) or f"./runs/{job.file.stem}", key)
    job.put("seed", job.number("seed"), "seed")
    job.carry("epochs", "training_loop.num_epochs", 1)
    keys = "training_loop.batch_size", "optimizer.gradient_accumulation_steps"
    recipe.batch(job, job.count(keys[0]), slices := job.count(keys[1]), *keys)
    if job.number("max_resolution"):
        recipe.resolutions(job, [job.count("max_resolution")], "max_resolution")
    else:
        job.mark(IDLE, OFF, "max_resolution")
        job.notes.append("with no max_resolution, pictures are trained at the model's own size")
    job.mark(IDLE, OFF, "quantize")
    if bits := job.number("quantize"):
        job.put(
            "quantize", 4 if bits < 6 else 8, "quantize", why="the nearest" * (bits not in (4, 8))
        )
    job.carry("gradient_checkpointing", "gradient_checkpointing", False)

    job.carry("learning_rate", "optimizer.learning_rate", 0)
    recipe.optimizer(
        job, "optimizer.name", job.text("optimizer.name", "AdamW"), "optimizer.optimizer_params."
    )
    job.sort_rest({OFF: "optimizer_params"}, IDLE)
    job.notes.append(
        "mflux's Adam has no bias correction, so its early steps are larger than these"
    )
    is_cosine = job.text("optimizer.lr_schedule") == "cosine" and job.number(
        "optimizer.lr_total_steps"
    )
    job.put("schedule", "cosine" if is_cosine else "constant", "optimizer.lr_schedule")
    job.carry("warmup_steps", "optimizer.lr_warmup_steps", 0)
    job.put("max_grad_norm", job.number("optimizer.max_grad_norm"), "optimizer.max_grad_norm")

    watches = any(key.startswith("monitoring.") for key in job.theirs)
    job.mark(IDLE, OFF, "monitoring")
    for ours, key, default in (
        ("checkpoint_every", "checkpoint.save_frequency", 0),
        ("evaluate_every", "monitoring.plot_frequency", 20 * watches),
        ("preview_every", "monitoring.generate_image_frequency", 0),
    ):
        why = "only optimizer steps count here" * (slices > 1)
        job.put(ours, math.ceil(job.number(key, default) / slices), key, why=why)
    job.carry("preview_steps", "steps", 0)
    job.put("preview_guidance", guidance := job.number("guidance"), "guidance")
    if kind == "z-image" and (0 < guidance <= 1 or "turbo" in job.text("model").lower()):
        job.put("preview_guidance", 0, "guidance", why="mflux draws without guidance here")
    texts = []
    for file in (each for each in files if each.match("preview*.txt") and each.is_file()):
        try:
            texts.append(translation.read_config_text(file).strip())
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    if texts:
        recipe.prompts(job, texts)
    _targets(job, kind)
    recipe.drop_unsuited(job, kind)
    job.sort_rest(_LEFT_OUT)


def _model(job: Translation) -> str:
    """Sets the model, and returns its kind."""
    name = job.text("model")
    if found := _KLEIN.fullmatch(name.lower()):
        hub_name = f"black-forest-labs/FLUX.2-klein{found[1] or ''}-{found[2] or 4}B"
    elif found := _Z_IMAGE.fullmatch(name.lower()):
        hub_name = "Tongyi-MAI/Z-Image" + "-Turbo" * bool(found[1])
    kind = "flux2" if re.search("klein|flux2", name, re.I) else "z-image"
    is_known = found or re.search("klein|z-?image", name, re.I)
    job.mark(IDLE, "empty, or another key takes its place", "model", "model_path")
    if is_known and job.get("model_path"):
        recipe.model(job, "model_path")
        job.notes.append("model_path must be a diffusers pipeline, and not one that mflux saved")
    elif found:
        job.put("model", hub_name, "model", why="its name on the hub")
    else:
        recipe.model(job, "model", "" if is_known else name)
    if is_known and "turbo" in name.lower():
        job.notes.append(
            "mflux trains Z-Image Turbo with a helper adapter; Tunebook loads none, so the model "
            "may lose its few-step sampling"
        )
    return kind if is_known else "other"


def _targets(job: Translation, kind: str) -> None:
    tables: dict[tuple[Any, ...], list[str]] = {}
    starts = dict.fromkeys(
        k.removesuffix("module_path") for k in job.theirs if k.endswith("].module_path")
    )
    used = []
    for start in starts:
        keys = [key for key in job.theirs if key.startswith(start)]
        path = job.text(f"{start}module_path")
        table = names.FAMILIES[kind].table if kind != "other" else {}
        layers = table and (table.get(path) or names.layers_of(path.replace("{block}", "0"), kind))
        if not layers:
            job.mark(UNSUPPORTED, "Tunebook trains no such layer", *keys)
            continue
        blocks: tuple[str, ...] = ()
        if "{block}" in path:
            stack = path.partition(".{block}")[0]
            spans = job.get(f"{start}blocks.indices")
            if not isinstance(spans, list):
                spans = [
                    f"{job.number(f'{start}blocks.start')}-{job.number(f'{start}blocks.end') - 1}"
                ]
            if not all(re.fullmatch(r"\d+(-\d+)?", str(span)) for span in spans):
                raise ValueError(f"{start}blocks: should have indices, or a start and an end")
            blocks = tuple(f"{stack}.{span}" for span in spans)
            layers = [layer.removeprefix(f"{stack}.0.") for layer in layers]
        rank = job.count(f"{start}rank", 0)
        tables.setdefault((blocks, rank, job.number(f"{start}alpha") or rank), []).extend(layers)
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
        job.put("targets", targets, *used, why="the same layers, under diffusers' names")
