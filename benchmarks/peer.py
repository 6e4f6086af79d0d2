"""The clip preset beside a small vision-language model, on the same test questions, by the same metric.

python benchmarks/peer.py OUT --images DIR [--questions PATH] [--count 300] [--backbones clip ViT-B-32.openai]

The peer is zero-shot. Ours trains on the set's training split, and that cost is counted. Needs the `text` extra.
A rerun into OUT keeps the stores, the runs and the peer's answers, and times a question again.
"""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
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
TIMED, TIMED_IN_TILES = 12, 2  # questions. The peer's processor cuts a picture into up to 17 tiles by default
Ask = Callable[[str, str], str]


def kept(name: str, work: Callable[[], object]):
    if not (file := args.out / f"{name}.json").exists():
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


def cpu_seconds(*arguments) -> float:
    """Of a command and its workers, with no text encoded beforehand."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    vqa(*arguments, "--device=cpu", env=os.environ | {"XDG_CACHE_HOME": str(args.out / "cache")})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def prepared(backbone: str) -> str:
    store, more = args.out / f"{backbone}.zarr", ["--questions", args.questions] if args.questions else []
    extract = "extract", "--images", args.images, *more, "--backbone", backbone, "--out", store
    extraction = kept(f"{backbone}-extract", lambda: cpu_seconds(*extract))
    training = kept(
        f"{backbone}-train", lambda: cpu_seconds("train", "--features", store, "--out", args.out / backbone)
    )
    return f"{extraction:,.0f} to extract, {training:,.0f} to train"


def ours(backbone: str) -> Ask:
    model = load_run(args.out / backbone, device="cpu")
    return lambda file, question: model.ask(file, question)[0].answer


def peer(tiles: bool) -> Ask:
    processor = AutoProcessor.from_pretrained(PEER, do_image_splitting=tiles)
    model = AutoModelForImageTextToText.from_pretrained(PEER, dtype=Cpu().training_half or torch.float32)

    def ask(file: str, question: str) -> str:
        text = PROMPT.format(question.rstrip(" ?").capitalize())
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        picture = Image.open(file).convert("RGB")
        given = processor(text=prompt, images=[picture], return_tensors="pt").to(model.dtype)
        said = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given["input_ids"].shape[1] :]
        return processor.decode(said, skip_special_tokens=True).strip().rstrip(".")

    return ask


def timed(ask: Ask, count: int = TIMED) -> float:
    """CPU-seconds for a new picture and question, once the model is loaded and warm."""
    ask(*asked[-1])
    start = time.process_time()
    for pair in asked[:count]:
        ask(*pair)
    return (time.process_time() - start) / count


def accuracy(answers: list[str]) -> float:
    return percent(Scorer(test).scores([[Answer(answer, 1)] for answer in answers]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=lambda text: Path(text).absolute())
parser.add_argument("--images", required=True)
parser.add_argument("--questions")
parser.add_argument("--count", type=int, default=300)
parser.add_argument("--backbones", nargs="+", default=["clip"])
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
)
spent = {backbone: prepared(backbone) for backbone in args.backbones}

store = open_store(args.out / f"{args.backbones[0]}.zarr")
test = of_splits(store.questions(), "test")
test = test.take(np.random.default_rng(0).permutation(len(test)))
firsts = np.unique(test["image"].to_numpy(), return_index=True)[1]  # one question a picture, so each is new
test = test.take(np.sort(firsts)[: args.count])
files = (image.path for image in store.find(test["image"].to_pylist()))
asked = list(zip(files, test["question"].to_pylist(), strict=True))

keep_freed_memory()
torch.set_num_threads(1)  # so that no core is counted for waiting
whole = peer(tiles=False)
answers = kept(f"peer-{args.count}", lambda: [whole(*pair) for pair in asked])
seconds = timed(whole)
header(f"{len(test)} questions", "Accuracy", "CPU-seconds a question", "Cheaper by", "CPU-seconds beforehand")
row("SmolVLM-256M, zero-shot, the picture as one tile", accuracy(answers), f"{seconds:.2f}", "", "")
row("The same in tiles, as by default", "", f"{timed(peer(tiles=True), TIMED_IN_TILES):.1f}", "", "")
for backbone in args.backbones:
    each = timed(ask := ours(backbone))
    score = accuracy([ask(*pair) for pair in asked])
    row(f"`--backbone {backbone}`, trained", score, f"{each:.2f}", f"{seconds / each:.1f}x", spent[backbone])
