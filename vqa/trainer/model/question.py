"""The question encoder: embedding, GRU, and optionally self-attention (Eq. 9)."""

import torch
from torch import Tensor, nn

from vqa.data.words.vocabularies import UNKNOWN
from vqa.trainer.config import Config
from vqa.trainer.model.recurrent import Pooling, TokenGRU

EMBEDDING_DEVIATION = 0.3


class SelfAttention(nn.Module):
    """Eq. 9, with Q = K = the GRU's states and V a linear map of them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, width, bias=False)

    def forward(self, states: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
        queries = states if pooling == "max" else states[:, -1:]
        scores = queries @ states.mT / states.shape[2] ** 0.5  # questions x queries x words
        mixed = scores.masked_fill(~mask[:, None], -torch.inf).softmax(2) @ states
        return self.value(mixed).max(1).values  # V is linear, so it can wait


class QuestionEncoder(nn.Module):
    def __init__(self, config: Config, words: int) -> None:
        super().__init__()
        self.word_dropout, self.pooling = config.word_dropout, config.question_pooling
        self.embedding = nn.Embedding(words, config.embedding_width)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_DEVIATION)
        self.gru = TokenGRU(config.embedding_width, config.gru_width)
        self.attention = SelfAttention(config.gru_width) if config.self_attention else None

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        if self.training and self.word_dropout:
            tokens = tokens.masked_fill(mask & (torch.rand_like(tokens.float()) < self.word_dropout), UNKNOWN)
        if self.attention:
            return self.attention(self.gru(self.embedding, tokens), mask, self.pooling)
        return self.gru(self.embedding, tokens, self.pooling)
