"""The pieces that config files are validated with."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tunebook.core.errors import suggest


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def one_or_many(value: Any) -> Any:
    return (value,) if isinstance(value, str | Mapping | BaseModel) else value


def _one_or_many_rows(value: Any) -> Any:
    is_one = isinstance(value, list | tuple) and value and isinstance(value[0], int)
    return (value,) if is_one else value


def _in_bytes(value: Any) -> int:
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise ValueError('should be a size, such as "12 GB", "800MB" or "24GiB"')
    number, unit = float(found["number"]), (found["unit"] or "").upper()
    if not unit:  # nobody has a budget of under a megabyte, or of over a petabyte
        return int(number if number >= 1e6 else number * 1e9)
    return int(number * (1024 if found["binary"] else 1000) ** ("MGT".index(unit) + 2))


_SIZE = re.compile(r"(?P<number>\d{1,16}(\.\d+)?) *((?P<unit>[MGT])(?P<binary>i)?B?)?", re.I)
_Number = BeforeValidator(_not_a_bool)
Count = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
AboveZero = Annotated[Amount, Field(gt=0)]
Rank = Annotated[Positive, Field(le=1024)]
Side = Annotated[Positive, Field(le=4096)]
Frames = Annotated[Positive, Field(le=1025)]
Rate = Annotated[Amount, Field(ge=0.1, le=240)]
Windows = Annotated[Positive, Field(le=1000)]
Buckets = Annotated[
    tuple[tuple[Frames, Side, Side], ...],
    BeforeValidator(_one_or_many_rows),
    Field(min_length=1, max_length=256),
]
Bytes = Annotated[int, Field(ge=10**6, le=10**15), BeforeValidator(_in_bytes)]
Bits = Annotated[Literal[4, 8], BeforeValidator(lambda v: int(v) if v in ("4", "8") else v)]
Texts = Annotated[tuple[str, ...], BeforeValidator(one_or_many), Field(min_length=1)]


class Table(BaseModel):
    """Frozen values, among which a misspelt key is an error that gives the nearest names."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            unknown = [str(key) for key in values if key not in cls.model_fields]
            if unknown:
                lines = (f'unknown key "{k}"; {suggest(k, cls.model_fields)}' for k in unknown)
                raise ValueError("\n  ".join(lines))
        return values


def explain(error: ValidationError) -> str:
    """Every fault that pydantic found, one to a line."""
    lines = []
    for fault in error.errors():
        key = ".".join(str(part) for part in fault["loc"] if not str(part).startswith("<"))
        cause = fault["msg"].removeprefix("Value error, ")
        given = "" if fault["type"] == "missing" else f" (got {fault['input']!r:.60})"
        lines.append(f"{key}: {cause}{given}" if key else cause)
    return "\n  ".join(lines)
