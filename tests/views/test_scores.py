"""What follows from stored scores: the recommendation, ties, and the comparison of runs."""

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import words
from tunebook.runs import scores
from tunebook.views.runs import compare_scores
from tunebook.views.scores import score_charts

METHOD = {"prompts": ["a"], "seeds": [0, 1, 2, 3], "look": {}, "pictures": "", "image_model": ""}
WOBBLE = np.array([0.01, -0.01, 0.02, -0.02])


def scored(run, likeness, copying=(0.2,) * 4, prompt_match=(0.1,) * 4, **method):
    """Gives steps 0, 2, 4 and 6 these means. The seeds wobble in another order at each step."""
    for at, step in enumerate((0, 2, 4, 6)):
        means = {"likeness": likeness, "copying": copying, "prompt_match": prompt_match}
        own = {name: (each[at] + np.roll(WOBBLE, at)).tolist() for name, each in means.items()}
        scores.write(run.folder, METHOD | method, step, own)
    return run


@pytest.fixture
def run(trained):
    return trained()


@pytest.mark.parametrize(
    ("given", "step", "reason"),
    [
        ({"likeness": (0.1, 0.3, 0.7, 0.5)}, 4, "Step 4 is most like the subject (0.70)."),
        (
            {"likeness": (0.1, 0.3, 0.7, 0.9), "copying": (0.1, 0.2, 0.49, 0.8)},
            4,
            "without copying, which is seen at step 6.",
        ),
        ({"likeness": (0.1, 0.3, 0.7, 0.71)}, 6, "(0.71); on likeness it ties with step 4."),
        (
            {"likeness": (0.1, 0.7, 0.71, 0.7), "prompt_match": (0.3, 0.1, 0.1, 0.3)},
            6,
            "(0.70); on likeness it ties with steps 2 and 4, and it follows the prompt better.",
        ),
        (
            {"likeness": (0.1, 0.9, 0.9, 0.9), "copying": (0.1, 0.8, 0.7, 0.9)},
            4,
            "Every checkpoint copies",
        ),
        ({"likeness": (0.5, 0.2, 0.5, 0.3)}, 4, "not clearly more like the subject than the base"),
        (
            {"likeness": (0.8, 0.2, 0.5, 0.3)},
            4,
            "(0.50); but it is clearly less like the subject than the base model (0.80).",
        ),
    ],
)
def test_the_recommendation_and_its_reason(run, given, step, reason):
    chosen = scored(run, **given).recommend()
    assert chosen.step == step
    assert reason in chosen.reason


def test_a_difference_counts_from_students_t():
    # The two-sided 95% points, from a table.
    for count, factor in {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 8: 2.365, 31: 2.042}.items():
        noise = np.random.default_rng(count).normal(size=count)
        noise = (noise - noise.mean()) / noise.std(ddof=1) * np.sqrt(count)
        assert scores.is_above(noise + 1.01 * factor, [0] * count)
        assert not scores.is_above(noise + 0.99 * factor, [0] * count)


def test_the_figures_and_the_report_show_the_scores(run, tmp_path):
    with pytest.raises(tb.TunebookError, match=r"call run\.scores"):
        run.recommend()
    scored(run, (0.1, 0.3, 0.7, 0.9), (0.1, 0.2, 0.3, 0.8), (0.4, 0.3, 0.2, 0.1))
    likeness, _, _, both = score_charts(run)
    assert likeness.title in words(tb.views.plot_scores(run))
    assert likeness.lines[0].y == pytest.approx([0.1, 0.3, 0.7, 0.9])
    assert [*both.lines[2].x, *both.lines[2].y] == pytest.approx([0.2, 0.7])
    said = words(tb.views.plot_checkpoints(run))
    assert "★ recommended\nstep 4\nlikeness 0.70" in said
    assert "copies\nstep 6" in said
    assert "0.700 ± 0.018" in run.report(tmp_path / "run.html").read_text()
    run.checkpoints()[4].unlink()
    assert run.recommend().step == 2
    tb.resume(run, steps=8)
    with pytest.warns(tb.TunebookWarning, match="leaves out step 8"):
        assert "leaves out step 8" in run.recommend().reason


def test_runs_are_ranked_by_a_score_if_they_were_scored_alike(run, trained):
    other = trained("other", adapter="dora", held_out_share=0.2)
    result = tb.compare([scored(run, (0.9, 0.3, 0.7, 0.5)), other], "likeness")
    assert "1 run without likeness" in result.verdict
    scored(other, (0.1, 0.3, 0.5, 0.8))
    assert result.best["adapter"] == "dora"
    assert list(result.dataframe()["likeness"]) == pytest.approx([0.8, 0.7])
    assert list(result.dataframe()["step"]) == [6, 4]
    scores.remove_grids(other.folder, range(6, 7))
    assert "last checkpoint of 1 run is not scored" in tb.compare([run, other], "likeness").verdict
    scored(other, (0.1, 0.3, 0.5, 0.8), prompts=["another"])
    assert result.best is None
    assert "were scored in other ways" in result.verdict


def test_runs_are_compared_at_their_recommended_checkpoints(run, trained):
    runs = {1: scored(run, (0.1, 0.3, 0.7, 0.5)), 2: trained("other")}
    assert compare_scores(runs)[0] == "Only one run has scores."
    scored(runs[2], (0.1, 0.3, 0.5, 0.71))
    assert compare_scores(runs)[0].endswith("a tie between run 1 at step 4 and run 2 at step 6.")
    scored(runs[2], (0.1, 0.3, 0.5, 0.9))
    assert "Most like the subject: run 2 at step 6." in words(tb.views.plot_runs(runs.values()))
    scored(runs[2], (0.1, 0.3, 0.5, 0.9), prompts=["another"])
    assert "differ in their prompts, so they do not compare" in compare_scores(runs)[0]
