"""Training beside busy cores, the memory that large pictures take, and linking many rows.

python benchmarks/shared_machine.py
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import generated
from measure import header, row, run, vqa
from PIL import Image

from vqa.data.images import Image as Line
from vqa.data.linking import Linker
from vqa.runtime.machine import cores

MODELS = {"`default`": {}, "Widths of 128": {"gru_width": 128, "fusion_width": 128, "embedding_width": 32}}
# torch is imported first, so that no variable can set how its threads wait.
TRAIN = "import json, torch, vqa; print(json.dumps(vqa.train({!r}, set={!r}, epochs=2, out={!r})))"


def rate(store: Path, settings: dict, busy: int, threads: int) -> float:
    with ExitStack() as stack:
        for _ in range(busy):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        script = TRAIN.format(str(store), settings, stack.enter_context(tempfile.TemporaryDirectory()))
        trained = run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    return trained.result["questions_per_second"]


def training(work: Path) -> None:
    store, half = generated.store(work / "feats.zarr", 1200), max(1, cores() // 2)
    vqa("extract", "--out", store, "--questions", generated.questions(work / "questions", 3600, 1200))
    header("Questions/s, median of 3", "Idle", "Half the cores busy", "The same, on half the threads")
    for name, settings in MODELS.items():
        cases = [(0, cores()), (half, cores()), (half, half)]
        rates = [[rate(store, settings, *case) for case in cases] for _ in range(3)]
        row(name, *(f"{median(column):,.0f}" for column in zip(*rates, strict=True)))


def large_pictures(work: Path) -> None:
    folder = generated.photos(work / "large", 128, (64, 48))
    Image.effect_noise((2040, 1530), 20).resize((16320, 12240)).convert("RGB").save(work / "large.jpg")
    for number in range(0, 128, 16):
        (folder / generated.photo_name(number)).write_bytes(
            (work / "large.jpg").read_bytes() + b"%d" % number
        )
    header("Eight 200-megapixel JPEGs among 128", "Peak memory of all processes", "Seconds")
    for workers in (1, 2, 4):
        flags = ["--backbone=resnet18", "--weights=random", "--size=64", f"--workers={workers}"]
        done = vqa("extract", "--images", folder, "--out", work / f"{workers}.zarr", *flags, watch=True)
        row(f"`--workers {workers}`", f"{max(done.memory) / 1e9:.1f} GB", f"{done.seconds:.0f}")


def linking() -> None:
    header("Linking folders that each hold `source.jpg`, seconds", "8,000", "80,000")
    for form in ("all/c{}/source.jpg", "c{}/source.jpg", "/mnt/c{}/source.png"):
        seconds = []
        for count in (8_000, 80_000):
            start = time.perf_counter()
            linker = Linker(Line(f"all/c{n}/source.jpg", "/data", 1, 1) for n in range(count))
            assert all(linker.paths([form.format(n) for n in range(count)], "/data", "table"))
            seconds.append(f"{time.perf_counter() - start:.2f}")
        row(f"`{form.format(7)}`", *seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        linking()
        large_pictures(Path(folder))
        training(Path(folder))
