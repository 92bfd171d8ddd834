"""Write microsoft/resnet-50 as ONNX with its 53 norms unfolded, and PyTorch's float64 logits.

This needs torch, transformers and onnx, and nothing of batchproof:

    python benchmarks/resnet50.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import ResNetForImageClassification

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False)
    torch.manual_seed(0)
    # Smooth noise, which is nearer to a photograph than independent pixels are.
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 28, 28), size=224, mode="bicubic")
    torch.onnx.export(
        model.eval(),
        (images,),
        folder / "resnet50.onnx",
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        opset_version=17,
    )
    with torch.no_grad():
        (logits,) = model.double()(images.double())
    np.savez(folder / "resnet50.npz", pixels=images.numpy(), logits=logits.numpy())
