import pytest

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model


@pytest.fixture
def train(tmp_path, pytestconfig):
    """Trains a small torch model, or another, for a few steps. 22 examples do not divide by 4."""

    def run(model=None, data=DATA, loss=torch_loss, name="run", **changes):
        values = {"steps": 8, "batch_size": 4, "checkpoint_every": 2, "progress": False}
        values["device"] = pytestconfig.getoption("device")
        model = torch_model() if model is None else model
        return tb.train(model, data, loss, out=tmp_path / name, **values | changes)

    return run
