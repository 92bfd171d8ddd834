"""Write models from Hugging Face as ONNX, with what PyTorch makes of some rows in float64.

This needs torch, transformers and onnxscript, and nothing of batchproof:

    python tests/hub/fetch.py FOLDER [NAME...]
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

SENTENCES = [
    "No.",
    "The loan was repaid early.",
    "I waited three weeks for a card that never came, and nobody answered the phone.",
    "Zürich's trams run every 7 minutes, even on Sundays!",
    "A warm, funny film that earns its ending.",
    "The patient reports chest pain on climbing stairs, which eases with rest. " * 6,
]
QUESTION = "How long does a new card take?"
TEXT_MODELS = {
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


class Only(torch.nn.Module):
    """A model with named inputs and one of its outputs."""

    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.output]


def export(model, inputs, output, folder, axes):
    """Through both exporters. Returns the output in float64."""
    only, example = Only(model, list(inputs), output).eval(), tuple(inputs.values())
    options = {"input_names": list(inputs), "output_names": [output]}
    torch.onnx.export(
        only, example, folder / "torchscript.onnx", dynamo=False, opset_version=17,
        dynamic_axes=dict.fromkeys(inputs, axes), **options,
    )  # fmt: skip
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
    source = TEXT_MODELS.get(name, "sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = [[QUESTION, text] for text in SENTENCES] if name == "reranker" else SENTENCES
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    if name in TEXT_MODELS:
        if name == "sentiment":
            inputs.pop("token_type_ids", None)
        model = AutoModelForSequenceClassification.from_pretrained(source)
        truth = export(model, inputs, "logits", folder, {0: "batch", 1: "tokens"})
        tokenizer.save_pretrained(folder)
    else:
        for file in ("onnx/model.onnx", "tokenizer.json"):
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), folder / Path(file).name)
        with torch.no_grad():
            tokens = AutoModel.from_pretrained(source).double()(**inputs).last_hidden_state
        truth = torch.nn.functional.normalize((tokens * inputs["attention_mask"][..., None]).sum(1))
    (folder / "rows.json").write_text(json.dumps({"texts": texts, "expected": truth.tolist()}))


if __name__ == "__main__":
    for name in sys.argv[2:] or ["dinov2", "minilm", *TEXT_MODELS]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        dinov2(folder) if name == "dinov2" else text(name, folder)
