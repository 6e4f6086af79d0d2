"""Calling a model, and saying what is wrong with it in its author's terms."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from vqa.runtime.backends import Backend
from vqa.runtime.errors import VqaError
from vqa.runtime.user_code import blamed
from vqa.trainer.loader.batch import Batch, Texts
from vqa.trainer.loader.lexicon import Lexicon
from vqa.trainer.model.output import Choices, Distribution, Output


def _described(value: object) -> str:
    return (
        f"{value.dtype} of shape {list(value.shape)}"
        if isinstance(value, Tensor)
        else f"a {type(value).__name__}"
    )


def _maps(attention: Tensor, grid: int) -> Tensor:
    """Glimpses may be left out, and cells may be in one row."""
    if attention.ndim == 2 or (attention.ndim == 3 and attention.shape[1] == attention.shape[2] != grid**2):
        attention = attention[:, None]
    if attention.ndim == 3 and (side := math.isqrt(attention.shape[2])) ** 2 == attention.shape[2]:
        attention = attention.unflatten(2, (side, side))
    return attention


def call(model: nn.Module, batch: Batch) -> Output:
    with blamed(name := type(model).__name__):
        returned = model(batch)
    logits, attention, loss, search, score = returned if isinstance(returned, Output) else Output(returned)
    shape, problem = [len(batch), batch.answers], None
    maps = _maps(attention, batch.stored[0].shape[1]) if isinstance(attention, Tensor) else None
    if not search and not (
        isinstance(logits, Tensor) and logits.is_floating_point() and list(logits.shape) == shape
    ):
        problem = (
            f"{_described(logits)}, where logits of questions x answers, {shape}, or a vqa.Output are needed"
        )
    elif attention is not None and (
        maps is None or maps.ndim != 4 or maps.shape[::2] != (len(batch), maps.shape[3])
    ):
        problem = f"{_described(attention)} as attention, which must be questions x glimpses x h x h"
    elif (loss is not None or logits is None) and not (isinstance(loss, Tensor) and loss.numel() == 1):
        problem = f"{_described(loss)} as its loss, which must be one number: the mean over the questions"
    if problem:
        raise VqaError(
            f"{name} returned {problem}. The batch had {len(batch)} questions about {len(batch.stored[0])} pictures."
        )
    return Output(logits, maps, loss, search, score)


def summed_loss(output: Output, batch: Batch) -> Tensor:
    """The model's own, or cross-entropy against the soft targets."""
    if output.loss is not None or output.logits is None:
        return len(batch) * torch.as_tensor(output.loss).float().sum()
    ids, weights = batch.references
    return -(output.logits.log_softmax(1, weights.dtype).gather(1, ids).where(weights > 0, 0) * weights).sum()


def _with_unseen(
    output: Output, lexicon: Lexicon, choices: Choices, backend: Backend
) -> tuple[list[str], Tensor]:
    """The answers and their logits. A choice outside the vocabulary counts for the questions that offer it."""
    answers, logits = lexicon.vocabulary.answers, torch.as_tensor(output.logits).float()
    if not (
        output.score
        and lexicon.shared
        and (new := lexicon.unseen(c for given in choices for c in given or ()))
    ):
        return answers, logits
    texts = Texts(*(part.to(backend.device) for part in lexicon.texts(new, backend)))
    with blamed("The model's `score`"):
        scores = output.score(texts)
    if not isinstance(scores, Tensor) or scores.shape != (len(logits), len(new)):
        raise VqaError(
            f"The model's `score` returned {_described(scores)}, where questions x texts, {[len(logits), len(new)]}, are needed."
        )
    columns, offered = {text: column for column, text in enumerate(new)}, np.zeros(scores.shape, bool)
    for row, given in zip(offered, choices, strict=True):
        row[[columns[text] for text in given or () if text in columns]] = True
    return answers + new, torch.cat([logits, scores.float().where(backend.upload(offered), -torch.inf)], 1)


def distribution(
    output: Output, lexicon: Lexicon, top: int, choices: Choices, backend: Backend
) -> Distribution:
    if output.search:
        return output.search(top, choices)
    answers, logits = _with_unseen(output, lexicon, choices, backend)
    if (probabilities := logits.softmax(1)).isnan().any():
        raise VqaError("The model's logits are not finite when it answers. Check its `forward` in eval mode.")
    return answers, probabilities
