"""Typed keys: how a section's text becomes numbers, flags, words and lists."""

import functools
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from pydarknet.errors import DarknetError, suggest
from pydarknet.model.cfg import Entry, Section

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"([+-]?\d{1,18})(\.0*)?", re.ASCII)


@dataclass
class Key[T]:
    """A typed cfg key, declared as a class attribute. It reads as the cfg's value or `default`."""

    default: T
    read: Callable[[Entry], T]
    fallback: T | None = None
    """The value that Darknet silently uses for an unknown word, if that cannot affect weights."""

    def __get__(self, instance: object, owner: type) -> T:
        return self.default


class _UnknownWord(ValueError):
    pass


def _integer(text: str, least: float) -> int:
    # Darknet would read 1e3 as 1 and 2.5 as 2, which nobody means.
    match = _INTEGER.fullmatch(text)
    if not match:
        raise ValueError("expected a whole number.")
    return int(_within(int(match[1]), least, math.inf))


def _number(text: str, least: float, most: float) -> float:
    if not _NUMBER.fullmatch(text) or abs(float(text)) > 3e38:
        raise ValueError("expected a number, with a point for decimals.")
    return _within(float(text), least, most)


def _within(value: float, least: float, most: float) -> float:
    if value < least:
        raise ValueError(f"must be at least {least:g}.")
    if value > most:
        raise ValueError(f"must be at most {most:g}.")
    return value


def integer[Default](default: Default, least: float = 0) -> Key[int | Default]:
    """Declare a cfg key that holds an integer of at least `least`."""
    return Key(default, lambda entry: _integer(entry.value, least))


def number[Default](
    default: Default, least: float = 0, most: float = math.inf
) -> Key[float | Default]:
    """Declare a cfg key that holds a finite number from `least` to `most`."""
    return Key(default, lambda entry: _number(entry.value, least, most))


def flag(default: bool = False) -> Key[bool]:
    """Declare a boolean cfg key, which any integer but 0 turns on."""
    return Key(default, lambda entry: _integer(entry.value, -math.inf) != 0)


def numbers(least: float = 0) -> Key[tuple[float, ...]]:
    """Declare a cfg key that holds comma-separated numbers."""
    return Key((), lambda entry: tuple(_number(item, least, math.inf) for item in _items(entry)))


def integers() -> Key[tuple[int, ...]]:
    """Declare a cfg key that holds comma-separated integers."""
    return Key((), lambda entry: tuple(_integer(item, 0) for item in _items(entry)))


def _items(entry: Entry) -> list[str]:
    return entry.value.removesuffix(",").split(",")


def references() -> Key[tuple[int, ...]]:
    """Declare a cfg key that holds layer numbers, which are relative when negative."""

    def read(entry: Entry) -> tuple[int, ...]:
        if entry.value.endswith(",") or "," in entry.comment:
            raise ValueError("ambiguous: Darknet reads one more layer for each extra comma here.")
        return tuple(_integer(item, -math.inf) for item in entry.value.split(","))

    return Key((), read)


def word(default: str, choices: Collection[str], fallback: str | None = None) -> Key[str]:
    """Declare a cfg key with one of `choices`. Others are errors or, with `fallback`, warnings."""

    def read(entry: Entry) -> str:
        if entry.value not in choices:
            hint = suggest(entry.value, choices) or f" Choose from {', '.join(choices)}."
            raise _UnknownWord(f"unknown {entry.key}.{hint}")
        if entry.comment:
            reading = "relu" if entry.key == "activation" else "a fallback"
            raise ValueError(
                f"ambiguous: with a comment on this line AlexeyAB's Darknet uses {reading}, so "
                "the weights may have been trained either way. Write the value that was used, "
                "and move the comment to its own line."
            )
        return entry.value

    return Key(default, read, fallback)


class Settings:
    """A section whose keys are declared as class attributes."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """The cfg keys that are accepted and ignored, since they change no result."""
    untrained: ClassVar[frozenset[str]] = frozenset()
    """Keys for training features that pydarknet lacks. Training warns when one is set."""
    refused: ClassVar[dict[str, str]] = {}
    """Keys that stop loading unless they are 0, each with the feature that it stands for."""

    def __init__(self, section: Section) -> None:
        self.section = section
        self.warnings: list[str] = []
        keys = self.declared()
        for name, entry in section.entries.items():
            if not entry.value:
                self.warn(name, f"{name} has no value, and is ignored.")
            elif name in keys:
                attribute = "from_" if name == "from" else name
                setattr(self, attribute, self._read(keys[name], entry))
            elif name in self.refused:
                if self.is_set(name):
                    raise self.error(f"{name}: {self.refused[name]} are not supported.", name)
            elif name not in self.ignored | self.untrained:
                self._unread(name, [*keys, *self.refused])

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Key[Any]]:
        """The supported keys, by their names in a cfg."""
        keys = {}
        for base in reversed(cls.__mro__):
            for name, value in vars(base).items():
                if isinstance(value, Key):
                    keys[name.rstrip("_")] = value
        return keys

    def is_set(self, name: str) -> bool:
        """Whether the cfg gives the key `name` any value but zero."""
        entry = self.section.entries.get(name)
        return entry is not None and entry.value.strip("0.") != ""

    def _read[T](self, key: Key[T], entry: Entry) -> T:
        try:
            return key.read(entry)
        except (ValueError, DarknetError) as error:
            problem = f"{entry.key}={entry.value[:60]}: {error}"
            if key.fallback is None or not isinstance(error, _UnknownWord):
                raise self.error(problem, entry.key) from None
            self.warn(entry.key, f"{problem} As in Darknet, it counts as {key.fallback}.")
            return key.fallback

    def _unread(self, name: str, known: list[str]) -> None:
        for key in known:
            if key.lower() == name.lower():
                raise self.error(
                    f"{name} is ambiguous: AlexeyAB's Darknet ignores it, as keys are "
                    "case-sensitive, so the weights may have been trained either way. "
                    f"Write {key}, or remove the line.",
                    name,
                )
        self.warn(name, f"nothing reads {name} in [{self.section.name}].{suggest(name, known)}")

    def warn(self, key: str, message: str) -> None:
        """Record a warning `message` at the line of `key`, to be logged when the cfg is loaded."""
        self.warnings.append(f"{self.section.where(key)}: {message}")

    def error(self, message: str, key: str = "") -> DarknetError:
        """Make a DarknetError with `message`, located at the line of `key` or of the section."""
        return DarknetError(f"{self.section.where(key)}: {message}")


def names(text: str) -> frozenset[str]:
    """A set of keys, from their names with spaces between."""
    return frozenset(text.split())
