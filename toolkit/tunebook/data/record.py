"""What a run on a folder records besides its settings: its files, and its published model."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tunebook.adapters.adapter import Adapter
from tunebook.data import clips
from tunebook.data.config import DatasetConfig, FolderConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import plain
from tunebook.data.words import has_trigger, with_trigger
from tunebook.errors import TunebookError, counted, suggest
from tunebook.runs.identity import Difference, Part
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.task import State

_MOST_COMPARED = 8  # files, to tell a folder by. Each may be a long clip
if TYPE_CHECKING:  # pydantic before 2.11 takes no default beside a bound
    import typing_extensions

    ConfigT = typing_extensions.TypeVar(
        "ConfigT", bound=FolderConfig, default=FolderConfig, covariant=True
    )
else:
    ConfigT = TypeVar("ConfigT", bound=FolderConfig)


@dataclass(frozen=True)
class Rules:
    """How a run reads its folder and its model. It keeps the rules that it began with, since
    others would give other examples or other bits."""

    reads_folder_names: bool = True  # as kohya does, for repeats and class pictures
    reads_mpo: bool = True
    trains_every_folder: bool = False  # even one that lies beside kohya's numbered folders
    decodes_tables_by_line: bool = False  # of captions
    refuses_held_out_copies: bool = True
    refuses_unfilled_trigger: bool = True
    refuses_other_prediction: bool = True  # a `v_prediction` that the scheduler contradicts
    takes_rank_of_start: bool = True  # into its config, if all its layers are from `start_from`
    checks_start_file: bool = True  # whenever it goes on
    names_t5_third_encoder: bool = False  # in the fingerprint of `start_from`
    guesses_single_file: bool = False  # as the likeliest model, with no encoder but CLIP and T5
    flattens_control: bool = False  # for a text encoder that sees it, as diffusers does


@dataclass(frozen=True)
class FolderRecord(Record[ConfigT]):
    # Every example that the run has ever had, only ever added to: the log refers to them by index.
    examples: tuple[DataFile, ...] = ()
    active: tuple[int, ...] = ()  # those in use now, in order, without class pictures
    class_active: tuple[int, ...] = ()
    excluded: tuple[str, ...] = ()  # the files that the folder's marks exclude
    marked_held_out: tuple[str, ...] = ()
    family: str | None = None
    model_revision: str | None = None
    start_fingerprint: str | None = None  # of the adapter in `start_from`
    rules: Rules = Rules()

    def job_differences(self, now: Self) -> Iterator[Difference]:
        old, new = self.user_config, now.user_config
        fingerprints = self.model_fingerprint, now.model_fingerprint
        if fingerprints[0] != fingerprints[1] if all(fingerprints) else old.model != new.model:
            text = f"model {new.model} has other weights than the run began with"
            yield Difference(Part.MODEL, "model", text)
        starts = self.start_fingerprint, now.start_fingerprint
        if bool(old.start_from) != bool(new.start_from) or (all(starts) and len(set(starts)) > 1):
            yield other_start(new)
        yield from _file_differences(self, now)

    def adapter(self, state: State) -> Adapter:
        return Adapter(
            state.weights,
            state.alphas,
            self.user_config.model,
            self.family,
            self.trigger,
            kind=state.kind,
        )

    @property
    def data_version(self) -> int:
        return zlib.crc32(repr(self.active).encode())

    def data_difference(self, saved: Record) -> str | None:
        trained = getattr(saved, "examples", ())
        if trained != self.examples[: len(trained)]:  # a run only adds to its list
            return "it was trained on other pictures, clips or songs"
        return None

    def moved_data(self, places: Collection[Path]) -> Path | None:
        """Returns the place that the run's files have moved to, if it is one of these. Files that
        are still in the run's own folders have only been copied."""
        config = self.config.dataset
        recorded = list(filter(None, (config.data, config.held_out, config.class_data)))
        trained = [file for file in self.in_use if not file.held_out]
        held_out = [file for file in self.in_use if file.held_out]
        for group in filter(None, (trained, held_out, self.class_in_use)):
            found = next((place for place in places if _holds(place, group)), None)
            if found and not any(_holds(folder, group) for folder in recorded):
                return found
        return None

    def example_called(self, name: Any) -> str:
        trained = [file.path for file in self.in_use + self.class_in_use if not file.held_out]
        if (path := plain(str(name))) not in trained:
            raise TunebookError(
                f'{self.user_config.out}: has not trained on "{name}"; {suggest(path, trained)}'
            )
        return path

    def example_names(self, indices: Sequence[int]) -> dict[int, str]:
        """Returns each example's path, but for class pictures and files no longer in use."""
        return {index: self.examples[index].path for index in set(indices) & set(self.active)}

    def indices_of(self, name: int | str) -> list[int]:
        """Returns the examples with this path. A class picture counts only if no other has it."""
        named = [at for at, file in enumerate(self.examples) if file.path == name]
        return [at for at in named if not self.examples[at].is_class] or named

    @property
    def in_use(self) -> list[DataFile]:
        return [self.examples[index] for index in self.active]

    @property
    def class_in_use(self) -> list[DataFile]:
        return [self.examples[index] for index in self.class_active]

    @property
    def usual_prompt(self) -> str:
        """The prompt of samples: the config's, or else the commonest caption."""
        config = self.user_config.dataset
        if config.prompt:
            return with_trigger(config.prompt, config.trigger) if config.trigger else config.prompt
        return self._commonest() or config.trigger or ""

    @property
    def trigger(self) -> str:
        """The trained words that call up the subject: the config's `trigger`, or its `prompt` or
        the folder's label if a caption has that, or else the commonest caption."""
        config, texts = self.user_config.dataset, self._trained_texts()
        if config.trigger:
            return config.trigger
        examples = [file for file in self.in_use if not file.held_out]
        labels = Counter[str | None]()
        for file in examples:
            labels[file.label] += file.repeats
        uncaptioned = {file.text(config) for file in examples if not file.caption}
        for words in (config.prompt, *(label for label, _ in labels.most_common(1))):
            if words and (words in uncaptioned or any(has_trigger(t, words) for t in texts)):
                return words
        return self._commonest()

    def _trained_texts(self) -> Counter[str]:
        counts, config = Counter[str](), self.user_config.dataset
        for file in self.in_use:
            if not file.held_out and (text := file.captions(config)[0]):
                counts[text] += file.repeats
        return counts

    def _commonest(self) -> str:
        return next((text for text, _ in self._trained_texts().most_common(1)), "")


FolderRecordT = TypeVar("FolderRecordT", bound=FolderRecord)


def other_start(config: FolderConfig) -> Difference:
    text = f"start_from {config.start_from} is not the adapter that the run began with"
    return Difference(Part.MODEL, "start_from", text)


def _file_differences(then: FolderRecord, now: FolderRecord) -> Iterator[Difference]:
    """Yields a difference for each file, under the name of the setting that gives that file."""
    if (then.in_use, then.class_in_use) == (now.in_use, now.class_in_use):
        return
    old, new = (
        {(_role_suffix(file), file.path): file for file in record.in_use + record.class_in_use}
        for record in (then, now)
    )
    gone, come = (
        {(file.path, file.digest, file.is_class) for key, file in one.items() if key not in other}
        for one, other in ((old, new), (new, old))
    )
    moved = gone & come
    for key in sorted(old.keys() | new.keys()):
        name, file = key[1] + key[0], new.get(key) or old[key]
        setting = "class_data" if file.is_class else "held_out" if file.held_out else "data"
        if (file.path, file.digest, file.is_class) in moved:
            if key not in new:
                continue
            name, setting = file.path, "held_out"
            change = "is held out now" if file.held_out else "is no longer held out"
        elif key not in old:
            change = "was added"
        elif key not in new:
            change = "was excluded" if file.path in now.excluded else "is gone"
        elif old[key].digest != file.digest:
            change = f"the {old[key].noun} changed"
        elif old[key].mask != file.mask:
            setting, change = "masks", "its mask changed"
        elif old[key].control != file.control:
            setting, change = "controls", _control_change(old[key], file, now.user_config.dataset)
        elif old[key].caption != file.caption:
            change = f"the caption changed from {old[key].caption!r:.80} to {file.caption!r:.80}"
        elif old[key] != file:
            change = "its repeats or its folder's words changed"
        else:
            continue
        yield Difference(Part.DATA, setting, f"{name}: {change}")


def _control_change(old: DataFile, new: DataFile, config: DatasetConfig) -> str:
    """Returns how an example's controls differ, with the folder if it has several."""
    before, after = old.control_digests, new.control_digests
    if not (old.references or new.references):
        return "its control changed"
    if len(before) != len(after):
        return f"it had {counted(len(before), 'control')}, and has {len(after)}"
    places = zip(config.control_folders, before, after, strict=False)
    changed = [str(folder) for folder, was, is_now in places if was != is_now]
    return f"its control in {' and in '.join(changed)} changed"


def _role_suffix(file: DataFile) -> str:
    held_out = " (held out)" if file.held_out else ""
    return f"{held_out} (class picture)" if file.is_class else held_out


def _holds(folder: Path, examples: Sequence[DataFile]) -> bool:
    """Returns whether a folder has at least half of some of these files, by name and content."""
    some, found = examples[:: math.ceil(len(examples) / _MOST_COMPARED)], 0
    for example in some:
        with suppress(ValueError):
            found += clips.digest(folder / example.path) == example.digest
    return 2 * found >= len(some)


def record_of(run: RunReader) -> FolderRecord:
    """Returns a run's record, or raises if it does not train on a folder."""
    record = run.record
    return run.require(record if isinstance(record, FolderRecord) else None, "folder of examples")


def trained_on(record: FolderRecord) -> list[DataFile]:
    """Returns the files that a run trains on now, class pictures included. Those that are held out,
    were taken out at a resume, or have no weight in a branch are not among them."""
    left_out = set(record.left_out)
    active = (index for index in (*record.active, *record.class_active) if index not in left_out)
    return [record.examples[index] for index in active if not record.examples[index].held_out]
