"""One pass of LoRA over conversations of mixed lengths on SmolLM2, with `tb.train`, transformers'
Trainer or trl. All have the same data, layers, rank, rate, schedule and loss. It leaves an adapter
for peft."""

import argparse
import csv
import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that is made

import numpy as np
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, RATE, STEPS = 16, 8, 2e-3, 20
BANKING = Path(__file__).parents[1] / "data/banking"


def conversations(tokenizer, file, count, seed):
    """Each has one or more of a bank's customers' questions, four on average, and an answer to each
    that names its topic. Only the answers have labels."""
    with (BANKING / file).open(newline="") as table:
        rows, chance, found = list(csv.DictReader(table)), np.random.default_rng(seed), []
    for turns in chance.geometric(0.25, count).clip(max=12):
        ids, labels = [], []
        for row in chance.choice(rows, turns):
            question = f"<|im_start|>user\n{row['text']}<|im_end|>\n<|im_start|>assistant\n"
            answer = f"That is about: {row['label'].replace('_', ' ')}.<|im_end|>\n"
            asked, answered = tokenizer([question, answer]).input_ids
            ids, labels = ids + asked + answered, labels + [-100] * len(asked) + answered
        found.append({"input_ids": ids, "labels": labels})
    return found


def with_tunebook(way, model, data, out, precision, seed):
    import tunebook as tb

    how = {"targets": "all-linear", "rank": RANK, "epochs": 1, "batch_size": BATCH, "seed": seed}
    how |= {"learning_rate": RATE, "schedule": "linear", "max_grad_norm": 1, "weight_decay": 0}
    if way == "tuned":
        loss, how = tb.chat.loss, how | {"evaluate_every": 0, "checkpoint_every": 0}
    else:
        loss = lambda model, batch: model(**batch).loss  # noqa: E731
    tb.train(model, data, loss, out=f"{out} run", precision=precision, **how).export(out)


def with_peer(way, model, tokenizer, data, out, precision, seed):
    import peft

    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    how = {"num_train_epochs": 1, "per_device_train_batch_size": BATCH, "learning_rate": RATE}
    how |= {"seed": seed, "use_cpu": True, "bf16": precision == "bfloat16", "report_to": "none"}
    if way == "packing":
        import datasets
        import trl

        # A step is one row of as many tokens as a batch has on average.
        tokens = BATCH * sum(len(each["input_ids"]) for each in data) // len(data)
        how |= {"per_device_train_batch_size": 1, "max_length": tokens, "packing": True}
        settings = trl.SFTConfig(f"{out} run", gradient_checkpointing=False, **how)
        rows = datasets.Dataset.from_list(data)
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    else:
        how |= {"train_sampling_strategy": way} if way == "group_by_length" else {}
        settings = transformers.TrainingArguments(f"{out} run", **how)
        trainer = transformers.Trainer(
            model, settings, transformers.DataCollatorForSeq2Seq(tokenizer), data
        )
    trainer.train()
    model.save_pretrained(out)


def main(way, out, precision, seed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    data = conversations(tokenizer, "train.csv", STEPS * BATCH, seed)
    if way in ("default", "tuned"):
        with_tunebook(way, model, data, out, precision, seed)
    else:
        with_peer(way, model, tokenizer, data, out, precision, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"way": str, "out": str, "precision": str, "seed": int}.items():
        parser.add_argument(name, type=kind)
    main(**vars(parser.parse_args()))
