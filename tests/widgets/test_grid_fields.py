"""The fields under a sample grid."""

import tunebook as tb
from tunebook.diffusion import sampling
from tunebook.runs.reader import as_run


def test_the_fields_take_ranges_and_a_fault_names_its_field(handle, trained, monkeypatch):
    monkeypatch.setattr(sampling, "fill", lambda *_: None)  # so that no model loads
    run = trained()
    panel = handle(tb.explore.samples(run))
    panel["Steps"], panel["Seeds"], panel["Strengths"] = "1,000", "<b>", "0,5"
    panel.press("Draw")
    panel.says("Steps: ")
    steps, seeds, strengths = panel.text(".tb-error").strip().split("\n")
    assert steps.startswith("Steps: there is no checkpoint at step 1000; the nearest are 2, 4, 6.")
    assert seeds.startswith("Seeds: “<b>” is not a whole number")
    assert strengths.startswith("Strengths: “0,5” may be one number or several")

    panel["Steps"], panel["Seeds"], panel["Strengths"] = "0-3, best", "0-2, 1,000", "0.5"
    panel.press("Draw")
    panel.says("12 samples")
    (grid,) = sampling.stored_requests(as_run(run))
    assert (grid.steps, grid.seeds) == ((0, 2, as_run(run).best_step()), (0, 1, 2, 1000))
