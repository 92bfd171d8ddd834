"""A timm model at each precision: its agreement with timm on photographs, and JPEGs a second.

    python -m benchmarks.images timm/resnet18.a1_in1k FOLDER --serve

This needs the `hub` extra and scikit-image. Bundles are kept in the folder, and used again. The
photographs are those that scikit-image and scikit-learn ship. Each gives ten JPEGs: itself and its
four corners, and their mirror images. Export sees none of them.
"""

import argparse
import base64
import io
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import batchproof
from batchproof.runtime.cores import usable_cores
from batchproof.serving import launch
from benchmarks.clients import ask_each, rate
from benchmarks.engine import PRECISIONS
from benchmarks.tables import print_table

PHOTOGRAPHS = {
    "sklearn.datasets.images": "china.jpg flower.jpg",
    "skimage.data": "astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png "
    "coins.png grass.png gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png "
    "retina.jpg rocket.jpg",
}
VIEWS, CLIENTS, TIMM_BATCH = 10, 16, 16


def jpegs() -> list[bytes]:
    found = []
    for package, names in PHOTOGRAPHS.items():
        for name in names.split():
            photo = Image.open(io.BytesIO((files(package) / name).read_bytes())).convert("RGB")
            width, height = (side * 2 // 3 for side in photo.size)
            corners = [(x, y) for x in (0, photo.width - width) for y in (0, photo.height - height)]
            views = [photo, *(photo.crop((x, y, x + width, y + height)) for x, y in corners)]
            for view in (*views, *map(ImageOps.mirror, views)):
                view.save(file := io.BytesIO(), "JPEG", quality=90)
                found.append(file.getvalue())
    return found


def in_timm(model: torch.nn.Module, photos: list[bytes]) -> np.ndarray:
    """timm's own loop, from files to probabilities."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    parts = []
    with torch.inference_mode():
        for start in range(0, len(photos), TIMM_BATCH):
            opened = (Image.open(io.BytesIO(file)) for file in photos[start : start + TIMM_BATCH])
            batch = torch.stack([transform(image.convert("RGB")) for image in opened])
            parts.append(model(batch).softmax(1))
    return torch.cat(parts).numpy()


def agreement(bundle: Path, photos: list[bytes], truth: np.ndarray) -> list[str]:
    answers = batchproof.load(bundle, device="cpu").predict(photos)
    ours = np.array([list(answer["probabilities"].values()) for answer in answers])
    same = ours.argmax(1) == truth.argmax(1)
    whole, largest = same[::VIEWS], np.abs(ours - truth).max()
    counts = (f"{x.sum()} of {len(x)}" for x in (whole, same))
    return [bundle.name, *counts, f"{largest:.1e}"]


def request(file: bytes) -> dict:
    return {"instances": [{"b64": base64.b64encode(file).decode()}], "top_k": 5}


def rates(bundle: Path, model: torch.nn.Module, photos: list[bytes], turns: int) -> list[str]:
    """The server and timm take turns on the same cores."""
    flags = ["--device=cpu", f"--threads={usable_cores()}", "--max-queue-seconds=60"]
    with launch(bundle, *flags) as server:
        url = f"{server.url}/v1/models/{bundle.name}:predict"
        works = partial(ask_each, url, request, CLIENTS), partial(in_timm, model)
        found = np.array([[rate(work, photos) for work in works] for _ in range(turns)])
    ratio = np.median(found[:, 0] / found[:, 1])
    return [bundle.name, *(f"{x:.1f}" for x in np.median(found, 0)), f"{ratio:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS)
    parser.add_argument("--serve", action="store_true", help="also measure JPEGs a second")
    parser.add_argument("--turns", type=int, default=3, help="of the server, and of timm")
    args = parser.parse_args()
    bundles = [args.folder / precision for precision in args.precisions]
    for out in (bundle for bundle in bundles if not bundle.exists()):
        batchproof.export(args.name, out=out, precision=out.name, verbose=True)

    torch.set_num_threads(usable_cores())
    model, photos = timm.create_model(f"hf-hub:{args.name}", pretrained=True).eval(), jpegs()
    truth = in_timm(model, photos)
    print_table(
        ["Precision", "Same label: photographs", "All views", "Largest difference"],
        [agreement(bundle, photos, truth) for bundle in bundles],
    )
    if args.serve:
        print_table(
            ["Precision", "Served", "By timm", "Ratio"],
            [rates(bundle, model, photos, args.turns) for bundle in bundles],
        )
