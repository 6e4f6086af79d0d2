"""The GRU decoder of Eq. 11, which spells an answer word by word."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from vqa.trainer.loader.batch import Batch
from vqa.trainer.model.output import Choices, Distribution, Output
from vqa.trainer.model.recurrent import gru_cell

END = 0  # also what the decoder reads first
EMBEDDING_WIDTH = 128


class Decoder(nn.Module):
    spellings: Tensor

    def __init__(self, inputs: int, width: int, answers: list[str]) -> None:
        super().__init__()
        self.words = ["", *sorted({word for answer in answers for word in answer.split()})]
        self.ids = {word.casefold(): index for index, word in enumerate(self.words)}
        self.ids |= {word: index for index, word in enumerate(self.words)}
        self.register_buffer("spellings", torch.tensor(self._spell(answers)), persistent=False)
        self.longest = max(len(answer.split()) for answer in answers)
        self.start = nn.Linear(inputs, width)
        self.embedding = nn.Embedding(len(self.words), EMBEDDING_WIDTH)
        self.from_input = nn.Linear(EMBEDDING_WIDTH, 3 * width)
        self.from_state = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, len(self.words))

    def _spell(self, answers: Sequence[str]) -> list[list[int]]:
        """Word ids, filled up with END. A word that the decoder does not have is -1."""
        spelt = [[self.ids.get(w, self.ids.get(w.casefold(), -1)) for w in a.split()] for a in answers]
        width = 1 + max(map(len, spelt))
        return [words + [END] * (width - len(words)) for words in spelt]

    def step(self, word: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and the log-probabilities of the next word."""
        state = gru_cell(self.from_input(self.embedding(word)), self.from_state(state), state)
        return state, self.output(state).type_as(self.output.weight).log_softmax(1)

    def _begin(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.step(self.spellings.new_full((len(hidden),), END), torch.tanh(self.start(hidden)))

    def likelihood(self, hidden: Tensor, question: Tensor, spelt: Tensor) -> Tensor:
        """The log-probability that each `question` gets the answer in the same row of `spelt`."""
        state, log_probabilities = self._begin(hidden)
        total = log_probabilities.new_zeros(len(spelt))
        live, source = (
            torch.where(question >= 0)[0],
            question,
        )  # the answers not yet ended, and their rows of `state`
        for column in spelt.T:
            word = column[live]
            total = total.index_add(
                0, live, log_probabilities.flatten().index_select(0, source * len(self.words) + word)
            )
            if not (going := word != END).any():
                break
            state, log_probabilities = self.step(word[going], state.index_select(0, source[going]))
            live, source = live[going], going.cumsum(0)[going] - 1
        return total

    def forward(self, hidden: Tensor, batch: Batch) -> Output:
        """The classifier's loss, with an answer's probability the product of its words'."""
        question, answer = batch.targets.nonzero().T
        loss = -self.likelihood(hidden, question, self.spellings[answer]) * batch.targets[question, answer]
        return Output(None, loss=loss.sum() / len(batch), search=partial(self.distribution, hidden))

    def search(self, hidden: Tensor, beam: int) -> list[dict[str, float]]:
        """Beam search: each question's likeliest answers, with their probabilities."""
        count, size = len(hidden), len(self.words)
        state, log_probabilities = self._begin(hidden)
        log_probabilities[:, END] = -torch.inf  # no answer is empty
        scores, said = log_probabilities.topk(min(beam, size - 1))
        said = said[..., None]  # questions x kept x words so far
        state = state.repeat_interleave(scores.shape[1], 0)
        for length in range(1, self.longest + 1):
            kept = scores.shape[1]
            going = (said[..., -1] != END).flatten()
            if not going.any():
                break
            following = scores.new_full((count * kept, size), -torch.inf)
            following[:, END] = 0  # an ended answer stays as it is
            state[going], following[going] = self.step(said[..., -1].flatten()[going], state[going])
            if length == self.longest:
                following[:, END + 1 :] = -torch.inf
            scores, best = (scores.view(-1, 1) + following).view(count, -1).topk(min(beam, kept * size))
            source = (best // size + kept * best.new_tensor(range(count))[:, None]).flatten()
            said = torch.cat(
                [said.flatten(0, 1)[source].unflatten(0, best.shape), (best % size)[..., None]], 2
            )
            state = state[source]
        return [
            {
                " ".join(self.words[w] for w in words if w != END): p
                for words, p in zip(*found, strict=True)
                if p
            }
            for found in zip(said.tolist(), scores.exp().tolist(), strict=True)
        ]

    def distribution(self, hidden: Tensor, top: int, choices: Choices) -> Distribution:
        """The answers that the search finds, or the choices given, and each question's probability for each."""
        found = self.search(hidden, max(5, top)) if not all(choices) else [{} for _ in choices]
        if pairs := [(row, choice) for row, given in enumerate(choices) for choice in sorted(given or ())]:
            rows, texts = zip(*pairs, strict=True)
            spelt = self.spellings.new_tensor(self._spell(texts))
            scores = self.likelihood(hidden, spelt.new_tensor(rows), spelt.clip(0)).exp() * (
                spelt.amin(1) >= 0
            )
            for (row, choice), score in zip(pairs, scores.tolist(), strict=True):
                found[row][choice] = score
        columns = {answer: n for n, answer in enumerate(dict.fromkeys(a for row in found for a in row))}
        probabilities = torch.zeros(len(found), len(columns))
        for out, row_found in zip(probabilities, found, strict=True):
            out[[columns[answer] for answer in row_found]] = torch.tensor(list(row_found.values()))
        return list(columns), probabilities
