"""Training with deterministic kernels, and going on without them where an operation has none."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from tunebook.backends.torch import tensors
from tunebook.backends.torch.device import repeatable

_Result = TypeVar("_Result")
# torch has no class for this error or its warning, only these words after the operation's name.
_NO_KERNEL = re.compile(
    r"(?:^|: )([^:\n]+) (?:does not have a deterministic implementation"
    r"|defaults to a non-deterministic algorithm)",
    re.MULTILINE,
)
_IN_TRAINING = (
    "A resume of this run is not exact to the bit, because {} ran without a deterministic kernel. "
    "It has the same data and noise, but different rounding."
)
_IN_EVALUATION = (
    "This run's evaluations and samples may not repeat to the bit, because {} ran without a "
    "deterministic kernel in them."
)


class Kernels:
    """A learner's choice of kernels. Each operation that ran without a deterministic one adds a
    sentence to `notes`.

    torch can either raise at such an operation, or warn. When it only warns, fused attention also
    takes its non-deterministic backward pass. So gradients are computed with torch raising, until
    it does. All else has no such backward pass, and is computed with torch warning.
    """

    def __init__(self, device: torch.device, deterministic: bool, notes: list[str]) -> None:
        self._device, self._deterministic, self._notes = device, deterministic, notes
        self._has_raised = False

    @contextmanager
    def chosen(self) -> Iterator[None]:
        """Chooses the kernels with which gradients are computed."""
        with repeatable(self._device, self._deterministic):
            if self._has_raised:
                with self._noting(_IN_TRAINING):
                    yield
            else:
                yield

    def retried(self, compute: Callable[[], _Result], model: nn.Module | None = None) -> _Result:
        """Returns compute(), which is called a second time if an operation in it has no
        deterministic kernel. The buffers of `model` are first put back as they were."""
        with self.chosen():
            if self._has_raised or not torch.are_deterministic_algorithms_enabled():
                return compute()
            before = tensors.Snapshot(model) if model is not None else None
            try:
                return compute()
            except Exception as error:
                if not (found := _NO_KERNEL.search(str(error))):
                    raise
        self._note(_IN_TRAINING.format(found[1]))
        self._has_raised = True
        if before:
            before.restore()
        with self.chosen():
            return compute()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Chooses the kernels of an optimizer's update, which cannot be taken a second time."""
        with repeatable(self._device, self._deterministic), self._noting(_IN_TRAINING):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Chooses the kernels of an evaluation or a sample, on which no weight depends."""
        with repeatable(self._device, self._deterministic), self._noting(_IN_EVALUATION):
            yield

    @contextmanager
    def _noting(self, sentence: str) -> Iterator[None]:
        """Has torch warn of an operation with no deterministic kernel, and makes that a note."""
        if not torch.are_deterministic_algorithms_enabled():
            yield
            return
        warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
        show = warnings.showwarning

        def divert(message: Warning | str, *place: Any, **more: Any) -> None:
            if found := _NO_KERNEL.match(str(message)):
                self._note(sentence.format(found[1]))
            else:
                show(message, *place, **more)

        # `catch_warnings` would have Python forget the warnings that it has shown, so each of the
        # model's own would be shown again at every step.
        filters: Any = warnings.filters
        filters.insert(0, always := ("always", _NO_KERNEL, UserWarning, None, 0))
        warnings.showwarning = divert
        torch.use_deterministic_algorithms(True, warn_only=True)
        # torch passes over cuDNN's attention, as not deterministic, only while it would raise.
        had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
            torch.use_deterministic_algorithms(True, warn_only=warned_only)
            warnings.showwarning = show
            if always in filters:  # the user's code may have reset them
                filters.remove(always)

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
