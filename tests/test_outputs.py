"""A command replaces its own earlier output, and nothing else."""

import json
import shutil
from pathlib import Path

import made
import pytest
import zarr
from support import command, extract, same_weights, train

import vqa
from vqa import VqaError


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}


def test_a_run_without_its_resume_file_is_never_trained_over(store):
    finished = train(store, "run", "vqa2", epochs=3)
    Path("run/resume.safetensors").unlink()
    before = contents("run")
    assert vqa.train(out="run", resume=True) == finished
    for epochs in (1, 5):
        with pytest.raises(VqaError, match=r"without its resume\.safetensors"):
            vqa.train(out="run", resume=True, epochs=epochs)
    assert contents("run") == before
    Path("run/run.json").unlink()
    with pytest.raises(VqaError, match="is not a run"):
        train(store, "run", "vqa2", resume=True)


def test_a_run_that_died_inside_its_first_checkpoint_starts_again(store):
    train(store, "whole", "vqa2")
    shutil.copytree("whole", "run")
    Path("run/resume.safetensors").rename("run/.starting")
    Path("run/last.safetensors").unlink()
    vqa.train(out="run", resume=True)
    assert (
        same_weights("run/last.safetensors", "whole/last.safetensors") and not Path("run/.starting").exists()
    )


def test_a_refused_command_leaves_a_users_folder_as_it_was(store, run, data):
    Path("mine").mkdir()
    for name in ("notes.txt", ".lock", ".notes.partial", "study.json"):
        Path("mine", name).write_text("[]")
    zarr.create_group("other.zarr")
    Path("empty").mkdir()
    before = contents(".")
    for call in (
        lambda: vqa.ablate(store, "vqa2", out="mine"),
        lambda: train(store, "mine", "vqa2"),
        lambda: train(store, "mine", "vqa2", resume=True),
        lambda: extract(data / "photos", "mine"),
        lambda: extract(data / "photos", "other.zarr"),
        lambda: vqa.submit(run, "val", "mine"),
        lambda: vqa.submit(run, "val", "mine/study.json"),
        lambda: extract(data / "photos", "empty", weights="absent.pth"),
        lambda: vqa.report(run, "mine"),
    ):
        with pytest.raises(VqaError, match="not"):
            call()
    assert contents(".") == before


def test_submit_replaces_its_own_file_and_no_one_elses(run):
    for _ in range(2):
        vqa.submit(run, "val", "ours.json")
    Path("theirs.json").write_text(json.dumps([{"question_id": 1, "answer": "yes"}], separators=(",", ":")))
    with pytest.raises(VqaError, match="not a results file that vqa wrote"):
        vqa.submit(run, "val", "theirs.json")


@pytest.mark.parametrize("name", ["look.png", "look.jpg"])
def test_attention_replaces_its_own_picture_and_no_photograph(run, photo, name):
    before = made.scene(name, 0).read_bytes()
    command("predict", run, photo, "q", "--attention", name, status=1)
    assert Path(name).read_bytes() == before
    Path(name).unlink()
    for _ in range(2):
        command("predict", run, photo, "q", "--attention", name)
