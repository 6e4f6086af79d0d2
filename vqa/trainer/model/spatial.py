"""Spatial attention (Eq. 4), on the grid pooled by 2 (Eq. 3)."""

import torch
from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Batch, Sizes


class SpatialAttention(nn.Module):
    window_of: Tensor
    cells: Tensor

    def __init__(self, sizes: Sizes, question: int, config: Config) -> None:
        super().__init__()
        self.gain = config.attention_gain  # a fixed factor of W_P: above 1, attention sharpens sooner
        self.image = nn.Linear(sizes.channels, config.attention_width, bias=False)
        self.question = nn.Linear(question, config.attention_width)
        self.score = nn.Linear(config.attention_width, config.glimpses)
        half = torch.arange(sizes.grid) // 2
        self.register_buffer("window_of", half[:, None] * (half[-1] + 1) + half, persistent=False)  # h x w
        self.register_buffer("cells", self.window_of.flatten().bincount().float(), persistent=False)

    def forward(self, batch: Batch, scale: Tensor, question: Tensor, prior: Tensor | float = 0) -> Tensor:
        """questions x glimpses x windows: the attention on each window, to be shared evenly by its cells.

        That equals upsampling the scores and taking the softmax over all cells. `prior` is added to the scores.
        """
        keys = self.image(batch.pooled.peaks)  # once a picture
        keys = batch.per_question(keys * scale[:, None].type_as(keys))  # questions x windows x width
        scores = self.score(torch.tanh_(keys + self.question(question)[:, None]))
        return (self.gain * scores.mT + (prior + self.cells.log())).softmax(2)

    def on_cells(self, attention: Tensor) -> Tensor:
        return (attention / self.cells)[..., self.window_of]
