"""Telling that two files show one picture: saved in another format or size, turned or mirrored."""

from collections.abc import Sequence

import numpy as np
lazy from PIL import Image
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import KDTree

from vqa.runtime.machine import cores

SIDE = 12
COLOUR_SLACK = 4  # in levels of 255, as all that follows
LEAST_CONTRAST = 1  # a flatter thumbnail says nothing about its picture
NEIGHBOURS, PAIRS_AT_ONCE = 24, 20_000
# For each step, how far twins may differ and how many may lie the same way up. More are look-alikes, such
# as the frames of a fixed camera.
STEPS = ((np.inf, 8), (0.3, 32))


def thumbnail(picture: Image.Image) -> bytes:
    """12 x 12 levels of brightness, then the mean colour as Cb and Cr."""
    small = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8).convert("YCbCr")
    values = np.asarray(small)
    return values[..., 0].tobytes() + values[..., 1:].mean((0, 1)).round().astype(np.uint8).tobytes()


def _turns() -> np.ndarray:
    """The cells' order in each of the eight ways to turn and mirror a square."""
    cells = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
    return np.stack([np.rot90(side, turn).ravel() for side in (cells, cells.T) for turn in range(4)])


def _pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows that differ by no more than compression makes them, as `2 x n` indices; by how much; and whether unturned."""
    grey, colour = thumbnails[:, : SIDE * SIDE], thumbnails[:, SIDE * SIDE :].astype(np.int16)
    contrast = grey.std(1, dtype=np.float32)
    slack = np.minimum(0.8 + 0.04 * contrast, 0.5 * contrast)  # as a root mean square
    # Means over the cells that turning swaps. They are no further apart than the thumbnails, in any turn.
    turns, cells = _turns(), np.arange(SIDE * SIDE)
    rings = (cells // (2 * SIDE) * SIDE + cells % SIDE // 2)[turns].min(0)
    member = np.unique(rings) == rings[:, None]
    points = grey @ (member / np.sqrt(member.sum(0)) / SIDE).astype(np.float32)
    distance, nearest = KDTree(points, balanced_tree=False).query(
        points, NEIGHBOURS + 1, distance_upper_bound=max(1e-3, slack.max() / 2), workers=cores()
    )
    first, place = np.nonzero((distance <= slack[:, None]) & (nearest != np.arange(len(grey))[:, None]))
    pairs = np.stack([first, nearest[first, place]])
    pairs = pairs[:, np.abs(colour[pairs[0]] - colour[pairs[1]]).max(1) <= COLOUR_SLACK]
    squares, unturned = [], []
    for these, those in np.array_split(pairs, 1 + pairs.shape[1] // PAIRS_AT_ONCE, 1):
        a, b = grey[these].astype(np.float32), grey[those].astype(np.float32)
        products = np.stack([np.vecdot(a, b.take(turn, 1)) for turn in turns])  # exact: all are below 2^24
        squares.append(np.vecdot(a, a).astype(float) + np.vecdot(b, b) - 2.0 * products.max(0))
        unturned.append(products.argmax(0) == 0)
    differences = np.sqrt(np.concatenate(squares)) / SIDE
    alike = differences <= slack[pairs[0]]
    return pairs[:, alike], differences[alike], np.concatenate(unturned)[alike]


def joined(count: int, pairs: np.ndarray) -> np.ndarray:
    """A label for each of `count` things, shared by all that a chain of `pairs` connects."""
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def labels(digests: Sequence[int], thumbnails: Sequence[bytes | None]) -> np.ndarray:
    """A label for each file, shared by twins. Without a thumbnail, only a file's exact copies are its twins."""
    files, file_of = np.unique(np.array(digests, np.uint64), return_inverse=True)
    distinct: dict[bytes, int] = {}
    row_of = np.full(len(files), -1)
    for file, seen in zip(file_of.tolist(), thumbnails, strict=True):
        if seen:
            row_of[file] = distinct.setdefault(seen, len(distinct))
    if not distinct:
        return file_of
    small = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
    unsettled = (row_of >= 0) & (small[:, : SIDE * SIDE].std(1, dtype=np.float32) >= LEAST_CONTRAST)[row_of]
    found, (pairs, differences, unturned) = np.arange(len(files)), _pairs(small)
    for step, (furthest, most) in enumerate(STEPS, 1):
        family = joined(len(small), pairs[:, differences <= furthest])[row_of]
        upright = joined(len(small), pairs[:, (differences <= furthest) & unturned])[row_of]
        crowded = np.bincount(upright, unsettled)[upright] > min(most, max(2, len(files) // 2))
        few = np.bincount(family, crowded)[family] == 0
        found = np.where(unsettled & few, step * len(files) + family, found)
        unsettled &= ~few
    return found[file_of]
