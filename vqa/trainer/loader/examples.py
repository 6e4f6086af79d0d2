"""Batches grouped by image, so that an image is read and worked on once for all of its questions."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vqa.runtime.backends import Backend
from vqa.trainer.fast.views import batch_class
from vqa.trainer.loader.batch import Batch
from vqa.trainer.loader.grids import Grids
from vqa.trainer.loader.lexicon import Encoded


class Shape(NamedTuple):
    """Sizes to pad batches to, so that one captured graph serves them all."""

    questions: int
    images: int
    words: int = 1
    references: int = 1
    pieces: int = 0

    @staticmethod
    def of(batch: Batch) -> Shape:
        pieces = 0 if batch.states is None else batch.states.shape[1]
        return Shape(
            len(batch), len(batch.stored[0]), batch.tokens.shape[1], batch.references[0].shape[1], pieces
        )


def assemble(
    encoded: Encoded,
    rows: np.ndarray,
    stored: list[Tensor],
    image_of: np.ndarray,
    backend: Backend,
    shape: Shape | None = None,
) -> Batch:
    """Padding repeats questions, with targets of no weight."""
    real, (count, _, words, most, pieces) = len(rows), shape or Shape(len(rows), 0)
    rows, image_of = np.resize(rows, count), np.resize(image_of, count)
    references = [part.padded(rows, most) for part in encoded.references]
    references[1][real:] = 0
    ids, questions = encoded.table.take(rows).to_pydict().values()
    frozen = encoded.frozen
    return batch_class(backend)(
        backend.upload(encoded.tokens.padded(rows, words)),
        backend.upload(image_of),
        stored,
        list(map(backend.upload, references)),
        encoded.answers,
        ids,
        questions,
        backend.upload(frozen.vectors(rows)) if frozen else None,
        backend.upload(frozen.states(rows, pieces)).float() if frozen and encoded.pieces[0] else None,
    )


class Examples:
    """A table, ready for a model."""

    def __init__(self, encoded: Encoded, grids: Grids) -> None:
        self.encoded, self.grids = encoded, grids
        batch_class(grids.backend)  # its blocks are tried here, and not in a reader's thread

    def __len__(self) -> int:
        return len(self.grids.image_of)

    def cut(self, size: int, shuffle: Sequence[int] | None = None) -> list[np.ndarray]:
        """Every question once, an image's questions together, in batches of nearly equal length. `shuffle` is a seed."""
        rank = self.grids.image_of
        if shuffle:
            rank = np.random.default_rng(shuffle).permutation(rank.max() + 1)[rank]
        return np.array_split(np.argsort(rank, kind="stable"), math.ceil(len(self) / size))

    def _longest(self, rows: np.ndarray) -> tuple[int, int]:
        return self.encoded.tokens.lengths[rows].max(), self.encoded.pieces[rows].max()

    def shape_for(self, batches: Sequence[np.ndarray]) -> Shape:
        """A Shape that holds nearly all batches like these: one very long question must not slow them all."""
        needs = [(len(self.grids.distinct(rows)[0]), *self._longest(rows)) for rows in batches]
        images, words, pieces = map(int, np.quantile(needs, 0.98, axis=0, method="higher"))
        questions, references = max(map(len, batches)), int(self.encoded.references[0].lengths.max(initial=1))
        return Shape(questions, min(questions, math.ceil(1.05 * images)), words, references, pieces)

    def batch(self, rows: np.ndarray, shape: Shape | None = None) -> Batch:
        """Padded to `shape`, if it fits."""
        images, image_of = self.grids.distinct(rows)
        words, pieces = self._longest(rows)
        if shape and (len(images) > shape.images or words > shape.words or pieces > shape.pieces):
            shape = None
        stored = self.grids.fetch(np.resize(images, shape.images) if shape else images)
        return assemble(self.encoded, rows, stored, image_of, self.grids.backend, shape)

    def stream(self, batches: Iterable[np.ndarray], shape: Shape | None = None) -> Iterator[Batch]:
        """Batches in order. Those that are read from the store are prepared ahead, in threads."""
        if self.grids.resident:
            yield from (self.batch(rows, shape) for rows in batches)
            return
        ahead: deque[Future[Batch]] = deque()
        with self.grids.threads() as pool:
            for rows in batches:
                ahead.append(pool.submit(self.batch, rows, shape))
                if len(ahead) > self.grids.backend.readers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
