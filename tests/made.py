"""Small data sets in the official formats. Each picture has one colour, which the questions ask about.

Run as a script, it writes all of them into a folder.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
lazy import open_clip
lazy import torch
lazy from safetensors.torch import save_file

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 40),
    "light blue": (120, 180, 255),
    "yellow": (240, 230, 20),
}
NAMES = list(COLOURS)
SUBSETS = {"train2014": range(1, 49), "val2014": range(101, 117), "test2015": range(201, 209)}
CHOICES = [*NAMES, "yes", "no", *map(str, range(12))]


def colour(number):
    return NAMES[number % len(NAMES)]


def picture(path, number, size=(48, 36)):
    noise = np.random.default_rng(number).integers(-20, 20, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + COLOURS[colour(number)]).clip(0, 255).astype(np.uint8)).save(path)
    return path


def scene(path, number, size=64):
    """A picture that looks like no other."""
    blotches = np.random.default_rng(number).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blotches).resize((size, size * 3 // 4)).save(path)
    return Path(path)


def pictures(folder, count, start=0):
    return [picture(folder / f"{number:04}.png", number) for number in range(start, start + count)]


def asked(number):
    """(question, answer, question type, answer type) about one picture."""
    return [
        ("What color is the wall?", colour(number), "what color", "other"),
        ("Is the wall red?", "yes" if colour(number) == "red" else "no", "is the", "yes/no"),
        ("How many walls are there?", "1", "how many", "number"),
    ]


def coco(folder):
    for subset, numbers in SUBSETS.items():
        for number in numbers:
            picture(folder / subset / f"COCO_{subset}_{number:012}.jpg", number)
    return folder


def vqa_files(folder, version=2):
    folder.mkdir(parents=True, exist_ok=True)
    prefix = "v2_" if version == 2 else ""
    for subset, numbers in {**SUBSETS, "test-dev2015": SUBSETS["test2015"][:3]}.items():
        rows = [(10 * n + k, n, *parts) for n in numbers for k, parts in enumerate(asked(n))]
        questions = [{"question_id": id_, "image_id": n, "question": text} for id_, n, text, *_ in rows]
        files = {f"OpenEnded_mscoco_{subset}_questions": {"task_type": "Open-Ended", "questions": questions}}
        if version == 1:
            with_choices = [question | {"multiple_choices": CHOICES} for question in questions]
            files[f"MultipleChoice_mscoco_{subset}_questions"] = {"questions": with_choices}
        if "test" not in subset:
            notes = [
                {
                    "question_id": id_,
                    "image_id": n,
                    "question_type": question_type,
                    "answer_type": answer_type,
                    "answers": [
                        {"answer": a, "answer_id": i} for i, a in enumerate([answer] * 9 + ["unsure"], 1)
                    ],
                }
                for id_, n, _, answer, question_type, answer_type in rows
            ]
            files[f"mscoco_{subset}_annotations"] = {"annotations": notes}
        for name, content in files.items():
            (folder / f"{prefix}{name}.json").write_text(json.dumps(content))
    return folder


def cocoqa(folder):
    for split, subset in [("train", "train2014"), ("test", "val2014")]:
        rows = [(n, "what color is the wall", colour(n), 2) for n in SUBSETS[subset]]
        (folder / split).mkdir(parents=True)
        for name, column in zip(
            ["img_ids", "questions", "answers", "types"], zip(*rows, strict=True), strict=True
        ):
            (folder / split / f"{name}.txt").write_text("".join(f"{value}\n" for value in column))
    return folder


def daquar(folder):
    for split, numbers in [("train", range(1, 25)), ("test", range(25, 33))]:
        lines = []
        for n in numbers:
            picture(folder / "images" / f"image{n}.png", 300 + n)
            lines += [f"what is on the desk in the image{n} ?", "book, pen" if n % 2 else "pen, book"]
        (folder / f"qa.894.raw.{split}.txt").write_text("\n".join(lines) + "\n")
    return folder


def visual_genome(folder):
    """Images 1 and 2 are COCO val images 101 and 102, saved anew."""
    entries, data = [], []
    for n in range(1, 7):
        picture(folder / "VG_100K" / f"{n}.jpg", 100 + n, (50, 40))
        entries.append({"id": n, "qas": [{"qa_id": n, "question": f"Which shade {n}?", "answer": "Red."}]})
        data.append({"image_id": n, "coco_id": 100 + n if n < 3 else None})
    (folder / "question_answers.json").write_text(json.dumps(entries))
    (folder / "image_data.json").write_text(json.dumps(data))
    return folder


def table(path, rows, header=("image", "question", "answer")):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def own(folder, count=24):
    files = pictures(folder, count)
    table(folder / "questions.csv", [(f.name, q, a) for n, f in enumerate(files) for q, a, *_ in asked(n)])
    return folder


TOWERS = {
    "embed_dim": 24,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 48, "patch_size": 8, "layers": 2, "width": 32, "head_width": 16},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def towers(folder, config=TOWERS, pixels=None):
    """A tiny CLIP with random weights, as open_clip publishes one. Returns its file and the model."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    settings = {key: value for key, value in config.items() if key != "custom_text"}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = (open_clip.CustomTextCLIP if config.get("custom_text") else open_clip.CLIP)(**settings).eval()
    save_file(model.state_dict(), file := folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": pixels}))
    return file.absolute(), model


def everything(folder):
    vqa_files(vqa_files(coco(folder / "coco")), version=1)
    cocoqa(folder / "cocoqa")
    own(folder / "photos")
    picture(folder / "photo.jpg", 0)
    towers(folder / "towers")


if __name__ == "__main__":
    everything(Path(sys.argv[1]))
