"""A step of tb.train beside a plain peft loop's, with LoRA on a pretrained language model."""

import copy
import json
import time

import numpy as np
import peft
import torch
import transformers
from lighthouse import ANSWERS, NAME, TARGETS
from racing import interleaved, main, row, spread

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
    data, names = torch.utils.data.TensorDataset(inputs, labels), iter(range(1000))

    def make():
        return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def ours():
        options = {"steps": 320, "batch_size": 32, "evaluate_every": 0, "checkpoint_every": 0}
        run = tb.train(make(), data, loss, out=f"run{next(names)}", **options)
        return np.diff(as_run(run).log.table()["time"]).mean()

    def plain():
        optimizer, times = torch.optim.AdamW((model := make()).parameters()), []
        for _ in range(10):
            for batch in torch.utils.data.DataLoader(data, 32, shuffle=True):
                loss(model, batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                times.append(time.perf_counter())
        return np.diff(times).mean()

    _report(interleaved({"ours": ours, "plain": plain}, ROUNDS))


def _report(seconds):
    row("milliseconds, ours", "the plain loop's", "ours ÷ the plain loop's")
    ours, plain = seconds["ours"], seconds["plain"]
    row(spread(1000 * ours, ".1f"), spread(1000 * plain, ".1f"), spread(ours / plain))


if __name__ == "__main__":
    main(language_model, tiny_model)
