"""The tuned ResNet: BatchNorm folded, channels last, ReLU and the residual add fused into the convolutions."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vqa.pipeline.architectures import RESNETS, STEM, Conv
from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block
from vqa.runtime.checkpoint import Misfit
from vqa.runtime.errors import some

_NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


def random_weights(backbone: str) -> dict[str, Tensor]:
    """One fixed draw, scaled so that activations stay near 1 at any depth, as trained ones do."""
    net = RESNETS[backbone]
    bits = np.random.PCG64(0)  # its raw stream is the same in every NumPy release
    branch_ends = {block.path[-1].name for block in net.blocks()}
    state = {}
    for conv in net.convs():
        draw = torch.from_numpy(bits.random_raw(math.prod(conv.shape) // 4).view(np.int16))
        state[f"{conv.name}.weight"] = draw.view(conv.shape) * (
            math.sqrt(6 / math.prod(conv.shape[1:])) / 2**15
        )
        state |= {f"{conv.norm}.{key}": torch.full((conv.outputs,), value) for key, value in _NORM.items()}
        if conv.name in branch_ends:
            state[f"{conv.norm}.weight"] /= math.sqrt(2 * len(branch_ends))
    return state


def require_fit(backbone: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights that the network uses."""
    expected: dict[str, tuple[int, ...]] = {}
    for conv in RESNETS[backbone].convs():
        expected |= {
            f"{conv.name}.weight": conv.shape,
            **{f"{conv.norm}.{k}": (conv.outputs,) for k in _NORM},
        }
    wrong = [key for key, shape in expected.items() if getattr(state.get(key), "shape", None) != shape]
    wrong += [k for k in state if k.startswith("layer") and k not in expected and "num_batches" not in k]
    if wrong:
        raise Misfit(f"see {some(wrong, 3)}")
    return {key: state[key] for key in expected}


class FoldedConv:
    """relu(norm(conv(x)) + residual) as one call. Exact: at inference, BatchNorm is affine."""

    def __init__(
        self,
        conv: Conv,
        state: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        library: str | None,
    ) -> None:
        gain, shift, mean, variance = (state[f"{conv.norm}.{key}"].float() for key in _NORM)
        gain = gain * (variance + 1e-5).rsqrt()
        weight = state[f"{conv.name}.weight"].float() * gain[:, None, None, None]
        self.weight = weight.to(device, dtype, memory_format=torch.channels_last)
        self.dtype, self.bias = dtype, (shift - mean * gain).to(device, dtype)
        self.stride, self.padding, self.groups = [conv.stride] * 2, [conv.kernel // 2] * 2, conv.groups
        self.kernel = self._plain
        if library == "oneDNN":
            # A rounded bias shifts every cell alike, so keep it in fp32 wherever oneDNN allows that.
            self.kernel, self.bias = self._onednn, shift - mean * gain
        elif library == "cuDNN" and conv is not STEM:  # cuDNN's fused 7x7 is slower than its plain one
            self.kernel = self._cudnn

    def __call__(self, x: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
        """May write its result over `residual`."""
        return self.kernel(x, residual, relu)

    def _plain(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, 1, self.groups)
        x = x if residual is None else x.add_(residual)
        return x.relu_() if relu else x

    def _cudnn(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        geometry = self.stride, self.padding, [1, 1], self.groups
        if not relu:
            return self._plain(x, residual, relu)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, residual, 1.0, self.bias, *geometry)

    def _onednn(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        ops, geometry = torch.ops.mkldnn, (self.padding, self.stride, [1, 1], self.groups)
        if not self.weight.is_mkldnn:  # packed once, for the first shape seen
            self.weight = ops._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
        if residual is None:
            return ops._convolution_pointwise(
                x, self.weight, self.bias, *geometry, "relu" if relu else "none", [], ""
            )
        return ops._convolution_pointwise_.binary(
            residual, x, self.weight, self.bias.to(self.dtype), *geometry, "add", None, "relu", [], ""
        )


def _trial(library: str, backend: Backend, fast: bool) -> list[Tensor]:
    """On small whole numbers, which the half types hold exactly too."""
    conv, results = Conv("conv", "norm", 8, 8, 3), []
    state = {f"norm.{key}": torch.full((8,), value) for key, value in _NORM.items()}
    state |= {"conv.weight": torch.randint(-1, 2, conv.shape), "norm.bias": torch.arange(8.0) - 4}
    for dtype in filter(None, (torch.float32, backend.inference_half)):
        x = torch.randint(-2, 3, (2, 8, 6, 6)).to(backend.device, dtype, memory_format=torch.channels_last)
        folded = FoldedConv(conv, state, backend.device, dtype, library if fast else None)
        results += [folded(x), folded(x, relu=False), folded(x, x.clone())]
    return results


CONVOLUTIONS = {Block(f"{name} convolution", partial(_trial, name)): name for name in ("oneDNN", "cuDNN")}


class FusedResNet:
    """Normalised pixels `n x 3 x size x size` to the last convolution's output."""

    def __init__(
        self, backbone: str, state: Mapping[str, Tensor], backend: Backend, dtype: torch.dtype
    ) -> None:
        library = next((name for block, name in CONVOLUTIONS.items() if block.works(backend)), None)
        folded = partial(FoldedConv, state=state, device=backend.device, library=library)
        # bfloat16 has too few digits for the stem and first block, whose filters cancel large inputs.
        early = torch.float32 if dtype == torch.bfloat16 else dtype
        self.stem = folded(STEM, dtype=early)
        self.blocks = []
        for index, block in enumerate(RESNETS[backbone].blocks()):
            kind = dtype if index else early
            path = [folded(conv, dtype=kind) for conv in block.path]
            self.blocks.append((path, block.shortcut and folded(block.shortcut, dtype=kind)))

    def __call__(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(x.to(self.stem.dtype)), 3, 2, 1)
        for path, shortcut in self.blocks:
            inner = x = x.to(path[0].dtype)
            for conv in path[:-1]:
                inner = conv(inner)
            x = path[-1](inner, shortcut(x, relu=False) if shortcut else x)
        return x
