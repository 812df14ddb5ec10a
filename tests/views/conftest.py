import json
import shutil

import pytest

import tunebook as tb

_trained = {}  # run folders, by their changes to the usual config


@pytest.fixture
def trained(configure, photos, tmp_path, tmp_path_factory):
    """Gives a copy of the run that `tb.fit(configure(name, **changes))` would train. Each config is
    trained once a session, on its own copy of the photos, so a test must not edit those."""

    def copy(name="run", **changes):
        key = repr(sorted(changes.items()))
        if key not in _trained:
            home = tmp_path_factory.mktemp("trained")
            places = {"data": shutil.copytree(photos, home / "photos"), "out": home / "run"}
            _trained[key] = tb.fit(configure(**places | changes)).folder
        return tb.Run(shutil.copytree(_trained[key], tmp_path / name))

    return copy


def plant_spike(run, step):
    """Makes the loss of one step in a run's log ten times the highest."""
    log, height = run.folder / "metrics.jsonl", 10 * float(run.metrics()["loss"].max())
    lines = list(map(json.loads, log.read_text().splitlines()))
    next(line for line in lines if line["step"] == step and "loss" in line)["loss"] = height
    log.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return tb.Run(run.folder)


def pictures_in(figure):
    """Every picture in a figure, in the order of drawing."""
    return [image.get_array() for axes in figure.axes for image in axes.images]


def contents(gallery):
    """For each card of a gallery, its pictures or texts."""
    return [[media.content for media in card.media] for card in gallery.cards]
