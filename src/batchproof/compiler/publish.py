"""A compiled model as the files of a bundle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from batchproof.bundle import folder
from batchproof.bundle.disk import pretty_json
from batchproof.bundle.manifest import CARRIED, CARRIED_FILES, Manifest, Probe
from batchproof.bundle.stats import Parity, Stats
from batchproof.compiler.analysis.sample_rows import probe_rows, spread_out
from batchproof.compiler.fold.batch_norms import norms_in
from batchproof.compiler.ir.execute import runtime_errors
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.onnx_file import LARGEST_MODEL
from batchproof.compiler.stages import Compiled
from batchproof.errors import BatchproofError, ParityError
from batchproof.runtime.engine import Engine
from batchproof.runtime.padding import run_ragged
from batchproof.runtime.runners import open_runner
from batchproof.runtime.session import open_session
from batchproof.schema import ImageInput
from batchproof.schema.scores import FEWEST_ROWS, with_scores
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, count_rows, join, split
from batchproof.trials import quick_trials

# Drift is measured at each norm with a second, unfolded graph, unless that would be this large.
_LARGEST_NORMS_GRAPH = 2**25


@dataclass(frozen=True)
class Packed:
    """A bundle's content, with no graph left in memory beside it."""

    manifest: Manifest  # still without its probe
    stats: Stats
    files: dict[str, bytes]
    probe_rows: Tensors
    real_rows: Tensors | None
    fitted_rows: Tensors | None


def pack(
    compiled: Compiled, extra: Mapping[str, bytes], fitted_rows: Tensors | None = None
) -> Packed:
    """`fitted_rows` are those that a model was trained on, apart from any it was compiled with."""
    traced, lowered = compiled.traced, compiled.lowered
    if _weight_bytes(lowered.graph) > LARGEST_MODEL - 2**24:
        raise BatchproofError("The exported model is over 2 GB. Try --arithmetic float32.")
    manifest = Manifest(
        arithmetic=lowered.arithmetic,
        run_rows=compiled.run_rows,
        error=lowered.error,
        inputs=tuple(lowered.graph.inputs),
        outputs=tuple(traced.outputs),
        table=compiled.table,
        files={},
        probe=Probe({}, {}),
        checks=tuple(lowered.graph.checks.values()),
        length=compiled.length,
        tokenizer=folder.TOKENIZER in extra,
        prediction=compiled.prediction,
        text=compiled.text,
        precision=lowered.precision,
        image=compiled.image,
    )
    carried = {key: getattr(manifest, name) for name, key in CARRIED.items()}
    metadata = {key: msgspec.json.encode(value).decode() for key, value in carried.items() if value}
    metadata |= {key: folder.sha256(extra[n]) for n, key in CARRIED_FILES.items() if n in extra}
    files = {
        folder.MODEL: lowered.graph.to_bytes(manifest.graph_outputs, metadata),
        **extra,
    }
    if taps := norms_graph(traced.graph):
        files[folder.NORMS] = taps.to_model().SerializeToString()
    rows = probe_rows(traced.graph, traced.rows), traced.source.options.rows
    return Packed(manifest, compiled.stats, files, *rows, fitted_rows)


def publish(
    packed: Packed, out: Path, compare: Callable[[Scorer], list[Parity]] | None = None
) -> folder.Bundle:
    """Load the bundle, try it, and write it. `compare` may raise, or give figures to record."""
    probe = _probe(packed.files[folder.MODEL], packed.manifest, packed.probe_rows)
    if packed.manifest.image:
        probe = ImageInput(packed.manifest.image).with_probe(probe)
    manifest, stats = msgspec.structs.replace(packed.manifest, probe=probe), packed.stats
    files = packed.files | {folder.STATS: pretty_json(stats)}
    engine = _verified(folder.Bundle(out / "new", folder.with_hashes(manifest, files), files))
    stats = with_scores(stats, manifest, engine.run, packed.real_rows, packed.fitted_rows)
    if folder.NORMS in files and packed.real_rows and not manifest.length:
        rows = join([part for part in (packed.real_rows, packed.fitted_rows) if part])
        stats = _with_usual_spreads(stats, files[folder.NORMS], rows)
    if compare:
        stats = msgspec.structs.replace(stats, parity=(*stats.parity, *compare(Scorer(engine))))
    return folder.write_bundle(out, manifest, files | {folder.STATS: pretty_json(stats)})


def _with_usual_spreads(stats: Stats, norms: bytes, rows: Tensors) -> Stats:
    """Record how widely the input of each batch norm varies over real rows, for drift."""
    if count_rows(rows) < FEWEST_ROWS:
        return stats
    row_size = sum(array[0].size for array in rows.values())
    sample = spread_out(rows, max(FEWEST_ROWS, min(2048, 2**20 // row_size)))
    session = open_session(norms)
    # For each norm and channel: the count, sum and sum of squares.
    sums = [np.zeros((3, len(norm.mean))) for norm in stats.norms]
    with runtime_errors():
        for part in split(sample, max(1, 2**16 // row_size)):
            for total, norm, value in zip(sums, stats.norms, session.run(None, part), strict=True):
                values = norm.normalised(value)
                total += [np.isfinite(values).sum(0), np.nansum(values, 0), np.nansum(values**2, 0)]
    measured = []
    for norm, (count, total, squares) in zip(stats.norms, sums, strict=True):
        spread = norm.spread_of(np.maximum(squares / count - (total / count) ** 2, 0))
        measured.append(msgspec.structs.replace(norm, usual_spread=round(spread, 3)))
    return msgspec.structs.replace(stats, norms=tuple(measured))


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


def _verified(bundle: folder.Bundle) -> Engine:
    """Loading replays the probe, which was recorded on one thread, on all of them."""
    try:
        engine = Engine(bundle, device="cpu")
    except BatchproofError as error:
        reason = str(error).replace(str(bundle.path), "the result")
        raise BatchproofError(f"Cannot export, since it would not load: {reason}") from error
    for trial in quick_trials(engine):
        if trial.changed:
            raise ParityError(
                f"Cannot export: in verify's trial of the result, {trial.changed} of {trial.rows} "
                f"rows changed their bits ({trial.varied}: {trial.detail}). This is a fault in "
                "batchproof. Try the other --arithmetic."
            )
    return engine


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
