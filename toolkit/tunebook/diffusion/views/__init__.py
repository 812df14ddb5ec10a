"""How a diffusion run is shown."""

from collections.abc import Sequence

import numpy as np

from tunebook.config import Config
from tunebook.data import edits, looks, similarity
from tunebook.data.data_file import DataFile
from tunebook.data.record import FolderRecord, record_of, trained_on
from tunebook.data.views import MEASURED_BY, folder_settings
from tunebook.diffusion.batch import Batch
from tunebook.diffusion.noise import FIXED_DRAWS
from tunebook.diffusion.views import clips, dataset, training_pictures
from tunebook.diffusion.views.batch import (
    BATCH_PAGE,
    batch_cards,
    batch_figure,
    batch_table,
    timestep_chart,
)
from tunebook.runs.reader import RunReader
from tunebook.training.task import Pixels
from tunebook.views import style
from tunebook.views.job_views import BatchView, JobViews, Note, SampleNotes, Setting, Words

ODD, APART = "unusual colours", "unlike the rest"


def _words(run: RunReader) -> Words:
    config = run.config
    return Words(
        example="clip" if config.fps else "picture",
        loss="mean squared error",
        fixed="fixed noise",
        training="mostly timestep noise",
        spike="a low timestep",
        samples="Samples: a row keeps its seed, so only training changes it",
        keep="shows the subject, and does not copy a photo",
        base="start" if config.start_from else "base model",
        ranked=", corrected for timestep",
        hard="Detail and noise are hard; blur and blank space are easy.",
    )


def _batch_players(run: RunReader, batch: Batch, page: int) -> str:
    return clips.batch_players(run, batch, style.paged(range(len(batch.paths)), page, BATCH_PAGE))


def _features(run: RunReader, indices: Sequence[int]) -> dict[int, training_pictures.Features]:
    examples = record_of(run).examples
    files = training_pictures.crop_files(run, [examples[index] for index in indices])
    found = zip(indices, (training_pictures.measure("", own) for own in files), strict=True)
    return {index: each for index, each in found if each}


def _thumbnails(run: RunReader, indices: Sequence[int]) -> dict[int, Pixels]:
    return {index: each.thumbnail for index, each in _features(run, indices).items()}


def _flags(run: RunReader, indices: Sequence[int]) -> dict[int, str]:
    """Flags what does not belong: by the embeddings if the cache has all, and else by colours."""
    record = record_of(run)
    trained = [each for each in record.in_use if not each.held_out]
    if len(seen := looks.judge(trained).looks) == len(trained):
        outliers = {path for path, look in seen.items() if look.outlier}
        return {at: APART for at in indices if record.examples[at].path in outliers}
    found = _features(run, indices) if len(indices) <= training_pictures.MOST_PICTURES else {}
    palettes = np.array([each.palette for each in found.values()])
    return {list(found)[at]: ODD for at in similarity.colour_outliers(palettes)}


def _nearest_pictures(run: RunReader, examples: Sequence[DataFile]) -> SampleNotes | None:
    candidates, is_all = training_pictures.measure_crops(run, examples)
    among = "" if is_all else f" of the {len(candidates):,} compared"
    hint = f"Under a sample: the nearest training picture{among}, and how alike they are."

    def note(sample: Pixels) -> Note:
        picture, score = training_pictures.nearest(sample, candidates)
        is_close = score >= similarity.CLOSE
        verdict = ": a copy" if score >= similarity.SAME else ": close" * is_close
        return Note(picture.thumbnail, picture.path, f"{max(score, 0):.0%}{verdict}", is_close)

    return SampleNotes(hint, note) if candidates else None


def _settings(record: FolderRecord, config: Config) -> dict[str, Setting]:
    draws = config.evaluation_draws or FIXED_DRAWS
    return folder_settings(record, config) | {"evaluation_draws": Setting(str(draws), draws)}


VIEWS = JobViews(
    words=_words,
    detail=timestep_chart,
    batch=BatchView(BATCH_PAGE, batch_figure, batch_table, _batch_players, batch_cards),
    sample_notes=lambda run: _nearest_pictures(run, record_of(run).examples),
    report_notes=lambda run: _nearest_pictures(run, trained_on(record_of(run))),
    thumbnails=_thumbnails,
    flags=_flags,
    offers=edits.offers_in_ranking,
    settings=_settings,
    measured_by=MEASURED_BY,
    report={"Is the data right?": training_pictures.report_section},
    shows_dataset=lambda source: True,
    figures={"plot_dataset": dataset.plot_pictures, "plot_clip": clips.plot_clip},
)
