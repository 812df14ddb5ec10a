"""`tb.train` on conversations of mixed lengths, beside transformers' Trainer and trl. Each is a
whole command, from chat_run.py. Stock peft scores the adapters afterwards, in float32."""

import torch
import transformers
from chat_run import NAME, conversations
from racing import ROOT, main, row, timed

WAYS = {
    "Trainer": "trainer",
    "Tunebook": "default",
    "Trainer with group_by_length": "group_by_length",
    "Tunebook, tuned": "tuned",
    "trl with packing": "packing",
}


@torch.no_grad()
def held_out_loss(adapter):
    """The mean over the answers' tokens, with one conversation at a time."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    tokenizer, nats, count = transformers.AutoTokenizer.from_pretrained(NAME), 0, 0
    for example in conversations(tokenizer, "held_out.csv", 32, seed=0):
        batch = {key: torch.tensor([values]) for key, values in example.items()}
        tokens = int((batch["labels"] != -100).sum())
        nats, count = nats + float(model(**batch).loss) * tokens, count + tokens
    return nats / count


def race(precision, seed):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)  # the commands download nothing
    transformers.AutoTokenizer.from_pretrained(NAME)
    row("way", "seconds", "held-out loss", "times sooner than Trainer")
    seconds = {}
    for name, way in WAYS.items():
        seconds[name], _ = timed(ROOT / "benchmarks/chat_run.py", way, way, precision, seed)
        sooner = seconds["Trainer"] / seconds[name]
        row(name, f"{seconds[name]:.1f}", f"{held_out_loss(way):.3f}", f"{sooner:.2f}")


def float32():
    race("float32", seed=1)


def bfloat16():
    race("bfloat16", seed=2)


if __name__ == "__main__":
    main(float32, bfloat16)
