"""Visual question answering on grid features.

Names load on first use, so that `import vqa` costs nothing and each stage loads only its own libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vqa.errors import VqaError

if TYPE_CHECKING:
    from vqa.app.ablate import ablate as ablate
    from vqa.app.demo import demo as demo
    from vqa.app.download import download as download
    from vqa.app.predict import load_run as load_run
    from vqa.app.report import report as report
    from vqa.app.serve import serve as serve
    from vqa.data.dataset import FeatureDataset as FeatureDataset
    from vqa.data.results import check as check
    from vqa.data.results import score as score
    from vqa.data.store import open_store as open_store
    from vqa.pipeline.extract import extract as extract
    from vqa.trainer.evaluate import evaluate as evaluate
    from vqa.trainer.evaluate import submit as submit
    from vqa.trainer.train import train as train

_HOMES = {
    "FeatureDataset": "data.dataset",
    "ablate": "app.ablate",
    "check": "data.results",
    "demo": "app.demo",
    "download": "app.download",
    "evaluate": "trainer.evaluate",
    "extract": "pipeline.extract",
    "load_run": "app.predict",
    "open_store": "data.store",
    "report": "app.report",
    "score": "data.results",
    "serve": "app.serve",
    "submit": "trainer.evaluate",
    "train": "trainer.train",
}
__all__ = ["VqaError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vqa' has no attribute {name!r}")
    return getattr(import_module(f"vqa.{_HOMES[name]}"), name)
