"""Copies to and from a GPU that overlap its work. On a CPU they are no copies at all."""

import torch
from torch import Tensor


class Lane:
    """A side stream for one helper thread. Its calls block that thread alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, tensor: Tensor) -> Tensor:
        if self.stream is None:
            return tensor
        with torch.cuda.stream(self.stream):
            moved = tensor.pin_memory().to(self.device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream(self.device))  # where it will be used
        self.stream.synchronize()
        return moved

    def download(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.stream is None:
            return tensors
        self.stream.wait_stream(torch.cuda.default_stream(self.device))
        with torch.cuda.stream(self.stream):
            moved = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
        self.stream.synchronize()
        return moved
