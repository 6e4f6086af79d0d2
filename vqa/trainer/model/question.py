"""The question encoder: embedding, GRU, and optionally self-attention (Eq. 9)."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.trainer.config import Config
from vqa.trainer.model.gru import node_states
from vqa.trainer.model.layers import Dense
from vqa.trainer.model.nodes import ALL, Nodes, by_prefix
from vqa.trainer.text import PADDING, UNKNOWN

EMBEDDING_DEVIATION = 0.3


class SelfAttention(nn.Module):
    """Eq. 9, with Q = K = the GRU's states and V a linear map of them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = Dense(width, width, bias=False)

    def forward(self, states: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
        """The outputs at the `wanted` places in the flattened questions x words."""
        scores = states @ states.transpose(1, 2) / states.shape[2] ** 0.5  # questions x words x words
        weights = scores.masked_fill(~real[:, None], -torch.inf).softmax(2)
        return self.value(
            (weights @ states).flatten(0, 1).index_select(0, wanted)
        )  # V is linear: it can wait


class QuestionEncoder(nn.Module):
    def __init__(self, config: Config, words: int) -> None:
        super().__init__()
        self.word_dropout, self.pooling = config.word_dropout, config.question_pooling
        self.embedding = nn.Embedding(words, config.embedding_width)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_DEVIATION)
        self.gru = nn.GRU(config.embedding_width, config.gru_width, batch_first=True)
        self.attention = SelfAttention(config.gru_width) if config.self_attention else None

    def _drop_words(self, words: Tensor) -> Tensor:
        if not (self.training and self.word_dropout):
            return words
        dropped = torch.rand(words.shape, device=words.device) < self.word_dropout
        return words.masked_fill(dropped & (words != PADDING), UNKNOWN)

    def forward(self, asked: Tensor | Nodes) -> Tensor:
        """`asked` is padded word ids (questions x words) on a CPU, or nodes that share no words."""
        if isinstance(asked, Nodes):
            nodes = replace(asked, words=self._drop_words(asked.words))
        else:
            nodes = by_prefix(self._drop_words(asked[:, : (asked != PADDING).sum(1).max()]).numpy())
        states, row_at = node_states(self.gru, self.embedding(nodes.words), nodes), nodes.node_at
        kept = ALL if self.pooling == "max" else slice(-1, None)
        pooled = row_at[:, kept]
        if self.attention:
            real = F.pad(row_at.diff() > 0, (1, 0), value=True)
            # Each word's place in the flattened questions x words; for padding, that of the last word.
            places = torch.arange(real.numel(), device=real.device).view_as(real)
            wanted = (places * real).cummax(1).values[:, kept]
            if wanted.is_cpu:
                wanted, pooled = wanted.unique(return_inverse=True)
            else:  # repeats stay, so that shapes do not depend on the words
                pooled = places.flatten()[: wanted.numel()].view(wanted.shape)
            states = self.attention(_rows(states, row_at), real, wanted.flatten())
        # Find each maximum first, so that only the winners take part in the backward pass.
        with torch.no_grad():
            winners = pooled.gather(1, _rows(states, pooled).max(1).indices)
        return states.gather(0, winners)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)
