"""Helpers that fine-tune a chat model with `tb.train`. docs/chat.md shows them at work."""

from tunebook.chat.answering import answers, loss
from tunebook.chat.conversations import Conversations, read

__all__ = ["Conversations", "answers", "loss", "read"]
