"""Checking one conversation in the `messages` form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunebook.text import parse_json

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
_FORM = '{"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]}'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any]  # for the chat template, such as `tools`

    @property
    def answers(self) -> list[int]:
        """The places of the assistant's messages that count."""
        return [
            at
            for at, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]

    def last_question(self, before: int) -> str:
        asked = (each["content"] for each in self.messages[:before] if each["role"] == "user")
        return str([*asked][-1])


def checked(fields: Mapping[str, Any]) -> Conversation:
    """Returns the conversation of one line. Raises ValueError with the cause."""
    if not isinstance(given := fields.get("messages"), list):
        has = ", ".join(f'"{key}"' for key in fields) or "nothing"
        raise ValueError(f'has {has}, and no list called "messages". The form is {_FORM}')
    messages = []
    for number, message in enumerate(given, 1):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
    options = fields.get("chat_template_kwargs") or {}
    if not isinstance(options, Mapping):
        raise ValueError('"chat_template_kwargs" should be an object in braces')
    if tools := fields.get("tools"):
        options = {**options, "tools": parse_json(tools) if isinstance(tools, str) else tools}
    conversation = Conversation(messages, dict(options))
    if not conversation.answers:
        raise ValueError("has no message of the assistant's to learn")
    if not any(each["role"] == "user" for each in messages[: conversation.answers[0]]):
        raise ValueError('has an answer before any question. Give it "weight": 0, or remove it')
    system = fields.get("system")
    if isinstance(system, str | list) and system and system != messages[0]["content"]:
        raise ValueError('has a "system" outside "messages". Make it the first, with that "role"')
    return conversation


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError('should be an object with a "role" and a "content"')
    # A table of messages gives each the keys of all, with null for those that it lacks.
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = str(message.get("role", "")).strip().lower()
    if role not in ROLES:
        has = f'the role "{role}"' if role else 'no "role"'
        raise ValueError(f"has {has}; the roles are {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'has the "weight" {message["weight"]!r}; it can be 0 or 1')
    if calls := message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(calls)
    elif "content" not in message:
        raise ValueError('has no "content"')
    message["content"] = _text(message.get("content", ""))
    if role == "assistant" and not (calls or message["content"].strip()):
        raise ValueError("is an empty answer")
    return message


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f'has the "content" {content!r:.60}, and only text can be trained on')
    return "".join(part["text"] for part in parts)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    """OpenAI's form has the arguments as JSON text, which a template would quote once more."""
    try:
        functions = [dict(call.get("function", call)) for call in calls]
        for function in functions:
            function["name"].strip()
            if isinstance(arguments := function.get("arguments"), str):
                function["arguments"] = parse_json(arguments)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            'has a tool call without a "name", or whose "arguments" are not JSON'
        ) from None
    return [{**call, "function": each} for call, each in zip(calls, functions, strict=True)]
