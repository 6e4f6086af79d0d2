"""From the way a question names its picture to the picture in the store. docs/extract.md states the rule."""

import filecmp
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vqa.data.images import IMAGE_SUFFIXES, Image
from vqa.data.questions import split_called
from vqa.errors import VqaError, some

_NUMBERED = re.compile(r"(?:(.+_)(?=\d{12}$))?(\d{1,18})", re.ASCII)
_COCO_FOLDER = r"(?:train|val|test)201[457]"
_COCO_PATH = re.compile(
    rf"(?:(?:^|/)coco_{_COCO_FOLDER}_|(?:^|/){_COCO_FOLDER}/)(\d{{12}})\.\w+$", re.IGNORECASE
)
_ELSEWHERE = re.compile(r"[a-z][\w+.-]*:/+|/+|~\w*/|(?:\.\./)+", re.IGNORECASE)  # a drive, a URL, a root
EXACT, OTHER_CASE, OTHER_EXTENSION, OTHER_FORM = range(4)


def coco_id(path: str) -> int | None:
    """The id of a picture that is COCO's by its name or its folder. Twelve digits alone may be anything."""
    match = _COCO_PATH.search(path)
    return int(match[1]) if match else None


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def _stem(name: str) -> str:
    stem, _, extension = _fold(name).rpartition(".")
    return stem if stem and len(extension) < 5 and extension[:1].isalpha() else _fold(name)


def _key(stem: str) -> str:
    """The same for every stem that may spell one name: 7, 007 and COCO_val2014_000000000007."""
    match = _NUMBERED.fullmatch(stem)
    return str(int(match[2])) if match else stem


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _spelling(typed: str, image: Image) -> int | None:
    """How far the file name `typed` is from that of a picture with its key; None if too far."""
    name = image.name.rpartition("/")[2]
    if typed == name:
        return EXACT
    if _fold(typed) in (_fold(name), _stem(name)):
        return OTHER_CASE
    if _stem(typed) == _stem(name):
        return OTHER_EXTENSION
    if typed.isdigit():
        return OTHER_FORM if coco_id(image.path) is None else None
    short, long = sorted([_stem(typed), _stem(name)], key=len)
    return OTHER_FORM if len(short) == 12 and coco_id(f"{long}.jpg") is not None else None


def _same_picture(file: str, image: Image) -> bool:
    with suppress(OSError):
        return Path(file).samefile(image.path) or filecmp.cmp(file, image.path, shallow=False)
    return False


class _Fit(NamedTuple):
    image: Image
    start: str  # the folder from which the typed path, or the ending of it that fits, leads to the picture
    spelling: int

    @property
    def way(self) -> tuple[str, str]:
        """How the typed path has to be read to arrive here."""
        return self.start, _fold(self.image.name.rpartition(".")[2]) if self.spelling > OTHER_CASE else ""


class _Typed(NamedTuple):
    parts: list[str]
    foreign: bool  # whether it starts somewhere that may not exist here
    place: str  # where it leads from its table


class Linker:
    def __init__(self, images: Iterable[Image], tables: Iterable[str] = ()) -> None:
        """`tables` are the folders that hold question files."""
        self._by_path = {image.path: image for image in images}
        self._folders, self._tables = {image.folder for image in self._by_path.values()}, set(tables)
        self.names = {image.name for image in self._by_path.values()}
        self.passed_over: dict[str, str] = {}  # for a path that was not found, a namesake that was not taken
        self._index, self._is_near = cache(self._endings), cache(self._may_reach)

    def _endings(self, folders: int) -> dict[tuple[str, ...], list[Image]]:
        """The pictures by their name's key and so many folders before it."""
        index: dict[tuple[str, ...], list[Image]] = {}
        for path, image in self._by_path.items():
            *above, name = path.rsplit("/", folders + 1)[1:]
            index.setdefault((*map(_fold, above), _key(_stem(name))), []).append(image)
        return index

    def _longest_ending(self, parts: list[str]) -> tuple[int, list[_Fit]]:
        """How many parts of a path match at most, and the pictures for which they do."""
        keys, length, images = {_key(_stem(parts[-1])), _key(_fold(parts[-1]))}, 0, []
        while length < len(parts):
            above = [_fold(part) for part in parts[len(parts) - 1 - length : -1]]
            if not (longer := [i for key in keys for i in self._index(length).get((*above, key), [])]):
                break
            length, images = length + 1, longer
        spelt = ((image, _spelling(parts[-1], image)) for image in images)
        return length, [_Fit(i, i.path.rsplit("/", length)[0], how) for i, how in spelt if how is not None]

    def _may_reach(self, home: str, start: str, folder: str, dropped: tuple[str, ...]) -> bool:
        """Whether `start` is neither another table's folder nor another split's."""
        inside = any(within(home, folder) for folder in self._folders)
        ours = {*map(split_called, dropped[-2:])}
        theirs = set()
        while start and not within(home, start):
            if inside and start in self._tables:
                return False
            theirs.add(split_called(posixpath.basename(start)) if within(start, folder) else None)
            start = start.rpartition("/")[0]
        ours |= {*map(split_called, home.removeprefix(start).split("/"))} if inside else set()
        ours, theirs = ours - {None}, theirs - {None}
        return not (ours and theirs) or bool(ours & theirs)

    def _fits(self, typed: dict[str, _Typed], home: str) -> dict[str, list[_Fit]]:
        """For each path, the pictures that it may mean."""
        found, dropped = {}, {}
        for text, (parts, foreign, place) in typed.items():
            length, fits = self._longest_ending(parts)
            if fits:
                self.passed_over[text] = fits[0].image.name
            dropped[text] = tuple(parts[: len(parts) - length])
            if foreign and any(within(place, folder) for folder in self._folders):
                fits = [
                    f for f in fits if _fold(f.image.path).startswith(_fold(posixpath.dirname(place)) + "/")
                ]
            elif dropped[text] and not foreign:
                fits = [f for f in fits if length > 1 and f.start in (home, f.image.folder)]
            found[text] = [f for f in fits if self._is_near(home, f.start, f.image.folder, dropped[text])]
        # Once a beginning is known to stand for a folder here, what follows it has to match.
        known = {
            (typed[t].foreign, dropped[t]) for t in typed if found[t] and (dropped[t] or not typed[t].foreign)
        }
        for text, lost in dropped.items():
            if any((typed[text].foreign, lost[:count]) in known for count in range(len(lost))):
                found[text] = []
        return found

    def _best(self, text: str, ranked: list[tuple[Any, _Fit]], source: str) -> _Fit:
        """Of fits with their ranks, lowest first, the one that stands alone."""
        ranked.sort(key=lambda pair: (pair[0], pair[1].image.name))
        best = ranked[0][1]
        tied = [fit.image for rank, fit in ranked if rank == ranked[0][0]]
        for other in tied[1:]:
            if (other.row is None or other.row != best.image.row) and not _same_picture(
                other.path, best.image
            ):
                raise _ambiguous(source, text, tied)
        return best

    def paths(
        self, texts: Sequence[str], home: str, source: str, root: str | None = None
    ) -> list[str | None]:
        """The pictures that a table in the folder `home` means. `root` is the image folder that came with it."""
        typed = {}
        for text in texts:
            path = posixpath.normpath(text.replace("\\", "/"))
            start = _ELSEWHERE.match(path)
            place = posixpath.normpath(posixpath.join(home, path))
            typed[text] = _Typed(path[start.end() if start else 0 :].split("/"), bool(start), place)
        chosen = {text: self._by_path.get(path.place) for text, path in typed.items()}
        if not all(chosen.values()):
            chosen = self._by_ending(typed, home, source, root) | {t: i for t, i in chosen.items() if i}
        return [image.name if (image := chosen.get(text)) else None for text in texts]

    def _by_ending(
        self, typed: dict[str, _Typed], home: str, source: str, root: str | None
    ) -> dict[str, Image | None]:
        @cache
        def distance(start: str, folder: str) -> tuple[int, int]:
            """Lower where the table and `start` share more of the image folder; then by what `start` is."""
            shared = posixpath.commonpath([home, start or "/"]) if start.startswith(home[:1]) else ""
            depth = shared.count("/") if within(shared, folder) else 0
            return -depth, [start == home, start == root, start in (folder, shared), True].index(True)

        winners, beaten = {}, set()
        for text, fits in self._fits(typed, home).items():
            if not fits:
                continue
            ranked = [
                ((f.spelling > OTHER_CASE, distance(f.start, f.image.folder), f.spelling), f) for f in fits
            ]
            best = winners[text] = self._best(text, list(ranked), source)
            if best.start != home and (beside := [fit.image for fit in fits if fit.start == home]):
                raise _ambiguous(source, text, [best.image, *beside])
            top = min(rank for rank, _ in ranked)
            beaten |= {fit.way for rank, fit in ranked if rank > top and fit.way != best.way}

        nearest = min((distance(fit.start, fit.image.folder)[0] for fit in winners.values()), default=0)
        chosen: dict[str, Image | None] = {}
        claims: dict[str, str] = {}
        for text, fit in winners.items():
            (depth, kind), (parts, foreign, place) = distance(fit.start, fit.image.folder), typed[text]
            written_out = foreign or (kind < 3 and len(parts) > 1)
            if fit.way != (home, "") and (fit.way in beaten or (depth > nearest and not written_out)):
                continue  # a namesake: the table's other pictures lie elsewhere
            present = posixpath.splitext(place)[1].lower() in IMAGE_SUFFIXES and posixpath.isfile(place)
            if present and not _same_picture(place, fit.image):
                continue  # the file that is meant exists, and is not in the store
            if foreign and fit.start == posixpath.dirname(fit.image.path):  # only its file name matched
                other = claims.setdefault(fit.image.name, text)
                if _fold(str(typed[other].parts[-2:-1])) != _fold(str(parts[-2:-1])):
                    raise VqaError(
                        f"{source}: {other!r} and {text!r} both end as {fit.image.name} does. "
                        "Write their paths from the image folder."
                    )
            chosen[text] = fit.image
        return chosen

    def coco(self, texts: Sequence[str], home: str, source: str) -> list[str | None]:
        """The photographs of a set that goes by COCO's ids, in either release's names."""
        numbers = [_key(_stem(text)) for text in texts]
        found: list[list[tuple[Any, _Fit]]] = []
        own, here = 0, False
        for text, number in zip(texts, numbers, strict=True):
            found.append([])
            for image in self._index(0).get((number,), []):
                name, official = image.name.rpartition("/")[2], coco_id(image.path) is not None
                if official or len(_stem(name)) == 12:
                    mask = not official or not name.lower().startswith("coco_")
                    in_place = re.search(rf"/{_COCO_FOLDER}/[^/]+$", image.path)
                    rank = mask and name.lower().endswith(".png"), not in_place, name != text, mask
                    found[-1].append((rank, _Fit(image, "", EXACT)))
                    here = here or within(image.path, home)
                else:
                    own += within(image.path, home)
        if not here and 2 * own > len(texts):  # COCO's format and file names, beside other pictures
            return self.paths(numbers, home, source)
        # Masks are PNGs under their photographs' 2017 names.
        if any(not rank[0] for fits in found for rank, _ in fits):
            found = [[(rank, fit) for rank, fit in fits if not rank[0]] for fits in found]
        return [
            self._best(t, fits, source).image.name if fits else None
            for t, fits in zip(texts, found, strict=True)
        ]


def _ambiguous(source: str, text: str, images: list[Image]) -> VqaError:
    return VqaError(
        f"{source}: the image {text!r} could be any of: {some([image.name for image in images])}. "
        "Write its path from the image folder, or move the others out of it."
    )
