"""A file of conversations as tokenised examples, whose labels are the assistant's tokens."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.chat.answering import Answers
from tunebook.chat.messages import Conversation, checked
from tunebook.chat.template import Template, Written, tokenizer_of
from tunebook.custom.objective import IGNORED
from tunebook.custom.prepared import Example, Prepared
from tunebook.data import tables
from tunebook.errors import TunebookError, counted, listed, warn

_USUAL_LENGTH = 2048  # tokens
_AT_ONCE = 1024  # texts that are tokenised together
_SAMPLED, _MOST_LISTED = 3, 5


@dataclass(frozen=True)
class _Row:
    place: str
    conversation: Conversation
    ids: NDArray[np.int32]
    is_answer: NDArray[np.bool_]


class Conversations(Prepared[_Row]):
    """What `tb.chat.read` gives. An example has `input_ids` and `labels`, and `split` holds some
    out."""

    def __init__(self, rows: Sequence[_Row], tokenizer: Any) -> None:
        super().__init__(rows, tokenizer)
        self._template = copy.copy(tokenizer.chat_template)

    def __repr__(self) -> str:
        tokens = sum(len(row.ids) for row in self._rows)
        learnt = sum(int(row.is_answer.sum()) for row in self._rows)
        count = counted(len({row.place for row in self._rows}), "conversation")
        return f"<{count}: {tokens:,} tokens, of which {learnt:,} are the assistant's>"

    def text(self, index: int) -> str:
        """Returns an example as the model reads it, with ⟦ and ⟧ around what it learns."""
        row = self._rows[index]
        edges = np.flatnonzero(np.diff(row.is_answer)) + 1
        parts = (self.tokenizer.decode(ids.tolist()) for ids in np.split(row.ids, edges))
        return "".join(f"⟦{part}⟧" if at % 2 else part for at, part in enumerate(parts))

    def sample(self) -> Callable[[Any], Any]:
        """Returns a function that answers the first question of a few conversations."""
        asked: dict[str, Conversation] = {}
        for conversation in (row.conversation for row in self._rows):
            first = conversation.answers[0]
            opening = Conversation(conversation.messages[:first], conversation.options)
            asked.setdefault(conversation.last_question(first), opening)
            if len(asked) == _SAMPLED:
                break
        return Answers(self.tokenizer, asked)

    def end_tokens(self) -> list[int]:
        return Template(self.tokenizer, {}).end_tokens()

    def refuse_misfit(self, model: Any, held_out: object) -> None:
        if self.tokenizer.chat_template != self._template:
            raise TunebookError(
                "the tokenizer's chat template has changed since the data was read; read it again"
            )
        # MLX would read past the end of its embeddings in silence.
        rows = [*self._rows, *(held_out._rows if isinstance(held_out, Conversations) else ())]
        layers = (
            layer for _, layer in model.named_modules() if "Embedding" in type(layer).__name__
        )
        size = max((len(each.weight) for each in layers if hasattr(each, "weight")), default=0)
        if 0 < size <= (last := max(int(row.ids.max()) for row in rows)):
            raise TunebookError(
                f"the data has the token {self.tokenizer.decode([last])}, and the model only the "
                f"first {size:,}. Use its own tokenizer, or after adding tokens call "
                "model.resize_token_embeddings(len(tokenizer))"
            )

    def _example(self, row: _Row) -> Example:
        labels = np.where(row.is_answer, row.ids, IGNORED)
        example = Example(input_ids=row.ids.tolist(), labels=labels.tolist())
        said = (f"{each['role']}: {each['content']}" for each in row.conversation.messages)
        example.shown = {row.place: "\n".join(said)}
        return example

    def _input(self, row: _Row) -> str:
        messages = row.conversation.messages
        return "\n".join(each["content"] for each in messages if each["role"] != "assistant")


def read(source: tables.Source, tokenizer: Any, *, max_length: int | None = None) -> Conversations:
    """Returns conversations as examples for `tb.train`, written with the model's own chat template.
    Only the assistant's tokens have labels. Every bad line is named at once, by its number.

    Example:
        data, held_out = tb.chat.read("chat.jsonl", tokenizer).split(0.1)

    Args:
        source: A JSON Lines file whose lines each have `messages`, or a list of such dicts.
        tokenizer: The model's tokenizer, of transformers or mlx-lm, or the model's name.
        max_length: The most tokens of an example. What is cut off brings a warning. The default is
            2,048, or the tokenizer's own limit if that is lower.
    """
    tokenizer = tokenizer_of(tokenizer)
    if max_length is None:
        max_length = min(_USUAL_LENGTH, tokenizer.model_max_length)
    if not isinstance(max_length, int) or max_length < 2:
        raise TunebookError(f"max_length should be a number of tokens, not {max_length!r}")
    name, entries = tables.entries(source)
    texts, faults = list[tuple[str, Conversation, Written]](), []
    last_key = None  # of the options for which there is a template
    for place, fields, fault in entries:
        try:
            if fault:
                raise ValueError(fault)
            conversation = checked(fields)
            if (key := repr(conversation.options)) != last_key:
                template, last_key = Template(tokenizer, conversation.options), key
            for written in template.written(conversation):
                tables.refuse_broken_text(written.text)
                texts.append((place, conversation, written))
        except ValueError as error:
            faults.append(f"{place}: {error}")
    tables.refuse_faults(name, faults, bool(texts))
    rows = _within(max_length, name, list(_tokenised(texts, tokenizer)), tokenizer)
    _warn_of_control_tokens(name, rows, tokenizer)
    return Conversations(rows, tokenizer)


def _tokenised(
    texts: Sequence[tuple[str, Conversation, Written]], tokenizer: Any
) -> Iterator[_Row]:
    """A token counts as an answer's if any of it lies there."""
    added = tokenizer.added_tokens_decoder.items()
    stripping = {at: each.content for at, each in added if each.lstrip or each.rstrip}
    for start in range(0, len(texts), _AT_ONCE):
        some = texts[start : start + _AT_ONCE]
        how = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = tokenizer([written.text for *_, written in some], **how)
        for at, (place, conversation, written) in enumerate(some):
            starts, ends = np.array(encoded["offset_mapping"][at]).T
            for position, token in enumerate(encoded["input_ids"][at] if stripping else ()):
                if token in stripping:  # whose offsets take in the spaces beside it
                    covered = written.text[starts[position] : ends[position]]
                    starts[position] += max(covered.find(stripping[token]), 0)
                    ends[position] = starts[position] + len(stripping[token])
            inside = [(ends > first) & (starts < last) for first, last in written.spans]
            is_answer = np.any(inside, axis=0)
            is_answer[0] = False  # nothing predicts it
            yield _Row(place, conversation, np.array(encoded["input_ids"][at], np.int32), is_answer)


def _within(most: int, name: str, rows: list[_Row], tokenizer: Any) -> list[_Row]:
    """Returns the rows cut to `most` tokens, and warns of what that cost."""
    kept, dropped, shortened = [], [], []
    for row in rows:
        if len(row.ids) <= most:
            kept.append(row)
        elif not row.is_answer[:most].any():
            dropped.append(f"{row.place}: is left out, since its answer starts after that")
        else:
            kept.append(_Row(row.place, row.conversation, row.ids[:most], row.is_answer[:most]))
            lost = " ".join(tokenizer.decode(row.ids[most : most + 16].tolist()).split())
            count = counted(len(row.ids) - most, "token")
            shortened.append(f'{row.place}: loses its last {count}, from "{lost}"')
    longest = max(len(row.ids) for row in rows)
    if not kept:
        raise TunebookError(
            f"{name}: no answer starts within max_length={most:,} tokens. The longest conversation "
            f"has {longest:,}"
        )
    if dropped or shortened:
        heading = (
            f"{name}: max_length={most:,} cuts off {counted(len(shortened), 'conversation')}, and "
            f"leaves out {len(dropped):,}. The longest has {longest:,} tokens"
        )
        warn(listed(heading, dropped + shortened, _MOST_LISTED))
    return kept


def _warn_of_control_tokens(name: str, rows: list[_Row], tokenizer: Any) -> None:
    """Such text has usually been through a template once already."""
    tokens = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
    pattern, found = re.compile("|".join(map(re.escape, tokens)) or "(?!)"), {}
    for row in rows:
        for message in row.conversation.messages:
            if token := pattern.search(message["content"]):
                found[row.place] = f"{row.place}: has {token[0]}"
    if found:
        heading = f"{name}: the model reads these as its own control tokens, and not as text"
        warn(listed(heading, list(found.values()), _MOST_LISTED))
