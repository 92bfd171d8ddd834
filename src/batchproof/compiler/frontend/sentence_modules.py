"""The modules of a sentence-transformers model, as the layers that export adds after its graph."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from batchproof.compiler.frontend.download import CONFIG, MODULES, Snapshot
from batchproof.compiler.frontend.settings import (
    check_settings,
    pickled,
    read_json,
    unknown_setting,
)
from batchproof.compiler.options import Dense, LayerNorm
from batchproof.errors import BatchproofError
from batchproof.tensors import Tensors

_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last", "max": "max"}
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU")
# The library's names for what one module hands to the next.
_EMBEDDING, _SCORES = "sentence_embedding", "scores"
# For each task of the Transformer module: the model's output that it takes, and its name for it.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", _SCORES),
}


@dataclass
class Modules:
    pooling: str | None = None
    layers: list[Dense | LayerNorm] = field(default_factory=list)
    normalize: bool = False
    gives_scores: bool = False  # as a CrossEncoder's do, and not an embedding


def transformer_settings(snapshot: Snapshot, *, classifies: bool) -> dict[str, Any]:
    """Those of the first module. Early versions named their file after the architecture."""
    files = sorted(snapshot.folder.glob("sentence_*_config.json"))
    files.sort(key=lambda path: path.name != "sentence_bert_config.json")
    if not files:
        return {}
    settings: dict[str, Any] = read_json(files[0])
    task = "sequence-classification" if classifies else "feature-extraction"
    output, output_name = _TASKS[task]
    empty = ["model_args", "tokenizer_args", "config_args"]
    empty += ["model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"]
    check_settings(
        settings,
        f"{snapshot.name}/{files[0].name}",
        known=("max_seq_length", "do_lower_case", "unpad_inputs"),
        only={
            "transformer_task": task,
            "modality_config": {"text": {"method": "forward", "method_output_name": output}},
            "module_output_name": output_name,
            **{key: {} for key in empty},
        },
    )
    return settings


def read_modules(snapshot: Snapshot, *, classifies: bool, prompted: bool) -> Modules:
    """`classifies` says that the transformer itself gives scores, which no module may follow."""
    found = Modules(gives_scores=classifies)
    for index, module in enumerate(read_json(snapshot.folder / MODULES)):
        library, _, path = module["type"].partition(".")
        kind = path.rpartition(".")[2] if library == "sentence_transformers" else None
        check_settings(
            module, f"{snapshot.name}/{MODULES}", ("idx", "name", "path", "type"), {"kwargs": []}
        )
        if index == 0 and kind == "Transformer" and not module["path"]:
            continue
        part = snapshot.folder / Path(module["path"]).name
        config, where = read_json(part / CONFIG), f"{snapshot.name}/{part.name}"
        takes_layer = found.pooling and not (found.normalize or found.gives_scores)
        if kind == "Pooling" and index == 1 and not classifies:
            found.pooling = _pooling(config, where, prompted=prompted)
        elif kind == "Dense" and takes_layer:
            found.layers.append(_dense(config, _weights(part, where), where))
            found.gives_scores = config.get("module_output_name") == _SCORES
        elif kind == "LayerNorm" and takes_layer:
            check_settings(config, where, ["dimension"])
            weights = _weights(part, where)
            found.layers.append(LayerNorm(weights["norm.weight"], weights["norm.bias"]))
        elif kind == "Dropout" and takes_layer:  # It does nothing outside training.
            check_settings(config, where, ["dropout"])
        elif kind == "Normalize" and takes_layer:
            names = {"module_input_name": _EMBEDDING, "module_output_name": _EMBEDDING}
            check_settings(config, where, (), names)
            found.normalize = True
        else:
            raise BatchproofError(
                f"{snapshot.name} has a module that export does not know, or not in that place: "
                f"{module['type']}. Code that comes with a model is never run. Write the whole "
                "model as ONNX, and export that file."
            )
    return found


def activation(stated: str, where: str) -> str:
    """Our name for one of PyTorch's classes."""
    name = stated.rpartition(".")[2]
    if name not in _ACTIVATIONS or not stated.startswith("torch."):
        raise BatchproofError(f"{where} has an activation that export does not know: {stated}.")
    return name.lower()


def _pooling(config: dict[str, Any], where: str, *, prompted: bool) -> str:
    # Before version 5.4, there was a flag for each mode.
    flags = [key for key in config if key.startswith("pooling_mode_")]
    sizes = ("embedding_dimension", "word_embedding_dimension")
    check_settings(config, where, ("pooling_mode", "include_prompt", *sizes, *flags))
    modes = config.get("pooling_mode") or [
        flag.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for flag in flags
        if config[flag]
    ]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        known = ", ".join(_POOLINGS)
        raise BatchproofError(f"{where} pools by {mode or 'nothing'}, and export knows {known}.")
    if prompted and not config.get("include_prompt", True):
        raise BatchproofError(f"{where} leaves its prompt out of the pooling, which export cannot.")
    return _POOLINGS[mode]


def _dense(config: dict[str, Any], weights: Tensors, where: str) -> Dense:
    known = ["in_features", "out_features", "bias", "activation_function", "use_residual"]
    check_settings(config, where, [*known, "module_output_name"], {"module_input_name": _EMBEDDING})
    if config.get("module_output_name") not in (None, _EMBEDDING, _SCORES):
        raise unknown_setting(where, "module_output_name", config["module_output_name"])
    matrix = weights["linear.weight"].T
    inputs, outputs = matrix.shape
    bias = weights["linear.bias"] if config.get("bias", True) else np.zeros(outputs, np.float32)
    residual = None
    if config.get("use_residual"):
        same_size = inputs == outputs
        residual = np.eye(inputs, dtype=np.float32) if same_size else weights["residual.weight"].T
    stated = config.get("activation_function", "torch.nn.Tanh")
    return Dense(matrix, bias, activation(stated, where), residual)


def _weights(part: Path, where: str) -> Tensors:
    if not (part / "model.safetensors").exists():
        raise pickled(where)
    return {key: x.astype(np.float32) for key, x in load_file(part / "model.safetensors").items()}
