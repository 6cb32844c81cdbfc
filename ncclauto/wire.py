"""JSON to and from dataclasses. What comes from the store or the cache is not trusted."""

import dataclasses
import json
import math
import re
import types
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def dumps(value: object) -> str:
    return json.dumps(value, default=vars, separators=(",", ":"))


def load(kind: type[T], data: object) -> T:
    """Build a `kind` from parsed JSON, or raise ValueError. Unknown keys are ignored."""
    try:
        return cast(T, _load(kind, data))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


@cache
def _fields(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _load(kind: Any, data: object) -> object:
    if kind is type(data) and kind is not float:
        # Text ends up on terminals and in the comments of shell files.
        return _CONTROL.sub(" ", data) if isinstance(data, str) else data
    if kind is float and isinstance(data, int | float) and math.isfinite(data):
        return float(data)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # only `X | None` is used
        return None if data is None else _load(arguments[0], data)
    if origin is Literal and data in arguments:
        return data
    if origin is list and isinstance(data, list):
        return [_load(arguments[0], item) for item in data]
    if origin is dict and isinstance(data, dict):
        return {_load(str, key): _load(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        fields = _fields(kind)
        return kind(**{key: _load(fields[key], data[key]) for key in fields.keys() & data})
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, got {data!r:.40}")
