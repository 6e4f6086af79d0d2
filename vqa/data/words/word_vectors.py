"""GloVe and word2vec files, streamed and filtered to a vocabulary."""

import gzip
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from itertools import chain
from pathlib import Path

import numpy as np

from vqa.runtime.errors import VqaError


def _binary(stream: BufferedIOBase, count: int, width: int) -> Iterator[tuple[bytes, bytes]]:
    buffer, at = b"", 0
    for _ in range(count):
        while (space := buffer.find(b" ", at)) < 0 or len(buffer) < space + 1 + 4 * width:
            if not (more := stream.read(1 << 20)) or len(buffer) - at > 1 << 20:
                raise ValueError("it ends early")
            buffer, at = buffer[at:] + more, 0
        word, at = buffer[at:space].lstrip(b"\n"), space + 1 + 4 * width
        yield word, buffer[space + 1 : at]


def read_vectors(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    """`.bin` is word2vec's binary format and anything else is text; either may end in `.gz`.

    A word takes the vector of its lower-case spelling, or else of the first other one.
    """
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    binary, found = ".bin" in suffixes, {}
    try:
        with gzip.open(path) if ".gz" in suffixes else path.open("rb") as stream:
            first = stream.readline(1 << 20).removeprefix(b"\xef\xbb\xbf")
            header = len(first.split()) == 2 and all(part.isdigit() for part in first.split())
            width = int(first.split()[1]) if header else len(first.split()) - 1
            if not 0 < width <= 16_384 or (binary and not header):
                raise ValueError("its first line is neither a vector nor a count and a width")
            lines = (line.split(None, 1) for line in chain([] if header else [first], stream) if line.strip())
            for token, numbers in _binary(stream, int(first.split()[0]), width) if binary else lines:
                spelt = token.decode(errors="replace")
                word = spelt.casefold()
                if word not in wanted or (word in found and spelt != word):
                    continue
                if binary:
                    vector = np.frombuffer(numbers, "<f4").copy()
                elif len(fields := numbers.split()) > width:
                    continue  # GloVe 840B has tokens with spaces in them; this is only the start of one
                else:
                    vector = np.array(fields, np.float32)
                if len(vector) != width or not np.isfinite(vector).all():
                    raise ValueError(f"{spelt!r} does not have {width} finite numbers")
                found[word] = vector
    except (ValueError, EOFError, OSError, zlib.error) as error:
        raise VqaError(
            f"{path} is not a GloVe or word2vec file: {error}. A binary file must be named .bin."
        ) from error
    return found
