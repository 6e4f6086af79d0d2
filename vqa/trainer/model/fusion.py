"""Bilinear fusion of image and question (Eq. 10)."""

from typing import assert_never

import torch
from torch import Tensor, nn

from vqa.trainer.config import Config


class Mlb(nn.Module):
    """Low-rank bilinear pooling (Kim et al. 2017). Its output projection is the MLP's first layer."""

    def __init__(self, image: int, question: int, width: int) -> None:
        super().__init__()
        self.image = nn.Linear(image, width)
        self.question = nn.Linear(question, width)

    def forward(self, image: Tensor, question: Tensor) -> Tensor:
        return torch.tanh(self.image(image)) * torch.tanh(self.question(question))


class Mutan(nn.Module):
    """Tucker fusion (Ben-younes et al. 2017): each slice of the core is a sum of `rank` outer products."""

    def __init__(self, image: int, question: int, width: int, core: int, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.image = nn.Linear(image, core)
        self.question = nn.Linear(question, core)
        self.image_factors = nn.Linear(core, rank * width, bias=False)
        self.question_factors = nn.Linear(core, rank * width, bias=False)

    def forward(self, image: Tensor, question: Tensor) -> Tensor:
        left = self.image_factors(torch.tanh(self.image(image)))
        right = self.question_factors(torch.tanh(self.question(question)))
        return (left * right).unflatten(1, (self.rank, -1)).sum(1)


class QuestionOnly(nn.Module):
    """The blind baseline: MLB without its image factor."""

    def __init__(self, question: int, width: int) -> None:
        super().__init__()
        self.question = nn.Linear(question, width)

    def forward(self, image: None, question: Tensor) -> Tensor:
        return torch.tanh(self.question(question))


def fusion(image: int, question: int, config: Config) -> nn.Module:
    match config.fusion:
        case "mlb":
            return Mlb(image, question, config.fusion_width)
        case "mutan":
            return Mutan(image, question, config.fusion_width, config.mutan_width, config.mutan_rank)
    assert_never(config.fusion)
