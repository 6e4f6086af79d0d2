"""Each fast block against plain PyTorch, and what happens when one is broken."""

import copy

import pytest
import torch
from support import NO_CHANCE, TINY_MODEL, batch_of, command_json, extract, same_weights
from torch import nn

import vqa
from vqa.app.doctor import BLOCKS
from vqa.pipeline.encoder import quantise
from vqa.runtime import blocks
from vqa.runtime.backends import Cpu
from vqa.trainer.fast.swap import swap_in
from vqa.trainer.fast.views import batch_class
from vqa.trainer.runs.run import Run

onednn = pytest.mark.skipif("oneDNN linear" not in Cpu().blocks, reason="this processor has no oneDNN")


@pytest.fixture(autouse=True)
def unproven():
    torch.manual_seed(0)
    blocks._proven.cache_clear()
    yield
    blocks._proven.cache_clear()


def assert_swap_changes_nothing(plain, use, x):
    fast, results = swap_in(copy.deepcopy(plain), Cpu()), []
    for model in (fast, plain):
        inputs = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
        results.append(blocks.with_gradients(use(model, x), inputs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert fast.state_dict().keys() == plain.state_dict().keys()
    return fast


@onednn
@pytest.mark.parametrize("shape", [(40,), (3, 40), (3, 5, 40), (0, 40)])
def test_linear_layers_of_any_model(shape):
    model = nn.Sequential(
        nn.Linear(40, 24),
        nn.ReLU(inplace=True),
        nn.utils.parametrizations.weight_norm(nn.Linear(24, 7, bias=False)),
        nn.Linear(7, 1).requires_grad_(False),
    )
    fast = assert_swap_changes_nothing(model, lambda m, x: m(x), torch.randn(shape, requires_grad=True))
    assert all("forward" in vars(fast[n]) for n in (0, 2, 3))


def last_state(model, x):
    states, last = model(x)
    return torch.cat([states.flatten(), last.flatten()])


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"num_layers": 2}, {"bidirectional": True}, {"bias": False}]
)
@pytest.mark.parametrize("length", [1, 4])
def test_a_users_gru(options, length):
    assert_swap_changes_nothing(
        nn.GRU(5, 6, **options), last_state, torch.randn(length, length, 5, requires_grad=True)
    )


@pytest.mark.parametrize("layer", [nn.Linear(5, 6), nn.GRU(5, 6)])
def test_a_penalty_on_gradients(layer):
    def penalty(model, x):
        y = (model(x)[0] if isinstance(model, nn.GRU) else model(x)).tanh().sum()
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    assert_swap_changes_nothing(layer, penalty, torch.randn(4, 3, 5, requires_grad=True))


@pytest.mark.parametrize("tokens", [[[2, 0, 4, 5], [3, 3, 0, 0]], [[0, 0], [2, 3]], [[2, 3, 0], [2, 0, 0]]])
def test_a_gru_over_tokens_wherever_their_zeros_are(tokens):
    plain, words, tokens = vqa.TokenGRU(3, 4), nn.Embedding(6, 3), torch.tensor(tokens)
    torch.testing.assert_close(swap_in(copy.deepcopy(plain), Cpu())(words, tokens), plain(words, tokens))


def test_a_layer_with_a_forward_of_its_own_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert_swap_changes_nothing(Doubled(4, 3), lambda m, x: m(x), torch.randn(2, 4, requires_grad=True))


@pytest.mark.parametrize("size", [200_000, 2_000_001])
def test_dropout_drops_its_share_and_keeps_the_mean(size):
    layer = swap_in(nn.Dropout(0.3), Cpu())
    dropped = layer(torch.ones(size))
    assert ((dropped == 0).float().mean().item(), dropped.mean().item()) == pytest.approx((0.3, 1), abs=0.01)
    torch.manual_seed(0)
    assert torch.equal(layer(torch.ones(size)), dropped) and not torch.equal(layer(torch.ones(size)), dropped)
    assert layer.eval()(torch.ones(9)).all()


@pytest.mark.parametrize("side", [1, 4, 7])
@pytest.mark.parametrize("store_as", [quantise, lambda grids: [grids.half()]])
def test_pooling_the_stored_values_equals_pooling_the_grids(side, store_as):
    stored = store_as(torch.randn(11, side, side, 6) + 0.5)
    fast, plain = (
        batch_of(stored, [0], targets=torch.zeros(1, 1), kind=batch_class(Cpu(plain=p)))
        for p in (False, True)
    )
    torch.testing.assert_close(fast.pooled, plain.pooled)
    assert "grids" not in vars(fast)


def losses(store, out, **options):
    vqa.train(store, "vqa2", set=TINY_MODEL | NO_CHANCE, epochs=2, out=out, device="cpu", **options)
    return [record["loss"] for record in Run.open(out).history]


def test_plain_uses_no_block_and_learns_the_same(store, data, monkeypatch):
    fast = losses(store, "fast")
    monkeypatch.setattr(blocks, "_proven", None)
    assert losses(store, "plain", plain=True) == pytest.approx(fast, rel=1e-4)
    assert vqa.evaluate("plain", plain=True)["questions"] == 48
    assert extract(data / "photos", "s", plain=True)["images"]
    monkeypatch.undo()  # before the fixture clears that cache


def gone(*_, **__):
    raise AttributeError("no such operator\nin this release")


@onednn
@pytest.mark.parametrize(
    "broken",
    [gone, lambda x, weight, *_: 1.01 * x @ weight.T, lambda x, weight, *_: x @ weight.T * torch.nan],
)
def test_a_broken_block_steps_aside_with_one_line(store, monkeypatch, capsys, broken):
    expected = losses(store, "sound")
    blocks._proven.cache_clear()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", broken)
    assert losses(store, "a") == losses(store, "b") == pytest.approx(expected, rel=1e-4)
    assert same_weights("a/last.safetensors", "b/last.safetensors")
    assert sum("The fast oneDNN linear is off" in line for line in capsys.readouterr().err.splitlines()) == 1


@onednn
def test_extraction_goes_on_without_its_private_calls_and_the_doctor_says_so(data, monkeypatch, capsys):
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", gone)
    assert extract(data / "photos", "s")["images"]
    assert "The fast oneDNN convolution is off (AttributeError: no such operator)" in capsys.readouterr().err
    monkeypatch.setattr("vqa.app.doctor.extract", gone)
    result = vqa.doctor("cpu")
    assert [check["name"] for check in result["blocks"] if not check["ok"]] == ["oneDNN convolution"]
    assert not result["ok"] and "no such operator" in result["stages"][0]["detail"]


def test_the_doctor_checks_every_block_and_both_stages():
    result = command_json("doctor", "--device=cpu")
    assert {check["name"] for check in result["blocks"]} == Cpu().blocks
    assert len(result["blocks"] + result["unused_blocks"]) == len(BLOCKS)
    assert result["ok"] and [check["name"] for check in result["stages"]] == ["extract", "train"]
