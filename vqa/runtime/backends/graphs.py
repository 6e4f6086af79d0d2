"""CUDA graphs. A GPU runs a step's hundreds of small kernels faster than Python can launch them."""

import gc
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block, first_line, step_aside
from vqa.runtime.errors import out_of_memory


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # from another pool than the streams that copy


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    if is_dataclass(value):
        return _tensors([getattr(value, field.name) for field in fields(value)])
    return [value] if isinstance(value, Tensor) else []


class Replay[T]:
    """Calls `function` once, records its kernels on the second call, and from then on replays them.

    That is exact if only the contents of the arguments' tensors differ between calls. Each call
    overwrites the second call's arguments, and the results of the call before it.
    """

    def __init__(self, function: Callable[..., T], backend: Backend) -> None:
        self._function, self._device = function, backend.device
        self._warm = self._failed = False
        self._recorded: tuple[torch.cuda.CUDAGraph, list[Tensor], T] | None = None

    def __call__(self, *arguments: Any) -> T:
        if not self._warm:  # libraries choose their kernels and take their workspaces
            side = _recording_stream(self._device)
            side.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(side):
                result = self._function(*arguments)
            side.synchronize()
            self._warm = True
            return result
        if not (self._recorded or self._failed):
            self._record(arguments)
        if not self._recorded:
            return self._function(*arguments)
        graph, inputs, result = self._recorded
        for recorded, new in zip(inputs, _tensors(arguments), strict=True):
            assert recorded.shape == new.shape
            if recorded.data_ptr() != new.data_ptr():
                recorded.copy_(new)
        graph.replay()
        return result

    def _record(self, arguments: tuple[Any, ...]) -> None:
        gc.collect()  # an old graph that is freed while recording would spoil the new one
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        try:
            with torch.cuda.graph(
                graph, stream=_recording_stream(self._device), capture_error_mode="thread_local"
            ):
                result = self._function(*arguments)
            self._recorded = graph, _tensors(arguments), result
        except Exception as error:
            torch.cuda.set_stream(main)  # a capture that fails leaves its stream current
            if out_of_memory(error):
                raise
            self._failed = True
            step_aside(GRAPH.name, first_line(error))


def _trial(backend: Backend, fast: bool) -> list[Tensor]:
    def function(x: Tensor) -> Tensor:
        return (x @ x).tanh()

    call = Replay(function, backend) if fast else function
    return [call(x.to(backend.device)).clone() for x in torch.randn(3, 8, 8)]


GRAPH = Block("graph", _trial)
