"""The exceptions that a user can cause, and helpers to word them."""

import re
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from importlib import import_module
from itertools import islice
from types import ModuleType


class VqaError(Exception):
    """Bad input or a bad situation. The message says what, where, and what to do."""


class Stopped(VqaError):
    """Work was saved and ended because of a signal."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal


def out_of_memory(error: BaseException) -> bool:
    """cuDNN, cuBLAS and MIOpen report it as a plain RuntimeError, each in words of its own."""
    words = "out of memory|can't allocate memory|alloc(ation)?_?failed|unable to find an engine"
    return type(error).__name__.endswith("MemoryError") or bool(
        isinstance(error, RuntimeError) and re.search(words, str(error), re.IGNORECASE)
    )


def explain(error: Exception) -> str | None:
    """What to tell the user, or None if this is a bug and deserves its traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'The system says'}: {error.strerror}. Fix that and run the command again."
    if isinstance(error, VqaError | OSError):
        return str(error)
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
        return f"The text {error.object[:100]!a} is not valid UTF-8. Type it again, or convert it."
    if out_of_memory(error):
        return "Out of memory. Use fewer --workers, or a smaller --set batch_size."
    return None


def explained[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For what users call: whatever a command would print as an error is raised as a VqaError."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if isinstance(error, VqaError) or (message := explain(error)) is None:
                raise
            raise VqaError(message) from error

    return call


def listed[T](given: str | Iterable[T]) -> list[T] | list[str]:
    """Where a list is expected, one string is one item, not its letters."""
    return [given] if isinstance(given, str) else list(given)


def some(items: Collection[object], most: int = 5) -> str:
    """The first few of `items`, and how many more there are."""
    shown = ", ".join(str(item) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def suggest(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def one_of(value: object, known: Collection[str], what: str) -> None:
    if value not in known:
        raise VqaError(f"{what} cannot be {value!r}. Choose from: {', '.join(known)}.")


def at_least_one(**counts: int | None) -> None:
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise VqaError(f"--{flag} must be at least 1, not {count}.")


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise VqaError(
            f"This needs {module}, which is optional. In the vqa checkout, run: pip install '.[{extra}]'"
        ) from error
