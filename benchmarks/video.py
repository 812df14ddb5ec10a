"""Reading one bucket from a clip, beside a bare decode and beside decoding everything to float32
and then resizing. Needs the ffmpeg command, Linux, and 8 GB of memory."""

import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import av
import torch
from racing import ROOT, afresh, forget_peak, resident

from tunebook.preprocessing import wrap_iterable_dataset_for_preprocessing

BUNNY = ROOT / "data/bunny/stretch.mp4"
BUCKET = (49, 256, 448)
RUNS = 5


def bare_decode(path, threads="AUTO"):
    with av.open(path) as container:
        container.streams.video[0].thread_type = threads
        for _ in container.decode(video=0):
            pass


def bare_decode_on_one_thread(path):
    bare_decode(path, "NONE")


def bucket(path, **options):
    config = {"video_resolution_buckets": [BUCKET], **options}
    (item,) = wrap_iterable_dataset_for_preprocessing([{"video": path}], "video", config)
    assert item["video"].shape == (BUCKET[0], 3, *BUCKET[1:])


def bucket_across_the_whole_clip(path):
    bucket(path, fps=BUCKET[0] / 10)


def float32_then_resize(path):
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        frames = [torch.from_numpy(f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]
    video = torch.stack(frames).permute(0, 3, 1, 2)
    del frames
    video = video.float() / 127.5 - 1
    chosen = torch.linspace(0, len(video) - 1, BUCKET[0]).long()
    torch.nn.functional.interpolate(video[chosen], BUCKET[1:], mode="bicubic")


def measure(work, path):
    """Seconds, user CPU seconds and peak MiB above imports, of a first call in a new process."""
    memory, used = forget_peak(), resource.getrusage(resource.RUSAGE_SELF).ru_utime
    began = time.perf_counter()
    work(path)
    seconds = time.perf_counter() - began
    return (
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_utime - used,
        (resident() - memory) / 2**20,
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        short, long = f"{folder}/10.mp4", f"{folder}/100.mp4"
        ffmpeg = ["ffmpeg", "-v", "error", "-stream_loop"]
        subprocess.run([*ffmpeg, "1", "-i", BUNNY, "-t", "10", short], check=True)
        subprocess.run([*ffmpeg, "9", "-i", short, "-c", "copy", long], check=True)
        cases = [(bare_decode, short), (bare_decode_on_one_thread, short), (bucket, short)]
        cases += [
            (bucket, long),
            (bucket_across_the_whole_clip, short),
            (float32_then_resize, short),
        ]
        print("| way | clip | time | ÷ bare decode | user CPU ÷ bare decode | MiB above imports |")
        rounds = [[afresh(measure, *case) for case in cases] for _ in range(RUNS)]
        medians = [
            list(map(statistics.median, zip(*runs, strict=True)))
            for runs in zip(*rounds, strict=True)
        ]
        for (work, path), (seconds, used, memory) in zip(cases, medians, strict=True):
            way = f"{work.__name__.replace('_', ' ')} | {Path(path).stem} s"
            ratios = f"{seconds / medians[0][0]:.2f} | {used / medians[0][1]:.2f}"
            print(f"| {way} | {seconds:.2f} s | {ratios} | {memory:.0f} |")


if __name__ == "__main__":
    main()
