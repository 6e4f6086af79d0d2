"""The question encoder: embedding, GRU, and optionally self-attention (Eq. 9)."""

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from vqa.trainer.config import Config
from vqa.trainer.model.layers import Dense
from vqa.trainer.model.prefix_gru import PrefixTree, node_states
from vqa.trainer.text import PADDING, UNKNOWN


class SelfAttention(nn.Module):
    """Eq. 9 with Q = K = the GRU's states and V a linear map of them, averaged over the real words."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = Dense(width, width, bias=False)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        scores = states @ states.transpose(1, 2) / states.shape[2] ** 0.5  # questions x words x words
        weights = scores.masked_fill(~real[:, None], -torch.inf).softmax(2)
        average = (real / real.sum(1, keepdim=True)).to(weights.dtype)[:, None]
        return self.value((average @ weights @ states)[:, 0])  # V is linear, so it can come last


class QuestionEncoder(nn.Module):
    def __init__(self, config: Config, words: int) -> None:
        super().__init__()
        self.word_dropout = config.word_dropout
        self.embedding = nn.Embedding(words, config.embedding_width)
        self.gru = nn.GRU(config.embedding_width, config.gru_width, batch_first=True)
        self.attention = SelfAttention(config.gru_width) if config.self_attention else None

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` is questions x words, padded, and on the CPU wherever the model is."""
        real = tokens != PADDING
        if self.training and self.word_dropout:
            tokens = tokens.masked_fill(real & (torch.rand(tokens.shape) < self.word_dropout), UNKNOWN)
        states = (self.by_prefix if self.embedding.weight.is_cpu else self.packed)(tokens)
        if self.attention is None:
            return states[:, -1]
        return self.attention(states, real[:, : states.shape[1]].to(states.device, non_blocking=True))

    def by_prefix(self, tokens: Tensor) -> Tensor:
        """Each question's last state; or all of its states, if self-attention needs them."""
        tree = PrefixTree.of(tokens[:, : (tokens != PADDING).sum(1).max()].numpy())
        nodes = tree.node_at if self.attention else tree.node_at[:, -1:]
        states = node_states(self.gru, self.embedding(tree.words), tree)
        return states.index_select(0, nodes.flatten()).unflatten(0, nodes.shape)

    def packed(self, tokens: Tensor) -> Tensor:
        """The same through nn.GRU, whose cuDNN kernel is the faster on a GPU."""
        embedded = self.embedding(tokens.to(self.embedding.weight.device, non_blocking=True))
        lengths = (tokens != PADDING).sum(1)
        # Under autocast cuDNN would run in float16, whose gradients underflow without a loss scale.
        with torch.autocast(embedded.device.type, enabled=False):
            states, last = self.gru(rnn.pack_padded_sequence(embedded, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(states, True)[0] if self.attention else last[0, :, None]
