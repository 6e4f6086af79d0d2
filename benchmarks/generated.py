"""Inputs for the benchmarks, made from a seed."""

import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image
lazy import open_clip
lazy from safetensors.torch import save_file

from vqa.data import images, layout, writer
from vqa.pipeline import recipes

WORDS, ANSWERS, OPENINGS = 12_000, 3_000, 65  # VQA has 65 question types


def photo_name(number: int) -> str:
    return f"train2014/COCO_train2014_{number:012}.jpg"


def photos(folder: Path, count: int, size: tuple[int, int] = (640, 480)) -> Path:
    """JPEGs of about COCO's size in pixels and bytes. 64 pictures repeat, each file with its own last bytes."""
    rng, encoded = np.random.default_rng(0), []
    for _ in range(64):
        smooth = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size)
        grainy = np.asarray(smooth) + rng.normal(0, 8, (size[1], size[0], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=92)
        encoded.append(buffer.getvalue())
    (folder / "train2014").mkdir(parents=True)
    for number in range(count):
        (folder / photo_name(number)).write_bytes(encoded[number % 64] + b"%d" % number)
    return folder


def questions(folder: Path, count: int, pictures: int, spelt: list[str] | None = None) -> Path:
    """VQA 2.0 train files: 6.2 words a question, of which the first two are one of 65 openings, and ten
    answers. Other words are drawn evenly, so that they share fewer prefixes than real ones do. `spelt`
    has the words, for a tokeniser that would cut made-up ones into many pieces."""
    rng, spelt = np.random.default_rng(0), spelt or [f"w{n}" for n in range(WORDS)]
    lengths = rng.normal(6.2, 2, count).round().clip(3, 26).astype(int)
    words, openings = rng.integers(WORDS, size=(count, 24)), rng.integers(OPENINGS, size=count)
    answers = rng.integers(ANSWERS, size=(count, 3))
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, key: str, record) -> None:
        with (folder / name).open("w") as file:
            file.write(f'{{"{key}": [')
            file.writelines(
                ("," if n else "") + json.dumps({"question_id": n, "image_id": n % pictures} | record(n))
                for n in range(count)
            )
            file.write("]}")

    def asked(n: int) -> dict:
        return {
            "question": " ".join(
                [
                    f"a{openings[n] % 8} b{openings[n]}",
                    *(spelt[w] for w in words[n, : lengths[n] - 2].tolist()),
                ]
            )
            + "?"
        }

    def answered(n: int) -> dict:
        given = np.repeat(answers[n], [6, 3, 1]).tolist()
        references = [
            {"answer": f"x{a}", "answer_confidence": "yes", "answer_id": i} for i, a in enumerate(given, 1)
        ]
        return {
            "question_type": f"b{openings[n]}",
            "answer_type": "other",
            "multiple_choice_answer": f"x{given[0]}",
            "answers": references,
        }

    write("v2_OpenEnded_mscoco_train2014_questions.json", "questions", asked)
    write("v2_mscoco_train2014_annotations.json", "annotations", answered)
    (folder / "results.json").write_text(
        json.dumps([{"question_id": n, "answer": f"x{answers[n, 1]}"} for n in range(count)])
    )
    return folder


def towers(folder: Path) -> tuple[Path, list[str]]:
    """Random weights with ViT-B's text widths and hardly any depth, and words that are one piece each."""
    config = {
        "embed_dim": 512,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 1, "width": 64},
        "text_cfg": {"width": 512, "layers": 1, "mlp_ratio": 0.125},
    }
    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), file := folder / "open_clip_model.safetensors")
    pieces = open_clip.tokenizer.SimpleTokenizer().encoder
    return file, [piece[:-4] for piece in pieces if re.fullmatch("[a-z]{3,}</w>", piece)][:WORDS]


def store(path: Path, count: int) -> Path:
    """A store of the default shape with random features, as if from `photos`."""
    recipe = recipes.new(recipes.Flags(weights="random"))
    rng, table = np.random.default_rng(0), []
    grids = rng.integers(256, size=(64, *recipe.shape), dtype=np.uint8)
    with writer.locked(path):
        for start in range(0, count, layout.CHUNK_ROWS):
            rows = {
                row: [
                    grids[row % 64],
                    rng.random(recipe.channels, np.float32) / 255,
                    np.zeros(recipe.channels, np.float32),
                ]
                for row in range(start, min(count, start + layout.CHUNK_ROWS))
            }
            layout.write_chunk(path, recipe, start // layout.CHUNK_ROWS, rows)
            table += [
                images.Image(photo_name(row), "", 0, 0, images.DONE, row, row + 1, layout.checksum(parts))
                for row, parts in rows.items()
            ]
        writer.save_images(path, recipe, table)
    return path
