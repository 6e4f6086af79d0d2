"""What a model is given."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F


class Vocabulary(NamedTuple):
    words: list[str]
    answers: list[str]


class Texts(NamedTuple):
    """Answers, as the text tower reads them."""

    vectors: Tensor  # n x shared, of length 1
    words: Tensor  # n x longest, with the ids of `batch.tokens`
    counts: Tensor  # n: the sum of its targets in training, and 0 outside the vocabulary


class Shared(NamedTuple):
    """The space that the two towers share. Each mean is of unit vectors, over a sample of the training set."""

    answers: Texts
    picture: Tensor
    cell: Tensor
    question: Tensor
    state: int  # the width of `batch.states`


@dataclass(frozen=True)
class Sizes:
    channels: int
    grid: int
    words: int
    answers: int
    vocabulary: Vocabulary
    sentence: int = 0  # the width of `batch.sentences`
    shared: Shared | None = None  # with `text_tower`


class Pooled(NamedTuple):
    """The grid in windows of 2 x 2 cells, which are smaller at the far edges of an odd grid."""

    peaks: Tensor  # pictures x windows x channels: each window's maximum
    means: Tensor  # the same shape: each window's mean
    mean: Tensor  # pictures x channels: the mean over all cells


@dataclass(eq=False)
class Batch:
    """Questions, and each of their pictures once. Every view is computed when it is first asked for."""

    tokens: Tensor  # questions x longest
    image_of: Tensor  # for each question, its picture
    stored: list[Tensor]  # the pictures as the store has them: a row of each of its arrays
    references: list[Tensor]  # answer ids and their weights, each questions x references
    answers: int
    question_ids: list[Any]
    questions: list[str]
    sentences: Tensor | None = None  # questions x width, from a `sentence_encoder` or the text tower
    states: Tensor | None = (
        None  # questions x pieces x width, from the text tower; zero past a question's end
    )

    def __len__(self) -> int:
        return len(self.tokens)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(device, non_blocking=non_blocking)
            return value and list(map(moved, value))

        names = ("tokens", "image_of", "stored", "references", "sentences", "states")
        return replace(self, **{name: moved(getattr(self, name)) for name in names})

    @cached_property
    def mask(self) -> Tensor:
        """questions x longest: true on real words."""
        return self.tokens != 0

    @cached_property
    def state_mask(self) -> Tensor:
        """questions x pieces: true on real ones."""
        return torch.as_tensor(self.states).any(2)

    @property
    def affine(self) -> list[Tensor]:
        """The scale and the offset of uint8 values."""
        return [] if self.stored[0].is_floating_point() else self.stored[1:3]

    def _shared(self, place: int) -> Tensor | None:
        has_any = len(self.stored) > 1 + len(self.affine)
        return self.stored[place].to(self.references[1].dtype) if has_any else None

    @cached_property
    def vectors(self) -> Tensor | None:
        """pictures x shared: the pooled, projected vector, if the backbone has a text tower."""
        return self._shared(-2)

    @cached_property
    def aligned(self) -> Tensor | None:
        """pictures x windows x shared: the like for each of `pooled`'s windows."""
        cells = self._shared(-1)
        return None if cells is None else cells.flatten(1, 2)

    @cached_property
    def targets(self) -> Tensor:
        """questions x answers. A row sums to 1, or is all zero if no reference is given or in the vocabulary."""
        ids, weights = self.references
        return weights.new_zeros(len(self), self.answers).scatter_add_(1, ids, weights)

    @cached_property
    def grids(self) -> Tensor:
        """pictures x h x w x channels."""
        values, affine = self.stored[0], self.affine
        if not affine:
            return values.to(self.references[1].dtype, copy=True)
        scale, offset = (part[:, None, None] for part in affine)
        grids = values.to(scale.dtype)
        return torch.addcmul(offset, grids, scale, out=grids)

    @cached_property
    def pooled(self) -> Pooled:
        planes = self.grids.permute(0, 3, 1, 2)
        peaks, means = (
            pool(planes, 2, ceil_mode=True).flatten(2).mT for pool in (F.max_pool2d, F.avg_pool2d)
        )
        return Pooled(peaks, means, self.grids.mean((1, 2)))

    def per_question(self, pictures: Tensor) -> Tensor:
        """`pictures[image_of]`, whose gradient adds up in the same order in every run."""
        return F.embedding(self.image_of, pictures.reshape(len(pictures), -1)).view(-1, *pictures.shape[1:])

    def weighted_sum(self, weights: Tensor, cells: Tensor) -> Tensor:
        """questions x glimpses x cells, and pictures x cells x channels, to questions x glimpses x channels."""
        return weights.type_as(cells) @ self.per_question(cells)
