"""What a picture's path says, and when two spellings are one name."""

import re
import unicodedata

from vqa.data.images import Image

EXACT, SAME_FILE_TYPE, OTHER_EXTENSION = range(3)
COCO_FOLDER = r"(?:train|val|test)201[457]"
_COCO_PATH = re.compile(rf"(?:^|/)(?:coco_{COCO_FOLDER}_|{COCO_FOLDER}/)(\d{{12}})\.\w+$", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:.+_(?=\d{12}$))?(\d{1,18})", re.ASCII)
_DERIVED = re.compile(
    r"(?<![a-z])(?:mask|thumb|thumbnail|preview|overlay|seg|segmentation|panoptic|stuff|stuffthingmap|pixelmap|depth)s?(?![a-z])"
)


def coco_id(path: str) -> int | None:
    """The id of a picture that is COCO's by its name or its folder. Twelve digits alone may be anything."""
    match = _COCO_PATH.search(path)
    return int(match[1]) if match else None


def is_derived(folders: str) -> bool:
    """Whether these folders are named for what is made from pictures, and keeps their names."""
    return bool(_DERIVED.search(folders.lower()))


def fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def stem(name: str) -> str:
    bare, _, extension = fold(name).rpartition(".")
    return bare if bare and len(extension) < 5 and extension[:1].isalpha() else fold(name)


def key(bare: str) -> str:
    """The same for every stem that may spell one name: 7, 007 and COCO_val2014_000000000007."""
    match = _NUMBERED.fullmatch(bare)
    return str(int(match[1])) if match else bare


def spelling(typed: str, image: Image) -> int | None:
    """How far the file name `typed` is from that of a picture with its key; None if too far."""
    name = image.name.rpartition("/")[2]
    if typed == name:
        return EXACT
    if fold(typed) in (fold(name), stem(name)):
        return SAME_FILE_TYPE
    if stem(typed) == stem(name):
        return OTHER_EXTENSION
    if typed.isdigit():
        return OTHER_EXTENSION if coco_id(image.path) is None else None
    short, long = sorted([stem(typed), stem(name)], key=len)
    if len(short) != 12 or coco_id(f"{long}.jpg") is None:
        return None
    return SAME_FILE_TYPE if fold(typed)[-4:] == fold(name)[-4:] else OTHER_EXTENSION
