"""LoRA on a small language model, with transformers' Trainer and peft or with `tb.train`. It prints
the held-out loss. Both have the same model, layers, rank, batch size and loss."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS, RANK, BATCH = ["q_proj", "v_proj", "down_proj"], 8, 4
ANSWERS = Path(__file__).parents[1] / "data/lighthouse/answers.jsonl"


def loss(model, batch):
    """Each example's mean loss on the tokens of its answer."""
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    wanted, is_answer = batch["input_ids"][:, 1:], batch["token_type_ids"][:, 1:]
    nats = -logits.log_softmax(-1).gather(-1, wanted[..., None])[..., 0]
    return (nats * is_answer).sum(1) / is_answer.sum(1)


def parts():
    """The model, 32 examples, the 6 that are held out, and the function that batches them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    examples = [json.loads(line) for line in ANSWERS.read_text().splitlines()]
    form = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"

    def collate(examples):
        prompts = [form.format(**each) for each in examples]
        answers = [each["answer"] + tokenizer.eos_token for each in examples]
        how = {"padding": True, "return_token_type_ids": True, "return_tensors": "pt"}
        return dict(tokenizer(prompts, answers, **how))

    return model, examples[:32], examples[32:], collate


def with_trainer(model, data, collate, out, rate, steps, seed):
    import peft

    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=TARGETS))

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs).mean()

    settings = transformers.TrainingArguments(
        out,
        **{"max_steps": steps, "per_device_train_batch_size": BATCH, "learning_rate": rate},
        **{"lr_scheduler_type": "linear", "seed": seed, "remove_unused_columns": False},
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True},
    )
    Trainer(model, settings, collate, data).train()


def with_tunebook(model, data, collate, out, rate, steps, seed, optimizer):
    import tunebook as tb

    tb.train(
        *(model, data, loss),
        **{"out": out, "collate": collate, "targets": TARGETS, "rank": RANK},
        **{"steps": steps, "batch_size": BATCH, "learning_rate": rate, "optimizer": optimizer},
        **{"schedule": "linear", "max_grad_norm": 1, "seed": seed, "progress": False},
        **{"evaluate_every": 0, "checkpoint_every": 0},
    )


def held_out_loss(way, rate, steps, seed):
    """`way` is "trainer", or the name of one of our optimizers."""
    model, data, held_out, collate = parts()
    with tempfile.TemporaryDirectory() as out:
        how = model, data, collate, out, rate, steps, seed
        with_trainer(*how) if way == "trainer" else with_tunebook(*how, way)
    with torch.no_grad():
        return float(loss(model.eval(), collate(held_out)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"way": str, "rate": float, "steps": int, "seed": int}.items():
        parser.add_argument(name, type=kind)
    print(held_out_loss(**vars(parser.parse_args())))
