"""Show, Ask, Attend, and Answer (Kazemi and Elqursh 2017)."""

import torch
from torch import nn
from torch.nn import functional as F

from vqa import Batch, Output, Sizes


class Saaa(nn.Module):
    defaults = frozendict(learning_rate=1e-3, batch_size=128, weight_decay=0.0)
    static = True

    def __init__(
        self,
        sizes: Sizes,
        embedding: int = 300,
        width: int = 1024,
        attention: int = 512,
        glimpses: int = 2,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(sizes.words, embedding)
        self.lstm = nn.LSTM(embedding, width, batch_first=True)
        # A 1 x 1 convolution of [cell; question] is the sum of one product for each.
        self.from_cell = nn.Linear(sizes.channels, attention, bias=False)
        self.from_question = nn.Linear(width, attention)
        self.score = nn.Linear(attention, glimpses)
        self.hidden = nn.Linear(glimpses * sizes.channels + width, width)
        self.answer = nn.Linear(width, sizes.answers)
        self.dropout = nn.Dropout(dropout)  # before every layer
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(self, batch: Batch) -> Output:
        states = self.lstm(self.dropout(torch.tanh(self.words(batch.tokens))))[0]
        question = states.take_along_dim(batch.mask.sum(1)[:, None, None] - 1, 1)[:, 0]  # at the last word
        cells = F.normalize(batch.grids.flatten(1, 2), dim=2)  # pictures x cells x channels
        keys = batch.per_question(self.from_cell(self.dropout(cells)))  # questions x cells x attention
        mixed = keys + self.from_question(self.dropout(question))[:, None]
        attention = self.score(self.dropout(mixed.relu_())).mT.softmax(2)  # questions x glimpses x cells
        joined = torch.cat([batch.weighted_sum(attention, cells).flatten(1), question], 1)
        return Output(self.answer(self.dropout(self.hidden(self.dropout(joined)).relu())), attention)
