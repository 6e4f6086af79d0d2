"""Reconciling a folder with a store: what is kept, and which row each image still to do will get."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import xxhash
from msgspec.structs import replace

from vqa.data.files import map_table
from vqa.data.images import DONE, PENDING, REMOVED, SKIPPED, Image
from vqa.data.layout import CHUNK_ROWS, IMAGES
from vqa.errors import VqaError, some
from vqa.pipeline.decode import read_image_file


def _digest(image: Image) -> int | None:
    try:
        return xxhash.xxh3_64_intdigest(read_image_file(Path(image.path)))
    except OSError, VqaError:
        return None  # a worker will say why


def _digests(images: list[Image]) -> list[int | None]:
    batches = (images[start : start + 256] for start in range(0, len(images), 256))
    with ThreadPoolExecutor(4) as pool:
        return [digest for batch in pool.map(lambda b: list(map(_digest, b)), batches) for digest in batch]


def _reopen(known: list[Image], damaged: set[int]) -> list[Image]:
    """Make the images of damaged chunks pending again, in the same rows."""
    kept = []
    for image in known:
        if image.row is None or image.row // CHUNK_ROWS not in damaged:
            kept.append(image)
        elif image.state != REMOVED:
            kept.append(replace(image, state=PENDING, checksum=None))
    return kept


def _former_homes(compared: list[Image], current: dict[str, Image], folder: str) -> set[str]:
    """Which of the store's other folders are `folder` before it was moved or copied."""
    votes: Counter[str] = Counter()
    clashes: dict[str, list[str]] = {}
    for image in compared:
        old = current.get(image.name)
        if old and old.folder != folder and old.digest is not None:
            votes[old.folder] += 1 if old.digest == image.digest else -1
            if old.digest != image.digest:
                clashes.setdefault(old.folder, []).append(image.name)
    for home, names in clashes.items():
        if votes[home] < 0:
            raise VqaError(
                f"The store has other pictures from {home} under the same names: {some(names)}. "
                "Pass a folder that holds both as --images, or use another --out."
            )
    return {home for home in votes if not Path(home).exists()}


def reconcile(known: list[Image], found: list[Image], damaged: set[int], limit: int | None) -> list[Image]:
    """The new images table. Features are never dropped: those of a changed or removed file keep their
    row, so that they cost nothing if the file comes back. The lines of `found` are filled in place."""
    folder = found[0].folder
    next_chunk = 1 + max((image.row for image in known if image.row is not None), default=-1) // CHUNK_ROWS
    known = _reopen(known, damaged)
    current = {image.name: image for image in known if image.state != REMOVED}
    finished = {image.digest: image for image in known if image.checksum is not None}
    sizes = {image.size for image in finished.values()}

    def inherit(image: Image, old: Image) -> None:
        image.state = PENDING if old.checksum is None else DONE
        image.row, image.digest, image.checksum = old.row, old.digest, old.checksum

    compared = []
    for image in found:
        old = current.get(image.name)
        if (
            old
            and old.row is not None
            and (old.folder, old.size, old.modified_ns) == (folder, image.size, image.modified_ns)
        ):
            inherit(image, old)
        elif image.size in sizes or (old and old.digest is not None):
            compared.append(image)
    for image, digest in zip(compared, _digests(compared), strict=True):
        image.digest, old = digest, current.get(image.name)
        twin = old if old and old.digest == digest else finished.get(digest)
        if twin and digest is not None:
            inherit(image, twin)

    homes = {folder} | _former_homes(compared, current, folder)
    names = {image.name for image in found}
    rows = {image.row for image in found}
    others = []
    for old in known:
        elsewhere = old.state != REMOVED and old.folder not in homes and old.name not in names
        if elsewhere and (old.state != PENDING or Path(old.path).exists()):
            others.append(old)
        elif old.checksum is not None and old.row not in rows:
            others.append(replace(old, state=REMOVED))

    # By a hash of the name: a sample of every split, which a larger limit only adds to.
    ranked = sorted(found, key=lambda image: xxhash.xxh3_64_intdigest(image.name.encode())) if limit else []
    for image in ranked[limit:]:
        if image.row is None:
            image.state = SKIPPED
    fresh = (image for image in found if image.state == PENDING and image.row is None)
    for row, image in enumerate(fresh, next_chunk * CHUNK_ROWS):
        image.row = row
    return found + sorted(others, key=lambda image: image.state == REMOVED)


class Pending:
    """The images still to do in a saved plan, by chunk."""

    def __init__(self, store: Path) -> None:
        self._table = map_table(store / IMAGES).select(["row", "folder", "name", "state"])
        lines = pc.indices_nonzero(pc.equal(self._table["state"], PENDING)).to_numpy()
        chunks = self._table["row"].take(lines).to_numpy() // CHUNK_ROWS
        order = np.argsort(chunks, kind="stable")
        numbers, starts = np.unique(chunks[order], return_index=True)
        self.images = len(lines)
        self.chunks = dict(zip(numbers.tolist(), np.split(lines[order], starts[1:]), strict=True))

    def paths(self, chunk: int) -> dict[int, str]:
        """Each row's file."""
        return {
            line["row"]: f"{line['folder']}/{line['name']}"
            for line in self._table.take(self.chunks[chunk]).to_pylist()
        }
