"""An embedder, reranker or classifier from Hugging Face, as its own files describe it.

No code that comes with a model is run, and its weights are read only from ONNX or safetensors.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import structs

from batchproof.bundle.manifest import Text
from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns
from batchproof.compiler.frontend.pytorch import INSTALL, to_onnx
from batchproof.compiler.options import Dense
from batchproof.compiler.origin import folder_input
from batchproof.errors import BatchproofError, first_line
from batchproof.tensors import Array

CONFIG = "config.json"
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*_Dense/*.safetensors"]
_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last", "max": "max"}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_PARAGRAPH = "The patient reports chest pain on climbing stairs, which eases after a short rest. "
_TEXTS = [
    "No.",
    "I waited three weeks for a card that never came, and nobody answered the phone.",
    " Zürich's TRAMS run every 7 minutes,\teven on Sundays! ",
    "Кредит был погашен досрочно. 贷款已提前还清。تم سداد القرض مبكرًا 🙂",
]


def download(name: str) -> tuple[Path, str]:
    """The folder of the files that export needs, and the revision that they are from."""
    import huggingface_hub as hub

    try:
        info = hub.model_info(name)
        files = {file.rfilename for file in info.siblings or ()}
        graph = next((file for file in _ONNX_FILES if file in files), None)
        # With both, PyTorch's weights are what the file is compared with.
        weights = ["model*.safetensors"] if not graph or find_spec("sentence_transformers") else []
        if not graph and not find_spec("sentence_transformers"):
            raise BatchproofError(f"{name} has no ONNX file, so export needs PyTorch. {INSTALL}")
        patterns = [*_SMALL_FILES, *weights, *([graph, f"{graph}?data"] if graph else [])]
        folder = hub.snapshot_download(name, revision=info.sha, allow_patterns=patterns)
    except BatchproofError:
        raise
    except Exception as error:  # It raises those of its HTTP client too.
        raise BatchproofError(
            f"There is no file {name}, and Hugging Face gives no such model: {first_line(error)}."
        ) from error
    return Path(folder), str(info.sha)


def import_folder(folder: Path, name: str, revision: str | None, longest: int | None) -> Imported:
    try:
        imported = _read(folder, name, longest)
    except (AttributeError, KeyError, TypeError, ValueError, OSError) as error:
        problem = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise BatchproofError(f"Cannot read the files of {name}: {problem}.") from error
    digest = folder_input(
        "source", folder, sorted(p for p in folder.rglob("*") if _is_used(p))
    ).sha256
    return replace(imported, inputs=[Input("source", name, digest, revision=revision)])


def _is_used(path: Path) -> bool:
    return path.is_file() and path.suffix in (".json", ".txt", ".model", ".safetensors", ".onnx")


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read(folder: Path, name: str, longest: int | None) -> Imported:
    config, tokens = _json(folder / CONFIG), _json(folder / "tokenizer_config.json")
    own = _json(folder / "sentence_bert_config.json")
    settings = _json(folder / "config_sentence_transformers.json")
    architecture = "".join(config.get("architectures") or [])
    classifies = architecture.endswith("ForSequenceClassification")
    described = (folder / "modules.json").exists()
    if not (classifies or described or architecture.endswith(("Model", "ForMaskedLM"))):
        raise BatchproofError(
            f"{name} is a {architecture or 'model of no stated kind'}, and export takes an "
            "embedder, a reranker or a text classifier. Write it as ONNX, and export that file."
        )
    if tokens.get("truncation_side", "right") != "right":
        raise BatchproofError(f"{name} cuts a long text at its start, which export cannot follow.")
    limits = [tokens.get("model_max_length"), config.get("max_position_embeddings")]
    longest = longest or own.get("max_seq_length") or min(x for x in (*limits, 2**20) if x)
    prompts = settings.get("prompts") or {}
    text = Text(prompts, settings.get("default_prompt_name"), pairs=False)
    if classifies:
        options, classes, pairs = _scoring(name, config, settings)
        text, notes = structs.replace(text, pairs=pairs), []
    else:
        options, classes = _pooling(folder, name, prompted=any(prompts.values())), []
        options["keep_dimensions"] = settings.get("truncate_dim")
        text = structs.replace(text, dimensions=tuple(config.get("matryoshka_dimensions") or ()))
        notes = [f"{name} does not say how to pool, so it takes the mean."] * (not described)

    file, tokenizer = _graph_and_tokenizer(folder, name, classifies=classifies)
    return Imported(
        file=file,
        inputs=[],
        classes=classes,
        answers_alone=classifies,
        options=options | {"max_length": longest},
        tokenizer=_lowercasing(tokenizer) if own.get("do_lower_case") else tokenizer,
        text=text,
        library=_library(folder, longest, options.get("activation"), pairs=bool(text.pairs)),
        notes=notes,
    )


def _scoring(name: str, config: Any, settings: Any) -> tuple[dict[str, Any], list[str], bool]:
    """The activation after the logits, the classes, and whether the model is a reranker."""
    labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    classes = [labels[key] for key in sorted(labels, key=int)]
    stated = (
        settings.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    named = any(word in name.lower() for word in ("cross-encoder", "rerank"))
    pairs = bool(stated) or named or settings.get("model_type") == "CrossEncoder"
    task = config.get("problem_type")
    if len(classes) > 1:
        activation = {"multi_label_classification": "sigmoid", "regression": "identity"}
        chosen = activation.get(task, "softmax")
        return {"activation": chosen}, [] if chosen == "identity" else classes, pairs
    usual = "identity" if task == "regression" and not pairs else "sigmoid"
    return {"activation": _activation(stated, name) if stated else usual}, [], pairs


def _pooling(folder: Path, name: str, *, prompted: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"pooling": "mean", "dense": ()}
    for index, module in enumerate(_json(folder / "modules.json")):
        library, kind = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        part = folder / Path(module["path"]).name
        config, ours = _json(part / CONFIG), library == "sentence_transformers"
        if ours and kind == "Transformer" and not index and not module["path"]:
            continue
        if ours and kind == "Pooling" and index == 1:
            options["pooling"] = _pooling_mode(config, name, prompted=prompted)
        elif ours and kind == "Dense" and not options.get("normalize"):
            options["dense"] += (_dense(part, config, name),)
        elif ours and kind == "Normalize":
            options["normalize"] = True
        else:
            raise BatchproofError(
                f"{name} has a step that export does not know: {module['type']}. Code that comes "
                "with a model is never run. Write the model as ONNX, and export that file."
            )
    return options


def _pooling_mode(config: Any, name: str, *, prompted: bool) -> str:
    flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    older = [
        x.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for x in flags
    ]
    mode = config.get("pooling_mode") or "+".join(older)
    if not isinstance(mode, str) or mode not in _POOLINGS:
        raise BatchproofError(f"{name} pools by {mode}, and export knows {', '.join(_POOLINGS)}.")
    if prompted and not config.get("include_prompt", True):
        raise BatchproofError(f"{name} leaves its prompt out of the pooling, which export cannot.")
    return _POOLINGS[mode]


def _dense(part: Path, config: Any, name: str) -> Dense:
    from safetensors.numpy import load_file

    if not (part / "model.safetensors").exists():
        raise _pickled(f"{name}/{part.name}")
    stored = load_file(part / "model.safetensors")
    weights = stored["linear.weight"].T.astype(np.float32)
    bias = stored.get("linear.bias", np.zeros(weights.shape[1])).astype(np.float32)
    return Dense(weights, bias, _activation(config["activation_function"], name))


def _activation(stated: str, name: str) -> str:
    if (found := _ACTIVATIONS.get(stated.rpartition(".")[2])) is None or not stated.startswith(
        "torch."
    ):
        raise BatchproofError(f"{name} has an activation that export does not know: {stated}.")
    return found


def _pickled(name: str) -> BatchproofError:
    return BatchproofError(
        f"{name} has no safetensors file, and a pickle is never opened. If you trust the model, "
        "load it and save it again with save_pretrained()."
    )


def _graph_and_tokenizer(
    folder: Path, name: str, *, classifies: bool
) -> tuple[Path | onnx.ModelProto, bytes]:
    graph = next((folder / file for file in _ONNX_FILES if (folder / file).exists()), None)
    if graph and (folder / "tokenizer.json").exists():
        return graph, (folder / "tokenizer.json").read_bytes()
    if not find_spec("sentence_transformers"):
        lacking = "tokenizer.json" if graph else "ONNX file"
        raise BatchproofError(f"{name} has no {lacking}, so export needs PyTorch. {INSTALL}")
    if not (graph or any(folder.glob("*.safetensors"))):
        raise _pickled(name)
    with _quietly():
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        content = tokenizer.backend_tokenizer.to_str().encode()
        if graph:
            return graph, content
        model = _load(folder, classifies=classifies)
        example = dict(tokenizer(_TEXTS[:2], padding=True, return_tensors="pt"))
        if getattr(model.config, "type_vocab_size", 0) < 2:
            example.pop("token_type_ids", None)

        def call(*inputs: Any) -> Any:
            return model(**dict(zip(example, inputs, strict=True)))[0]

        return to_onnx(model, call, example, open_axes=[0, 1]), content


def _load(folder: Path, *, classifies: bool) -> Any:
    import torch
    import transformers

    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model = kind.from_pretrained(
        folder, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
    )
    model.config.use_cache = False
    return (
        model.get_encoder() if model.config.is_encoder_decoder and not classifies else model
    ).eval()


def _lowercasing(tokenizer: bytes) -> bytes:
    document = json.loads(tokenizer)
    steps = [{"type": "Lowercase"}, *filter(None, [document.get("normalizer")])]
    return json.dumps(
        document | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    ).encode()


def _library(folder: Path, longest: int, activation: str | None, *, pairs: bool) -> Library | None:
    if not (find_spec("sentence_transformers") and any(folder.glob("*.safetensors"))):
        return None
    with _quietly():
        import sentence_transformers as st
        import torch
        import transformers
    safely: dict[str, Any] = {"device": "cpu", "trust_remote_code": False}
    safely["model_kwargs"] = {"use_safetensors": True, "dtype": torch.float32}

    def scores(columns: RawColumns) -> Array:
        rows = [row if len(row) > 1 else row[0] for row in zip(*columns.values(), strict=True)]
        with _quietly():
            if activation is None:
                embedder = st.SentenceTransformer(str(folder), **safely)
                embedder.max_seq_length = longest
                return np.asarray(embedder.encode(rows, batch_size=1))
            if pairs:
                scorer = st.CrossEncoder(str(folder), max_length=longest, **safely)
                return np.asarray(scorer.predict(rows, batch_size=1, apply_softmax=True))
            classify = transformers.pipeline("text-classification", str(folder), **safely)
            order = classify.model.config.id2label
            given = [
                row if isinstance(row, str) else {"text": row[0], "text_pair": row[1]}
                for row in rows
            ]
            found = classify(given, top_k=None, truncation=True, max_length=longest)
        by_label = [{x["label"]: x["score"] for x in row} for row in found]
        return np.array([[row[order[i]] for i in sorted(order)] for row in by_label])

    texts = [*_TEXTS, _PARAGRAPH * min(1000, longest // 12 + 1)]  # The last must be cut.
    rows = {"query": ["How long does a new card take?"] * len(texts)} if pairs else {}
    used = st if pairs or activation is None else transformers
    return Library(f"{used.__name__} {used.__version__}", scores, rows | {"text": texts})


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
