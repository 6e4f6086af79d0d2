"""Real processes, really killed. benchmarks/kills.py repeats the kill at many random moments."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import made
import psutil
import pytest
from support import (
    NO_CHANCE,
    TINY_FLAGS,
    TINY_SETS,
    all_gone,
    chunk_bytes,
    command,
    command_json,
    extract,
    free_port,
    same_weights,
    start,
    torchrun,
    train,
    wait_until,
)

import vqa
from vqa import VqaError, open_store

IMAGES = 320
SLOW_FLAGS = [*TINY_FLAGS[:2], "--size=192"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An extraction's arguments, and its undisturbed result."""
    folder = tmp_path_factory.mktemp("faults")
    arguments = ["extract", "--images", made.own(folder / "in", IMAGES), *SLOW_FLAGS]
    command(*arguments, cwd=folder)
    return arguments, chunk_bytes(folder / "feats.zarr")


def midway(arguments):
    process = start(*arguments)
    wait_until(Path("feats.zarr/tables/journal.jsonl").exists)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    "stop",
    [lambda p: p.kill(), lambda p: os.killpg(p.pid, signal.SIGINT), lambda p: p.terminate()],
    ids=["kill", "ctrl-c", "term"],
)
def test_a_stopped_extraction_leaves_no_process_and_a_rerun_finishes_it(job, stop):
    process, children = midway(job[0])
    stop(process)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode and all_gone(children)
    kept = open_store("feats.zarr").info()["images"]
    with pytest.raises(VqaError, match="incomplete"):
        train("feats.zarr", "run")
    assert command_json(*job[0])["extracted"] == IMAGES - kept
    assert chunk_bytes(Path("feats.zarr")) == job[1]


def test_a_killed_worker_is_replaced_a_second_command_is_refused_and_all_listen_on_loopback(job):
    process, children = midway(job[0])
    sockets = [
        c
        for p in [psutil.Process(process.pid), *children]
        for c in p.net_connections()
        if c.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    with pytest.raises(VqaError, match="Another command is writing"):
        vqa.extract(job[0][2])
    max(children, key=lambda child: child.memory_info().rss).kill()
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 0
    assert chunk_bytes(Path("feats.zarr")) == job[1]


def no_large_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def mounting(arguments, folder):
    """A wrapper for a command, which alone sees the mount."""
    wrapper = ["unshare", "-rm", "sh", "-c", f'mount {arguments} "$0" && exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this system has no mount namespaces for users")
    return wrapper


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    holding = [*mounting("-t tmpfs -o size=16m none", folder), "cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE) as holder:
        disk = Path(f"/proc/{holder.pid}/root{folder}")
        wait_until(lambda: shutil.disk_usage(disk).total == 16 << 20)
        yield disk


def fill_under(process, disk):
    """Keep the disk full until the process has stopped with a clear message."""
    while process.poll() is None:
        with suppress(OSError), (disk / "filler").open("ab") as filler:
            filler.write(bytes(1 << 20))
        time.sleep(0.001)
    message = process.communicate()[1]
    assert process.returncode == 1 and "No space left" in message and "Traceback" not in message
    (disk / "filler").unlink()


def test_a_disk_that_fills_midway_is_reported_and_a_rerun_finishes(job, small_disk):
    arguments, store = [*job[0], "--out", small_disk / "s"], small_disk / "s"
    process = start(*arguments)
    wait_until((store / "tables/journal.jsonl").exists)
    fill_under(process, small_disk)
    kept = open_store(store).info(verify=True)["images"]
    assert kept and command_json(*arguments)["reused"] == kept
    assert chunk_bytes(store) == job[1]
    assert not list(store.rglob("*.partial"))


def test_a_file_that_cannot_be_written_is_reported_and_a_rerun_finishes(job):
    assert "Could not write" in command(*job[0], preexec_fn=no_large_files, status=1).stderr
    command(*job[0])
    assert chunk_bytes(Path("feats.zarr")) == job[1]
    assert not list(Path("feats.zarr").rglob("*.partial"))


@contextmanager
def dask(*arguments, wrapper=()):
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    process = subprocess.Popen(
        [*wrapper, sys.executable, "-m", "dask", *arguments, *local], stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_workers_may_join_and_leave_a_scheduler_of_the_users(job):
    port = free_port()
    worker = ["worker", f"127.0.0.1:{port}", "--nthreads=1", "--no-nanny"]
    with dask("scheduler", f"--port={port}"), dask(*worker) as first:
        process, _ = midway([*job[0], f"--scheduler=127.0.0.1:{port}"])
        first.kill()
        with dask(*worker):
            assert "Traceback" not in process.communicate(timeout=180)[1]
    assert process.returncode == 0
    assert chunk_bytes(Path("feats.zarr")) == job[1]


def test_a_worker_that_cannot_see_the_images_says_so(job):
    hiding = mounting("-t tmpfs none", job[0][2])
    port = free_port()
    with ExitStack() as stack:
        stack.enter_context(dask("scheduler", f"--port={port}"))
        stack.enter_context(dask("worker", f"127.0.0.1:{port}", "--nthreads=1", "--no-nanny", wrapper=hiding))
        assert "cannot see" in command(*job[0], f"--scheduler=127.0.0.1:{port}", status=1).stderr


def test_a_script_needs_no_main_guard_and_can_train_afterwards(data):
    Path("script.py").write_text(
        f"import vqa\nprint('once')\nvqa.extract({str(data / 'photos')!r}, backbone='resnet18', weights='random', size=64)\n"
        "import torch\nprint(vqa.train('feats.zarr', epochs=1)['epochs'], torch.get_num_threads())"
    )
    printed = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, check=True
    ).stdout.split()
    usual = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.get_num_threads())"], capture_output=True, text=True
    )
    assert printed == ["once", "1", usual.stdout.strip()]


@pytest.fixture(scope="module")
def training(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    arguments = ["train", "--features", store, "--dataset=vqa2", *TINY_SETS, "--epochs=12", "--device=cpu"]
    command(*arguments, "--out", folder)
    return arguments, folder


def saving():
    return Path("run/resume.safetensors").exists() and list(Path("run").glob(".*.partial"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_resumed_training_gives_the_weights_of_an_unbroken_run(training, number):
    arguments, unbroken = training
    process = start(
        *arguments, "--out=run", *(["--set=checkpoint_seconds=0"] if number == signal.SIGKILL else [])
    )
    wait_until(saving if number == signal.SIGKILL else Path("run/metrics.jsonl").exists)
    process.send_signal(number)
    message = process.communicate(timeout=60)[1]
    assert process.returncode and "Traceback" not in message
    assert number == signal.SIGKILL or "Saved at step" in message
    command("train", "--out=run", "--resume", "--device=cpu", "--set=checkpoint_seconds=300")
    for name in ("last.safetensors", "best.safetensors"):
        assert same_weights(Path("run", name), unbroken / name)
    assert not list(Path("run").glob(".*.partial"))


def test_a_checkpoint_that_cannot_be_written_is_an_error(training):
    assert "Could not write" in command(*training[0], preexec_fn=no_large_files, status=1).stderr


def test_training_on_a_disk_that_fills_keeps_its_checkpoint_and_resumes(training, small_disk):
    run = small_disk / "run"
    process = start(*training[0], "--out", run, "--set=checkpoint_seconds=0")
    wait_until((run / "resume.safetensors").exists)
    fill_under(process, small_disk)
    command("train", "--out", run, "--resume", "--device=cpu", "--set=checkpoint_seconds=300")
    assert same_weights(run / "last.safetensors", training[1] / "last.safetensors")


def test_a_read_only_store_trains_and_refuses_extraction(training, store, data):
    read_only = mounting('--bind -o ro "$0"', store)
    command(*training[0], "--out=run", wrapper=read_only)
    assert same_weights("run/last.safetensors", training[1] / "last.safetensors")
    assert command_json("info", store, "--verify", wrapper=read_only)["complete"]
    refused = command("extract", "--images", data / "coco", "--out", store, wrapper=read_only, status=1)
    assert "Read-only" in refused.stderr


def test_a_store_may_grow_under_a_running_trainer(training, own_store, tmp_path):
    process = start("train", "--features", own_store, *training[0][3:], "--out=run")
    wait_until(Path("run/run.json").exists)
    process.send_signal(signal.SIGSTOP)
    made.pictures(tmp_path / "more", 40)
    try:
        assert process.poll() is None and extract("more", own_store)["extracted"]
    finally:
        process.send_signal(signal.SIGCONT)
    assert process.communicate(timeout=120) and process.returncode == 0
    assert same_weights("run/last.safetensors", training[1] / "last.safetensors")


def test_two_processes_under_torchrun_train_as_one_and_score_each_question_once(store):
    exact = NO_CHANCE | {"learning_rate": 1e-4}
    flags = [f"--features={store}", "--dataset=vqa2", "--epochs=2", "--device=cpu", "--json", *TINY_SETS]
    printed = torchrun(
        "-m", "vqa", "train", *flags, *(f"--set={key}={value}" for key, value in exact.items())
    )
    together, alone = (
        [json.loads(line) for line in Path(result["run"], "metrics.jsonl").read_text().splitlines()]
        for result in (json.loads(printed), train(store, "alone", "vqa2", **exact))
    )
    assert [r["loss"] for r in together] == pytest.approx([r["loss"] for r in alone], rel=1e-3)
    assert [r["questions"] for r in together] == [48, 48]
    assert len(list(Path("runs").iterdir())) == 1
