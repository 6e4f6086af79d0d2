"""The features of a question table's images, read from the store or kept on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vqa.data import layout
from vqa.data.store import Store
from vqa.hardware import cores
from vqa.progress import bar
from vqa.trainer.model.grid import Pooled, pool
from vqa.transfer import upload, upload_rows

SPARE_BYTES, SPARE_SHARE = 8e9, 0.2  # of a GPU, left for activations: whichever is more
IMAGES_A_LOAD = 32


def readers() -> int:
    """How many threads it takes to feed a GPU from mapped files."""
    return min(8, cores())


def _fits(size: int, device: torch.device) -> bool:
    torch.cuda.empty_cache()  # or what an earlier run in this process freed would count as used
    free, total = torch.cuda.mem_get_info(device)
    return size < free - max(SPARE_BYTES, SPARE_SHARE * total)


class Grids:
    def __init__(self, store: Store, table: pa.Table, device: torch.device) -> None:
        names = table["image"].combine_chunks().dictionary_encode()
        self.image_of = names.indices.to_numpy()
        self.store, self.device = store, device
        self.images = store.find(names.dictionary.to_pylist())
        store.require_whole({(image.row or 0) // layout.CHUNK_ROWS for image in self.images})
        self.resident: list[Tensor] = []
        self._cells: Tensor | None = None  # set if the resident grids are pooled

    def _read(self, images: np.ndarray) -> list[Tensor]:
        rows = [self.store.row(self.images[index]) for index in images]
        return [upload_rows(parts, self.device) for parts in zip(*rows, strict=True)]

    def keep_on_device(self, pooled: torch.dtype | None = None) -> None:
        """Load every image, if they fit. With `pooled`, pool them once, in that type, and not every epoch."""
        count = len(self.images)

        def load(start: int) -> tuple[list[Tensor], Tensor | None]:
            stored = self._read(np.arange(start, min(count, start + IMAGES_A_LOAD)))
            if pooled is None:
                return stored, None
            with torch.autocast(self.device.type, pooled):  # as in a training step
                grid = pool(stored, pooled)
            return [grid.peaks, grid.means, grid.mean], grid.cells

        sample, cells = load(0)
        if not _fits(count * sum(part[0].nbytes for part in sample), self.device):
            return
        resident = [part.new_empty(count, *part.shape[1:]) for part in sample]

        def place(start: int) -> int:
            for whole, part in zip(resident, load(start)[0], strict=True):
                whole[start : start + len(part)] = part
            return len(part)

        with bar("Loading features", count, "images") as advance, ThreadPoolExecutor(readers()) as threads:
            for done in threads.map(place, range(0, count, IMAGES_A_LOAD)):
                advance(done)
        self.resident, self._cells = resident, cells

    def fetch(self, images: np.ndarray) -> list[Tensor] | Pooled:
        if not self.resident:
            return self._read(images)
        index = upload(images, self.device)
        parts = [whole.index_select(0, index) for whole in self.resident]
        return parts if self._cells is None else Pooled(parts[0], parts[1], parts[2], self._cells)
