"""What the benchmarks share: turns, fresh processes, peak memory, and ratios with their spread."""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np

from tunebook.backends import import_bitsandbytes

ROOT = Path(__file__).parents[1]
CORGI = ROOT / "data/corgi"
DDPM = "google/ddpm-cifar10-32"
_SPAWN = multiprocessing.get_context("spawn")
_work = None  # in a contender's own process

import_bitsandbytes()


def interleaved(contenders, rounds):
    """Each function's results. They take turns, and each round starts with the next one."""
    results, names = {name: [] for name in contenders}, list(contenders)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contenders[name]())
    return {name: np.array(each) for name, each in results.items()}


def spread(values, form=".2f"):
    """The median, the least and the most."""
    return f"{np.median(values):{form}} ({np.min(values):{form}} to {np.max(values):{form}})"


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def resident(field="VmHWM"):
    """Bytes: by default, this process's peak. Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def forget_peak():
    """Returns the bytes in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def timed(*arguments):
    """The seconds that a whole Python command takes, and what it prints."""
    command, offline = [sys.executable, *map(str, arguments)], os.environ | {"HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    done = subprocess.run(command, check=True, capture_output=True, text=True, env=offline)
    return time.perf_counter() - began, done.stdout


def afresh(function, *arguments):
    """Its result, from a new process."""
    with _SPAWN.Pool(1) as pool:
        return pool.apply(function, arguments)


@contextmanager
def apart(make, *arguments):
    """`make` builds a step in a process of its own, where it runs once to warm up. Yields a
    function that runs it again, and returns its seconds and the peak bytes so far."""
    with _SPAWN.Pool(1) as pool:
        pool.apply(_make, (make, arguments))
        yield lambda: pool.apply(_step)


def _make(make, arguments):
    global _work
    _work = make(*arguments)
    _step()


def _step():
    import torch

    time.sleep(0.3)  # the threads of the last contender spin for a while
    began = time.perf_counter()
    _work()
    if not torch.cuda.is_initialized():
        return time.perf_counter() - began, resident()
    torch.cuda.synchronize()
    return time.perf_counter() - began, torch.cuda.max_memory_reserved()


def main(*cases):
    """Run the cases that the command names, or all, each in an empty folder with an empty cache."""
    named = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("cases", nargs="*", default=named, help=", ".join(named))
    os.environ |= {"TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    for name in parser.parse_args().cases:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["TUNEBOOK_CACHE"] = f"{folder}/cache"
            named[name]()
