"""Which questions train a model, and which ones score it."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from vqa.data import twins
from vqa.data.images import DONE
from vqa.data.metric import Metric
from vqa.data.origin import origin_of
from vqa.data.picture_names import coco_id
from vqa.data.questions import SPLITS, metric_of
from vqa.data.store import Store
from vqa.errors import VqaError, one_of
from vqa.progress import say, warn
from vqa.trainer.config import Config
from vqa.trainer.exposure import twin_labels

_COLUMNS = ["image", "question", "answers", "group"]


@dataclass(frozen=True)
class Splits:
    train: pa.Table
    from_main_set: int  # the first rows of `train`
    val: pa.Table
    held_out: list[int]  # digests of the images taken from training, if the set has no val split to spare
    metric: Metric

    def fingerprint(self, store: Store) -> str:
        return fingerprint(store, self.train, self.val)


def fingerprint(store: Store, *tables: pa.Table, columns: tuple[str, ...] = ("question", "answers")) -> str:
    """Changes if any image of these tables does, or anything in `columns`."""
    digest = xxhash.xxh3_64()
    for table in tables:
        names = table["image"].combine_chunks().dictionary_encode()
        images = np.array([image.digest for image in store.find(names.dictionary.to_pylist())], "<u8")
        digest.update(images[names.indices.to_numpy()].data)
        for column in table.select(columns).columns:
            texts = pc.binary_join(column, "\t") if pa.types.is_list(column.type) else column
            digest.update("\n".join(texts.fill_null("").to_pylist()).encode())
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
    """An extra set, less every picture that is evaluated, whether known by its looks, COCO id or group."""
    names = set(_names(evaluated))
    ids = {*pc.unique(evaluated["coco_id"]).to_pylist(), *map(coco_id, names)} - {None}
    if (
        ids
        and (files := origin_of(extra).files)
        and [file.name for file in files] == ["question_answers.json"]
    ):
        raise VqaError(
            f"Many images of {name} are COCO images that are evaluated here, and only image_data.json says "
            "which. Put it beside question_answers.json and run `vqa extract --questions` on that folder."
        )
    kept = extra.filter(pc.invert(pc.is_in(extra["coco_id"], pa.array(ids, pa.int64()))))
    kept = kept.filter(pc.invert(pc.is_in(kept["group"], pc.unique(evaluated["group"]).drop_null())))
    wanted = names | set(_names(kept))
    images = [image for image in store.images if image.name in wanted and image.digest]
    label = twin_labels(store, [image.digest or 0 for image in images], [None] * len(images)).tolist()
    taken = {twin for twin, image in zip(label, images, strict=True) if image.name in names}
    alike = [image.name for twin, image in zip(label, images, strict=True) if twin in taken]
    return _about(kept, alike + [n for n in _names(kept) if coco_id(n) in ids], False)


def _hold_out(store: Store, train: pa.Table, share: float, dataset: str) -> list[int]:
    """The digests of a share of the pictures. Twins, and the pictures of one group, stay together."""
    names = train["image"].combine_chunks().dictionary_encode()
    images = store.find(names.dictionary.to_pylist())
    digests, count = np.array([image.digest for image in images], np.uint64), len(images)
    label = np.unique(twin_labels(store, digests.tolist(), [None] * count), return_inverse=True)[1]
    groups = train["group"].combine_chunks().dictionary_encode()
    grouped = pa.table([names.indices, groups.indices], ["image", "group"]).drop_null()
    pairs = np.stack([label[grouped["image"].to_numpy()], count + grouped["group"].to_numpy()])
    family_of = twins.joined(count + len(groups.dictionary), pairs)[label]
    families: dict[int, set[int]] = {}
    for family, digest in zip(family_of.tolist(), digests.tolist(), strict=True):
        families.setdefault(family, set()).add(digest)
    if len(families) < 2:
        what = "groups" if len(grouped) else "distinct training images"
        raise VqaError(f"{dataset} has too few {what} to hold some out. Add more, or a val split.")
    # In an order that only content decides: no seed or file name moves a picture.
    ordered = sorted(families.values(), key=lambda family: sum(family) % 2**64)
    total = sum(map(len, ordered))
    wanted, held = math.ceil(share * total), list[int]()
    for members in ordered:
        if len(held) < wanted and len(held) + len(members) <= min(2 * wanted, total - 1):
            held += members
    smallest = min(ordered, key=len)
    return sorted(held or smallest)


def choose(store: Store, dataset: str, config: Config, held_out: list[int] | None = None) -> Splits:
    """`held_out` is that of an earlier run, to have its splits again."""
    table = store.questions(dataset)
    for split in config.train_splits:
        if not has_answers(of_splits(table, split)):
            raise VqaError(f"{dataset} has no {split} questions with answers in {store.path}. See: vqa info")
    train = _usable(store, of_splits(table, *config.train_splits), config)
    others = of_splits(table, *(split for split in SPLITS if split not in config.train_splits))
    val = of_splits(others, "val")
    if held_out is None:
        held_out = [] if has_answers(val) else _hold_out(store, train, config.holdout, dataset)
    if held_out:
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


def beside(store: Store, dataset: str, split: str, config: Config, held_out: list[int]) -> pa.Table:
    """The rows that the set, as it is now, puts on the training side of `split`."""
    taken = {"train", *config.train_splits} - ({split} if not held_out or split != "val" else set())
    return _about(of_splits(store.questions(dataset), *taken), _named(store, set(held_out)), False)


def left_out(store: Store, dataset: str, split: str, config: Config, held_out: list[int]) -> int:
    """How many questions `--limit` hides, of the split or of those that it was held out from."""
    drawn_from = config.train_splits if held_out and split == "val" else (split,)
    whole, shown = (
        of_splits(t, *drawn_from) for t in (store.all_questions(dataset), store.questions(dataset))
    )
    return len(whole) - len(shown)
