"""The one exception that users can mend, and helpers for wording it."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class DarknetError(Exception):
    """A mistake in a file, an option or an input. The message says which, and how to mend it."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest valid spelling, or nothing if none is near."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower()[:100], spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def first_few(lines: Sequence[str], shown: int = 5) -> str:
    """An indented list that ends in a count when it is long."""
    rest = [f"and {len(lines) - shown:,} more"] if len(lines) > shown else []
    return "".join(f"\n  {line}" for line in [*lines[:shown], *rest])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DarknetError(
            f"This needs {module}. In the pydarknet checkout, run: pip install '.[{extra}]'"
        ) from error
