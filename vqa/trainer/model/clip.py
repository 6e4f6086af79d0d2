"""The paper's attention and fusion on frozen CLIP towers, with answers scored by their text.

Two experts each learn to answer alone, and their logits are averaged. Both compare an answer's text with the picture,
with the attended cells and with the question. To that, one adds the paper's fused vector, and the other only what
the question makes likely: it has too little freedom to learn the training pictures by heart.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa import Batch, Output, Sizes, Texts
from vqa.trainer.config import PRESETS, Config
from vqa.trainer.model.answer import HiddenLayers
from vqa.trainer.model.fusion import QuestionOnly, fusion
from vqa.trainer.model.mixing import Mixing
from vqa.trainer.model.question import SelfAttention

Ingredient = Literal["pooled", "aligned", "relations", "meaning", "own", "mentions", "frequency", "second"]
# Fixed factors on the terms of an answer's logit. Those of the picture and the cells make it zero-shot at the start.
PICTURE, CELLS, QUESTION, EVIDENCE, LEARNT, FREQUENCY = 8, 6, 10, 30, 0.6, 0.5


def zeros(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def standard(x: Tensor) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], eps=1e-8)


def centred(vectors: Tensor, mean: Tensor) -> Tensor:
    """Of unit vectors, what sets each apart in this data set, at a mean square length of 1 however alike they are."""
    return (vectors - mean) * (1.001 - mean.square().sum()).rsqrt()


class Pointer(nn.Module):
    """Where to look, from how well each window matches the question: there, or at an offset that the question sets."""

    SPAN = 7
    shifts: Tensor

    def __init__(self, asked: int, side: int, glimpses: int, relations: bool) -> None:
        super().__init__()
        self.there = zeros(asked, glimpses)
        self.offsets = zeros(asked, glimpses * self.SPAN**2) if relations else None
        # Along one axis: from a window, to a window, how much each of the SPAN offsets counts.
        apart = (torch.arange(side) - torch.arange(side)[:, None]) / max(1, side - 1)
        near = (apart[..., None] - torch.linspace(-1, 1, self.SPAN)).abs() * (self.SPAN - 1) / 2
        self.register_buffer("shifts", (1 - near).clamp(min=0), persistent=False)

    def forward(self, match: Tensor, question: Tensor) -> Tensor:
        """questions x 1 x windows, to scores of questions x glimpses x windows."""
        scores = (1 + 3 * self.there(question))[..., None] * match
        if self.offsets is None:
            return scores
        named = (2 * match[:, 0]).softmax(1).unflatten(1, (len(self.shifts), -1))
        around = torch.einsum("qyx,yva->qvax", named, self.shifts)
        around = torch.einsum("qvax,xub->qvuab", around, self.shifts).flatten(3).flatten(1, 2)
        return scores + 2 * self.offsets(question).unflatten(1, (-1, self.SPAN**2)) @ around.mT


class Clip(nn.Module):
    defaults = PRESETS["clip"]
    ignores = ("gru_width", "question_pooling", "word_dropout", "answer", "decoder_width", "init")
    static = True
    picture: Tensor
    cell: Tensor
    question: Tensor
    vectors: Tensor
    words: Tensor
    counts: Tensor

    def __init__(self, sizes: Sizes, config: Config, without: tuple[Ingredient, ...] = ()) -> None:
        super().__init__()
        if (shared := sizes.shared) is None:
            raise ValueError("it needs text_tower=true. For the paper's model, pass --config default")
        means = {"picture": shared.picture, "cell": shared.cell, "question": shared.question}
        for name, tensor in (means | shared.answers._asdict()).items():
            self.register_buffer(name, tensor, persistent=False)
        self.without, self.known = without, sizes.words
        asked, width, space = config.embedding_width, config.fusion_width, sizes.sentence
        self.read = nn.Linear(shared.state, asked)
        self.self_attention = SelfAttention(asked) if config.self_attention else None
        self.question_dropout = nn.Dropout(config.question_dropout)
        self.image_dropout = nn.Dropout(config.image_dropout or 0)
        self.mixing = None if config.question_only else Mixing(sizes, asked, config)
        self.pointer = Pointer(asked, (sizes.grid + 1) // 2, config.glimpses, self.has("relations"))
        self.fusion = (
            fusion(self.mixing.width + space, asked, config) if self.mixing else QuestionOnly(asked, width)
        )
        self.hidden = HiddenLayers(config)
        self.gates = zeros(asked, 4)
        self.fused, self.likely, self.evidence = nn.Linear(width, space), zeros(asked, space), zeros(2, space)
        self.own = zeros(width, sizes.answers)
        self.bias = nn.Parameter(torch.zeros(sizes.answers))

    def has(self, ingredient: Ingredient) -> bool:
        return ingredient not in self.without

    def ask(self, states: Tensor, mask: Tensor) -> Tensor:
        """The frozen word states, in place of the paper's GRU."""
        words = self.read(standard(states)).tanh()
        pooled = words.masked_fill(~mask[..., None], -1).max(1).values
        if self.self_attention:
            pooled = pooled + self.self_attention(words.where(mask[..., None], words[:, :1]), mask, "max")
        return self.question_dropout(standard(pooled))

    def frequency(self, counts: Tensor) -> Tensor:
        """A text that training never saw is scored only when it is offered, so it counts as a usual right answer."""
        usual = (self.counts * self.counts.clamp(min=1).log()).sum() / self.counts.sum()
        return counts.clamp(min=1).log().where(counts > 0, usual)

    def forward(self, batch: Batch) -> Output:
        assert batch.states is not None and batch.sentences is not None
        assert batch.vectors is not None and batch.aligned is not None
        question = self.ask(batch.states, batch.state_mask)
        meaning = F.normalize(batch.sentences - self.question)
        whole = batch.per_question(centred(F.normalize(batch.vectors), self.picture)) * self.has("pooled")
        near, seen, attention = torch.zeros_like(whole), None, None
        if self.mixing:
            match = standard(batch.weighted_sum(meaning[:, None], batch.aligned.mT)) * self.has("aligned")
            seen, attention = self.mixing(batch, question, self.pointer(match, question))
            if attention is not None and self.has("aligned"):
                near = centred(batch.weighted_sum(attention, batch.aligned).mean(1), self.cell)
            seen = self.image_dropout(torch.cat([standard(seen), standard(whole)], 1))
            attention = self.mixing.shown(attention)
        hidden = self.hidden(self.fusion(seen, question))

        # What the answer's text should be like: questions x experts x shared.
        gates = 0.3 * self.gates(question).float()[..., None]
        fits = torch.stack([(x * meaning).sum(1) for x in (whole, near)], 1)  # what a yes or a no rests on
        wanted = PICTURE * (1 + gates[:, 0]) * whole + CELLS * (1 + gates[:, 1]) * near
        wanted = wanted + QUESTION * gates[:, 2] * meaning + EVIDENCE * self.evidence(fits)
        wanted = wanted[:, None] + LEARNT * torch.stack([self.fused(hidden), self.likely(question)], 1)
        # A question's own words are seldom its answer, unless it offers them: "left or right?"
        mentioned = wanted.new_zeros(len(batch), self.known)
        mentioned.scatter_(1, batch.tokens, (batch.tokens > 1).type_as(wanted))
        mentioned = mentioned * (5 * gates[:, 3] - 1) * self.has("mentions")

        def score(texts: Texts) -> Tensor:
            """questions x experts x answers."""
            logits = (wanted @ F.normalize(texts.vectors - self.vectors.mean(0)).T).float() * self.has(
                "meaning"
            )
            logits = logits + F.embedding_bag(texts.words, mentioned.T, padding_idx=0).T[:, None]
            logits = logits + FREQUENCY * self.frequency(texts.counts) * self.has("frequency")
            return logits[:, : 1 + self.has("second")]

        logits = score(Texts(self.vectors, self.words, self.counts)) + self.bias
        logits[:, 0] += self.own(hidden) * self.has("own")
        loss = -(logits.log_softmax(2) * batch.targets[:, None]).sum(2).mean()
        return Output(logits.mean(1), attention, loss, score=lambda texts: score(texts).mean(1))
