"""SIGKILL `vqa extract` at random moments; a rerun must give an undisturbed store, byte for byte.

python benchmarks/kills.py [--kills 50]
"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

import generated
from measure import vqa

from vqa import open_store

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=50)
wanted, chance = parser.parse_args().kills, random.Random(0)


def contents(store: Path) -> dict[Path, bytes]:
    return {
        file.relative_to(store): file.read_bytes()
        for file in store.rglob("*")
        if file.is_file() and file.name != "lock"
    }


with tempfile.TemporaryDirectory() as folder:
    photos, clean, store = (
        generated.photos(Path(folder, "photos"), 1500, (64, 48)),
        Path(folder, "a"),
        Path(folder, "b"),
    )
    extract = [
        "extract",
        "--images",
        generated.questions(photos, 3000, 1500),
        "--backbone=resnet18",
        "--weights=random",
        "--size=96",
    ]
    longest, kills, stores, partial = vqa(*extract, "--out", clean).seconds, 0, 0, 0
    while kills < wanted:
        done = 0
        while True:
            moment = time.monotonic() + chance.uniform(0, longest) if kills < wanted else float("inf")
            result = vqa(
                *extract, "--out", store, until=lambda moment=moment: time.monotonic() > moment
            ).result
            if result:
                break
            kills += 1
            if (store / "zarr.json").exists():
                info = open_store(store).info(verify=True)
                assert not info["damaged_chunks"] and info["images"] >= done, "finished work was lost"
                done = info["images"]
                partial += 0 < done < 1500
        assert result["reused"] == done, "finished work was done again"
        assert contents(store) == contents(clean), "the stores differ"
        shutil.rmtree(store)
        stores += 1
print(f"{kills} kills, {partial} of which left a partly filled store; all {stores} stores ended identical.")
