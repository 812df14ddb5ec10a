"""How a diffusion run is shown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tunebook.data import edits, looks, similarity
from tunebook.data.data_file import Size
from tunebook.data.record import trained_on
from tunebook.data.views import MEASURED_BY, folder_settings
from tunebook.diffusion.record import record_of
from tunebook.diffusion.views import clips, dataset, training_pictures
from tunebook.diffusion.views.batch import batch_gallery, timestep_chart
from tunebook.diffusion.views.picture_index import Source
from tunebook.diffusion.views.plan import plan_html
from tunebook.runs.reader import RunReader
from tunebook.runs.scores import NAMES as SCORES
from tunebook.training.task import Pixels
from tunebook.views.gallery import Card, Media
from tunebook.views.job_views import JobViews, SampleNotes, Words

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument

__all__ = ["VIEWS", "plan_html"]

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


def _features(run: RunReader, indices: Sequence[int]) -> dict[int, training_pictures.Features]:
    examples = record_of(run).examples
    files = training_pictures.crop_files(run, [examples[index] for index in indices])
    found = zip(indices, (training_pictures.measure("", crops) for crops in files), strict=True)
    return {index: features for index, features in found if features}


def _thumbnails(run: RunReader, indices: Sequence[int]) -> dict[int, Pixels]:
    return {index: features.thumbnail for index, features in _features(run, indices).items()}


def _flags(run: RunReader, indices: Sequence[int]) -> dict[int, str]:
    """Flags what does not belong: by the embeddings if the cache has all, and else by colours."""
    record = record_of(run)
    trained = [example for example in record.in_use if not example.held_out]
    if len(seen := looks.judge(trained).looks) == len(trained):
        outliers = {path for path, look in seen.items() if look.outlier}
        return {at: APART for at in indices if record.examples[at].path in outliers}
    found = _features(run, indices) if len(indices) <= training_pictures.MOST_PICTURES else {}
    palettes = np.array([features.palette for features in found.values()])
    return {list(found)[at]: ODD for at in similarity.colour_outliers(palettes)}


def _nearest_pictures(run: RunReader, is_for_report: bool) -> SampleNotes | None:
    examples = trained_on(record_of(run)) if is_for_report else record_of(run).examples
    candidates, is_all = training_pictures.measure_crops(run, examples)
    among = "" if is_all else f" of the {len(candidates):,} compared"
    hint = f"Under a sample: the nearest training picture{among}, and how alike they are."

    def note(sample: Pixels) -> Card:
        picture, score = training_pictures.nearest(sample, candidates)
        card = Card([Media(picture.thumbnail, 96)], picture.path, f"{max(score, 0):.0%}")
        if score < similarity.CLOSE:
            return card
        verdict = "a copy" if score >= similarity.SAME else "close"
        return replace(card, warning=f"{card.facts}: {verdict}")

    return (hint, note) if candidates else None


def _dataset_browser(source: Source, resolution: int | Size) -> "Instrument":
    from tunebook.diffusion.views.browser import DatasetBrowser  # which loads the widget libraries

    return DatasetBrowser(source, resolution)


_FAMILY_CODE = "family code"
VIEWS = JobViews(
    words=_words,
    loss_detail=timestep_chart,
    batch=batch_gallery,
    batch_players=clips.batch_players,
    batch_page_size=32,
    sample_notes=_nearest_pictures,
    thumbnails=_thumbnails,
    flags=_flags,
    buttons=edits.offers_in_ranking,
    settings=lambda record: folder_settings(record) | {_FAMILY_CODE: record.family or ""},
    signatures=lambda records, _: {_FAMILY_CODE: [each.family_code for each in records]},
    measured_by=lambda metric: () if metric in SCORES else (*MEASURED_BY, _FAMILY_CODE),
    report={"Is the data right?": training_pictures.report_section},
    shows_dataset=lambda source: True,
    dataset_browser=_dataset_browser,
    figures={"plot_dataset": dataset.plot_pictures, "plot_clip": clips.plot_clip},
)
