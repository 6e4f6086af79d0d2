"""Stand-ins for CUDA's driver, streams and graphs, so that the CUDA backend's own code runs on a CPU."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vqa.runtime import backends, blocks
from vqa.runtime.backends import cuda, graphs

CACHES = (backends.fault, blocks._proven, cuda._side_stream, cuda._warn_once, graphs._recording_stream)
ON_THE_HOST = ("_local_scalar_dense", "nonzero", "lift_fresh", "_unique2", "equal")


class Graph(TorchDispatchMode):
    """Like a real graph, it repeats the recorded operations on the same memory, and cannot involve the host."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.partition(".")[0] in ON_THE_HOST:
            raise RuntimeError(f"{function} is not permitted when stream is capturing")
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if torch.Tag.inplace_view not in function.tags:
            self.calls.append(
                (
                    function,
                    given,
                    tree_map_only(torch.Tensor, torch.Tensor.detach, result),
                    torch.is_grad_enabled(),
                )
            )
        return result

    def replay(self):
        Graph.replays += 1
        for function, (args, kwargs), recorded, grad_enabled in self.calls:
            with torch.set_grad_enabled(grad_enabled):  # oneDNN's LSTM keeps a workspace only then
                results = function(*tree_map_only(torch.Tensor, torch.Tensor.detach, args), **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new.data)


@contextmanager
def capture(graph, **_):
    with torch.random.fork_rng([]), graph:  # a capture draws no random numbers
        yield


@contextmanager
def machine(cards=2, free=80e9):
    """A thread that touches the device before it has chosen its card fails."""
    chosen, stream, empty = threading.local(), mock.Mock(), torch.empty

    def device(backend):
        assert getattr(chosen, "card", None) == backend.index, "this thread would open a context on card 0"
        return torch.device("cpu")

    def convolve(x, weight, residual, _, bias, *geometry):
        return (F.conv2d(x, weight, bias, *geometry) + residual).relu()

    driver = {
        "device_count": lambda: cards,
        "set_device": lambda index: setattr(chosen, "card", index),
        "get_device_properties": lambda _: SimpleNamespace(
            name="Pretend", total_memory=80e9, major=9, minor=0
        ),
        "mem_get_info": lambda _: (free, 80e9),
        "is_bf16_supported": lambda **_: True,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": capture,
        **dict.fromkeys(["Stream", "Event", "current_stream", "default_stream"], lambda *_, **__: stream),
        **dict.fromkeys(["set_stream", "manual_seed", "empty_cache"], lambda *_: None),
    }
    with (
        mock.patch.multiple(torch.cuda, **driver),
        mock.patch.multiple(torch.version, cuda="13.2", hip=None),
        mock.patch.multiple(torch.Tensor, pin_memory=lambda x: x.clone(), record_stream=lambda *_: None),
        mock.patch.multiple(
            torch,
            empty=lambda *size, pin_memory=False, **options: empty(*size, **options),
            cudnn_convolution_relu=lambda x, weight, *rest: convolve(x, weight, 0, 1, *rest),
            cudnn_convolution_add_relu=convolve,
        ),
        mock.patch.multiple(cuda.Cuda, has_driver=staticmethod(lambda: True), device=property(device)),
        mock.patch.object(cuda.Rocm, "has_driver", staticmethod(lambda: False)),
        mock.patch.dict("os.environ") as environment,
    ):
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        try:
            for cache in CACHES:
                cache.cache_clear()
            Graph.replays = 0
            yield
        finally:
            for cache in CACHES:
                cache.cache_clear()
