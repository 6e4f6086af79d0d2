"""What a model may return in place of bare logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from vqa.trainer.loader.batch import Texts

Choices = Sequence[Sequence[str] | None]
Distribution = tuple[list[str], Tensor]  # answers, and each question's probability for each


class Output(NamedTuple):
    logits: Tensor | None  # questions x answers
    attention: Tensor | None = None  # questions x glimpses x h x w
    loss: Tensor | None = None  # the mean over the questions, in place of cross-entropy
    search: Callable[[int, Choices], Distribution] | None = None  # finds the top answers, in place of logits
    score: Callable[[Texts], Tensor] | None = (
        None  # questions x n logits for any n answers, on the scale of `logits`
    )
