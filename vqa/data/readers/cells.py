"""What a table's cell holds: one piece of text, or several."""

import ast
import html
import re
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import Any

import numpy as np

from vqa.data.metric import TEXT
from vqa.data.questions import as_text
from vqa.data.readers.rows import Twice, parse_json
from vqa.runtime.errors import VqaError

_NUMBERS = re.compile(r"\[\s*-?[\d.]+(?:[,\s]+-?[\d.]+)*\s*\]")
_QUOTED = re.compile(r"""[\[({]\s*(?:array\()?[\[{]?['"].*[\])}]""", re.DOTALL)


def text(value: Any, column: str, where: str) -> str:
    if isinstance(value, str):
        return value
    if value is Twice:
        raise VqaError(f"{where}: there are two columns called {column}. Rename or remove one.")
    if isinstance(
        value, float | np.floating
    ):  # NaN is how pandas leaves a gap, which makes floats of integers
        return "" if value != value else str(value).removesuffix(".0")
    if hasattr(value, "__len__") or hasattr(value, "getpixel"):
        raise VqaError(f"{where}: {column} must be one piece of text, not a {type(value).__name__}.")
    return "" if value is None or str(value) in ("<NA>", "NaT") else as_text(value)


def label(value: Any, column: str, where: str) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", text(value, column, where))  # pandas writes 12 as 12.0


def _written_list(cell: str) -> Any:
    """A list written as JSON, Python or NumPy prints one; None if `cell` is not."""
    if _NUMBERS.fullmatch(cell):
        return re.findall(r"-?[\d.]+", cell)
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return parse_json(cell)
    cell = re.sub(r"""np\.\w+\(('[^']*'|"[^"]*"|[-\d.]+)\)""", r"\1", cell.removeprefix("c"))  # NumPy's, R's
    if _QUOTED.fullmatch(cell) or _NUMBERS.fullmatch(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints ['a' 'b'], which Python would read as one string.
            value = ast.literal_eval(re.sub(r"""(['"}])\s+(['"{])""", r"\1, \2", cell))
            return value
    return None


def _bars(cell: str) -> list[str]:
    """Divided at each bar, unless the bars are notation, as in |x| and P(A|B)."""
    parts = cell.split("|")
    notation = not parts[0].strip() or any(part.count("(") != part.count(")") for part in parts)
    return [cell] if notation else parts


def marks_lists(cells: Iterable[Any]) -> bool:
    """Whether a column shows how it writes several items. If it does, commas and semicolons are text."""
    return any(
        isinstance(cell, list)
        or (isinstance(cell, str) and (len(_bars(cell)) > 1 or _QUOTED.fullmatch(cell)))
        for cell in cells
    )


def several(value: Any, column: str, where: str, plural: bool = True, marked: bool = False) -> list[str]:
    """A real list, a written one, or text divided by bars. A `plural` column's name promises several."""
    if isinstance(value, str):
        cell, value = value, _written_list(value) if value.startswith(("[", "(", "{", "c(")) else None
        numbers = value and _NUMBERS.fullmatch(cell)
        if (
            value is None
            and cell.startswith("[")
            and cell.endswith("]")
            and (plural or _QUOTED.fullmatch(cell))
        ):
            raise VqaError(f'{where}: cannot read {column}. Write it as ["a", "b"] or a|b.')
        if (
            numbers
            and not plural
            and len(value) > 1
            and not (marked or TEXT.voted(len(value), len(set(value))))
        ):
            raise _one_or_several(where, column, cell, value)
        if value is None and re.fullmatch(r"\[[^\[\]]+,[^\[\]]+\]", cell):
            raise _one_or_several(where, column, cell, re.split(r"\s*,\s*", cell[1:-1]))
        if value is None:
            value = _bars(cell)
            if plural and not marked and len(parts := re.split(r"\s*[,;]\s*", html.unescape(cell))) > 1:
                raise _one_or_several(where, column, cell, parts)
    value = value.tolist() if getattr(value, "ndim", 0) else value
    value = (
        sorted(value, key=str) if isinstance(value, Set) else [value] if isinstance(value, dict) else value
    )
    items = (
        [value]
        if isinstance(value, bytes) or not isinstance(value, Iterable) or hasattr(value, "ndim")
        else value
    )
    texts = (text(i.get("answer", i) if isinstance(i, dict) else i, column, where).strip() for i in items)
    return [item for item in texts if item]


def _one_or_several(where: str, column: str, cell: str, parts: list[str]) -> VqaError:
    return VqaError(
        f'{where}: {column} {cell!r} may be one or several. Write ["{cell}"] for one, or {"|".join(parts)} for several.'
    )
