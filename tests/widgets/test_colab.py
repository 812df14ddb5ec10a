"""The versions that Colab pins, in the classic notebook. Colab itself is not tried."""

import json
import site
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import shoot, write_notebook
from tests.helpers import ROOT, serving_command

pytestmark = pytest.mark.slow
PINS = Path(__file__).with_name("colab.txt")
# As on Colab, what a thread sends never reaches the page.
LOOK = """
import threading, ipykernel, ipywidgets, tunebook as tb
from jupyter_client.session import Session
send = Session.send
def send_unless_lost(*arguments, **options):
    if threading.current_thread().name in ("MainThread", "IOPub", "Control"):
        return send(*arguments, **options)
Session.send = send_unless_lost
print(ipykernel.__version__, ipywidgets.__version__)
run = tb.Run("run")
run
"""


def test_installing_upgrades_nothing_and_a_dashboard_follows_its_run(page, configure, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", "--requirement", PINS, "anywidget"], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{site.getsitepackages()[0]}\n{ROOT / 'toolkit'}")
    dry_run = [*pip, "--dry-run", "--no-build-isolation", "--report", "-", f"{ROOT}[torch]"]
    installs = json.loads(subprocess.check_output(dry_run))["install"]
    assert [each["metadata"]["name"] for each in installs] == ["tunebook"]

    rarely = dict.fromkeys(("evaluate_every", "preview_every", "checkpoint_every"), 100)
    run = tb.start(configure(steps=100_000, **rarely))
    write_notebook(tmp_path / "look.ipynb", LOOK, "run.wait(progress=False)")
    with serving_command(
        [venv / "bin/python", "-m", "notebook", "--allow-root"], tmp_path
    ) as address:
        page.goto(address.replace("?", "notebooks/look.ipynb?"))
        expect(page.locator("#kernel_indicator_icon.kernel_idle_icon")).to_be_visible()
        page.wait_for_function("Jupyter.notebook.kernel.widget_manager")
        page.keyboard.press("Shift+Enter")
        expect(page.get_by_text("6.17.1 7.7.1")).to_be_visible()
        status = page.locator("b.tb-status")
        expect(status).to_contain_text("running")
        expect(status).not_to_have_text(status.inner_text())
        page.get_by_label("Batch of step", exact=True).fill("1")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Batch of step 1:")).to_be_visible()
        shoot(page.locator(".cell").first, "colab")

        # A cell that blocks hears no questions, and sends the news unasked.
        page.locator(".input_prompt").nth(1).click()
        page.keyboard.press("Control+Enter")
        expect(page.locator(".input_prompt").nth(1)).to_contain_text("*")
        run.stop()
        expect(status).to_contain_text(f"stopped, step {run.status.step:,}")
