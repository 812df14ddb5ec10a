"""Making a user's optimizer, and settling whose learning rate counts."""

import copy
import inspect
import json
from typing import Any

from tunebook.backends import frameworks
from tunebook.custom.blame import blamed
from tunebook.custom.weights import layers_of
from tunebook.errors import TunebookError, listed
from tunebook.training.config import TrainingConfig

DEFAULT_RATE = 1e-3
_RATE_NAMES = ("lr", "learning_rate")
_UNSET = (None, "constant", 0)  # values of `schedule` and `warmup_steps` that ask for nothing


def make_optimizer(
    factory: Any, model: Any, config: TrainingConfig, user_rate: float | None
) -> tuple[Any, dict[str, str]]:
    """Returns the optimizer, and any warnings. That of a setting with no effect is under its key.

    `user_rate` is the `learning_rate` that the user gave, which sets the rate unless the parameter
    groups have different ones.
    """
    framework = frameworks.of(model)
    if factory is None:
        return framework.named_optimizer(model, config), {}
    optimizer = _call_factory(factory, model, user_rate or DEFAULT_RATE)
    warnings: dict[str, str] = {}
    if callable(getattr(optimizer, "eval", None)):
        raise TunebookError(
            f"{type(optimizer).__name__} needs its eval() called before its weights are used, as "
            "the schedule-free optimizers do, and a run cannot resume exactly after that. Choose "
            "another optimizer, with ema_decay for an average of the weights"
        )
    rates = {group.get("lr") for group in framework.groups(optimizer)}
    if None in rates:
        idle = [key for key in ("schedule", "warmup_steps") if getattr(config, key) not in _UNSET]
        if user_rate:
            idle.append("learning_rate")
        cause = "has no effect: the optimizer sets its own rate as it goes"
        warnings |= {key: f"{key} {cause}" for key in idle}
    elif user_rate and user_rate not in rates and len(rates) > 1:
        warnings["learning_rate"] = (
            "learning_rate has no effect: each parameter group has a rate of its own"
        )
    elif user_rate and user_rate not in rates:
        framework.set_rate(optimizer, user_rate)
        usual = inspect.signature(type(optimizer)).parameters.get("lr")
        if (replaced := rates.pop()) != getattr(usual, "default", None):
            warnings["replaced rate"] = (
                f"learning_rate = {user_rate:g} replaces the optimizer's own {replaced:g}"
            )
    if missing := framework.left_out(optimizer, model):
        if len(missing) == len(framework.trainable(model)):
            raise TunebookError(
                "the optimizer has none of the weights that are trained. Make it from the "
                "parameters that its function is given, which include those of LoRA"
            )
        warnings["left out"] = listed(
            "these weights are not in the optimizer, so stay as they are:", missing
        )
    return optimizer, warnings


def refuse_frozen_groups(optimizer: Any, model: Any) -> None:
    """Raises if the optimizer gives a group to a layer that `targets` has frozen. A group of only
    biases and norms is the usual exemption from weight decay, and asks for no training."""
    for group in frameworks.of(model).frozen_groups(optimizer, model):
        if matrices := [name for name, weight in group.items() if weight.ndim > 1]:
            layer = layers_of(matrices)[0]
            raise TunebookError(
                f"the optimizer has a group for {layer}, which `targets` leaves frozen. Train it "
                f'with also_train=["{layer}"], or take the group away'
            )


def _call_factory(factory: Any, model: Any, rate: float) -> Any:
    """Gives the function what it requires: the rate as `lr` or `learning_rate`, the model as
    `model`, and under any other name, the trainable parameters."""
    framework = frameworks.of(model)
    if framework.is_unbound_optimizer(factory):
        return copy.deepcopy(factory)
    if not callable(factory):
        raise TunebookError(
            "optimizer should be a function that makes one, such as "
            "`lambda parameters: torch.optim.SGD(parameters, lr=0.1)`, or a name, and not a "
            + type(factory).__name__
        )
    known = {"model": model, **dict.fromkeys(_RATE_NAMES, rate)}
    positional, named = [], {}
    for name, wanted in inspect.signature(factory).parameters.items():
        value = known[name] if name in known else framework.parameters(model)
        if wanted.default is wanted.empty and wanted.kind == wanted.KEYWORD_ONLY:
            named[name] = value
        elif wanted.default is wanted.empty and wanted.kind < wanted.VAR_POSITIONAL:
            positional.append(value)
    with blamed("optimizer"):
        optimizer = factory(*positional, **named)
        if not framework.is_optimizer(optimizer):
            raise TunebookError(f"it gave a {type(optimizer).__name__}, and not an optimizer")
    return optimizer


def describe_optimizer(optimizer: Any, model: Any) -> list[dict[str, Any]]:
    """Returns the class and the plain settings of each parameter group, as JSON would keep them."""

    def is_plain(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(part, bool | int | float | str | None) for part in parts)

    # These choose among implementations, by device.
    unlisted = ("_", "fused", "foreach", "capturable", "param_names")
    groups = [
        {k: v for k, v in group.items() if is_plain(v) and not k.startswith(unlisted)}
        for group in frameworks.of(model).groups(optimizer)
    ]
    return list(json.loads(json.dumps([{"class": type(optimizer).__name__} | g for g in groups])))
