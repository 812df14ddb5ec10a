"""Stopping and resuming a user's own loop."""

import json

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import tunebook as tb

LOADERS = [
    pytest.param({}, id="no workers"),
    pytest.param({"num_workers": 2}, id="workers", marks=pytest.mark.slow),
    pytest.param(
        {"num_workers": 2, "persistent_workers": True}, id="persistent", marks=pytest.mark.slow
    ),
]


def joined(lists):
    return [item for each in lists for item in each]


def through_json(state):
    return json.loads(json.dumps(state))


def loader_of(dataset, **options):
    if options.get("num_workers"):
        options = {"multiprocessing_context": "fork", "timeout": 60} | options
    return StatefulDataLoader(dataset, batch_size=None, **options)


def epochs_of(loader, first, last, sets_epoch, plain):
    """Returns the epochs, and each state with the epoch to go on in and the items so far."""
    epochs, states = [], []
    for epoch in range(first, last):
        if sets_epoch:
            loader.dataset.set_epoch(epoch)
        epochs.append([])
        for item in loader:
            epochs[-1].append(plain(item))
            states.append((through_json(loader.state_dict()), epoch, sum(map(len, epochs))))
        states.append((through_json(loader.state_dict()), epoch + 1, sum(map(len, epochs))))
    return epochs, states


def assert_a_loader_resumes(make, options, sets_epoch, plain):
    """With or without workers, it gives the epochs that the dataset gives alone."""
    dataset = make()
    expected = [list(map(plain, dataset)) for _ in range(3)]
    assert expected[0] != expected[1] != expected[2]
    epochs, states = epochs_of(loader_of(make(), **options), 0, 3, sets_epoch, plain)
    assert epochs == expected
    everything, count = joined(expected), len(expected[0])
    chosen = [states[at] for at in (0, count - 1, count, count + 2)] if options else states
    for state, epoch, given in chosen:
        for _ in range(2):  # the second time from a state that a resumed loader gave
            loader = loader_of(make(), **options)
            loader.load_state_dict(state)
            rest, later = epochs_of(loader, epoch, 3, sets_epoch, plain)
            assert joined(rest) == everything[given:]
            if later:
                state, epoch, given = later[0][0], later[0][1], given + later[0][2]


def assert_training_resumes(make_model, make_data, loss, folder, **options):
    """Returns the straight run, once one that was stopped has come to the same weights."""
    trained = []
    for name, totals in (("stopped", (3, 8)), ("straight", (8,))):
        for steps in totals:
            torch.manual_seed(0)
            model, settings = make_model(), {"out": folder / name, "progress": False} | options
            run = tb.train(model, make_data(), loss, steps=steps, **settings)
        trained.append([weight.tolist() for weight in model.parameters()])
    torch.manual_seed(0)
    assert trained[0] == trained[1] != [weight.tolist() for weight in make_model().parameters()]
    return run
