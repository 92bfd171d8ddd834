"""Telling what kind of model the user has brought."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from batchproof.compiler.frontend.calibration_rows import without_columns
from batchproof.compiler.frontend.images import (
    RECIPE_OPTIONS,
    asked_recipe,
    example_rows,
    with_asked_images,
)
from batchproof.compiler.frontend.imported import Imported, Progress
from batchproof.compiler.origin import file_input
from batchproof.errors import BatchproofError
from batchproof.options.exporting import ExportOptions

_IN_PYTHON = "load it in Python and pass the object to batchproof.export(model, out=...)."
_PICKLE = (
    f"a pickle, which is never opened, since that can run any code. If you trust it, {_IN_PYTHON}"
)
# By a file's first bytes, or else by its ending.
_OTHER_KINDS = [
    (rb"\x80[\x02-\x05]", (".pkl", ".pickle", ".joblib", ".sav", ".dill"), _PICKLE),
    (rb"(?s)PK\x03\x04.*?data\.pkl", (".pt", ".pth", ".ckpt"), f"PyTorch's: {_PICKLE}"),
    (rb"CBM1", (".cbm",), f"a CatBoost model. To bring it, {_IN_PYTHON}"),
    (rb"\x89HDF", (".h5", ".keras"), 'a Keras model. Use model.export(path, format="onnx").'),
    (rb"(?s).{4}TFL3", (".tflite", ".pb"), "a TensorFlow model. Convert it with tf2onnx."),
    (rb'(?s).{8}\{"', (".safetensors",), "only a model's weights. Give its whole folder."),
    (rb"GGUF", (".gguf",), "a GGUF model. Give the Hugging Face model that it was made from."),
    (rb"(?s).*<PMML", (".pmml",), f"PMML. Fit or {_IN_PYTHON}"),
    (rb"binf", (".model", ".bst"), "in XGBoost's old format. Save it again as .json or .ubj."),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|PK\x03\x04|\x78[\x01\x5e\x9c\xda]", (), "compressed. Extract it."),
]  # fmt: skip


def import_source(source: Any, options: ExportOptions, progress: Progress = str) -> Imported:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and (path.is_dir() or (not path.exists() and _is_hub_name(path))):
        options.refuse(RECIPE_OPTIONS, "a hub model's own files say how to prepare its input")
        return _from_hub(path, options, progress)
    recipe = asked_recipe(options)
    if path:
        imported = _from_file(path)
    else:
        if not hasattr(source, "forward"):
            options.refuse(RECIPE_OPTIONS, "the model is no PyTorch module")
        from batchproof.compiler.frontend.fitted import import_fitted

        aside = [*options.ignore, *options.expected]
        rows = example_rows(recipe) if recipe else without_columns(options.calibrate, aside)
        imported = import_fitted(source, rows)
    return with_asked_images(imported, recipe, options) if recipe else imported


def _from_file(path: Path) -> Imported:
    try:
        with path.open("rb") as file:
            head = file.read(512).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error
    if re.match(rb"tree\r?\n|\s*\{\s*[\"Li]", head):
        return _from_booster(path, is_lightgbm=head.startswith(b"tree"))
    if not head.startswith(b"\x08"):  # ONNX starts with its version.
        _name_other_kinds(path, head)
    return Imported(file=path, inputs=())


def _is_hub_name(path: Path) -> bool:
    name = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(@\w[\w./-]*)?", path.as_posix(), re.ASCII)
    if not name or Path(name[1]).exists():
        return False
    return (
        not name[2].lower().endswith((".onnx", ".txt", ".json", ".ubj", ".pkl", ".pt", ".joblib"))
    )


def _from_hub(path: Path, options: ExportOptions, progress: Progress) -> Imported:
    from batchproof.compiler.frontend.download import CONFIG, Snapshot, download
    from batchproof.compiler.frontend.hub import import_snapshot

    if path.is_dir():
        snapshot = Snapshot(path, path.absolute().name)
    else:
        progress("downloading")
        # Beside an ONNX file, PyTorch's weights are what that file is compared with.
        snapshot = download(path.as_posix(), with_weights=bool(find_spec("torch")))
    if not (snapshot.folder / CONFIG).exists():
        raise BatchproofError(
            f"{path} is a folder with no {CONFIG}. Give a Hugging Face model's folder, or the "
            "model's own file."
        )
    return import_snapshot(snapshot, options, progress)


def _from_booster(path: Path, *, is_lightgbm: bool) -> Imported:
    from batchproof.compiler.frontend.boosters import read_lightgbm, read_xgboost
    from batchproof.compiler.frontend.treelite_model import import_trees

    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if b'"tree_info"' in content and b'"tree_structure"' in content:
        raise BatchproofError(f"{path} is LightGBM's dump_model(). Write it with save_model().")
    if b'"oblivious_trees"' in content:
        raise BatchproofError(f"{path} is a CatBoost model. To bring it, {_IN_PYTHON}")
    trees = (
        read_lightgbm(content.decode(errors="replace")) if is_lightgbm else read_xgboost(content)
    )
    return import_trees(trees, [file_input("source", path)])


def _name_other_kinds(path: Path, head: bytes) -> None:
    by_ending = (what for _, endings, what in _OTHER_KINDS if path.suffix.lower() in endings)
    by_content = (what for start, _, what in _OTHER_KINDS if re.match(start, head))
    if what := next(by_ending, None) or next(by_content, None):
        raise BatchproofError(f"{path} is {what}")
