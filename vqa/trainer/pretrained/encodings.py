"""What a frozen encoder makes of texts. Each is encoded once, and later runs map it from the disk."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from vqa.data.files import map_table, write_table
from vqa.runtime.errors import VqaError
from vqa.runtime.progress import bar, warn

TEXTS_A_BATCH, TEXTS_A_FILE = 64, 4096
# From texts to their vectors and, if there are any, each one's states: pieces x width.
Encode = Callable[[list[str]], tuple[np.ndarray, Sequence[np.ndarray]]]


class Part(NamedTuple):
    """One file. The states of text i are `states[starts[i] : starts[i + 1]]`."""

    keys: np.ndarray
    vectors: np.ndarray
    states: np.ndarray
    starts: np.ndarray

    @staticmethod
    def mapped(file: Path) -> Part:
        def rows(array: pa.FixedSizeListArray) -> np.ndarray:
            return array.values.to_numpy().reshape(len(array), array.type.list_size)

        keys, vectors, states = (column.chunk(0) for column in map_table(file).columns)
        return Part(keys.to_numpy(), rows(vectors), rows(states.values), states.offsets.to_numpy())

    def saved(self, file: Path) -> Part:
        vectors, states = (
            pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) for x in (self.vectors, self.states)
        )
        columns = [self.keys, vectors, pa.ListArray.from_arrays(self.starts, states)]
        write_table(file, pa.table(columns, ["key", "vector", "states"]))
        return Part.mapped(file)


@dataclass(frozen=True)
class Encodings:
    """Of some texts, in their order. Only the rows that are asked for are read."""

    parts: list[Part]
    places: np.ndarray  # texts x 2: the part, and the row in it

    @cached_property
    def lengths(self) -> np.ndarray:
        firsts = np.cumsum([0, *(len(part.keys) for part in self.parts)])
        every = np.concatenate([np.diff(part.starts) for part in self.parts])
        return every[firsts[self.places[:, 0]] + self.places[:, 1]]

    @property
    def widths(self) -> tuple[int, int]:
        """Of a vector, and of a state."""
        return self.parts[0].vectors.shape[1], self.parts[0].states.shape[1]

    def vectors(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.stack([self.parts[part].vectors[row] for part, row in self.places[rows].tolist()])

    def states(self, rows: np.ndarray, least_length: int) -> np.ndarray:
        """rows x longest x width, filled up with zeros."""
        padded = np.zeros(
            (len(rows), max(least_length, self.lengths[rows].max()), self.widths[1]), np.float16
        )
        for out, (index, row) in zip(padded, self.places[rows].tolist(), strict=True):
            start, end = self.parts[index].starts[row : row + 2]
            out[: end - start] = self.parts[index].states[start:end]
        return padded


def _encoded(texts: dict[int, str], encode: Encode, advance: Callable[[int], object]) -> Part:
    vectors, states = [], list[np.ndarray]()
    for batch in batched(texts.values(), TEXTS_A_BATCH, strict=False):
        found = encode(list(batch))
        vectors.append(found[0])
        states += found[1]
        advance(len(batch))
    states = states or [np.zeros((0, 1), np.float16)] * len(texts)
    starts = np.cumsum([0, *map(len, states)], dtype=np.int32)
    return Part(np.fromiter(texts, np.uint64), np.concatenate(vectors), np.concatenate(states), starts)


class Cache:
    """`identity` is everything but the text that decides an encoding. `what` names the texts to the user."""

    def __init__(self, identity: str, what: str) -> None:
        self._name, self._what = xxhash.xxh3_128_hexdigest(identity.encode()), what
        self._files: dict[str, Part] = {}
        self._index()

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vqa", self._name)

    def _index(self) -> None:
        keys = np.concatenate([np.zeros(0, np.uint64), *(part.keys for part in self._files.values())])
        self._keys, self._first = np.unique(keys, return_index=True)

    def _look(self) -> None:
        for file in sorted(self.folder.glob("*.arrow")):
            with suppress(VqaError):  # a damaged file's texts are encoded again
                self._files[file.name] = self._files.get(file.name) or Part.mapped(file)
        self._index()

    def _lacking(self, keys: np.ndarray, texts: Sequence[str]) -> dict[int, str]:
        """The shortest first: like lengths together need little padding."""
        known = np.append(self._keys, np.uint64(0))[np.searchsorted(self._keys, keys)] == keys
        new = {int(keys[row]): texts[row] for row in np.flatnonzero(~known).tolist()}
        return {key: new[key] for key in sorted(new, key=lambda key: len(new[key]))}

    def _add(self, keys: np.ndarray, texts: Sequence[str], encode: Encode) -> None:
        with ExitStack() as stack:
            with suppress(OSError):  # runs that start together wait for one of them to do the work
                stack.enter_context(FileLock(self.folder / "lock"))
            self._look()
            new, unsaved = self._lacking(keys, texts), False
            advance = stack.enter_context(bar(f"Encoding {self._what}", len(new), self._what))
            for some in batched(new.items(), TEXTS_A_FILE, strict=False):
                name = f"{uuid.uuid4().hex}.arrow"
                self._files[name] = _encoded(dict(some), encode, advance)
                try:
                    self._files[name] = self._files[name].saved(self.folder / name)
                except VqaError, OSError:
                    unsaved = True
        if unsaved:
            warn(f"{self.folder} cannot be written, so later runs will encode the {self._what} again.")
        self._index()

    def get(self, texts: Sequence[str], encode: Encode, remember: bool) -> Encodings:
        """Without `remember`, the disk is left alone."""
        keys = np.array(
            [xxhash.xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64
        )
        if remember and self._lacking(keys, texts):
            self._look()
            if self._lacking(keys, texts):
                self._add(keys, texts, encode)
        parts, found = (
            list(self._files.values()),
            np.append(self._first, 0)[np.searchsorted(self._keys, keys)],
        )
        firsts = np.cumsum([0, *(len(part.keys) for part in parts)])
        if new := self._lacking(keys, texts):
            parts.append(_encoded(new, encode, int))
            rows = {key: firsts[-1] + row for row, key in enumerate(new)}
            found = np.array([rows.get(key, row) for key, row in zip(keys.tolist(), found, strict=True)])
        part = np.searchsorted(firsts, found, "right") - 1
        return Encodings(parts, np.stack([part, found - firsts[part]], 1))
