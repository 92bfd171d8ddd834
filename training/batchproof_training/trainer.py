"""A table in, a bundle out: fit, freeze, fold, export."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle import folder
from batchproof.bundle.decision import NO_CUTOFF, Decision, check_successor, cutoff_of
from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import Input, Score, Stats, Verdict
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.origin import file_input, record_origin
from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.compiler.stages import Compiled
from batchproof.options.training import TrainingOptions
from batchproof.schema.columns import column_stats
from batchproof.schema.table_input import FEATURES
from batchproof.tables.chunk import Chunk
from batchproof.tables.readers import check_encoding_is_used
from batchproof.tensors import Array
from batchproof.terminal import printable
from batchproof_training.data.dataset import Dataset, encode, read_columns
from batchproof_training.data.groups import Groups, find_groups
from batchproof_training.data.guesses import Reading
from batchproof_training.data.loading import as_chunk, content_hash
from batchproof_training.data.target import find_column, with_decision
from batchproof_training.evaluation.outcomes import Outcomes, positive_class, score
from batchproof_training.evaluation.verdict import judge
from batchproof_training.fit.learning import Learned, learn
from batchproof_training.fit.to_onnx import describe
from batchproof_training.progress import Progress
from batchproof_training.report.page import Part, judged_part, render_report


@dataclass(frozen=True)
class Trained:
    """Where the new version is, and how it scored: on the held-out rows, and on `test` if given."""

    path: Path
    validation: Score
    test: Score | None
    verdict: Verdict
    notices: tuple[str, ...] = ()  # about the tables, such as rows that both have


def train(
    data: Any,
    *,
    out: str | os.PathLike[str],
    test: Any = None,
    verbose: bool = False,
    **given: Any,
) -> Trained:
    """Train on a table, and write the model as the next version under `out`.

    `data` and `test` are each a path, a DataFrame, or a pair of arrays `(x, y)`. The other keywords
    are the options of `batchproof train`, which `TrainingOptions` lists. `target` is a column's
    name or position, by default the last.
    """
    options, out = TrainingOptions(**given), Path(out)
    folder.check_destination(out)
    tables = _read(data, test, options)
    table, dataset = tables.table, tables.dataset
    check_successor(out, Decision.of_trained(table), drops_cutoff=options.threshold == NO_CUTOFF)
    progress = Progress(verbose)
    progress.show_table(
        table, tables.readings, len(dataset.target), tables.notices, guessed=not options.task
    )

    # Fit, and freeze each norm's statistics. The result is plain ONNX, with its norms in place.
    with progress.epochs() as on_epoch:
        learned = learn(table, dataset, tables.groups.data, options, on_epoch)
    trained_on, held = dataset.take(learned.trained_rows), dataset.take(learned.held_rows)
    origin = record_origin("train", tables.inputs, asdict(options))
    stats = Stats(len(trained_on.target), column_stats(table, trained_on.features), origin=origin)
    describe(learned.model, table, stats)

    # Fold the norms and make the sums exact, as for any other model.
    compiled = compile_model(
        learned.model, arithmetic=options.arithmetic, rows={FEATURES: held.features}
    )

    # Score it, and judge it.
    parts = _parts(compiled, learned, tables)
    scores = tuple(score(part.name, part.outcomes) for part in parts)
    judged = judged_part(parts)
    verdict = judge(scores[judged], parts[judged].outcomes)
    stats = msgspec.structs.replace(compiled.stats, scores=scores, verdict=verdict)
    compiled = replace(compiled, stats=stats)

    # Export it, with its source and a report.
    name, version = printable(out.absolute().name), folder.full_history(out).last_number + 1
    report = render_report(
        compiled, learned.fitted, tables.readings, tables.notices, parts, name=name, version=version
    )
    files = {folder.SOURCE: learned.model.SerializeToString(), folder.REPORT: report.encode()}
    fitted_rows = {FEATURES: np.delete(dataset.features, learned.held_rows, axis=0)}
    written = publish(pack(compiled, files, fitted_rows), out)
    tested = scores[1] if tables.test else None
    return Trained(written.path, scores[0], tested, verdict, tuple(tables.notices))


@dataclass(frozen=True)
class _Tables:
    table: Table
    readings: list[Reading]
    dataset: Dataset
    test: Dataset | None
    groups: Groups
    inputs: list[Input]

    @property
    def notices(self) -> list[str]:
        return [
            *self.dataset.notices,
            *(self.test.notices if self.test else ()),
            *self.groups.notices,
        ]


def _read(data: Any, test: Any, options: TrainingOptions) -> _Tables:
    check_encoding_is_used(options.encoding, data, test)
    chunk = as_chunk(data, [str(options.target)], encoding=options.encoding)
    weight, group = options.weight, options.group
    table, readings = read_columns(
        chunk,
        options.target,
        options.task,
        options.ignore,
        category=options.category,
        number=options.number,
        missing=options.missing,
        weight=weight,
        group=group,
    )
    group = None if group is None else find_column(chunk, group)
    dataset, tested = encode(chunk, table, weight, group), None
    inputs = [_input("data", data, chunk)]
    table = with_decision(table, dataset.target, options.positive, cutoff_of(options.threshold))
    if test is not None:
        chunk = as_chunk(test, table.layout, encoding=options.encoding, source="the test data")
        tested = encode(chunk, table, weight, group)
        inputs.append(_input("test", test, chunk))
    groups = find_groups(table, dataset, tested, group)
    return _Tables(table, readings, dataset, tested, groups, inputs)


def _parts(compiled: Compiled, learned: Learned, tables: _Tables) -> list[Part]:
    """The validation rows, the test rows and, if training had some of those, the others."""
    table, test, groups = tables.table, tables.test, tables.groups
    held = tables.dataset.take(learned.held_rows)
    # All the parts speak of one class, which is the one that `evaluate` takes for the test file.
    positive = positive_class(len(table.classes), table.positive, (test or tables.dataset).target)

    def outcomes(outputs: Array, rows: Dataset, their_groups: Array) -> Outcomes:
        found = Outcomes.of(
            outputs, rows.target, rows.weights, table.classes, positive, table.threshold
        )
        return replace(found, groups=their_groups)

    # The served ensemble has seen every row, so its members answer for those held out.
    outputs = learned.probabilities if learned.fitted.members > 1 else _run(compiled, held)
    parts = [Part("validation", outcomes(outputs, held, groups.data[learned.held_rows]))]
    if test:
        outputs, unseen = _run(compiled, test), groups.unseen
        parts.append(Part("test", outcomes(outputs, test, groups.test), fair=bool(unseen.all())))
        if unseen.any() and not unseen.all():
            rest = outcomes(outputs[unseen], test.take(unseen), groups.test[unseen])
            parts.append(Part("unseen test", rest))
    return parts


def _input(role: str, given: Any, chunk: Chunk) -> Input:
    if isinstance(given, str | os.PathLike) and Path(given).exists():
        return file_input(role, Path(given), len(chunk))
    return Input(role, None, content_hash(chunk), len(chunk))


def _run(compiled: Compiled, part: Dataset) -> Array:
    """Probabilities or values, from the graph that will be served."""
    outputs = run_graph(compiled.lowered.graph, {FEATURES: part.features}, run_rows=1024)
    return outputs[compiled.traced.outputs[0].name]
