"""The frozen T5 encoder: finding its files, by folder or hub name, and encoding text with it.

Importing this loads no ML framework.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunebook import hub
from tunebook.backends.memory import release
from tunebook.data.record import FolderRecord
from tunebook.errors import TunebookError
from tunebook.runs.cache import Encoder
from tunebook.training.task import Arrays

_CONFIG, _PIPELINE = "config.json", "model_index.json"


@dataclass(frozen=True)
class T5Files:
    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str


def is_t5(model: str) -> bool:
    """Returns whether the model is a T5. This downloads no more than its config."""
    return _is_t5(_fetch_config(model, None)[0])


def locate(model: str, revision: str | None = None) -> T5Files:
    """Returns a T5's files, which are downloaded if need be, or raises with what is missing."""
    folder, revision = _fetch_config(model, revision)
    if not _is_t5(folder):
        raise TunebookError(f"{model}: is not a T5 model")
    tensors = ["model.safetensors", "model-?????-of-?????.safetensors"]
    needed = [[_CONFIG], ["tokenizer.json", "spiece.model"], tensors]
    patterns = [name for group in needed for name in group]
    patterns += ["tokenizer_config.json", "model.safetensors.index.json"]
    hub.fetch(model, revision, patterns, hub.has_one_of_each(needed))
    for group in needed:
        if not hub.matches(folder, group):
            hint = "; pickled .bin weights are never opened" if group is tensors else ""
            raise TunebookError(f"{model}: has no {group[0]}{hint}")
    return T5Files(folder, revision, hub.fingerprint(hub.matches(folder, [_CONFIG, *tensors])))


def encoder_of(record: FolderRecord) -> T5Files:
    """Returns the model that a run began with."""
    found = locate(record.user_config.model, record.model_revision)
    if record.model_fingerprint not in (None, found.fingerprint):
        raise TunebookError(
            f"{record.user_config.model}: has other weights than the run began with"
        )
    return found


def _fetch_config(model: str, revision: str | None) -> tuple[Path, str | None]:
    def is_known(folder: Path) -> bool:
        return (folder / _PIPELINE).exists() or _is_t5(folder)

    return hub.fetch(model, revision, [_PIPELINE], is_known, extra=[_CONFIG])


def _is_t5(folder: Path) -> bool:
    with suppress(TunebookError):
        is_pipeline = (folder / _PIPELINE).exists()
        return not is_pipeline and hub.read_config(folder / _CONFIG).get("model_type") == "t5"
    return False


MOST_TOKENS = 128
_MOST_QUOTED = 60  # letters of a text, in a message


def width(folder: Path) -> int:
    """Returns the width of the model's encodings."""
    return int(hub.read_config(folder / "config.json").get("d_model", 512))


def tokenizer(folder: Path) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise TunebookError(f"{folder}: its tokenizer cannot be read ({error})") from error


def load(folder: Path) -> Any:
    import torch
    import transformers

    from tunebook.backends.torch.device import undisturbed

    with undisturbed(), hub.quiet():  # or it lists the decoder's weights, which are not used
        model = hub.load_whole(transformers.T5EncoderModel, folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def untrained(vocabulary: int) -> Any:
    """Returns a small encoder with random weights, the same each time."""
    import torch
    import transformers

    from tunebook.backends.torch.device import seeded

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    with seeded(torch.device("cpu")):
        model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=vocabulary, **sizes))
    return model.eval().requires_grad_(False)


def embed(model: Any, text_tokenizer: Any, text: str) -> Arrays:
    """Returns `text` as (tokens, width). It is encoded alone, so its bits depend on no other."""
    ids = text_tokenizer(text, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")[
        "input_ids"
    ]
    return {"text": model(ids).last_hidden_state[0].numpy()}


def encoder(source: T5Files) -> Encoder:
    """Returns the T5 as an encoder for the cache. It loads only when there is text to encode."""

    def encode(texts: Iterable[str]) -> Iterator[Arrays]:
        model, text_tokenizer = load(source.folder), tokenizer(source.folder)
        try:
            yield from (embed(model, text_tokenizer, text) for text in texts)
        finally:
            del model
            release()

    return Encoder(repr((source.fingerprint, MOST_TOKENS)), encode)


def misread(text_tokenizer: Any, text: str) -> list[str]:
    """Returns a phrase for each way in which the encoder misses some of a text, with the words."""
    encode = partial(text_tokenizer.encode, add_special_tokens=False, verbose=False)
    ids, unknown_id = encode(text), text_tokenizer.unk_token_id
    room = MOST_TOKENS - text_tokenizer.num_special_tokens_to_add()
    faults = []
    if unknown_id in ids[:room]:
        letters = dict.fromkeys(unicodedata.normalize("NFC", text))
        unknown = _quoted("".join(letter for letter in letters if unknown_id in encode(letter)))
        faults.append(f"has letters that this T5 does not know, and reads as all alike: {unknown}")
    if len(ids) > room:
        lost = _quoted(text_tokenizer.decode(ids[room:]))
        faults.append(f"is cut after {MOST_TOKENS} tokens, and loses {lost}")
    return faults


def _quoted(text: str) -> str:
    line = " ".join(text.split())
    return f"“{line[:_MOST_QUOTED]}…”" if len(line) > _MOST_QUOTED else f"“{line}”"
