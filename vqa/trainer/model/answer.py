"""The answer network (Eq. 11): a four-layer MLP, whose last layer is the classifier or starts the decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.model.layers import Dense, Dropout, norm

Choices = Sequence[Sequence[str] | None]


class HiddenLayers(nn.Module):
    """The MLP's first three layers."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.fusion_width
        self.layers = nn.ModuleList(Dense(width, width) for _ in range(3))
        self.norms = nn.ModuleList(norm(width, config.layer_norm) for _ in range(4))
        self.dropout = Dropout(config.dropout)
        # Residual branches start switched off, so that training begins with a shallow model.
        self.gains = nn.Parameter(torch.zeros(3)) if config.residual else None

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            y = torch.relu(layer(self.dropout(self.norms[index](x))))
            x = y if self.gains is None else x + self.gains[index] * y
        return self.dropout(self.norms[-1](x))


class Classifier(nn.Module):
    def __init__(self, width: int, answers: list[str]) -> None:
        super().__init__()
        self.answers = answers
        self.output = Dense(width, len(answers))

    def loss(self, hidden: Tensor, answers: Tensor, weights: Tensor) -> Tensor:
        """Cross-entropy against soft targets, summed over the questions."""
        return -(self.output(hidden).log_softmax(1, weights.dtype).gather(1, answers) * weights).sum()

    def distribution(self, hidden: Tensor, top: int, choices: Choices) -> tuple[list[str], Tensor]:
        """Answers, and each question's probability for each."""
        return self.answers, self.output(hidden).softmax(1)
