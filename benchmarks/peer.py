"""The clip preset beside a small vision-language model, on the same test questions, by the same metric.

python benchmarks/peer.py OUT --images DIR [--questions PATH] [--count 300]

The peer is zero-shot. Ours trains on the set's training split, and that cost is counted. Needs the `text` extra.
A rerun into OUT keeps the store and the run, with the seconds that they took.
"""

import argparse
import json
import os
import resource
import time
from pathlib import Path

import numpy as np
import torch
from measure import header, row, vqa
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vqa import load_run, open_store
from vqa.data.metric import percent
from vqa.data.scorer import Answer, Scorer
from vqa.data.splits import of_splits
from vqa.runtime.backends import Cpu
from vqa.runtime.machine import keep_freed_memory

PEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "{}?\nAnswer the question using a single word."
TILED = 5  # its processor's default cuts a picture into up to 17 tiles, which is timed on so many questions


def once(name: str, *arguments) -> float:
    """The CPU-seconds of a command and its workers."""
    if not (file := args.out / f"{name}.json").exists():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        vqa(name, *arguments, "--device=cpu", env=os.environ | {"XDG_CACHE_HOME": str(args.out / "cache")})
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        file.write_text(json.dumps(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime))
    return json.loads(file.read_text())


def peer(tiles: bool):
    processor = AutoProcessor.from_pretrained(PEER, do_image_splitting=tiles)
    model = AutoModelForImageTextToText.from_pretrained(
        PEER, dtype=Cpu().training_half or torch.float32
    ).eval()

    def ask(file: str, question: str) -> str:
        text = PROMPT.format(question.rstrip(" ?").capitalize())
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        given = processor(text=prompt, images=[Image.open(file).convert("RGB")], return_tensors="pt").to(
            model.dtype
        )
        said = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given["input_ids"].shape[1] :]
        return processor.decode(said, skip_special_tokens=True).strip().rstrip(".")

    return ask


def answered(ask, asked: list[tuple[str, str]]) -> tuple[list[str], float]:
    """The answers, and the CPU-seconds for each once the model is loaded and warm."""
    ask(*asked[-1])
    start = time.process_time()
    return [ask(*pair) for pair in asked], (time.process_time() - start) / len(asked)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=lambda text: Path(text).absolute())
parser.add_argument("--images", required=True)
parser.add_argument("--questions")
parser.add_argument("--count", type=int, default=300)
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
)

more = ["--questions", args.questions] if args.questions else []
extraction = once(
    "extract", "--images", args.images, *more, "--backbone=clip", "--out", args.out / "clip.zarr"
)
training = once("train", "--features", args.out / "clip.zarr", "--out", args.out / "run")

store = open_store(args.out / "clip.zarr")
test = of_splits(store.questions(), "test")
test = test.take(np.random.default_rng(0).permutation(len(test)))
firsts = np.unique(test["image"].to_numpy(), return_index=True)[
    1
]  # one question a picture, so that each is new
test = test.take(np.sort(firsts)[: args.count])
asked = list(
    zip((i.path for i in store.find(test["image"].to_pylist())), test["question"].to_pylist(), strict=True)
)

keep_freed_memory()
torch.set_num_threads(1)  # so that no core is counted for waiting
ours = load_run(args.out / "run", device="cpu")
results = {
    "`clip`, trained": answered(lambda *pair: ours.ask(*pair)[0].answer, asked),
    "SmolVLM-256M, zero-shot, one tile": answered(peer(False), asked),
    "The same, tiled as by default": (None, answered(peer(True), asked[:TILED])[1]),
}
(args.out / "answers.json").write_text(json.dumps([test["answers"].to_pylist(), *results.values()]))
header(f"{len(test)} questions", "Accuracy", "CPU-seconds a question", "Ratio", "Beforehand")
each, spent = (
    results["`clip`, trained"][1],
    f"{extraction:.0f} to extract {len(store.names):,} pictures, {training:.0f} to train",
)
for name, (answers, seconds) in results.items():
    score = percent(Scorer(test).scores([[Answer(answer, 1)] for answer in answers])) if answers else ""
    row(name, score, f"{seconds:.2f}", f"{seconds / each:.1f}x", spent if name.startswith("`clip`") else "")
