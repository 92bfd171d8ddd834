"""A model's files from the Hugging Face hub, or from its cache when the hub is out of reach."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
import onnx
from huggingface_hub import errors

from batchproof.compiler.onnx_file import read_onnx
from batchproof.errors import BatchproofError, first_line

CONFIG = "config.json"
MODULES = "modules.json"
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*_Dense/*.safetensors", "*_LayerNorm/*.safetensors")
_REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)


@dataclass(frozen=True)
class Snapshot:
    """A model's files on this disk."""

    folder: Path
    name: str
    revision: str | None = None
    # A library that had no use for modules.json may have filled the cache without it.
    may_lack_modules: bool = False

    @property
    def graph(self) -> Path | None:
        """Its ONNX file, if it has one."""
        paths = (self.folder / file for file in _ONNX_FILES)
        return next((path for path in paths if path.exists()), None)


def download(wanted: str, *, with_weights: bool) -> Snapshot:
    """`wanted` is OWNER/NAME or OWNER/NAME@REVISION. `with_weights` asks for PyTorch's too."""
    name, _, revision = wanted.partition("@")
    try:
        files = hub.HfApi().list_repo_files(name, revision=revision or None)
    except Exception as error:  # It raises those of its HTTP client too.
        return _from_cache(name, revision, error)

    patterns = [*_SMALL_FILES, *(["model*.safetensors"] if with_weights else [])]
    if graph := next((file for file in _ONNX_FILES if file in files), None):
        patterns += [graph, f"{graph}?data*"]
    try:
        folder = hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns)
    except Exception as error:
        raise _refusal(name, revision, error) from error
    if MODULES not in files:
        _note_absent(Path(folder), MODULES)
    return Snapshot(Path(folder), name, Path(folder).name)


def _note_absent(snapshot: Path, file: str) -> None:
    """Mark it as the cache does, so that offline it is not taken for a file left unfetched."""
    notes = snapshot.parents[1] / ".no_exist" / snapshot.name
    with suppress(OSError):  # The cache may be read-only.
        notes.mkdir(parents=True, exist_ok=True)
        (notes / file).touch()


def _from_cache(name: str, revision: str, error: Exception) -> Snapshot:
    if isinstance(error, _REFUSALS):
        raise _refusal(name, revision, error) from error
    config = hub.try_to_load_from_cache(name, CONFIG, revision=revision or None)
    if not isinstance(config, str):
        raise _refusal(name, revision, error) from error
    folder = Path(config).parent
    modules = hub.try_to_load_from_cache(name, MODULES, revision=folder.name)
    return Snapshot(folder, name, folder.name, may_lack_modules=modules is None)


def _refusal(name: str, revision: str, error: Exception) -> BatchproofError:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return BatchproofError(
            f"{name} is gated. Accept its terms on its Hugging Face page, and then sign in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return BatchproofError(f"{name} has no branch, tag or commit {revision!r}.")
    wanted = f"{name}@{revision}" if revision else name
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return BatchproofError(
            f"There is no file {wanted}, and Hugging Face gives no such model. Check the spelling. "
            "For a private model, sign in with `hf auth login` or set HF_TOKEN."
        )
    return BatchproofError(
        f"Cannot download {wanted}, and it is not in the cache: {first_line(error)}."
    )


def with_linked_weights(snapshot: Snapshot, graph: Path) -> Path | onnx.ModelProto:
    """The graph, read here if its external weights are the cache's links, which onnx refuses.

    A link that leaves the cache could put any file of this machine in a bundle, and stays refused.
    """
    folder = snapshot.folder.resolve()
    if folder.parent.name != "snapshots" or not folder.parents[1].name.startswith("models--"):
        return graph
    weights = [path for path in graph.parent.glob(f"{graph.name}?*") if path.is_symlink()]
    if not weights or not all(p.resolve().is_relative_to(folder.parents[2]) for p in weights):
        return graph
    with tempfile.TemporaryDirectory() as plain:
        for path in (graph, *weights):
            shutil.copyfile(path, Path(plain, path.name))
        return read_onnx(Path(plain, graph.name))
