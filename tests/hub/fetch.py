"""Write a vision model as ONNX, and what text models' own libraries make of some texts.

This needs sentence-transformers and onnxscript, and nothing of batchproof:

    python tests/hub/fetch.py FOLDER [NAME...]
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, pipeline

SENTENCES = [
    "No.",
    "The loan was repaid early.",
    "I waited three weeks for a card that never came, and nobody answered the phone.",
    "Zürich's trams run every 7 minutes, even on Sundays!",
    "A warm, funny film that earns its ending.",
    "The patient reports chest pain on climbing stairs, which eases with rest. " * 6,
]
SENTENCES += ["Кредит погашен досрочно.", "贷款已提前还清。", " ".join(SENTENCES) * 5]
QUESTION = "How long does a new card take?"
TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "e5": "intfloat/e5-small-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


class Only(torch.nn.Module):
    """A model with named inputs and one of its outputs."""

    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.output]


def export(model, inputs, output, folder, axes):
    """Returns the output in float64."""
    only, example = Only(model, list(inputs), output).eval(), tuple(inputs.values())
    options = {"input_names": list(inputs), "output_names": [output]}
    open_axes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        only, example, folder / "dynamo.onnx", dynamo=True, verbose=False,
        dynamic_shapes=((open_axes,) * len(inputs),), **options,
    )  # fmt: skip
    with torch.no_grad():
        return only.double()(*(x.double() if x.is_floating_point() else x for x in example))


def dinov2(folder):
    torch.manual_seed(0)
    # Smooth noise, which is nearer to a photograph than independent pixels are.
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 28, 28), size=224, mode="bicubic")
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    truth = export(model, {"pixel_values": images}, "pooler_output", folder, {0: "batch"})
    np.savez(folder / "rows.npz", pixel_values=images.numpy(), expected=truth.numpy())


def text(name, folder):
    source, texts = TEXT_MODELS[name], SENTENCES
    if name == "reranker":
        texts = [[QUESTION, text] for text in SENTENCES]
        truth = CrossEncoder(source).predict(texts).tolist()
    elif name == "sentiment":
        found = pipeline("text-classification", source)(texts, top_k=None, truncation=True)
        truth = [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in found]
    else:
        truth = SentenceTransformer(source).encode(texts).tolist()
    if name == "minilm":  # Its own files, with an ONNX file beside them as many models have.
        source = str(snapshot_download(source, allow_patterns="*.json", local_dir=folder / "model"))
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), source)
    saved = {"source": source, "texts": texts, "expected": truth}
    (folder / "rows.json").write_text(json.dumps(saved))


if __name__ == "__main__":
    for name in sys.argv[2:] or ["dinov2", *TEXT_MODELS]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        dinov2(folder) if name == "dinov2" else text(name, folder)
