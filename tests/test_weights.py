"""Stored features are those of the model that was named, by timm's own forward pass."""

import json
from argparse import Namespace
from collections import defaultdict, deque
from pathlib import Path, PurePosixPath

import made
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import extract
from test_backbone import normalised

from vqa import VqaError, open_store
from vqa.pipeline import published
from vqa.pipeline.architectures import RESNETS

EXACT = {"dtype": "float32", "precision": "fp32"}


@pytest.fixture(autouse=True)
def picture():
    return made.scene("in/a.png", 1)


def model_of(name, seed=5, **options):
    torch.manual_seed(seed)
    return timm.create_model(name, **options).eval()


@torch.no_grad()
def require_features(model, size, grid=lambda x: x.permute(0, 2, 3, 1), store="s"):
    config = model.pretrained_cfg
    expected = grid(
        model.forward_features(normalised("in/a.png", size, config["mean"], config["std"]))
    ).numpy()
    np.testing.assert_allclose(
        open_store(store).read("a.png").reshape(expected.shape), expected, atol=2e-3 * abs(expected).max()
    )


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPERS = {
    "model": lambda s: {"model": s, "epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "model_state_dict": lambda s: {
        "model_state_dict": s,
        "best": np.float64(0.7),
        "data": PurePosixPath("x"),
        "history": defaultdict(deque, loss=deque([1.0])),
    },
    "compiled": lambda s: prefixed("module._orig_mod.", s),
    "lightning": lambda s: {"state_dict": prefixed("net.backbone.", s) | {"net.head.weight": torch.ones(2)}},
    "timm": lambda s: {
        "args": Namespace(model="", mean=None),
        "state_dict": {key: torch.zeros_like(value) for key, value in s.items()},
        "state_dict_ema": prefixed("module.", s),
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["resnet18", "test_convnext", "test_vit"])
def test_wrapped_checkpoints_load_whole(name, wrapper):
    model = model_of(name, num_classes=7)
    torch.save(WRAPPERS[wrapper](model.state_dict()), "w.pth.tar")
    extract("in", "s", backbone=name, weights="w.pth.tar", size=160, **EXACT)
    require_features(model, 160, *([lambda x: x[:, 1:]] if "vit" in name else []))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {key: value for key, value in s.items() if "stages.2" not in key}, "it lacks stages.2"),
        (lambda s: s | {"stages.3.blocks.9.gamma": torch.ones(2)}, "it also has stages.3.blocks.9"),
        (lambda s: {"something": torch.ones(2)}, "are not test_convnext weights"),
        (lambda s: {"epoch": 1}, "are not test_convnext weights"),
        (lambda s: {"student": s, "teacher": {k: v + 1 for k, v in s.items()}}, "/student/, /teacher/"),
    ],
)
def test_a_file_is_refused_unless_every_weight_loads_one_way(change, message):
    torch.save(change(model_of("test_convnext").state_dict()), "w.pth")
    with pytest.raises(VqaError, match=message):
        extract("in", "s", backbone="test_convnext", weights="w.pth")
    assert not Path("s").exists()


@pytest.mark.parametrize(
    ("name", "size", "grid"),
    [
        ("deit_tiny_distilled_patch16_224", 224, lambda x: x[:, 2:]),
        ("coat_lite_tiny", 224, lambda x: x[:, 1:]),
        ("crossvit_9_240", 240, lambda x: x[-1][:, 1:]),
        ("mambaout_femto", 64, lambda x: x),
    ],
)
def test_class_tokens_are_dropped_and_of_a_list_the_last_counts(name, size, grid):
    model = model_of(name)
    torch.save(model.state_dict(), "w.pt")
    extract("in", "s", backbone=name, weights="w.pt", size=size, **EXACT)
    require_features(model, size, grid)


def test_a_model_that_returns_only_its_class_token_gives_its_last_grid():
    model, grids = model_of("pit_ti_224"), []
    model.transformers[-1].register_forward_hook(lambda _, given, output: grids.append(output[0]))
    save_file(model.state_dict(), "w.safetensors")
    extract("in", "s", backbone="pit_ti_224", weights="w.safetensors", size=224, **EXACT)
    require_features(model, 224, lambda _: grids[0].permute(0, 2, 3, 1))


@pytest.mark.parametrize("told_by", ["tag", "path", "config", "flags"])
def test_a_local_file_gets_the_normalisation_of_its_tag(told_by):
    tagged = "resnet34.ra4_e3600_r224_in1k"
    model, flags = model_of(tagged), {"backbone": "resnet34", "weights": "w.safetensors"}
    save_file(model.state_dict(), "w.safetensors")
    with pytest.raises(VqaError, match=rf"resnet34\.a1_in1k .* or {tagged}"):
        extract("in", "s", **flags)
    if told_by == "path":
        flags["weights"] = Path("w.safetensors").rename(f"{tagged}.safetensors")
    if told_by == "config":
        Path("config.json").write_text(
            json.dumps({"architecture": "resnet34", "pretrained_cfg": model.pretrained_cfg})
        )
    flags |= {"tag": {"backbone": "resnet34.ra4"}, "flags": {"mean": "0.5", "std": [0.5] * 3}}.get(
        told_by, {}
    )
    assert [extract("in", "s", **flags, **EXACT)["extracted"] for _ in range(2)] == [1, 0]
    require_features(model, 96)
    with pytest.raises(VqaError, match="The store was made with mean"):
        extract("in", "s", **flags | {"mean": 0.4})


@pytest.mark.parametrize("options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
@pytest.mark.parametrize("backbone", ["resnet18", "resnet18.a1_in1k"])
def test_a_timm_checkpoint_of_any_age_brings_its_own_normalisation(options, backbone):
    model = model_of("resnet18", pretrained_cfg_overlay={"mean": (0.3,) * 3, "std": (0.6,) * 3})
    saved = {
        "args": Namespace(model="resnet18.a1_in1k", mean=[0.3], std=[0.6] * 3),
        "state_dict": model.state_dict(),
    }
    torch.save(saved, "w.pth.tar", **options)
    Path("config.json").write_text("// someone else's")
    extract("in", "s", backbone=backbone, weights="w.pth.tar", **EXACT)
    require_features(model, 96)
    saved["args"].model_kwargs = {"act_layer": "silu", "drop_rate": 0.1}
    torch.save(saved, "w.pth.tar", **options)
    with pytest.raises(VqaError, match="its own act_layer,"):
        extract("in", "t", backbone=backbone, weights="w.pth.tar")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_beside_the_weights_is_not_run(zipped):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save(
        {"model": model_of("resnet18").state_dict(), "x": Payload()},
        "w.pt",
        _use_new_zipfile_serialization=zipped,
    )
    assert extract("in", "s", weights="w.pt")["images"] == 1 and not Path("ran").exists()


def test_a_name_on_the_hub_brings_its_own_normalisation_and_activation():
    assert published.named(None, "timm/resnet34.ra4_e3600_r224_in1k").mean == (0.5, 0.5, 0.5)
    clip, quick = "vit_base_patch32_clip_224", "vit_base_patch32_clip_quickgelu_224"
    for backbone, weights in [
        (None, f"timm/{clip}.openai"),
        (f"{clip}.openai", None),
        (clip, f"timm/{clip}.openai"),
    ]:
        named = published.named(backbone, weights)
        assert (named.architecture, named.weights) == (quick, f"timm/{clip}.openai")
    assert published.named(f"{clip}.laion2b", None).architecture == clip
    with pytest.raises(VqaError, match="not those of --backbone"):
        published.named("resnet50", "timm/resnet18.a1_in1k")


def test_a_clip_file_without_a_text_tower_gives_its_grid_alone(tmp_path, capsys):
    name = "vit_base_patch32_clip_224.openai"
    model = model_of("vit_base_patch32_clip_quickgelu_224.openai")
    renames = [
        ("patch_embed.proj", "conv1"), ("cls_token", "class_embedding"), ("pos_embed", "positional_embedding"),
        ("blocks.", "transformer.resblocks."), ("norm_pre", "ln_pre"), ("norm1", "ln_1"), ("norm2", "ln_2"),
        ("norm.", "ln_post."), ("qkv.", "in_proj_"), ("attn.proj", "attn.out_proj"), ("fc1", "c_fc"), ("fc2", "c_proj"),
    ]  # fmt: skip
    state = {"logit_scale": torch.ones(())}
    for key, value in model.state_dict().items():
        for old, new in renames:
            key = key.replace(old, new)
        state |= {} if "head" in key else {f"visual.{key}": value.squeeze() if "embedding" in key else value}
    save_file(state, file := tmp_path / "open_clip_model.safetensors")
    assert [
        extract("in", "s", backbone=name, weights=file, size=224, **EXACT)["extracted"] for _ in range(2)
    ] == [1, 0]
    assert "an image tower alone" in capsys.readouterr().err
    require_features(model, 224, lambda x: x[:, 1:])


def test_the_resnets_that_skip_timms_registry_agree_with_it():
    others = set()
    for name in (name for resnet in RESNETS for name in timm.list_pretrained(f"{resnet}.*")):
        config, (resnet, _, tag) = timm.models.get_pretrained_cfg(name), name.partition(".")
        if (config.mean, config.std, config.hf_hub_id) != (*published.IMAGENET, f"timm/{name}"):
            assert tag not in published.IMAGENET_TAGS
            others.add(resnet)
    assert others == set(published.RESNETS_WITH_OTHER_TAGS)
