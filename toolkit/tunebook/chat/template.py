"""Writing a conversation with the model's own chat template, and finding the answers in that text.

An answer is what the template adds to the prompt that the model would get at that turn. So any
template works as it was published, and the model learns in the context that it will meet.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from tunebook.chat.messages import Conversation, Message
from tunebook.errors import TunebookError

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DAY = datetime(2025, 1, 1)  # in today's place, or tomorrow's call would be of other data
_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_FAREWELL = "Goodbye"
_GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _FAREWELL}]
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Written:
    """A text to train on, and the start and the end in it of each answer."""

    text: str
    spans: list[tuple[int, int]]


def tokenizer_of(given: Any) -> Any:
    """Returns transformers' tokenizer for a model's name, or from within mlx-lm's wrapper."""
    if isinstance(given, str | os.PathLike):
        from transformers import AutoTokenizer

        given = AutoTokenizer.from_pretrained(given, trust_remote_code=False)
    if type(given).__module__.startswith("mlx_lm"):
        if getattr(given, "_chat_template", None):
            raise TunebookError(
                f"{given.name_or_path}: has a chat template that only mlx-lm can run"
            )
        given = given._tokenizer
    if not getattr(given, "is_fast", False):
        raise TunebookError(
            "give a model's name or its fast tokenizer, from AutoTokenizer.from_pretrained, and "
            f"not a {type(given).__name__}"
        )
    if not given.chat_template:
        raise TunebookError(
            f"{given.name_or_path}: has no chat template. Choose the model's instruction-tuned "
            "version, or set `tokenizer.chat_template`"
        )
    return given


class Template:
    """The tokenizer's chat template, with one conversation's options."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        published = tokenizer.get_chat_template(tools=options.get("tools"))
        self._source = _TODAY.sub(lambda found: repr(_DAY.strftime(found[2])), published)

    def prompt(self, messages: list[Message]) -> str:
        """Returns the text that the model gets when it is to answer these messages."""
        return self._rendered(messages, add_generation_prompt=True)[0]

    def written(self, conversation: Conversation) -> list[Written]:
        """Returns a conversation as one text, or as several if the template rewrites its earlier
        turns, as by dropping their reasoning. Raises ValueError with the cause."""
        messages, found = conversation.messages, list[Written]()
        for at in conversation.answers:
            turn = self._turn(messages[: at + 1])
            if self._lacks_end:  # so the model would never learn to stop
                is_ended = turn.text.rstrip().endswith(self.end_of_turn)
                text = turn.text if is_ended else turn.text + self.end_of_turn
                turn = Written(text, [(turn.spans[0][0], len(text))])
            answer = "".join(turn.text[start:end] for start, end in turn.spans)
            if lost := next(_left_out(messages[at], answer), ""):
                raise ValueError(f"the model's chat template leaves out {lost} of message {at + 1}")
            if found and turn.text.startswith(found[-1].text):
                turn = Written(turn.text, found.pop().spans + turn.spans)
            found.append(turn)
        return found

    @cached_property
    def _lacks_end(self) -> bool:
        turn = self._turn(_GREETING)
        return not self._control_token(turn.text[: turn.spans[-1][1]])

    @cached_property
    def end_of_turn(self) -> str:
        """The token that ends an answer, which may not be the tokenizer's own. GLM's template has
        none but the one that opens the next question."""
        texts = (self._turn(_GREETING).text, self._rendered([*_GREETING, _GREETING[0]])[0])
        between = (
            text.rpartition(_FAREWELL)[2].partition(_GREETING[0]["content"])[0] for text in texts
        )
        return next(
            filter(None, map(self._control_token, between)), self._tokenizer.eos_token or ""
        )

    def end_tokens(self) -> list[int]:
        """Returns the tokens at which generation should stop."""
        ends = {self.end_of_turn, self._tokenizer.eos_token} - {"", None}
        return list(self._tokenizer.convert_tokens_to_ids(sorted(ends)))

    def _control_token(self, text: str) -> str:
        """Returns the first one after the greeting's answer, if there is any."""
        after = self._tokenizer.encode(text.rpartition(_FAREWELL)[2], add_special_tokens=False)
        added = self._tokenizer.added_tokens_decoder
        return next(
            (added[at].content for at in after if at in added and added[at].content.strip()), ""
        )

    def _turn(self, messages: list[Message]) -> Written:
        """Returns the text up to the last message, which is its one answer."""
        prompt, earlier = self._rendered(messages[:-1], add_generation_prompt=True)
        text, marked = self._rendered(messages)
        if marked:
            return Written(text, marked[len(earlier) :] or marked[-1:])
        if text.startswith(prompt):
            return Written(text, [(len(prompt), len(text))])
        # A prompt may end with the start of an answer, such as <think>, that the text lacks.
        shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (they are texts)
        if shared >= len(self._rendered(messages[:-1])[0]):
            return Written(text, [(shared, len(text))])
        # Or the template moves the system message to the last question, and drops it once that is
        # answered. Then the answer is what follows the prompt's end.
        question = messages[-2]["content"].strip()
        end = prompt[prompt.rfind(question) :]
        if not question or question not in prompt or end not in text:
            raise ValueError(
                "the model's chat template writes its last question otherwise once it is answered. "
                "Give the tokenizer a template that marks the answers with {% generation %}"
            )
        whole = prompt + text.rpartition(end)[2]
        return Written(whole, [(len(prompt), len(whole))])

    def _rendered(self, messages: list[Message], **how: bool) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and the answers that the template itself marks in it."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [messages],
                chat_template=self._source,
                return_assistant_tokens_mask=bool(_MARKS_ANSWERS.search(self._source)),
                **{**self._tokenizer.special_tokens_map, **self._options, **how},
            )
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the model's chat template refuses it ({error})") from error
        return texts[0], spans[0] if spans else []


def _left_out(message: Message, answer: str) -> Iterator[str]:
    """Yields the parts of an assistant's message that are not in what was written for it."""
    written = "".join(answer.split())
    parts = {f'the "{key}"': message.get(key, "") for key in ("content", *_THOUGHTS)}
    for call in message.get("tool_calls", ()):
        parts[f"the call of {call['function']['name']}"] = call["function"]["name"]
    for name, text in parts.items():
        # The prompt may have opened the reasoning already.
        if "".join(str(text).split()).removeprefix("<think>") not in written:
            yield name
