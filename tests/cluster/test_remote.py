"""Mirrors in a real bucket and on a real ssh host, and following a run from a laptop."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect

import tunebook as tb
from tests.browser import Lab, shoot
from tests.helpers import (
    FRAMEWORKS,
    TUNEBOOK,
    logged_steps,
    serving,
    snapshot,
    until,
)
from tests.mirrored import assert_part_of, assert_same, lose, machine, mirrored_step, train
from tests.servers import KEY, SECRET, Bucket, Host
from tunebook.keras import ReportCheckpointCallback
from tunebook.runs.remote import replica
from tunebook.runs.remote.sources import NoRunError
from tunebook.runs.remote.store import Store

FOR_EVER = 1_000_000


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "0.1")
    with ExitStack() as servers:

        def start(kind):
            server = servers.enter_context(kind(tmp_path / kind.__name__))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            return server

        yield start


@pytest.fixture(params=[Bucket, Host])
def server(request, serve):
    return serve(request.param)


def test_fifty_lost_machines_cost_no_bit(server, tmp_path):
    """Each of the two servers has 25. A run is killed again and again until it gets to its end."""
    settings = {"width": 600, "steps": 96, "checkpoint_every": 8, "seconds": 0.03}
    straight = train(tmp_path / "straight", width=600, steps=96, checkpoint_every=8)
    chance, kills, in_uploads, runs, folder = random.Random(0), 0, 0, 0, tmp_path / "machine"
    while kills < 25:
        url, runs = f"{server.url}/run{runs}", runs + 1
        keep = chance.choice([None, 2])
        while True:
            with machine(folder, url, keep_checkpoints=keep, **settings) as trainer:
                trainer.join(chance.uniform(0, 2) if kills < 25 else None)
                if kills % 2:
                    until(lambda: server.is_receiving() or not trainer.is_alive(), poll=0.002)
                if not trainer.is_alive():
                    break
                in_uploads, kills = in_uploads + kills % 2, kills + 1
                lose(trainer, folder)
            try:
                assert_part_of(tb.Run(url), straight)
            except NoRunError:
                assert not Store(url).listing("_checkpoints")
        assert trainer.exitcode == 0
        assert_same(tb.Run(folder / "run"), straight)
        assert_same(tb.Run(url), straight)
        lose(trainer, folder)
    assert in_uploads == 12


def test_training_goes_on_through_an_outage_and_the_mirror_catches_up(serve, tmp_path, monkeypatch):
    servers = [serve(Bucket), serve(Host)]
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "1")
    with ExitStack() as machines:
        for server in servers:
            settings = {"steps": FOR_EVER, "seconds": 0.1, "checkpoint_every": 20}
            machines.enter_context(machine(server.folder, f"{server.url}/dog", **settings))
        until(lambda: all(mirrored_step(server.folder / "run") for server in servers))
        runs = [tb.Run(server.folder / "run") for server in servers]
        remotes = [tb.Run(f"{server.url}/dog") for server in servers]

        def falls_behind():
            steps = [run.status.step for run in runs]
            for run, step in zip(runs, steps, strict=True):
                until(lambda r=run, s=step: r.status.step > s + 40 and r.status.mirror.error)
                assert " steps behind" in run.status.message
                assert run.status.state == "running"

        def catches_up():
            for run, remote in zip(runs, remotes, strict=True):
                step = run.status.step
                until(lambda r=run, s=step: r.status.mirror.checkpoint > s and not r.status.message)
                until(lambda r=remote, s=step: max(r.checkpoints()) > s)

        began = time.monotonic()
        [server.stop() for server in servers]
        falls_behind()
        for remote in remotes:
            until(lambda remote=remote: "what was last fetched" in remote.status.message)
        time.sleep(max(60 - (time.monotonic() - began), 0))
        [server.start() for server in servers]
        catches_up()
        for fault in ("full", "frozen"):
            with getattr(servers[0], fault)(), getattr(servers[1], fault)():
                falls_behind()
            catches_up()
        for run, remote in zip(runs, remotes, strict=True):
            remote.stop()
            assert remote.status.state == "stopped"
            assert remote.checkpoints().keys() == run.checkpoints().keys()
            assert_part_of(remote, run)


def test_a_run_that_has_its_mirror_resumes_during_an_outage_and_a_new_one_waits(server, tmp_path):
    url = f"{server.url}/dog"
    train(tmp_path / "run", url)
    server.stop()
    with pytest.raises(tb.TunebookError, match="Training has not begun"):
        train(tmp_path / "new", url, steps=16)
    with pytest.warns(tb.TunebookWarning) as warnings:
        run = train(tmp_path / "run", url, steps=16)
    assert "is 4 steps behind, and would go on from step 12" in str(warnings[-1].message)
    server.start()
    assert_same(tb.Run(train(run.folder, url, steps=16).config.mirror), run)


def test_credentials_reach_no_file_and_no_message(serve, tmp_path, monkeypatch, cache, capfd):
    bucket = serve(Bucket)
    train(tmp_path / "run", "s3://bucket/dog", background=True).wait(progress=False)
    tb.Run("s3://bucket/dog").report(tmp_path / "run/report.html")
    with pytest.raises(tb.TunebookError, match=r"s3://misspelt/dog: .*bucket does not exist"):
        train(tmp_path / "other", "s3://misspelt/dog")
    assert not (bucket.disk / "misspelt").exists()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "-wrong")
    done = subprocess.run([*TUNEBOOK, "pull", "s3://bucket/dog"], capture_output=True, cwd=tmp_path)
    assert done.stderr.startswith(b"error: s3://bucket/dog: The request signature")
    stored = snapshot(tmp_path / "run") | snapshot(cache) | snapshot(bucket.disk / "bucket")
    everything = b"".join([*stored.values(), done.stderr, "".join(capfd.readouterr()).encode()])
    assert SECRET.encode() not in everything
    assert KEY.encode() not in everything


@pytest.mark.parametrize("known", ["nothing", "another key", "checks turned off"])
def test_a_host_whose_key_is_not_known_gets_nothing(serve, tmp_path, known):
    host = serve(Host)
    keys = host.home / ".ssh"
    another = f"[127.0.0.1]:{host.port} {(keys / 'id_ed25519.pub').read_text()}"
    (keys / "known_hosts").write_text(another if known == "another key" else "")
    if known == "checks turned off":
        (keys / "config").write_text("UserKnownHostsFile none\n")
    for call in (tb.Run, lambda url: train(tmp_path / "run", url)):
        with pytest.raises(tb.TunebookError, match=r"key is not trusted|key cannot be checked"):
            call(f"{host.url}/dog")
    assert not os.listdir(host.disk)


def test_a_run_with_no_mirror_is_followed_stopped_and_pulled_over_ssh(serve, tmp_path):
    host = serve(Host)
    (host.home / ".ssh/config").write_text(
        f"Host gpu\n HostName 127.0.0.1\n Port {host.port}\n User nobody\n"
    )
    with machine(tmp_path / "gpu", steps=FOR_EVER):
        until(lambda: logged_steps(tmp_path / "gpu/run") > 4)
        remote, run = tb.Run(f"ssh://gpu{tmp_path}/gpu/run"), tb.Run(tmp_path / "gpu/run")
        assert "Running elsewhere" in remote.status.message
        step = run.status.step + 8
        until(lambda: max(remote.checkpoints()) > step and max(remote.sample_steps()) > step)
        remote.stop()
        until(lambda: not run.status.alive)
    assert (remote.status.state, remote.status.step) == ("stopped", run.status.step)
    copy = remote.pull(tmp_path / "copy")
    assert copy.checkpoints().keys() == run.checkpoints().keys()
    assert_part_of(copy, run)
    train(tmp_path / "gpu/second", learning_rate=0.1, steps=run.status.step)
    assert tb.compare(f"ssh://gpu{tmp_path}/gpu").best == tb.compare(tmp_path / "gpu").best
    with pytest.raises(tb.TunebookError, match=r"has no run.*ssh://host/~/"):
        tb.Run("ssh://gpu/runs/dog")


def test_a_look_transfers_only_what_is_new(server, tmp_path, monkeypatch):
    url, sizes = f"{server.url}/dog", []
    quiet = {"checkpoint_every": 0, "evaluate_every": 0, "preview_every": 0, "sample": None}
    train(tmp_path / "run", url, steps=2000, **quiet)
    remote, store = tb.Run(url), replica.at(url).source.store
    train(tmp_path / "run", url, steps=2010, **quiet)
    read = store.read
    monkeypatch.setattr(store, "read", lambda *at: sizes.append(len(got := read(*at))) or got)
    until(lambda: remote.status.step == 2010)
    assert 0 < sum(sizes) < (tmp_path / "run/metrics.jsonl").stat().st_size / 30


def test_a_laptop_with_no_torch_follows_stops_and_exports(
    server, page, tmp_path, configure, monkeypatch
):
    url, laptop = f"{server.url}/dog", tmp_path / "laptop"
    laptop.mkdir()
    values = {"steps": FOR_EVER, "checkpoint_every": 20, "evaluate_every": 20, "preview_every": 20}
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "1")
    run = tb.start(configure("dog", mirror=url, keep_checkpoints=3, **values))

    # An environment that has each of our packages except the frameworks.
    venv = laptop / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    for path in (sys.prefix / packages.relative_to(venv)).iterdir():
        if not path.name.startswith((*FRAMEWORKS, "tf_keras", "__pycache__")):
            (packages / path.name).symlink_to(path)
    (venv / "share").symlink_to(f"{sys.prefix}/share")
    monkeypatch.setenv("PATH", f"{venv}/bin", prepend=":")
    monkeypatch.setenv("TUNEBOOK_CACHE", str(laptop / "cache"))

    with serving([venv / "bin/python", "-m", "tunebook"], laptop) as address:
        lab = Lab(page, address, laptop)
        dashboard, export = lab.open(
            "watch.ipynb",
            f"import tunebook as tb\n\nrun = tb.Run({url!r})\nrun",
            "import importlib.util\nprint('torch:', importlib.util.find_spec('torch'))\n"
            "print('wrote', run.export('best', step='best'))",
        )
        lab.run(dashboard)
        status = dashboard.locator("b.tb-status")
        expect(status).to_contain_text("running elsewhere")
        line, step = dashboard.locator('g[data-line="each step"] polyline'), run.status.step + 45
        until(lambda: line.evaluate("line => line.points.length") > min(step, 150))
        expect(dashboard.locator(".tunebook img").first).to_be_visible()
        shoot(dashboard, "remote")
        dashboard.get_by_role("button", name="Stop").click()
        expect(status).to_contain_text("stopped")
        expect(status).to_contain_text(f"step {run.status.step:,} of")
        lab.run(export)
        expect(export.locator(".jp-OutputArea")).to_contain_text("wrote best")
        expect(export.locator(".jp-OutputArea")).to_contain_text("torch: None")
    assert tb.diff(lab.folder / "best", run.adapter("best")).total.distance == 0
    downloaded = [zip.name for zip in laptop.glob("cache/**/*.zip") if zip.stat().st_size]
    assert downloaded == [run.checkpoints()[run.best_step()].name]


def test_a_keras_run_goes_on_from_its_mirror(keras, serve, tmp_path):
    url, chance = f"{serve(Bucket).url}/keras", np.random.default_rng(0)
    inputs, labels = chance.normal(size=(32, 3)), chance.normal(size=(32, 1))

    def fit(name, epochs, **settings):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.1), "mse")
        callback = ReportCheckpointCallback(out=tmp_path / name, **settings)
        model.fit(inputs, labels, 8, epochs, verbose=0, callbacks=[callback], shuffle=False)
        return model.get_weights()[0]

    fit("first", 2, mirror=url)
    assert np.array_equal(fit("second", 4, mirror=url), fit("straight", 4))
    remote, first = tb.Run(url), tb.Run(tmp_path / "first")
    assert (remote.status.state, list(remote.checkpoints())) == ("finished", [4, 8, 12, 16])
    assert (remote.metrics()["seconds"][:8] == first.metrics()["seconds"]).all()
    assert (remote.metrics()["loss"] == tb.Run(tmp_path / "straight").metrics()["loss"]).all()


def test_a_corrected_address_or_secret_works_at_the_next_call(serve, tmp_path, monkeypatch):
    serve(Bucket)
    with pytest.raises(tb.TunebookError, match="bucket does not exist"):
        train(tmp_path / "run", "s3://misspelt/dog")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    file.write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = expired\n")
    with pytest.raises(tb.TunebookError, match="signature"):
        train(tmp_path / "run", "s3://bucket/dog")
    file.write_text(file.read_text().replace("expired", SECRET))
    run = train(tmp_path / "run", "s3://bucket/dog")
    assert_same(tb.Run("s3://bucket/dog"), run)


def test_options_that_a_notebook_gave_fsspec_reach_the_uploads(serve, tmp_path, monkeypatch):
    import fsspec

    endpoint = serve(Bucket).environment["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setitem(fsspec.config.conf, "ssh", {"client_factory": object})
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    run = train(tmp_path / "run", "s3://bucket/dog")
    assert_same(tb.Run("s3://bucket/dog"), run)
    with pytest.raises(tb.TunebookError, match="cannot be passed to the process that uploads"):
        train(tmp_path / "other", "ssh://127.0.0.1/~/dog")


def test_a_full_mirror_does_not_keep_its_run_from_going_on(serve, tmp_path):
    host = serve(Host)
    run, url = train(tmp_path / "run", f"{host.url}/dog"), f"{host.url}/dog"
    with host.full(), pytest.warns(tb.TunebookWarning, match="disk may be full"):
        assert train(run.folder, url, steps=16).status.state == "finished"
    run.checkpoints()[16].rename(tmp_path / "elsewhere.zip")
    (run.folder / "_checkpoints/0000016_checkpoint.zip").symlink_to(tmp_path / "elsewhere.zip")
    assert_same(tb.Run(train(run.folder, url, steps=16).config.mirror), run)
    assert not (host.disk / "dog/_checkpoints/0000016_checkpoint.zip").is_symlink()
    listed = subprocess.check_output([*TUNEBOOK, "ls", f"{host.root}{host.folder}/disk"], text=True)
    assert "/disk/dog  finished  16/16" in listed
