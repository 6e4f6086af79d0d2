"""A run folder: everything needed to answer questions, without the store or the code's defaults."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vqa.data.files import AnyPath, read_json, replacing, write_json
from vqa.data.metric import METRICS as KNOWN_METRICS
from vqa.data.metric import SPELLING, Metric
from vqa.data.recipe import Recipe
from vqa.data.store import Store
from vqa.errors import VqaError, some
from vqa.trainer.config import Config
from vqa.trainer.model.network import Network
from vqa.trainer.sentences import Method, open_encoder
from vqa.trainer.text import Ragged, Words

FORMAT_VERSION = 2
DESCRIPTION, VOCABULARY, METRICS = "run.json", "vocabulary.json", "metrics.jsonl"
BEST, LAST, RESUME = "best.safetensors", "last.safetensors", "resume.safetensors"
TRAINED_ON = "trained_on.arrow"
STARTING = ".starting"  # there until the first checkpoint is whole: nothing is lost by starting again


class Description(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    config: Config
    recipe: Recipe
    store: str
    store_from_run: str  # relative, for when both are moved together
    dataset: str
    metric: str
    fingerprint: str
    training_questions: int
    answer_coverage: float
    sentence_encoder_sha256: str | None = None
    sentence_encoder_method: Method = Method()
    held_out: list[int] = []


class Vocabulary(msgspec.Struct):
    words: list[str]
    answers: list[str]


def best_epoch(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Of epochs that validate equally well, the later has learnt more."""
    return max(reversed(history), key=lambda record: record["accuracy"])


def save_tensors(path: Path, tensors: dict[str, Tensor], note: object = None) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, None if note is None else {"note": json.dumps(note)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        with suppress(OSError):  # some mounts have no modes
            partial.chmod(mode)  # safetensors makes its files private


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            note = json.loads((file.metadata() or {}).get("note", "null"))
            return {key: file.get_tensor(key) for key in file.keys()}, note  # noqa: SIM118
    except FileNotFoundError:
        raise VqaError(
            f"{path} is missing. Restore it or, if training stopped early, finish that with --resume."
        ) from None
    except SafetensorError as error:
        raise VqaError(f"{path} is damaged ({error}). Restore it from a copy, or train again.") from error


class Run:
    def __init__(self, path: Path, description: Description, vocabulary: Vocabulary) -> None:
        self.path, self.description, self.vocabulary = path, description, vocabulary
        self.config, self.recipe = description.config, description.recipe

    @staticmethod
    def open(folder: AnyPath) -> Run:
        path = Path(folder).absolute()
        if not (path / DESCRIPTION).is_file():
            raise VqaError(
                f"{folder} is not a run: it has no {DESCRIPTION}. Pass a folder that `vqa train` made."
            )
        described = read_json(path / DESCRIPTION)
        try:
            if described["format_version"] > FORMAT_VERSION:
                raise VqaError(
                    f"{path} has run format {described['format_version']}. Upgrade vqa to open it."
                )
            description = msgspec.convert(described, Description)
            return Run(path, description, msgspec.convert(read_json(path / VOCABULARY), Vocabulary))
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise VqaError(f"The run {path} is damaged ({error}). Restore it from a copy.") from error

    def save(self) -> None:
        write_json(self.path / VOCABULARY, msgspec.to_builtins(self.vocabulary))
        write_json(self.path / DESCRIPTION, msgspec.to_builtins(self.description))

    @property
    def metric(self) -> Metric:
        """The one that its vocabulary was made with."""
        if (self.description.format_version, self.description.metric) == (1, "vqa"):
            return SPELLING
        return KNOWN_METRICS[self.description.metric]

    @property
    def history(self) -> list[dict[str, Any]]:
        """One record an epoch."""
        file = self.path / METRICS
        return msgspec.json.Decoder().decode_lines(file.read_bytes()) if file.exists() else []

    @property
    def last_store(self) -> Path | None:
        """The store that moved or was copied together with the run; or else the one where it was."""
        beside = self.path / self.description.store_from_run
        places = [Path(os.path.normpath(beside)), beside, Path(self.description.store)]
        return next((place.resolve() for place in places if (place / "zarr.json").exists()), None)

    def store(self, features: AnyPath | Store | None = None) -> Store:
        """The store given, or the one trained on. Its features must be of this run's recipe."""
        features = features or self.last_store
        if features is None:
            raise VqaError(
                f"This run's store is no longer at {self.description.store}. Pass --features STORE."
            )
        store = features if isinstance(features, Store) else Store(features)
        what = f"The run {self.path.name} needs other features than {store.path} has:"
        self.recipe.require_same(store.recipe, what, "Extract a store with the run's settings.")
        if self.recipe.checked and not store.recipe.checked:
            raise VqaError(
                f"{store.path} is from an earlier release. Run `vqa extract --images DIR` on it first."
            )
        return store

    def dataset_in(self, store: Store) -> str | None:
        """The set that it trained on, if the store has one of that name."""
        return self.description.dataset if self.description.dataset in store.datasets else None

    def require_same_pictures(self, store: Store, table: pa.Table) -> None:
        if self.recipe.checked:
            return
        if stretched := [i.name for i in store.find(table["image"].unique().to_pylist()) if i.stretched]:
            raise VqaError(
                f"The run {self.path.name} saw scans such as {some(stretched, 3)} darker than {store.path} has "
                "them. Use its own store, or train again on this one."
            )

    def untrained(self) -> Network:
        return Network(self.config, self.recipe.channels, len(self.vocabulary.words), self.vocabulary.answers)

    def trained(self, device: torch.device) -> Network:
        """The best checkpoint."""
        with torch.device("meta"), _Uninitialised():
            network = self.untrained()
        try:
            network.load_state_dict(load_tensors(self.path / BEST)[0], assign=True)
        except RuntimeError as error:
            raise VqaError(
                f"{self.path / BEST} does not fit the run's config. Restore both from a copy."
            ) from error
        return network.to(device).eval()

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary.words)}

    def encode(self, questions: list[str], remember: bool = True) -> Ragged | np.ndarray:
        """Questions as the network takes them. `remember` keeps sentence vectors on disk for other runs."""
        if not self.config.sentence_encoder:
            return Words(questions).ids(self.word_ids)
        encoder = open_encoder(self.config.sentence_encoder, self.description.sentence_encoder_method)
        if encoder.sha256 != self.description.sentence_encoder_sha256:
            raise VqaError(
                f"{self.config.sentence_encoder} has changed since this run. Restore its old weights."
            )
        return encoder.cached(questions) if remember else encoder.encode(questions)


class _Uninitialised(torch.overrides.TorchFunctionMode):
    """Skips nn.init, whose meta-device kernels import the compiler: a second of a cold start."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))
