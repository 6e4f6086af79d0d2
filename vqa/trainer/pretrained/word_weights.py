"""Starting the question encoder from word vectors or skip-thought weights."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vqa.data.words import skip_thoughts
from vqa.data.words.word_vectors import read_vectors
from vqa.runtime.errors import VqaError
from vqa.runtime.progress import say
from vqa.trainer.config import Config


@dataclass(frozen=True)
class WordWeights:
    words: int
    vectors: dict[int, np.ndarray]  # by word id
    gru: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def widths(self) -> dict[str, int]:
        embedding = {"embedding_width": len(next(iter(self.vectors.values())))}
        return embedding | ({"gru_width": self.gru["weight_hh_l0"].shape[1]} if self.gru else {})

    @torch.no_grad()
    def copy_into(self, model: nn.Module) -> None:
        """Into its first embedding of the vocabulary's size, and its first GRU."""
        known, layers = torch.from_numpy(np.stack(list(self.vectors.values()))), list(model.modules())
        shape = (self.words, known.shape[1])
        table = next(
            (
                x.weight
                for x in layers
                if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.weight.shape == shape
            ),
            None,
        )
        gru = next((x.state_dict() for x in layers if isinstance(x, nn.GRU)), {})
        if table is None or any(k not in gru or gru[k].shape != v.shape for k, v in self.gru.items()):
            needs = f"nn.Embedding(sizes.words, {shape[1]})" + (
                f" and a GRU of {self.widths['gru_width']}" if self.gru else ""
            )
            raise VqaError(f"The pretrained words need {needs} in {type(model).__name__}. Change its widths.")
        table *= known.square().mean().sqrt() / table.std()  # other words start at the same scale
        table[list(self.vectors)] = known
        for name, values in self.gru.items():
            gru[name].copy_(torch.from_numpy(values))


def read(config: Config, words: list[str]) -> WordWeights | None:
    source, wanted = config.word_vectors or config.skip_thoughts, set(words[2:])
    gru: dict[str, np.ndarray] = {}
    if source is None:
        return None
    if not Path(source).exists():
        raise VqaError(
            f"{'word_vectors' if config.word_vectors else 'skip_thoughts'}: {source} does not exist. Check the path."
        )
    if config.word_vectors:
        found = read_vectors(Path(source), wanted)
    else:
        found, gru = skip_thoughts.read(Path(source), wanted)
    if not found:
        raise VqaError(f"{source} has none of the questions' words. Use vectors for their language.")
    say(f"{source} covers {len(found):,} of {len(wanted):,} words ({len(found) / len(wanted):.1%}).")
    return WordWeights(
        len(words), {index: found[word] for index, word in enumerate(words) if word in found}, gru
    )
