"""Chromium on a Jupyter server, and the things that a user does there."""

import json
import os
import shutil
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 90_000  # milliseconds
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    # No name resolves, so the browser can reach only the address that it is given.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[offline, "--disable-quic"])
        page = browser.new_page(viewport={"width": 900, "height": 2400})
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


def write_notebook(path, *codes):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, codes)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, path)


class Lab:
    """JupyterLab on the folder `root`/lab."""

    def __init__(self, page, address, root):
        self.page, self.address, self.root, self.folder = page, address, root, root / "lab"
        self.cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")

    def open(self, name, *codes, theme="Light"):
        """Opens a notebook, which it first writes if there is code, and returns its code cells."""
        if codes:
            write_notebook(self.folder / name, *codes)
        settings = self.root / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True, exist_ok=True)
        theme = f"JupyterLab {theme}"
        (settings / "themes.jupyterlab-settings").write_text(json.dumps({"theme": theme}))
        self.page.goto(self.address.replace("?", f"lab/tree/{name}?"))
        self.select(self.cells.first)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        if self.page.locator("#filebrowser").is_visible():
            self.page.keyboard.press("Control+b")
        return [self.cells.nth(at) for at in range(len(codes) or 20)]

    def select(self, cell):
        cell.locator(".jp-InputPrompt").click()

    def menu(self, menu, entry):
        self.page.get_by_role("menuitem", name=menu, exact=True).click()
        self.page.get_by_role("menu").get_by_text(entry, exact=True).click()

    def choose_theme(self, name):
        theme = f"JupyterLab {name}"
        self.menu("Settings", "Theme")
        self.page.get_by_role("menu").get_by_text(theme, exact=True).click()
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def wait_for_kernel(self):
        # The indicator may say "idle" before there is a kernel, and cells are then skipped.
        expect(self.page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()

    def run_all(self):
        self.wait_for_kernel()
        self.menu("Run", "Run All Cells")

    def run(self, cell):
        self.wait_for_kernel()
        self.select(cell)
        self.page.keyboard.press("Control+Enter")

    def restart(self):
        self.menu("Kernel", "Restart Kernel…")
        self.page.get_by_role("button", name="Confirm Kernel Restart").click()

    def save(self, name):
        """Saves the notebook, and returns it as it is on disk."""
        with self.page.expect_response(
            lambda response: response.request.method == "PUT" and f"contents/{name}" in response.url
        ):
            self.menu("File", "Save Notebook")
        return nbformat.read(self.folder / name, 4)

    def stop_kernels(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for kernel in json.load(direct.open(self.address.replace("?", "api/kernels?"))):
            address = self.address.replace("?", f"api/kernels/{kernel['id']}?")
            direct.open(urllib.request.Request(address, method="DELETE")).close()


def shoot(part, name):
    """Leaves a screenshot in the folder that SCREENSHOTS names, for a person to look at."""
    if folder := os.environ.get("SCREENSHOTS"):
        part.screenshot(path=Path(folder, f"{name}.png"))


def centre(part, across=0.5, down=0.5):
    part.scroll_into_view_if_needed()
    box = part.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def playing(place):
    """The width, height and seconds of each clip there that is moving."""
    facts = """all => all.filter(video => video.currentTime > 0)
        .map(video => [video.videoWidth, video.videoHeight, video.duration.toFixed(1)])"""
    return place.locator("video").evaluate_all(facts)
