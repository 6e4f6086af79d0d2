"""A frozen sentence encoder in place of the GRU. Each question is encoded once, and kept for later runs."""

import os
import uuid
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from vqa.data.files import map_table, write_table
from vqa.errors import VqaError, optional
from vqa.hub import hub_file, sha256
from vqa.progress import bar, warn

BATCH_SIZE = 128


class SentenceEncoder:
    def __init__(self, name: str) -> None:
        self.name = name
        weights = Path(name) / "model.safetensors"
        if not weights.is_file():
            weights = hub_file(
                name, "model.safetensors", "set sentence_encoder to a folder with the model's files"
            )
        self.sha256 = sha256(weights)
        self.folder = (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vqa" / self.sha256[:32]
        )

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        transformers = optional("transformers", "text")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            tokeniser = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            model = transformers.AutoModel.from_pretrained(
                self.name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise VqaError(f"{self.name} does not load as a sentence encoder: {error}") from error
        return tokeniser, model.float().eval()

    @torch.no_grad()
    def encode(self, questions: list[str]) -> np.ndarray:
        """The mean of each question's token states."""
        tokeniser, model = self._parts
        tokens = tokeniser(questions, padding=True, truncation=True, max_length=128, return_tensors="pt")
        real = tokens["attention_mask"][..., None]
        return ((model(**tokens).last_hidden_state * real).sum(1) / real.sum(1)).numpy()

    def cached(self, questions: list[str]) -> np.ndarray:
        keys = [xxhash.xxh3_64_intdigest(question.encode()) for question in questions]
        known: dict[int, np.ndarray] = {}
        for table in map(map_table, sorted(self.folder.glob("*.arrow"))):
            vectors = table["vector"].chunk(0).values.to_numpy().reshape(len(table), -1)
            known.update(zip(table["key"].to_pylist(), vectors, strict=True))
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in known}
        if new:
            order = sorted(new, key=lambda key: len(new[key]))  # like lengths together need little padding
            with bar("Encoding questions", len(order), "questions") as advance:
                for start in range(0, len(order), BATCH_SIZE):
                    batch = order[start : start + BATCH_SIZE]
                    known.update(zip(batch, self.encode([new[key] for key in batch]), strict=True))
                    advance(len(batch))
            vectors = np.stack([known[key] for key in order])
            columns = {
                "key": pa.array(order, pa.uint64()),
                "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
            }
            try:
                write_table(self.folder / f"{uuid.uuid4().hex}.arrow", pa.table(columns))
            except VqaError, OSError:
                warn(f"{self.folder} cannot be written, so later runs will encode the questions again.")
        return np.stack([known[key] for key in keys])


open_encoder = cache(SentenceEncoder)
