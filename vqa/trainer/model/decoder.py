"""The GRU decoder of Eq. 11, which spells an answer word by word."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vqa.trainer.model.answer import Choices
from vqa.trainer.model.gru import gru_cell
from vqa.trainer.model.layers import Dense
from vqa.trainer.text import Ragged

END = 0  # also what the decoder reads first
EMBEDDING_WIDTH = 128


class Decoder(nn.Module):
    def __init__(self, inputs: int, width: int, answers: list[str]) -> None:
        super().__init__()
        self.words = ["", *sorted({word for answer in answers for word in answer.split()})]
        self.ids = {word.casefold(): index for index, word in enumerate(self.words)}
        self.ids |= {word: index for index, word in enumerate(self.words)}
        self.spellings = self._spell(answers)
        self.longest = max(len(answer.split()) for answer in answers)
        self.start = Dense(inputs, width)
        self.embedding = nn.Embedding(len(self.words), EMBEDDING_WIDTH)
        self.from_input = Dense(EMBEDDING_WIDTH, 3 * width)
        self.from_state = Dense(width, 3 * width)
        self.output = Dense(width, len(self.words))

    def _spell(self, answers: Sequence[str]) -> Ragged:
        """Word ids, with -1 for a word that the decoder does not have."""
        ids = self.ids
        return Ragged.of(
            [[ids.get(w, ids.get(w.casefold(), -1)) for w in answer.split()] for answer in answers]
        )

    def step(self, word: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and the log-probabilities of the next word."""
        state = gru_cell(self.from_input(self.embedding(word)), self.from_state(state), state)
        return state, self.output(state).log_softmax(1, self.output.weight.dtype)

    def _begin(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.step(
            hidden.new_full((len(hidden),), END, dtype=torch.long), torch.tanh(self.start(hidden))
        )

    def likelihood(self, hidden: Tensor, question: np.ndarray, spelt: np.ndarray) -> Tensor:
        """The log-probability that each `question` gets the answer in the same row of `spelt`."""

        def placed(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(hidden.device)

        spelt = np.pad(spelt, ((0, 0), (0, 1)), constant_values=END)
        state, log_probabilities = self._begin(hidden)
        total = log_probabilities.new_zeros(len(spelt))
        live, source = np.arange(len(spelt)), question  # the answers not yet ended, and their rows of `state`
        for column in spelt.T:
            word = column[live]
            chosen = log_probabilities.flatten().index_select(0, placed(source * len(self.words) + word))
            total = total.index_add(0, placed(live), chosen)
            if not (going := word != END).any():
                break
            state, log_probabilities = self.step(
                placed(word[going]), state.index_select(0, placed(source[going]))
            )
            live, source = live[going], np.arange(going.sum())
        return total

    def loss(self, hidden: Tensor, answers: Tensor, weights: Tensor) -> Tensor:
        """The classifier's loss, with an answer's probability the product of its words'."""
        wanted = weights > 0
        if not wanted.any():
            return hidden.sum() * 0
        spelt = self.spellings.padded(answers[wanted].cpu().numpy())
        return -(self.likelihood(hidden, wanted.nonzero()[:, 0].cpu().numpy(), spelt) * weights[wanted]).sum()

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
            source = (best // size + kept * torch.arange(count, device=best.device)[:, None]).flatten()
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

    def distribution(self, hidden: Tensor, top: int, choices: Choices) -> tuple[list[str], Tensor]:
        """The answers that the search finds, or the choices given, and each question's probability for each."""
        found = self.search(hidden, max(5, top)) if not all(choices) else [{} for _ in choices]
        if pairs := [(row, choice) for row, given in enumerate(choices) for choice in sorted(given or ())]:
            spelt = self._spell([choice for _, choice in pairs]).padded()
            scores = (
                self.likelihood(hidden, np.array([row for row, _ in pairs]), spelt.clip(0)).exp().tolist()
            )
            for (row, choice), score, known in zip(pairs, scores, spelt.min(1) >= 0, strict=True):
                found[row][choice] = score if known else 0.0
        columns = {answer: n for n, answer in enumerate(dict.fromkeys(a for row in found for a in row))}
        probabilities = np.zeros((len(found), len(columns)), np.float32)
        for out, row_found in zip(probabilities, found, strict=True):
            out[[columns[answer] for answer in row_found]] = list(row_found.values())
        return list(columns), torch.from_numpy(probabilities)
