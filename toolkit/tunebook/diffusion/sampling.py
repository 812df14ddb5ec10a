"""Sampling outside training: the grids that a run keeps, and drawing the cells that they lack."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, ValidationError

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import MAX_FACTOR
from tunebook.backends.memory import release
from tunebook.data import words
from tunebook.data.buckets import base_size, sample_view
from tunebook.data.samples import Labels, Samples, read_mp4_bytes, read_strip
from tunebook.diffusion import models
from tunebook.diffusion.adapter_layers import (
    divided,
    has_text_layers,
    live_parts,
    shapes_of,
    state_of,
    within,
)
from tunebook.diffusion.checks import (
    idle_settings,
    negative_prompt,
    preview_prompts,
    refuse_miscounted_preview_controls,
)
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.preview_controls import digest_of
from tunebook.diffusion.record import DiffusionRecord, record_of
from tunebook.diffusion.training import DiffusionSetup, make_setup
from tunebook.errors import DamagedError, TunebookError, listed, require, suggest, warn
from tunebook.launch import sampling_process
from tunebook.launch.progress import progress_bar
from tunebook.launch.sampling_process import ask
from tunebook.runs import atomic, cache, checkpoints, scores
from tunebook.runs.migrate import is_failed_sample
from tunebook.runs.paths import as_tuple
from tunebook.runs.reader import RunReader
from tunebook.text import read_file
from tunebook.training import kinds
from tunebook.training.config import revise
from tunebook.training.task import Files, Learner, Pixels, State
from tunebook.values import MAX_CAPTION_BYTES, Count, Table, explain

MOST_CELLS = 4096
CONTROL, _CONTENT, _CODE = "preview_control", "control_content", "family_code"
_NEGATIVE = "negative_prompt"
_AT_A_TIME = 8  # pictures. An interrupt loses no more than these
# Config keys that change a picture, and those that say only where and how it is computed.
_LOOK = ("resolution", "frames", "preview_bucket", "preview_steps", "preview_guidance", "quantize")
_MACHINE = ("model", "pipeline", "offloaded_blocks", "backend", "device", "precision")
_MAX_REQUEST_BYTES = 16 << 20
_Axis = Field(min_length=1), AfterValidator(lambda values: tuple(dict.fromkeys(values)))
_Strength = Annotated[float, Field(ge=-MAX_FACTOR, le=MAX_FACTOR)]


class Cell(NamedTuple):
    prompt: str
    step: int  # 0 is the base model
    seed: int
    strength: float


class GridRequest(Table):
    """The axes of a grid, which has a cell for every combination of their values."""

    prompts: Annotated[tuple[Annotated[str, Field(max_length=MAX_CAPTION_BYTES)], ...], *_Axis]
    steps: Annotated[tuple[Count, ...], *_Axis]
    seeds: Annotated[tuple[Annotated[Count, Field(lt=2**63)], ...], *_Axis]
    strengths: Annotated[tuple[_Strength, ...], *_Axis]
    look: dict[str, Any]  # the config keys that change a picture, such as `preview_steps`

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        values = self.prompts, self.steps, self.seeds, self.strengths
        return dict(zip(Cell._fields, values, strict=True))

    @property
    def cells(self) -> list[Cell]:
        return [Cell(*values) for values in itertools.product(*self.axes.values())]


def cell_path(run: RunReader, request: GridRequest, cell: Cell, suffix: str = ".png") -> Path:
    """Returns a sample's file. Every cell of the base model, at step 0 or at strength 0, shares
    one for its prompt and seed."""
    step, strength = _step_and_strength(cell)
    key = cell.prompt, cell.seed, float(strength), request.look
    return scores.grid_path(run.folder, step, key, suffix)


def read_still(run: RunReader, request: GridRequest, cell: Cell) -> Pixels:
    """Returns a cell's picture, or its clip's middle frame, as (height, width, 3)."""
    picture: Pixels = read_strip(cell_path(run, request, cell))[0]
    return picture


def is_drawn(run: RunReader, request: GridRequest, cell: Cell) -> bool:
    """Returns whether the run has a cell's sample, undamaged."""
    with suppress(DamagedError):
        if is_failed_sample(read_still(run, request, cell)):
            return False
        return not run.config.fps or bool(read_mp4_bytes(cell_path(run, request, cell, ".mp4")))
    return False


def _store(run: RunReader, request: GridRequest, cell: Cell, pixels: Pixels) -> None:
    files = Samples(pixels[None], [(cell.seed, cell.prompt)], run.config.fps).files()
    for ending, content in files.items():
        atomic.write(cell_path(run, request, cell, ending[-4:]), content)


def _remember(run: RunReader, request: GridRequest) -> None:
    """Lists a grid in its run, as the newest."""
    history = _request_history(run)
    if not history or history[-1] != request:
        text = request.model_dump_json(indent=1)
        name = f"grid_{len(history) + 1:07d}_{cache.digest(text)[:8]}.json"
        atomic.write(run.folder / scores.GRIDS_FOLDER / name, text.encode())


def stored_requests(run: RunReader) -> list[GridRequest]:
    """Returns the grids that were asked of a run, each once, the newest first."""
    history = reversed(_request_history(run))
    return list({request.model_dump_json(): request for request in history}.values())


def _request_history(run: RunReader) -> list[GridRequest]:
    requests = []
    for path in sorted((run.folder / scores.GRIDS_FOLDER).glob("grid_*.json")):
        with suppress(ValueError):  # its samples remain, and asking again lists it again
            requests.append(GridRequest.model_validate_json(read_file(path, _MAX_REQUEST_BYTES)))
    return requests


class Adapters:
    """A run's adapters by step. A run with `keep_checkpoints` prunes while a model loads, so the
    few that it has are held in memory from when they are first asked for."""

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self._held: dict[int, tuple[Adapter, int | None]] = {}

    def step(self, step: Any) -> Any:
        """Returns the number of the newest step for None, and of the best for "best"."""
        if step is not None and step != "best":
            return step
        checkpoint = self.run.checkpoint(step)
        if self.run.config.keep_checkpoints:
            self._held[checkpoint.step] = checkpoint.adapter, _written(self.run, checkpoint.step)
        return checkpoint.step

    def get(self, step: int) -> tuple[Adapter, int | None]:
        """Returns a step's adapter, and when its checkpoint was written. Step 0 has the newest."""
        if step in self._held:
            return self._held[step]
        written = _written(self.run, step)
        found = self.run.adapter(step or None), written
        if self.run.config.keep_checkpoints:
            self._held[step] = found
        return found

    def hold(self, steps: Iterable[int]) -> None:
        """Makes sure of these steps for later, or raises and names the nearest that there are."""
        for step in sorted(set(steps) - {0}):  # the oldest is the next to be pruned
            if self.run.config.keep_checkpoints or step not in self.run.checkpoints():
                self.get(step)


def draw_grid(
    run: RunReader, axes: Mapping[str, Any], settings: Mapping[str, Any], progress: bool
) -> GridRequest:
    """Draws the cells of a grid that the run lacks, and lists the grid in the run."""
    adapters = Adapters(run)
    request = make_request(adapters, axes, settings)
    fill(request, adapters, settings, progress, partial(_remember, run, request))
    with suppress(TunebookError):  # a folder that cannot be written can still be read
        if request not in stored_requests(run):
            _remember(run, request)
    return request


def diffusion_record(run: RunReader) -> DiffusionRecord:
    run.require(isinstance(run.record, DiffusionRecord), "sample grids or scores")
    if not (record := record_of(run)).family:
        raise TunebookError(f"{run.folder}: has no checkpoint yet")
    return record


def reads_text(record: DiffusionRecord) -> bool:
    return record.family != "ddpm"


def make_request(
    adapters: Adapters, axes: Mapping[str, Any], settings: Mapping[str, Any]
) -> GridRequest:
    """Returns the grid of these `prompts`, `steps`, `seeds` and `strengths`. One that is None is as
    in the run's previews, at its newest checkpoint. This needs no framework."""
    run = adapters.run
    record, config = diffusion_record(run), run.config
    for key in settings.keys() - (known := (*_LOOK, *_MACHINE, CONTROL, _NEGATIVE)):
        raise TunebookError(f"{key} is no setting of samples; {suggest(key, known)}")
    look = _look(config, settings) | _control(record, settings) | _family_code(record)
    usual = {
        "prompts": preview_prompts(record) if reads_text(record) else [""],
        "seeds": range(config.seed, config.seed + config.preview_count),
        "strengths": [1],
    }
    given = {key: _axis_values(key, value) for key, value in axes.items() if value is not None}
    steps = [adapters.step(step) for step in given.get("steps", [None])]
    try:
        request = GridRequest.model_validate(usual | given | {"steps": steps, "look": look})
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    if any(request.prompts) and not reads_text(record):
        raise TunebookError(f"{config.model}: reads no text; leave out the prompts")
    if (count := math.prod(map(len, request.axes.values()))) > MOST_CELLS:
        raise TunebookError(f"{count:,} samples are more than a grid's limit of {MOST_CELLS:,}")
    if config.trigger:
        prompts = dict.fromkeys(
            words.fill_placeholder(prompt, config.trigger) for prompt in request.prompts
        )
        request = request.model_copy(update={"prompts": tuple(prompts)})
    elif any(map(words.TRIGGER_PLACEHOLDER.search, request.prompts)):
        if record.rules.refuses_unfilled_trigger:  # or else it may have trained on it as it stands
            raise TunebookError(f"{run.folder}: has no `trigger` for [trigger]; write the words")
        warn("[trigger] is read as it stands, since this run has no `trigger`")
    return request


def _look(config: DiffusionConfig, settings: Mapping[str, Any]) -> dict[str, Any]:
    changed = revise(config, {**settings, "buckets": None})
    look = changed.model_dump(mode="json", include=set(_LOOK))
    if changed.negative_prompt or config.negative_prompt:  # so that earlier grids keep their keys
        look[_NEGATIVE] = changed.negative_prompt or ""
    if config.fps:  # a clip has the previews' shape, but for what is given
        frames, height, width = settings.get("preview_bucket") or sample_view(config).bucket
        width, height = base_size(changed) if settings.get("resolution") else (width, height)
        frames = max(changed.frames or ()) if settings.get("frames") else frames
        look |= {"resolution": None, "frames": None, "preview_bucket": [frames, height, width]}
    return look


def _control(record: DiffusionRecord, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a look that says which pictures the samples start from, by content."""
    config = revise(record.user_config, {CONTROL: settings.get(CONTROL)})
    refuse_miscounted_preview_controls(config)
    if files := as_tuple(config.preview_control):
        paths = config.model_dump(mode="json", include={CONTROL})
        return paths | {_CONTENT: " ".join(map(digest_of, files))}
    return {_CONTENT: " ".join(as_tuple(record.preview_control))} if record.preview_control else {}


def _family_code(record: DiffusionRecord) -> dict[str, str]:
    """Returns the part of a look by which an edit to a user's family has its samples drawn again.
    Where that family is not at hand, those of the run's own code can still be shown."""
    code = record.family_code
    with suppress(TunebookError):
        if (now := models.family_code(record)) and models.is_other_code(code, now):
            warn(
                f"{record.user_config.out}: the code of its family is not what trained it, and "
                "these samples are the present code's"
            )
            code = now
    return {_CODE: code} if code else {}


def as_settings(look: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that give a request this look. For `quantize`, None is a choice."""
    given = {key: value for key, value in look.items() if key not in (_CONTENT, _CODE)}
    return {key: value for key, value in given.items() if value is not None or key == "quantize"}


def _axis_values(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    values = list(itertools.islice([given] if is_one else given, MOST_CELLS + 1))
    if len(values) > MOST_CELLS:
        raise TunebookError(f"the {name} are more than a grid's limit of {MOST_CELLS:,}")
    return values


def sampler_record(
    run: RunReader, request: GridRequest, settings: Mapping[str, Any]
) -> DiffusionRecord:
    machine = {key: settings[key] for key in _MACHINE if key in settings}
    return for_sampling(record_of(run), as_settings(request.look) | machine)


def fill(
    request: GridRequest,
    adapters: Adapters,
    settings: Mapping[str, Any],
    progress: bool,
    on_first_samples: Callable[[], object] = lambda: None,
) -> None:
    """Draws and stores what the grid lacks. If that is nothing, no model loads. `on_first_samples`
    is called once some are stored."""
    run = adapters.run
    absent = (cell for cell in request.cells if not is_drawn(run, request, cell))
    missing = list({cell_path(run, request, cell): cell for cell in absent}.values())
    if not missing:
        return
    adapters.hold(cell.step for cell in missing if cell.strength)
    record = sampler_record(run, request, settings)
    with progress_bar(0, len(missing), "Drawing samples", progress, "sample") as show:
        for message in ask(Sampler, record, Sampler.read, request.prompts):
            warn(message)
        missing.sort(key=_step_and_strength)
        done, size = 0, 1 if run.config.fps else _AT_A_TIME
        for (step, strength), same in itertools.groupby(missing, _step_and_strength):
            (adapter, written), cells = adapters.get(step), list(same)
            for some in (cells[start : start + size] for start in range(0, len(cells), size)):
                drawn = ask(
                    Sampler,
                    record,
                    Sampler.draw,
                    adapter,
                    dict.fromkeys(adapter.alphas, strength),
                    [(cell.seed, cell.prompt) for cell in some],
                )
                if _written(run, step) != written and not _was_pruned(run, step):
                    raise TunebookError(f"{run.folder}: went back to before step {step} meanwhile")
                for cell, pixels in zip(some, drawn.pixels, strict=True):
                    _store(run, request, cell, pixels)
                if not done:
                    on_first_samples()
                show(done := done + len(some), "")


def _written(run: RunReader, step: int) -> int | None:
    """Returns when a step's checkpoint was written, if it is there."""
    with suppress(OSError):
        return checkpoints.path_of(run.folder, step).stat().st_mtime_ns
    return None


def _was_pruned(run: RunReader, step: int) -> bool:
    saved = run.checkpoints()
    return step not in saved and max(saved, default=0) > step


def _step_and_strength(cell: Cell) -> tuple[int, float]:
    """Returns what decides a cell's weights, which is (0, 0) for the base model."""
    return (cell.step, cell.strength) if cell.step and cell.strength else (0, 0)


def for_sampling(record: DiffusionRecord, changes: Mapping[str, Any]) -> DiffusionRecord:
    """Returns a run's model and preview settings with no data, for whatever this machine has."""
    require("torch", "Drawing samples", "torch", "diffusers")
    no_data = dict.fromkeys(
        [
            "examples",
            "repeats",
            "masks",
            "held_out",
            "class_prompt",
            "class_data",
            "class_word",
            "lora_dropout",
            "optimizer_args",
            "preview_control",
        ]
    )
    here = {"backend": None, "device": "auto", "prompt": record.usual_prompt, "optimizer": "adamw"}
    if changes.keys() & {"resolution", "frames"}:  # which then shape a video model's samples
        here |= {"buckets": None, "preview_bucket": None, "resolutions": None}
        record = replace(record, defaults=record.defaults | {"preview_bucket": None})
    user_config = revise(record.user_config, {**no_data, **here, **changes})
    return replace(record, user_config=user_config, examples=(), active=(), class_active=())


def fill_samples(run: RunReader, steps: Sequence[int]) -> None:
    """Stores the previews that training would have drawn at these checkpoints."""
    record = for_sampling(record_of(run), {})

    def draw(adapter: Adapter, strength: float) -> Files:
        strengths = dict.fromkeys(adapter.alphas, strength)
        return ask(Sampler, record, Sampler.draw, adapter, strengths, None).files()

    sampling_process.fill_samples(run, steps, draw)


class Sampler:
    """Draws with any weights outside training, in the process that `launch` keeps for that."""

    def __init__(self, record: DiffusionRecord) -> None:
        self._record, self._pretrained = record, models.model_of(record)
        self._family = models.load_family(self._pretrained)
        self._setup = self._setup_for(record, State({}))
        self._shapes = lru_cache(partial(shapes_of, self._family))
        self._prompts: dict[str, None] = {}
        self._loaded: dict[object, tuple[DiffusionSetup, Learner]] = {}

    def _setup_for(self, record: DiffusionRecord, fixed: State) -> DiffusionSetup:
        return make_setup(record.user_config.out, record, self._pretrained, self._family, fixed)

    def _state(self, adapter: Adapter) -> State:
        return state_of(adapter, self._shapes(has_text_layers(adapter.alphas)), adapter.name, [])

    def describe(self, adapter: Adapter) -> tuple[list[str], Labels, bool]:
        """Returns the layers that samples use, the previews' labels, and whether the model reads
        text. Raises if the adapter is for another model."""
        layers = list(self._state(adapter).alphas)
        return layers, self._setup.preview_labels(), self._setup.data.conditioning is not None

    def read(self, prompts: Sequence[str]) -> list[str]:
        """Takes the prompts that are to come, so that the encoder loads once for all of them.
        Returns any warnings."""
        setup, self._prompts = self._setup, dict.fromkeys(prompts)
        idle = idle_settings(setup.record, setup.family)
        warnings = [text for key, text in idle.items() if key in ("preview_guidance", _NEGATIVE)]
        encoders = setup.family.encoders(setup.config)
        if encoders and (lost := encoders.lost_words([*prompts, negative_prompt(setup.config)])):
            heading = "some prompts are longer than the encoder takes, and lose these words:"
            warnings.append(listed(heading, [f"{words:.1000}" for words in lost.values()]))
        return warnings

    def draw(
        self, adapter: Adapter, strengths: Mapping[str, float], labels: Labels | None
    ) -> Samples:
        """Draws samples with each layer at its strength. The model stays loaded while only the
        values of its layers change, and no text has to be encoded."""
        state = self._state(adapter)
        weights, buffers = kinds.at_strengths(
            state.weights, {k: strengths[k] for k in state.alphas}
        )
        state = replace(state, weights=weights, buffers=buffers)
        record = self._record_for(state)
        in_model, fixed = divided(state, live_parts(self._family, record.user_config))
        shapes = {name: weight.shape for name, weight in in_model.weights.items()}
        key = cache.digest_of_layers(fixed), repr((shapes, in_model.alphas))
        setup = self._loaded[key][0] if key in self._loaded else self._setup_for(record, fixed)
        labels = labels or setup.preview_labels()
        if texts := setup.data.conditioning:
            texts.include([*self._prompts, *(prompt for _, prompt in labels)], setup.sample_control)
        if key not in self._loaded or (texts and not texts.are_encoded()):
            self._loaded.clear()  # no encoder is in memory beside the denoiser
            release()
            if texts:
                texts.prepare()
            self._loaded[key] = setup, setup.learner(in_model, 0)
        learner = self._loaded[key][1]
        learner.assign(in_model.weights | in_model.buffers)
        return setup.sample(learner, labels)

    def _record_for(self, adapter: State) -> DiffusionRecord:
        """Returns the record of a run that could have trained these layers. With CLIP in its model,
        another checkpoint or strength needs no other encodings."""
        is_on_clip = within(adapter, self._family.clip_parts).alphas
        is_live = is_on_clip and self._record.user_config.backend != "mlx"
        changes: dict[str, Any] = {"lokr_factor": None, "lokr_full_rank": None}
        changes |= {"adapter": adapter.kind, "text_encoder_learning_rate": 1 if is_live else None}
        user_config = revise(self._record.user_config, changes)
        return replace(self._record, user_config=user_config)

    def reproduce(self, pictures: Sequence[Pixels]) -> Sequence[Pixels]:
        """Returns the nearest that the model could draw to these: what its VAE makes of them."""
        from tunebook.diffusion.latent import round_trip

        if self._setup.data.conditioning is None:
            return pictures
        return round_trip(self._setup.pretrained, self._setup.config.device, pictures)
