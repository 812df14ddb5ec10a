import shutil

import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests.helpers import FIXTURES, PRETRAINED, ROOT, save_photo, save_photos, step_line
from tunebook.diffusion.views import ODD
from tunebook.diffusion.views.batch import by_timestep, usual_losses
from tunebook.runs import metrics
from tunebook.runs.reader import as_run
from tunebook.views import ranking as ranking_view
from tunebook.views.chart import peaks
from tunebook.views.ranking import EASY, HARD, ranking, ranking_table


@pytest.fixture(scope="module")
def ten_photos(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("ten"), range(10))


@pytest.fixture
def logged(trained, ten_photos):
    """Makes a run of ten pictures whose losses follow a law: steep in the timestep, falling with
    the step, and times each picture's factor."""
    run = trained(data=ten_photos, steps=1)

    def rewrite(factors, steps=200, noise=0.1, low_for=None):
        chance = np.random.default_rng(0)
        (run.folder / metrics.NAME).unlink()
        for step in range(1, steps + 1):
            examples = np.append(chance.permutation(10)[:4], -1)  # the last is a class picture
            timesteps = (chance.random(5) ** np.where(examples == low_for, 4, 1) * 1000).astype(int)
            law = (
                np.exp(-timesteps / 150) * (1 + 20 / (step + 20)) * np.append(factors, 99)[examples]
            )
            lists = examples, timesteps, law * np.exp(chance.normal(0, noise, 5))
            keys = ("example", "timestep", "example_loss")
            metrics.append(
                run.folder,
                step_line(step, **dict(zip(keys, map(np.ndarray.tolist, lists), strict=True))),
            )
        return run

    return rewrite


def test_each_pictures_factor_is_found_whatever_timesteps_it_drew(logged):
    factors = np.array([2, 0.4, 1, 1, 1, 1, 1, 1.1, 0.9, 1])
    run = logged(factors, low_for=1)
    table = as_run(run).log.table()
    plain = [table["example_loss"][table["example"] == index].mean() for index in range(10)]
    assert plain[1] > np.median(plain), "uncorrected, the easiest picture should look hard"
    ranks = {int(rank.path[:3]): rank for rank in run.ranking()}
    assert [ranks[index].ratio for index in range(10)] == pytest.approx(factors, rel=0.05)
    assert (next(iter(ranks)), list(ranks)[-1]) == (0, 1)
    flagged = {(at, flag) for at, rank in ranks.items() for flag in rank.flags if flag != ODD}
    assert flagged == {(0, HARD), (1, EASY)}
    assert sum(rank.seen for rank in ranks.values()) == 800
    assert ranks[0].high / ranks[0].ratio == pytest.approx(np.exp(0.2 / np.sqrt(80)), rel=0.01)


def test_a_page_of_some_examples_numbers_them_by_their_places_among_all(logged, monkeypatch):
    monkeypatch.setattr(ranking_view, "_CHUNK", 3)
    monkeypatch.setattr(ranking_view, "PAGE", 4)
    run = as_run(logged([9, 1.3, 1.2, 1.1, 1, 0.9, 0.8, 0.75, 0.7, 0.1], noise=0))
    monkeypatch.setattr("tunebook.diffusion.views.similarity.colour_outliers", lambda _: [])
    ranks = ranking(run)

    def listed(every, chosen, page=1):
        rows = ranking_table(run, every, chosen, page).rows
        return [(int(place), int(path[:3])) for place, path in (r.name.split(". ") for r in rows)]

    assert [int(rank.path[:3]) for rank in ranks] == list(range(10))
    assert listed(ranks, ranks, 3) == [(9, 8), (10, 9)]
    assert listed(ranks, ranks[::-1], 2) == [(6, 5), (5, 4), (4, 3), (3, 2)]
    assert listed(ranks, ranks.flagged()) == [(1, 0), (10, 9)]
    others = ranks.without([ranks[0].index, ranks[4].index])
    assert listed(others, others[2:].flagged()) == [(8, 9)]
    assert others.limits() == pytest.approx((ranks[-1].low, ranks[1].high))


@pytest.mark.parametrize("apart", [1, 10**9])
def test_examples_of_your_own_data_are_ranked_however_far_apart_their_indices(tmp_path, apart):
    torch = pytest.importorskip("torch")
    model, data = torch.nn.Linear(1, 1), torch.ones(8, 1)
    run = tb.train(model, data, lambda model, x: model(x)[:, 0], out=tmp_path / "run", steps=1)
    (run.folder / metrics.NAME).unlink()
    for step in range(1, 61):
        examples = [7, 2, 5] if step % 2 else [5, 7]
        lists = {"example": [apart * n for n in examples], "example_loss": examples}
        metrics.append(run.folder, step_line(step, **lists))
    ranks = run.ranking()
    assert isinstance(ranks, list)
    assert [(rank.path, rank.seen) for rank in ranks] == [
        (f"example {apart * n}", seen) for n, seen in [(7, 60), (5, 60), (2, 30)]
    ]
    assert [rank.ratio for rank in ranks] == pytest.approx([7 / 5, 1, 2 / 5], rel=0.01)


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 8, 20, 60])
def test_equal_pictures_are_not_flagged_however_few_the_steps(logged, steps):
    ranks = logged(np.ones(10), steps, noise=0.25).ranking()
    assert ranks
    assert not [rank for rank in ranks if {HARD, EASY} & set(rank.flags)]


def test_loss_by_timestep_and_the_usual_loss_follow_the_law(logged):
    table = as_run(logged(np.ones(10), noise=0)).log.table()
    timesteps, losses = by_timestep(table, slice(180, 200))
    assert losses == pytest.approx(np.exp(-timesteps / 150) * (1 + 20 / 210), rel=0.1)
    assert usual_losses(table, 100)[:4] == pytest.approx(table["example_loss"][99, :4], rel=0.2)


def test_a_picture_that_was_replaced_is_ranked_once(configure, photos):
    run = tb.fit(configure())
    save_photo(photos / "4.png", 9)
    tb.resume(run, steps=11, accept_changed_data=True)
    assert sorted(rank.path for rank in run.ranking()) == [f"{n}.png" for n in range(5)]
    assert next(rank.seen for rank in run.ranking() if rank.path == "4.png") < 5


def test_peaks_are_the_highest_points_that_stand_apart():
    values = np.zeros(100)
    values[[10, 11, 50, 99]] = 5, 6, 9, 1
    assert peaks(np.arange(100), values, 3) == [(50, 9), (11, 6), (99, 1)]


@pytest.mark.slow
def test_an_unrelated_picture_among_ten_is_found_on_the_real_model(tmp_path):
    """The inspection notebook's test finds a corrupted one."""
    folder = tmp_path / "photos"
    for name, photos in {"puppy": ROOT / "data/corgi", "grown": FIXTURES / "grown_corgi"}.items():
        shutil.copytree(photos, folder / name)
    Image.open(FIXTURES / "berry_bowl/01.jpg").save(folder / "planted.png")
    quiet = {"preview_every": 0, "evaluate_every": 0, "checkpoint_every": 0}
    config = tb.Config(model=PRETRAINED, data=folder, out=tmp_path / "run", steps=14, **quiet)
    ranks = tb.fit(config).ranking()
    flagged = {rank.path: rank.flags for rank in ranks if rank.flags}
    assert len(ranks) == 11
    assert len(flagged) <= 2  # one photo alone has a yellow backdrop
    assert flagged["planted.png"] == (ODD,)
