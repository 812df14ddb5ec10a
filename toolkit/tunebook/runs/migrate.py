"""What earlier releases stored, in today's form. No other code asks for a run's format.

Where a run must go on behaving as its release made it, its record gets a field that says how. The
values here are those releases' own, and never change.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Json = dict[str, Any]

FIRST_FAMILY = "ddpm"  # format 1 had no other, and so names none
_RENAMED = {"legs": "schedule_segments", "fit": "memory_fit", "kind": "job"}
_OPTIMIZER_DEFAULTS = {
    "optimizer": "adamw",
    "betas": (0.9, 0.999),
    "by_optimizer": {"muon": {"betas": (0.8, 0.999)}, "prodigy": {"learning_rate": 1}},
}

# Up to format 8, diffusion, MIDI and Keras runs stored one config that had the keys of all three.
_FOLDER_KEYS = (
    *("data", "held_out", "held_out_share", "examples", "prompt", "caption_variants"),
    *("caption_dropout", "start_from", "evaluation_draws", "preview_prompts", "preview_count"),
)
_MIDI_KEYS = (
    *("bars", "sequence_length", "accompaniment", "transpose", "vary_velocity", "vocab"),
    *("decoder_width", "decoder_layers"),
)
_TRAINING_KEYS = (
    *("model", "steps", "batch_size", "seed", "learning_rate", "schedule", "warmup_steps"),
    *("restarts", "weight_decay", "max_grad_norm", "optimizer", "betas", "ema_decay"),
    *("checkpoint_every", "keep_checkpoints", "evaluate_every", "preview_every", "backend"),
    *("device", "precision", "deterministic", "micro_batch_size", "workers", "shard"),
    "ray_address",
)
# So the digest by which a MIDI run's branches know it had these settings for pictures too.
_PICTURE_SETTINGS = {
    **{"crops": 1, "flip": False, "class_images": 50, "prior_weight": 1.0, "guidance": 1.0},
    **{"shuffle_tags": False, "tag_dropout": 0.0, "keep_tags": 0, "tag_variants": 8},
    **{"noise_offset": 0.0, "v_prediction": None, "image_to_video": None},
}


def upgrade_record(content: _Json) -> _Json:
    """Returns the content of a run.json of formats 1 to 8 as today's format has it."""
    content = _with_job_fields(content)
    # Every adapter was LoRA, so the digest by which a run's branches know it does not say so.
    return content | {"origin_settings": content.get("origin_settings", {}) | {"adapter": None}}


def _with_job_fields(content: _Json) -> _Json:
    version: int = content["tunebook_format"]
    content = {_RENAMED.get(key, key): value for key, value in content.items()}
    if version < 8:  # these do not name their job
        family = FIRST_FAMILY if version == 1 else content["family"]
        has_songs = any(example.get("notes") for example in content["examples"][:1])
        job = family if family in ("midi", "keras") else "midi" if has_songs else "diffusion"
        content |= {"family": family, "job": job}
    content |= {"optimizer_defaults": _OPTIMIZER_DEFAULTS, "may_narrow_on_cpu": False}
    content["phases"] = [
        phase | {"settings": phase["asked"] | {"optimizer_args": None}}
        for phase in content.get("phases", ())
    ]
    facts = content.get("facts", {})
    if content["job"] == "custom":
        return content | _custom_fields(facts)
    if content["job"] == "keras":
        config = {key: value for key, value in content["config"].items() if key in _TRAINING_KEYS}
        return content | {"config": config, "relative_paths": {}, "settings": facts}
    content |= {
        "rules": _rules(content.get("first_format", version)),
        "excluded": facts.get("excluded", ()),
        "marked_held_out": facts.get("held_out", ()),
    }
    if content["job"] == "midi":
        return content | _midi_fields(content)
    return content | _diffusion_fields(content, facts)


def _rules(first_format: int) -> _Json:
    """Returns how a folder and a model were read by the release that began a run."""
    return {
        "reads_folder_names": first_format >= 7,
        "reads_mpo": first_format >= 7,
        "takes_rank_of_start": first_format >= 7,
        "checks_start_file": first_format >= 7,
        "trains_every_folder": True,
        "refuses_held_out_copies": False,
        "refuses_unfilled_trigger": False,
        "refuses_other_prediction": False,
        "decodes_tables_by_line": True,
        "names_t5_third_encoder": True,
        "guesses_single_file": True,
        "flattens_control": True,
    }


def _diffusion_fields(content: _Json, facts: _Json) -> _Json:
    config = {key: value for key, value in content["config"].items() if key not in _MIDI_KEYS}
    fields = {
        "config": config,
        "epoch_size": facts.get("epoch"),
        "preview_control": facts.get("preview_control"),
    }
    if defaults := content["defaults"]:
        fields["defaults"] = defaults = {"optimizer": "adamw"} | defaults
    if defaults and "evaluation_draws" not in defaults:
        fields["defaults"] = defaults | {"evaluation_draws": 20}
        if not config.get("evaluation_draws"):
            fields["origin_settings"] = {"evaluation_draws": None}
    if fit := content.get("memory_fit"):
        unset = {"allow_quantize": False, "offloaded_blocks": None}
        fields["memory_fit"] = fit | {"for": unset | fit["for"]}
    return fields


def _midi_fields(content: _Json) -> _Json:
    stored, keys = content["config"], (*_TRAINING_KEYS, *_FOLDER_KEYS, *_MIDI_KEYS)
    settings = {key: stored.get(key, value) for key, value in _PICTURE_SETTINGS.items()}
    return {
        "config": {key: value for key, value in stored.items() if key in keys},
        "relative_paths": {k: v for k, v in content["relative_paths"].items() if k in keys},
        "defaults": content["defaults"] and {"optimizer": "adamw"} | content["defaults"],
        "origin_settings": {
            key: repr(float(value) if isinstance(_PICTURE_SETTINGS[key], float) else value)
            for key, value in settings.items()
            if value is not None
        },
    }


def _custom_fields(facts: _Json) -> _Json:
    """Format 8 evaluated examples in their own order, and each counted alike. Its digests of code
    compare only with each other."""
    code = facts["code"]
    digests = {key: value for key, value in code.items() if key != "python"}
    return {
        **{key: facts[key] for key in ("weights", "layers", "frozen_norms", "trained")},
        **{key: facts[key] for key in ("data", "held_out", "warnings")},
        "optimizer_groups": facts["optimizer"],
        "peft_options": facts["peft"],
        "code": {
            "method": f"format 8, Python {code['python']}",
            "digests": digests,
            "changing": [],
        },
        "token_count": None,
        "evaluates_in_order": True,
        "reads_on_one_thread": False,
        "selection": {
            "seeds_by_compiled_name": True,
            "holds_merged_weights": False,
            "refuses_bypassed_layers": False,
        },
    }


def upgrade_step(line: _Json, run_json: bytes) -> _Json:
    """Returns a step's line of the log. Format 1 named no inputs, since a picture had only its
    centre square, and no captions, since it had one."""
    if "timestep" not in line:
        return line
    line = {"caption": [0] * len(line["example"])} | line
    if "input" not in line:
        content = json.loads(run_json)
        side = content["config"]["resolution"] or content["defaults"]["resolution"]
        digests = [content["examples"][index]["digest"] for index in line["example"]]
        line["input"] = [f"{digest[:32]}_{side}" for digest in digests]
    return line


def upgrade_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns what a checkpoint's bits depended on, with the code that has since been replaced."""
    replaced = {}
    if "peft" in environment:
        replaced["the LoRA code"] = "peft's"
    if "mlx" in environment:
        replaced["the AdamW code"] = "Tunebook's"
    return replaced | dict(environment)


def is_failed_sample(pixels: NDArray[np.uint8]) -> bool:
    """Returns whether a stored sample is the flat grey that format 8 and those before it kept for
    one that was not finite."""
    return bool((pixels == 128).all())


def is_caption_by_line(stored: str, caption: str) -> bool:
    """Returns whether a stored caption is what `decodes_tables_by_line` made of this one. That
    guessed each line's encoding, and kept an apostrophe before a formula's sign."""
    has_apostrophe = stored == f"'{caption}" and caption.lstrip("'").startswith(tuple("=+-@"))
    return has_apostrophe or stored.encode().decode("cp1252", "replace") == caption


def as_third_encoder(name: str) -> str:
    """Returns the name that `names_t5_third_encoder` gives an adapter's layer or weight."""
    return re.sub(r"^text_encoder(_2)?(?=\.encoder\.block\.)", "text_encoder_3", name)
