"""Which questions train a model, and which ones score it."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from vqa.data.images import DONE
from vqa.data.linking import coco_id
from vqa.data.questions import SPLITS, metric_of
from vqa.data.store import Store
from vqa.errors import VqaError, one_of
from vqa.progress import say, warn
from vqa.trainer.config import Config

_COLUMNS = ["image", "question", "answers"]


@dataclass(frozen=True)
class Splits:
    train: pa.Table
    from_main_set: int  # the first rows of `train`
    val: pa.Table
    held_out: list[int]  # digests of the images taken from training, if the set has no val split to spare
    metric: str

    def fingerprint(self, store: Store) -> str:
        """Changes if any question, answer or image here does."""
        digest = xxhash.xxh3_64()
        for table in (self.train, self.val):
            names = table["image"].combine_chunks().dictionary_encode()
            images = np.array([image.digest for image in store.find(names.dictionary.to_pylist())], "<u8")
            digest.update(images[names.indices.to_numpy()].data)
            for texts in (table["question"], pc.binary_join(table["answers"], "\t")):
                digest.update("\n".join(texts.to_pylist()).encode())
        return digest.hexdigest()


def has_answers(table: pa.Table) -> bool:
    return len(table) > 0 and pc.min(pc.list_value_length(table["answers"])).as_py() > 0


def of_splits(table: pa.Table, *splits: str) -> pa.Table:
    return table.filter(pc.is_in(table["split"], pa.array(splits, pa.string())))


def final_split(table: pa.Table) -> str:
    return "test" if has_answers(of_splits(table, "test")) else "val"


def _about(table: pa.Table, names: list[str], wanted: bool = True) -> pa.Table:
    found = pc.is_in(table["image"], pa.array(names, pa.string()))
    return table.filter(found if wanted else pc.invert(found))


def _names(table: pa.Table) -> list[str]:
    return pc.unique(table["image"]).to_pylist()


def _named(store: Store, digests: set[int | None]) -> list[str]:
    return [image.name for image in store.images if image.state == DONE and image.digest in digests]


def _usable(store: Store, table: pa.Table, config: Config) -> pa.Table:
    if config.skip_missing:
        kept = _about(table, store.names)
        if len(kept) < len(table):
            warn(f"Not training on {len(table) - len(kept):,} questions whose images have no features.")
        return kept
    store.find(_names(table))
    return table


def _without_evaluated(store: Store, name: str, extra: pa.Table, evaluated: pa.Table) -> pa.Table:
    """An extra set, less every image that is evaluated, whether known by content or by COCO id."""
    names = set(_names(evaluated))
    digests = {image.digest for image in store.images if image.name in names and image.digest}
    ids = {*pc.unique(evaluated["coco_id"]).to_pylist(), *map(coco_id, names)} - {None}
    if ids and name == "visual-genome" and b"image_data.json" not in extra.schema.metadata[b"sources"]:
        raise VqaError(
            "Many Visual Genome images are COCO images that are evaluated here, and only image_data.json says "
            "which. Put it beside question_answers.json and run `vqa extract --questions` on that folder."
        )
    kept = extra.filter(pc.invert(pc.is_in(extra["coco_id"], pa.array(ids, pa.int64()))))
    return _about(kept, _named(store, set(digests)) + [n for n in _names(kept) if coco_id(n) in ids], False)


def choose(store: Store, dataset: str, config: Config) -> Splits:
    table = store.questions(dataset)
    for split in config.train_splits:
        if not has_answers(of_splits(table, split)):
            raise VqaError(f"{dataset} has no {split} questions with answers in {store.path}. See: vqa info")
    train = _usable(store, of_splits(table, *config.train_splits), config)
    others = of_splits(table, *(split for split in SPLITS if split not in config.train_splits))
    val, held_out = of_splits(others, "val"), []
    if not has_answers(val):
        # By content hash: no seed or file name moves an image, and copies of one picture stay together.
        digests = sorted({image.digest or 0 for image in store.find(_names(train))})
        held_out = digests[: math.ceil(config.holdout * len(digests))]
        if len(held_out) == len(digests):
            raise VqaError(
                f"{dataset} has too few training images to hold some out. Add more, or a val split."
            )
        names = _named(store, set(held_out))
        val, train = _about(train, names), _about(train, names, False)
    store.find(_names(val))
    parts = [train]
    for name in dict.fromkeys(config.extra_datasets):
        if name == dataset:
            raise VqaError(
                f"extra_datasets lists {name}, the main set. Use train_splits for more of its splits."
            )
        extra = of_splits(store.questions(name), *config.train_splits)
        extra = extra.filter(pc.greater(pc.list_value_length(extra["answers"]), 0))
        kept = _without_evaluated(store, name, extra, pa.concat_tables([others, val]))
        say(f"{name}: adding {len(kept):,} questions; {len(extra) - len(kept):,} are about evaluated images.")
        parts.append(_usable(store, kept, config))
    joined = pa.concat_tables([part.select(_COLUMNS).replace_schema_metadata() for part in parts])
    return Splits(joined, len(train), val, held_out, metric_of(table))


def as_trained(store: Store, dataset: str, split: str, config: Config, held_out: list[int]) -> pa.Table:
    """A split as a run knew it: with held-out images, those are `val`, and no part of `train`."""
    one_of(split, SPLITS, "--split")
    table = store.questions(dataset)
    if not held_out or split not in ("train", "val"):
        return of_splits(table, split)
    names = _named(store, set(held_out))
    if split == "train":
        return _about(of_splits(table, split), names, False)
    if lost := len(set(held_out) - {image.digest for image in store.find(names)}):
        raise VqaError(f"{store.path} lacks {lost:,} of this run's held-out images. Extract them again.")
    return _about(of_splits(table, *config.train_splits), names)
