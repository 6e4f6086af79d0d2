"""What a reader must know about a score, in words."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict


class Shared(TypedDict):
    """Counts of scored questions that training had too: the same rows, pictures or groups."""

    rows: int
    pictures: int
    groups: int


class Caveats(TypedDict):
    overlap: Shared | None
    left_out_by_limit: int


_OVERLAPS = {
    "rows": "are also in train",
    "pictures": "are about pictures that train has too",
    "groups": "are of groups that train has too",
}


def caveats(result: Mapping[str, Any]) -> Iterator[str]:
    overlap = result.get("overlap") or {}
    if shared := [f"{overlap[key]:,} {what}" for key, what in _OVERLAPS.items() if overlap.get(key)]:
        yield f"Overlap: of the {result['questions']:,} questions scored, {'; '.join(shared)}."
    if hidden := result.get("left_out_by_limit"):
        yield f"This covers only a part of the set: the store was made with --limit, which left out {hidden:,} questions."
