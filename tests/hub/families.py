"""Write small models of many families, with random weights, and PyTorch's answers for some rows.

This needs torch, transformers and onnxscript, and nothing of batchproof:

    python tests/hub/families.py FOLDER [FAMILY[:EXPORTER]...]

Each becomes FAMILY_EXPORTER.onnx, beside an .npz. A text model's rows have every kind of length up
to 128, and each is run alone.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

LENGTHS = [2, 3, 5, 8, 9, 16, 17, 24, 33, 47, 64, 65, 90, 127, 128]
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = LAYERS | {"intermediate_size": 48}
GROUPED = DENSE | {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = DENSE | {"image_size": 32, "patch_size": 8}
TEXT = {
    "albert": DENSE | {"embedding_size": 16},
    "bloom": LAYERS,
    "convbert": DENSE | {"embedding_size": 32},
    "deberta-v2": DENSE
    | {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]},
    "electra": DENSE | {"embedding_size": 16},
    "gemma2": GROUPED | {"sliding_window": 16},
    "gpt2": LAYERS,
    "gpt_neox": DENSE,
    "llama": GROUPED,
    "mobilebert": DENSE | {"embedding_size": 16, "intra_bottleneck_size": 16},
    "modernbert": DENSE | {"local_attention": 16},
    "mpnet": DENSE | {"pad_token_id": 1},
    "opt": LAYERS | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": DENSE,
    "roberta": DENSE | {"pad_token_id": 1},
    "roformer": DENSE,
}
VISION = {
    "beit": PATCHES | {"use_relative_position_bias": True},
    "clip_vision_model": PATCHES,
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "deit": PATCHES,
    "mobilenet_v2": {"depth_multiplier": 0.25, "finegrained_output": False},
    "poolformer": {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    "segformer": {"hidden_sizes": [8, 8, 20, 16], "depths": [1, 1, 1, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2]}
    | {"window_size": 2},
    "vit": PATCHES,
}


class Hidden(torch.nn.Module):
    """A model's last hidden state, from named inputs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def build(family):
    """The usual initial weights are so small that attention would be nearly uniform."""
    torch.manual_seed(0)
    text = {"vocab_size": 100, "max_position_embeddings": 130, "pad_token_id": 0}
    options = text | {"use_cache": False} | TEXT[family] if family in TEXT else VISION[family]
    model = AutoModel.from_config(AutoConfig.for_model(family, **options)).eval()
    for name, weights in model.named_parameters():
        if weights.ndim > 1:
            weights.data.normal_(0, weights[0].numel() ** -0.5 if "embed" not in name else 0.3)
        else:
            weights.data += 0.1 * torch.randn_like(weights)
    return model


def write(family, exporter, folder):
    if family in TEXT:
        model = Hidden(build(family), ["input_ids", "attention_mask"])
        ids = torch.randint(3, 100, (len(LENGTHS), max(LENGTHS)))
        example, axes = (ids[:2, :40], torch.arange(40) < torch.tensor([[40], [30]])), [0, 1]
        example = tuple(x.long() for x in example)
        rows = [ids[row : row + 1, :length] for row, length in enumerate(LENGTHS)]
        expected = torch.cat([model(row, torch.ones_like(row)).mean(1) for row in rows])
        saved = {"input_ids": ids, "lengths": LENGTHS, "expected": expected}
    else:
        model, pixels = Hidden(build(family), ["pixel_values"]), torch.randn(4, 3, 32, 32)
        example, axes = (pixels[:2],), [0]
        saved = {"pixel_values": pixels, "expected": model(pixels)}

    named = dict(zip(axes, ["batch", "tokens"], strict=False))
    dynamic = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    options = (
        {"dynamic_shapes": ((dynamic,) * len(example),), "external_data": False, "verbose": False}
        if exporter == "dynamo"
        else {"dynamic_axes": dict.fromkeys(model.names, named), "opset_version": 18}
    )
    path = folder / f"{family}_{exporter}.onnx"
    torch.onnx.export(
        model.eval(), example, path, input_names=model.names, output_names=["y"],
        dynamo=exporter == "dynamo", **options,
    )  # fmt: skip
    np.savez(path.with_suffix(".npz"), **{name: np.asarray(x) for name, x in saved.items()})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for wanted in sys.argv[2:] or [*TEXT, *VISION]:
        family, *exporters = wanted.split(":")
        for exporter in exporters or ["torchscript", "dynamo"]:
            write(family, exporter, Path(sys.argv[1]))
