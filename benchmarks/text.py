"""A Hugging Face model at each precision: its time, its error, and texts a second when served.

    python -m benchmarks.text sentence-transformers/all-MiniLM-L6-v2 FOLDER

This needs the `hub` extra. Bundles are kept in the folder, and used again. The texts are paragraphs
of Python's own help, and those that are judged are not those that calibrate.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import batchproof
from batchproof.compiler.frontend.sources import import_source
from batchproof.options.exporting import ExportOptions
from batchproof.runtime.cores import usable_cores
from batchproof.runtime.session import open_session
from batchproof.serving import launch
from benchmarks.clients import ask_each, rate
from benchmarks.engine import PRECISIONS, costs
from benchmarks.tables import print_table

SHAPES = [(1, 16), (8, 32), (1, 128), (1, 256)]
QUESTION = "How is an exception handled?"


def paragraphs(first: int, *, pairs: bool) -> list:
    parts = sorted({" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")})
    parts = [part for part in parts if len(part) > 30]
    return [[QUESTION, x] if pairs else x for x in parts[first :: len(parts) // 200][:200]]


def nearest(x: np.ndarray) -> list[set[int]]:
    """Each embedding's ten nearest, or a reranker's ten best."""
    order = np.argsort(-(x @ x.T))[:, 1:11] if x.shape[1] > 1 else np.argsort(-x.T)[:, :10]
    return list(map(set, order))


def accuracy(model: batchproof.Model, texts: list, truth: np.ndarray) -> list[str]:
    ours = np.reshape([answer["prediction"] for answer in model.predict(texts)], truth.shape)
    kept = np.mean([len(a & b) / 10 for a, b in zip(nearest(ours), nearest(truth), strict=True)])
    return [f"{np.linalg.norm(ours - truth, axis=1).mean():.1e}", f"{kept:.3f}"]


def run_times(source: bytes, models: list[batchproof.Model]) -> list[list[str]]:
    plain, lines = open_session(source, optimise=True), []
    for shape in SHAPES:
        ids = np.random.default_rng(0).integers(1000, 9000, shape)
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        inputs = {spec.name: given[spec.name] for spec in plain.get_inputs()}
        works = [partial(plain.run, None, inputs), *(partial(m.run, inputs) for m in models)]
        lines.append([*shape, *costs(works)])
    return lines


def rates(bundles: list[Path], encode: Callable[[list], object], texts: list) -> list[list[str]]:
    """Each server in turn with the library, three times."""
    lines = []
    for bundle in bundles:
        with launch(bundle, "--device=cpu", f"--threads={usable_cores()}") as server:
            url = f"{server.url}/v1/models/{bundle.name}:predict"
            works = partial(ask_each, url, lambda text: {"instances": [text]}, 64), encode
            turns = np.array([[rate(work, texts) for work in works] for _ in range(3)])
        ratio = np.median(turns[:, 0] / turns[:, 1])
        lines.append([bundle.name, *(f"{x:.0f}" for x in np.median(turns, 0)), f"{ratio:.2f}"])
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS)
    parser.add_argument("--serve", action="store_true", help="also measure texts a second")
    args = parser.parse_args()
    pairs, bundles = (
        args.name.startswith("cross-encoder/"),
        [args.folder / x for x in args.precisions],
    )
    for out in (bundle for bundle in bundles if not bundle.exists()):
        rows = paragraphs(1, pairs=pairs)
        batchproof.export(args.name, out=out, precision=out.name, calibrate=rows, verbose=True)

    library = (CrossEncoder if pairs else SentenceTransformer)(args.name, device="cpu")
    encode, texts = library.predict if pairs else library.encode, paragraphs(0, pairs=pairs)
    truth = np.reshape(encode(texts), (len(texts), -1))
    source = import_source(args.name, ExportOptions()).file
    source = source.read_bytes() if isinstance(source, Path) else source.SerializeToString()
    models = [batchproof.load(bundle, device="cpu", threads=1) for bundle in bundles]
    sizes = [sum(x.stat().st_size for x in b.glob("1/*")) / len(source) for b in bundles]
    lines = [
        [bundle.name, f"{size:.2f}", *accuracy(model, texts, truth)]
        for bundle, size, model in zip(bundles, sizes, models, strict=True)
    ]
    print_table(["Precision", "Size / source's", "Mean distance", "Ten nearest kept"], lines)
    print_table(["Rows", "Tokens", "plain, ms", *args.precisions], run_times(source, models))
    if args.serve:
        print_table(
            ["Precision", "Served", "By the library", "Ratio"], rates(bundles, encode, texts)
        )
