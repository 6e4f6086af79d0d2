"""Batches grouped by image, so that an image is read and worked on once for all of its questions."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vqa.data import layout
from vqa.data.store import Store
from vqa.progress import bar
from vqa.trainer.model.network import Inputs
from vqa.trainer.text import Ragged
from vqa.transfer import Lane

BATCHES_AHEAD = 3


def cut(image_of: np.ndarray, size: int, shuffle: np.random.Generator | None = None) -> list[np.ndarray]:
    """Every question once, an image's questions together, in batches of nearly equal length."""
    rank = shuffle.permutation(image_of.max() + 1)[image_of] if shuffle else image_of
    return np.array_split(np.argsort(rank, kind="stable"), math.ceil(len(image_of) / size))


class Grids:
    """The stored rows of a table's images, on a device."""

    def __init__(self, store: Store, table: pa.Table, device: torch.device) -> None:
        names = table["image"].combine_chunks().dictionary_encode()
        self.image_of = names.indices.to_numpy()
        self.store, self.device = store, device
        self.images = store.find(names.dictionary.to_pylist())
        store.require_whole({(image.row or 0) // layout.CHUNK_ROWS for image in self.images})
        self._resident: list[Tensor] | None = None

    def fits_on_device(self) -> bool:
        needed = len(self.images) * sum(array.row_bytes for array in layout.arrays(self.store.recipe))
        return self.device.type == "cuda" and needed < 0.7 * torch.cuda.mem_get_info(self.device)[0]

    def keep_on_device(self) -> None:
        lane, count = Lane(self.device), len(self.images)
        resident: list[Tensor] = []
        with bar("Loading features", count, "images") as advance:
            for start in range(0, count, 256):
                parts = self.fetch(np.arange(start, min(count, start + 256)), lane)
                resident = resident or [part.new_empty(count, *part.shape[1:]) for part in parts]
                for whole, part in zip(resident, parts, strict=True):
                    whole[start : start + len(part)] = part
                advance(len(parts[0]))
        self._resident = resident

    def fetch(self, images: np.ndarray, lane: Lane) -> list[Tensor]:
        if self._resident:
            index = lane.upload(torch.from_numpy(images))
            return [whole.index_select(0, index) for whole in self._resident]
        rows = [self.store.row(self.images[index]) for index in images]
        return [lane.upload(torch.from_numpy(np.stack(parts))) for parts in zip(*rows, strict=True)]


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: list[Tensor]  # in training: answer ids and their weights, questions x references


@dataclass(frozen=True)
class Examples:
    """A table, ready for a model. `asked` has word ids, or a sentence encoder's vectors."""

    grids: Grids
    asked: Ragged | np.ndarray
    blind: bool = False
    targets: tuple[Ragged, ...] = ()

    def batch(self, rows: np.ndarray, lane: Lane) -> Batch:
        images, image_of = np.unique(self.grids.image_of[rows], return_inverse=True)
        asked = self.asked.padded(rows) if isinstance(self.asked, Ragged) else self.asked[rows]
        inputs = Inputs.of([] if self.blind else self.grids.fetch(images, lane), image_of, asked, lane.upload)
        return Batch(inputs, [lane.upload(torch.from_numpy(t.padded(rows))) for t in self.targets])

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Batches in order, prepared ahead in threads."""
        ahead: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
            for rows in batches:
                ahead.append(pool.submit(self.batch, rows, Lane(self.grids.device)))
                if len(ahead) > BATCHES_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
