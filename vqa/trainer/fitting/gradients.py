"""A batch's loss and gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vqa.runtime.backends import Backend
from vqa.runtime.backends.graphs import GRAPH, Replay
from vqa.runtime.errors import VqaError
from vqa.runtime.user_code import blamed
from vqa.trainer.loader.batch import Batch
from vqa.trainer.loader.examples import Examples, Shape
from vqa.trainer.runs.calls import call, summed_loss


class Backpropagation:
    def __init__(self, model: nn.Module, backend: Backend, precision: str) -> None:
        self._model, self._backend = model, backend
        self._half = backend.training_half if precision == "auto" else None
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.shape: Shape | None = None
        self._replayed = Replay(self._differentiate, backend)

    def capture(self, examples: Examples, batches: Sequence[np.ndarray]) -> None:
        """Replay batches of one shape as a graph, if the model says that it does the same work for each."""
        static = "static" in vars(type(self._model)) and self._model.static is True  # a subclass may not be
        if batches and static and GRAPH.works(self._backend):
            self.shape = examples.shape_for(batches)

    def _differentiate(self, batch: Batch, count: Tensor) -> list[Tensor | None]:
        with self._backend.autocast(self._half):
            loss = summed_loss(call(self._model, batch), batch)
        with blamed(type(self._model).__name__):
            (loss / count).backward()
        return [loss.detach(), *(weight.grad for weight in self.weights)]

    def __call__(self, batch: Batch, count: int) -> Tensor:
        """The summed loss. Each weight's `grad`, which must be None, becomes that of the loss divided by `count`."""
        differentiate = self._replayed if Shape.of(batch) == self.shape else self._differentiate
        loss, *gradients = differentiate(batch, torch.full((), count, device=self._backend.device))
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = None if gradient is None else gradient.to_dense()
        return torch.as_tensor(loss)


def rehearse(model: nn.Module, spare: nn.Module, examples: Examples, precision: str) -> None:
    """Answer, which also settles any lazy layer; then take a step's gradient on the spare."""
    rows = np.array([0, 0, 0, -1, -1]) % len(examples)  # more questions than pictures, so that a mix-up shows
    with torch.no_grad():
        for count in (5, 1):
            call(model.eval(), examples.batch(rows[:count]))
    if odd := [k for k, v in model.state_dict().items() if not isinstance(v, Tensor) or v.is_complex()]:
        raise VqaError(f"{type(model).__name__}: a run holds only real tensors, and {odd[0]} is not one.")
    try:
        Backpropagation(spare.train(), examples.grids.backend, precision)(examples.batch(rows), len(rows))
    except VqaError as error:
        hint = "That was in a step. If it runs in plain PyTorch, try --plain or --set precision=fp32."
        raise VqaError(f"{error}\n{hint}") from error
