"""Starting the question encoder from word vectors or skip-thought weights."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from vqa.errors import VqaError
from vqa.progress import say
from vqa.trainer import skip_thoughts
from vqa.trainer.config import Config
from vqa.trainer.model.network import Network
from vqa.trainer.word_vectors import read_vectors


@dataclass(frozen=True)
class Start:
    vectors: dict[int, np.ndarray]  # by word id
    gru: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def widths(self) -> dict[str, int]:
        embedding = {"embedding_width": len(next(iter(self.vectors.values())))}
        return embedding | ({"gru_width": self.gru["weight_hh_l0"].shape[1]} if self.gru else {})

    def copy_into(self, network: Network) -> None:
        weights = network.question.state_dict()
        known = torch.from_numpy(np.stack(list(self.vectors.values())))
        table = weights["embedding.weight"]
        table *= known.square().mean().sqrt() / table.std()  # other words start at the same scale
        table[list(self.vectors)] = known
        for name, values in self.gru.items():
            weights[f"gru.{name}"].copy_(torch.from_numpy(values))


def read(config: Config, words: list[str]) -> Start | None:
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
    return Start({index: found[word] for index, word in enumerate(words) if word in found}, gru)
