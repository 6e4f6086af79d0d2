"""From the way a question names its image to the image's name in the store."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from vqa.data.images import Image
from vqa.errors import VqaError, some

_COCO_NAME = re.compile(r"(?:^|/)(?:COCO_[a-z]+\d{4}_)?(\d{12})\.\w+$", re.IGNORECASE)


def coco_id(name: str) -> int | None:
    """The id in a COCO file name, of the 2014 or the 2017 release."""
    match = _COCO_NAME.search(name)
    return int(match[1]) if match else None


def _fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _bare(path: str) -> str:
    return posixpath.splitext(path)[0]


class Linker:
    def __init__(self, images: Iterable[Image]) -> None:
        self._by_name = {image.name: image for image in images}

    @cached_property
    def _by_stem(self) -> dict[str, list[Image]]:
        found: dict[str, list[Image]] = {}
        for name, image in self._by_name.items():
            found.setdefault(_bare(_fold(posixpath.basename(name))), []).append(image)
        return found

    @cached_property
    def _by_coco_id(self) -> dict[int | None, str]:
        # One id is one photograph, whichever release it comes from.
        return {coco_id(name): name for name in sorted(self._by_name)}

    def _candidates(self, typed: str, home: str) -> list[Image]:
        """The images that `typed` may mean, by the strictest rule that finds any."""
        path = posixpath.normpath(typed.replace("\\", "/"))
        beside = posixpath.normpath(posixpath.join(home, path))
        tail = _fold(beside if path.startswith("../") else "/" + path.lstrip("/"))
        base = posixpath.basename(tail)
        near = [i for stem in dict.fromkeys([base, _bare(base)]) for i in self._by_stem.get(stem, [])]
        return (
            [i for i in near if i.name == path or i.path == beside]
            or [i for i in near if _fold(i.path).endswith(tail)]
            or [i for i in near if _bare(_fold(i.path)).endswith(tail)]
        )

    def resolve(self, typed: str, home: str, source: str) -> str | None:
        """The image that `typed` means in a file that lies in the folder `home`, if the store has it."""
        number = coco_id(typed)
        if number is not None and posixpath.basename(typed) == typed and typed not in self._by_name:
            return self._by_coco_id.get(number)
        found = self._candidates(typed, home)
        if len({image.name if image.row is None else image.row for image in found}) > 1:
            raise VqaError(
                f"{source}: the image {typed!r} could be any of: {some([image.name for image in found])}. "
                "Write its path from the image folder."
            )
        return found[0].name if found else None

    def link(self, table: pa.Table, source: str) -> pa.Table:
        """Fill `image` from `image_as_typed`. What cannot be found stays as typed, to be named later."""
        home = table.schema.metadata[b"folder"].decode()
        typed = table["image_as_typed"].combine_chunks().dictionary_encode()
        names = [self.resolve(name, home, source) or name for name in typed.dictionary.to_pylist()]
        linked = pa.array(names, pa.string()).take(typed.indices)
        return table.set_column(table.schema.get_field_index("image"), "image", linked)

    def unknown(self, table: pa.Table) -> list[str]:
        return [name for name in pc.unique(table["image"]).to_pylist() if name not in self._by_name]
