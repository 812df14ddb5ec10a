"""tb.train beside a plain loop: a step of LoRA on a pretrained language model and of a tiny model,
reading photos, and the memory of a full fine-tune."""

import copy
import json
import time
from functools import partial

import numpy as np
import peft
import torch
import transformers
from lighthouse import ANSWERS, NAME, TARGETS
from PIL import Image, ImageOps
from racing import CORGI, afresh, forget_peak, interleaved, main, resident, row, spread

import tunebook as tb
from tunebook.runs.reader import as_run

STEPS, ROUNDS = 13, 7


def language_model():
    """Both take the same batches. A step of ours is the time between two lines of its log, so it
    includes reading, `show` and logging. Each turn's first step warms up, and is left out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    lines = ANSWERS.read_text().splitlines()
    data = [" ".join(json.loads(line).values()) for line in lines]
    runs = []

    def collate(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    def loss(model, batch):
        logits = model(**batch).logits[:, :-1]
        nats = -logits.log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0]
        return (nats * batch.attention_mask[:, 1:]).sum(1) / batch.attention_mask[:, 1:].sum(1)

    def ours():
        options = {"targets": TARGETS, "rank": 8, "steps": STEPS, "batch_size": 4}
        options |= {"evaluate_every": 0, "checkpoint_every": 0, "collate": collate, "show": str}
        runs.append(tb.train(copy.deepcopy(base), data, loss, out=f"run{len(runs)}", **options))
        return np.diff(as_run(runs[-1]).log.table()["time"]).mean()

    def plain():
        config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=TARGETS)
        model = peft.get_peft_model(copy.deepcopy(base), config).train()
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=1e-3)
        times = []
        for indices in batches:
            mean = loss(model, collate([data[index] for index in indices])).mean()
            mean.backward()
            optimizer.step()
            optimizer.zero_grad()
            mean.item()
            times.append(time.perf_counter())
        return np.diff(times).mean()

    ours()
    batches = [runs[0].batch(step).indices for step in range(1, STEPS + 1)]
    _report(interleaved({"ours": ours, "plain": plain}, ROUNDS))


def tiny_model():
    """The same for a model whose step takes less time than keeping a record of it."""
    inputs, labels = torch.randn(1024, 16), torch.randint(4, (1024,))
    names = iter(range(1000))

    class OwnDataset(torch.utils.data.TensorDataset):
        """It might draw random numbers, so the generators are seeded for each example."""

    def make():
        return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def ours(data):
        options = {"steps": 320, "batch_size": 32, "evaluate_every": 0, "checkpoint_every": 0}
        run = tb.train(make(), data, loss, out=f"run{next(names)}", **options)
        return np.diff(as_run(run).log.table()["time"]).mean()

    def plain(data):
        optimizer, times = torch.optim.AdamW((model := make()).parameters()), []
        for _ in range(10):
            for batch in torch.utils.data.DataLoader(data, 32, shuffle=True):
                loss(model, batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                times.append(time.perf_counter())
        return np.diff(times).mean()

    for kind in (torch.utils.data.TensorDataset, OwnDataset):
        print(kind.__name__)
        data = kind(inputs, labels)
        _report(interleaved({"ours": partial(ours, data), "plain": partial(plain, data)}, ROUNDS))


class Photos:
    """JPEGs of 1,024 pixels, each decoded, cropped at random and scaled to 224."""

    def __init__(self):
        self.files = [f"{index}.jpg" for index in range(5)]
        for file, photo in zip(self.files, sorted(CORGI.glob("*.jpg")), strict=True):
            Image.open(photo).resize((1024, 1024)).save(file, quality=90)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        photo = ImageOps.crop(Image.open(self.files[index % 5]), int(torch.randint(64, ())))
        return torch.tensor(np.asarray(photo.resize((224, 224)))).permute(2, 0, 1) / 255


def photos():
    """The model only waits, as the host does for a GPU: for less time than the decoding takes, and
    for more. The times are from a run's tenth step to its last."""
    data, names, steps, size = Photos(), iter(range(1000)), 50, 16

    def loss(model, batch, wait):
        time.sleep(wait)
        return model(batch[:, :, 0, 0]).square()[:, 0]

    def ours(wait, count):
        options = {"steps": steps, "batch_size": size, "evaluate_every": 0, "checkpoint_every": 0}
        waiting, out = partial(loss, wait=wait), f"run{next(names)}"
        run = tb.train(torch.nn.Linear(3, 1), data, waiting, out=out, loaders=count, **options)
        return np.diff(as_run(run).log.table()["time"][10:]).mean()

    def plain(wait, count):
        optimizer, times = torch.optim.AdamW((model := torch.nn.Linear(3, 1)).parameters()), []
        loader = torch.utils.data.DataLoader(data, size, shuffle=True, num_workers=count)
        for _, batch in zip(range(steps), loader, strict=False):
            loss(model, batch, wait).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter())
        return np.diff(times[10:]).mean()

    for wait, count in ((0.02, 2), (0.1, 2), (0.1, 0)):
        print(f"a step that waits {wait} s, and {count} loaders")
        ways = {"ours": partial(ours, wait, count), "plain": partial(plain, wait, count)}
        _report(interleaved(ways, 3))


def full_fine_tune():
    """The peak above a process that has its libraries, for two steps of AdamW and a checkpoint."""
    row("weights", "MB, ours", "the plain loop's", "ours ÷ the plain loop's")
    for width in (1000, 3000):
        ours, plain = (afresh(_peak, way, width) for way in ("ours", "plain"))
        row(f"{30 * width**2:,}", f"{ours / 1e6:.0f}", f"{plain / 1e6:.0f}", f"{ours / plain:.2f}")


def _peak(way, width):
    def loss(model, batch):
        return model(batch).square().mean(1)

    def train(width):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(30)))
        data = [torch.ones(width)] * 8
        if way == "ours":
            tb.train(model, data, loss, out=f"run{width}", steps=2, progress=False)
            return
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, torch.stack(data)).mean().backward()
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], "plain.pt")

    train(4 + width // 1000)
    before = forget_peak()
    train(width)
    return resident() - before


def _report(seconds):
    row("milliseconds, ours", "the plain loop's", "ours ÷ the plain loop's")
    ours, plain = seconds["ours"], seconds["plain"]
    row(spread(1000 * ours, ".2f"), spread(1000 * plain, ".2f"), spread(ours / plain))


if __name__ == "__main__":
    main(language_model, tiny_model, photos, full_fine_tune)
