"""A gallery or a table shows the same as a figure and as HTML."""

import re

import numpy as np
import pytest
from bs4 import BeautifulSoup

from tests.helpers import words
from tests.views.conftest import pictures_in
from tests.widgets.conftest import pixels_of
from tunebook.views import table
from tunebook.views.gallery import NOT_SAMPLED, Card, Gallery, Heading, Media, Row
from tunebook.views.table import Axis, Table

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 20, 40, 3), np.uint8)
# Each is markup, and mathematics that does not parse.
TEXTS = [rf"<u>$\x{number}$" for number in range(10)]


def parsed(view):
    return BeautifulSoup(view.html(), "html.parser")


def percentages(element):
    return [float(number) for number in re.findall(r"([\d.]+)%", element["style"])]


def assert_both_show(view, texts):
    page, figure = parsed(view), view.figure()
    for shown in (page.get_text(), words(figure)):
        assert [text for text in texts if text not in shown] == []
    assert not page.select("u")
    assert np.array_equal(pictures_in(figure), PICTURES)
    assert np.array_equal([pixels_of(image) for image in page.select("img")], PICTURES)


@pytest.mark.parametrize("card_width", [None, 200])
def test_a_gallery_shows_all_its_pictures_and_texts(card_width):
    inset = Card([Media(PICTURES[2])], *TEXTS[:2])
    cards = [
        Card([Media(PICTURES[0]), Media(PICTURES[1])], *TEXTS[2:6], inset=inset),
        Card([NOT_SAMPLED]),
    ]
    row = Row(cards, TEXTS[6], [Heading(TEXTS[7], is_marked=True)])
    assert_both_show(Gallery(TEXTS[8], [row], TEXTS[9], card_width), [*TEXTS, "not sampled"])


def test_a_crop_is_framed_at_its_place_in_the_picture():
    card = Card([Media(PICTURES[0], crops=[(10, 0, 20, 15)])])
    gallery = Gallery("crops", [Row([card])], card_width=200, can_enlarge=False)
    assert percentages(parsed(gallery).select_one(".tb-cropped i")) == [25, 0, 50, 75]
    (axes,) = gallery.figure().axes
    left, right, bottom, top = axes.images[0].get_extent()
    (frame,) = axes.patches
    width, height = right - left, bottom - top
    expected = left + width / 4, top, width / 2, 0.75 * height
    assert frame.get_bbox().bounds == pytest.approx(expected)


def test_a_table_shows_all_its_pictures_and_texts():
    row = table.Row(*TEXTS[:3], list(map(Media, PICTURES)), TEXTS[3])
    assert_both_show(Table(TEXTS[4], [row], TEXTS[5], Axis(TEXTS[6])), TEXTS[:7])


def test_an_interval_lies_at_its_numbers_on_a_log_axis():
    row = table.Row("a", value=4, interval=(2, 8))
    view = Table("ratios", [row], axis=Axis("ratio", 1, (0.5, 16), is_log=True))
    assert percentages(parsed(view).select_one(".tb-interval")) == [20, 40, 80, 60]
    (plot,) = (axes for axes in view.figure().axes if axes.get_xlabel() == "ratio")
    assert [list(line.get_xdata()) for line in plot.lines] == [[2, 8], [4], [1, 1]]
    assert (plot.get_xscale(), plot.get_xlim()) == ("log", (0.5, 16))


def test_bars_run_either_way_from_the_origin():
    rows = [table.Row("a", value=3), table.Row("b", value=-1)]
    view = Table("losses", rows, axis=Axis("loss", limits=(-1, 3)))
    assert list(map(percentages, parsed(view).select(".tb-bar"))) == [[25, 75], [0, 25]]
    (plot,) = (axes for axes in view.figure().axes if axes.get_xlabel() == "loss")
    assert [(bar.get_x(), bar.get_width()) for bar in plot.patches] == [(0, 3), (0, -1)]
