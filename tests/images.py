"""Image files as people have them, and a small network that classifies them."""

import base64
import io
import json
import pickle
import subprocess

import numpy as np
import onnx
from PIL import Image

import batchproof
from tests.graphs import graph

CLASSES = ["cat", "crane", "dog", "crane", "owl"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RECIPE = {"image_size": 20, "crop": 16, "mean": MEAN, "std": STD}


def network(shape="N,3,16,16", first="Identity", last="Identity"):
    return graph(
        f"(float[{shape}] x) => (float[N,5] y)",
        f"p = {first}(x); c = Conv<strides=[2,2]>(p, w); n = BatchNormalization(c, g, b, m, v); "
        f"r = Relu(n); f = Flatten(r); s = Gemm(f, head); y = {last}(s)",
        w=(4, 3, 3, 3),
        head=np.random.default_rng(1).normal(0, 0.1, (4 * 7 * 7, 5)),
        norm=4,
    )


def exported(out, model=None, **options):
    out.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or network(), source := out.parent / f".{out.name}.onnx")
    return batchproof.export(source, out=out, **{**RECIPE, "classes": CLASSES, **options})


def picture(width=53, height=38, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def b64(file):
    return {"b64": base64.b64encode(file).decode()}


def files():
    photo, clear = picture(), picture(seed=1).convert("RGBA")
    clear.putalpha(picture(seed=2).convert("L"))
    return {
        "baseline": saved(photo),
        "progressive": saved(picture(seed=3), progressive=True),
        "grey": saved(photo.convert("L")),
        "CMYK": saved(photo.convert("CMYK")),
        "two frames": saved(photo, "MPO", save_all=True, append_images=[picture(seed=4)]),
        **{f"orientation {n}": saved(photo, exif=turned(n)) for n in range(2, 10)},
        "palette": saved(photo.quantize(16), "PNG"),
        "alpha": saved(clear, "PNG"),
        "one bit": saved(photo.convert("1"), "PNG"),
        "tall": saved(picture(9, 401), "PNG"),
        "one pixel": saved(picture(1, 1), "PNG"),
        "WebP": saved(photo, "WEBP", exif=turned(6)),
        "lossless WebP": saved(clear, "WEBP", lossless=True),
    }


ELSEWHERE = """
import json, pickle, sys
import batchproof
files = pickle.load(sys.stdin.buffer)
print(json.dumps(batchproof.load(sys.argv[1], device="cpu").predict(files)))
"""


def check_same_bits(python, env, path):
    """Another Python gives every kind of file the answer that it gets here."""
    every = [*files().values(), saved(picture(641, 479), quality=95)]
    command, given = [*python, "-c", ELSEWHERE, path], pickle.dumps(every)
    answers = subprocess.check_output(command, env=env, input=given)
    assert json.loads(answers) == batchproof.load(path, device="cpu").predict(every)
