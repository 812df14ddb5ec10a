"""Run a notebook in a folder, and leave there a copy and a page that show its pictures."""

import argparse
import threading
from contextlib import suppress
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from nbformat import NotebookNode

import tunebook as tb

WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(source: Path, folder: Path) -> NotebookNode:
    notebook = nbformat.read(source, as_version=4)
    options = {"timeout": None, "record_timing": False, "store_widget_state": False}
    return NotebookClient(notebook, **options).execute(cwd=str(folder))


def show_progress(folder: Path, done: threading.Event) -> None:
    """Put a bar in the terminal for whatever the notebook trains."""
    while not done.wait(0.5):
        for record in folder.glob("runs/*/run.json"):
            with suppress(tb.TunebookError):  # the notebook reports it
                tb.Run(record.parent).wait()


def logs(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.glob("runs/**/metrics.jsonl")}


def without_widgets(notebook: NotebookNode) -> NotebookNode:
    """A widget is dead once its kernel is, and hides the still picture that comes with it."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_lasting(output)]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)
    return notebook


def is_lasting(output: NotebookNode) -> bool:
    data = output.get("data", {})
    return output.get("name") != "stderr" and (WIDGET not in data or "image/png" in data)


def page(notebook: NotebookNode) -> str:
    """HTML that fetches nothing: the stock template's scripts come from outside servers."""
    template = """{% extends "lab/index.html.j2" %}
        {% block html_head_js %}{% endblock %}
        {% block html_head_js_mathjax %}{% endblock %}
        {% block html_head_js_mermaidjs %}{% endblock %}"""
    resources = {"metadata": {"name": notebook.cells[0].source.splitlines()[0].lstrip("# ")}}
    return HTMLExporter(raw_template=template).from_notebook_node(notebook, resources)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    print(f"Running {args.notebook} in {args.folder}", flush=True)
    done = threading.Event()
    threading.Thread(target=show_progress, args=(args.folder, done), daemon=True).start()
    before = logs(args.folder)
    notebook = execute(args.notebook, args.folder)
    done.set()
    # A dashboard's still picture dates from when its cell ran. The second time, the run is whole.
    if logs(args.folder) != before:
        notebook = execute(args.notebook, args.folder)
    notebook = without_widgets(notebook)

    nbformat.write(notebook, args.folder / args.notebook.name)
    html = args.folder / args.notebook.with_suffix(".html").name
    html.write_text(page(notebook), "utf-8")
    print(f"Open {html.resolve().as_uri()}")


if __name__ == "__main__":
    main()
