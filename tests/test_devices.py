"""The GPU backends: on stand-ins everywhere, and on hardware where there is some."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import made
import numpy as np
import pretend_cuda
import pytest
import torch
from safetensors.torch import save_file
from support import NO_CHANCE, SMALL_MODELS, TINY_MODEL, extract, sizes, without_cluster
from test_batches import STATIC, examples_on
from torch import distributed, nn

import vqa
from vqa import VqaError, open_store
from vqa.pipeline import timm_models
from vqa.pipeline.encoder import Encoder
from vqa.runtime import backends, cluster, processes
from vqa.runtime.backends import Cpu, Cuda, Mps, Rocm
from vqa.trainer.fast.swap import swap_in
from vqa.trainer.fitting.gradients import Backpropagation
from vqa.trainer.runs.run import Run


@pytest.fixture
def pretend():
    with pretend_cuda.machine():
        yield


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """`--device` for the last card."""
    with pretend_cuda.machine() if request.param == "pretend" else nullcontext():
        yield f"cuda:{torch.cuda.device_count() - 1}"


def losses(store, out, model=None, settings=TINY_MODEL | NO_CHANCE, **options):
    vqa.train(store, "vqa2", set=settings, model=model, epochs=2, out=out, **options)
    return [record["loss"] for record in Run.open(out).history]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fusion": "mutan", "self_attention": True},
        {"question_only": True},
        {"answer": "decoder"},
        "saaa",
        "mcan",
    ],
    ids=str,
)
def test_a_gpu_learns_what_the_cpu_learns(store, gpu, changes, capsys):
    given = (
        (changes, SMALL_MODELS[changes] | {"model.dropout": 0, "precision": "fp32"})
        if isinstance(changes, str)
        else (None, TINY_MODEL | NO_CHANCE | changes)
    )
    assert losses(store, "gpu", *given, device=gpu) == pytest.approx(
        losses(store, "cpu", *given, device="cpu"), rel=2e-3
    )
    assert "is off" not in capsys.readouterr().err
    assert vqa.evaluate("gpu", device=gpu) == vqa.evaluate("gpu", device="cpu")


def test_a_gpu_extracts_reads_and_learns_with_clip_as_the_cpu_does(gpu, data, clip_store, photo, capsys):
    with without_cluster():
        vqa.extract(data / "coco", "s", weights=data / "towers/open_clip_model.safetensors", device="cuda")
    on_cpu, on_gpu = (torch.from_numpy(s.read_pooled(s.names)) for s in map(open_store, (clip_store, "s")))
    assert torch.cosine_similarity(on_cpu, on_gpu).min() > 0.999
    settings = TINY_MODEL | NO_CHANCE
    assert losses("s", "gpu", None, settings, device=gpu) == pytest.approx(
        losses("s", "cpu", None, settings, device="cpu"), rel=5e-3
    )
    first, second = (
        vqa.load_run("gpu", device=d).ask(photo, "Which?", ["red", "mauve"]) for d in (gpu, "cpu")
    )
    assert dict(first) == pytest.approx(dict(second), abs=0.05) and "is off" not in capsys.readouterr().err


def test_replayed_steps_with_dropout_in_half_precision_are_the_launched_ones(store, gpu, monkeypatch):
    replayed = losses(store, "replayed", settings=TINY_MODEL, device=gpu)
    assert torch.cuda.is_available() or pretend_cuda.Graph.replays >= 17
    monkeypatch.setattr("vqa.trainer.fitting.gradients.Replay", lambda function, _: function)
    assert losses(store, "launched", settings=TINY_MODEL, device=gpu) == replayed


def test_streamed_features_give_the_model_of_resident_ones(store, gpu, monkeypatch):
    resident = losses(store, "resident", device=gpu)
    monkeypatch.setattr("vqa.runtime.backends.cuda.SPARE_SHARE", 1)
    assert losses(store, "streamed", device=gpu) == resident


class Waits(nn.Module):
    static = True  # untrue: it reads a value

    def __init__(self, sizes):
        super().__init__()
        self.words = nn.Embedding(sizes.words, sizes.answers)

    def forward(self, batch):
        return self.words(batch.tokens[:, 0]) * batch.mask[0, 0].item()


def test_a_step_that_cannot_be_captured_is_launched_with_one_warning(store, gpu, capsys):
    assert losses(store, "a", Waits, {}, device=gpu) == pytest.approx(
        losses(store, "b", Waits, {}, device="cpu"), rel=1e-3
    )
    assert capsys.readouterr().err.count("The fast graph is off") == 1


class Meta(Cuda):
    """Its tensors have no values, and refuse to meet the CPU's."""

    device, blocks = torch.device("meta"), frozenset()
    upload, upload_rows = backends.Backend.upload, backends.Backend.upload_rows

    def autocast(self, half):
        return nullcontext()


@pytest.mark.parametrize("name", STATIC)
def test_a_step_stays_on_its_device(store, name):
    examples, model = examples_on(store, Meta()), swap_in(STATIC[name](sizes(512, 3)), Meta())
    loss = Backpropagation(model, Meta(), "fp32")(examples.batch(np.arange(9)), 9)
    assert all(tensor.is_meta for tensor in [loss, *(weight.grad for weight in model.parameters())])


def test_a_gpu_extracts_and_answers_as_the_cpu_does(gpu, run, photo, capsys):
    made.pictures(Path("in"), 70)
    for name, device in [("cpu", "cpu"), ("gpu", "cuda")]:
        extract("in", name, size=32, device=device)
    on_cpu, on_gpu = (torch.from_numpy(s.read(s.names)).flatten(1) for s in map(open_store, ("cpu", "gpu")))
    assert torch.cosine_similarity(on_cpu, on_gpu).min() > 0.999
    assert (
        vqa.predict(run, photo, "What color is the wall?", attention="a.png", device=gpu)["answers"][0][
            "answer"
        ]
        == "red"
    )
    assert "is off" not in capsys.readouterr().err


def test_a_picture_that_overflows_float16_is_done_again_in_float32(store, gpu):
    recipe, pictures = open_store(store).recipe, list(np.zeros((2, 96, 96, 3), np.uint8))
    encoder = Encoder(recipe, None, backends.choose(gpu), 1)
    expected, half = encoder(pictures), encoder.network
    encoder.network = lambda x: [half(x)[0] * x.new_tensor([1, torch.inf]).view(2, 1, 1, 1)]
    np.testing.assert_allclose(encoder(pictures)[1][2], expected[1][2], atol=0.05)


def test_the_doctor_checks_a_gpus_blocks(gpu):
    with without_cluster():
        result = vqa.doctor("cuda")
    assert {check["name"] for check in result["blocks"]} == {
        "pooling",
        "optimiser",
        "graph",
        "cuDNN convolution",
    }
    assert result["ok"], [check for check in result["blocks"] + result["stages"] if not check["ok"]]


def test_recurrent_layers_stay_in_float32_under_autocast(gpu):
    backend = backends.choose(gpu)
    lstm, x = backend.place(nn.LSTM(4, 4)), torch.ones(3, 2, 4, device=backend.device, dtype=torch.bfloat16)
    with backend.autocast(torch.bfloat16):
        assert (
            lstm(x, hx=(x[:1], x[:1]))[0].dtype
            == lstm(nn.utils.rnn.pack_sequence([x[0]]))[0].data.dtype
            == torch.float32
        )


def test_a_card_that_runs_no_kernel_is_passed_over_or_refused(pretend, capsys):
    def start(backend):
        if backend.index in broken:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    with mock.patch.object(backends.Backend, "start", start):
        broken = {0}
        assert backends.choose() == Cuda(1)
        with pytest.raises(VqaError, match=r"cannot use CUDA device 0: CUDA error: no kernel.*--device cpu"):
            backends.choose("cuda:0")
        backends.fault.cache_clear()
        broken = {0, 1}
        assert backends.choose() == Cpu()
    assert capsys.readouterr().err.count("Going on without it") == 3


def test_without_a_c_compiler_products_leave_triton(pretend, monkeypatch):
    triton = mock.Mock(enabled=True)
    monkeypatch.setattr(torch.backends, "python_native", mock.Mock(triton=triton))
    monkeypatch.setattr(
        torch, "bmm", mock.Mock(side_effect=[RuntimeError("Failed to find C compiler"), None])
    )
    assert backends.choose() == Cuda(0) and triton.enabled is False


def test_rocm_is_found_and_a_build_without_it_is_named(pretend, monkeypatch, capsys):
    monkeypatch.setattr(Cuda, "has_driver", staticmethod(lambda: False))
    monkeypatch.setattr(Rocm, "has_driver", staticmethod(lambda: True))
    assert backends.choose() == Cpu() and "a driver for ROCm, but PyTorch" in capsys.readouterr().err
    with mock.patch.multiple(torch.version, cuda=None, hip="7.0"):
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,3")
        assert backends.find("auto") == backends.find("cuda") == backends.find("rocm") == [Rocm(0), Rocm(1)]
        assert Rocm(1).environment()["HIP_VISIBLE_DEVICES"] == "3"
    monkeypatch.undo()


def test_apples_gpu_is_found_and_works_in_float32(pretend, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with mock.patch.object(sys, "platform", "darwin"), mock.patch("torch.backends.mps.is_available"):
        assert backends.find("auto") == backends.find("mps") == [Mps()]
        assert len(cluster._local_workers("auto", None, 9, 1, 1)) == 1
    assert (Mps().inference_half, Mps().training_half) == (None, None)


def test_each_worker_sees_one_card_of_the_users_list(pretend, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-3f")
    for device, cards in [("auto", ["5", "GPU-3f"]), ("cuda:1", ["GPU-3f"]), ("cpu", [""])]:
        workers = cluster._local_workers(device, None, 2, 1, 1e15).values()
        assert [worker["options"]["env"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == cards


@pytest.fixture
def torchrun(pretend, monkeypatch):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "a",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "LOCAL_RANK": "1",
    }.items():
        monkeypatch.setenv(name, value)
    names = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with mock.patch.multiple(distributed, **names, get_rank=lambda: 1, get_world_size=lambda: 2) as calls:
        yield calls


def test_each_process_has_a_card_of_its_own(torchrun):
    with processes.join("auto", False) as group:
        assert group.backend == Cuda(1) and torchrun["init_process_group"].call_args.args == ("nccl",)
    assert torchrun["destroy_process_group"].called
    with pytest.raises(VqaError, match="2 processes would share 1 GPUs"), processes.join("cuda:0", False):
        pass


@pytest.mark.parametrize(
    "error", [VqaError("a damaged chunk"), distributed.DistBackendError("NCCL error:\nno shared memory")]
)
def test_a_process_that_fails_says_why_and_waits_for_no_other(torchrun, error):
    with (
        pytest.raises(VqaError, match=r"damaged chunk|NCCL error: no shared memory"),
        processes.join("auto", False),
    ):
        raise error
    assert not torchrun["destroy_process_group"].called


def test_lack_of_memory_in_a_timm_model_is_not_blamed_on_its_weights(monkeypatch):
    made.pictures(Path("in"), 1)
    save_file(timm_models.create("test_convnext", 64, None).state_dict(), "w.safetensors")
    monkeypatch.setattr(
        nn.Module, "load_state_dict", mock.Mock(side_effect=RuntimeError("CUDA out of memory"))
    )
    with pytest.raises(VqaError, match=r"^Out of memory"):
        extract("in", "s", backbone="test_convnext", weights="w.safetensors")
