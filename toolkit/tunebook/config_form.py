"""A form for the settings that a DreamBooth run most often needs, which trains what it says and
keeps what is typed into it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tunebook import lab
from tunebook.config import Config, choose_job
from tunebook.data.folders import FolderWatch
from tunebook.data.record import FolderRecord, record_of
from tunebook.data.text_data import why_no_folder
from tunebook.errors import TunebookError, collected_notes, listed
from tunebook.launch import finding
from tunebook.launch.claim import own_record
from tunebook.run import Run
from tunebook.runs import atomic, lock
from tunebook.runs.identity import DEFINING, Difference, Part, differences, texts
from tunebook.runs.paths import as_tuple, config_paths
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record, is_run
from tunebook.text import parse_json, read_text
from tunebook.typed_numbers import whole_number
from tunebook.values import explain
from tunebook.views import instrument
from tunebook.views.dashboard import Dashboard
from tunebook.views.instrument import Instrument
from tunebook.views.markup import tag, words
from tunebook.views.page import Page

STAND_IN, LITTLE = "stand-in-", "little-flux"
MODELS = (
    f"{STAND_IN}flux-dev",
    LITTLE,
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-schnell",
    "black-forest-labs/FLUX.2-klein-base-4B",
    "Tongyi-MAI/Z-Image",
    "Qwen/Qwen-Image",
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "stabilityai/stable-diffusion-xl-base-1.0",
    "Lightricks/LTX-Video",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
)
BITS = {"as they are": None, "8 bits": 8, "4 bits": 4}
KEPT = ".tunebook-form.json"
_MOST_KEPT_BYTES = 1 << 20
# By a form's `data` and `out`, then by field: what the code said, and what was typed.
_Kept = TypeAdapter(dict[str, dict[str, tuple[str, str]]])


def _size(text: str) -> int | tuple[int, ...]:
    sides = tuple(map(whole_number, re.split(r"\s*[xX×*]\s*|,\s+", text.strip("()[]"))))
    return sides[0] if len(sides) == 1 else sides


def _path(text: str) -> str:
    """Returns a path without the quotes that a file manager copies with it."""
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" else text


@dataclass(frozen=True)
class Field:
    label: str
    empty: str  # what it means to leave it so
    advice: str = "Type some text."  # for a value that cannot be used
    parse: Callable[[str], Any] = str  # raises ValueError or KeyError


FIELDS = {
    "model": Field("Model", "a hub name, folder or file; type to see some", "Name a model.", _path),
    "data": Field("Folder of pictures", "", "Name the folder that holds your pictures.", _path),
    "prompt": Field("Prompt", "for pictures with no caption"),
    "trigger": Field("Trigger word", "none: captions stay as they are"),
    "class_data": Field("Class pictures", "a folder, for prior preservation", parse=_path),
    "steps": Field(
        "Steps", "the model's default", "Type a whole number from 1 to 9,999,999.", whole_number
    ),
    "learning_rate": Field(
        "Learning rate",
        "the model's default",
        "Type a number above 0, such as 0.0001 or 1e-4.",
        float,
    ),
    "resolution": Field(
        "Resolution",
        "the model's own; or width x height",
        "Type one side, such as 512, or width x height, such as 512x768. The most is 4,096.",
        _size,
    ),
    "quantize": Field("Frozen weights", "", "Choose one of these.", BITS.__getitem__),
    "out": Field("Run folder", "", "Name a folder.", _path),
}


def as_typed(key: str, value: Any) -> str:
    """Returns a config's value as its field shows it."""
    if key == "quantize":
        return next((name for name, bits in BITS.items() if str(bits) == str(value)), "")
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return "" if value is None else str(value)


def recall(file: Path, name: str, given: Mapping[str, str]) -> dict[str, str]:
    """Returns what was typed into a form before, but for fields whose code has changed since."""
    stored = _read_kept(file).get(name, {})
    return {key: typed for key, (code, typed) in stored.items() if given.get(key) == code}


def keep(file: Path, name: str, given: Mapping[str, str], typed: Mapping[str, str]) -> None:
    """Stores what has been typed into these fields, and leaves the others as they are stored."""
    earlier = _read_kept(file)
    edits = {key: edit for key, edit in earlier.get(name, {}).items() if key not in typed}
    edits |= {key: (given[key], text) for key, text in typed.items() if text != given[key]}
    if edits != earlier.get(name, {}):
        atomic.write(file, json.dumps(earlier | {name: edits}, indent=1).encode())


def recall_run(file: Path, out: str) -> list[Path]:
    """Returns the run, if any, that was last trained by a form whose code gives this `out`."""
    return list(map(Path, recall(file, f"run of {out}", {"folder": ""}).values()))


def keep_run(file: Path, out: str, folder: Path) -> None:
    keep(file, f"run of {out}", {"folder": ""}, {"folder": str(folder)})


def _read_kept(file: Path) -> dict[str, dict[str, tuple[str, str]]]:
    if not file.exists():
        return {}
    try:
        return _Kept.validate_python(parse_json(read_text(file, _MOST_KEPT_BYTES)))
    except ValueError:
        raise TunebookError(
            f"{file}: is damaged, so what was typed into the form is not known; delete it"
        ) from None


_FOLDERS = ("data", "class_data", "held_out", "masks", "controls")  # which go by their content
_MOST_CHANGES = 5  # that the page lists
_ONLY_NOISE = (
    "This model is a small stand-in with random weights: it shows every step in a minute, and "
    "draws only noise. Change Model to train a real one."
)
_ONLY_SHAPES = (
    "This is a teaching model, which draws coloured shapes at 64 pixels. To train on photos, "
    "change Model."
)


@dataclass(frozen=True)
class _Reading:
    """What the fields say."""

    values: dict[str, Any]  # by config key
    faults: dict[str, str]  # likewise; "" is for what no field holds
    config: Config | None
    passed: Path | None = None  # the last run folder that was passed over, as another run's


class Form(Instrument):
    """What `tb.form` returns. `start` is `tb.start`."""

    def __init__(self, values: Mapping[str, Any], start: Callable[[Config], Run]) -> None:
        self._start, self._open = start, lru_cache(8)(Run)
        self._given = {"model": MODELS[0], **values}
        self._initial = {key: as_typed(key, self._given.get(key)) for key in FIELDS}
        name = " -> ".join(filter(None, (self._initial["data"], self._initial["out"])))
        self._kept_as = Path(KEPT).absolute(), name, self._initial
        self._is_kept = True
        self._shown_runs: list[Path] = []
        self._watch = lru_cache(16)(FolderWatch)
        self._compared: dict[Path, tuple[object, list[str]]] = {}  # by run folder
        typed = self._initial | recall(*self._kept_as)
        super().__init__(
            "Tunebook form", self._show, lambda: self._shown_runs, polls=True, values=typed
        )

    @property
    def config(self) -> Config:
        """The config that the form says now. It raises if a field cannot be used."""
        return self._usable()[0]

    @property
    def run(self) -> Run:
        """The run of what the form says now, on its files as they are now. It raises if that has
        not been started."""
        config, passed = self._usable()
        folder = config.out if is_run(config.out) else passed
        if folder is None:
            raise TunebookError(f"{config.out}: what the form says now is not trained; press Train")
        reader = self._read_run(folder)
        changes = self._other_run(reader, config) or _unapplied(reader, config)
        if changes or folder != config.out:
            heading = f"{folder}: was not trained as the form says now; press Train"
            raise TunebookError(listed(heading, changes))
        return self._open(folder)

    def train(self) -> Run:
        """Checks what the form says now, starts or resumes it in the background, and returns the
        run. The Train button does the same."""
        config = self.config
        for folder in self._live_runs():
            if folder != config.out:
                raise TunebookError(
                    f"{folder}: is still training; press Stop before you start another run"
                )
        if is_run(config.out) and (changes := self._other_run(self._read_run(config.out), config)):
            raise TunebookError(
                listed(f"{config.out}: holds a different run", changes)
                + f"\nClear {FIELDS['out'].label}, or type a new one there, and press Train"
            )
        self._keep_run(config.out)  # first, since the kernel may be restarted at any moment
        run = self._start(config)
        self._shown_runs = [run.folder]
        self.wake()
        return run

    def _usable(self) -> tuple[Config, Path | None]:
        """Returns the config, judged by the files as they are now, and the run that it follows."""
        with self._building:
            if name := _sample_name(self._typed()[0]):
                lab.sample_model(name)
            self._compared.clear()
            reading = self._read()
        if reading.config is None:
            named = (f"{FIELDS[k].label}: {v}" if k else v for k, v in reading.faults.items())
            raise TunebookError(listed("the form cannot be used yet:", list(named)))
        return reading.config, reading.passed

    def _live_runs(self) -> list[Path]:
        """Returns the form's runs that are training, whichever kernel started them."""
        stored = recall_run(self._kept_as[0], self._initial["out"])
        return list(filter(lock.is_held, dict.fromkeys([*self._shown_runs, *stored])))

    def _keep_run(self, folder: Path) -> None:
        with suppress(TunebookError):  # a working folder may be read-only, which typing reports
            keep_run(self._kept_as[0], self._initial["out"], folder)

    def set_value(self, label: str, value: Any) -> None:
        super().set_value(label, value)
        if label not in FIELDS:
            return
        try:  # at once, since the kernel may be restarted next
            keep(*self._kept_as, {label: value})
        except TunebookError as error:
            lost = f"A restart will lose what you type here. {error}"
            self._memory.outcomes["Reset"], self._is_kept = words("div.tb-error", lost), False

    def _recall(self) -> None:
        """Takes up what has since been typed into another form of the same name."""
        if self._is_kept:
            self._memory.values.update(self._initial | recall(*self._kept_as))

    def _reset(self) -> None:
        self._memory.values.update(self._initial)
        keep(*self._kept_as, self._initial)

    def _typed(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the config's values, and the advice for each field that cannot be parsed."""
        values, faults = dict(self._given), dict[str, str]()
        for key, field in FIELDS.items():
            if (typed := self._memory.values[key]) != self._initial[key]:
                try:
                    values[key] = field.parse(typed.strip()) if typed.strip() else None
                except (ValueError, KeyError):
                    faults[key] = field.advice
        return {key: value for key, value in values.items() if value not in ("", None)}, faults

    def _read(self) -> _Reading:
        values, faults = self._typed()
        usual = finding.usual_folder(*(str(values.get(key, "")) for key in ("data", "model")))
        model = {"model": Path("models", values["model"])} if _sample_name(values) else {}
        try:
            config = Config(**{"out": usual, **values, **model})
        except ValidationError as error:
            keys = {str(fault["loc"][0]) if fault["loc"] else "" for fault in error.errors()}
            faults |= {key: FIELDS[key].advice for key in keys & FIELDS.keys()}
            return _Reading(values, faults or {"": explain(error)}, None)
        passed = None
        if "out" not in values:
            values["out"], passed = self._own_folder(usual, config)
        config = config.model_copy(
            update={"out": Path(os.path.realpath(os.path.expanduser(values["out"])))}
        )
        if is_run(config.out):
            config = _with_steps(self._read_run(config.out), config)
        return _Reading(values, faults, None if faults else config, passed)

    def _own_folder(self, usual: Path, config: Config) -> tuple[str, Path | None]:
        """Returns the folder that holds this run, or else the next, and the run before that."""
        passed = None
        for folder in filter(is_run, finding.numbered(usual).values()):
            if not finding.is_taken(folder):
                continue
            if not self._other_run(self._read_run(folder.resolve()), config):
                return finding.short_name(folder), passed
            passed = folder.resolve()
        return finding.short_name(finding.next_folder(usual)), passed

    def _read_run(self, folder: Path) -> RunReader:
        return as_run(self._open(folder))

    def _other_run(self, run: RunReader, config: Config) -> list[str]:
        """Returns why training this config could not go on in a run's folder."""
        status = run.status
        if not isinstance(run.record, FolderRecord):
            return [f"it is a {run.job.wording.title}"]
        if not status.step and not status.alive:
            return []
        return _other_settings(run, config) or self._other_files(run, config)

    def _other_files(self, run: RunReader, config: Config) -> list[str]:
        """Returns how the files differ from a run's. They are read again only after a change."""
        record = record_of(run)
        places = config_paths(config, _FOLDERS)
        versions = [(key, place, self._watch(place).version()) for key, place in places]
        key = versions, config.model, record.in_use, record.class_in_use
        known, changes = self._compared.get(run.folder, (None, []))
        if known != key:
            try:
                with collected_notes():  # Train says them
                    job, job_config = choose_job(
                        config.model_copy(update={"out": run.folder}), record
                    )
                    now = job.describe(job_config, None, own_record(job, record), None)
                changes = texts(differences(record, now), *DEFINING, Part.DATA)
            except TunebookError as error:
                changes = [str(error)]
            self._compared[run.folder] = key, changes
        return changes

    def _show(self, page: Page) -> None:
        reading = self._read()
        config, faults = reading.config, reading.faults
        if config and not config.data.is_dir():
            faults = faults | {"data": f"{config.data}: {why_no_folder(config.data)}"}
        if config:
            page.watch(*(path for _, path in config_paths(config)))
        out = str(reading.values.get("out", ""))
        page.add(*(_field(key, page.values[key], faults.get(key, ""), out) for key in FIELDS))
        with page.row():
            tip = "Check the pictures and the settings, then train what the form says now"
            page.button("Train", self.train, tip, is_enabled=not faults, is_primary=True)
            is_edited = any(page.values[key] != text for key, text in self._initial.items())
            tip = "Forget what was typed, and go back to what the cell's code says"
            page.button("Reset", self._reset, tip, is_enabled=is_edited)
        model = Path(str(reading.values.get("model"))).name
        code = _code(reading.values) if config else ""
        page.add(
            words("div.tb-error", faults.get("", "")),
            words("div.tb-note", _ONLY_NOISE if model.startswith(STAND_IN) else ""),
            words("div.tb-note", _ONLY_SHAPES if model == LITTLE else ""),
            words("pre.tb-code", code),
        )
        page.save(*instrument.text_drawing(code or "The form is not filled in yet"))

        # A run that is training stays in view, with its Stop button, while the form is changed.
        self._shown_runs = self._live_runs()[:1] or ([config.out] if config else [])
        if reading.passed and config and not is_run(config.out):
            changes = self._other_run(self._read_run(reading.passed), config)
            heading = f"Train starts {config.out.name}, since {reading.passed.name} is another run:"
            page.add(words("div.tb-note", listed(heading, changes, _MOST_CHANGES)))
        for folder in filter(is_run, self._shown_runs):
            run = self._open(folder)
            if lock.is_held(folder):
                self._keep_run(folder)  # code may have started it, from the form's config
            if config and (
                folder != config.out
                or self._other_run(as_run(run), config)
                or _unapplied(as_run(run), config)
            ):
                page.add(words("div.tb-note", "This run is not what the form says now."))
            page.cached("dashboard", folder, partial(self._dashboard_of, run)).build(page)

    def _dashboard_of(self, run: Run) -> Dashboard:
        for label in self._memory.values.keys() - FIELDS.keys():  # the last run's zoom and steps
            del self._memory.values[label]
        return Dashboard(as_run(run), partial(run.stop, wait=False), None)


def _sample_name(values: Mapping[str, Any]) -> str:
    model = values.get("model")
    is_one = isinstance(model, str) and (model.startswith(STAND_IN) or model == LITTLE)
    return str(model).removeprefix(STAND_IN) if is_one else ""


def _other_settings(run: RunReader, config: Config) -> list[str]:
    """Returns the settings that keep this config from going on in a run's folder."""
    status, config = run.status, _with_steps(run, config)
    found = _differences(run, config)
    changes = texts(found, *DEFINING)
    for difference in (each for each in found if each.part == Part.PATH):
        old, new = (getattr(each, difference.name) for each in (run.record.user_config, config))
        replaced = set(as_tuple(old)) - set(as_tuple(new))
        are_gone = all(os.path.isabs(path) and not os.path.exists(path) for path in replaced)
        has_moved = new and replaced and are_gone
        if old != new and not has_moved and difference.name not in _FOLDERS:
            changes.append(difference.text)
    total = config.steps or status.steps or 0
    has_no_steps_left = total < status.step or (total == status.step and not status.alive)
    return changes + (_unapplied(run, config) if has_no_steps_left else [])


def _unapplied(run: RunReader, config: Config) -> list[str]:
    return texts(_differences(run, _with_steps(run, config)), Part.OPTION)


def _differences(run: RunReader, config: Config) -> list[Difference]:
    """Returns how a config differs from a run, as far as that shows without reading any file."""
    record = run.record
    return differences(record, _with_config(record, config))


def _with_config(record: Record, config: Config) -> Record:
    return replace(record, user_config=type(record.user_config).model_construct(**dict(config)))


def _with_steps(run: RunReader, config: Config) -> Config:
    """Returns the config with the model's default steps written out, if the run has another total.
    An empty field means that default, where a config with no steps keeps the run's total."""
    record = run.record
    if config.steps or not isinstance(record, FolderRecord):
        return config
    steps = _with_config(record, config).config.steps
    return config if steps == record.config.steps else config.model_copy(update={"steps": steps})


def _field(key: str, text: str, fault: str, out: str) -> str:
    field = FIELDS[key]
    if key == "quantize":
        options = (words("option", name, selected=name == text) for name in BITS)
        control = tag("select", *options, name=key, aria_label=field.label)
    else:
        control = tag(
            "input",
            type="text",
            name=key,
            value=text,
            placeholder=out if key == "out" else field.empty,
            list="tunebook-models" if key == "model" else None,
            aria_invalid="true" if fault else None,
            spellcheck="false",
            data_eager=True,
        )
    models = tag("datalist", *(tag("option", value=name) for name in MODELS), id="tunebook-models")
    label = tag("label", words("span", field.label), control)
    return tag(
        "div.tb-field", label, models if key == "model" else "", words("span.tb-warning", fault)
    )


def _code(values: Mapping[str, Any]) -> str:
    """Returns Python that makes the same config."""
    spelt = {key: repr(to_jsonable_python(value)) for key, value in values.items()}
    texts = {key: str(v) for key, v in values.items() if isinstance(v, str | os.PathLike)}
    spelt |= {key: json.dumps(text, ensure_ascii=False) for key, text in texts.items()}
    if name := _sample_name(values):
        spelt["model"] = f"tb.sample_model({json.dumps(name)})"
    return "config = tb.Config(\n" + "".join(f"    {k}={v},\n" for k, v in spelt.items()) + ")"
