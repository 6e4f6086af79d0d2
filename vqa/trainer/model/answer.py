"""The answer network (Eq. 11): a four-layer MLP, whose last layer is the classifier or starts the decoder."""

import torch
from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Batch
from vqa.trainer.model.output import Output


def norm(width: int, config: Config) -> nn.Module:
    return nn.LayerNorm(width) if config.layer_norm else nn.Identity()


class HiddenLayers(nn.Module):
    """The MLP's first three layers."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.fusion_width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.norms = nn.ModuleList(norm(width, config) for _ in range(4))
        self.dropout = nn.Dropout(config.dropout)
        # Residual branches start switched off, so that training begins with a shallow model.
        self.gains = nn.Parameter(torch.zeros(3)) if config.residual else None

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            y = torch.relu(layer(self.dropout(self.norms[index](x))))
            x = y if self.gains is None else x + self.gains[index] * y
        return self.dropout(self.norms[-1](x))


class Classifier(nn.Module):
    def __init__(self, width: int, answers: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, answers)

    def forward(self, hidden: Tensor, batch: Batch) -> Output:
        return Output(self.output(hidden))
