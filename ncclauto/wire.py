"""JSON to and from dataclasses. What comes from the store or the cache is not trusted."""

import dataclasses
import hashlib
import json
import math
import sys
import types
from collections.abc import Callable
from enum import EnumMeta
from functools import cache, partial
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from ncclauto.text import printable

T = TypeVar("T")
Known = dict[object, object]  # values that have been built, by their kind and a digest
_MOST_KNOWN = 50_000
_Loader = Callable[[Any, Known | None], Any]


class Tagged:
    """A dataclass that is sent with its name, so that it can be one of a union."""


def dumps(value: object) -> str:
    return json.dumps(value, default=_plain, separators=(",", ":"))


def digest(*values: object) -> str:
    return hashlib.sha256(dumps(values).encode()).hexdigest()[:24]


def load(kind: type[T], data: object, known: Known | None = None) -> T:
    """Build a `kind` from parsed JSON, or raise ValueError. Unknown keys are ignored.

    Calls that are given one `known` share their equal parts, so nobody may change those.
    """
    try:
        return cast(T, _loader(cast(Any, kind))(data, known))
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _plain(value: Any) -> object:
    if isinstance(value, frozenset):
        return sorted(value)
    tag = {"type": type(value).__name__} if isinstance(value, Tagged) else {}
    return tag | {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@cache
def _loader(kind: Any) -> _Loader:
    """The function that builds values of this type. It is chosen once, and called for each."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return lambda data, known: _loader(_member(arguments, data))(data, known)
    if origin in (list, tuple, frozenset):
        return _sharing(partial(_collection, origin, _loader(arguments[0])))
    if origin is dict:
        return _sharing(partial(_mapping, _loader(arguments[1])))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _loader(hint) for name, hint in get_type_hints(kind).items()}
        return _sharing(partial(_record, kind, fields))
    return _text if kind is str else partial(_single_value, kind)


def _record(kind: type, fields: dict[str, _Loader], data: Any, known: Known | None) -> Any:
    if not isinstance(data, dict):
        raise _unexpected(kind, data)
    return kind(**{k: fields[k](value, known) for k, value in data.items() if k in fields})


def _collection(kind: Any, each: _Loader, data: Any, known: Known | None) -> Any:
    if not isinstance(data, list):
        raise _unexpected(kind, data)
    return kind([each(item, known) for item in data])


def _mapping(each: _Loader, data: Any, known: Known | None) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise _unexpected(dict, data)
    return {printable(key): each(item, known) for key, item in data.items()}


def _text(data: Any, known: Known | None) -> str:
    """Text ends up on terminals and in the comments of shell files, so it is made printable."""
    if not isinstance(data, str):
        raise _unexpected(str, data)
    return printable(data) if known is None else sys.intern(printable(data))


def _single_value(kind: Any, data: Any, known: Known | None) -> Any:
    if kind is float:
        if isinstance(data, int | float) and math.isfinite(data):
            return float(data)
    elif kind is type(data) or kind is Any:
        return data
    elif isinstance(kind, EnumMeta):
        return kind(data)
    elif get_origin(kind) is Literal and data in get_args(kind):
        return data
    raise _unexpected(kind, data)


def _unexpected(kind: Any, data: object) -> ValueError:
    return ValueError(f"expected {getattr(kind, '__name__', kind)}, got {data!r:.40}")


def _sharing(build: _Loader) -> _Loader:
    def shared(data: Any, known: Known | None) -> Any:
        if known is None:
            return build(data, known)
        key = hashlib.blake2b(f"{id(build)} {data!r}".encode(), digest_size=16).digest()
        if key not in known:
            if len(known) > _MOST_KNOWN:
                known.clear()
            known[key] = build(data, known)
        return known[key]

    return shared


def _member(union: tuple[Any, ...], data: object) -> Any:
    """A union is either `X | None` or one of tagged classes."""
    if types.NoneType in union:
        return types.NoneType if data is None else union[0]
    for kind in union:
        if isinstance(data, dict) and data.get("type") == kind.__name__:
            return kind
    raise ValueError(f"unknown message {data!r:.40}")
