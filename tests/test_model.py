"""Each block against a literal, slow transcription of its equation: values and gradients, in float64."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from support import DEVICES, TINY_MODEL
from torch.nn import functional as F

from vqa.pipeline.encoder import quantise
from vqa.trainer.config import load_config
from vqa.trainer.model import layers
from vqa.trainer.model.answer import Classifier, HiddenLayers
from vqa.trainer.model.decoder import Decoder
from vqa.trainer.model.fusion import Mlb, Mutan
from vqa.trainer.model.grid import pool
from vqa.trainer.model.mixing import Mixing
from vqa.trainer.model.network import Inputs, Network
from vqa.trainer.model.nodes import by_length
from vqa.trainer.model.question import QuestionEncoder
from vqa.trainer.optimiser import Adam

TOKENS = torch.tensor([[2, 3, 4, 5], [2, 3, 0, 0], [2, 3, 4, 6], [7, 0, 0, 0], [2, 3, 0, 0], [3, 2, 2, 0]])
IMAGE_OF = np.array([1, 0, 2, 1, 1, 0])
ANSWERS = ["red", "light blue", "light red"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tiny(**settings):
    return load_config(
        settings=TINY_MODEL
        | {"dropout": 0, "image_dropout": 0, "question_dropout": 0, "word_dropout": 0}
        | settings
    )


def inputs(stored, device="cpu"):
    return Inputs.of([part.to(device) for part in stored], IMAGE_OF, TOKENS.numpy(), torch.device(device))


def assert_same(fast, literal, *leaves):
    torch.testing.assert_close(fast, literal)
    direction = torch.randn_like(fast)
    if literal.requires_grad:
        gradients = (
            torch.autograd.grad(y, leaves, direction, materialize_grads=True) for y in (fast, literal)
        )
        torch.testing.assert_close(*gradients)


def literal_states(encoder, words):
    (w_r, w_z, w_n), (u_r, u_z, u_n), (b_r, b_z, b_n), (c_r, c_z, c_n) = (
        p.chunk(3) for p in encoder.gru.parameters()
    )
    states = [torch.zeros_like(b_r)]
    for x in encoder.embedding.weight[words[words > 0]]:
        h = states[-1]
        r, z = torch.sigmoid(w_r @ x + b_r + u_r @ h + c_r), torch.sigmoid(w_z @ x + b_z + u_z @ h + c_z)
        states.append((1 - z) * torch.tanh(w_n @ x + b_n + r * (u_n @ h + c_n)) + z * h)
    return torch.stack(states[1:])


@pytest.mark.parametrize(
    "route", ["by prefix", "by length", "with room to spare", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("pooling", ["last", "max"])
@pytest.mark.parametrize("self_attention", [False, True])
def test_question_encoder_and_eq_9_whatever_the_padding(self_attention, pooling, route):
    encoder = QuestionEncoder(tiny(self_attention=self_attention, question_pooling=pooling), 8).double()
    device = torch.device("cuda" if route == "cuda" else "cpu")
    sizes = np.array([6, 6, 4, 4, 1]) if route == "with room to spare" else None
    asked = F.pad(TOKENS, (0, 3)) if route == "by prefix" else by_length(TOKENS.numpy(), device, sizes)
    encoder.to(device)
    literal = []
    for words in TOKENS:
        h = literal_states(encoder, words)
        if self_attention:
            h = torch.softmax(h @ h.T / math.sqrt(h.shape[1]), 1) @ (h @ encoder.attention.value.weight.T)
        literal.append(h[-1] if pooling == "last" else h.amax(0))
    assert_same(encoder(asked), torch.stack(literal), *encoder.parameters())


def literal_mixing(block, kind, b, grid, question):
    """One question. `grid` is channels x h x w."""
    channels, side, _ = grid.shape
    grid = grid / grid.mean((1, 2)).square().mean().sqrt()
    weight = torch.full((1, 1, 1, 1), {"none": 1, "hybrid": b}.get(kind, 0), dtype=grid.dtype)
    if kind in ("spatial", "mixed", "hybrid"):
        s = block.spatial
        v = F.max_pool2d(grid, 2, ceil_mode=True).permute(1, 2, 0)  # Eq. 3
        h = torch.tanh(v @ s.image.weight.T + (s.question.weight @ question + s.question.bias))  # Eq. 4
        scores = (h @ s.score.weight.T + s.score.bias).permute(2, 0, 1) * s.gain
        upsampled = F.interpolate(scores[None], scale_factor=2)[0, :, :side, :side]
        weight = weight + side * side * upsampled.flatten(1).softmax(1).view(-1, 1, side, side)
    if kind in ("channel", "mixed", "hybrid"):
        c = block.channel
        z = F.conv2d(grid, c.convolution.weight[..., None, None]).mean((1, 2))  # Eq. 5 and 6
        weight = weight + torch.sigmoid(c.excite.weight @ torch.relu(c.squeeze.weight @ z)).view(
            channels, 1, 1
        )  # Eq. 7
    return (weight * grid).mean((2, 3)).flatten()  # Eq. 8


@pytest.mark.parametrize("side", [1, 4, 5])
@pytest.mark.parametrize("kind", ["none", "spatial", "channel", "mixed", "hybrid"])
def test_attention_eq_3_to_8(kind, side):
    block = Mixing(tiny(attention=kind, glimpses=2, reduction=2, compensation=0.3), 12, 5).double()
    grids, questions = torch.randn(3, side, side, 12).double(), torch.randn(6, 5).double().requires_grad_()
    literal = [
        literal_mixing(block, kind, 0.3, grids[i].permute(2, 0, 1), q)
        for i, q in zip(IMAGE_OF, questions, strict=True)
    ]
    fast = block(pool([grids], torch.float64), questions, inputs([grids]).seating)[0]
    assert_same(fast, torch.stack(literal), questions, *block.parameters())


@pytest.mark.parametrize("side", [4, 7])
def test_pooling_uint8_then_scaling_equals_scaling_then_pooling(side):
    values, scale, offset = quantise(torch.randn(11, side, side, 6) + 0.5)
    plain = pool([values * scale[:, None, None] + offset[:, None, None]], torch.float32)
    torch.testing.assert_close(vars(pool([values, scale, offset], torch.float32)), vars(plain))


def test_mlb_eq_10():
    block, v, q = Mlb(4, 3, 5).double(), torch.randn(4).double(), torch.randn(3).double()
    literal = torch.tanh(block.image.weight @ v + block.image.bias) * torch.tanh(
        block.question.weight @ q + block.question.bias
    )
    assert_same(block(v[None], q[None])[0], literal, *block.parameters())


def test_mutan_equals_its_full_core_tensor():
    block, v, q = (
        Mutan(4, 3, 5, core=6, rank=2).double(),
        torch.randn(7, 4).double(),
        torch.randn(7, 3).double(),
    )
    core = torch.einsum(
        "rki,rkj->ijk", block.image_factors.weight.view(2, 5, 6), block.question_factors.weight.view(2, 5, 6)
    )
    assert all(torch.linalg.matrix_rank(core[..., k]) == 2 for k in range(5))
    literal = torch.einsum("ijk,ni,nj->nk", core, torch.tanh(block.image(v)), torch.tanh(block.question(q)))
    assert_same(block(v, q), literal, *block.parameters())


def test_four_layer_mlp_and_soft_loss_eq_11():
    hidden, head = (
        HiddenLayers(load_config("paper", {"fusion_width": 6})).double(),
        Classifier(6, ANSWERS).double(),
    )
    y = x = torch.randn(2, 6).double()
    for layer in hidden.layers:
        y = torch.relu(y @ layer.weight.T + layer.bias)
    probabilities = torch.softmax(y @ head.output.weight.T + head.output.bias, 1)
    literal = -(torch.tensor([[0.25, 0, 0.75], [0, 1, 0]]) * probabilities.log()).sum()
    fast = head.loss(hidden(x), torch.tensor([[0, 2], [1, 0]]), torch.tensor([[0.25, 0.75], [1, 0]]).double())
    assert_same(fast, literal, *hidden.parameters(), *head.parameters())


def literal_spelling(decoder, hidden, answer):
    state, before, total = torch.tanh(decoder.start(hidden)), 0, 0
    weights = (
        decoder.from_input.weight,
        decoder.from_state.weight,
        decoder.from_input.bias,
        decoder.from_state.bias,
    )
    for word in [*map(decoder.words.index, answer.split()), 0]:
        state = torch.gru_cell(decoder.embedding.weight[before][None], state[None], *weights)[0]
        total, before = total + decoder.output(state).log_softmax(0)[word], word
    return total


def test_decoder_loss_is_the_chain_rule():
    decoder, hidden = Decoder(4, 5, ANSWERS).double(), torch.randn(2, 4).double()
    terms = [(0, "red", 0.25), (0, "light red", 0.75), (1, "light blue", 1)]
    literal = -sum(weight * literal_spelling(decoder, hidden[row], answer) for row, answer, weight in terms)
    fast = decoder.loss(hidden, torch.tensor([[0, 2], [1, 0]]), torch.tensor([[0.25, 0.75], [1, 0]]).double())
    assert_same(fast, literal, *decoder.parameters())


@torch.no_grad()
def test_beam_search_finds_what_listing_every_answer_finds():
    decoder, hidden = Decoder(4, 5, ANSWERS).double(), torch.randn(3, 4).double()
    every = [" ".join(words) for n in (1, 2) for words in itertools.product(decoder.words[1:], repeat=n)]
    for row, found in zip(hidden, decoder.search(hidden, 12), strict=True):
        assert found == pytest.approx(
            {answer: literal_spelling(decoder, row, answer).exp().item() for answer in every}
        )


def test_he_initialisation_eq_1():
    network = Network(tiny(fusion_width=512), 64, 8, ANSWERS)
    network.he_initialise()
    assert network.hidden.layers[0].weight.std().item() == pytest.approx(math.sqrt(2 / 512), rel=0.02)


def test_the_onednn_linear_is_linear():
    x, layer = torch.randn(3, 5, 40, requires_grad=True), layers.Dense(40, 24)
    assert_same(layer(x), F.linear(x, layer.weight, layer.bias), x, *layer.parameters())


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = layers.Dropout(0.3)(torch.ones(200_000))
    assert ((dropped == 0).float().mean().item(), dropped.mean().item()) == pytest.approx((0.3, 1), abs=0.01)


def test_adam_is_torchs():
    ours = torch.nn.Linear(5, 4)
    theirs = copy.deepcopy(ours)
    reference = torch.optim.AdamW(
        [{"params": theirs.weight}, {"params": theirs.bias, "weight_decay": 0}], 0.01, weight_decay=0.5
    )
    adam = Adam(ours, 0.5)
    for step, x in enumerate(torch.randn(4, 3, 5), 1):
        reference.zero_grad()
        for model in (ours, theirs):
            model(x).square().sum().backward()
        adam.step(step, 0.01)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("settings", [{}, {"fusion": "mutan", "self_attention": True, "answer": "decoder"}])
def test_working_precision_gives_the_gradient_of_float64(settings, half, device):
    network, stored = Network(tiny(**settings), 64, 8, ANSWERS), quantise(torch.rand(3, 4, 4, 64))

    def gradient(model, where, dtype):
        with torch.autocast(where, torch.bfloat16, enabled=half and dtype == torch.float32):
            targets = (
                torch.from_numpy(IMAGE_OF[:, None]).to(where),
                torch.ones(6, 1, dtype=dtype, device=where),
            )
            loss = model.to(where, dtype).head.loss(model(inputs(stored, where))[0], *targets)
        return torch.cat(
            [g.flatten().double().cpu() for g in torch.autograd.grad(loss, list(model.parameters()))]
        )

    exact = gradient(copy.deepcopy(network), "cpu", torch.float64)
    assert F.cosine_similarity(gradient(network, device, torch.float32), exact, 0) > (
        0.99 if half else 0.9999
    )
