"""The uni-skip encoder (Kiros et al. 2015), read from its published files."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from vqa.runtime.errors import VqaError

FILES = ("dictionary.txt", "utable.npy", "uni_skip.npz")


class _Inert:
    """Stands in for a NumPy class inside a pickle, and only notes what it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArraysOnly(pickle.Unpickler):
    """No class or function that the pickle names is ever imported or called."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        if (module.partition(".")[0], name) not in {
            ("numpy", "_reconstruct"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays are allowed")
        return _Inert


def _vector(array: _Inert) -> np.ndarray:
    *_, dtype, _, data = array.state
    data = data.arguments[0] if isinstance(data, _Inert) else data
    kind = {"f4": "<f4", "f8": "<f8"}[dtype.arguments[0]]
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, kind)


def _rows(path: Path, wanted: dict[str, int]) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        if not header(file)[2].hasobject:
            table = np.load(path, mmap_mode="r")
            return {word: table[row].ravel() for word, row in wanted.items()}
        arrays = _ArraysOnly(file, encoding="latin1").load().state[-1]
    return {word: _vector(arrays[row]) for word, row in wanted.items()}


def read(folder: Path, wanted: set[str]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The vectors of the `wanted` words, and the encoder as an nn.GRU state dict."""
    if absent := [name for name in FILES if not (folder / name).is_file()]:
        raise VqaError(f"{folder} lacks {', '.join(absent)}. A skip-thoughts folder has: {', '.join(FILES)}.")
    try:
        words = (
            line.decode(errors="replace").strip() for line in (folder / FILES[0]).read_bytes().split(b"\n")
        )
        rows = _rows(folder / FILES[1], {word: row for row, word in enumerate(words) if word in wanted})
        with np.load(folder / FILES[2]) as saved:
            # Both put the reset gate before the update gate; nn.GRU stacks the candidate after them.
            joined = {n: np.concatenate([saved[f"encoder_{n}"], saved[f"encoder_{n}x"]], -1).T for n in "WUb"}
        if any(len(vector) != joined["W"].shape[1] for vector in rows.values()):
            raise ValueError("the word vectors do not fit the encoder")
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        EOFError,
    ) as error:
        raise VqaError(
            f"{folder} does not hold skip-thought weights: {error}. Use the published files."
        ) from error
    gru = {"weight_ih_l0": joined["W"], "weight_hh_l0": joined["U"], "bias_ih_l0": joined["b"]}
    return {word: row.astype(np.float32) for word, row in rows.items()}, gru | {"bias_hh_l0": 0 * joined["b"]}
