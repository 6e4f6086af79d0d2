"""What several test files need."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

import vqa
from vqa.runtime import cluster
from vqa.trainer.loader.batch import Vocabulary

VQA = [sys.executable, "-m", "vqa"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY_RECIPE = {"backbone": "resnet18", "weights": "random", "size": 96}
TINY_FLAGS = [f"--{flag}={value}" for flag, value in TINY_RECIPE.items()]
TINY_MODEL = {
    "embedding_width": 8,
    "gru_width": 16,
    "attention_width": 8,
    "fusion_width": 32,
    "mutan_width": 8,
    "decoder_width": 16,
    "reduction": 64,
    "batch_size": 16,
    "weight_decay": 0,
    "dropout": 0.05,
    "image_dropout": 0.05,
    "question_dropout": 0.05,
    "learning_rate": 0.005,
}
NO_CHANCE = {"dropout": 0, "image_dropout": 0, "question_dropout": 0, "word_dropout": 0, "precision": "fp32"}
TINY_SETS = [f"--set={key}={value}" for key, value in TINY_MODEL.items()]
SMALL_MODELS = {
    "saaa": {"model.embedding": 8, "model.width": 16, "model.attention": 8, "batch_size": 16},
    "mcan": {"model.embedding": 8, "model.width": 16, "model.layers": 1, "model.heads": 2, "batch_size": 16},
}


def command(*arguments, status=0, wrapper=(), **options):
    """Run the real command. No outcome may print a traceback."""
    done = subprocess.run(
        [*wrapper, *VQA, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def command_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*VQA, *map(str, arguments)], start_new_session=True, **pipes, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments):
    """What two processes print."""
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        [sys.executable, *launch, *arguments], capture_output=True, text=True, timeout=300, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(alive, processes)), 20)


@contextmanager
def without_cluster(run_tasks=None):
    """The real tasks in this process, which spares a test the start of a cluster."""

    def in_order(client, function, calls, slots):
        return (function(*call) for call in calls)

    with (
        mock.patch.object(cluster, "connect", lambda *_: nullcontext()),
        mock.patch.object(cluster, "run_tasks", run_tasks or in_order),
        mock.patch.dict("os.environ", VQA_WORKER_THREADS="2"),
    ):
        yield


def extract(images, out, **options):
    with without_cluster():
        return vqa.extract(images, out, **{**TINY_RECIPE, **options})


def train(store, out, dataset=None, epochs=2, seed=None, resume=False, **settings):
    return vqa.train(
        store, dataset, set=TINY_MODEL | settings, epochs=epochs, seed=seed, out=out, resume=resume
    )


def sizes(channels=64, grid=4, words=8, answers=("red", "light blue", "light red")):
    return vqa.Sizes(
        channels, grid, words, len(answers), Vocabulary(list(map(str, range(words))), list(answers))
    )


def batch_of(stored, image_of, tokens=None, targets=None, kind=None):
    """`targets` is questions x answers, and its type is that of the batch's views."""
    image_of = torch.as_tensor(image_of)
    targets = stored[-1].new_zeros(len(image_of), 3) if targets is None else targets
    references = [torch.arange(targets.shape[1]).expand_as(targets), targets]
    tokens = torch.ones(len(image_of), 1, dtype=torch.long) if tokens is None else tokens
    return (kind or vqa.Batch)(tokens, image_of, list(stored), references, targets.shape[1], [], [])


def column(store, name, dataset=None):
    return vqa.open_store(store).questions(dataset)[name].to_pylist()


def same_weights(first, second):
    a, b = load_file(first), load_file(second)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def chunk_bytes(store):
    return {str(f.relative_to(store)): f.read_bytes() for f in store.glob("*/c/**/*") if f.is_file()}
