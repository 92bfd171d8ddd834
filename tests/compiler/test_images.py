"""Exporting a model so that it takes image files."""

import numpy as np
import pytest

from batchproof import BatchproofError, export, load
from batchproof.bundle.folder import open_bundle
from batchproof.compiler.frontend.recipes import timm_recipe, transformers_recipe
from tests.graphs import graph, simple
from tests.hub.folders import folder_of
from tests.images import CLASSES, MEAN, STD, exported, files, network, picture, saved

FILES = list(files().values())[:4]
VIT = {
    "config.json": {
        "architectures": ["ViTForImageClassification"],
        "id2label": dict(enumerate(CLASSES)),
    },
    "preprocessor_config.json": {"size": 16},
}


def probabilities(path):
    return [list(answer["probabilities"].values()) for answer in load(path).predict(FILES)]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return probabilities(exported(tmp_path_factory.mktemp("images") / "usual"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        network("N,16,16,3", first="Transpose<perm=[0,3,1,2]>"),
        network("N,3,H,W"),
        network("1,3,16,16"),
        network(last="Softmax"),
    ],
    ids=["channels last", "any size", "one row", "its own softmax"],
)
def test_other_spellings_of_a_network_give_its_probabilities(model, usual, tmp_path):
    np.testing.assert_allclose(probabilities(exported(tmp_path / "o", model)), usual, atol=1e-6)


@pytest.mark.slow
def test_a_sigmoids_scores_get_no_softmax(tmp_path):
    model = load(exported(tmp_path / "o", network(last="Sigmoid")))
    assert abs(sum(model.predict(FILES)[0]["class_scores"].values()) - 1) > 0.1


def test_the_command_stretches_a_grey_image_for_a_model_without_classes(cli, tmp_path):
    source = tmp_path / "model.onnx"
    model = graph("(float[N,1,2,3] pixels) => (float[N,6] y)", "y = Flatten(pixels)")
    source.write_bytes(model.SerializeToString())
    options = ["--image-size=2,3", "--mean=0.5", "--std=0.25", "--resample=bicubic"]
    result = cli("export", source, "--out", tmp_path / "o", *options)
    assert "Images: stretched to 2 by 3 (bicubic)" in result.out
    (answer,) = load(tmp_path / "o").predict([picture()])
    grey = np.ravel(picture().convert("L").resize((3, 2)))
    np.testing.assert_allclose(answer["prediction"], (grey / 255 - 0.5) / 0.25, atol=1e-6)


@pytest.mark.slow
def test_a_folder_of_images_measures_a_lower_precision(tmp_path):
    for seed in range(5):
        (tmp_path / f"{seed}.jpg").write_bytes(saved(picture(seed=seed)))
    stats = open_bundle(exported(tmp_path / "models/o", calibrate=tmp_path)).stats()
    assert (stats.origin.inputs[-1].role, stats.origin.inputs[-1].rows) == ("calibration", 5)
    assert "pillow" in stats.origin.libraries


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": None}, "needs --image-size, --mean and --std"),
        ({"crop": 24}, "is larger than the size"),
        ({"crop": 18}, r"takes the shape \[3, 16, 16\]"),
        ({"std": (1, 0, 1)}, "deviation above 0"),
        ({"mean": (0, 0)}, "three values"),
        ({"mean": (124, 116, 104), "std": (58, 57, 57)}, "Divide both by 255"),
        ({"image_size": 10**6}, "a side has"),
        ({"resample": "box"}, "'box'"),
        ({"pooling": "mean"}, "--pooling does not apply"),
        ({"classes": ["a", "b"]}, r"2 names, and the model gives \[5\]"),
        ({"calibrate": "absent"}, "no folder absent"),
        ({"model": simple(3, "y = Relu(x)")}, "four axes"),
    ],
)
def test_a_fault_in_the_options_is_refused(options, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        exported(tmp_path / "o", **options)


@pytest.mark.slow
def test_a_hub_folder_with_an_onnx_file_needs_no_pytorch(tmp_path):
    path = export(folder_of(tmp_path / "a", network(), VIT), out=tmp_path / "hub")
    same = exported(tmp_path / "o", image_size=(16, 16), mean=[0.5] * 3, std=0.5)
    assert load(path).predict(FILES) == load(same).predict(FILES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 16}, "--crop does not apply"),
        ({"classes": ["a", "b"]}, "--classes has 2 names"),
        ({"positive": "crane"}, "no class 'crane'"),
        ({"positive": "cat", "threshold": 0.5}, "has 5 classes"),
        ({"max_length": 8}, "--max-length does not apply"),
        ({"precision": "int4"}, "'int4'"),
    ],
)
def test_a_hub_models_options_are_checked_before_its_weights_are_read(options, message, tmp_path):
    (folder_of(tmp_path, network(), VIT) / "model.onnx").unlink()
    with pytest.raises(BatchproofError, match=message):
        export(tmp_path, out=tmp_path / "o", **options)


@pytest.mark.parametrize(
    ("read", "config", "sizes"),
    [
        (timm_recipe, {"crop_pct": 0.95}, (235, (224, 224))),
        (timm_recipe, {"input_size": [3, 8, 16], "crop_mode": "squash"}, ((9, 18), (8, 16))),
        (transformers_recipe, {"size": 224}, ((224, 224), (224, 224))),
        (transformers_recipe, {"image_processor_type": "BitImageProcessor"}, (224, (224, 224))),
        (
            transformers_recipe,
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224},
            (256, (224, 224)),
        ),
    ],
)
def test_a_recipe_has_its_librarys_sizes(read, config, sizes):
    recipe = read(config, "it")
    assert (recipe.resize, recipe.crop) == sizes
    assert read is transformers_recipe or (recipe.mean, recipe.std) == (MEAN, STD)


@pytest.mark.parametrize(
    ("read", "key", "value"),
    [
        (timm_recipe, "crop_mode", "border"),
        (timm_recipe, "interpolation", "random"),
        (timm_recipe, "input_size", [3, 8, 16]),
        (timm_recipe, "crop_border_pixels", 4),
        (transformers_recipe, "image_processor_type", "MobileViTImageProcessor"),
        (transformers_recipe, "do_flip_channel_order", True),
        (transformers_recipe, "do_resize", False),
        (transformers_recipe, "do_pad", True),
        (transformers_recipe, "crop_pct", 0.9),
        (transformers_recipe, "resample", 5),
        (transformers_recipe, "size", {"shortest_edge": 8, "longest_edge": 9}),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(read, key, value):
    with pytest.raises(BatchproofError, match=f"cannot follow: {key} = "):
        read({key: value}, "it")
