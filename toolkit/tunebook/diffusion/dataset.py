"""Pictures and clips as batches: which a step gets, how each is shown, and with what caption."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.data import buckets
from tunebook.data.buckets import View
from tunebook.data.data_file import DataFile, Size
from tunebook.data.examples import loss_weights, repeated
from tunebook.diffusion.checks import needed_texts, with_class_word
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Encoders, Family, control_key, has_controls
from tunebook.diffusion.inputs import (
    DROPPED,
    Inputs,
    Originals,
    class_picture_name,
    class_pictures,
    user_class_pictures,
)
from tunebook.diffusion.loss import DROPOUT_SEED, OF_CLASS
from tunebook.diffusion.noise import clean_and_noise, conditions, host_values, mix
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError, listed
from tunebook.runs import cache
from tunebook.runs.cache import Encoder
from tunebook.training.streams import Draw, Purpose, fixed_draws, seed_of, stream, training_draws
from tunebook.training.task import Arrays, Pixels, Track, untracked
from tunebook.training.workers import ALONE, Workers


@dataclass(frozen=True)
class Framing:
    """The buckets that a run's examples go into."""

    # By example: the centre crop of each window at each resolution, the largest first.
    centres: dict[int, list[View]]
    left_out: dict[int, str]  # why each other example is in no bucket
    warnings: list[str]


def assign_buckets(record: DiffusionRecord, family: Family, has_buckets: bool) -> Framing:
    config: DiffusionConfig = record.config
    examples = dict(zip(record.active, record.in_use, strict=True))
    configs = buckets.at_each_resolution(config)
    if not family.frame_step:
        buckets.sizes(config, family.multiple, has_buckets)  # of samples
        levels = [buckets.sizes(sized, family.multiple, has_buckets) for sized in configs]
        nearest = {
            index: [
                buckets.centre_view(
                    example,
                    buckets.nearest((example.width, example.height), sizes),
                    family.multiple,
                )
                for sizes in levels
            ]
            for index, example in examples.items()
        }
        return Framing(nearest, {}, [])

    choices = [buckets.clip_buckets(sized, family.multiple, family.frame_step) for sized in configs]
    centres, left_out, retimed = {}, {}, []
    for index, example in examples.items():
        clip, windows = (
            ((example.width, example.height), example.frames, example.seconds),
            config.windows or 1,
        )
        try:
            views = [
                v
                for among in choices
                for v in buckets.centred_views(*clip, among, config.fps, windows)
            ]
            if has_controls(family, config) and views[0].bucket[0] == 1:
                raise ValueError("is one frame, and image-to-video learns what follows the first")
        except ValueError as error:
            left_out[index] = str(error)
            continue
        centres[index] = views
        if (window := views[0].window) and window.fps != config.fps:
            retimed.append(f"{example.path}: {window.frames} frames at {window.fps:g} fps")

    short = [f"{examples[index].path}: {cause}" for index, cause in left_out.items()]
    if short and all(examples[index].held_out for index in centres):
        raise TunebookError(
            listed(f"{record.user_config.data}: no clip is long enough to train on", short)
            + "\nGive `frames` or `buckets` a shorter length, or raise `fps`"
        )
    held_out = {index: example.path for index, example in examples.items() if example.held_out}
    found = {
        "there is no held-out loss, since every held-out clip is too short:": (
            list(held_out.values()) if held_out.keys() <= left_out.keys() else []
        ),
        "these clips are left out; add a shorter length to `frames` or `buckets`:": short,
        f"these clips are too short at {config.fps:g} fps, but have just a bucket's frames, so "
        "each is used at its own rate:": retimed,
    }
    return Framing(centres, left_out, [listed(h, lines) for h, lines in found.items() if lines])


_LABELS = {"texts": "Encoding captions", "controls": "Encoding controls"}
_Maker = tuple[Encoder, Callable[[], Any]]


@dataclass(frozen=True)
class Control:
    """An edit's input, or a clip's first frame."""

    name: str  # says what it was made from
    pixels: Callable[[], Pixels]
    frames: int = 1  # of the clip that it starts
    references: tuple["Control", ...] = ()  # the controls that the model is given after this one

    @property
    def in_order(self) -> tuple["Control", ...]:
        """This control, and then its references."""
        return self, *self.references


class Conditioning:
    """The encodings of a run's texts and controls, which are kept in the cache."""

    def __init__(self, encoders: Encoders) -> None:
        self._encoders = encoders
        # The place of each in the cache, with its encoder and a function that gives its input.
        self.entries: dict[Path, _Maker] = {}

    def include(self, texts: Iterable[str], control: Control | None = None) -> None:
        for text in texts:
            self.entries.update((entry, maker) for entry, maker, _ in self._entries(text, control))

    def are_encoded(self) -> bool:
        return all(map(cache.find, self.entries))

    def prepare(self, track: Track = untracked, workers: Workers = ALONE) -> None:
        for entry_type, label in _LABELS.items():
            with workers.share(
                [at for at in self.entries if at.parent.name == entry_type]
            ) as share:
                if share:
                    encoder, _ = self.entries[share[0]]
                    cache.fill({at: self.entries[at][1] for at in share}, encoder, track, label)

    def read(self, text: str, control: Control | None = None) -> Arrays:
        found = dict(self._encoders.tokenize(text))
        for entry, maker, slot in self._entries(text, control):
            self.entries.setdefault(entry, maker)
            encoded = cache.read(entry, self.prepare)  # the cache may be emptied under the run
            found |= {control_key(name, slot): values for name, values in encoded.items()}
        return found

    def _entries(self, text: str, control: Control | None) -> Iterator[tuple[Path, _Maker, int]]:
        """Yields each encoding's place and maker, and which control it is of; a text's is 0."""
        reader, viewer = self._encoders.text, self._encoders.control
        controls = control.in_order if control else ()
        if controls and self._encoders.text_sees_control:
            place = cache.path("texts", text, *(each.name for each in controls), reader.identity)
            yield place, (reader, lambda: (text, *(each.pixels() for each in controls))), 0
        else:
            yield cache.path("texts", text, reader.identity), (reader, lambda: text), 0
        if viewer:
            for slot, each in enumerate(controls):
                place = cache.path("controls", each.name, each.frames, viewer.identity)
                yield place, (viewer, partial(_with_frames, each)), slot


def _with_frames(control: Control) -> tuple[Pixels, int]:
    return control.pixels(), control.frames


def class_draws(seed: int, draws: Sequence[Draw], examples: Sequence[int]) -> list[Draw]:
    """Returns a class picture to go with each draw, at a noise level of its own."""
    partners = []
    for slot, draw in enumerate(draws):
        pick, jitter = stream(seed, Purpose.CLASS_PICTURE, draw.position).random_sample(2)
        example, level = examples[int(pick * len(examples))], (slot + jitter) / len(draws)
        partners.append(Draw(example, level, Purpose.CLASS_NOISE, draw.position))
    return partners


class PictureDataset:
    """Constructing this dataset touches no files. With no `folder`, it can only fill the cache."""

    def __init__(
        self,
        folder: Path | None,
        record: DiffusionRecord,
        family: Family,
        encoders: Encoders | None,
    ) -> None:
        self._examples = record.examples
        self._config: DiffusionConfig = record.config
        self._objective = family.objective
        self.originals = Originals(record)
        self.inputs = Inputs(folder, record, encoders.picture if encoders else None)
        self.conditioning = Conditioning(encoders) if encoders else None
        self.has_controls = has_controls(family, self._config)

        self.framing = assign_buckets(record, family, has_buckets=encoders is not None)
        self._centres = self.framing.centres
        self._training = [i for i in self._centres if not record.examples[i].held_out]
        self._held_out = [i for i in self._centres if record.examples[i].held_out]
        self.buckets: dict[tuple[int, ...], list[int]] = defaultdict(list)
        groups: dict[object, list[int]] = defaultdict(list)
        times = repeated(record, self._training)
        for index, count in zip(self._training, times, strict=True):
            for bucket in dict.fromkeys(view.bucket for view in self._centres[index]):
                self.buckets[bucket] += [index] * count
            for key in dict.fromkeys(view.batch_key for view in self._centres[index]):
                groups[key] += [index] * count
        # A batch comes from one group: a bucket, or those of it whose references have like shapes.
        self._groups = list(groups.values())
        self.batch_views = [  # one input of each group
            next(view for view in self._centres[indices[0]] if view.batch_key == key)
            for key, indices in groups.items()
        ]

        counts = {
            self.centre(bucket).size: len(indices) for bucket, indices in self.buckets.items()
        }
        self.class_pictures = class_pictures(record, counts)
        self._user_class = user_class_pictures(record, list(counts))
        self._class_examples = defaultdict(list, self._user_class)
        for number, picture in enumerate(self.class_pictures):
            self._class_examples[picture.size].append(~number)

        if self.conditioning and not self.has_controls:
            self.conditioning.include(needed_texts(record))
        elif self.conditioning:
            for index, view in self._all_views():
                example = self._examples[index]
                texts = example.captions(self._config)
                texts += [with_class_word(text, self._config) for text in texts]
                if self._config.caption_dropout:
                    texts = [*texts, ""]
                self.conditioning.include(texts, self._control(example, view))

    def prepare(self, track: Track, workers: Workers) -> list[str]:
        """Decodes and encodes every view that the run folder lacks, and returns any warnings. Class
        pictures must already be drawn."""
        shown = [(self._examples[index], view) for index, view in self._all_views()]
        images = [self.originals.picture(example, view) for example, view in shown]
        masks = [
            (example.path, mask)
            for example, view in shown
            if (mask := self.originals.mask(example, view))
        ]
        by_view = [self.originals.controls(*pair) for pair in shown if self.has_controls]
        # Folder by folder, so that a file's views are made in a row.
        controls = [control for slot in zip(*by_view, strict=True) for control in slot]
        images += [picture.input for picture in self.class_pictures]
        images = list({image.name: image for image in images}.values())
        with (
            workers.share([image for image in images if not image.fps]) as my_pictures,
            workers.share([image for image in images if image.fps]) as my_clips,
            workers.share([*(mask for _, mask in masks), *controls]) as my_partners,
        ):
            self.inputs.prepare([*my_pictures, *my_clips], my_partners, track)
        self.originals.forget()
        blank = [*dict.fromkeys(path for path, mask in masks if not self.inputs.pixels(mask).any())]
        heading = "a crop of each of these leaves out all that its mask keeps, and teaches nothing:"
        return [listed(heading, blank)] if blank else []

    def plan(self, step: int) -> list[Draw]:
        seed, power = self._config.seed, self._config.timestep_power
        draws = training_draws(seed, step, self._config.batch_size, self._groups)
        if self._class_examples:
            draws += class_draws(seed, draws, self._class_examples[self._size(draws[0])])
        return [draw._replace(level=draw.level**power) for draw in draws]

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        curves, groups = {}, {"fixed_loss": self._training, "held_out_loss": self._held_out}
        count = self._config.evaluation_draws
        for curve, indices in groups.items():
            batches = defaultdict(list)
            for draw in fixed_draws(len(indices), count) if indices else ():
                index = indices[draw.example]
                batches[self._centres[index][0].batch_key].append(draw._replace(example=index))
            if batches:
                curves[curve] = list(batches.values())
        return curves

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """Returns `noised` and `target`, each (n, channels, ...); `timestep`, `signal`, `sigma`
        and `weight`, each (n,); what the model is conditioned on; and what the log keeps."""
        size = self._size(draws[0])  # class pictures come last, and take the batch's size
        draws = draws if rows is None else [draws[row] for row in rows]
        loaded = [self._row(draw, size) for draw in draws]
        batch = {key: _stacked([row[key] for row in loaded]) for key in loaded[0]}
        clean, noise = batch.pop("clean"), batch.pop("noise")
        levels = self._objective.noise_levels([draw.level for draw in draws], clean.shape[1:])
        noised = mix(clean, noise, levels["signal"], levels["sigma"])
        target = self._objective.target(clean, noise, levels)
        if (gamma := self._config.min_snr_gamma) and draws[0].purpose != Purpose.FIXED_NOISE:
            batch["weight"] = batch["weight"] * self._objective.min_snr_weights(levels, gamma)
        batch |= levels | {"noised": noised, "target": target}
        if self._config.backend != "torch":
            return batch
        if self._config.lora_dropout and draws[0].purpose != Purpose.FIXED_NOISE:
            seeds = [seed_of(self._config.seed, Purpose.FORWARD, draw.position) for draw in draws]
            batch[DROPOUT_SEED] = np.array(seeds, object)
        if OF_CLASS + "text_mask" in batch:
            of_class = batch | {"text_mask": batch[OF_CLASS + "text_mask"]}
            batch[OF_CLASS + "text_length"] = host_values(of_class)["text_length"]
        return batch | host_values(batch)

    def name(self, draw: Draw) -> str:
        index = draw.example
        return self._examples[index].path if index >= 0 else class_picture_name(index)

    def views(self, index: int) -> list[View]:
        """Returns what training may show of an example."""
        example = self._examples[index]
        if example.held_out or index not in self._centres:
            return []
        by_size = groupby(self._centres[index], lambda view: view.size)
        return [
            v for _, centres in by_size for v in buckets.views(example, list(centres), self._config)
        ]

    def centre(self, bucket: tuple[int, ...]) -> View:
        """Returns one of a bucket's inputs."""
        return next(v for v in self._centres[self.buckets[bucket][0]] if v.bucket == bucket)

    def _size(self, draw: Draw) -> Size:
        if draw.purpose == Purpose.FIXED_NOISE:
            return self._centres[draw.example][0].size
        return self.batch_views[draw.bucket].size

    def _control(self, example: DataFile, view: View) -> Control:
        first, *references = (
            Control(picture.name, partial(self.inputs.pixels, picture))
            for picture in self.originals.controls(example, view)
        )
        return replace(
            first, frames=view.window.frames if view.window else 1, references=tuple(references)
        )

    def _all_views(self) -> Iterator[tuple[int, View]]:
        curves = self.evaluation_batches().values()
        evaluated = {draw.example for batches in curves for draws in batches for draw in draws}
        for index, centres in self._centres.items():
            fixed = centres[:1] if index in evaluated else []
            for view in dict.fromkeys(self.views(index) + fixed):
                yield index, view
        for size, indices in self._user_class.items():
            yield from ((index, View(size)) for index in dict.fromkeys(indices))

    def _choose(self, draw: Draw, size: Size) -> tuple[View, int]:
        """Returns a view and a caption's number. Fixed noise always gets the centre, and the first
        window and caption. A class picture gets the centre too, and always has a caption."""
        if draw.purpose == Purpose.FIXED_NOISE:
            return self._centres[draw.example][0], 0
        config = self._config
        view, caption, drop = stream(config.seed, Purpose.CHOICE, draw.position).random_sample(3)
        views = [option for option in self.views(draw.example) if option.size == size]
        captions = self._examples[draw.example].captions(config)
        if self._examples[draw.example].is_class:
            return View(size), int(caption * len(captions))
        number = DROPPED if drop < config.caption_dropout else int(caption * len(captions))
        return views[int(view * len(views))], number

    def _row(self, draw: Draw, size: Size) -> Arrays:
        config = self._config
        mask, window, control = None, None, None
        if draw.example < 0:
            picture = self.class_pictures[~draw.example]
            image, size, original, corner = picture.input, picture.size, picture.size, (0, 0)
            number, text, weight = 0, config.class_prompt or "", config.prior_weight
        else:
            example, (view, number) = self._examples[draw.example], self._choose(draw, size)
            image = self.originals.picture(example, view)
            mask = self.originals.mask(example, view)
            control = self._control(example, view) if self.has_controls else None
            size, corner, window = view.size, view.corner(example), view.window
            original = example.width, example.height
            text = "" if number == DROPPED else example.captions(config)[number]
            weight = config.prior_weight if example.is_class else 1

        source = self.inputs.source(image)
        clean, noise = clean_and_noise(config, draw.purpose, draw.position, **source)
        facts = {"example": draw.example, "input": image.name, "caption": number}
        row = {key: np.array(value) for key, value in facts.items()}
        row |= {"clean": clean, "noise": noise, "weight": np.array(weight, np.float32)}
        if config.masks:
            whole = np.ones((1, *clean.shape[1:]), np.float32)
            row["mask"] = loss_weights(self.inputs.pixels(mask), clean.shape[1:]) if mask else whole
            row["mask_input"] = np.array(mask.name if mask else "")
        for slot, each in enumerate(control.in_order if control else ()):
            row[control_key("control_input", slot)] = np.array(each.name)
        if self.conditioning:
            row |= self.conditioning.read(text, control)
            row |= conditions(config.guidance, size, original, corner, window)
        if self.conditioning and config.class_word and draw.purpose != Purpose.FIXED_NOISE:
            # A dropped caption is no reason to let go of the prior.
            plain = with_class_word(example.captions(config)[max(number, 0)], config)
            row |= {OF_CLASS + k: v for k, v in self.conditioning.read(plain, control).items()}
        return row


def _stacked(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stacks arrays. Some models' texts have lengths of their own, and get zeros at their ends."""
    if len({row.shape for row in rows}) > 1:
        most = max(map(len, rows))
        rows = [np.pad(row, [(0, most - len(row))] + [(0, 0)] * (row.ndim - 1)) for row in rows]
    return np.stack(rows)
