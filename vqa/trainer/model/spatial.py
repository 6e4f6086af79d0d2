"""Spatial attention (Eq. 4)."""

import torch
from torch import Tensor, nn

from vqa.trainer.model.grid import Pooled
from vqa.trainer.model.layers import Dense, for_each


class SpatialAttention(nn.Module):
    def __init__(self, channels: int, question: int, width: int, glimpses: int, gain: float) -> None:
        super().__init__()
        self.gain = gain  # a fixed factor of W_P: above 1, attention sharpens sooner
        self.image = Dense(channels, width, bias=False)
        self.question = Dense(question, width)
        self.score = Dense(width, glimpses)

    def forward(self, grid: Pooled, question: Tensor, image_of: Tensor) -> Tensor:
        """questions x glimpses x windows: the attention on each window, to be shared evenly by its cells.

        That equals upsampling the scores and taking the softmax over all cells.
        """
        keys = for_each(self.image(grid.peaks), image_of)  # questions x windows x width
        scores = self.score(torch.tanh_(keys.add_(self.question(question)[:, None])))
        return (self.gain * scores.transpose(1, 2) + grid.cells.log()).softmax(2)
