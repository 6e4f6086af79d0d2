"""The store as a PyTorch data set, for other people's models."""

from typing import Any

import pyarrow.compute as pc
import torch
from torch.utils.data import Dataset

from vqa.data.files import AnyPath
from vqa.data.questions import SPLITS
from vqa.data.store import Store
from vqa.errors import one_of


class FeatureDataset(Dataset[dict[str, Any]]):
    """One item a question: `features` (float32, `h x w x c`), `question`, `answers`, `question_id`, `image`."""

    def __init__(self, store: AnyPath, dataset: str | None = None, split: str = "train") -> None:
        one_of(split, SPLITS, "The split")
        self.store = Store(store)
        table = self.store.questions(dataset).filter(pc.field("split") == split)
        self.table = table.select(["question_id", "image", "question", "answers"])
        self.store.find(pc.unique(self.table["image"]).to_pylist())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = {name: self.table[name][index].as_py() for name in self.table.column_names}
        return {"features": torch.from_numpy(self.store.read([item["image"]])[0]), **item}
