"""A row of docs/accuracy.md: train with several seeds, and score each on the test split.

python benchmarks/accuracy.py OUT -- --features feats.zarr --dataset cocoqa [more `vqa train` flags]
"""

import argparse
import statistics
from pathlib import Path

from measure import row, vqa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("flags", nargs="+")
args = parser.parse_args()

runs = [args.out / f"seed{seed}" for seed in range(args.seeds)]
trained = [vqa("train", *args.flags, f"--seed={seed}", "--out", run) for seed, run in enumerate(runs)]
scores = [vqa("eval", run, "--split=test").result["accuracy"] for run in runs]
row(
    " ".join(args.flags),
    f"validation {statistics.mean(t.result['accuracy'] for t in trained):.1f}",
    f"test {statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f} {scores}",
    f"ensemble {vqa('eval', *runs, '--split=test').result['accuracy']:.2f}",
    f"{statistics.mean(t.seconds for t in trained):.0f} s a run",
)
