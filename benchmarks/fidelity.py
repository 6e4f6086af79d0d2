"""Cosine of the default features to plain fp32 torchvision, image by image.

python benchmarks/fidelity.py PHOTOS --backbone resnet50 --weights timm/resnet50.a1_in1k
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image, ImageOps
from torchvision.transforms import v2

import vqa
from vqa.data import weights
from vqa.pipeline import resnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("--backbone", default="resnet50")
parser.add_argument("--weights", default="timm/resnet50.tv_in1k")
parser.add_argument("--limit", type=int)
args = parser.parse_args()

model = torchvision.models.get_model(args.backbone).eval()
file = weights.locate(args.weights)
model.load_state_dict(weights.load(file) if file else resnet.random_weights(args.backbone), strict=False)
trunk = torch.nn.Sequential(*list(model.children())[:-2]).to(memory_format=torch.channels_last)
prepare = v2.Compose(
    [
        v2.PILToTensor(),
        v2.Resize((448, 448)),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    vqa.extract(args.photos, folder, backbone=args.backbone, weights=args.weights, limit=args.limit)
    store, cosines = vqa.open_store(folder), []
    for name in store.names:
        pixels = prepare(ImageOps.exif_transpose(Image.open(args.photos / name)).convert("RGB"))
        plain, ours = trunk(pixels[None])[0].permute(1, 2, 0).double().numpy(), store.read([name])[0]
        cosines.append(np.vdot(plain, ours) / np.linalg.norm(plain) / np.linalg.norm(ours.astype(float)))
print(f"{len(cosines)} images: lowest cosine {min(cosines):.5f}, mean {np.mean(cosines):.5f}")
