"""Each block against a literal, slow transcription of its equation: values and gradients, in float64."""

import copy
import itertools
import math

import msgspec
import pytest
import torch
from support import DEVICES, NO_CHANCE, TINY_MODEL, batch_of, sizes
from torch.nn import functional as F

from vqa import Hybrid, Output
from vqa.pipeline.encoder import quantise
from vqa.runtime import backends
from vqa.trainer.fast.swap import swap_in
from vqa.trainer.fast.views import batch_class
from vqa.trainer.model.answer import Classifier, HiddenLayers
from vqa.trainer.model.decoder import Decoder
from vqa.trainer.model.fusion import Mlb, Mutan, fusion
from vqa.trainer.model.mcan import Attend, Mcan
from vqa.trainer.model.mixing import Mixing
from vqa.trainer.model.question import QuestionEncoder
from vqa.trainer.model.saaa import Saaa
from vqa.trainer.runs.calls import summed_loss
from vqa.trainer.settings import load_config

TOKENS = torch.tensor([[2, 3, 4, 5], [2, 3, 0, 0], [2, 3, 4, 6], [7, 0, 0, 0], [2, 3, 0, 0], [3, 2, 2, 0]])
IMAGE_OF = [1, 0, 2, 1, 1, 0]
ANSWERS = ["red", "light blue", "light red"]
TWO = batch_of([torch.zeros(1, 1, 1, 1)], [0, 0], targets=torch.tensor([[0.25, 0, 0.75], [0, 1, 0]]).double())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["plain", "fast"])
def cpu(request):
    return backends.Cpu(plain=request.param == "plain")


def tiny(**settings):
    return load_config(settings=TINY_MODEL | NO_CHANCE | settings)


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


@pytest.mark.parametrize("pooling", ["last", "max"])
@pytest.mark.parametrize("self_attention", [False, True])
def test_question_encoder_and_eq_9_whatever_the_padding(self_attention, pooling, cpu):
    encoder = QuestionEncoder(tiny(self_attention=self_attention, question_pooling=pooling), 8).double()
    tokens = F.pad(TOKENS, (0, 3))
    literal = []
    for words in TOKENS:
        h = literal_states(encoder, words)
        if self_attention:
            h = torch.softmax(h @ h.T / math.sqrt(h.shape[1]), 1) @ (h @ encoder.attention.value.weight.T)
        literal.append(h[-1] if pooling == "last" else h.amax(0))
    assert_same(swap_in(encoder, cpu)(tokens, tokens > 0), torch.stack(literal), *encoder.parameters())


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
def test_attention_eq_3_to_8(kind, side, cpu):
    block = Mixing(
        sizes(12, side), 5, tiny(attention=kind, glimpses=2, reduction=2, compensation=0.3)
    ).double()
    grids, questions = torch.randn(3, side, side, 12).double(), torch.randn(6, 5).double().requires_grad_()
    literal = [
        literal_mixing(block, kind, 0.3, grids[i].permute(2, 0, 1), q)
        for i, q in zip(IMAGE_OF, questions, strict=True)
    ]
    fast = block(batch_of([grids], IMAGE_OF, kind=batch_class(cpu)), questions)[0]
    assert_same(fast, torch.stack(literal), questions, *block.parameters())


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
        Classifier(6, 3).double(),
    )
    y = x = torch.randn(2, 6).double()
    for layer in hidden.layers:
        y = torch.relu(y @ layer.weight.T + layer.bias)
    probabilities = torch.softmax(y @ head.output.weight.T + head.output.bias, 1)
    literal = -(torch.tensor([[0.25, 0, 0.75], [0, 1, 0]]) * probabilities.log()).sum()
    assert_same(summed_loss(head(hidden(x), TWO), TWO), literal, *hidden.parameters(), *head.parameters())


def test_the_residual_mlp_adds_each_normalised_branch_and_starts_without_them():
    block, x = HiddenLayers(tiny(fusion_width=6)).double(), torch.randn(2, 6).double()

    def normed(y, norm):
        centred = y - y.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias

    torch.testing.assert_close(block(x), normed(x, block.norms[3]))
    for weight in block.parameters():
        weight.data.normal_()
    y = x
    for layer, norm, gain in zip(block.layers, block.norms[:3], block.gains, strict=True):
        y = y + gain * torch.relu(normed(y, norm) @ layer.weight.T + layer.bias)
    assert_same(block(x), normed(y, block.norms[3]), *block.parameters())


def test_an_answer_that_is_ruled_out_and_not_wanted_costs_nothing():
    logits = torch.tensor([[0, -math.inf, 0], [-math.inf, 0, -math.inf]]).double()
    assert summed_loss(Output(logits), TWO).item() == pytest.approx(math.log(2))


def test_a_fusion_that_is_only_named_is_not_taken_for_another():
    with pytest.raises(AssertionError, match="block"):
        fusion(4, 3, msgspec.structs.replace(tiny(), fusion="block"))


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
    assert_same(2 * decoder(hidden, TWO).loss, literal, *decoder.parameters())


@torch.no_grad()
def test_beam_search_finds_what_listing_every_answer_finds():
    decoder, hidden = Decoder(4, 5, ANSWERS).double(), torch.randn(3, 4).double()
    every = [" ".join(words) for n in (1, 2) for words in itertools.product(decoder.words[1:], repeat=n)]
    for row, found in zip(hidden, decoder.search(hidden, 12), strict=True):
        assert found == pytest.approx(
            {answer: literal_spelling(decoder, row, answer).exp().item() for answer in every}
        )


def test_he_initialisation_eq_1():
    network = Hybrid(sizes(), tiny(fusion_width=512, init="he"))
    assert network.hidden.layers[0].weight.std().item() == pytest.approx(math.sqrt(2 / 512), rel=0.02)


def test_saaa_attends_by_a_convolution_of_each_cell_joined_to_the_question():
    model, grids = Saaa(sizes(6, 3), 4, 5, 7).double().eval(), torch.randn(3, 3, 3, 6).double()
    first = torch.cat([model.from_cell.weight, model.from_question.weight], 1)[..., None, None]
    literal = []
    for words, image in zip(TOKENS, IMAGE_OF, strict=True):
        s = model.lstm(torch.tanh(model.words(words[words > 0])))[1][0][0]
        phi = (grids[image] / grids[image].norm(dim=2, keepdim=True)).permute(2, 0, 1)
        joined = torch.cat([phi, s[:, None, None].expand(-1, 3, 3)])
        hidden = F.conv2d(joined, first, model.from_question.bias).relu()
        alpha = F.conv2d(hidden, model.score.weight[..., None, None], model.score.bias).flatten(1).softmax(1)
        literal.append(
            model.answer(model.hidden(torch.cat([(alpha @ phi.flatten(1).T).flatten(), s])).relu())
        )
    assert_same(model(batch_of([grids], IMAGE_OF, TOKENS)).logits, torch.stack(literal), *model.parameters())


def test_mcans_attention_is_torchs_multi_head_attention():
    block, theirs = Attend(8, 2, 0).double(), torch.nn.MultiheadAttention(8, 2, batch_first=True).double()
    for part in ("weight", "bias"):
        getattr(theirs, f"in_proj_{part}").data = torch.cat(
            [getattr(p, part) for p in (block.query, block.key, block.value)]
        )
    theirs.out_proj = block.merge
    x, y = torch.randn(6, 5, 8).double().requires_grad_(), torch.randn(6, 4, 8).double().requires_grad_()
    assert_same(block(x, y, TOKENS > 0), F.layer_norm(x + theirs(x, y, y, TOKENS == 0)[0], [8]), x, y)


def test_mcan_guides_each_layer_by_the_last_word_states_and_ignores_padding():
    model, grids = Mcan(sizes(6, 3), 4, 8, 2, 2).double().eval(), torch.randn(3, 3, 3, 6).double()
    targets, literal = torch.tensor([[0.25, 0, 0.75]] * 5 + [[0, 0, 0]]).double(), []
    for words, image in zip(TOKENS, IMAGE_OF, strict=True):
        y, x = model.lstm(model.words(words[words > 0]))[0][None], model.cells(grids[image].view(1, 9, 6))
        for unit in model.encoder:
            y = unit.norm(unit.own(y, y) + unit.feed(unit.own(y, y)))
        for unit in model.decoder:
            x = unit.guided(unit.own(x, x), y)
            x = unit.norm(x + unit.feed(x))
        y, x = (
            (weigh(z[0]).softmax(0) * z[0]).sum(0)
            for weigh, z in [(model.weigh_words, y), (model.weigh_cells, x)]
        )
        literal.append(model.answer(model.from_words(y) + model.from_cells(x)))
    output, chance, score = (
        model(batch_of([grids], IMAGE_OF, TOKENS, targets)),
        torch.stack(literal).sigmoid(),
        targets / 0.75,
    )
    torch.testing.assert_close(output.logits, torch.stack(literal))
    assert_same(
        output.loss,
        -(score * chance.log() + (1 - score) * (1 - chance).log())[:5].sum() / 6,
        *model.parameters(),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [None, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"fusion": "mutan", "self_attention": True, "answer": "decoder"}])
def test_the_fast_model_in_working_precision_gives_the_plain_ones_gradient_in_float64(settings, half, device):
    network, (values, *affine) = Hybrid(sizes(), tiny(**settings)), quantise(torch.rand(3, 4, 4, 64))

    def gradient(model, backend, dtype, half):
        stored, targets = [values, *(part.to(dtype) for part in affine)], torch.eye(3, dtype=dtype)[IMAGE_OF]
        batch = batch_of(stored, IMAGE_OF, TOKENS, targets, batch_class(backend)).to(backend.device)
        with backend.autocast(half):
            loss = summed_loss(swap_in(model.to(dtype), backend)(batch), batch)
        return torch.cat(
            [g.flatten().double().cpu() for g in torch.autograd.grad(loss, list(model.parameters()))]
        )

    exact = gradient(copy.deepcopy(network), backends.Cpu(plain=True), torch.float64, None)
    fast = gradient(network, backends.choose(device), torch.float32, half)
    assert F.cosine_similarity(fast, exact, 0) > (0.99 if half else 0.9999)
