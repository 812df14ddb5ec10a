"""A frozen T5 encoder, on its own and not as part of a pipeline."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tunebook import hub
from tunebook.backends.memory import release
from tunebook.backends.torch.device import seeded, undisturbed
from tunebook.errors import TunebookError
from tunebook.midi.model_files import T5Files
from tunebook.runs.cache import Encoder
from tunebook.training.task import Arrays

MOST_TOKENS = 128


def width(folder: Path) -> int:
    return int(hub.read_config(folder / "config.json").get("d_model", 512))


def tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise TunebookError(f"{folder}: its tokenizer cannot be read ({error})") from error


def load(folder: Path) -> Any:
    with undisturbed(), hub.quiet():  # or it lists the decoder's weights, which are not used
        model = hub.load_whole(transformers.T5EncoderModel, folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def untrained(vocabulary: int) -> Any:
    """Returns a small encoder with random weights, the same each time."""
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    with seeded(torch.device("cpu")):
        model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=vocabulary, **sizes))
    return model.eval().requires_grad_(False)


def embed(model: Any, words: Any, text: str) -> Arrays:
    """Returns `text` as (tokens, width). It is encoded alone, so its bits depend on no other."""
    ids = words(text, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")["input_ids"]
    return {"text": model(ids).last_hidden_state[0].numpy()}


def encoder(source: T5Files) -> Encoder:
    def encode(texts: Iterable[str]) -> Iterator[Arrays]:
        model, words = load(source.folder), tokenizer(source.folder)
        try:
            yield from (embed(model, words, text) for text in texts)
        finally:
            del model
            release()

    return Encoder(repr((source.fingerprint, MOST_TOKENS)), encode)


def misread(words: Any, text: str) -> str | None:
    """Returns what the encoder misses of a text, if anything."""
    ids = words.encode(text, verbose=False)
    if words.unk_token_id in ids:
        return "has letters that this T5 does not know, and reads as all alike"
    return f"is cut after {MOST_TOKENS} tokens" if len(ids) > MOST_TOKENS else None
