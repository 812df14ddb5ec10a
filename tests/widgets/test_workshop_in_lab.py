"""The workshop's buttons under a real pointer."""

import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import shoot
from tests.helpers import save_photos


@pytest.mark.slow
def test_a_double_click_presses_a_button_once(lab, page):
    photos = save_photos(lab.folder / "photos", range(2))
    (photos / "000.txt").write_text("a dog")
    (cell,) = lab.open("edit.ipynb", "import tunebook as tb; tb.explore.dataset('photos')")
    lab.run(cell)

    def double_click(label):
        cell.get_by_role("button", name=label, exact=True).dblclick(delay=150)

    double_click("Exclude 001.png")
    expect(cell).to_contain_text("Last edit: exclude 001.png")
    double_click("Change words")
    cell.get_by_label("Change", exact=True).select_option("Replace")
    # The preview follows the keys, with no Enter, and its updates take none of them away.
    cell.get_by_label("Word", exact=True).press_sequentially("dog", delay=30)
    expect(cell).to_contain_text("This would change 1 of the 1 caption")
    cell.get_by_label("With", exact=True).press_sequentially("big dog", delay=30)
    expect(cell.locator(".tb-preview .tb-text")).to_have_text("a big dog")
    shoot(cell, "word-preview")
    expect(page.get_by_text("official Jupyter news")).to_have_count(0)
    double_click("Apply")
    expect(cell.get_by_label("Caption of 000.png")).to_have_value("a big dog")
    shoot(cell, "double-click")
    double_click("Undo")
    expect(cell.get_by_label("Caption of 000.png")).to_have_value("a dog")
    double_click("Browse")  # the kernel answers in order, so any second Undo is done by then
    expect(cell.get_by_role("button", name="Apply")).to_have_count(0)
    assert tb.check(photos).excluded == ["001.png"]
