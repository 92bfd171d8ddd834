"""Image files through timm and transformers themselves, beside batchproof.

`test_images.py` runs this with the Python that has the extra `hub`:

    python -m tests.hub.in_image_libraries FOLDER
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torchvision import transforms

import batchproof
from batchproof.compiler.frontend.images import normalized
from batchproof.compiler.frontend.recipes import timm_recipe, transformers_recipe
from tests.images import MEAN, STD, files, picture, saved

# transformers 5.0 takes a side of one pixel for the channels.
FILES = [file for kind, file in files().items() if kind != "one pixel"]
# Widths that leave every remainder when the crop's margin is halved.
FILES += [saved(picture(width, 40), "PNG") for width in range(41, 49)]
IMAGES = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB") for file in FILES]
SIZE = {"input_size": [3, 32, 32]}
TIMM = [
    SIZE,
    SIZE | {"crop_pct": 0.95, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.5] * 3},
    {"input_size": [3, 24, 32], "crop_mode": "squash", "interpolation": "lanczos"},
]
KINDS = ("Beit", "Bit", "ConvNext", "DeiT", "EfficientNet", "MobileNetV1", "MobileNetV2", "ViT")
PROCESSORS = [
    *((kind, {}) for kind in KINDS),
    *((kind, {"size": 40, "crop_size": 33}) for kind in KINDS),
    ("ViT", {"size": {"height": 20, "width": 30}, "do_normalize": False, "rescale_factor": 0.01}),
    ("ViT", {"size": 20, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60.0}),
    ("EfficientNet", {"size": 20, "resample": 0, "include_top": False}),
]


def check_recipes(folder):
    for config in TIMM:
        transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
        ours = normalized(FILES, timm_recipe(config, "it"))
        np.testing.assert_allclose(ours, np.stack(list(map(transform, IMAGES))), atol=1e-5)
    for kind, settings in PROCESSORS:
        config = {"image_processor_type": f"{kind}ImageProcessor", **settings}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
        processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
        theirs = processor(IMAGES, return_tensors="np")["pixel_values"]
        processor.save_pretrained(folder)  # which spells out its defaults
        for stated in (config, json.loads((folder / "preprocessor_config.json").read_text())):
            ours = normalized(FILES, transformers_recipe(stated, "it"))
            np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=str(stated))


def check_answers(path, logits):
    answers = batchproof.load(path).predict(FILES)
    ours = [list(answer["probabilities"].values()) for answer in answers]
    np.testing.assert_allclose(ours, logits.softmax(1), atol=1e-6)
    assert np.ptp(ours, axis=0).max() > 1e-4  # so that the image matters
    return list(answers[0]["probabilities"])


def check_timm(folder):
    model = timm.create_model("test_resnet", num_classes=1000).eval()
    model.fc.weight *= 50
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": TIMM[1]}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(TIMM[1]))
    logits = model(torch.stack(list(map(transform, IMAGES))))
    classes = check_answers(batchproof.export(folder, out=folder / "out"), logits)
    assert (len(classes), classes[0]) == (1000, "tench, Tinca tinca")


def check_transformers(folder):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "crane", 1: "crane", 2: "owl"})
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    stated = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    logits = model(**processor(IMAGES, return_tensors="pt")).logits
    classes = check_answers(batchproof.export(folder, out=folder / "out"), logits)
    assert classes == ["crane (0)", "crane (1)", "owl"]


def check_module(folder):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 2, 5, 4), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(18, 3))
    steps = [transforms.Resize(19), transforms.CenterCrop(16), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    recipe = {"image_size": 19, "crop": 16, "mean": MEAN, "std": STD}
    path = batchproof.export(model.eval(), out=folder, classes=[*"abc"], calibrate=FILES, **recipe)
    check_answers(path, model(torch.stack(list(map(transform, IMAGES)))))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for check in (check_recipes, check_timm, check_transformers, check_module):
        (folder := Path(sys.argv[1], check.__name__)).mkdir()
        check(folder)
