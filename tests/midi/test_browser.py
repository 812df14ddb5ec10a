import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import shoot
from tests.helpers import until
from tests.music import heard, listed
from tunebook.midi import Composer

pytestmark = pytest.mark.slow


def test_a_typed_prompt_plays_and_downloads(lab, page, rehearse, tmp_path):
    run = tb.fit(rehearse("lab/runs/songs"))
    lab.open("play.ipynb", "import tunebook as tb\ntb.explore.prompt('runs/songs')")
    lab.run_all()
    page.get_by_label("Prompt", exact=True).fill("high flute 笛")
    page.get_by_label("Prompt", exact=True).press("Enter")
    expect(page.locator(".tb-note")).to_contain_text("reads as all alike: “笛”")
    shoot(lab.cells.first, "prompt-note")
    page.get_by_label("Prompt", exact=True).fill("high flute")
    page.get_by_label("Prompt", exact=True).press("Enter")
    expect(page.get_by_text("high flute, seed 0")).to_be_visible()
    page.locator(".jp-OutputArea audio").evaluate("audio => audio.play()")
    until(lambda: page.locator(".jp-OutputArea audio").evaluate("audio => audio.currentTime"))
    shoot(lab.cells.first, "prompt")
    with page.expect_download() as started:
        page.get_by_text("Download .mid").click()
    assert started.value.suggested_filename == "high-flute-seed-0.mid"
    assert heard(started.value.path()) == listed(Composer(run)("high flute"))
