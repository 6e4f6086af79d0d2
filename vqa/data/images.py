"""The images table: which file is in which row, and how far its extraction has come."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import pyarrow as pa

from vqa.data import layout
from vqa.data.files import map_table

DONE, PENDING, FAILED, SKIPPED, REMOVED = STATES = ("done", "pending", "failed", "skipped", "removed")

SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "folder": pa.dictionary(pa.int32(), pa.string()),
        "size": pa.int64(),
        "modified_ns": pa.int64(),
        "state": pa.dictionary(pa.int32(), pa.string()),
        "row": pa.int64(),
        "digest": pa.uint64(),
        "checksum": pa.uint64(),
        "failure": pa.string(),
    }
)


class Image(msgspec.Struct, gc=False):
    """One line of the table. `digest` identifies the file's bytes, `checksum` its features."""

    name: str
    folder: str
    size: int
    modified_ns: int
    state: str = PENDING
    row: int | None = None
    digest: int | None = None
    checksum: int | None = None
    failure: str | None = None

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"

    def settle(self, outcome: Outcome) -> None:
        self.digest, self.checksum, self.failure = outcome.digest, outcome.checksum, outcome.failure
        self.state, self.row = (FAILED, None) if outcome.failure else (DONE, outcome.row)


class Outcome(msgspec.Struct, array_like=True):
    """What a worker made of one row. A journal line lists the outcomes of one chunk."""

    row: int
    digest: int | None = None
    checksum: int | None = None
    failure: str | None = None


def to_table(images: list[Image]) -> pa.Table:
    return pa.table([pa.array((getattr(i, f.name) for i in images), f.type) for f in SCHEMA], schema=SCHEMA)


def _values(column: pa.ChunkedArray) -> Iterable[object]:
    values = column.combine_chunks()
    if not pa.types.is_dictionary(values.type):
        return values.to_pylist()
    return map(values.dictionary.to_pylist().__getitem__, values.indices.to_pylist())  # shares the strings


def read_images(store: Path) -> list[Image]:
    """The table, with the journal of a running or killed extraction applied."""
    outcomes: dict[int | None, Outcome] = {}
    try:
        # The journal first: it is deleted only once the table holds all that it says.
        lines = (store / layout.JOURNAL).read_bytes().splitlines()
    except FileNotFoundError:
        lines = []
    for line in lines:
        try:
            outcomes |= {outcome.row: outcome for outcome in msgspec.json.decode(line, type=list[Outcome])}
        except msgspec.DecodeError:
            continue  # torn by a crash: its chunk stays pending
    if not (store / layout.IMAGES).exists():
        return []
    table = map_table(store / layout.IMAGES)
    images: list[Image] = list(map(Image, *(_values(table[name]) for name in SCHEMA.names), strict=True))
    for image in images:
        if image.state == PENDING and image.row in outcomes:
            image.settle(outcomes[image.row])
    return images
