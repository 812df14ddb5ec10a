"""What a chat model computes: the loss of the assistant's tokens, and its own answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.chat.messages import Conversation, Message
from tunebook.chat.template import Template, tokenizer_of
from tunebook.custom.objective import IGNORED, Weighted, weighted
from tunebook.errors import TunebookError

_USUAL_TOKENS = 64  # of an answer
_LONGEST_LABEL = 200


def loss(model: Any, batch: Mapping[str, Any]) -> tuple[Weighted, dict[str, Weighted]]:
    """The `loss` of `tb.train` for a causal language model, of transformers or mlx-lm: the mean
    cross-entropy of the tokens that have labels, and the share of them that it gets right, as
    `accuracy`. It computes logits for those tokens alone.

    Example: `tb.train(model, data, tb.chat.loss, targets="all-linear")`
    """
    has_label = as_array(batch["labels"])[:, 1:] != IGNORED
    counts, (rows, columns) = has_label.sum(1), np.nonzero(has_label)
    losses, accuracy = frameworks.pretrained(frameworks.name_of(model)).answer_losses(
        model, batch, rows, columns, np.maximum(counts, 1).astype(np.float32)
    )
    return weighted(losses, counts), {"accuracy": weighted(accuracy, counts)}


class Answers:
    """A `sample` function that gives a model's most likely answer to each of some questions."""

    def __init__(
        self, tokenizer: Any, asked: Mapping[str, Conversation], max_new_tokens: int = _USUAL_TOKENS
    ) -> None:
        # An edit to what is public is seen as an edit to `sample`.
        self.questions, self.max_new_tokens = tuple(asked), max_new_tokens
        self._prompts = tuple(
            Template(tokenizer, c.options).prompt(c.messages) for c in asked.values()
        )
        self._labels = [_label(question, at, list(asked)) for at, question in enumerate(asked)]
        self._tokenizer, self._stops = tokenizer, Template(tokenizer, {}).end_tokens()

    def __call__(self, model: Any) -> dict[str, str]:
        prompts = self._tokenizer(list(self._prompts), add_special_tokens=False)["input_ids"]
        generate = frameworks.pretrained(frameworks.name_of(model)).generate
        found = {}
        for label, ids in zip(
            self._labels, generate(model, prompts, self._stops, self.max_new_tokens), strict=True
        ):
            end = next((at for at, token in enumerate(ids) if token in self._stops), None)
            text = self._tokenizer.decode(ids[:end], skip_special_tokens=True).strip()
            found[label] = f"{text} …" if end is None else text
        return found


def answers(
    tokenizer: Any,
    questions: Sequence[str | list[Message]],
    *,
    max_new_tokens: int = _USUAL_TOKENS,
) -> Answers:
    """Returns a function that takes a model, and gives its most likely answer to each question, by
    question. One that was not finished ends in "…". As `sample`, it puts them in the dashboard.

    Example: `tb.train(..., sample=tb.chat.answers(tokenizer, ["Who are you?"]))`

    Args:
        tokenizer: The model's tokenizer, or its name.
        questions: Each is a text, or a list of messages that ends with the user's.
        max_new_tokens: The most tokens of an answer.
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise TunebookError(f"max_new_tokens should be 1 or more, not {max_new_tokens!r}")
    asked = {}
    try:
        for question in [questions] if isinstance(questions, str) else questions:
            is_text = isinstance(question, str)
            messages: Any = [{"role": "user", "content": question}] if is_text else question
            label = " / ".join(message["content"] for message in messages)
            asked[label] = Conversation(list(messages), {})
        if not asked:
            raise ValueError("there are none")
        return Answers(tokenizer_of(tokenizer), asked, max_new_tokens)
    except (KeyError, TypeError, ValueError) as error:
        raise TunebookError(
            f"each of `questions` should be a text, or a list of messages: {error}"
        ) from error


def _label(question: str, at: int, questions: Sequence[str]) -> str:
    if len(question) <= _LONGEST_LABEL:
        return question
    return f"{question[:_LONGEST_LABEL]}… ({at + 1} of {len(questions)})"
