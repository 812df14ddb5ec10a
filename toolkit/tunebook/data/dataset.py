"""Pictures and clips as batches: which a step gets, how each is shown, and with what caption."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebook.core.errors import listed
from tunebook.core.noise import clean_and_noise, conditions, mix
from tunebook.core.protocols import Arrays, Encoders, Family, Track
from tunebook.core.settings import Settings, Size
from tunebook.core.streams import Draw, Purpose, class_draws, fixed_draws, stream, training_draws
from tunebook.core.team import Team
from tunebook.data import buckets, texts
from tunebook.data.buckets import View
from tunebook.data.clip_inputs import ClipInputs
from tunebook.data.examples import repeated
from tunebook.data.framing import frame
from tunebook.data.inputs import Inputs
from tunebook.data.masks import loss_weights
from tunebook.data.originals import Originals
from tunebook.data.prior import class_pictures, own_class_pictures
from tunebook.store.batch import DROPPED, class_picture_name
from tunebook.store.record import Record

# Enough for a smooth curve. An evaluation then costs about two training steps at batch 4.
FIXED_DRAWS = 20


class PictureData:
    """Making one reads and writes nothing. With no `folder`, it can only fill the cache."""

    def __init__(
        self,
        folder: Path | None,
        record: Record,
        settings: Settings,
        family: Family,
        encoders: Encoders | None,
    ) -> None:
        self._examples = record.examples
        self._settings = settings
        self._objective = family.objective
        self.originals = Originals(record)
        self.inputs = Inputs(folder, record, encoders.picture if encoders else None)
        self.clips = ClipInputs(folder, record, encoders.picture) if encoders else None
        needed = texts.sources(record, settings)
        self.texts = texts.Texts(encoders.text, needed) if encoders else None

        self.framing = frame(record, settings, family, has_buckets=encoders is not None)
        self._centres = self.framing.centres
        self._training = [i for i in self._centres if not record.examples[i].held_out]
        self._held_out = [i for i in self._centres if record.examples[i].held_out]
        self.buckets: dict[tuple[int, ...], list[int]] = defaultdict(list)
        times = repeated(record, self._training)
        for index, count in zip(self._training, times, strict=True):
            self.buckets[self._centres[index][0].bucket] += [index] * count

        counts = {self._size(members[0]): len(members) for members in self.buckets.values()}
        self.class_pictures = class_pictures(record, settings, counts)
        self._own_class = own_class_pictures(record, list(counts))
        self._class_examples = defaultdict(list, self._own_class)
        for number, picture in enumerate(self.class_pictures):
            self._class_examples[picture.size].append(~number)

    def prepare(self, track: Track, team: Team) -> list[str]:
        """Decode and encode every view that the run folder lacks, and return any warnings. Class
        pictures must be there."""
        shown = [(self._examples[index], view) for index, view in self._all_views()]
        images = [self.originals.picture(*each) for each in shown]
        masks = [(each[0].path, mask) for each in shown if (mask := self.originals.mask(*each))]
        images += [each.input for each in self.class_pictures]
        images = list({each.name: each for each in images}.values())
        with (
            team.share([each for each in images if not each.fps]) as own_pictures,
            team.share([each for each in images if each.fps]) as own_clips,
            team.share([mask for _, mask in masks]) as own_masks,
        ):
            self.inputs.prepare(own_pictures, own_masks, track)
            if self.clips:
                self.clips.prepare(own_clips, track)
        self.originals.forget()
        blank = [*dict.fromkeys(path for path, mask in masks if not self.inputs.pixels(mask).any())]
        heading = "a crop of each of these leaves out all that its mask keeps, and teaches nothing:"
        return [listed(heading, blank)] if blank else []

    def plan(self, step: int) -> list[Draw]:
        seed, power = self._settings.seed, self._settings.timestep_power
        draws = training_draws(seed, step, self._settings.batch_size, list(self.buckets.values()))
        if self._class_examples:
            draws += class_draws(seed, draws, self._class_examples[self._size(draws[0].example)])
        return [replace(draw, level=draw.level**power) for draw in draws]

    def probes(self) -> Mapping[str, list[list[Draw]]]:
        curves, groups = {}, {"fixed_loss": self._training, "held_out_loss": self._held_out}
        for curve, indices in groups.items():
            batches = defaultdict(list)
            for draw in fixed_draws(len(indices), FIXED_DRAWS) if indices else ():
                index = indices[draw.example]
                batches[self._centres[index][0].bucket].append(replace(draw, example=index))
            if batches:
                curves[curve] = list(batches.values())
        return curves

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """`noised` and `target`, each (n, channels, ...); `timestep`, `signal`, `sigma`
        and `weight`, each (n,); what the model is conditioned on; and what the log keeps."""
        size = self._size(draws[0].example)  # class pictures come last, and take the batch's size
        draws = draws if rows is None else [draws[row] for row in rows]
        loaded = [self._row(draw, size) for draw in draws]
        batch = {key: np.stack([row[key] for row in loaded]) for key in loaded[0]}
        clean, noise = batch.pop("clean"), batch.pop("noise")
        levels = self._objective.noise_levels([draw.level for draw in draws], clean.shape[1:])
        noised = mix(clean, noise, levels["signal"], levels["sigma"])
        target = self._objective.target(clean, noise, levels)
        return batch | levels | {"noised": noised, "target": target}

    def name(self, draw: Draw) -> str:
        index = draw.example
        return self._examples[index].path if index >= 0 else class_picture_name(index)

    def views(self, index: int) -> list[View]:
        """What training may show of an example."""
        example = self._examples[index]
        if example.held_out or index not in self._centres:
            return []
        return buckets.views(example, self._centres[index], self._settings)

    def _size(self, index: int) -> Size:
        return self._centres[index][0].size

    def _all_views(self) -> Iterator[tuple[int, View]]:
        probed = {d.example for each in self.probes().values() for draws in each for d in draws}
        for index, centres in self._centres.items():
            for view in dict.fromkeys(self.views(index) + centres[:1] * (index in probed)):
                yield index, view
        for size, indices in self._own_class.items():
            yield from ((index, View(size)) for index in dict.fromkeys(indices))

    def _choose(self, draw: Draw, size: Size) -> tuple[View, int]:
        """A view and a caption's number. Fixed noise always gets the centre, and the first window
        and caption. A class picture gets the centre too, and always has a caption."""
        if draw.purpose == Purpose.FIXED_NOISE:
            return self._centres[draw.example][0], 0
        settings = self._settings
        view, caption, drop = stream(settings.seed, Purpose.CHOICE, draw.position).random_sample(3)
        views, captions = self.views(draw.example), self._examples[draw.example].captions(settings)
        if self._examples[draw.example].is_class:
            return View(size), int(caption * len(captions))
        number = DROPPED if drop < settings.caption_dropout else int(caption * len(captions))
        return views[int(view * len(views))], number

    def _row(self, draw: Draw, size: Size) -> Arrays:
        settings = self._settings
        mask, window = None, None
        if draw.example < 0:
            picture = self.class_pictures[~draw.example]
            image, size, original, corner = picture.input, picture.size, picture.size, (0, 0)
            number, text, weight = 0, settings.class_prompt or "", settings.prior_weight
        else:
            example, (view, number) = self._examples[draw.example], self._choose(draw, size)
            image = self.originals.picture(example, view)
            mask = self.originals.mask(example, view)
            size, corner, window = view.size, view.corner(example), view.window
            original = example.width, example.height
            text = "" if number == DROPPED else example.captions(settings)[number]
            weight = settings.prior_weight if example.is_class else 1

        source = (self.clips if image.fps and self.clips else self.inputs).source(image)
        clean, noise = clean_and_noise(settings.seed, draw.purpose, draw.position, **source)
        facts = {"example": draw.example, "input": image.name, "caption": number}
        row = {key: np.array(value) for key, value in facts.items()}
        row |= {"clean": clean, "noise": noise, "weight": np.array(weight, np.float32)}
        if settings.masks:
            whole = np.ones((1, *clean.shape[1:]), np.float32)
            row["mask"] = loss_weights(self.inputs.pixels(mask), clean.shape[1:]) if mask else whole
            row["mask_input"] = np.array(mask.name if mask else "")
        if self.texts:
            row |= self.texts[text] | conditions(settings.guidance, size, original, corner, window)
        return row
