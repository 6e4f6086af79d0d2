"""Shared machines, odd file systems, and the caller's process."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import made
import psutil
import pytest
import torch
from support import extract, same_weights, train, wait_until

from vqa import VqaError
from vqa.data import locks
from vqa.runtime import machine, sharing


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "100000 100000", "job/step/cpu.max": "max 100000"}, 1),
        (
            "2:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    before = torch.get_num_threads()
    with sharing.computing():
        assert (machine.cores(), torch.get_num_threads()) == (expected, min(before, expected))
    assert torch.get_num_threads() == before


@pytest.mark.skipif(
    sys.platform != "linux" or torch.get_num_threads() < 2, reason="needs libgomp and two cores"
)
def test_threads_sleep_only_while_cores_are_short_and_the_weights_stay_the_same(store, monkeypatch):
    train(store, "usual", "vqa2")
    monkeypatch.setattr(sharing, "SECONDS_BETWEEN_LOOKS", 0.005)
    monkeypatch.setattr(sharing, "_room", lambda: 0)
    train(store, "crowded", "vqa2")
    assert same_weights("usual/last.safetensors", "crowded/last.safetensors")
    with sharing.computing():
        wait_until(lambda: any(thread.name.startswith("idle-team") for thread in threading.enumerate()))
        crowded = psutil.Process().num_threads()
        monkeypatch.setattr(sharing, "_room", count(0, 1000).__next__)
        assert wait_until(lambda: psutil.Process().num_threads() < crowded)


def test_large_pictures_take_turns_and_small_ones_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    inside, most, together = [], [], threading.Barrier(4, timeout=60)

    def work(pixels):
        with sharing.room_for(pixels):
            inside.append(pixels)
            most.append(sum(inside))
            together.wait() if pixels < 20e6 else time.sleep(0.02)
            inside.remove(pixels)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [12_000_000] * 4))
        list(pool.map(work, [200_000_000, 100_000_000, 50_000_000] * 3))
    assert max(most) <= 256_000_000


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)


def test_without_flock_a_live_writer_blocks_and_a_dead_one_does_not(no_flock, tmp_path):
    lock = tmp_path / "lock"

    def enter():
        with locks.exclusive(lock, tmp_path):
            return (tmp_path / "lock.lease").read_text()

    with locks.exclusive(lock, tmp_path), ThreadPoolExecutor(1) as pool:
        claim = (tmp_path / "lock.lease").read_text()
        with pytest.raises(VqaError, match="Another command is writing"):
            pool.submit(enter).result()
    (tmp_path / "lock.lease").write_text(claim.replace(os.uname().nodename, "another-node"))
    assert enter() != claim


def test_both_stages_run_where_there_is_no_flock_and_folders_cannot_be_synced(no_flock, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr(os, "fsync", fsync)
    extract(made.own(Path("in"), 8), "s")
    assert train("s", "run")["epochs"] == 2


def test_the_callers_generator_and_environment_are_left_alone(data):
    script = f"""
import os, random, vqa
before = random.getstate(), dict(os.environ)
vqa.extract({str(data / "photos")!r}, backbone="resnet18", weights="random", size=32)
print(before == (random.getstate(), dict(os.environ)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_runs_in_threads_give_the_weights_that_they_give_in_turn(store):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(train, store, "alone", "vqa2").result()
        list(pool.map(lambda name: train(store, name, "vqa2"), "ab"))
    assert all(same_weights("alone/last.safetensors", f"{name}/last.safetensors") for name in "ab")
