"""How batches are cut, padded and fetched, and `vqa.Loader`."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TINY_MODEL, sizes, torchrun

import vqa
from vqa import Loader, VqaError, open_store
from vqa.data.words.vocabularies import Ragged, tokenise
from vqa.runtime.backends import Cpu
from vqa.trainer.fitting.gradients import Backpropagation
from vqa.trainer.loader.examples import Examples, Shape
from vqa.trainer.loader.grids import Grids
from vqa.trainer.loader.lexicon import Encoded
from vqa.trainer.model.mcan import Mcan
from vqa.trainer.model.saaa import Saaa
from vqa.trainer.settings import load_config

STATIC = {
    "hybrid": lambda size: vqa.Hybrid(size, load_config(settings=TINY_MODEL)),
    "variant": lambda size: vqa.Hybrid(
        size, load_config(settings=TINY_MODEL | {"self_attention": True, "fusion": "mutan"})
    ),
    "saaa": lambda size: Saaa(size, 4, 8, 8),
    "mcan": lambda size: Mcan(size, 4, 8, 1, 2),
}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=200), st.integers(1, 40), st.integers(0, 9))
def test_each_question_comes_once_an_epoch_beside_its_images_others(images, size, seed):
    image_of = np.array(images)
    batches = Examples(None, SimpleNamespace(image_of=image_of, backend=Cpu())).cut(size, [seed])
    order = np.concatenate(batches)
    assert sorted(order) == list(range(len(images)))
    assert all(0 < len(batch) <= size for batch in batches)
    assert np.count_nonzero(np.diff(image_of[order])) == len(set(images)) - 1


def examples_on(store, backend, longest=5):
    """The store's images with random questions and targets. The first question has `longest` words."""
    opened, rng = open_store(store), np.random.default_rng(0)
    table = opened.questions("vqa2")
    tokens = Ragged.of([rng.integers(1, 8, n) for n in [longest, *rng.integers(1, 6, len(table) - 1)]])
    ids = Ragged.of([rng.permutation(3)[: rng.integers(4)] for _ in range(len(table))])
    weights = Ragged(rng.random(len(ids.values), np.float32), ids.starts)
    encoded = Encoded(table.select(["question_id", "question"]), tokens, None, (ids, weights), 3)
    return Examples(encoded, Grids(opened, table, backend))


@pytest.mark.parametrize("name", STATIC)
def test_padding_changes_neither_loss_nor_gradients(store, name):
    examples, model = examples_on(store, Cpu()), STATIC[name](sizes(512, 3)).eval()
    backpropagate, batches = Backpropagation(model, Cpu(), "fp32"), examples.cut(37, [0])
    shape = examples.shape_for(batches)._replace(words=7)

    def results(batch):
        model.zero_grad()
        return [backpropagate(batch, 37), *(weight.grad for weight in model.parameters())]

    assert model.static and len(set(map(len, batches))) == 2
    for rows in batches:
        padded = examples.batch(rows, shape)
        assert Shape.of(padded) == shape
        torch.testing.assert_close(results(padded), results(examples.batch(rows)), atol=1e-5, rtol=1e-4)


def test_a_rare_long_question_goes_unpadded_and_lengthens_no_other_batch(store):
    examples = examples_on(store, Cpu(), longest=90)
    shape = examples.shape_for(batches := examples.cut(2))
    assert shape.words == 5
    assert [Shape.of(examples.batch(rows, shape)) == shape for rows in batches] == [
        0 not in rows for rows in batches
    ]


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_loader_gives_each_question_once_with_its_picture_words_and_answers(store, split):
    opened, loader = open_store(store), Loader(store, "vqa2", split, batch_size=20)
    rows = {row["question_id"]: row for row in opened.questions("vqa2").to_pylist() if row["split"] == split}
    words, answers = loader.sizes.vocabulary
    assert loader.sizes == Loader(store, "vqa2").sizes and (loader.sizes.grid, loader.sizes.channels) == (
        3,
        512,
    )
    for batch in (batches := list(loader)):
        own = [rows.pop(id_) for id_ in batch.question_ids]
        assert len(batch.grids) == len({row["image"] for row in own})
        np.testing.assert_allclose(
            batch.grids[batch.image_of], opened.read([row["image"] for row in own]), atol=1e-5
        )
        assert batch.questions == [row["question"] for row in own]
        for row, tokens, mask, target in zip(own, batch.tokens, batch.mask, batch.targets, strict=True):
            assert [words[n] for n in tokens[mask]] == tokenise(row["question"])
            assert target.sum().item() == pytest.approx(0 if split == "test" else 1)
            assert split == "test" or answers[target.argmax()] == max(
                row["answers"], key=row["answers"].count
            )
    assert not rows and len(batches) == len(loader)


def ids(batches):
    return [batch.question_ids for batch in batches]


def test_a_loader_shuffles_each_epoch_by_its_seed_and_resumes_where_it_was(store):
    whole, broken, resumed = (Loader(store, "vqa2", batch_size=20) for _ in range(3))
    first, second, third = ids(whole), ids(whole), ids(whole)
    assert first == ids(broken) != second and first != ids(Loader(store, "vqa2", batch_size=20, seed=1))
    assert ids(itertools.islice(broken, 3)) == second[:3]
    resumed.load_state_dict(broken.state_dict())
    assert (ids(resumed), ids(resumed), ids(broken)) == (second[3:], third, third)
    resumed.sampler.set_epoch(1)
    assert ids(resumed) == second


def test_a_loader_holds_images_out_only_when_asked(store):
    assert sum(map(len, Loader(store, "cocoqa"))) == 48
    with pytest.raises(VqaError, match=r"no val questions.*holdout=True"):
        Loader(store, "cocoqa", "val")
    assert [sum(map(len, Loader(store, "cocoqa", split, holdout=True))) for split in ("train", "val")] == [
        43,
        5,
    ]


OWN_LOOP = """
import json, sys, torch, vqa
from torch import nn

store, library = sys.argv[1:]
train, val = (vqa.Loader(store, "vqa2", split, batch_size=8) for split in ("train", "val"))
torch.manual_seed(0)
seen, losses = [], []

class Net(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.words, self.out = nn.EmbeddingBag(sizes.words, 512, padding_idx=0), nn.Linear(512, sizes.answers)

    def forward(self, batch):
        logits = self.out(self.words(batch.tokens) * batch.per_question(batch.pooled.mean).tanh())
        return nn.functional.cross_entropy(logits, batch.targets)

def step(model, batch):
    loss = model(batch)
    seen.extend(batch.question_ids), losses.append(loss.item())
    return loss

if library == "lightning":
    import lightning

    class Wrapped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(train.sizes)

        def training_step(self, batch, _):
            return step(self.net, batch)

        def validation_step(self, batch, _):
            self.log("loss", self.net(batch), batch_size=len(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", devices=2, strategy="ddp", precision="bf16-mixed", logger=False)
    trainer.fit(Wrapped(), train, val)
else:
    import accelerate

    accelerator, net = accelerate.Accelerator(cpu=True), Net(train.sizes)
    net, adam, train = accelerator.prepare(net, torch.optim.Adam(net.parameters(), 0.01), train)
    for _ in range(4):
        for batch in train:
            adam.zero_grad(), accelerator.backward(step(net, batch.to(accelerator.device))), adam.step()
json.dump([seen, losses], open(f"{torch.distributed.get_rank()}.json", "w"))
"""


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_a_loader_shares_each_epoch_out_between_the_processes_of_another_library(store, library):
    Path("loop.py").write_text(OWN_LOOP)
    torchrun("loop.py", store, library)
    (first, losses), (second, _) = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first + second) == sorted(4 * [*itertools.chain(*ids(Loader(store, "vqa2")))])
    assert len(losses) == 4 * 9 and sum(losses[-9:]) < 0.7 * sum(losses[:9])
