"""The one validator of settings, whether they come from YAML, flags or Python keywords.

A stage keeps a frozen dataclass of `Settings` beside its code. The annotations say what each field may be,
and its `__post_init__` checks only what concerns several fields. pydantic validates each value strictly, so
`True` is not 1. A mistyped key is an error, never a silently kept default.
"""

import dataclasses
import difflib
import functools
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from cite_megatron.errors import SettingsError, one_line
from cite_megatron.spelling import Word, guessed, read_argument, read_document, word_of

Config = TypeVar("Config")

_UNIONS = (typing.Union, types.UnionType)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Range:
    """Annotates a number. `least` and `most` are allowed; `above` and `below` are not."""

    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None

    def wanted(self, value: float) -> str | None:
        """What to give instead, or None if the value fits."""
        if (
            (self.least is None or value >= self.least)
            and (self.most is None or value <= self.most)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        ):
            return None
        if self.least is not None and self.most is not None:
            return f"{self.least:,} to {self.most:,}"
        bounds = {
            "{:,} or more": self.least,
            "a number above {:,}": self.above,
            "{:,} or less": self.most,
            "below {:,}": self.below,
        }
        return ", and ".join(text.format(bound) for text, bound in bounds.items() if bound is not None)


@dataclass(frozen=True, eq=False)
class OneOf:
    """Annotates a name that must be in a registry, which may grow after the annotation is made."""

    choices: Collection[Any]

    def wanted(self, value: Any) -> str | None:
        return None if value in self.choices else _alternatives(self.choices)


Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]
Positive = Annotated[float, Range(above=0)]
NotNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]


@dataclass(frozen=True)
class Settings:
    """Checks each field against its annotation, and stores it in that very type: a list as a tuple, a path
    as text, a dict as its section."""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, hint in _hints(kind).items():
            object.__setattr__(self, name, checked(name, getattr(self, name), hint))


def load_config(
    kind: type[Config],
    file: str | Path | None = None,
    overrides: Iterable[str] = (),
    flags: Mapping[str, Any] | None = None,
) -> Config:
    """Later sources win: the file, then `a.b=value` overrides, then flags (dotted keys; None is unset)."""
    values = _read_file(Path(file).expanduser()) if file else {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise SettingsError(f"{override!r} is not a setting; write it as key=value")
        _assign(values, key.strip(), read_argument(text, override))
    for key, value in (flags or {}).items():
        if value is not None:
            _assign(values, key, value)
    return from_dict(kind, values, source=str(file) if file else None)


def from_dict(kind: type[Config], values: Mapping[str, Any], source: str | None = None) -> Config:
    """`source` says where the values stand, for an error in one of them."""
    try:
        arguments = _arguments(kind, _entries("the config", values), prefix="")
    except SettingsError as error:
        raise SettingsError(f"{source}: {error}" if source else str(error)) from None
    return kind(**arguments)


def to_dict(config: Any) -> dict[str, Any]:
    """The settings as JSON values, so that they compare equal to a copy read from a manifest."""
    return json.loads(json.dumps(dataclasses.asdict(config), default=os.fspath))


def checked(key: str, value: Any, hint: Any) -> Any:
    """`value` in the type that `hint` names, or an error that says what `key` may be."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return guessed(value)
    if origin is Annotated:
        meant = checked(key, value, parts[0])
        if meant is not None and (wanted := parts[1].wanted(meant)):
            raise _refusal(key, value, f"give {wanted}")
        return meant
    # Optional text is left to `_scalar`, since `text: #1` is no null.
    if origin in _UNIONS and parts[1:] == (types.NoneType,) and parts[0] is not str:
        return None if _is_null(value) else checked(key, value, parts[0])
    if origin is tuple:
        return tuple(checked(key, item, parts[0]) for item in _items(value))
    if origin is dict:
        return {
            checked(f"a key of {key}", name, parts[0]): checked(f"{key}.{name}", item, parts[1])
            for name, item in _entries(key, value).items()
        }
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else hint(**_arguments(hint, _entries(key, value), f"{key}."))
    return value if type(value) is hint and hint is not float else _scalar(key, value, hint)


def _read_file(file: Path) -> dict[str, Any]:
    values = read_document(file.read_bytes(), str(file))
    if not (isinstance(values, dict) or _is_null(values)):
        raise SettingsError(f"{file}: expected settings as `key: value` lines")
    return values if isinstance(values, dict) else {}


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.init}


def _arguments(kind: Any, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    hints = _hints(kind)
    for key in values:
        if key not in hints:
            close = difflib.get_close_matches(str(key).lower(), hints, n=1)
            advice = f"did you mean {prefix}{close[0]}?" if close else f"the settings are {', '.join(hints)}"
            raise SettingsError(f"unknown setting {prefix}{key}; {advice}")
    arguments = {str(key): checked(prefix + key, value, hints[key]) for key, value in values.items()}
    for field in dataclasses.fields(kind):
        if field.init and field.name not in values and field.default is field.default_factory:  # both MISSING
            raise SettingsError(f"{prefix}{field.name} is required")
    return arguments


def _items(value: Any) -> Iterable[Any]:
    """One item stands for a list of it, and nothing for an empty list."""
    if fault := getattr(value, "fault", ""):
        raise SettingsError(fault)
    single = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return () if _is_null(value) else (value,) if single else value


def _entries(key: str, value: Any) -> Mapping[Any, Any]:
    if fault := getattr(value, "fault", ""):
        raise SettingsError(fault)
    if not (_is_null(value) or isinstance(value, Mapping)):
        raise _refusal(key, value, "give a section of `key: value` settings")
    return {} if _is_null(value) else value


def _scalar(key: str, value: Any, hint: Any) -> Any:
    import pydantic  # 8 MB, which a command whose values have their very types is spared

    word, wanted = word_of(value), _described(hint)
    if word is not None and word.comment and wanted == "text":
        doubt = f"`{_shown(word.comment)}` may be a comment or part of the text"
        raise _refusal(key, value, f"{doubt}; put the text in quotes, or a space after the #")
    strict = pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(strict=True, allow_inf_nan=False))
    for meaning in _meanings(value) if word is None else word.meanings():
        with suppress(pydantic.ValidationError):
            return strict.validate_python(meaning)
    quotes = " (in quotes)" if wanted == "text" and _shown(value) != "empty" else ""
    raise _refusal(key, value, f"give {wanted}{quotes}")


def _refusal(key: str, value: Any, advice: str) -> SettingsError:
    return SettingsError(f"{key} is {_shown(value)}; {advice}")


def _meanings(value: Any) -> list[Any]:
    """What a Python value may stand for, the nearest first."""
    if type(value).__module__ == "numpy" and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return [value, whole := math.floor(value), *([bool(whole)] if whole in (0, 1) else [])]
    return [os.fspath(value) if isinstance(value, os.PathLike) else value]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Word) and value.is_null)


def _described(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        return _alternatives([_described(part) for part in parts if part is not types.NoneType])
    return _alternatives(parts) if origin is Literal else _TYPE_NAMES[hint]


def _alternatives(choices: Iterable[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _shown(value: Any) -> str:
    if isinstance(value, list | Mapping):
        return "a list" if isinstance(value, list) else "a section"
    return "empty" if value is None or str(value) == "" else one_line(value, 80)


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.replace("-", "_").split(".")
    for section in sections:
        inner = {} if _is_null(values.get(section)) else values[section]
        if not isinstance(inner, dict):
            raise SettingsError(f"{key}: {section} is a value, not a section")
        values[section] = dict(inner)  # a YAML alias may share it with another key
        values = values[section]
    values[name] = value
