"""Walking an image folder."""

import os
from collections import deque
from pathlib import Path

from vqa.data import readers
from vqa.data.images import IMAGE_SUFFIXES, Image
from vqa.runtime.errors import VqaError

_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}


def scan(root: Path) -> tuple[list[Image], list[Path]]:
    """The images under `root`, by name, and the files that may hold questions.

    Hidden files and stores are passed over. Links are followed, and each folder is entered once.
    """
    if not root.is_dir():
        raise VqaError(f"{root} is not a folder. Check the path.")
    folder = root.as_posix()
    images, others = [], []
    seen = set()
    queue = deque([""])
    while queue:
        prefix = queue.popleft()
        status = (root / prefix).stat()
        if (status.st_dev, status.st_ino) in seen or (root / prefix / "zarr.json").exists():
            continue
        seen.add((status.st_dev, status.st_ino))
        subfolders = []
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if entry.name.startswith((".", "~$")) or entry.name in _LITTER:
                    continue
                suffix = "." + entry.name.rpartition(".")[2].lower()
                try:
                    if entry.is_dir():
                        subfolders.append((entry.name, entry.is_symlink()))
                    elif suffix in IMAGE_SUFFIXES:
                        status = entry.stat()
                        images.append(Image(prefix + entry.name, folder, status.st_size, status.st_mtime_ns))
                    elif suffix in readers.SUFFIXES and entry.is_file():
                        others.append(entry.path)
                except OSError:  # a link to nowhere, or to itself
                    if suffix in IMAGE_SUFFIXES:
                        images.append(Image(prefix + entry.name, folder, 0, 0))
        for name, linked in sorted(subfolders):
            if not (linked and root.is_relative_to((root / prefix / name).resolve())):
                # Links wait, so that a folder goes by its own name.
                (queue.append if linked else queue.appendleft)(f"{prefix}{name}/")
    for image in images:
        try:
            image.name.encode()
        except UnicodeError:
            raise VqaError(f"The name of {image.path} is not UTF-8. Rename the file.") from None
    images.sort(key=lambda image: image.name)
    return images, [Path(path) for path in sorted(others)]
