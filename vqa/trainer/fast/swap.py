"""Putting fast blocks into any model. Its weights, their names and its hooks stay as they are."""

from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional as F

from vqa.runtime import linear
from vqa.runtime.backends import Backend
from vqa.trainer.fast import dropout, gru
from vqa.trainer.model.recurrent import TokenGRU


def swap_in[Module: nn.Module](model: Module, backend: Backend) -> Module:
    """Move `model` to the device. A layer with a `forward` of its own is left alone."""
    product = linear.linear if linear.LINEAR.works(backend) else F.linear
    swaps: dict[object, Any] = {
        nn.Linear.forward: (linear.LINEAR, linear.linear_forward),
        nn.Dropout.forward: (dropout.DROPOUT, dropout.dropout_forward),
        nn.GRU.forward: (gru.GRU, partial(gru.forward, product)),
        TokenGRU.forward: (gru.GRU, partial(gru.token_forward, product)),
    }
    for layer in model.modules():
        block, forward = swaps.get(getattr(layer.forward, "__func__", None), (None, None))
        if block and block.works(backend):
            layer.forward = partial(forward, layer)
    return backend.place(model)
