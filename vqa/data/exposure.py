"""What a run trained on, and how much of a scored split is among it."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from vqa.data import twins
from vqa.data.caveats import Shared
from vqa.data.store import Store

MOST_CHANCE_TWINS = 0.02  # the share of a split that may merely look like rows which were trained on


def _question_keys(table: pa.Table) -> np.ndarray:
    """Runs store these, so they must never change."""
    texts = table["question"].combine_chunks().dictionary_encode()
    bare = (
        "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip("?.!")
        for text in texts.dictionary.to_pylist()
    )
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in bare], np.uint64)[
        texts.indices.to_numpy()
    ]


def describe(store: Store, table: pa.Table) -> pa.Table:
    """A row for each picture: its `digest` and `thumbnail`, and the keys and `groups` of its `questions`."""
    table = table.filter(pc.is_in(table["image"], pa.array(store.names, pa.string())))
    names = table["image"].combine_chunks().dictionary_encode()
    images, image_of = store.find(names.dictionary.to_pylist()), names.indices.to_numpy()
    order, starts = np.argsort(image_of, kind="stable"), np.append(0, np.bincount(image_of).cumsum())
    return pa.table(
        {
            "digest": pa.array([image.digest for image in images], pa.uint64()),
            "thumbnail": pa.array([image.thumbnail for image in images], pa.binary()),
            "questions": pa.ListArray.from_arrays(starts, _question_keys(table)[order]),
            "groups": pa.ListArray.from_arrays(starts, table["group"].combine_chunks().take(order)),
        }
    )


def twin_labels(store: Store, digests: Sequence[int], thumbnails: Sequence[bytes | None]) -> np.ndarray:
    """Files whose features are the same to the bit are twins too, however flat their pictures."""
    known = {image.digest: image for image in store.images if image.checksum is not None}
    return twins.labels(
        [(known[digest].checksum or 0) if digest in known else digest for digest in digests],
        [
            seen or (known[d].thumbnail if d in known else None)
            for d, seen in zip(digests, thumbnails, strict=True)
        ],
    )


class Overlap(NamedTuple):
    """Counts of scored questions."""

    rows: int  # trained on: the same question about the same picture
    pictures: int  # about a picture that was trained on
    groups: int  # of a group that was trained on
    leaked: int  # of `rows`, those that the set does not itself put on both sides

    def report(self) -> Shared:
        return {"rows": self.rows, "pictures": self.pictures, "groups": self.groups}


def overlap(store: Store, trained: pa.Table, scored: pa.Table, given: pa.Table | None = None) -> Overlap:
    """All three are as `describe` makes them. `given` is the set's train split today; by default, `trained`."""
    tables = [trained, scored, *([] if given is None else [given])]
    whole = pa.concat_tables(tables)
    label = twin_labels(store, whole["digest"].to_pylist(), whole["thumbnail"].to_pylist()).astype(np.uint64)
    lists = whole["questions"].combine_chunks()
    picture_of, keys = pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists).to_numpy()
    part = np.repeat(np.arange(len(tables)), list(map(len, tables)))[picture_of]

    def among(values: np.ndarray, other: int) -> np.ndarray:
        return pc.is_in(values[part == 1], pa.array(values[part == other])).to_numpy(zero_copy_only=False)

    rows = keys + label[picture_of] * np.uint64(0x9E3779B97F4A7C15)  # one number for each pair
    known = among(rows, 0)
    leaked = known & ~among(rows, 2) if given is not None else np.zeros_like(known)
    exact = among(keys + whole["digest"].to_numpy()[picture_of], 0)
    # A picture that was trained on counts under today's groups too, which may have been added since.
    seen = (part != 1) & np.isin(label[picture_of], label[: len(trained)])
    taken = pc.unique(pc.list_flatten(whole["groups"]).filter(seen)).drop_null()
    groups = pc.is_in(pc.list_flatten(scored["groups"]), taken)
    return Overlap(
        int(known.sum()),
        int(among(label[picture_of], 0).sum()),
        pc.sum(groups).as_py() or 0,
        int(leaked.sum()) if (leaked & exact).any() or leaked.mean() > MOST_CHANCE_TWINS else 0,
    )
