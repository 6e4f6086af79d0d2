"""Channel attention (Eq. 5 to 7)."""

import torch
from torch import Tensor, nn


class ChannelAttention(nn.Module):
    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        self.convolution = nn.Linear(channels, channels, bias=False)
        self.squeeze = nn.Linear(channels, max(1, channels // reduction), bias=False)
        self.excite = nn.Linear(self.squeeze.out_features, channels, bias=False)

    def forward(self, mean: Tensor) -> Tensor:
        """images x channels. The 1x1 convolution (Eq. 5) is linear, so it may follow the mean (Eq. 6)."""
        return torch.sigmoid(self.excite(torch.relu(self.squeeze(self.convolution(mean)))))
