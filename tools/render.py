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
    NotebookClient(notebook, **options).execute(cwd=str(folder))
    for output in (each for cell in notebook.cells for each in cell.get("outputs", ())):
        if "text" in output:  # a reader has no use for this machine's folders
            output.text = output.text.replace(f"{folder.resolve()}/", "")
    return notebook


def show_progress(folder: Path, done: threading.Event) -> None:
    """Put a bar in the terminal for whatever the notebook trains."""
    while not done.wait(0.5):
        for record in folder.glob("runs/*/run.json"):
            with suppress(tb.TunebookError):  # the notebook reports it
                tb.Run(record.parent).wait()


def without_widgets(notebook: NotebookNode) -> NotebookNode:
    """Leaves each instrument's picture alone, since its widget is dead once the kernel is."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_lasting, cell.outputs))
    return notebook


def is_lasting(output: NotebookNode) -> bool:
    data = output.get("data", {})
    is_note = "tb-saved" in data.get("text/html", "")
    return output.get("name") != "stderr" and WIDGET not in data and not is_note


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
    notebook = without_widgets(execute(args.notebook, args.folder))
    done.set()

    nbformat.write(notebook, args.folder / args.notebook.name)
    html = args.folder / args.notebook.with_suffix(".html").name
    html.write_text(page(notebook), "utf-8")
    print(f"Open {html.resolve().as_uri()}")


if __name__ == "__main__":
    main()
