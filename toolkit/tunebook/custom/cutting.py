"""Deciding whether a run's batches are cut by length. They are where that saves padding, and is
seen to leave the losses and the gradient as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tunebook import backends
from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.backends.memory import OutOfMemoryError
from tunebook.custom import lengths
from tunebook.custom.blame import blamed
from tunebook.custom.data import Examples, fixed_draw
from tunebook.custom.fingerprints import Source, is_hint
from tunebook.custom.lengths import LENGTH, PASS_COSTS
from tunebook.custom.loading import borrowed, is_narrow, rounding, saved_values, task_at
from tunebook.custom.objective import Weighted, has_published_loss, parts_of
from tunebook.custom.record import CustomRecord
from tunebook.custom.splitting import why_not_split
from tunebook.custom.task import UserCode, seed_pass
from tunebook.errors import TunebookError
from tunebook.runs.checkpoints import Checkpoint
from tunebook.training.config import revise
from tunebook.training.streams import Floats, Purpose, gaussian, representative_batches
from tunebook.training.task import Arrays, CallbackError, Outcome, State, joined, mean_metrics

_SAMPLE = 64  # examples whose lengths stand for the data's
_MOST_TRIED = 32  # examples
_VALUES = 256  # of each weight's gradient
_SAME_KERNELS = 1e-5  # the rounding between two passes of one shape
_BY_EXAMPLE = "Give it for each example, or use tb.weighted"
_ONE_LOSS = (
    '`loss` gives one number for them all. Give one for each example, as with reduction="none", '
    "or use tb.weighted"
)


def with_cutting(
    code: UserCode, record: CustomRecord, point: Checkpoint | None, source: Source
) -> tuple[CustomRecord, str]:
    """Returns the record with whether its batches are cut. If they would gain by it and must stay
    whole, or if `length` was given in vain, it also returns why. `source` is the code's, now."""
    config, record = record.config, replace(record, pass_costs={})
    data = Examples(code.data, None, revise(config, {"seed": 0}), length_of=code.length_of)
    try:
        if not code.length and not lengths.is_tokenised(data.read(fixed_draw(0))):
            return record, ""
        (indices,) = representative_batches(len(code.data), _SAMPLE, _SAMPLE)
        sample = data.load(list(map(fixed_draw, indices)))
    except CallbackError as error:
        raise TunebookError(f"before step 1: {error}") from error.__cause__
    if not code.collate and config.slice_size > 1:
        examples = [example for _, example in sample["read"]]
        record = replace(record, adds_mask=record.adds_mask or lengths.lacks_mask(examples))
    if code.length is False:
        return record, ""
    if not _saves_padding(code, sample, config.slice_size):
        return record, "there is no padding to save" if code.length else ""
    if cause := _why_whole(code, record, point, source, _short_ones(sample, config.slice_size)):
        return record, cause
    return replace(record, pass_costs=PASS_COSTS), ""


def _saves_padding(code: UserCode, sample: Arrays, size: int) -> bool:
    examples, counts = [example for _, example in sample["read"]], sample[LENGTH]
    if not code.collate and any(
        lengths.unpadded_length(each) < lengths.input_length(each) for each in examples
    ):
        return True
    if size == 1 or not np.ptp(counts):
        return False
    if not code.length and np.ptp(counts) * (size - 1) <= min(PASS_COSTS.values()):
        return False
    if not code.collate:
        return True
    # A `collate` may pad to one length whatever it gets, or join its examples with no padding.
    pair = [examples[counts.argmin()], examples[counts.argmax()]]
    try:
        with blamed("collate"):
            together, *alone = (_size(code.collate(some)) for some in (pair, pair[:1], pair[1:]))
    except CallbackError:  # which the passes then show
        return True
    return together > sum(alone) or not together


def _size(batch: Any) -> int:
    """Returns how many numbers a batch's tensors hold."""
    if hasattr(batch, "shape"):
        return int(np.prod(batch.shape))
    if isinstance(batch, Mapping):
        return _size(list(batch.values()))
    return sum(map(_size, batch)) if isinstance(batch, list | tuple) else 0


def _short_ones(sample: Arrays, most: int) -> list[int]:
    """Returns as many examples as a pass may have, the longest last. Short ones are quick. The
    first comes twice, for a loss that compares the examples of one class."""
    order, count = np.argsort(sample[LENGTH], kind="stable"), min(most, _MOST_TRIED)
    widths, examples = sample[LENGTH][order], sample["example"][order].tolist()
    distinct = np.unique(widths)
    longer = int(widths.searchsorted(distinct[(len(distinct) + 2) // 4]))
    last = min(max(longer, count - 2), len(examples) - 1)
    return [*[examples[0], *examples[:last]][: count - 1], examples[last]]


def _why_whole(
    code: UserCode, record: CustomRecord, point: Checkpoint | None, source: Source, few: list[int]
) -> str:
    """Returns why the examples of a batch must go through the model together, if they must."""
    for name, layer in code.model.named_modules():
        if "BatchNorm" in type(layer).__name__ and name not in record.frozen_norms:
            return f"{name} is a BatchNorm, which mixes them"
    with borrowed(code.model, saved_values(point) if point else {}, bool(record.config.targets)):
        trial = _Trial(code, record, point, len(few))
        try:
            cause = trial.difference(few)
        finally:
            getattr(code.model, "zero_grad", lambda: None)()
    if cause:
        return cause
    if trial.is_plain_mean:  # its weights, as of a rare class, may not show in so few examples
        return why_not_split(code, record, point) if code.length else _ONE_LOSS
    if code.length:
        return ""
    # Some of transformers' models draw a number for each layer, even if none is ever skipped.
    skips = [
        layer.layerdrop for _, layer in code.model.named_modules() if "layerdrop" in vars(layer)
    ]
    if trial.drawn_from - ({"torch"} if skips and not any(skips) else set()):
        return "the code draws random numbers besides dropout's, which may mix them now and then"
    now = code.source(record.data)
    moved = [name for name in source.edits(now) if name not in now.results and not is_hint(name)]
    return f"each call of the code changes `{moved[0]}`" if moved else ""


@dataclass(frozen=True)
class _Result:
    training: Outcome
    gradient: list[Floats]  # each weight's norm, and on torch a sample of its values
    evaluation: Outcome


class _Trial:
    """Computes a few examples together, and in three passes, with no dropout."""

    def __init__(
        self, code: UserCode, record: CustomRecord, point: Checkpoint | None, size: int
    ) -> None:
        self._code, self._framework = code, frameworks.of(code.model)
        self._outcomes: list[Outcome] = []
        self._count = 0  # of the examples in the pass at hand
        self._is_by_example = True
        self._has_balancing_loss = False
        # Whether the loss is one number, and neither the user nor transformers has said of what.
        self.is_plain_mean = False
        self.drawn_from: set[str] = set()  # the generators that it uses besides for dropout
        has_narrow_weights = is_narrow(code.model)
        settings: dict[str, Any] = {"batch_size": size, "micro_batch_size": None}
        settings |= {"precision": "float32", "compile": False}
        record = replace(record, pass_costs=dict.fromkeys(PASS_COSTS, 0), evaluates_in_order=False)
        _, self._task, state = task_at(replace(code, loss=self._user_loss), record, point, settings)
        task = replace(self._task, loss=self._loss)
        self._learner = backends.make_learner(task, _off_zero(state), 0)
        self._allowed = rounding(has_narrow_weights, self._learner.environment())

    def difference(self, few: list[int]) -> str:
        """Returns what changes when these examples are computed apart, if anything does."""
        try:
            whole = self._computed(few, is_cut=False)
            if self._has_balancing_loss:
                return "the loss that balances the model's experts mixes them"
            cut = self._computed(few, is_cut=True)
            # 16 bits round so much that a small term could hide. Passes of one shape round alike.
            is_mixed = self._allowed > 1e-4 and self._depends_on_neighbour(few)
        except (TunebookError, RuntimeError) as error:
            cause = "they ran out of memory" if isinstance(error, OutOfMemoryError) else error
            return f"a trial of them failed ({str(cause).splitlines()[-1]:.200})"
        if not whole.gradient[0].any():
            return "a trial of them had no gradient to compare"
        pairs = [(whole.training, cut.training), (whole.evaluation, cut.evaluation)]
        losses = [_is_near(self._losses(a), self._losses(b), self._allowed) for a, b in pairs]
        in_gradient = partial(_is_near, share=min(10 * self._allowed, 0.1))
        if is_mixed or not all([*losses, *map(in_gradient, whole.gradient, cut.gradient)]):
            return (
                "an example's loss or gradient depends on the others, on its padding, or on random "
                "numbers besides dropout's"
            )
        for before, after in (map(mean_metrics, pair) for pair in pairs if not self._code.length):
            for name in before.keys() | after.keys():
                if not _is_near(before.get(name, np.nan), after.get(name, np.nan), self._allowed):
                    return f"the metric {name!r} would change. {_BY_EXAMPLE}"
        return ""

    def _losses(self, outcome: Outcome) -> Any:
        return [outcome.mean_loss(), *(np.sort(outcome.losses) if self._is_by_example else ())]

    def _depends_on_neighbour(self, few: list[int]) -> bool:
        if not self._is_by_example or len(few) < 2:
            return False
        longest = few[-1]
        pairs = ([longest, neighbour] for neighbour in (few[0], longest))
        one, other = (self._computed(pair, is_cut=False).training.losses[0] for pair in pairs)
        return not _is_near(one, other, _SAME_KERNELS)

    def _computed(self, examples: Sequence[int], is_cut: bool) -> _Result:
        def load() -> Arrays:
            batch = self._task.data.load(list(map(fixed_draw, examples)))
            # A pass for each of these: the longest alone, and the others in turn.
            batch[LENGTH] = np.append(np.arange(len(examples) - 1) % 2, 2)
            return {name: rows for name, rows in batch.items() if is_cut or name != LENGTH}

        self._outcomes.clear()
        with self._framework.without_dropout(self._code.model):
            _, norms = self._learner.probe(load()).gradient()
        training = joined(self._outcomes)
        weights = self._framework.trainable(self._code.model).values()
        gradients = [each.grad for each in weights if getattr(each, "grad", None) is not None]
        values = (each.to_dense().reshape(-1)[:: each.numel() // _VALUES | 1] for each in gradients)
        gradient = [np.array([*norms.values()]), np.concatenate([[], *map(as_array, values)])]
        return _Result(training, gradient, self._learner.evaluate(load()))

    def _loss(self, model: Any, part: Any) -> Any:
        self._count = len(part["read"])
        losses, metrics = self._task.loss(model, part)
        after = frameworks.generator_states()
        seed_pass(self._task.config, part)
        self.drawn_from |= {k for k, v in frameworks.generator_states().items() if v != after[k]}
        measured = {name: as_array(values) for name, values in metrics.items()}
        self._outcomes.append(Outcome.of(as_array(losses), measured))
        return losses, metrics

    def _user_loss(self, model: Any, batch: Any) -> Any:
        with self._framework.watching_outputs(model) as outputs:
            result = self._code.loss(model, batch)
        loss = parts_of(result)[0]
        values = loss.values if isinstance(loss, Weighted) else loss
        self._has_balancing_loss |= any(
            hasattr(getattr(each, "aux_loss", None), "shape") for each in outputs
        )
        if hasattr(values, "shape") and np.prod(values.shape) < self._count:
            self._is_by_example = False
            is_models_own = any(getattr(output, "loss", None) is loss for output in outputs)
            is_known = is_models_own and has_published_loss(model)
            self.is_plain_mean |= not (is_known or isinstance(loss, Weighted))
        return result


def _off_zero(state: State) -> State:
    """Returns the state with small values in each weight that is all zero, as a new adapter's B is.
    Until that moves, a term such as the divergence from the base model has no gradient."""
    moved = {
        name: (0.02 * gaussian(0, Purpose.INITIAL_WEIGHTS, at, weight.shape)).astype(weight.dtype)
        for at, (name, weight) in enumerate(state.weights.items())
        if not weight.any()
    }
    return replace(state, weights=state.weights | moved, optimizer={}, unaveraged={})


def _is_near(one: Any, other: Any, share: float) -> bool:
    if np.shape(one) != np.shape(other):
        return False
    return bool(np.abs(np.subtract(one, other)).sum() <= share * np.abs(one).sum() + 1e-9)
