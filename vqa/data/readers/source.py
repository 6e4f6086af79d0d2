"""A question set that has been recognised but not yet read."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from vqa.data.files import read_text
from vqa.data.questions import Question, to_table
from vqa.errors import VqaError


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]
    questions: Callable[[], Iterable[Question]]
    metric: str = "vqa"

    @property
    def signature(self) -> str:
        """Changes when a file does, so that a rerun need not read the set again."""
        return json.dumps([[str(f), f.stat().st_size, f.stat().st_mtime_ns] for f in self.files])

    def read(self) -> pa.Table:
        signature = self.signature
        table = to_table(self.questions(), self.files[0])
        metadata = {"metric": self.metric, "sources": signature, "folder": self.files[0].parent.as_posix()}
        return table.append_column("image_as_typed", table["image"]).replace_schema_metadata(metadata)


def by_key[Key: Hashable](files: Iterable[Path], key: Callable[[Path], Key | None]) -> dict[Key, Path]:
    """The files that have a key. Two with one key must be copies of each other."""
    found: dict[Key, Path] = {}
    for file in files:
        if (role := key(file)) is not None:
            first = found.setdefault(role, file)
            if first != file and first.read_bytes() != file.read_bytes():
                raise VqaError(f"{first} and {file} differ, and either could be meant. Move one elsewhere.")
    return found


def decode(path: Path, shape: Any, what: str) -> Any:
    """Typed JSON. Numbers with a point keep their spelling, and fields not in `shape` cost nothing."""
    try:
        return msgspec.json.Decoder(shape, strict=False, float_hook=str).decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise VqaError(f"{path} is not {what}: {error}. Check the file, or fetch it again.") from error
