"""A question set that has been recognised but not yet read."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from vqa.data.files import read_text
from vqa.data.questions import Question, split_called, to_table
from vqa.errors import VqaError

HEAD_BYTES = 1 << 16
_WORD = re.compile(r"(?i:test[-_ ]?dev)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]  # none for a DataFrame
    questions: Callable[[], Iterable[Question]]
    metric: str = "vqa"

    def read(self) -> pa.Table:
        table = to_table(self.questions(), self.files[0] if self.files else Path("The DataFrame"))
        return table.replace_schema_metadata({"metric": self.metric})


def head(path: Path, tail: bool = False) -> str:
    """A file's start, or its end, for a quick look at what it is. Only its ASCII is kept."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - HEAD_BYTES) if tail else 0)
        return file.read(HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore")


def by_key[Key: Hashable](files: Iterable[Path], key: Callable[[Path], Key | None]) -> dict[Key, Path]:
    """The files that have a key. Two with one key must be copies of each other."""
    found: dict[Key, Path] = {}
    for file in files:
        if (role := key(file)) is not None:
            first = found.setdefault(role, file)
            if first != file and first.read_bytes() != file.read_bytes():
                raise VqaError(f"{first} and {file} differ, and either could be meant. Move one elsewhere.")
    return found


def splits_in(name: str) -> set[str]:
    return {split for word in _WORD.findall(name) if (split := split_called(word))}


def _place(file: Path) -> tuple[str | None, tuple[str, ...]]:
    """The split that a file's name or folder gives it, and its path without those words."""
    stem = _WORD.sub(lambda word: "\0" if split_called(word[0]) else word[0], file.stem)
    rest = re.sub(r"[\W_]*\0(?:\d{4})?[\W_]*", "_", stem).strip("_")
    folders, splits = list(file.parent.parts), splits_in(file.stem)
    for level, folder in enumerate(file.parents[:2], 1):
        # A folder may be called test for any reason. It is a split if another one lies beside it.
        if (split := split_called(folder.name)) and any(
            split_called(other.name) not in (None, split) and other.is_dir()
            for other in folder.parent.iterdir()
        ):
            del folders[-level]
            splits = splits or {split}
            break
    return (splits.pop() if len(splits) == 1 else None), (*folders, rest)


def by_set(files: Iterable[Path], only: Path | None = None) -> Iterator[tuple[str, dict[Path, str | None]]]:
    """Files whose paths differ only in naming a split make one set. Yields its name, and each file's split.

    With `only`, just the set of that file.
    """
    sets: dict[tuple[str, ...] | Path, dict[Path, str | None]] = {}
    names = {}
    for file in files:
        split, place = _place(file)
        key = (*place[:-1], place[-1].casefold()) if split else file
        sets.setdefault(key, {})[file] = split
        names[key] = place[-1] or place[-2].strip("/") or "questions"
    for key, members in sets.items():
        if only and only not in members:
            continue
        kept = by_key(members, lambda file, members=members: members[file] or "")  # type: ignore[misc]
        ordered = sorted(kept.values(), key=lambda file: members[file] != "train")
        yield names[key] if len(kept) > 1 else ordered[0].stem, {file: members[file] for file in ordered}


def decode(path: Path, shape: Any, what: str) -> Any:
    """Typed JSON. Numbers with a point keep their spelling, and fields not in `shape` cost nothing."""
    try:
        return msgspec.json.Decoder(shape, strict=False, float_hook=str).decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise VqaError(f"{path} is not {what}: {error}. Check the file, or fetch it again.") from error
