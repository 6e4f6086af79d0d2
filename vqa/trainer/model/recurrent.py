"""A GRU over tokens."""

from typing import Literal

import torch
from torch import Tensor, nn

Pooling = Literal["last", "max"] | None


def gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """One step of nn.GRU, given both products. Gates are in the order reset, update, new."""
    sizes = [2 * state.shape[-1], state.shape[-1]]
    input_gates, input_new = from_input.split(sizes, -1)
    state_gates, state_new = from_state.split(sizes, -1)
    reset, update = torch.sigmoid(input_gates + state_gates).chunk(2, -1)
    return torch.lerp(torch.tanh(torch.addcmul(input_new, reset, state_new)), state, update)


class TokenGRU(nn.GRU):
    """Given the tokens as well as their embedding, a backend can skip padding and share common openings."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, batch_first=True)

    def forward(self, embedding: nn.Module, tokens: Tensor, pooling: Pooling = None) -> Tensor:  # type: ignore[override]
        """questions x words x width, where padding repeats a question's last state; or those pooled over the words."""
        states = super().forward(embedding(tokens))[0]
        read = ((torch.ones_like(tokens).cumsum(1) - 1) * (tokens != 0)).cummax(1).values  # the latest word
        states = states.take_along_dim(read[..., None], 1)
        return states.max(1).values if pooling == "max" else states[:, -1] if pooling else states
