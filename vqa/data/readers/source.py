"""A question set that has been recognised but not yet read."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from vqa.data.files import read_text
from vqa.data.questions import Question, to_table
from vqa.data.split_names import splits_in, taken_apart
from vqa.runtime.errors import VqaError

HEAD_BYTES = 1 << 16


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
    """A file's start, or its end, for a quick look at what it is."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - HEAD_BYTES) if tail else 0)
        return file.read(HEAD_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")


def by_key[Key: Hashable](files: Iterable[Path], key: Callable[[Path], Key | None]) -> dict[Key, Path]:
    """The files that have a key. Two with one key must be copies of each other."""
    found: dict[Key, Path] = {}
    for file in files:
        if (role := key(file)) is not None:
            first = found.setdefault(role, file)
            if first != file and first.read_bytes() != file.read_bytes():
                raise VqaError(f"{first} and {file} differ, and either could be meant. Move one elsewhere.")
    return found


def _place(file: Path) -> tuple[str | None, tuple[str, ...]]:
    """The split that a file's name or folder gives it, and its path without those words."""
    folders, (splits, rest) = list(file.parent.parts), taken_apart(file.stem)
    for level, folder in enumerate(file.parents[:2], 1):
        # A folder may be called test for any reason. It is a split if another one lies beside it.
        own, kind = taken_apart(folder.name)
        beside = (
            taken_apart(other.name)
            for other in folder.parent.iterdir()
            if splits_in(other.name) and other.is_dir()
        )
        if len(own) == 1 and any(theirs != own and other == kind for theirs, other in beside):
            folders[-level] = kind
            splits = splits or own
            break
    return (min(splits) if len(splits) == 1 else None), (*filter(None, folders), rest)


def by_set(files: Iterable[Path]) -> Iterator[tuple[str, dict[Path, str | None]]]:
    """Files whose paths differ only in naming a split make one set. Yields its name, and each file's split."""
    places = {file: _place(file) for file in files}
    keys: dict[Path, object] = {file: tuple(map(str.casefold, place)) for file, (_, place) in places.items()}
    # A set has one file for a split. Of two, each goes with the files of its kind, or else alone.
    taken = Counter((keys[file], split) for file, (split, _) in places.items())
    crowded = {key for (key, split), count in taken.items() if split and count > 1}
    keys = {file: (key, file.suffix) if key in crowded else key for file, key in keys.items()}
    taken = Counter((keys[file], split) for file, (split, _) in places.items())
    sets: dict[object, dict[Path, str | None]] = {}
    for file, (split, _) in sorted(places.items(), key=lambda item: item[1][0] != "train"):
        sets.setdefault(keys[file] if split and taken[keys[file], split] == 1 else file, {})[file] = split
    for members in sets.values():
        first = next(iter(members))
        *folders, rest = places[first][1]
        name = rest if re.search(r"[^\W\d]", rest) else folders[-1].strip("/") + rest
        yield name or "questions" if len(members) > 1 else first.stem, members


def decode(path: Path, shape: Any, what: str) -> Any:
    """Typed JSON. Numbers with a point keep their spelling, and fields not in `shape` cost nothing."""
    try:
        return msgspec.json.Decoder(shape, strict=False, float_hook=str).decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise VqaError(f"{path} is not {what}: {error}. Check the file, or fetch it again.") from error
