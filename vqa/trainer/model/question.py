"""The question encoder: embedding, GRU, and optionally self-attention (Eq. 9)."""

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from vqa.trainer.config import Config
from vqa.trainer.model.layers import Dense
from vqa.trainer.model.prefix_gru import PrefixTree, node_states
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

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` is questions x words, padded, and on the CPU wherever the model is."""
        device, lengths = self.embedding.weight.device, (tokens != PADDING).sum(1)
        tokens = tokens[:, : lengths.max()]
        real = tokens != PADDING
        if self.training and self.word_dropout:
            tokens = tokens.masked_fill(real & (torch.rand(tokens.shape) < self.word_dropout), UNKNOWN)
        states, row_at = (self.by_prefix if device.type == "cpu" else self.packed)(tokens)

        def rows(table: Tensor, index: Tensor) -> Tensor:
            return table.index_select(0, index.flatten().to(device, non_blocking=True)).unflatten(
                0, index.shape
            )

        pooled = row_at if self.pooling == "max" else row_at[:, -1:]
        if self.attention:
            places = _places(tokens) if self.pooling == "max" else _places(tokens)[:, -1:]
            wanted, pooled = places.unique(return_inverse=True)
            on_device = (part.to(device, non_blocking=True) for part in (real, wanted))
            states = self.attention(rows(states, row_at), *on_device)
        with (
            torch.no_grad()
        ):  # find each maximum first, so that only the winners take part in the backward pass
            pooled = pooled.to(device, non_blocking=True)
            winners = pooled.gather(1, rows(states, pooled).max(1).indices)
        return states.gather(0, winners)

    def by_prefix(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The GRU's states, and for each word the row that holds its state. Padding repeats the last one."""
        tree = PrefixTree.of(tokens.numpy())
        return node_states(self.gru, self.embedding(tree.words), tree), tree.node_at

    def packed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The same through nn.GRU, whose cuDNN kernel suits a GPU."""
        embedded = self.embedding(tokens.to(self.embedding.weight.device, non_blocking=True))
        lengths = (tokens != PADDING).sum(1)
        # Under autocast cuDNN would run in float16, whose gradients underflow without a loss scale.
        with torch.autocast(embedded.device.type, enabled=False):
            states = self.gru(rnn.pack_padded_sequence(embedded, lengths, True, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(states, True)[0].flatten(0, 1), _places(tokens)


def _places(tokens: Tensor) -> Tensor:
    """Each word's place in the flattened `tokens`; for padding, that of the question's last word."""
    return (torch.arange(tokens.numel()).view_as(tokens) * (tokens != PADDING)).cummax(1).values
