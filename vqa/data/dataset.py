"""The store as a PyTorch data set, for other people's models."""

from typing import TypedDict

import pyarrow.compute as pc
import torch
from torch.utils.data import Dataset

from vqa.data.files import AnyPath
from vqa.data.questions import SPLITS
from vqa.data.store import Store
from vqa.runtime.errors import one_of


class Item(TypedDict):
    features: torch.Tensor  # float32, h x w x c
    question_id: int | str
    image: str
    question: str
    answers: list[str]


class FeatureDataset(Dataset[Item]):
    """One item a question."""

    def __init__(self, store: AnyPath, dataset: str | None = None, split: str = "train") -> None:
        one_of(split, SPLITS, "The split")
        self.store = Store(store)
        table = self.store.questions(dataset).filter(pc.field("split") == split)
        self.table = table.select(["question_id", "image", "question", "answers"])
        self.store.find(pc.unique(self.table["image"]).to_pylist())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Item:
        id_, image, question, answers = (column[index].as_py() for column in self.table.columns)
        features = torch.from_numpy(self.store.read([image])[0])
        return Item(features=features, question_id=id_, image=image, question=question, answers=answers)
