"""How batches are cut, padded and fetched."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICES, TINY_MODEL
from torch.utils._python_dispatch import TorchDispatchMode

from vqa import open_store
from vqa.trainer.batches import Examples, cut
from vqa.trainer.config import load_config
from vqa.trainer.gradients import Backpropagation
from vqa.trainer.grids import Grids
from vqa.trainer.model.grid import pool
from vqa.trainer.model.network import Network
from vqa.trainer.text import Ragged


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=200), st.integers(1, 40), st.integers(0, 9))
def test_each_question_comes_once_an_epoch_beside_its_images_others(images, size, seed):
    image_of = np.array(images)
    batches = cut(image_of, size, np.random.default_rng(seed))
    order = np.concatenate(batches)
    assert sorted(order) == list(range(len(images)))
    assert all(0 < len(batch) <= size for batch in batches)
    assert np.count_nonzero(np.diff(image_of[order])) == len(set(images)) - 1


def examples_on(store, device, longest=5):
    """The store's images with random questions and targets. The first question has `longest` words."""
    opened, rng = open_store(store), np.random.default_rng(0)
    table = opened.questions("vqa2")
    asked = Ragged.of([rng.integers(1, 9, n) for n in [longest, *rng.integers(1, 6, len(table) - 1)]])
    ids = Ragged.of([rng.permutation(3)[: rng.integers(4)] for _ in range(len(table))])
    weights = Ragged(rng.random(len(ids.values), np.float32), ids.starts)
    return Examples(Grids(opened, table, torch.device(device)), asked, targets=(ids, weights))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [{}, {"self_attention": True}])
def test_padding_changes_neither_loss_nor_gradients(store, device, changes):
    examples = examples_on(store, device)
    config = load_config(settings=TINY_MODEL | changes)
    network = Network(config, 512, 9, ["red", "light blue", "light red"]).to(device).eval()
    backpropagate = Backpropagation(network, torch.device(device), "fp32")
    batches = cut(examples.grids.image_of, 37, np.random.default_rng(0))
    shape = examples.shape_for(batches)

    def results(batch):
        return [backpropagate(batch, 37).clone(), *(weight.grad.clone() for weight in network.parameters())]

    assert len(set(map(len, batches))) == 2
    for rows in batches:
        padded = examples.batch(rows, shape)
        assert padded.padded and len(padded.inputs.grids[0]) == shape.images
        torch.testing.assert_close(results(padded), results(examples.batch(rows)), atol=1e-5, rtol=1e-4)


class Recorder(TorchDispatchMode):
    """Lists each operation with its arguments. A meta tensor prints its shape and type alone."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(f"{function} {args} {kwargs}")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "changes",
    [{}, {"self_attention": True, "fusion": "mutan"}, {"self_attention": True, "question_pooling": "last"}],
)
def test_padded_batches_launch_the_same_work_without_reading_the_device(store, monkeypatch, changes):
    """What a CUDA graph needs. Meta tensors take a GPU's branches, and have no values to read."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    examples = examples_on(store, "meta")
    network = Network(load_config(settings=TINY_MODEL | changes), 512, 9, ["a", "b", "c"]).to("meta")
    batches = cut(examples.grids.image_of, 37, np.random.default_rng(0))

    def calls(rows, shape):
        batch = examples.batch(rows, shape)
        with Recorder() as recorder:
            loss = network.head.loss(network(batch.inputs)[0], *batch.targets)
            torch.autograd.grad(loss, list(network.parameters()))
        return recorder.calls

    shape = examples.shape_for(batches)
    assert calls(batches[0], shape) == calls(batches[-1], shape)
    assert calls(batches[0], None) != calls(batches[-1], None)


def test_a_rare_long_question_goes_unpadded_and_lengthens_no_other_batch(store):
    examples = examples_on(store, "cpu", longest=90)
    batches = cut(examples.grids.image_of, 2)
    shape = examples.shape_for(batches)
    assert len(shape.levels) == 5
    assert [examples.batch(rows, shape).padded for rows in batches] == [0 not in rows for rows in batches]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pooled", [None, torch.bfloat16])
def test_resident_grids_are_those_of_the_store(store, monkeypatch, device, pooled):
    grids, images = examples_on(store, device).grids, np.array([70, 3, 33, 3])
    expected = grids.fetch(images)
    monkeypatch.setattr("vqa.trainer.grids._fits", lambda *_: True)
    grids.keep_on_device(pooled)
    monkeypatch.setattr(grids, "store", None)
    if pooled:
        with torch.autocast(device, pooled):
            torch.testing.assert_close(vars(grids.fetch(images)), vars(pool(expected, pooled)))
    else:
        torch.testing.assert_close(grids.fetch(images), expected)
