"""Asking a trained model about any picture."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vqa.app import overlay
from vqa.data.files import AnyPath, write_csv
from vqa.data.linking import Linker
from vqa.data.questions import require_question
from vqa.data.readers import table as tables
from vqa.errors import VqaError, at_least_one, some
from vqa.hardware import pick_device
from vqa.pipeline.decode import as_seen, decode, read_image_file
from vqa.pipeline.encoder import NOT_FINITE, Encoder, resize
from vqa.pipeline.find import scan
from vqa.pipeline.weights import locate_for
from vqa.progress import bar
from vqa.trainer.evaluate import Runs, open_runs
from vqa.trainer.model.answer import Choices
from vqa.trainer.model.network import Inputs
from vqa.trainer.ranking import Answer, rank
from vqa.trainer.scoring import BATCH_SIZE
from vqa.trainer.text import Ragged

Picture = AnyPath | bytes | Image.Image
PICTURES_REMEMBERED = 4


def _contents(image: AnyPath | bytes) -> bytes:
    return image if isinstance(image, bytes) else read_image_file(Path(image))


class Model:
    """A run, or an ensemble of runs, with the backbone that made its features."""

    def __init__(self, runs: Runs, weights: AnyPath | None = None, device: str = "auto") -> None:
        self.runs, self.device = open_runs(runs), pick_device(device)
        self._networks = [run.trained(self.device) for run in self.runs]
        self._encoders = {
            recipe: Encoder(
                recipe,
                locate_for(recipe, str(weights) if weights else None),
                self.device,
                torch.get_num_threads(),
            )
            for recipe in {run.recipe for run in self.runs}
        }
        # Keyed by content, so further questions cost no backbone pass, and an edited file is seen afresh.
        self._from_file = lru_cache(PICTURES_REMEMBERED)(lambda data: self._encode(decode(data)))
        self._from_pixels = lru_cache(PICTURES_REMEMBERED)(
            lambda *raw: self._encode(Image.frombytes("RGB", *raw))
        )

    def _encode(self, picture: Image.Image) -> tuple[Image.Image, list[list[Tensor]]]:
        """A small copy to draw on, and for each run the row that its store would hold."""
        rows = {}
        for recipe, encoder in self._encoders.items():
            if (parts := encoder([resize(picture, recipe.size)])[0]) is None:
                raise VqaError(NOT_FINITE)
            rows[recipe] = [torch.from_numpy(part[None]).to(self.device) for part in parts]
        picture.thumbnail((overlay.LARGEST, overlay.LARGEST))
        return picture, [rows[run.recipe] for run in self.runs]

    def _look(self, image: Picture) -> tuple[Image.Image, list[list[Tensor]]]:
        try:
            if isinstance(image, Image.Image):
                picture = as_seen(image)
                return self._from_pixels(picture.size, picture.tobytes())
            return self._from_file(_contents(image))
        except (OSError, VqaError) as error:
            name = "the picture" if isinstance(image, bytes | Image.Image) else image
            raise VqaError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error

    @torch.no_grad()
    def _forward(self, image: Picture, questions: list[str]) -> list[tuple[Tensor, Tensor | None]]:
        for question in questions:
            require_question(question, "Cannot answer")
        outputs, image_of = [], np.zeros(len(questions), np.int64)
        for run, network, stored in zip(self.runs, self._networks, self._look(image)[1], strict=True):
            asked = run.encode(questions, remember=False)
            asked = asked.padded() if isinstance(asked, Ragged) else asked
            outputs.append(network(Inputs.of(stored, image_of, asked, self.device)))
        return outputs

    @torch.no_grad()
    def ask_many(
        self, image: Picture, questions: Sequence[str], choices: Choices | None = None, top: int = 5
    ) -> list[list[Answer]]:
        """`ask` for several questions about one picture. `choices` has an entry for each."""
        at_least_one(top=top)
        answered = []
        for start in range(0, len(questions), BATCH_SIZE):
            batch = list(questions[start : start + BATCH_SIZE])
            given = choices[start : start + BATCH_SIZE] if choices else [None] * len(batch)
            distributions = [
                network.head.distribution(hidden, top, given)
                for network, (hidden, _) in zip(self._networks, self._forward(image, batch), strict=True)
            ]
            answered += rank(distributions, given, top, self.runs[0].description.metric)
        return answered

    def ask(
        self, image: Picture, question: str, choices: Sequence[str] | None = None, top: int = 5
    ) -> list[Answer]:
        """The best answers, best first. `image` is a path, a file's bytes or a Pillow image."""
        return self.ask_many(image, [question], [choices], top)[0]

    def attention(self, image: Picture, question: str) -> list[np.ndarray]:
        """For each glimpse, `h x w` weights over the upright picture that sum to 1."""
        return [
            glimpse
            for run, (_, attention) in zip(self.runs, self._forward(image, [question]), strict=True)
            if attention is not None
            for glimpse in overlay.on_cells(attention[0].cpu().numpy(), run.recipe.grid)
        ]

    def picture(self, image: Picture) -> Image.Image:
        """The picture as the model is shown it, upright and small enough to draw on."""
        return self._look(image)[0]

    def draw(self, image: Picture, *questions: str) -> Image.Image:
        """The picture under each glimpse, side by side, with a row for each question."""
        rows = [self.attention(image, question) for question in questions]
        if not rows[0]:
            raise VqaError(
                "This run has no spatial attention to draw. Train with attention=spatial, mixed or hybrid."
            )
        return overlay.sheet(self.picture(image), rows)

    def ask_table(
        self, table: AnyPath, images: AnyPath | None = None, out: AnyPath | None = None, top: int = 5
    ) -> list[dict[str, Any]]:
        """Answer a table of `image` and `question`. Pictures are looked for under `images`, or beside it."""
        path = Path(table).resolve()
        if out and Path(out).exists():
            raise VqaError(f"{out} exists. Choose another --out.")
        rows, folder = tables.read(path, need_answers=False), Path(images or path.parent).resolve()
        linker = Linker(scan(folder)[0])
        by_file: dict[Path, list[int]] = {}
        for index, row in enumerate(rows):
            name = linker.resolve(row.image, path.parent.as_posix(), str(table))
            by_file.setdefault(folder / name if name else path.parent / row.image, []).append(index)
        if absent := [rows[indices[0]].image for file, indices in by_file.items() if not file.is_file()]:
            raise VqaError(
                f"{table} names images that are not under {folder}: {some(absent)}. Pass --images DIR."
            )
        answered: dict[int, list[Answer]] = {}
        with bar("Answering", len(rows), "questions") as advance:
            for file, indices in by_file.items():
                asked = [rows[index] for index in indices]
                found = self.ask_many(file, [q.question for q in asked], [q.choices for q in asked], top)
                answered.update(zip(indices, found, strict=True))
                advance(len(indices))
        if out:
            lines = ((r.question_id, r.image, r.question, *answered[i][0]) for i, r in enumerate(rows))
            write_csv(Path(out), ["question_id", "image", "question", "answer", "probability"], lines)
        return [
            {"image": row.image, "question": row.question, "answers": [a._asdict() for a in answered[index]]}
            for index, row in enumerate(rows)
        ]


def load_run(path: Runs, weights: AnyPath | None = None, device: str = "auto") -> Model:
    """Load a run, or several as an ensemble. The store is not needed."""
    return Model(path, weights, device)
