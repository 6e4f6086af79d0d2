"""`vqa doctor`: what this machine has, and whether the fast paths are right on it."""

import os
import platform
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TypedDict

import msgspec
import numpy as np
import torch
from PIL import Image

from vqa.data.files import write_csv
from vqa.data.store import Store
from vqa.pipeline.encoder import Encoder
from vqa.pipeline.extract import extract
from vqa.pipeline.resnet import CONVOLUTIONS
from vqa.runtime import backends, linear
from vqa.runtime.backends.graphs import GRAPH
from vqa.runtime.blocks import first_line
from vqa.runtime.errors import VqaError, explained
from vqa.runtime.progress import silence
from vqa.runtime.sharing import computing
from vqa.trainer.evaluation.evaluate import evaluate
from vqa.trainer.fast import dropout, gru, optimiser, views
from vqa.trainer.runs.run import Run
from vqa.trainer.train import train

BLOCKS = (
    linear.LINEAR,
    dropout.DROPOUT,
    gru.GRU,
    views.POOLING,
    views.WEIGHTED_SUM,
    optimiser.OPTIMISER,
    GRAPH,
    *CONVOLUTIONS,
)
LIBRARIES = ("vqa", "torch", "torchvision", "timm", "numpy", "pyarrow", "zarr", "distributed", "pillow")
VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")
SMALL = {
    "embedding_width": 16,
    "gru_width": 32,
    "attention_width": 16,
    "fusion_width": 32,
    "batch_size": 8,
    "epochs": 3,
}
NO_CHANCE = dict.fromkeys(["dropout", "image_dropout", "question_dropout", "word_dropout"], 0)
PICTURES, SIZE = 40, 96


class Check(TypedDict):
    name: str
    ok: bool
    detail: str
    seconds: float


class Diagnosis(TypedDict):
    ok: bool
    system: str
    versions: dict[str, str]
    environment: dict[str, str]
    found: dict[str, str]
    device: str
    backend: str
    threads: int
    precision: dict[str, str]
    blocks: list[Check]
    unused_blocks: list[str]
    stages: list[Check]


def _check(name: str, work: Callable[[], str]) -> Check:
    start = time.monotonic()
    try:
        ok, detail = True, work()
    except Exception as error:  # whatever it is belongs in the report
        ok, detail = False, str(error) if isinstance(error, VqaError) else first_line(error)
    detail = detail.replace(str(Path.home()), "~")
    return {"name": name, "ok": ok, "detail": detail, "seconds": round(time.monotonic() - start, 2)}


def _compare(fault: Callable[[], str | None]) -> str:
    if problem := fault():
        raise VqaError(f"{problem}; plain PyTorch is used instead")
    return "agrees with the plain block"


def _extract(folder: Path, device: str) -> str:
    """On a Dask worker, against plain float32 kernels on the CPU."""
    pixels = np.random.default_rng(0).integers(256, size=(PICTURES, 6, 6, 3), dtype=np.uint8)
    pixels, names = pixels.repeat(SIZE // 6, 1).repeat(SIZE // 6, 2), [f"{n}.png" for n in range(PICTURES)]
    (folder / "in").mkdir()
    for name, picture in zip(names, pixels, strict=True):
        Image.fromarray(picture).save(folder / "in" / name)
    rows = [
        (name, "Is it bright?", "yes" if picture.mean() > 128 else "no")
        for name, picture in zip(names, pixels, strict=True)
    ]
    write_csv(folder / "in/questions.csv", ["image", "question", "answer"], rows)
    extract(
        folder / "in",
        folder / "store",
        backbone="resnet18",
        weights="random",
        size=SIZE,
        device=device,
        workers=1,
    )
    store = Store(folder / "store")
    exact = msgspec.structs.replace(store.recipe, dtype="float32", precision="fp32")
    plain = np.array(
        Encoder(exact, None, backends.choose("cpu", plain=True), torch.get_num_threads())(list(pixels))
    )
    fast, literal = (torch.from_numpy(x).flatten(1) for x in (store.read(names), plain))
    cosine = torch.cosine_similarity(fast, literal).min()
    if not cosine >= 0.999:
        raise VqaError(f"the features' lowest cosine with plain float32 is {cosine:.4f}")
    return f"{PICTURES} pictures; lowest cosine with plain float32 {cosine:.5f}"


def _train(folder: Path, device: str) -> str:
    """As by default, against plain float32 on the CPU."""
    train(folder / "store", set=SMALL | NO_CHANCE, out=folder / "fast", device=device)
    train(
        folder / "store",
        set=SMALL | NO_CHANCE | {"precision": "fp32"},
        out=folder / "plain",
        device="cpu",
        plain=True,
    )
    fast, plain = (Run.open(folder / name).history[-1]["loss"] for name in ("fast", "plain"))
    evaluate(folder / "fast", device=device)
    if not abs(fast - plain) <= 0.03 * plain:
        raise VqaError(f"the loss is {fast:.4f}, and {plain:.4f} in plain float32")
    return f"{SMALL['epochs']} epochs; loss {fast:.4f}, and {plain:.4f} in plain float32"


@explained
@computing()
def doctor(device: str = "auto") -> Diagnosis:
    """Needs no network and no data. The result names no user, host or file of yours."""
    found = {
        str(b): backends.fault(b) or b.describe()
        for b in dict.fromkeys([*backends.find("auto"), backends.Cpu()])
    }
    backend = backends.choose(device)
    blocks = [
        _check(b.name, partial(_compare, partial(b.fault, backend))) for b in BLOCKS if b.offered(backend)
    ]
    with tempfile.TemporaryDirectory() as folder, silence():
        stages = [
            _check(name, partial(stage, Path(folder), device))
            for name, stage in [("extract", _extract), ("train", _train)]
        ]
    halves = {"extract": backend.inference_half, "train": backend.training_half}
    return {
        "ok": all(check["ok"] for check in blocks + stages),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in LIBRARIES},
            "torch": torch.__version__,
        },
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "found": found,
        "device": str(backend.device),
        "backend": backend.name,
        "threads": torch.get_num_threads(),
        "precision": {
            stage: str(half or torch.float32).removeprefix("torch.") for stage, half in halves.items()
        },
        "blocks": blocks,
        "unused_blocks": [block.name for block in BLOCKS if not block.offered(backend)],
        "stages": stages,
    }
