"""The import rule, and the command line's manners."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, command_json

import vqa
from vqa import cli

SOURCE = Path(vqa.__file__).parent
LAYER = {
    "__init__": 4,
    "__main__": 4,
    "cli": 4,
    "app": 3,
    "pipeline": 2,
    "trainer": 2,
    "data": 1,
    "runtime": 0,
}
FILES = {
    file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text("utf-8")) for file in SOURCE.rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{node.module}.{a.name}" if isinstance(node, ast.ImportFrom) else a.name for a in node.names
            )


def test_imports_run_one_way_and_the_stages_never_meet():
    for file, tree in FILES.items():
        home = file.split("/")[0].removesuffix(".py")
        for name in imports(tree):
            if name.startswith("vqa.") and (other := name.split(".")[1]) in LAYER.keys() - {home}:
                assert LAYER[other] < LAYER[home] or LAYER[home] == 4, f"{file} imports {name}"


def test_models_hold_equations_and_nothing_else():
    for file, tree in FILES.items():
        if file.startswith("trainer/model/"):
            assert not [
                name for name in imports(tree) if name.startswith(("vqa.runtime", "vqa.trainer.fast"))
            ], file
            assert not re.findall(r"device|dtype|autocast|cpu|cuda|torch\.(?:ops|_)", ast.unparse(tree)), file
    for name in ("saaa", "mcan"):
        ours = {name for name in imports(FILES[f"trainer/model/{name}.py"]) if name.startswith("vqa")}
        assert ours <= {f"vqa.{public}" for public in vqa.__all__}


def test_only_the_backends_ask_what_the_device_is():
    asking = (
        r"is_(?:cpu|cuda|mps)\b|(?:device\.type|backend\.(?:kind|name)) (?:[!=]=|in) |torch\.(?:cuda|mps)\."
    )
    assert all(
        file.startswith("runtime/backends/") for file in FILES if re.search(asking, ast.unparse(FILES[file]))
    )


def test_every_command_is_a_python_function(store, run, photo):
    names = {
        "evaluate" if c.name == "eval" else c.name or c.callback.__name__ for c in cli.app.registered_commands
    }
    assert names <= set(vqa.__all__)
    assert vqa.info(store, verify=True) == command_json("info", store, "--verify")
    assert vqa.config("paper", {"glimpses": 2}) == command_json("config", "paper", "--set=glimpses=2")
    asked = vqa.predict(run, photo, "Is the wall red?", choice=["yes", "no"], attention="look.png")
    assert asked == command_json(
        "predict", run, photo, "Is the wall red?", "--choice=yes", "--choice=no", "--attention=look.png"
    )


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("vqa.cli", {"torch", "numpy", "pyarrow"}),
        ("vqa.pipeline.extract", {"torch", "distributed"}),
        (
            "vqa.trainer.train",
            {"dask", "distributed", "torchvision", "timm", "open_clip", "vqa.pipeline", "torch._dynamo"},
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
        (["train", "--config", "papre"], "presets are: default, clip, paper"),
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
