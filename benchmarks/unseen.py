"""Answers and words that training never saw: the table of docs/clip.md.

python benchmarks/unseen.py STORE [--seeds 3] [--config default]

A fifth of the answers is held out, with every training question that has one. STORE is left as it is.
"""

import argparse
import json
import re
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measure import header, row

import vqa


def with_choices(rows: list[dict], others: list[dict]) -> list[dict]:
    """Three wrong choices each, drawn from the answers that `others` of its type have, as often as they have them."""
    made = []
    for asked in rows:
        alike = [o["answers"][0] for o in others if o["answer_type"] == asked["answer_type"]]
        wrong = [a for a in dict.fromkeys(rng.permutation(alike).tolist()) if a not in asked["answers"]][:3]
        if len(wrong) == 3:
            made.append(asked | {"choices": [asked["answers"][0], *wrong]})
    return made


def misspelt(asked: dict) -> dict:
    """Two neighbouring letters of the longest word change places."""
    word = max(re.findall(r"\w+", asked["question"]), key=len)
    at = rng.integers(1, max(2, len(word) - 1))
    wrong = word[:at] + word[at : at + 2][::-1] + word[at + 2 :]
    return asked | {"question": asked["question"].replace(word, wrong)}


def attach(store: Path, name: str, rows: list[dict]) -> None:
    file = store.with_name(f"{name}.jsonl")
    file.write_text("".join(json.dumps(asked) + "\n" for asked in rows))
    vqa.extract(out=store, questions=file)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--config", default="clip")
args = parser.parse_args()

rng, columns = np.random.default_rng(0), ["image", "question", "answers", "answer_type", "split"]
table = vqa.open_store(args.store).questions().select(columns).to_pylist()
train, test = ([asked for asked in table if asked["split"] == split] for split in ("train", "test"))
held = {answer for answer in sorted({asked["answers"][0] for asked in table}) if rng.random() < 0.2}
unseen, seen = ([asked for asked in test if (asked["answers"][0] in held) == out] for out in (True, False))
cases = {
    "A held-out answer among held-out ones": with_choices(unseen, unseen),
    "A held-out answer among known ones": with_choices(unseen, seen),
    "A known answer among held-out ones": with_choices(seen, unseen),
    "A known answer among known ones": with_choices(seen, seen),
    "No choices": seen,
    "No choices, and one word misspelt": list(map(misspelt, seen)),
}
with tempfile.TemporaryDirectory() as folder:
    store = shutil.copytree(args.store, Path(folder, "copy.zarr"))
    attach(store, "fewer", [asked for asked in train if asked["answers"][0] not in held])
    runs = [
        vqa.train(store, "fewer", args.config, seed=n, out=Path(folder, str(n))) for n in range(args.seeds)
    ]
    header(f"`{args.config}`", "Questions", "Accuracy")
    for number, (name, rows) in enumerate(cases.items()):
        attach(store, f"case{number}", rows)
        scores = [vqa.evaluate(run["run"], "test", dataset=f"case{number}")["accuracy"] for run in runs]
        row(name, len(rows), f"{statistics.mean(scores):.1f}")
