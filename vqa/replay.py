"""CUDA graphs. A GPU runs a step's hundreds of small kernels faster than Python can launch them."""

import gc
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # from another pool than the streams that copy


def _on_device(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_cuda else []
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _on_device(part)]
    return _on_device(list(vars(value).values())) if is_dataclass(value) else []


class Replay[T]:
    """Calls `function` once, records its kernels on the second call, and from then on replays them.

    That is exact if only the contents of the arguments' device tensors differ between calls. Each call
    overwrites the second call's arguments, and the results of the call before it.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._warm = False
        self._recorded: tuple[torch.cuda.CUDAGraph, list[Tensor], T] | None = None

    def __call__(self, *arguments: Any) -> T:
        given = _on_device(arguments)
        if not given:
            return self._function(*arguments)
        if self._recorded is None:
            main, side = torch.cuda.current_stream(), _recording_stream(given[0].device)
            if not self._warm:  # libraries choose their kernels and take their workspaces
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    result = self._function(*arguments)
                side.synchronize()
                self._warm = True
                return result
            gc.collect()  # an old graph that is freed while recording would spoil the new one
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = self._function(*arguments)
            self._recorded = graph, given, result
        graph, inputs, result = self._recorded
        for recorded, new in zip(inputs, given, strict=True):
            assert recorded.shape == new.shape
            recorded.copy_(new)
        graph.replay()
        return result
