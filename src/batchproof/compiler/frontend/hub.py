"""An embedder, reranker or classifier from Hugging Face, as its own files describe it.

No code that comes with a model is run, and its weights are read only from ONNX or safetensors.
"""

import json
from dataclasses import replace
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import structs
from safetensors import SafetensorError

from batchproof.bundle.manifest import Text
from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.classes import decide
from batchproof.compiler.frontend.download import CONFIG, MODULES, Snapshot, with_linked_weights
from batchproof.compiler.frontend.hub_images import read_image_model, takes_images
from batchproof.compiler.frontend.imported import Imported, Library, Progress, RawColumns
from batchproof.compiler.frontend.pytorch import (
    INSTALL,
    load_pretrained,
    one_thread,
    quietly,
    to_onnx,
)
from batchproof.compiler.frontend.sentence_modules import (
    Modules,
    activation,
    read_modules,
    transformer_settings,
)
from batchproof.compiler.frontend.settings import (
    check_settings,
    class_names,
    pickled,
    read_json,
    unknown_setting,
)
from batchproof.compiler.origin import folder_input
from batchproof.errors import BatchproofError, first_line
from batchproof.options.exporting import ExportOptions
from batchproof.tensors import Array

_SETTINGS = "config_sentence_transformers.json"
_FOLLOWED = ("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn")
_HARMLESS = ("__version__", "similarity_fn_name", "requirements", "keep_in_fp32_modules")
# Their code takes the same steps for a text of any length.
_TRACEABLE = ("bert", "distilbert", "mpnet", "roberta", "xlm-roberta")
_PARAGRAPH = "The patient reports chest pain on climbing stairs, which eases after a short rest. "
_TEXTS = [
    "No.",
    "I waited three weeks for a card that never came, and nobody answered the phone.",
    " Zürich's TRAMS run every 7 minutes,\teven on Sundays! ",
    "Кредит был погашен досрочно. 贷款已提前还清。تم سداد القرض مبكرًا 🙂",
]


def import_snapshot(snapshot: Snapshot, options: ExportOptions, progress: Progress) -> Imported:
    folder, name = snapshot.folder, snapshot.name
    try:
        config = read_json(folder / CONFIG)
        read = read_image_model if takes_images(config) else _read_text_model
        imported = read(snapshot, config, options, progress)
    except (AttributeError, KeyError, TypeError, ValueError, OSError, SafetensorError) as error:
        problem = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise BatchproofError(f"Cannot read the files of {name}: {problem}.") from error
    digest = folder_input("source", folder, sorted(filter(_is_used, folder.rglob("*")))).sha256
    return replace(imported, inputs=[Input("source", name, digest, revision=snapshot.revision)])


def _is_used(path: Path) -> bool:
    is_onnx = ".onnx" in path.name  # or its external weights
    return path.is_file() and (
        is_onnx or path.suffix in (".json", ".txt", ".model", ".safetensors")
    )


def _read_text_model(
    snapshot: Snapshot, config: Any, asked: ExportOptions, progress: Progress
) -> Imported:
    folder, name = snapshot.folder, snapshot.name
    asked.refuse(["columns", "missing", "reference", "shapes"], "the model takes texts")
    settings = read_json(folder / _SETTINGS)
    check_settings(settings, f"{name}/{_SETTINGS}", (*_FOLLOWED, *_HARMLESS))
    kind = settings.get("model_type")
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise unknown_setting(f"{name}/{_SETTINGS}", "model_type", kind)
    classifies = _classifies(snapshot, config)
    prompts = settings.get("prompts") or {}
    modules = read_modules(snapshot, classifies=classifies, prompted=any(prompts.values()))
    if modules.gives_scores != (classifies or kind == "CrossEncoder"):
        raise BatchproofError(f"{name} must end in scores if, and only if, it is a CrossEncoder.")
    own = transformer_settings(snapshot, classifies=classifies)
    longest = _longest(snapshot, config, asked.max_length or own.get("max_seq_length"))

    text, notes = Text(prompts, settings.get("default_prompt_name"), pairs=False), []
    options: dict[str, Any] = {"max_length": longest, "dense": tuple(modules.layers)}
    classes: list[str] = []
    if modules.pooling:
        options |= {"pooling": modules.pooling, "normalize": modules.normalize}
    elif not classifies:
        options["pooling"] = "mean"
        notes.append(f"{name} does not say how to pool, so it takes the mean.")
    if modules.gives_scores:
        options["activation"], classes, pairs = _scoring(name, config, settings, modules)
        text = structs.replace(text, pairs=pairs)
    else:
        options["keep_dimensions"] = settings.get("truncate_dim")
        text = structs.replace(text, dimensions=tuple(config.get("matryoshka_dimensions") or ()))

    decide(classes, None, asked)  # It refuses a fault in the options before the slow work.
    file, tokenizer = _graph_and_tokenizer(snapshot, progress, classifies=classifies)
    return Imported(
        file=file,
        inputs=[],
        classes=classes,
        answers_alone=modules.gives_scores,
        options=options,
        tokenizer=_lowercasing(tokenizer) if own.get("do_lower_case") else tokenizer,
        text=text,
        library=_library(folder, longest, options.get("activation"), pairs=bool(text.pairs)),
        notes=notes,
    )


def _classifies(snapshot: Snapshot, config: Any) -> bool:
    """Whether the transformer is used with its own head, and not for its tokens' vectors."""
    architecture = "".join(config.get("architectures") or [])
    if len(read_json(snapshot.folder / MODULES)) > 1:
        return False
    if architecture.endswith("ForSequenceClassification"):
        return True
    if not architecture.endswith(("Model", "ForMaskedLM")):
        raise BatchproofError(
            f"{snapshot.name} is a {architecture or 'model of no stated kind'}, and export takes "
            "an embedder, a reranker, or a classifier of texts or images. Write it as ONNX, and "
            "export that file."
        )
    if snapshot.may_lack_modules:
        raise BatchproofError(
            f"The hub is out of reach, and the cache does not show how {snapshot.name} pools: it "
            f"has no {MODULES}. Export it once online."
        )
    return False


def _longest(snapshot: Snapshot, config: Any, stated: int | None) -> int:
    """The length, in tokens, at which a text loses its end."""
    tokens = read_json(snapshot.folder / "tokenizer_config.json")
    if tokens.get("truncation_side", "right") != "right":
        raise BatchproofError(
            f"{snapshot.name} cuts a long text at its start, which export cannot follow."
        )
    limits = [tokens.get("model_max_length"), config.get("max_position_embeddings"), 2**20]
    return stated or min(limit for limit in limits if limit and limit > 0)


def _scoring(
    name: str, config: Any, settings: Any, modules: Modules
) -> tuple[str, list[str], bool]:
    """The activation after the logits, the classes, and whether the model is a reranker."""
    classes = class_names(config)
    if modules.layers and len(classes) != (count := len(modules.layers[-1].bias)):
        classes = [f"LABEL_{index}" for index in range(count)]
    stated = (
        settings.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    own = activation(stated, name) if stated else None
    named = any(word in name.lower() for word in ("cross-encoder", "rerank"))
    pairs = bool(stated) or named or settings.get("model_type") == "CrossEncoder"
    task = config.get("problem_type")
    if len(classes) == 1:
        return own or ("identity" if task == "regression" and not pairs else "sigmoid"), [], pairs
    if own not in (None, "identity", "sigmoid"):
        raise unknown_setting(name, "activation_fn", stated)
    if own == "sigmoid" or task == "multi_label_classification":
        return "sigmoid", classes, pairs
    return ("identity", [], pairs) if task == "regression" else ("softmax", classes, pairs)


def _graph_and_tokenizer(
    snapshot: Snapshot, progress: Progress, *, classifies: bool
) -> tuple[Path | onnx.ModelProto, bytes]:
    folder, name = snapshot.folder, snapshot.name
    graph = snapshot.graph and with_linked_weights(snapshot, snapshot.graph)
    if graph and (folder / "tokenizer.json").exists():
        return graph, (folder / "tokenizer.json").read_bytes()
    if not find_spec("sentence_transformers"):
        lacking = "tokenizer.json" if graph else "ONNX file"
        raise BatchproofError(f"{name} has no {lacking}, so export needs PyTorch. {INSTALL}")
    if not (graph or any(folder.glob("*.safetensors"))):
        raise pickled(name)
    progress("loading it in transformers")
    with quietly():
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

        progress("writing it as ONNX")
        traceable = model.config.model_type in _TRACEABLE
        return to_onnx(model, call, example, open_axes=[0, 1], traceable=traceable), content


def _load(folder: Path, *, classifies: bool) -> Any:
    model = load_pretrained(
        folder, "AutoModelForSequenceClassification" if classifies else "AutoModel"
    )
    model.config.use_cache = False
    return model.get_encoder() if model.config.is_encoder_decoder and not classifies else model


def _lowercasing(tokenizer: bytes) -> bytes:
    document = json.loads(tokenizer)
    steps = [{"type": "Lowercase"}, *filter(None, [document.get("normalizer")])]
    return json.dumps(
        document | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    ).encode()


def _library(folder: Path, longest: int, last: str | None, *, pairs: bool) -> Library | None:
    """`last` is the activation after the scores, and None for an embedder."""
    if not (find_spec("sentence_transformers") and any(folder.glob("*.safetensors"))):
        return None
    with quietly():
        import sentence_transformers as st
        import torch
        import transformers
    safely: dict[str, Any] = {"device": "cpu", "trust_remote_code": False}
    safely["model_kwargs"] = {"use_safetensors": True, "dtype": torch.float32}

    def scores(columns: RawColumns) -> Array:
        rows = [row if len(row) > 1 else row[0] for row in zip(*columns.values(), strict=True)]
        with quietly(), one_thread():
            if last is None:
                embedder = st.SentenceTransformer(str(folder), **safely)
                embedder.max_seq_length = longest
                return np.asarray(embedder.encode(rows, batch_size=1))
            if pairs:
                scorer = st.CrossEncoder(str(folder), max_length=longest, **safely)
                asked: dict[str, Any] = {"apply_softmax": last == "softmax"}
                if last == "sigmoid" and scorer.num_labels > 1:  # Each label is scored alone.
                    asked["activation_fn"] = torch.nn.Sigmoid()
                return np.asarray(scorer.predict(rows, batch_size=1, **asked))
            classify = transformers.pipeline("text-classification", str(folder), **safely)
            labels = classify.model.config.id2label  # They may share a name, so number them.
            labels.update({index: index for index in labels})
            given = [
                row if isinstance(row, str) else {"text": row[0], "text_pair": row[1]}
                for row in rows
            ]
            found = classify(given, top_k=None, truncation=True, max_length=longest)
        return np.array(
            [[x["score"] for x in sorted(row, key=itemgetter("label"))] for row in found]
        )

    texts = [*_TEXTS, _PARAGRAPH * min(1000, longest // 12 + 1)]  # The last must be cut.
    rows = {"query": ["How long does a new card take?"] * len(texts)} if pairs else {}
    used = st if pairs or last is None else transformers
    return Library(f"{used.__name__} {used.__version__}", scores, rows | {"text": texts})
