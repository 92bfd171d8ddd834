"""A finished draft as the files of a bundle."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import onnx

from batchproof.bundle import folder
from batchproof.bundle.manifest import TABLE_KEY, TOKENIZER_KEY, Manifest, Probe
from batchproof.errors import BatchproofError
from batchproof.graphs.reading import LARGEST_MODEL
from batchproof.runtime.engine import Engine
from batchproof.runtime.lengths import run_ragged
from batchproof.runtime.runners import open_runner
from batchproof.tensors import Tensors, join, split
from batchproof_training.export.draft import Draft
from batchproof_training.export.fold.norms import norms_in
from batchproof_training.export.prepare.check_rows import probe_rows
from batchproof_training.graph.evaluate import runtime_errors
from batchproof_training.graph.structure import Graph, Node

# Drift is measured at each norm with a second, unfolded graph, unless that would be this large.
_LARGEST_NORMS_GRAPH = 2**25


def publish(draft: Draft, out: Path, extra: Mapping[str, bytes]) -> folder.Bundle:
    if _weight_bytes(draft.served) > LARGEST_MODEL - 2**24:
        raise BatchproofError("The exported model is over 2 GB. Try --arithmetic float32.")
    manifest = Manifest(
        arithmetic=draft.arithmetic,
        run_rows=draft.run_rows,
        error=draft.error,
        inputs=tuple(draft.served.inputs),
        outputs=tuple(draft.outputs),
        table=draft.table,
        files={},
        probe=Probe({}, {}),
        checks=tuple(draft.served.checks.values()),
        length=draft.length,
        tokenizer=folder.TOKENIZER in extra,
    )
    model = draft.served.to_model(manifest.graph_outputs)
    metadata = {TABLE_KEY: msgspec.json.encode(draft.table).decode()} if draft.table else {}
    if manifest.tokenizer:
        metadata[TOKENIZER_KEY] = folder.sha256(extra[folder.TOKENIZER])
    onnx.helper.set_model_props(model, metadata)
    files = {
        folder.MODEL: model.SerializeToString(),
        folder.STATS: folder.pretty_json(draft.stats),
        **extra,
    }
    del model
    if taps := norms_graph(draft.source):
        files[folder.NORMS] = taps.to_model().SerializeToString()
    probe = _probe(files[folder.MODEL], manifest, probe_rows(draft))
    return folder.write_bundle(out, msgspec.structs.replace(manifest, probe=probe), files, _load)


def _probe(model: bytes, manifest: Manifest, rows: Tensors) -> Probe:
    size = 1 if manifest.arithmetic == "exact" else manifest.run_rows
    with runtime_errors():
        run = open_runner(model, manifest, [size], None, threads=1).run
        if length := manifest.length:
            fixed = manifest.arithmetic != "exact"
            ragged = run_ragged(run, manifest, rows, size if length.padding else 1, fixed=fixed)
            expected = {name: np.stack(list(array)) for name, array in ragged.items()}
        else:
            expected = join([run(part) for part in split(rows, size)])
    opened = {*manifest.open_inputs, *manifest.open_outputs}
    return Probe(
        {name: array.tobytes() for name, array in rows.items()},
        {name: array.tobytes() for name, array in expected.items()},
        {name: array.shape[1:] for name, array in (rows | expected).items() if name in opened},
    )


def _load(bundle: folder.Bundle) -> None:
    try:
        Engine(bundle, device="cpu")
    except BatchproofError as error:
        reason = str(error).replace(str(bundle.path), "the result")
        raise BatchproofError(f"Cannot export, since it would not load: {reason}") from error


def norms_graph(source: Graph) -> Graph | None:
    """A graph whose outputs are what enters each batch norm, in order."""
    graph = source.copy()
    taps = [
        Node("Identity", norm.inputs[:1], [graph.fresh("norm_input")]) for norm in norms_in(graph)
    ]
    graph.nodes += taps
    graph = graph.pruned([tap.output for tap in taps])
    return graph if taps and _weight_bytes(graph) < _LARGEST_NORMS_GRAPH else None


def _weight_bytes(graph: Graph) -> int:
    return sum(value.nbytes for value in graph.constants.values())
