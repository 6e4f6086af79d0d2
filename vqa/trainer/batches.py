"""Batches grouped by image, so that an image is read and worked on once for all of its questions."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vqa.trainer.grids import Grids, readers
from vqa.trainer.model.network import Inputs
from vqa.trainer.text import Ragged
from vqa.transfer import upload

BATCHES_AHEAD_ON_CPU = 3


def cut(image_of: np.ndarray, size: int, shuffle: np.random.Generator | None = None) -> list[np.ndarray]:
    """Every question once, an image's questions together, in batches of nearly equal length."""
    rank = shuffle.permutation(image_of.max() + 1)[image_of] if shuffle else image_of
    return np.array_split(np.argsort(rank, kind="stable"), math.ceil(len(image_of) / size))


@dataclass(frozen=True)
class Shape:
    """Sizes to pad batches to, so that one CUDA graph serves them all."""

    questions: int
    images: int
    references: int
    levels: np.ndarray  # how many questions may have more than 0, 1, 2, ... words


def _ample(needs: np.ndarray, most: int) -> np.ndarray:
    """For each column, a size that nearly every batch fits: one very long question must not slow them all."""
    usual = np.quantile(needs, 0.98, axis=0, method="higher")
    return np.minimum(most, 16 * np.ceil(1.05 * usual / 16).astype(int))


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: list[Tensor]  # in training: answer ids and their weights, questions x references
    padded: bool  # whether it has the Shape that was asked for


@dataclass(frozen=True)
class Examples:
    """A table, ready for a model. `asked` has word ids, or a sentence encoder's vectors."""

    grids: Grids
    asked: Ragged | np.ndarray
    blind: bool = False
    targets: tuple[Ragged, ...] = ()

    def _levels(self, rows: np.ndarray) -> np.ndarray:
        if not isinstance(self.asked, Ragged):
            return np.zeros(0, int)
        return len(rows) - np.bincount(self.asked.lengths[rows]).cumsum()[:-1]

    def shape_for(self, batches: Sequence[np.ndarray]) -> Shape:
        """A Shape that holds nearly all batches like these."""
        questions = max(map(len, batches))
        filled = [np.resize(rows, questions) for rows in batches]
        images = np.array([len(np.unique(self.grids.image_of[rows])) for rows in filled])
        levels = _ample(Ragged.of([self._levels(rows).tolist() for rows in filled]).padded(), questions)
        references = max(1, self.targets[0].lengths.max())
        return Shape(questions, int(_ample(images, questions)), references, levels[levels > 0])

    def _holds(self, shape: Shape, rows: np.ndarray) -> bool:
        levels = self._levels(np.resize(rows, shape.questions))
        return (
            len(rows) <= shape.questions
            and len(np.unique(self.grids.image_of[rows])) <= shape.images
            and len(levels) <= len(shape.levels)
            and bool((levels <= shape.levels[: len(levels)]).all())
        )

    def batch(self, rows: np.ndarray, shape: Shape | None = None) -> Batch:
        """Padding repeats questions, with targets of no weight, and images, which no question refers to."""
        shape = shape if shape and self._holds(shape, rows) else None
        real, rows = len(rows), np.resize(rows, shape.questions) if shape else rows
        images, image_of = np.unique(self.grids.image_of[rows], return_inverse=True)
        grids = [] if self.blind else self.grids.fetch(np.resize(images, shape.images) if shape else images)
        asked = self.asked.padded(rows) if isinstance(self.asked, Ragged) else self.asked[rows]
        targets = [part.padded(rows, shape.references if shape else 1) for part in self.targets]
        for part in targets:
            part[real:] = 0
        device = self.grids.device
        inputs = Inputs.of(grids, image_of, asked, device, shape.levels if shape else None)
        return Batch(inputs, [upload(part, device) for part in targets], shape is not None)

    def stream(self, batches: Iterable[np.ndarray], shape: Shape | None = None) -> Iterator[Batch]:
        """Batches in order. Those that are read from the store are prepared ahead, in threads."""
        if self.blind or self.grids.resident:
            yield from (self.batch(rows, shape) for rows in batches)
            return
        count = readers() if self.grids.device.type == "cuda" else BATCHES_AHEAD_ON_CPU
        ahead: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(count) as pool:
            for rows in batches:
                ahead.append(pool.submit(self.batch, rows, shape))
                if len(ahead) > count:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
