"""One layer of another tool's LoKr or LoHa, and the axis of a DoRA's magnitudes.

These have LyCORIS's names in every tool that writes them. A layer is given as its keys by role.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from tunebook.adapters.lazy import Outline
from tunebook.adapters.tensors import Tensors
from tunebook.adapters.terms import Dense, Kronecker, Product, Term, hadamard, matrix
from tunebook.training.kinds import W1, W2, W2_A, W2_B, Layer

Roles = Mapping[str, str]
Shape = tuple[int, ...]
ROLES = r"lokr_(?:w[12](?:_[ab])?|t2)|hada_(?:w[12]_[ab]|t[12])"


def method(roles: Roles) -> str | None:
    """Returns "lokr" or "hada", which is LoHa, or None for a layer that is neither."""
    return next((role[:4] for role in roles if re.fullmatch(ROLES, role)), None)


def _factor_keys(roles: Roles, number: int) -> dict[str, str]:
    """Returns the keys of the first or the second factor: "whole", or "a", "b" and a "core"."""
    start = method(roles)
    ends = {"whole": f"w{number}", "a": f"w{number}_a", "b": f"w{number}_b", "core": f"t{number}"}
    return {
        part: roles[f"{start}_{end}"] for part, end in ends.items() if f"{start}_{end}" in roles
    }


def _factor_shape(roles: Roles, number: int, tensors: Tensors) -> tuple[Shape, int | None]:
    """Returns the shape of a factor, and its rank unless it is whole."""
    shapes = {part: tensors.shapes[key] for part, key in _factor_keys(roles, number).items()}
    if shapes.keys() not in ({"whole"}, {"a", "b"}, {"a", "b", "core"}):
        raise ValueError("lacks one of its weights, or has one too many")
    if all(len(shape) >= 2 and 0 not in shape for shape in shapes.values()):
        if "whole" in shapes:
            return shapes["whole"], None
        a, b, core = shapes["a"], shapes["b"], shapes.get("core")
        if core and len(a) == len(b) == 2 and core[:2] == (a[0], b[0]):
            return (a[1], b[1], *core[2:]), b[0]
        if not core and math.prod(a[1:]) == b[0]:
            return (a[0], *b[1:]), b[0]
    raise ValueError(f"has weights of {' and '.join(map(str, shapes.values()))}, which do not fit")


def outline(stem: str, roles: Roles, tensors: Tensors) -> Outline:
    """Returns the size of a layer's update as LoRA. Raises ValueError if its keys do not fit."""
    try:
        (first, rank1), (second, rank2) = (_factor_shape(roles, n, tensors) for n in (1, 2))
        used = {key for n in (1, 2) for key in _factor_keys(roles, n).values()}
        for role in roles.keys() - {"alpha", "magnitude"}:
            if roles[role] not in used:
                raise ValueError(f"has {roles[role]} beside the weights of another method")
        flat1, flat2 = ((shape[0], math.prod(shape[1:])) for shape in (first, second))
        is_lokr = method(roles) == "lokr"
        if (first != flat1) if is_lokr else (flat1 != flat2 or rank1 != rank2):
            raise ValueError(f"has factors of {first} and {second}, which do not fit")
    except ValueError as error:
        raise ValueError(f"{stem} {error}") from None
    outputs, inputs = (flat1[0] * flat2[0], flat1[1] * flat2[1]) if is_lokr else flat1
    rank = (rank1 or min(flat1)) * (rank2 or min(flat2))
    return Outline(outputs, inputs, min(rank, outputs, inputs))


def rank(roles: Roles, tensors: Tensors) -> int | None:
    """Returns the number that divides a layer's alpha, or None if both its factors are whole."""
    return _factor_shape(roles, 2, tensors)[1] or _factor_shape(roles, 1, tensors)[1]


def kernel(roles: Roles, tensors: Tensors) -> Shape | None:
    """Returns a layer's kernel size, or None if its factors are stored flat and do not say."""
    shape, rank = _factor_shape(roles, 2, tensors)
    return shape[2:] if rank is None or len(shape) > 2 else None


def w2_rows(roles: Roles, tensors: Tensors) -> int:
    return _factor_shape(roles, 2, tensors)[0][0]


def whole_scale(roles: Roles, tensors: Tensors) -> float:
    """Returns the scale of a LoKr layer whose factors are both whole. LyCORIS, ai-toolkit,
    OneTrainer and ComfyUI ignore its alpha. Under LyCORIS's `rs_lora` the scale is the root of the
    rank that the header gives, and the stored alpha is the cube of that."""
    arguments = tensors.notes.get("ss_network_args", "")
    if "alpha" not in roles or not re.search(r'"rs_lora": *"?true', arguments, re.IGNORECASE):
        return 1.0
    ranks = [
        tensors.notes.get("ss_network_dim", 1),
        *re.findall(r'"conv_dim": *"?(\d+)', arguments),
    ]
    alpha, roots = tensors[roles["alpha"]].item(), (math.sqrt(float(rank)) for rank in ranks)
    return next((root for root in roots if math.isclose(alpha, root**3, rel_tol=0.01)), 1.0)


def _factor(roles: Roles, number: int, tensors: Tensors) -> Product | Dense:
    stored = {part: tensors[key] for part, key in _factor_keys(roles, number).items()}
    if "whole" in stored:
        return Dense(matrix(stored["whole"]))
    if "core" not in stored:
        return Product(matrix(stored["a"]), matrix(stored["b"]))
    down = np.einsum("ij...,jc->ic...", stored["core"], matrix(stored["b"]))  # Tucker's form
    return Product(matrix(stored["a"]).T, matrix(down))


def term(roles: Roles, tensors: Tensors) -> Term:
    """Returns a layer's update at a scale of 1."""
    first, second = (_factor(roles, number, tensors) for number in (1, 2))
    if method(roles) == "lokr":
        return Kronecker(first, second)
    return hadamard(first.factored(), second.factored())


def lokr_suffixes(roles: Roles) -> tuple[str, ...]:
    """Returns which weights a LoKr layer has here. A w2 in Tucker's form becomes whole."""
    return (W1, W2) if roles.keys() & {"lokr_w2", "lokr_t2"} else (W1, W2_A, W2_B)


def lokr_rank(roles: Roles, tensors: Tensors) -> int:
    """Returns the number that divides the alpha of the layer that `lokr_layer` gives."""
    shape, rank = _factor_shape(roles, 2, tensors)
    return max(shape[:2]) if rank is None or W2 in lokr_suffixes(roles) else rank


def lokr_layer(update: Term, roles: Roles, tensors: Tensors) -> Layer:
    """Returns a LoKr layer's term, or some rows of it, as Tunebook's weights."""
    assert isinstance(update, Kronecker)
    weights = {W1: update.w1.dense()}
    if W2 in lokr_suffixes(roles):
        weights[W2] = update.w2.dense().reshape(_factor_shape(roles, 2, tensors)[0])
    else:
        weights |= {W2_A: update.w2.factored().up, W2_B: update.w2.factored().down}
    return {suffix: np.ascontiguousarray(each, np.float32) for suffix, each in weights.items()}


def is_by_input(key: str, outputs: int, inputs: int, tensors: Tensors, from_peft: bool) -> bool:
    """Returns whether a layer has a magnitude for each input, and not for each output. peft puts
    a convolution's outputs on the axis where LyCORIS has its inputs."""
    shape = tensors.shapes[key]
    count = math.prod(shape)
    if count == outputs and (from_peft or shape[:1] == (count,) or "dora_scale" not in key):
        return False
    if key.endswith("dora_scale") and count and shape[:2] == (1, count) and inputs % count == 0:
        return True
    raise ValueError(f"{key} is {shape}, and its layer has {outputs} outputs and {inputs} inputs")
