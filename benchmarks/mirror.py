"""What a mirror costs training, and what a dashboard's refresh transfers. Run it in tools/offline.

MinIO and sshd are on loopback, so they take their share of the same cores.
"""

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tunebook as tb
from tests import mirrored
from tests.helpers import PRETRAINED, ROOT
from tests.servers import Bucket, Host
from tunebook.launch.tending import tending
from tunebook.runs import lock, metrics, status

ROUNDS, REFRESHES, NEW_STEPS = 3, 8, 10


def training_cost(servers, work):
    """The DDPM with its defaults and five times the steps, as a whole command."""
    values = {"model": PRETRAINED, "data": str(ROOT / "data/corgi"), "out": "run", "steps": 300}
    values |= {"checkpoint_every": 20}
    places = {"none": None, "a drive": str(work / "drive")}
    places |= {type(server).__name__: server.url for server in servers}
    found = {name: [] for name in places}
    for turn in range(ROUNDS):
        for name, url in list(places.items())[:: -1 if turn % 2 else 1]:
            mirror = {"mirror": f"{url}/ddpm{turn}"} if url else {}
            (work / "config.json").write_text(json.dumps(values | mirror))
            began = time.perf_counter()
            command = [sys.executable, "-m", "tunebook", "train", work / "config.json"]
            subprocess.run(command, check=True, capture_output=True)
            whole, run = time.perf_counter() - began, tb.Run(work / "run")
            assert not url or run.status.mirror.checkpoint == 300
            lines = (run.folder / metrics.NAME).read_text().splitlines()
            steps = json.loads(lines[-1])["time"] - json.loads(lines[1])["time"]
            found[name].append((whole, steps))
            shutil.rmtree(run.folder)
    plain = np.array(found.pop("none"))
    print(f"With no mirror, the command takes {plain[:, 0].round(1)} s")
    for name, times in found.items():
        for label, ratios in zip(("command", "steps"), (times / plain).T, strict=True):
            low, middle, high = min(ratios), statistics.median(ratios), max(ratios)
            print(f"{name}, {label}: {middle:.3f} ({low:.3f} to {high:.3f}); the target is 1.03")


class Meter:
    """A relay on loopback that counts the bytes to and from a server."""

    def __init__(self, port):
        self.bytes, self._listener = 0, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                self.bytes += len(chunk)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)


# It opens the dashboard, and refreshes it for each line of its input.
LAPTOP = """
import sys, tunebook as tb
from tunebook.runs.remote import replica
replica.Replica.catch_up = lambda *_, **__: None  # so that it looks only when it is told to
dashboard = (run := tb.Run(sys.argv[1]))._dashboard()
print(run.status.step, flush=True)
for _ in sys.stdin:
    replica.of(run.folder).update()
    dashboard.refresh()
    assert not dashboard.failure
    print(run.status.step, flush=True)
"""


def grow(folder, line, steps):
    """Adds steps like one that was trained, and for each hundred an evaluation's file."""
    with (folder / metrics.NAME).open("a") as log:
        for step in steps:
            log.write(json.dumps(line | {"step": step, "time": time.time()}) + "\n")
            if step % 100 == 0:
                held_out = folder / "held_out"
                shutil.copy(held_out / "0000012.safetensors", held_out / f"{step:07d}.safetensors")


def transfer(server, work, length, is_mirror):
    """Returns the bytes and seconds of the first look, and the median bytes of a refresh."""
    name = f"{type(server).__name__}-{length:06d}-{is_mirror:d}"
    url, meter = f"{server.url}/{name}", Meter(server.port)
    folder = mirrored.train(work / name, url if is_mirror else None).folder
    line = metrics.Log(folder).line(12)
    grow(folder, line, range(13, length + 1))
    environment = os.environ | {"TUNEBOOK_CACHE": str(work / f"{name}-cache")}
    if isinstance(server, Bucket):
        environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{meter.port}"
    else:
        with (server.home / ".ssh/known_hosts").open("a") as known:
            known.write(f"[127.0.0.1]:{meter.port} {(server.folder / 'host_key.pub').read_text()}")
    watched = url if is_mirror else f"{server.root}{folder}"
    watched = watched.replace(f":{server.port}/", f":{meter.port}/")

    def settle(step):
        while is_mirror and (status.read_upload(folder).step != step):
            time.sleep(0.05)
        time.sleep(1.1)

    with lock.acquire(folder), tending(folder, url if is_mirror else None):
        status.write(folder, "running")
        settle(length)
        time.sleep(5)  # for its files
        command, pipes = [sys.executable, "-c", LAPTOP, watched], subprocess.PIPE
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdin=pipes, stdout=pipes, env=environment, bufsize=0
        ) as laptop:
            assert int(laptop.stdout.readline()) == length
            first, seconds, refreshes = meter.bytes, time.perf_counter() - began, []
            for last in range(length, length + REFRESHES * NEW_STEPS, NEW_STEPS):
                grow(folder, line, range(last + 1, last + NEW_STEPS + 1))
                settle(last + NEW_STEPS)
                before = meter.bytes
                laptop.stdin.write(b"\n")
                assert int(laptop.stdout.readline()) == last + NEW_STEPS
                refreshes.append(meter.bytes - before)
        status.write(folder, "stopped")
    return first, seconds, statistics.median(refreshes)


def refresh_cost(servers, work):
    os.environ["TUNEBOOK_HEARTBEAT_SECONDS"] = "0.5"
    bucket, host = servers
    cases = {"A mirror in S3": (bucket, True), "A mirror over ssh": (host, True)}
    for label, (server, is_mirror) in (cases | {"A folder over ssh": (host, False)}).items():
        short, long = (transfer(server, work, length, is_mirror) for length in (1000, 100_000))
        print(
            f"{label}: a refresh moves {short[2]:,.0f} bytes at 1,000 steps and {long[2]:,.0f} at "
            f"100,000, a ratio of {long[2] / short[2]:.3f}; the target is 1. The first look moves "
            f"{short[0] / 1e6:.1f} and {long[0] / 1e6:.1f} MB, in {short[1]:.1f} and "
            f"{long[1]:.1f} s"
        )
    del os.environ["TUNEBOOK_HEARTBEAT_SECONDS"]


def pull_cost(servers, work):
    """`tunebook pull` beside the library's own recursive copy of the same files."""
    copy = "import sys, fsspec; fs, path = fsspec.url_to_fs(sys.argv[1]); fs.get(path, 'b', True)"
    for server in servers:
        url = f"{server.url}/pulled"
        mirrored.train(work / f"pulled-{server.port}", url, width=1200, steps=80)
        commands = ["-m", "tunebook", "pull", url, "a"], ["-c", copy, url]
        times = np.zeros((ROUNDS, 2))
        for turn, side in np.ndindex(times.shape):
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                command = [sys.executable, *commands[side]]
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                times[turn, side] = time.perf_counter() - began
        ours, theirs = np.median(times, axis=0)
        print(f"{type(server).__name__}: pull takes {ours:.1f} s, and fsspec's get {theirs:.1f} s")


def main():
    parts = {"refresh": refresh_cost, "pull": pull_cost, "training": training_cost}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        with Bucket(work / "bucket") as bucket, Host(work / "host") as host:
            os.environ.update(bucket.environment | host.environment)
            for name in sys.argv[1:] or parts:
                parts[name]([bucket, host], work)


if __name__ == "__main__":
    main()
