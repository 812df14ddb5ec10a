"""Model families, recognised from a model's own files. Importing this loads no framework."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook import hub
from tunebook.adapters.names import SECOND_EXPERT
from tunebook.backends import import_bitsandbytes
from tunebook.data.config import is_single_file
from tunebook.data.record import Rules
from tunebook.diffusion import registry
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import INDEX, Family, Pretrained, Registration, has_part
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError, amount, require
from tunebook.text import read_file

if TYPE_CHECKING:
    from tunebook.diffusion.single_file import SingleFile

_MAX_INDEX_BYTES = 1 << 20
# Early repositories keep these at the top; save_pretrained gives each part a folder.
_UNET = ("config.json", "diffusion_pytorch_model*.safetensors*")
_DDPM = (*_UNET, *(f"unet/{name}" for name in _UNET), "scheduler_config.json", "scheduler/*.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")

_PROCESSORS = ("processor", "image_processor")
_WITH_WEIGHTS = re.compile(r"text_encoder(_\d)?|vae|unet|transformer")
_OPTIONAL = ("image_encoder",)  # a model has these only if its index names a class


def load_family(pretrained: Pretrained) -> Family:
    """Returns what the `load` of a model's family makes of the model."""
    if pretrained.registration.parts != ():
        require("torch", "A text-to-image model", "transformers")
    import_bitsandbytes()
    return pretrained.read(pretrained.registration.load, pretrained)


def safe_precision(config: DiffusionConfig, registration: Registration) -> str:
    """Returns the config's precision, or "float32" where "auto" would overflow in this family."""
    from tunebook.backends.torch.device import choose_device, choose_precision

    if config.precision != "auto" or not registration.overflows_float16:
        return config.precision
    is_float16 = choose_precision("auto", choose_device(config.device)) == "float16"
    return "float32" if is_float16 else "auto"


def of(
    config: DiffusionConfig, record: DiffusionRecord | None = None, **options: Any
) -> Pretrained:
    """Finds a config's model, which may be a single file, in the form that a run's `record` began
    with. The options are those of `locate`."""
    revision, variants = (record.model_revision, record.model_variants) if record else (None, None)
    rules = record.rules if record else Rules()
    model, in_file = _published(config, rules.guesses_single_file)
    found = locate(model, revision, variants, without=in_file, **options)
    if record and record.family_code and not found.registration.code:
        raise TunebookError(
            f"{config.out}: was trained by the family {record.family}, which is not Tunebook's "
            "own; install it, or run the cell that has it"
        )
    published = f"{model}@{found.revision}" if found.revision else model
    found = replace(found, rules=rules, published=published)
    if not is_single_file(config.model):
        return found
    file = _single_file(config.model, config.pipeline, rules.guesses_single_file)
    return file.completed(found, config.v_prediction, options.get("weights", True))


def _single_file(model: str, pipeline: str | None, is_guessed: bool = False) -> "SingleFile":
    require("torch", "A single-file model", "torch", "diffusers", "transformers")
    import_bitsandbytes()
    from tunebook.diffusion import single_file

    return single_file.read(Path(model), pipeline, is_guessed)


def _published(config: DiffusionConfig, is_guessed: bool) -> tuple[str, Collection[str]]:
    """Returns the diffusers pipeline behind a model, and the parts that do not come from it."""
    if not is_single_file(config.model):
        return config.model, ()
    file = _single_file(config.model, config.pipeline, is_guessed)
    if not is_guessed:
        file.refuse_unsuited(config)
    return file.pipeline, file.parts


def locate(
    model: str,
    revision: str | None,
    variants: Mapping[str, str] | None = None,
    *,
    weights: bool = True,
    without: Collection[str] = (),
    precision: Callable[[Registration], str] = lambda registration: "float32",
    report: Callable[[str, int, int], None] = lambda *_: None,
) -> Pretrained:
    """Finds a model by folder or hub name, and downloads only what its family reads.

    A run gives the `variants` that it began with, whatever else this machine has. Otherwise a
    download takes the form that suits the run's `precision` for that family, and is told to
    `report` part by part. The weights of the parts `without` are not needed.
    """
    folder, revision, registration, parts = _recognise(model, revision)
    if not parts:
        return _locate_ddpm(model, revision, folder, registration, weights)
    configs = ["scheduler/scheduler_config.json", *(f"{part}/config.json" for part in parts)]
    tokenizers = [part.replace("text_encoder", "tokenizer") for part in parts if "text" in part]
    needed = [[name] for name in configs]
    needed += [[f"{part}/{name}" for name in _VOCABULARIES] for part in tokenizers]
    index = hub.read_config(folder / INDEX)
    processors = [f"{part}/*" for part in _PROCESSORS if has_part(index, part)]
    needed += [[f"{pattern}config.json"] for pattern in processors]
    patterns = ["scheduler/*.json", "tokenizer*/*", *(f"{part}/*.json" for part in parts)]
    patterns += processors
    hub.fetch(model, revision, patterns, hub.has_one_of_each(needed))

    # Only files that every copy must have, so that a fuller one is still the same model.
    found, essential = {}, configs
    for part in (part for part in parts if weights and part not in without):
        wanted = (variants or {}).get(part)
        found[part] = _fetch_weights(
            model, revision, folder / part, wanted, partial(precision, registration), report
        )
        essential += hub.weight_patterns(part, found[part])
    fingerprint = hub.fingerprint(hub.matches(folder, essential))
    return Pretrained(folder, revision, fingerprint, registration, found)


def lacks_weights(record: DiffusionRecord) -> bool:
    """Returns whether `model_of` would download weights of a text-to-image or video model."""
    model, in_file = _published(record.user_config, record.rules.guesses_single_file)
    if os.path.isabs(model):
        return False
    folder, _, _, parts = _recognise(model, record.model_revision)
    wanted = (part for part in parts if part not in in_file)
    return not all(_on_disk(folder / part, record.model_variants.get(part)) for part in wanted)


def is_video(config: DiffusionConfig) -> bool:
    """Returns whether the model trains on clips. This downloads no more than its index."""
    if not is_single_file(config.model):
        return _recognise(config.model, None)[2].is_video
    if config.pipeline:
        return _recognise(config.pipeline, None)[2].is_video
    return _single_file(config.model, None).is_video


def family_code(record: DiffusionRecord) -> str | None:
    """Returns the digest of the code that would now train a run, or None if that is ours."""
    if not record.family_code and not registry.from_outside():
        return None
    model, _ = _published(record.user_config, record.rules.guesses_single_file)
    return _recognise(model, record.model_revision)[2].code


def is_other_code(then: str | None, now: str | None) -> bool:
    """Digests begin with the Python that made them, and those of two cannot be compared."""
    if then and now and then.split()[0] != now.split()[0]:
        return False
    return then != now


def lost_words(model: str, texts: list[str]) -> dict[str, str]:
    """Returns the ends that the model's text encoder cuts off these texts. It needs no weights."""
    from tunebook.diffusion import latent

    # The models that one file could be have one tokenizer.
    published = _single_file(model, None).pipeline if is_single_file(model) else model
    found = locate(published, None, weights=False)
    if not (spec := getattr(load_family(found), "text_encoder", None)):
        raise TunebookError(f"{model}: reads no captions")
    return latent.lost_words(found.folder, spec, texts)


def _recognise(
    model: str, revision: str | None
) -> tuple[Path, str | None, Registration, tuple[str, ...]]:
    folder, revision = hub.fetch(model, revision, [INDEX], lambda at: (at / INDEX).exists())
    try:
        index = json.loads(read_file(folder / INDEX, _MAX_INDEX_BYTES))
        pipeline = str(index["_class_name"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise TunebookError(
            f"{model}: has no readable {INDEX}; give a diffusers pipeline, by folder or hub name. "
            "A T5 model needs a folder of MIDI files"
        ) from None
    if not (registration := registry.find(pipeline)):
        raise TunebookError(
            f"{model}: is a {pipeline:.100}; Tunebook trains {', '.join(registry.pipelines())}. "
            "For any other, install its family or run the cell that has it; see tunebook.families"
        )
    parts = registration.parts
    if parts is None:
        parts = tuple(
            part for part in index if _WITH_WEIGHTS.fullmatch(part) and has_part(index, part)
        )
        if "vae" not in parts:
            raise TunebookError(f"{model}: has no VAE, which a family from outside needs")
    if index.get("boundary_ratio") is not None:
        parts = (*parts, SECOND_EXPERT)
    parts = tuple(part for part in parts if part not in _OPTIONAL or has_part(index, part))
    return folder, revision, registration, parts


def _locate_ddpm(
    model: str, revision: str | None, folder: Path, registration: Registration, weights: bool
) -> Pretrained:
    patterns = [name for name in _DDPM if weights or name.endswith(".json")]
    needed = [["scheduler_config.json", "scheduler/*.json"]]
    needed += [[name, f"unet/{name}"] for name in _UNET if name in patterns]
    hub.fetch(model, revision, patterns, hub.has_one_of_each(needed))
    read = hub.matches(folder, patterns, hidden=True)  # as stored runs count them
    return Pretrained(folder, revision, hub.fingerprint(read), registration, {})


def _on_disk(part: Path, wanted: str | None) -> list[str]:
    choices = hub.VARIANTS["float32"] if wanted is None else [wanted]
    return [variant for variant in choices if hub.weight_files(part, variant)]


def _fetch_weights(
    model: str,
    revision: str | None,
    part: Path,
    wanted: str | None,
    precision: Callable[[], str],
    report: Callable[[str, int, int], None],
) -> str:
    """Returns the variant that is now on disk: one that was already, or else the best on offer."""
    if present := _on_disk(part, wanted):
        return present[0]
    choices = hub.VARIANTS["float32" if part.name == "vae" else precision()]
    for variant in choices if wanted is None else [wanted]:
        patterns = hub.weight_patterns(part.name, variant)
        hub.fetch(model, revision, patterns, lambda _: False, report=partial(report, part.name))
        if hub.weight_files(part, variant):
            return variant
    which = f"the {wanted} weights that the run began with" if wanted else "whole weights"
    raise TunebookError(
        f"{part}: needs {which} in safetensors form; pickled .bin weights are never opened"
    )


def model_of(
    record: DiffusionRecord, show_progress: Callable[[str], None] = lambda _: None
) -> Pretrained:
    """Returns the run's model, and passes the progress of any download to `show_progress`."""
    user_config = record.user_config

    def report(part: str, done: int, total: int) -> None:
        show_progress(
            f"Downloading the {part} of {user_config.model}: {amount(done)} of {amount(total)}"
        )

    def precision(registration: Registration) -> str:
        from tunebook.backends.torch.device import choose_device, choose_precision

        return choose_precision(
            safe_precision(user_config, registration), choose_device(user_config.device)
        )

    pretrained = of(user_config, record, precision=precision, report=report)
    if record.model_fingerprint not in (None, pretrained.fingerprint):
        raise TunebookError(f"{user_config.model}: has other weights than the run began with")
    return pretrained
