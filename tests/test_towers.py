"""Backbones that are paired with a text tower: their names, their features and their text."""

import json
import shutil
import sys
from pathlib import Path

import made
import numpy as np
import open_clip
import pytest
import torch
import zarr
from PIL import Image
from safetensors.torch import load_file, save_file
from support import without_cluster
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional as F
from transformers import PreTrainedTokenizerFast

import vqa
from vqa import VqaError, open_store
from vqa.pipeline import paired
from vqa.runtime.backends import Cpu
from vqa.trainer.pretrained import encodings
from vqa.trainer.pretrained.text_tower import PROMPTS, TextTower

B16, B32 = "timm/vit_base_patch16_clip_224.openai", "timm/vit_base_patch32_clip_224.openai"
SIGLIP = {
    "embed_dim": 32,
    "custom_text": True,
    "vision_cfg": {
        "image_size": 48,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": "map",
        "timm_proj": "none",
        "timm_model_kwargs": {"img_size": 48, "depth": 1, "embed_dim": 32, "num_heads": 2},
    },
    "text_cfg": {
        "context_length": 12,
        "vocab_size": 8,
        "hf_tokenizer_name": "some/siglip",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "width": 32,
        "heads": 2,
        "layers": 1,
        "no_causal_mask": True,
        "pool_type": "last",
    },
}
RESNET = made.TOWERS | {
    "vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
}
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}


def extract(file, out="s", **flags):
    if not Path("in").exists():
        for number in range(3):
            made.scene(f"in/{number}.png", number, 80)
    with without_cluster():
        vqa.extract(
            "in",
            out,
            **{"backbone": "clip", "weights": file, "dtype": "float32", "precision": "fp32"} | flags,
        )
    return open_store(out)


def pixels(size):
    pictures = [Image.open(f"in/{n}.png").resize((size, size), Image.Resampling.BICUBIC) for n in range(3)]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def siglip():
    file, model = made.towers("w", SIGLIP, HALVES)
    words = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(["<pad>", "<unk>", "red", "wall"])}, "<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>").save_pretrained("w")
    return file, model


@pytest.mark.parametrize(
    ("backbone", "weights", "architecture", "source"),
    [
        ("clip", None, "ViT-B-16-quickgelu", B16),
        ("CLIP", "random", "ViT-B-16-quickgelu", "random"),
        ("clip", B32, "ViT-B-32-quickgelu", B32),
        (None, B32, "ViT-B-32-quickgelu", B32),
        (B32.removeprefix("timm/"), None, "ViT-B-32-quickgelu", B32),
        ("vit_base_patch32_clip_quickgelu_224.openai", None, "ViT-B-32-quickgelu", B32),
        ("vit-b-32.openai", None, "ViT-B-32-quickgelu", B32),
        ("ViT-B-32.laion2b_s34b_b79k", None, "ViT-B-32", "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"),
        ("siglip", None, "ViT-B-16-SigLIP2", "timm/ViT-B-16-SigLIP2"),
        ("hf-hub:timm/ViT-B-16-SigLIP", None, "ViT-B-16-SigLIP", "timm/ViT-B-16-SigLIP"),
    ],
)
def test_a_name_brings_its_activation_size_and_pixels(backbone, weights, architecture, source):
    named = paired.named(backbone, weights)
    assert (named.architecture, named.weights, named.size) == (architecture, source, 224)
    assert named.mean == ((0.5,) * 3 if "SigLIP" in architecture else (0.48145466, 0.4578275, 0.40821073))
    assert json.loads(named.towers).get("quick_gelu", False) == ("quickgelu" in architecture)


@pytest.mark.parametrize(
    ("backbone", "weights", "message"),
    [
        ("ViT-B-32", None, r"several ways.*ViT-B-32\.openai"),
        ("ViT-B/32", None, r"several ways.*ViT-B-32\.openai"),
        ("clp", None, "Did you mean clip"),
        ("ViT-B-16.openai", B32, "not those of --backbone"),
        ("clip", "nobody/nothing", r"fetch .*open_clip_config\.json"),
    ],
)
def test_a_name_that_settles_nothing_is_refused(backbone, weights, message, monkeypatch):
    monkeypatch.setattr("vqa.runtime.hub.hf_hub_download", lambda *_, **__: 1 / 0)
    with pytest.raises(VqaError, match=message):
        paired.named(backbone, weights)


@pytest.mark.parametrize("config", [made.TOWERS, SIGLIP, RESNET], ids=["ViT", "SigLIP", "ResNet"])
@torch.no_grad()
def test_plain_zarr_reads_the_vector_that_open_clip_gives(config):
    file, model = made.towers("w", config, HALVES)
    store, group = extract(file), zarr.open_group("s", mode="r")
    rows, given = [image.row for image in store.images], pixels(config["vision_cfg"]["image_size"])
    assert (
        torch.cosine_similarity(torch.from_numpy(group["pooled"][rows]), model.encode_image(given)).min()
        > 0.9995
    )
    np.testing.assert_array_equal(store.read_pooled(store.names), group["pooled"][rows])
    grids = model.visual.forward_intermediates(given, indices=1, normalize_intermediates=True)[
        "image_intermediates"
    ]
    found = torch.from_numpy(store.read(store.names)).permute(0, 3, 1, 2)
    assert torch.cosine_similarity(found.flatten(1), grids[0].flatten(1)).min() > 0.9995
    assert store.info(verify=True)["complete"]
    assert store.recipe.interpolation == extract(file).recipe.interpolation == "bicubic"


@torch.no_grad()
def test_an_aligned_cell_is_the_last_attentions_value_in_the_shared_space():
    file, model = made.towers("w", pixels=HALVES)
    extract(file)
    tower, last = model.visual, model.visual.transformer.resblocks[-1]
    x = last.ln_1(
        tower.forward_intermediates(pixels(48), indices=[0], output_fmt="NLC")["image_intermediates"][0]
    )
    values = last.attn.out_proj(x @ last.attn.in_proj_weight[64:].T + last.attn.in_proj_bias[64:])
    cells = F.normalize(tower.ln_post(values) @ tower.proj, dim=2).view(3, 3, 2, 3, 2, 24).mean((2, 4))
    rows = [image.row for image in open_store("s").images]
    np.testing.assert_allclose(zarr.open_group("s", mode="r")["aligned"][rows], cells, atol=0.01)


@pytest.mark.parametrize("config", [made.TOWERS, SIGLIP], ids=["ViT", "SigLIP"])
def test_the_default_precision_and_another_size_keep_the_features(config):
    file, _ = made.towers("w", config)
    exact, usual = extract(file, size=64, plain=True), extract(file, "t", size=64, dtype=None, precision=None)
    assert usual.recipe.grid == 64 // config["vision_cfg"].get("patch_size", 16)
    for read in ("read", "read_pooled"):
        a, b = (torch.from_numpy(getattr(store, read)(store.names)).flatten(1) for store in (exact, usual))
        assert torch.cosine_similarity(a, b).min() > 0.999


def test_a_rerun_keeps_the_recipe_and_refuses_another():
    file, _ = made.towers("w")
    extract(file)
    made.scene("in/new.png", 9)
    assert len(extract(None).names) == len(extract(None, backbone=None).names) == 4
    for backbone in ("resnet18", "ViT-B-32.openai"):
        with pytest.raises(VqaError, match="was made with backbone"):
            extract(None, backbone=backbone)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("visual.proj", "visual tower lacks proj"), ("ln_final.bias", "text tower lacks ln_final")],
)
def test_a_file_must_hold_every_weight_of_both_towers(lost, message):
    file, _ = made.towers("w")
    save_file(
        {key: value.clone() for key, value in load_file(file).items() if key != lost}, "w/other.safetensors"
    )
    with pytest.raises(VqaError, match=message):
        extract("w/other.safetensors")
    assert not Path("s").exists()


def test_a_training_checkpoint_loads_as_its_file_does():
    file, model = made.towers("w")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, "w/e.pt"
    )
    np.testing.assert_array_equal(
        extract(file).read_pooled("0.png"), extract("w/e.pt", "t").read_pooled("0.png")
    )


def test_a_failed_download_says_what_to_fetch(monkeypatch):
    monkeypatch.setattr("vqa.runtime.hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("vqa.runtime.hub.hf_hub_download", lambda *_, **__: 1 / 0)
    with pytest.raises(VqaError, match=rf"{B16}/resolve/main/open_clip_model\.safetensors .* --weights FILE"):
        extract(None)


@torch.no_grad()
def test_text_is_read_as_open_clip_reads_it_whatever_it_is_batched_with():
    file, model = made.towers("w")
    tower, texts = TextTower(extract(file).recipe, None), ["Is it red?", "wow! " * 40, "", "{0} $x 颜色"]
    found, ids = tower.questions(texts, Cpu(), True), open_clip.tokenize(texts, 24)
    np.testing.assert_allclose(found.vectors(), model.encode_text(ids, normalize=True), atol=1e-5)
    assert found.lengths.tolist()[:3] == [6, 24, 2]
    states = model.forward_intermediates(text=ids, text_indices=1, normalize_intermediates=True)[
        "text_intermediates"
    ]
    padded = found.states(np.arange(4), 30)
    np.testing.assert_allclose(padded[0, :6], states[0][0, :6], atol=3e-3)
    assert padded.shape == (4, 30, 16) and not padded[0, 6:].any()
    prompted = model.encode_text(
        open_clip.tokenize([p.format("night stand") for p in PROMPTS], 24), normalize=True
    )
    np.testing.assert_allclose(
        tower.answers(["night_stand"], Cpu(), False).vectors(), F.normalize(prompted.mean(0, True)), atol=1e-5
    )


@torch.no_grad()
def test_siglip_reads_its_whole_padded_context_with_its_own_tokeniser(monkeypatch):
    file, model = siglip()
    recipe = extract(file).recipe
    found = TextTower(recipe, None).questions(["Red wall?"], Cpu(), False)
    np.testing.assert_allclose(
        found.vectors(), model.encode_text(torch.tensor([[2, 3] + [0] * 10]), True), atol=1e-5
    )
    assert found.lengths.tolist() == [2]
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(VqaError, match=r"pip install '\.\[text\]'"):
        TextTower(recipe, None).questions(["wall"], Cpu(), False)


def spelt(texts):
    """An encoding that shows its text."""
    spelt.seen += texts
    return np.array([[len(t), int(t)] for t in texts], np.float32), [
        np.full((len(t), 3), int(t), np.float16) for t in texts
    ]


def test_each_text_is_encoded_once_and_comes_back_in_its_place(monkeypatch):
    monkeypatch.setattr(encodings, "TEXTS_A_FILE", 70)
    spelt.seen, rng = [], np.random.default_rng(0)
    for remember, most in [(True, 200), (True, 400), (False, 600)]:
        cache, numbers = encodings.Cache("a", "texts"), rng.integers(1, most, 500)
        cache.get(["1"], spelt, True)
        found = cache.get(list(map(str, numbers)), spelt, remember)
        assert found.vectors()[:, 1].tolist() == numbers.tolist()
        assert found.states(np.arange(500), 1)[:, :, 0].sum(1).tolist() == [n * len(str(n)) for n in numbers]
    assert len(spelt.seen) == len(set(spelt.seen))


def test_a_damaged_or_unwritable_cache_costs_only_time(capsys):
    spelt.seen, cache = [], encodings.Cache("a", "texts")
    cache.get(["7"], spelt, True)
    (file := next(cache.folder.glob("*.arrow"))).unlink()
    file.write_bytes(b"ARROW1")
    assert encodings.Cache("a", "texts").get(["7"], spelt, True).vectors().tolist() == [[1, 7]]
    shutil.rmtree(cache.folder)
    cache.folder.touch()
    assert encodings.Cache("a", "texts").get(["7"], spelt, True).vectors().tolist() == [[1, 7]]
    assert "cannot be written" in capsys.readouterr().err and len(spelt.seen) == 3
