"""`tb.chat`, `tb.classifier` and the merged export, beside what their users would otherwise call.
Each figure is the median of three interleaved rounds, in this process, in CPU seconds."""

import csv
import json
import os
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that is made

import datasets
import numpy as np
import transformers
from chat_run import BANKING, NAME
from racing import interleaved, main, row, spread

import tunebook as tb

BERT = "distilbert/distilbert-base-uncased"


def race(case, ours, theirs):
    def seconds(work):
        began = time.process_time()
        work()
        return time.process_time() - began

    found = interleaved({"ours": lambda: seconds(ours), "peer": lambda: seconds(theirs)}, 3)
    medians = (f"{np.median(each):.2f}" for each in found.values())
    row(case, *medians, spread(found["peer"] / found["ours"]))


def questions(count):
    with (BANKING / "train.csv").open(newline="") as table:
        return np.random.default_rng(0).choice(list(csv.DictReader(table)), count)


def save_conversations(count):
    """Each has one or more questions, four on average."""
    turns = np.random.default_rng(1).geometric(0.25, count).clip(max=12)
    with open("chat.jsonl", "w") as file:
        for asked in np.split(questions(turns.sum()), turns.cumsum()[:-1]):
            said = [(("user", each["text"]), ("assistant", each["label"])) for each in asked]
            messages = [{"role": role, "content": text} for turn in said for role, text in turn]
            print(json.dumps({"messages": messages}), file=file)


def reading():
    import trl

    tokenizer, bert = map(transformers.AutoTokenizer.from_pretrained, (NAME, BERT))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    datasets.disable_progress_bars()

    def with_trl():
        rows = datasets.Dataset.from_json("chat.jsonl", cache_dir=tempfile.mkdtemp(dir="."))
        settings = trl.SFTConfig("trl", assistant_only_loss=True, use_cpu=True, report_to="none")
        trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)

    def with_datasets():
        rows = datasets.Dataset.from_csv("texts.csv", cache_dir=tempfile.mkdtemp(dir="."))
        rows = rows.class_encode_column("label")
        rows.map(lambda some: bert(some["text"], truncation=True), batched=True)

    row("case", "ours", "peer", "times sooner")
    for count in (100, 10_000):
        save_conversations(count)
        race(f"{count:,} conversations", lambda: tb.chat.read("chat.jsonl", tokenizer), with_trl)
    for count in (1000, 100_000):
        with open("texts.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, ["text", "label"])
            writer.writeheader()
            writer.writerows(questions(count))
        race(f"{count:,} texts, read", lambda: tb.classifier.read("texts.csv", bert), with_datasets)
        every = lambda: list(tb.classifier.read("texts.csv", bert))  # noqa: E731
        race(f"{count:,} texts, each tokenised", every, with_datasets)


def merging():
    import peft

    save_conversations(2)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    how = {"targets": "all-linear", "steps": 1, "batch_size": 2, "preview_every": 0}
    run = tb.train(model, tb.chat.read("chat.jsonl", NAME), tb.chat.loss, progress=False, **how)
    run.export("adapter")

    def with_peft():
        base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
        peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("peft")
        transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained("peft")

    race("SmolLM2-135M, merged", lambda: run.export("ours", "merged"), with_peft)


if __name__ == "__main__":
    main(reading, merging)
