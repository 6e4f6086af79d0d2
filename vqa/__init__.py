"""Visual question answering on grid features.

Names load on first use, so that `import vqa` costs nothing and each stage loads only its own libraries.
"""

from vqa.errors import VqaError
lazy from vqa.app.ablate import ablate
lazy from vqa.app.demo import demo
lazy from vqa.app.download import download
lazy from vqa.app.predict import load_run
lazy from vqa.app.report import report
lazy from vqa.app.serve import serve
lazy from vqa.data.dataset import FeatureDataset
lazy from vqa.data.results import check, score
lazy from vqa.data.store import open_store
lazy from vqa.pipeline.extract import extract
lazy from vqa.trainer.evaluate import evaluate, submit
lazy from vqa.trainer.train import train

__all__ = [
    "FeatureDataset",
    "VqaError",
    "ablate",
    "check",
    "demo",
    "download",
    "evaluate",
    "extract",
    "load_run",
    "open_store",
    "report",
    "score",
    "serve",
    "submit",
    "train",
]
