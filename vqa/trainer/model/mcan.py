"""Deep modular co-attention (Yu et al. 2019), in its encoder-decoder form, with grid cells for regions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa import Batch, Output, Sizes


def mlp(width: int, inner: int, outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Dropout(dropout), nn.Linear(inner, outputs))


class Attend(nn.Module):
    """Multi-head attention of `x` to `y`, then a residual connection and LayerNorm."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.dropout, self.norm = heads, nn.Dropout(dropout), nn.LayerNorm(width)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (
            z.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for z in (self.query(x), self.key(y), self.value(y))
        )
        scores = q @ k.mT / q.shape[3] ** 0.5  # questions x heads x len(x) x len(y)
        scores = scores if mask is None else scores.masked_fill(~mask[:, None, None], -torch.inf)
        mixed = scores.softmax(3) @ v
        return self.norm(x + self.dropout(self.merge(mixed.transpose(1, 2).flatten(2))))


class Unit(nn.Module):
    """Self-attention (SA); if `guided`, attention to the words as well (SGA); then a feed-forward layer."""

    def __init__(self, width: int, heads: int, dropout: float, guided: bool) -> None:
        super().__init__()
        self.own = Attend(width, heads, dropout)
        self.guided = Attend(width, heads, dropout) if guided else None
        self.feed = nn.Sequential(mlp(width, 4 * width, width, dropout), nn.Dropout(dropout))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        x = self.guided(self.own(x, x), words, mask) if self.guided else self.own(x, x, mask)
        return self.norm(x + self.feed(x))


class Mcan(nn.Module):
    defaults = frozendict(learning_rate=1e-4, batch_size=64, weight_decay=0.0)
    static = True

    def __init__(
        self,
        sizes: Sizes,
        embedding: int = 300,
        width: int = 512,
        layers: int = 6,
        heads: int = 8,
        dropout: float = 0.1,
        pool: bool = False,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"model.width must be a multiple of model.heads, which is {heads}")
        self.pool = pool  # attend to the means of 2 x 2 cells, for a quarter of the work
        self.words = nn.Embedding(sizes.words, embedding)
        self.lstm = nn.LSTM(embedding, width, batch_first=True)
        self.cells = nn.Linear(sizes.channels, width)
        self.encoder = nn.ModuleList(Unit(width, heads, dropout, False) for _ in range(layers))
        self.decoder = nn.ModuleList(Unit(width, heads, dropout, True) for _ in range(layers))
        self.weigh_words, self.weigh_cells = (mlp(width, width, 1, dropout) for _ in range(2))
        self.from_words, self.from_cells = (nn.Linear(width, 2 * width) for _ in range(2))
        self.answer = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, sizes.answers))
        # At a chance of a half for each answer, the first steps would only learn to say no.
        nn.init.constant_(self.answer[1].get_parameter("bias"), -math.log(sizes.answers))

    def forward(self, batch: Batch) -> Output:
        y = self.lstm(self.words(batch.tokens))[0]  # questions x words x width
        x = batch.per_question(self.cells(batch.pooled.means if self.pool else batch.grids.flatten(1, 2)))
        for unit in self.encoder:
            y = unit(y, y, batch.mask)
        for unit in self.decoder:
            x = unit(x, y, batch.mask)
        on_words = self.weigh_words(y).mT.masked_fill(~batch.mask[:, None], -torch.inf).softmax(2)
        on_cells = self.weigh_cells(x).mT.softmax(2)  # questions x 1 x cells
        logits = self.answer(self.from_words(on_words @ y) + self.from_cells(on_cells @ x))[:, 0]
        # Binary cross-entropy, where a question's best answer scores 1. A question with no target costs nothing.
        best = batch.targets.amax(1, keepdim=True)
        costs = F.binary_cross_entropy_with_logits(logits, batch.targets / best.clamp(1e-9), reduction="none")
        return Output(logits, on_cells, (costs * (best > 0)).sum(1).mean())
