"""Train on the table and export the graphs in a folder, and print each model's hash as JSON.

It is run on emulated processors, so it imports no more than training does.
"""

import json
import sys
import tempfile
from itertools import count
from pathlib import Path

from batchproof.bundle.folder import open_bundle
from batchproof.compiler.export import export_model
from batchproof_training import train
from batchproof_training.fit import network

SMALL = {"hidden": (96, 96), "epochs": 2}


def hashes(folder, out):
    outs = (out / str(number) for number in count())

    def trained(**options):
        path = train(folder / "loans.csv", out=next(outs), **SMALL | options).path
        return open_bundle(path).model_hash

    found = {
        "classes": trained(target="outcome", ignore=["loss"]),
        "ensemble": trained(target="outcome", ignore=["loss"], hidden=None, weight="age"),
        "values": trained(target="loss", ignore=["outcome"], norm="layer"),
    }
    for path in sorted(folder.glob("*.onnx")):
        rows = path.with_suffix(".npy")
        bundle, _ = export_model(path, next(outs), arithmetic="exact", calibrate=rows)
        found[path.stem] = bundle.model_hash
    network.operand = lambda x, terms: x
    return found | {"control": trained(target="outcome", ignore=["loss"])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        print(json.dumps(hashes(Path(sys.argv[1]), Path(out))))
