"""The import rule, and the command line's manners."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, command_json

import vqa

SOURCE = Path(vqa.__file__).parent
LAYER = {"__init__": 3, "__main__": 3, "cli": 3, "display": 3, "app": 2, "pipeline": 1, "trainer": 1}


def test_imports_run_one_way_and_the_stages_never_meet():
    for file in SOURCE.rglob("*.py"):
        home = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = (
                [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            )
            for name in [f"{node.module}.{n}" for n in names] if isinstance(node, ast.ImportFrom) else names:
                other = name.split(".")[1] if name.startswith("vqa.") else home
                if LAYER.get(other, 0) and other != home:
                    assert LAYER[other] < LAYER.get(home, 0) or LAYER.get(home) == 3, f"{file} imports {name}"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("vqa.cli", {"torch", "numpy", "pyarrow"}),
        ("vqa.pipeline.extract", {"torch", "distributed"}),
        (
            "vqa.trainer.train",
            {"dask", "distributed", "torchvision", "timm", "vqa.pipeline", "torch._dynamo"},
        ),
        ("vqa.app.predict", {"dask", "torchvision", "timm", "matplotlib"}),
    ],
)
def test_each_part_loads_only_what_it_needs(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["extract"], "Pass --images DIR"),
        (["extract", "--images", "nowhere"], "nowhere is not a folder"),
        (["extract", "--images", "."], "no images under"),
        (["info", "."], "is not a feature store"),
        (["eval", "."], "is not a run"),
        (["train", "--config", "papre"], "presets are: default, paper"),
        (["score", "--results", "r.json", "--annotations", "a.json"], "r.json: No such file"),
        (["predict", "."], "RUN IMAGE"),
        (["download", "vqa3", "d"], "vqa1, vqa2"),
    ],
)
def test_bad_input_gets_a_message_and_a_failing_status(arguments, message):
    done = command(*arguments, "--json", status=1)
    assert message in done.stderr and message in json.loads(done.stdout)["error"]


def test_weights_that_cannot_be_downloaded_say_what_to_fetch(data):
    message = command(
        "extract", "--images", data / "photos", "--weights", "timm/resnet152.absent", status=1
    ).stderr
    assert "timm/resnet152.absent/resolve/main/model.safetensors" in message and "--weights FILE" in message
    assert not Path("feats.zarr").exists()


def test_the_demo_runs_on_easy_vqa_and_writes_a_report():
    result = command_json("demo", "--weights=random", "--limit=60")
    assert result["questions"] == vqa.evaluate(result["run"], "test")["questions"] > 0
    assert Path(result["report"]).exists() and Path(result["samples"][0]["image"]).exists()


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("waitress", lambda run, store: vqa.serve(run), "serve"),
        ("torch.utils.tensorboard", lambda run, store: vqa.train(store, tensorboard=True), "tensorboard"),
        ("nltk.corpus", lambda run, store: vqa.evaluate(run, wups=True), "wups"),
    ],
)
def test_a_missing_extra_says_what_to_install(run, store, monkeypatch, module, call, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(vqa.VqaError, match=rf"pip install '.\[{extra}\]'"):
        call(run, store)
