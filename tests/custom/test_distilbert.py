"""LoRA on the pretrained DistilBERT, whose classifier is new, reloaded in another process."""

import json

import pytest
import torch
import transformers

import tunebook as tb
from tests.helpers import python

NAME = "distilbert/distilbert-base-uncased"
TEXTS = ["a wonderful film", "dull and too long", "I loved it", "a waste of time"]
RELOAD = """
import json, sys, peft, torch, transformers
name, adapter, inputs = sys.argv[1:]
inputs = {key: torch.tensor(value) for key, value in json.loads(inputs).items()}
base = transformers.AutoModelForSequenceClassification.from_pretrained(name)
models = [
    peft.PeftModel.from_pretrained(base, adapter),
    peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter),
]
print(json.dumps([model(**inputs).logits.tolist() for model in models]))
"""


@pytest.mark.slow
def test_peft_gives_the_trained_logits_in_a_new_process(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = dict(tokenizer(TEXTS, padding=True, return_token_type_ids=False))
    tensors = {key: torch.tensor(value) for key, value in inputs.items()}
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)

    def loss(model, rows):
        logits = model(**{key: value[rows] for key, value in tensors.items()}).logits
        return torch.nn.functional.cross_entropy(logits, 1 - rows % 2, reduction="none")

    length = {"steps": 8, "batch_size": 4, "checkpoint_every": 8, "evaluate_every": 0}
    how = {"out": tmp_path / "run", "targets": ["q_lin", "v_lin"], "device": "cpu"}
    run = tb.train(model, range(4), loss, **how, **length)
    trained = model.eval()(**tensors).logits.detach()
    assert trained.argmax(1).tolist() == [1, 0, 1, 0]
    heads = {f"{k}.{end}" for k in ("pre_classifier", "classifier") for end in ("weight", "bias")}
    assert {name for name in run.adapter().weights if "lora" not in name} == heads
    printed = python(RELOAD, NAME, run.export(tmp_path / "adapter"), json.dumps(inputs))
    for logits in json.loads(printed):
        torch.testing.assert_close(torch.tensor(logits), trained, atol=1e-5, rtol=0)
