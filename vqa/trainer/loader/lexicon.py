"""From questions and answers as text to the numbers that a model takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from vqa.data.metric import Metric
from vqa.data.recipe import Recipe
from vqa.data.splits import Splits
from vqa.data.words.vocabularies import Ragged, Words, answer_vocabulary, soft_targets
from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Sizes, Vocabulary
from vqa.trainer.pretrained.sentences import Method, SentenceEncoder, open_encoder, own_method


@dataclass(frozen=True)
class Encoded:
    table: pa.Table  # `question_id` and `question`
    tokens: Ragged
    sentences: np.ndarray | None
    references: tuple[Ragged, Ragged]  # answer ids, and their weights
    answers: int

    @property
    def sentence_width(self) -> int:
        return 0 if self.sentences is None else self.sentences.shape[1]


@dataclass(frozen=True)
class Lexicon:
    vocabulary: Vocabulary
    metric: Metric
    encoder: SentenceEncoder | None

    @staticmethod
    def learn(splits: Splits, config: Config, metric: Metric, method: Method | None = None) -> Lexicon:
        """From the training questions. `method` is an earlier run's, for its sentence encoder."""
        name = config.sentence_encoder
        answers = answer_vocabulary(splits.train["answers"], len(splits.own_train), config.answers, metric)
        encoder = open_encoder(name, method or own_method(name)) if name else None
        return Lexicon(Vocabulary(splits.words.vocabulary(config.min_word_count), answers), metric, encoder)

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary.words)}

    def sizes(self, recipe: Recipe, sentence: int) -> Sizes:
        words, answers = map(len, self.vocabulary)
        return Sizes(
            recipe.channels, recipe.grid, words, answers, self.vocabulary, sentence if self.encoder else 0
        )

    def encode(
        self, table: pa.Table, targets: bool = False, words: Words | None = None, remember: bool = True
    ) -> Encoded:
        """Without `targets`, no answer can reach the model. `remember` keeps sentence vectors on disk."""
        questions, answers, sentences = table["question"].to_pylist(), self.vocabulary.answers, None
        if self.encoder:
            sentences = self.encoder.cached(questions) if remember else self.encoder.encode(questions)
        starts = np.zeros(len(table) + 1, int)
        references = Ragged(starts[:0], starts), Ragged(np.zeros(0, np.float32), starts)
        if targets:
            references = soft_targets(table["answers"], answers, self.metric)
        tokens = (words or Words(questions)).ids(self._word_ids)
        return Encoded(
            table.select(["question_id", "question"]).combine_chunks(),
            tokens,
            sentences,
            references,
            len(answers),
        )
