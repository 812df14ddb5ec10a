"""Checks of a config against its model, and the texts that a run needs encoded."""

import math
from collections.abc import Sequence

from tunebook.adapters.names import SECOND_EXPERT
from tunebook.data import captions, job
from tunebook.data.buckets import sample_view
from tunebook.data.config import is_single_file
from tunebook.data.folders import list_files
from tunebook.data.samples import MAX_STRIP
from tunebook.data.words import TRIGGER_PLACEHOLDER, fill_placeholder, without_trigger
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Encoders, Family, has_controls
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError, counted, listed, require
from tunebook.runs.paths import as_tuple
from tunebook.training.task import Shapes, State

_NEED_TEXT: tuple[str, ...] = ("class_prompt", "caption_dropout", "preview_prompts", "quantize")
_NEED_TEXT += ("shuffle_tags", "tag_dropout", "allow_quantize", "offloaded_blocks")
_NEED_TEXT += ("class_word", "negative_prompt", "text_encoder_learning_rate", "clip_skip")
_NEED_VIDEO = ("frames", "buckets", "fps", "windows", "preview_bucket", "image_to_video")
_MAX_CLIPS = 2_000_000_000  # pixels, in all the frames of one step's samples


def refuse_unsuited(
    record: DiffusionRecord, family: Family, encoders: Encoders | None, is_new: bool
) -> None:
    config: DiffusionConfig = record.config
    model = record.user_config.model
    if config.backend not in family.denoisers:
        raise TunebookError(f'{model}: backend "mlx" does not train this family; use "torch"')
    if config.backend == "mlx" and config.torch_only:
        raise TunebookError(f'{config.torch_only[0]} needs backend = "torch"')
    if (config.backend, config.precision) == ("mlx", "float16"):
        raise TunebookError('MLX has no loss scaling for float16; set precision to "auto"')
    for key in _NEED_TEXT if encoders is None else ():
        if getattr(config, key):
            raise TunebookError(f"{model}: is not a text-to-image model, so {key} does not apply")
    if family.frame_step and config.class_data:
        raise TunebookError(
            f"{config.class_data}: holds class pictures, which a video model is not trained on; "
            "leave out class_data, and keep that folder outside the data"
        )
    for key in ("class_prompt",) if family.frame_step else _NEED_VIDEO:
        if getattr(config, key):
            medium = "a video model" if family.frame_step else "not a video model"
            raise TunebookError(f"{model}: is {medium}, so {key} does not apply")
    if (config.quantize or config.allow_quantize) and config.backend == "torch":
        require("quantize", "quantize on torch", "bitsandbytes")
    if config.resolutions and encoders is None:
        raise TunebookError(f"{model}: draws at one size, so resolutions does not apply")
    levels = family.objective.noise_levels([0.5], (4, 2, 2))
    if config.min_snr_gamma and family.objective.min_snr_weights(levels, 1) is None:
        raise TunebookError(f"{model}: is a flow model, so min_snr_gamma does not apply")
    prediction = getattr(family.objective, "prediction", "a flow")
    is_other = config.v_prediction not in (None, prediction == "v_prediction")
    if is_other and record.rules.refuses_other_prediction:
        raise TunebookError(
            f"{model}: its scheduler's config says that it predicts {prediction}, and v_prediction "
            "applies only to a single file; leave it out, or correct that config"
        )
    _refuse_unsuited_controls(config, family)
    _refuse_unsuited_for_text(config, family)
    if encoders and record.rules.refuses_unfilled_trigger and (places := _with_placeholder(record)):
        cure = "take it out" if config.trigger else "take it out, or set `trigger`"
        raise TunebookError(listed(f"these texts have [trigger] unfilled; {cure}:", places))
    if encoders and is_new:  # a run that has begun goes on as it began
        _refuse_unread_captions(record)


def _with_placeholder(record: DiffusionRecord) -> list[str]:
    """Returns where each text comes from that the model would get with `[trigger]` in it."""
    texts = needed_texts(record)
    return [where for text, where in texts.items() if TRIGGER_PLACEHOLDER.search(text)]


def _refuse_unread_captions(record: DiffusionRecord) -> None:
    """Raises if the run would train with no captions, though its folder seems to have some."""
    config, examples = record.config, [file for file in record.in_use if not file.held_out]
    if config.layout or config.examples or not examples or any(e.text(config) for e in examples):
        return
    if unread := captions.unread(list_files(config.data)[0], [file.path for file in record.in_use]):
        heading = (
            f"{config.data}: no file has a caption, and these gave none. Put each caption beside "
            "its file, or in a metadata.csv with `file_name` and `text`; or else set `prompt`:"
        )
        raise TunebookError(listed(heading, unread))


def _refuse_unsuited_for_text(config: DiffusionConfig, family: Family) -> None:
    rate = config.text_encoder_learning_rate
    if rate and not family.clip_parts:
        raise TunebookError(
            f"{config.model}: has no CLIP encoder, the only kind that is trained, so "
            "text_encoder_learning_rate does not apply"
        )
    if rate and config.optimizer == "prodigy" and rate != config.learning_rate:
        raise TunebookError(
            "Prodigy finds one rate for all weights, so text_encoder_learning_rate must equal "
            f"learning_rate, which is {config.learning_rate:g}"
        )
    if config.class_word and not config.trigger:
        raise TunebookError("class_word takes the place of `trigger` in each caption; set that too")
    if config.class_word and config.class_word.strip() == config.trigger:
        raise TunebookError('class_word is the trigger itself; give its class, such as "dog"')
    if config.class_word and (config.class_prompt or config.class_data):
        raise TunebookError(
            "class_word and class pictures both keep the prior, by prior_weight; give class_word, "
            "or else class_prompt or class_data"
        )


def _refuse_unsuited_controls(config: DiffusionConfig, family: Family) -> None:
    is_video, is_needed = bool(family.frame_step), family.control == "always"
    folders = len(config.control_folders)
    causes = {
        "is a video model, so controls does not apply": is_video and config.controls,
        "does not edit pictures, so controls does not apply": config.controls
        and family.control == "never",
        f"takes one control, and controls has {folders} folders; give one, or train FLUX.2 klein "
        "or Qwen-Image-Edit-2509 or 2511": folders > 1 and not family.takes_several_controls,
        "draws only from text, so image_to_video does not apply": config.image_to_video
        and family.control == "never",
        "always starts from a picture, so image_to_video cannot be false": is_video
        and is_needed
        and config.image_to_video is False,
        "edits pictures; give the folder of those that it starts from as `controls`": is_needed
        and not (is_video or config.controls),
        "is given no picture in this run, so preview_control does not apply": config.preview_control
        and not has_controls(family, config),
    }
    for cause in (cause for cause, applies in causes.items() if applies):
        raise TunebookError(f"{config.model}: {cause}")
    refuse_miscounted_preview_controls(config)


def refuse_miscounted_preview_controls(config: DiffusionConfig) -> None:
    """Raises unless samples start from as many pictures as each example does."""
    given, needed = len(as_tuple(config.preview_control)), max(len(config.control_folders), 1)
    if given and given != needed:
        cure = "one for each folder of controls, in their order" if needed > 1 else "one"
        raise TunebookError(
            f"preview_control has {counted(given, 'picture')}, and each example has "
            f"{counted(needed, 'control')}; give {cure}"
        )


def refuse_idle_experts(config: DiffusionConfig, shapes: Shapes, state: State) -> None:
    """Raises if a model with two experts would have steps that cannot train."""
    if not any(layer.startswith(SECOND_EXPERT) for layer in shapes):
        return
    if config.shard and config.workers > 1:
        raise TunebookError(
            f"{config.model}: has two experts, which workers would gather at different times; "
            "use offloaded_blocks or quantize in place of shard"
        )
    if len({layer.startswith(SECOND_EXPERT) for layer in state.alphas}) == 1:
        raise TunebookError(
            f"{config.model}: has two experts, and only one would have an adapter. Give `targets` "
            f"for both (the low-noise one's blocks are {SECOND_EXPERT}.blocks), or as start_from a "
            "folder with a high_noise and a low_noise file"
        )


def refuse_large_previews(config: DiffusionConfig, family: Family) -> None:
    count = config.preview_count * len(config.preview_prompts or [""])
    view = sample_view(config)
    pixels, frames = count * math.prod(view.size), view.window.frames if view.window else 0
    for amount, limit in ((pixels, MAX_STRIP), (pixels * frames, _MAX_CLIPS)):
        if config.preview_every and amount > limit:
            raise TunebookError(
                f"{count} samples at a time are more than the limit of {limit // 10**6} "
                "megapixels; lower preview_count, or give fewer preview_prompts"
            )
    timesteps = getattr(family.objective, "alphas_cumprod", None)
    if timesteps is not None and config.preview_steps > len(timesteps):
        raise TunebookError(f"preview_steps can be at most {len(timesteps)} here")


def preview_prompts(record: DiffusionRecord) -> Sequence[str]:
    prompts, word = (
        record.user_config.preview_prompts or [record.usual_prompt],
        record.user_config.trigger,
    )
    return [fill_placeholder(prompt, word) if word else prompt for prompt in prompts]


def negative_prompt(config: DiffusionConfig) -> str:
    text = config.negative_prompt or ""
    return fill_placeholder(text, config.trigger) if config.trigger else text


def with_class_word(text: str, config: DiffusionConfig) -> str:
    """Returns the caption on which the prior is kept, or the text itself without `class_word`."""
    if not config.class_word or not config.trigger:
        return text
    return without_trigger(text, config.trigger, config.class_word.strip())


def needed_texts(record: DiffusionRecord) -> dict[str, str]:
    """Returns every text that the run needs, with where it comes from. "" means no caption."""
    config: DiffusionConfig = record.config
    found = {"": ""}
    for example in record.in_use + record.class_in_use:
        where = example.path if example.caption or not config.prompt else "prompt"
        texts = example.captions(config)
        texts += [with_class_word(text, config) for text in texts]
        found |= {text: where for text in texts if text not in found}
    extra = dict.fromkeys(preview_prompts(record), "preview_prompts")
    extra[negative_prompt(config)] = "negative_prompt"
    return extra | {config.class_prompt or "": "class_prompt"} | found


def caption_warnings(record: DiffusionRecord, encoders: Encoders) -> list[str]:
    config: DiffusionConfig = record.config
    examples, texts = record.in_use, needed_texts(record)
    lost = encoders.lost_words(texts)
    files = "files" if config.fps else "pictures"
    has_tags = (example.text(config).count(",") >= max(config.keep_tags, 1) for example in examples)
    lacks_tags = (config.shuffle_tags or config.tag_dropout) and examples and not any(has_tags)
    found = {
        f"these {files} have no caption; add captions, or set `prompt`:": [
            example.path for example in examples if example.captions(config) == [""]
        ],
        "these class pictures have no caption; add captions, or set `class_prompt`:": [
            example.path for example in record.class_in_use if example.captions(config) == [""]
        ],
        "this run began with [trigger] read as it stands in these, and goes on so. In a new run, "
        "set `trigger`:": _with_placeholder(record),
        "these captions have several lines, and each is read as one text; set caption_variants "
        "to true for one line at a time, or to false to keep this:": [
            example.path
            for example in examples
            if config.caption_variants is None and "\n" in (example.caption or "")
        ],
        "no caption has tags to shuffle or drop, which commas divide, in:": [str(config.data)]
        if lacks_tags
        else [],
        "these texts are longer than the encoder takes, and lose their last words:": [
            f"{texts[text]}: {words:.1000}{'…' if len(words) > 1000 else ''}"
            for text, words in lost.items()
        ],
    }
    return [listed(heading, lines) for heading, lines in found.items() if lines]


def idle_settings(record: DiffusionRecord, family: Family) -> dict[str, str]:
    """Returns a warning, by its key, for each setting that another one, or the model, leaves
    without effect."""
    given, config = record.user_config, record.config
    has_prior = given.class_prompt or config.class_data or given.class_word
    # Z-Image's pipeline counts guidance from 0, and the others from 1.
    is_unguided = (config.preview_guidance or 0) <= (0 if record.family == "z-image" else 1)
    causes = {
        "guidance": (family.takes_negative or not family.is_guided)
        and "only a model like FLUX.1 dev is told a guidance while it trains",
        "preview_guidance": not family.is_guided
        and (given.preview_guidance or 0) > 1
        and "this model draws without guidance",
        "text_encoder_learning_rate": (config.optimizer_args or {}).get("relative_step")
        and "with relative_step, Adafactor sets its own rate. The encoders train at that",
        "negative_prompt": (not family.takes_negative and "this model reads none")
        or (is_unguided and "preview_guidance is too low for a second pass"),
        **dict.fromkeys(
            ("lokr_factor", "lokr_full_rank"),
            given.start_from and not given.targets and "the layers of start_from keep their shapes",
        ),
        "class_images": (
            config.class_data and f"the class pictures are those in {config.class_data}"
        )
        or (not given.class_prompt and "there is no class_prompt to draw"),
        "prior_weight": not has_prior and "there is no class_prompt, class_data or class_word",
        "gradient_checkpointing": given.checkpointed_blocks is not None
        and "checkpointed_blocks takes its place",
        "epochs": record.steps_for(given) != config.steps and "steps takes its place",
        **dict.fromkeys(
            ("keep_tags", "tag_variants"),
            not (given.shuffle_tags or given.tag_dropout) and "no tags are shuffled or dropped",
        ),
        "allow_quantize": (not given.memory_budget and "there is no memory_budget")
        or (given.quantize and "quantize takes its place"),
        **dict.fromkeys(
            ("pipeline", "v_prediction"),
            not is_single_file(given.model) and "the model is not a single file",
        ),
    }
    return job.idle_settings(record, causes)


def untrained_prompt(record: DiffusionRecord) -> list[str]:
    """Returns a note if samples are drawn with a `prompt` that is in no caption."""
    given = record.user_config
    if not given.prompt or given.trigger or record.trigger == given.prompt:
        return []
    return [
        f'prompt "{given.prompt:.100}" is not trained, since every file has a caption without it. '
        "`trigger` puts words into each caption"
    ]
