"""`vqa.Loader`: the trainer's batches, for a loop of one's own."""

import math
from collections.abc import Iterator

import numpy as np
from torch import distributed

from vqa.data.files import AnyPath
from vqa.data.splits import Splits, has_answers, of_splits
from vqa.data.store import Store, open_store
from vqa.runtime import backends
from vqa.runtime.errors import VqaError, explained
from vqa.runtime.machine import keep_freed_memory
from vqa.trainer.loader.batch import Batch
from vqa.trainer.loader.examples import Examples
from vqa.trainer.loader.grids import Grids
from vqa.trainer.loader.lexicon import Lexicon
from vqa.trainer.settings import Settings, load_config


class Loader:
    """Each pass is one epoch. Vocabularies come from the training questions, so all splits share `sizes`.

    Under torch.distributed, each process gets `batch_size` questions of its own in every step.
    """

    @explained
    def __init__(
        self,
        store: AnyPath | Store,
        dataset: str | None = None,
        split: str = "train",
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        holdout: bool = False,
        set: Settings = (),
        device: object = "cpu",
        plain: bool = False,
        weights: AnyPath | None = None,
    ) -> None:
        keep_freed_memory()
        config, store = load_config(None, set, batch_size=batch_size, seed=seed), open_store(store)
        splits = Splits(
            store, store.choose(dataset), config, None if holdout or "val" in config.train_splits else []
        )
        if split == "val" and not splits.held_out and not len(of_splits(splits.table, split)):
            raise VqaError(
                f"{splits.dataset} has no val questions. Pass holdout=True to this Loader and to the train one."
            )
        table = splits.train if split == "train" else splits.named(split)
        backend = backends.choose(str(device), plain)
        lexicon = Lexicon.learn(splits, config, splits.metric, backend, weights)
        encoded = lexicon.encode(
            table, backend, has_answers(table), splits.words if split == "train" else None
        )
        self.sizes = lexicon.sizes(store.recipe, encoded.sentence_width)
        self.batch_size, self.seed = config.scaled_to(len(splits.train)).batch_size or 1, config.seed
        self.shuffle = split == "train" if shuffle is None else shuffle
        self._examples = Examples(encoded, Grids(store, table, backend, config.question_only))
        self._epoch = self._done = self._skip = 0
        self.sampler, self.batch_sampler = self, None  # where Lightning looks for `set_epoch`

    @staticmethod
    def _process() -> tuple[int, int]:
        return (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )

    def __len__(self) -> int:
        return math.ceil(len(self._examples) / (self.batch_size * self._process()[1]))

    def __iter__(self) -> Iterator[Batch]:
        self._epoch, self._done, self._skip = self._epoch + (not self._skip), self._skip, 0
        rank, size = self._process()
        batches = self._examples.cut(
            self.batch_size * size, [self.seed, self._epoch] if self.shuffle else None
        )
        shares = (
            np.array_split(np.resize(rows, max(size, len(rows))), size)[rank]
            for rows in batches[self._done :]
        )
        for batch in self._examples.stream(shares):
            self._done += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch's, counted from 0."""
        self._epoch = epoch + bool(self._skip)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "batches": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass goes on from there."""
        self._epoch, self._done, self._skip = state["epoch"], state["batches"], state["batches"] % len(self)
