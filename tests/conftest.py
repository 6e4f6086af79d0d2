import shutil

import made
import pytest
import support
import torch

import vqa


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    made.everything(folder)
    with pytest.MonkeyPatch.context() as patch:  # for the fixtures that outlive a test
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="session")
def store(data):
    """vqa1, vqa1-mc, vqa2 and cocoqa. Tests that change a store take `own_store`."""
    support.extract(data / "coco", data / "feats.zarr", questions=data / "cocoqa")
    return data / "feats.zarr"


@pytest.fixture
def own_store(store, tmp_path):
    return shutil.copytree(store, tmp_path / "copy.zarr")


@pytest.fixture(scope="session")
def run(store, data):
    support.train(store, data / "run", "vqa2", epochs=30, glimpses=2)
    return data / "run"


@pytest.fixture(scope="session")
def clip_store(data):
    """vqa1, vqa1-mc and vqa2, through tiny random towers."""
    with support.without_cluster():
        vqa.extract(
            data / "coco",
            data / "clip.zarr",
            backbone="clip",
            weights=data / "towers/open_clip_model.safetensors",
        )
    return data / "clip.zarr"


@pytest.fixture(scope="session")
def photo(data):
    """A red one, from the val split."""
    return data / "coco/val2014/COCO_val2014_000000000104.jpg"
