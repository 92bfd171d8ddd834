"""Making a model of tensors take image files: its graph gains the steps that follow the crop."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps

from batchproof.bundle.manifest import ImageRecipe
from batchproof.compiler.frontend.classes import are_shares, decide
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns
from batchproof.compiler.frontend.recipes import checked_recipe, for_each_channel
from batchproof.compiler.frontend.settings import kept_apart
from batchproof.compiler.ir.execute import runtime_errors
from batchproof.compiler.onnx_file import read_onnx
from batchproof.compiler.origin import source_inputs
from batchproof.errors import BatchproofError, brief
from batchproof.options.exporting import ExportOptions
from batchproof.runtime.session import open_session, run_session
from batchproof.schema.image_input import IMAGE, PIXELS, ImageInput
from batchproof.schema.pixels import made_up_files
from batchproof.tables.image_files import image_files
from batchproof.tensors import Array

RECIPE_OPTIONS = ("image_size", "crop", "mean", "std", "resample")
_NOT_FOR_IMAGES = (
    "columns", "dimensions", "expected", "ignore", "max_length", "missing", "pooling", "prompts",
    "reference", "shapes", "tokenizer",
)  # fmt: skip
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def check_image_options(options: ExportOptions) -> None:
    """Also keeps apart the --classes that share a name, as some of ImageNet's do."""
    options.refuse(_NOT_FOR_IMAGES, "the model takes images")
    options.classes = kept_apart(options.classes)
    decide((), None, options)
    if isinstance(options.calibrate, Path):
        if not options.calibrate.exists():
            raise BatchproofError(f"There is no folder {options.calibrate} to calibrate with.")
        image_files(options.calibrate)


def asked_recipe(options: ExportOptions) -> ImageRecipe | None:
    """The one that the options give, which is torchvision's Resize, CenterCrop and Normalize."""
    if all(getattr(options, name) is None for name in RECIPE_OPTIONS):
        return None
    if options.image_size is None or options.mean is None or options.std is None:
        raise BatchproofError(
            "A model that is to take images needs --image-size, --mean and --std, as it was "
            "trained with them. For values from 0 to 1, give --mean 0,0,0 --std 1,1,1."
        )
    check_image_options(options)
    resize, crop = (
        np.ravel(options.image_size if sides is None else sides).tolist()
        for sides in (options.image_size, options.crop)
    )
    mean, std = np.ravel(options.mean).tolist(), np.ravel(options.std).tolist()
    if max(mean, default=0) > 1:
        raise BatchproofError("--mean and --std are for pixels from 0 to 1. Divide both by 255.")
    channels = max(len(mean), len(std))
    return checked_recipe(
        "the options",
        resize=resize[0] if len(resize) == 1 else resize,
        crop=crop * 2 if len(crop) == 1 else crop,
        resample=options.resample or "bilinear",
        margin="round",
        mean=for_each_channel(mean, channels),
        std=for_each_channel(std, channels),
    )


def normalized(files: Sequence[Any], recipe: ImageRecipe) -> Array:
    """What the model itself is given for some files, as [rows, channels, height, width]."""
    pixels = ImageInput(recipe).encode(files)[PIXELS]
    return np.asarray((pixels / 255 - recipe.mean) / recipe.std, np.float32).transpose(0, 3, 1, 2)


def example_rows(recipe: ImageRecipe) -> Array:
    """What a module is traced on."""
    return np.ascontiguousarray(normalized(made_up_files()[:2], recipe))


def with_asked_images(imported: Imported, recipe: ImageRecipe, options: ExportOptions) -> Imported:
    """A module or an ONNX file, with the recipe of the options."""
    if module := imported.library:

        def score(image: Image.Image) -> Array:
            return np.asarray(module.scores({IMAGE: normalized([image], recipe)})[0])

        imported = replace(imported, library=image_library(module.name, score, recipe))
    imported = with_images(imported, recipe)
    return _as_classifier(imported, len(options.classes)) if options.classes else imported


def with_images(imported: Imported, recipe: ImageRecipe) -> Imported:
    """The model with pixels as its input. A graph that is in memory is changed in place."""
    file = imported.file
    model = read_onnx(file) if isinstance(file, Path) else file
    inputs = imported.inputs or (source_inputs(file) if isinstance(file, Path) else ())
    _add_pixel_input(model.graph, recipe)
    return replace(imported, file=model, inputs=inputs, image=recipe)


def _add_pixel_input(graph: onnx.GraphProto, recipe: ImageRecipe) -> None:
    constants = {tensor.name for tensor in graph.initializer}
    own, *others = [value for value in graph.input if value.name not in constants]
    kind = own.type.tensor_type
    if others or kind.elem_type not in _FLOATS or len(kind.shape.dim) != 4:
        raise BatchproofError(
            "To take images, a model needs one input, of floats with four axes: rows, channels, "
            "height and width, or the same with the channels last."
        )
    channels_first = _has_channels_first(own, recipe)
    if own.name == PIXELS:
        own.name = f"{PIXELS}.normalized"
        for node in graph.node:
            node.input[:] = [own.name if name == PIXELS else name for name in node.input]

    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    shape = (-1, 1, 1) if channels_first else (-1,)
    steps = [("Div", "white", 255), ("Sub", "mean", recipe.mean), ("Div", "std", recipe.std)]
    last = f"{PIXELS}.float"
    nodes = [helper.make_node("Cast", [PIXELS], [last], to=kind.elem_type)]
    if channels_first:
        nodes.append(helper.make_node("Transpose", [last], [f"{last}.planes"], perm=[0, 3, 1, 2]))
    for op, name, value in steps:
        constant = np.array(value, dtype).reshape(shape)
        graph.initializer.append(numpy_helper.from_array(constant, f"{PIXELS}.{name}"))
        operands = [nodes[-1].output[0], f"{PIXELS}.{name}"]
        nodes.append(helper.make_node(op, operands, [f"{PIXELS}.after_{name}"]))
    nodes[-1].output[0] = own.name
    for node in reversed(nodes):
        graph.node.insert(0, node)

    batch = kind.shape.dim[0]
    rows = batch.dim_value if batch.dim_value > 0 else batch.dim_param or None
    own.CopyFrom(helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, [rows, *recipe.shape]))


def _has_channels_first(value: onnx.ValueInfoProto, recipe: ImageRecipe) -> bool:
    declared = [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim[1:]]
    height, width, channels = recipe.shape
    layouts = {True: (channels, height, width), False: (height, width, channels)}
    for first, sizes in layouts.items():
        if all(stated in (0, size) for stated, size in zip(declared, sizes, strict=True)):
            return first
    raise BatchproofError(
        f"The model takes the shape {brief([size or 'any' for size in declared])}, and an image "
        f"would be {height} by {width} with {channels} of colour. Give its size with --crop, and "
        "a --mean and a --std for each of its channels."
    )


def _as_classifier(imported: Imported, classes: int) -> Imported:
    """A model whose only output has a score for each class, made to give their probabilities."""
    model, recipe = imported.file, imported.image
    assert isinstance(model, onnx.ModelProto)
    assert recipe
    batch = next(value for value in model.graph.input if value.name == PIXELS)
    rows = batch.type.tensor_type.shape.dim[0].dim_value or 1
    pixels = ImageInput(recipe).encode(made_up_files())[PIXELS]
    with runtime_errors():
        session = open_session(model.SerializeToString(), threads=1, optimise=False)
        runs = [run_session(session, {PIXELS: np.repeat(row[None], rows, 0)}) for row in pixels]
    first, *others = runs[0]
    scores = np.concatenate([run[first] for run in runs])
    if others or scores[0].size == 1:
        return imported
    if scores.shape[1:] != (classes,):
        raise BatchproofError(
            f"--classes has {classes:,} names, and the model gives {list(scores.shape[1:])} a row."
        )
    if are_shares(scores):
        return replace(imported, answers_alone=True)
    if scores.dtype != np.float32 or (scores.min() >= 0 and scores.max() <= 1):
        return imported  # They may be a sigmoid's, one for each label.
    library = imported.library
    return replace(
        imported,
        answers_alone=True,
        options={"activation": "softmax"},
        library=library and replace(library, scores=lambda rows: _softmax(library.scores(rows))),
        notes=[
            *imported.notes,
            "The model gives logits, so export adds a softmax.",
        ],
    )


def _softmax(logits: Array) -> Array:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True)))


def image_library(name: str, score: Callable[[Image.Image], Array], recipe: ImageRecipe) -> Library:
    """A library that scores one image, opened as its own loader would open it."""

    def opened(row: bytes | Path | str | Image.Image) -> Image.Image:
        if not isinstance(row, Image.Image):
            row = Image.open(io.BytesIO(row) if isinstance(row, bytes) else row)
        if row.mode.startswith("I;16"):  # Their loaders would make it white.
            row = row.point(lambda value: value / 256)
        return ImageOps.exif_transpose(row).convert("RGB" if recipe.channels == 3 else "L")

    def scores(columns: RawColumns) -> Array:
        (rows,) = columns.values()
        return np.stack([score(opened(row)) for row in rows])

    return Library(name, scores, {IMAGE: made_up_files()})
