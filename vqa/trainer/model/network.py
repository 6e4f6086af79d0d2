"""The whole model (the paper's Fig. 4)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.model.answer import Classifier, HiddenLayers
from vqa.trainer.model.decoder import Decoder
from vqa.trainer.model.fusion import Mlb, Mutan, QuestionOnly
from vqa.trainer.model.grid import Pooled, pool
from vqa.trainer.model.layers import Dropout, norm
from vqa.trainer.model.mixing import Mixing, Seating
from vqa.trainer.model.nodes import Nodes, by_length
from vqa.trainer.model.question import QuestionEncoder
from vqa.transfer import upload


@dataclass(frozen=True)
class Inputs:
    grids: list[Tensor] | Pooled  # of the distinct images: as the store has them, or pooled already
    seating: Seating
    asked: Tensor | Nodes  # word ids or their nodes, or sentence vectors

    @staticmethod
    def of(
        grids: list[Tensor] | Pooled,
        image_of: np.ndarray,
        asked: np.ndarray,
        device: torch.device,
        level_sizes: np.ndarray | None = None,
    ) -> Inputs:
        seating = Seating.of(image_of, device)
        if asked.dtype.kind == "f" or (device.type == "cpu" and level_sizes is None):
            return Inputs(grids, seating, upload(asked, device))
        return Inputs(grids, seating, by_length(asked, device, level_sizes))


class Network(nn.Module):
    def __init__(self, config: Config, channels: int, words: int, answers: list[str]) -> None:
        super().__init__()
        asked, width = (
            config.embedding_width if config.sentence_encoder else config.gru_width,
            config.fusion_width,
        )
        self.question = nn.Identity() if config.sentence_encoder else QuestionEncoder(config, words)
        self.question_norm = norm(asked, config.layer_norm)
        self.question_dropout = Dropout(config.question_dropout)
        self.image_dropout = Dropout(config.image_dropout or 0)
        self.mixing = None if config.question_only else Mixing(config, channels, asked)
        self.fusion: nn.Module = QuestionOnly(asked, width)
        if self.mixing:
            self.image_norm = norm(self.mixing.width, config.layer_norm)
            self.fusion = (
                Mlb(self.mixing.width, asked, width)
                if config.fusion == "mlb"
                else Mutan(self.mixing.width, asked, width, config.mutan_width, config.mutan_rank)
            )
        self.hidden = HiddenLayers(config)
        self.head = (
            Classifier(width, answers)
            if config.answer == "classifier"
            else Decoder(width, config.decoder_width, answers)
        )

    def he_initialise(self) -> None:
        """Eq. 1, on every dense layer."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """What the head answers from (questions x fusion width), and the spatial attention."""
        question = self.question_dropout(self.question_norm(self.question(inputs.asked)))
        seen = attention = None
        if self.mixing:
            device = question.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else question.dtype
            grid = inputs.grids if isinstance(inputs.grids, Pooled) else pool(inputs.grids, dtype)
            seen, attention = self.mixing(grid, question, inputs.seating)
            seen = self.image_dropout(self.image_norm(seen))
        return self.hidden(self.fusion(seen, question)), attention
