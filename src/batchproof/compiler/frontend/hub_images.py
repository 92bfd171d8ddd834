"""An image classifier of timm or transformers, with the recipe that its own files give."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from batchproof.bundle.manifest import ImageRecipe
from batchproof.compiler.frontend.classes import decide
from batchproof.compiler.frontend.download import CONFIG, Snapshot, with_linked_weights
from batchproof.compiler.frontend.images import (
    check_image_options,
    example_rows,
    image_library,
    normalized,
    with_images,
)
from batchproof.compiler.frontend.imported import Imported, Library, Progress
from batchproof.compiler.frontend.pytorch import (
    INSTALL,
    load_pretrained,
    one_thread,
    quietly,
    to_onnx,
)
from batchproof.compiler.frontend.recipes import timm_recipe, transformers_recipe
from batchproof.compiler.frontend.settings import (
    check_settings,
    class_names,
    kept_apart,
    pickled,
    read_json,
    unknown_setting,
)
from batchproof.errors import BatchproofError, ParityError, first_line
from batchproof.options.exporting import ExportOptions
from batchproof.tensors import Array

_PROCESSOR = "preprocessor_config.json"
_NO_NAMES = (
    "The model's files name no classes. As in timm, they are ImageNet's if there are as many, and "
    "otherwise numbers. --classes gives other names."
)
_TIMM_SETTINGS = (
    "architecture", "global_pool", "label_descriptions", "label_names", "model_args",
    "num_classes", "num_features", "pretrained_cfg",
)  # fmt: skip


@dataclass(frozen=True)
class _Original:
    """The model in its own library."""

    name: str
    module: Any
    transform: Callable[[Image.Image], Any]  # to a tensor with no axis for rows
    logits: Callable[[Any], Any]
    traceable: bool


def takes_images(config: Any) -> bool:
    architecture = "".join(config.get("architectures") or [])
    return _is_timm(config) or "ForImageClassification" in architecture


def _is_timm(config: Any) -> bool:
    return "architecture" in config


def read_image_model(
    snapshot: Snapshot, config: Any, options: ExportOptions, progress: Progress
) -> Imported:
    check_image_options(options)
    options.refuse(["normalize"], "the model is a classifier")
    recipe, classes = (_timm_files if _is_timm(config) else _transformers_files)(snapshot, config)
    decide(classes, None, options)  # It refuses a fault in the options before the slow work.
    if options.cutoff is not None and len(classes) != 2:
        options.refuse(["threshold"], f"the model has {len(classes):,} classes, and not two")
    activation = (
        "sigmoid" if config.get("problem_type") == "multi_label_classification" else "softmax"
    )

    original = _load(snapshot, config, progress)
    if original:
        _compare_pixels(original, recipe)
    if snapshot.graph:
        file = with_linked_weights(snapshot, snapshot.graph)
    elif original:
        import torch

        progress("writing it as ONNX")
        example = {"pixel_values": torch.from_numpy(example_rows(recipe))}
        file = to_onnx(original.module, original.logits, example, [0], traceable=original.traceable)
    imported = Imported(
        file=file,
        inputs=[],
        classes=classes,
        notes=[_NO_NAMES] if _is_timm(config) and not _own_names(config) else [],
        answers_alone=True,
        options={"activation": activation},
        library=_library(original, recipe, activation) if original else None,
    )
    return with_images(imported, recipe)


def _timm_files(snapshot: Snapshot, config: Any) -> tuple[ImageRecipe, list[str]]:
    where = f"{snapshot.name}/{CONFIG}"
    if "pretrained_cfg" in config:
        check_settings(config, where, _TIMM_SETTINGS)
    # Early files have no part for the recipe. In later ones, the top level overrules that part.
    own = config.get("pretrained_cfg") or {k: v for k, v in config.items() if k != "num_features"}
    recipe, about = timm_recipe(own, where), own | config
    if (count := about.get("num_classes", 1000)) < 2:
        raise unknown_setting(where, "num_classes", count)
    names = _own_names(config) or _imagenet_names(snapshot, count)
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(count)]
    if len(names) != count:
        raise BatchproofError(f"{where} names {len(names):,} of its {count:,} classes.")
    described = about.get("label_descriptions") or {}
    return recipe, kept_apart([described.get(name, name) for name in names])


def _own_names(config: Any) -> Any:
    places = config, config.get("pretrained_cfg", {})
    return next((place["label_names"] for place in places if place.get("label_names")), None)


def _imagenet_names(snapshot: Snapshot, count: int) -> list[str]:
    """timm knows ImageNet's subsets by their number of classes. Others are only numbered."""
    _require("timm", snapshot)
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": count})
    return ImageNetInfo(subset).label_descriptions() if subset else list(map(str, range(count)))


def _transformers_files(snapshot: Snapshot, config: Any) -> tuple[ImageRecipe, list[str]]:
    where, classes = f"{snapshot.name}/{CONFIG}", class_names(config)
    if len(classes) < 2 or config.get("problem_type") == "regression":
        raise BatchproofError(f"{snapshot.name} gives a value, and is no classifier of images.")
    if config.get("num_channels", 3) != 3:
        raise unknown_setting(where, "num_channels", config["num_channels"])
    if not (processor := read_json(snapshot.folder / _PROCESSOR)):
        raise BatchproofError(f"{snapshot.name} has no {_PROCESSOR} to say how images are resized.")
    return transformers_recipe(processor, f"{snapshot.name}/{_PROCESSOR}"), classes


def _require(library: str, snapshot: Snapshot) -> None:
    if not (find_spec("torch") and find_spec(library)):
        raise BatchproofError(f"To export {snapshot.name}, {library} is needed. {INSTALL}")


def _load(snapshot: Snapshot, config: Any, progress: Progress) -> _Original | None:
    """None if the model has an ONNX file, and nothing here to compare that with."""
    library = "timm" if _is_timm(config) else "transformers"
    has_weights = any(snapshot.folder.glob("model*.safetensors"))
    if snapshot.graph and not (has_weights and find_spec("torch") and find_spec(library)):
        return None
    _require(library, snapshot)
    if not has_weights:
        raise pickled(snapshot.name)
    progress(f"loading it in {library}")
    try:
        return _from_timm(snapshot) if library == "timm" else _from_transformers(snapshot)
    except (RuntimeError, ImportError) as error:
        raise BatchproofError(
            f"{library} cannot load {snapshot.name}: {first_line(error)}."
        ) from error


def _from_timm(snapshot: Snapshot) -> _Original:
    import timm

    if not (snapshot.folder / "model.safetensors").exists():  # timm would then try the pickles.
        raise pickled(snapshot.name)
    module = timm.create_model(f"local-dir:{snapshot.folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return _Original(f"timm {timm.__version__}", module, transform, module, _is_traceable(module))


def _from_transformers(snapshot: Snapshot) -> _Original:
    with quietly():
        import transformers

        module = load_pretrained(snapshot.folder, "AutoModelForImageClassification")
        # Its other backend only approximates Pillow's resizing, which the models were trained on.
        processor = transformers.AutoImageProcessor.from_pretrained(
            snapshot.folder, use_fast=False, trust_remote_code=False
        )
    return _Original(
        f"transformers {transformers.__version__}",
        module,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        lambda pixels: module(pixel_values=pixels).logits,
        _is_traceable(module),
    )


def _is_traceable(module: Any) -> bool:
    """Only attention reshapes by the number of rows, which a trace might take for a constant."""
    return not any("Attention" in type(part).__name__ for part in module.modules())


def _compare_pixels(original: _Original, recipe: ImageRecipe) -> None:
    """A low precision's answers could hide a wrong step, so the model's input is compared too."""
    library = image_library(original.name, lambda image: original.transform(image).numpy(), recipe)
    assert library.rows
    (files,) = library.rows.values()
    theirs, ours = library.scores(library.rows), normalized(files, recipe)
    if theirs.shape != ours.shape or np.abs(theirs - ours).max() > 1e-5 * np.abs(theirs).max():
        raise ParityError(
            f"{original.name} prepares an image in another way than export reads from the model's "
            "files. Nothing was written."
        )


def _library(original: _Original, recipe: ImageRecipe, activation: str) -> Library:
    import torch

    def score(image: Image.Image) -> Array:
        with torch.no_grad(), one_thread():
            logits = original.logits(original.transform(image)[None])[0]
        return np.asarray(logits.sigmoid() if activation == "sigmoid" else logits.softmax(0))

    return image_library(original.name, score, recipe)
