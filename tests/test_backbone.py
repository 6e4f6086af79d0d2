"""The tuned backbone against plain torchvision and timm."""

import io
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import made
import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from safetensors.torch import save_file
from support import DEVICES, extract
from torchvision.transforms import v2

from vqa import VqaError, open_store
from vqa.data.store import dequantise
from vqa.pipeline import decode, resnet
from vqa.pipeline.architectures import RESNETS
from vqa.pipeline.encoder import Encoder, quantise, resize
from vqa.runtime import backends


def plain_resnet(name):
    """With BatchNorm statistics that are far from the identity, so that folding has work to do."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name).eval()
    model.load_state_dict(resnet.random_weights(name), strict=False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.7, 1.5)
            layer.bias.data.normal_(0, 0.2)
    return model


def normalised(path, size, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    steps = [
        v2.PILToTensor(),
        v2.Resize((size, size)),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean, std),
    ]
    return v2.Compose(steps)(Image.open(path).convert("RGB"))[None]


@torch.no_grad()
def plain_features(model, path, size):
    return (
        torch.nn.Sequential(*list(model.children())[:-2])(normalised(path, size))[0].permute(1, 2, 0).numpy()
    )


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("name", RESNETS)
def test_architectures_are_torchvisions(name):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    theirs = {
        n: (m.weight.shape, m.stride[0], m.groups)
        for n, m in model.named_modules()
        if hasattr(m, "groups") and n and hasattr(m, "weight")
    }
    assert {conv.name: (conv.shape, conv.stride, conv.groups) for conv in RESNETS[name].convs()} == theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["resnet18", "resnext50_32x4d", "resnet152"])
def test_features_match_plain_torchvision(tmp_path, name, device):
    model, path = plain_resnet(name), made.picture(tmp_path / "in/a.png", 1, (150, 70))
    torch.save(model.state_dict(), "w.pth")
    expected = plain_features(model, path, 96)
    extract("in", "exact", backbone=name, weights="w.pth", precision="fp32", dtype="float32", device=device)
    np.testing.assert_allclose(open_store("exact").read(["a.png"])[0], expected, atol=2e-4 * expected.max())
    extract("in", "default", backbone=name, weights="w.pth", device=device)
    assert cosine(open_store("default").read(["a.png"])[0], expected) >= 0.999


@pytest.mark.gpu
def test_replayed_batches_equal_launched_ones(store):
    recipe, device = open_store(store).recipe, backends.choose("cuda")
    batches = list(map(list, torch.randint(256, (6, 32, 96, 96, 3), dtype=torch.uint8).numpy()))
    with ThreadPoolExecutor(3) as threads:
        replayed = list(threads.map(Encoder(recipe, None, device, 1), batches))
    for pictures, rows in zip(batches, replayed, strict=True):
        np.testing.assert_equal(rows, Encoder(recipe, None, device, 1)(pictures))


def test_the_unfused_kernels_give_the_same():
    state, x = (
        plain_resnet("resnet50").state_dict(),
        torch.randn(2, 3, 64, 64).to(memory_format=torch.channels_last),
    )
    fused, plain = (
        resnet.FusedResNet("resnet50", state, backends.Cpu(plain=plain), torch.float32)(x)
        for plain in (False, True)
    )
    torch.testing.assert_close(fused, plain, atol=1e-3, rtol=1e-3)


def test_the_default_recipe_is_resnet152_in_under_043_mb_an_image(tmp_path):
    made.pictures(tmp_path / "in", 1)
    extract("in", "s", backbone=None, size=None)
    store = open_store("s")
    assert (store.recipe.backbone, store.read(store.names).shape) == ("resnet152", (1, 14, 14, 2048))
    assert sum(file.stat().st_size for file in (tmp_path / "s").rglob("*")) / 32 <= 0.43e6


def test_grid_averages_cells(tmp_path):
    made.pictures(tmp_path / "in", 1)
    for grid in (4, 2):
        extract("in", f"s{grid}", size=128, grid=grid, dtype="float16")
    fine, coarse = (open_store(f"s{grid}").read(["0000.png"])[0] for grid in (4, 2))
    np.testing.assert_allclose(coarse, fine.reshape(2, 2, 2, 2, -1).mean((1, 3)), atol=0.01)


@pytest.mark.parametrize(
    ("name", "size"), [("vit_small_patch14_dinov2", 56), ("test_convnext", 96), ("test_vit", 64)]
)
def test_timm_models_use_their_own_normalisation_and_keep_signs(tmp_path, name, size):
    model, path = timm.create_model(name, num_classes=0).eval(), made.picture(tmp_path / "in/a.png", 1)
    save_file(model.state_dict(), "w.safetensors")
    extract("in", "s", backbone=name, weights="w.safetensors", size=size)
    config = model.pretrained_cfg
    if "vit" in name:
        model.set_input_size((size, size))
    with torch.no_grad():
        expected = model.forward_features(normalised(path, size, config["mean"], config["std"]))[0]
    expected = expected[1:] if "vit" in name else expected.permute(1, 2, 0)
    stored = open_store("s").read(["a.png"])
    assert cosine(stored, expected.numpy()) >= 0.999
    assert stored.min() < 0


def test_weights_that_do_not_fit_leave_no_store(tmp_path):
    made.pictures(tmp_path / "in", 1)
    save_file(resnet.random_weights("resnet34"), "w.safetensors")
    with pytest.raises(VqaError, match="are not resnet18 weights"):
        extract("in", "s", weights="w.safetensors")
    assert not (tmp_path / "s").exists()


def test_a_pickle_among_the_weights_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    made.pictures(tmp_path / "in", 1)
    (tmp_path / "w.pth").write_bytes(pickle.dumps(Payload(), 2))
    with pytest.raises(VqaError, match="not a file of plain weights"):
        extract("in", "s", weights="w.pth")
    assert not (tmp_path / "ran").exists()


def test_features_that_overflow_are_never_stored(tmp_path):
    made.pictures(tmp_path / "in", 2)
    state = resnet.random_weights("resnet18")
    state["bn1.weight"] *= 1e7
    save_file(state, "w.safetensors")
    result = extract("in", "s", weights="w.safetensors", dtype="float16")
    assert (result["images"], len(result["failed"])) == (0, 2)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
        RuntimeError("miopenStatusAllocFailed"),
    ],
)
def test_the_batch_shrinks_when_the_device_is_out_of_memory(store, error):
    encoder = Encoder(open_store(store).recipe, None, backends.Cpu(), 1)
    pixels = list(torch.randint(256, (9, 96, 96, 3), dtype=torch.uint8).numpy())
    expected, network = encoder(pixels), encoder.network

    def cramped(x):
        if len(x) > 2:
            raise error
        return network(x)

    encoder.network = cramped
    for got, wanted in zip(encoder(pixels), expected, strict=True):
        np.testing.assert_allclose(got[2], wanted[2], atol=0.05)
    assert encoder.batch == 2


@settings(derandomize=True, max_examples=100, deadline=None)
@given(arrays(np.float32, (3, 3, 4), elements=st.floats(-1e6, 1e6, width=32)))
def test_quantising_is_within_half_a_step(grid):
    restored = np.empty_like(grid)
    dequantise(*(part[0].numpy() for part in quantise(torch.from_numpy(grid)[None])), out=restored)
    half_step = np.ptp(grid, axis=(0, 1)) / 510
    assert (abs(restored - grid) <= half_step + 1e-6 * abs(grid).max((0, 1)) + 1e-30).all()


def seen(data, stretch=True):
    return decode.decode(io.BytesIO(data), stretch).picture


def saved(picture, format="PNG", **options):
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    [
        (2, np.fliplr),
        (3, lambda a: np.rot90(a, 2)),
        (4, np.flipud),
        (6, np.rot90),
        (8, lambda a: np.rot90(a, -1)),
    ],
)
def test_pictures_are_turned_upright(orientation, as_stored):
    upright, exif = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8), Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(seen(saved(Image.fromarray(as_stored(upright)), exif=exif)), upright)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(Image.new("I;16", (2, 2), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), (255, 204, 204)),
        (saved(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (2, 2), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
        (saved(Image.new("F", (2, 2), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
    ],
    ids=["16-bit", "alpha", "grey-alpha", "palette", "cmyk", "float", "1-bit"],
)
def test_pictures_have_the_colours_a_person_sees(data, expected):
    assert seen(data).getpixel((0, 0)) == expected


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(VqaError, match="limit of 250,000,000 pixels"):
        seen(f"P5 {side} {side} 255 ".encode())


def deep_colour_png(levels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = struct.pack(">2I5B", levels.shape[1], levels.shape[0], 16, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", "colour", "array"])
def test_a_scan_looks_the_same_at_any_depth(bits, kind):
    grey = np.arange(240).reshape(12, 20)
    levels = (grey * (2**bits - 1) / 255).round().astype(np.uint16)
    if kind == "array":
        picture = decode.from_array(levels).convert("RGB")
    else:
        picture = seen(
            deep_colour_png(np.dstack([levels] * 3))
            if kind == "colour"
            else saved(Image.fromarray(levels), kind)
        )
    assert np.array_equal(picture, np.dstack([grey] * 3))


def test_a_hot_pixel_does_not_darken_a_scan():
    scan = Image.fromarray(np.array([[0, 819, 4095, 65535]], np.uint16))
    assert np.asarray(seen(saved(scan)))[0, :, 0].tolist() == [0, 51, 255, 255]


def test_signed_levels_keep_their_negative_half():
    hounsfield = Image.fromarray(np.array([[-32768, -1000, -200, 3000]], np.int32))
    assert np.asarray(seen(saved(hounsfield, "TIFF")))[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_working_in_strips_changes_no_pixel(monkeypatch, mode):
    noise = np.random.default_rng(0).bytes(301 * 217 * 4)
    data = saved(Image.frombytes(mode, (301, 217), noise), **({"transparency": 3} if mode == "P" else {}))
    whole = resize(seen(data), 64)
    monkeypatch.setattr(decode, "PIXELS_A_STRIP", 5000)
    assert np.array_equal(resize(seen(data), 64), whole)
