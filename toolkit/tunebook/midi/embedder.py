"""A frozen text encoder, for a training loop of your own."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunebook.errors import require
from tunebook.midi import t5
from tunebook.midi.batches import padded

_END, _FIRST_BYTE = 1, 3  # as in ByT5, where 0 is padding


class Embedder:
    """A frozen T5 encoder and its tokenizer, from a hub name or a folder, on a `device`.

    With `load_pretrained_weights=False` it downloads nothing, and is a small random T5 with a token
    for each byte.

    Example:
        embedder = Embedder()
        encodings = embedder(**embedder.tokenize(["low bass"]))
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "google-t5/t5-small",
        *,
        load_pretrained_weights: bool = True,
        device: Any = "cpu",
    ) -> None:
        require("torch", "An Embedder", "torch", "transformers")

        self._tokenizer, self._device = None, device
        if load_pretrained_weights:
            path = os.path.expanduser(model)
            found = t5.locate(os.path.realpath(path) if os.path.isdir(path) else path)
            self._model, self._tokenizer = t5.load(found.folder), t5.tokenizer(found.folder)
        else:
            self._model = t5.untrained(_FIRST_BYTE + 256)
        self._model.to(device)
        self.width: int = self._model.config.d_model

    def tokenize(self, texts: str | Sequence[str]) -> dict[str, Any]:
        """Returns `input_ids` and `attention_mask`, each (texts, longest)."""
        import torch

        rows = [
            np.array(self._ids(text)) for text in ([texts] if isinstance(texts, str) else texts)
        ]
        return {
            "input_ids": torch.from_numpy(padded(rows)),
            "attention_mask": torch.from_numpy(padded([np.ones_like(row) for row in rows])),
        }

    def detokenize(self, input_ids: Any) -> list[str]:
        """Returns a text for each row of (texts, tokens)."""
        rows = input_ids.reshape(-1, input_ids.shape[-1]).tolist()
        if self._tokenizer:
            return list(self._tokenizer.batch_decode(rows, skip_special_tokens=True))
        raws = (bytes(token - _FIRST_BYTE for token in row if token >= _FIRST_BYTE) for row in rows)
        return [_text(raw) for raw in raws]

    def __call__(self, input_ids: Any, attention_mask: Any) -> Any:
        """Returns the encodings as (texts, tokens, `width`), with no gradient."""
        ids, mask = input_ids.to(self._device), attention_mask.to(self._device)
        return self._model(ids, mask).last_hidden_state

    def _ids(self, text: str) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text, verbose=False))
        return [*(byte + _FIRST_BYTE for byte in text.encode(errors="surrogatepass")), _END]


def _text(raw: bytes) -> str:
    try:
        return raw.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # cut within a letter
        return raw.decode(errors="replace")
