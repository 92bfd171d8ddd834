"""A bundle, and its model's versions, in lines for people."""

import json
import textwrap
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from batchproof.bundle.folder import full_history, version_hashes
from batchproof.bundle.history import History, Written
from batchproof.bundle.manifest import PROMISES, Column, ImageRecipe, Manifest, Text, text_inputs
from batchproof.bundle.signature import Signature, signature_of
from batchproof.bundle.stats import ColumnStats, Input, Origin, Parity, Stats
from batchproof.errors import counted
from batchproof.terminal import aligned

METRICS = {
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
}

_MOST_CLASSES = 20
_MOST_COLUMNS = 40
_NO_ORIGINAL = (
    "Not compared with the model that this was converted from. To check that, export with "
    "--calibrate DATA --expected COLUMN."
)

_HASH_DIGITS = 12


def score_lines(stats: Stats) -> list[str]:
    lines = []
    for score in stats.scores:
        lines.append(
            f"{score.part.capitalize()} {METRICS[score.metric]}: {score.value:.4f} "
            f"on {score.rows:,} rows (baseline {score.baseline:.4f})"
        )
        _, *others = score.metrics().items()
        if others:
            lines.append("  " + ", ".join(f"{METRICS[key]} {value:.4f}" for key, value in others))
    if stats.scores and stats.scores[0].positive is not None:
        lines.append(f"PR-AUC is that of the class {stats.scores[0].positive!r}.")
    if verdict := stats.verdict:
        lines += [verdict.headline, f"  {verdict.basis}"]
        for claim in verdict.claims:
            lines.append(f"  [{claim.status}] {claim.subject.capitalize()}: {claim.evidence}")
            if claim.advice:
                lines.append(f"    {claim.advice}")
    return lines


def origin_lines(stats: Stats) -> list[str]:
    """What made the model, or nothing if the bundle does not say."""
    return _origin_lines(stats.origin, "Made by")


def _origin_lines(origin: Origin | None, title: str) -> list[str]:
    if origin is None:
        return []
    options = [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in origin.options.items()]
    facts = [
        *((given.role, _input_detail(given)) for given in origin.inputs),
        ("options", ", ".join(options)),
        ("libraries", ", ".join(map(" ".join, origin.libraries.items()))),
    ]
    return [
        f"{title} {origin.command}:",
        *aligned(facts),
        *_origin_lines(origin.earlier, "Its source was made by"),
    ]


def export_lines(manifest: Manifest, stats: Stats) -> list[str]:
    """Where each norm went, and what the result promises."""
    lines = []
    if stats.norms:
        lines.append(
            f"Batch norms: {sum(n.folded for n in stats.norms)} of {len(stats.norms)} folded"
        )
        lines += aligned([(n.name, f"error {n.error:.1e}", n.outcome) for n in stats.norms])
    against = "float64"
    if stats.float32_reference:
        against += f", with onnxruntime's own float32 for {', '.join(stats.float32_reference)}"
    lines.append(f"Arithmetic: {manifest.arithmetic}, {PROMISES[manifest.arithmetic]}")
    if manifest.arithmetic == "exact":
        lines.append(f"Precision: {manifest.precision}")
    lines += stats.fallback
    lines.append(f"Error against {against}: {manifest.error:.1e} of the outputs' RMS")
    lines += map(_parity_line, stats.parity)
    if not stats.parity:
        lines.append("Not compared with its source.")
    if _lacks_original(stats):
        lines.append(_NO_ORIGINAL)
    return lines


def _lacks_original(stats: Stats) -> bool:
    imported = stats.origin and stats.origin.command == "export" and not stats.origin.earlier
    return bool(imported) and all(parity.largest is None for parity in stats.parity)


def _parity_line(parity: Parity) -> str:
    kept = parity.neighbours_kept
    neighbours = "" if kept is None else f"; {kept:.1%} of the ten nearest neighbours are kept"
    labels = ""
    if parity.labels_changed or parity.has_labels:
        labels = f"; {counted(parity.labels_changed, 'label')} changed"
    if parity.largest is not None:
        size = f"the largest difference in {parity.rows:,} rows is {parity.largest:.1e}"
    else:
        size = (
            f"{parity.mean:.1e} on average and {parity.worst:.1e} in the worst of "
            f"{parity.rows:,} rows"
        )
    return f"Against {parity.against}: {size}{labels}{neighbours}"


def column_lines(manifest: Manifest) -> list[str]:
    """How an imported model finds its columns. A wrong order shows nowhere else."""
    table = manifest.table
    if table is None or not table.imported:
        return []
    if not table.named:
        return ["Columns: read by position. Name them with --columns or --calibrate."]
    names = [column.name for column in table.columns]
    shown = textwrap.wrap(", ".join(names), 96, break_long_words=False, break_on_hyphens=False)
    return [
        f"Columns: {len(names)}, matched by name. In the model's order:",
        *(f"  {x}" for x in shown),
    ]


def meaning_lines(manifest: Manifest) -> list[str]:
    """What an imported model's classes and prompts are."""
    lines, signature, text = [], signature_of(manifest), manifest.text or Text()
    if signature.classes and signature.target is None:
        names, more = signature.classes[:_MOST_CLASSES], len(signature.classes) - _MOST_CLASSES
        rest = f", and {more:,} more" if more > 0 else ""
        lines += [f"Classes: {', '.join(map(str, names))}{rest}", *_positive_lines(signature)]
    if image := manifest.image:
        lines.append(_recipe_line(image))
    for name, prompt in text.prompts.items():
        default = " (the default)" if name == text.default_prompt else ""
        lines.append(f"Prompt {name}{default}: {prompt!r}")
    if text.pairs:
        lines.append("It takes pairs of texts.")
    return lines


def _positive_lines(signature: Signature) -> list[str]:
    if signature.positive is None:
        return []
    line = f"Positive class: {signature.classes[signature.positive]}"
    if signature.threshold:
        line += f", predicted from a probability of {signature.threshold}"
    return [line]


def _recipe_line(image: ImageRecipe) -> str:
    if isinstance(image.resize, int):
        resized = f"the shorter side resized to {image.resize}"
    else:
        resized = f"stretched to {image.resize[0]} by {image.resize[1]}"
    mean, std = (",".join(f"{x:.4g}" for x in values) for values in (image.mean, image.std))
    cropped = f"cropped to {image.crop[0]} by {image.crop[1]}"
    return f"Images: {resized} ({image.resample}), {cropped}; mean {mean}, deviation {std}"


def length_lines(manifest: Manifest) -> list[str]:
    if (length := manifest.length) is None:
        return []
    runs = "padding leaves answers alone" if length.padding else "rows are never padded"
    return [f"Length: {length.shortest} to {length.longest}; {runs}"]


def signature_lines(manifest: Manifest, stats: Stats) -> list[str]:
    """What goes in and what comes out."""
    texts = text_inputs(manifest.inputs, manifest.table)
    open_size = "length" if manifest.length and manifest.length.padding else "open"
    tensors = [
        (
            role,
            spec.name,
            "text" if spec.name in texts else spec.dtype,
            f"[{', '.join(map(str, ('batch', *spec.shape))).replace('-1', open_size)}]",
        )
        for role, specs in (("input", manifest.inputs), ("output", manifest.outputs))
        for spec in specs
    ]
    lines = ["Tensors:", *aligned(tensors), *length_lines(manifest), *meaning_lines(manifest)]
    if (table := manifest.table) is None:
        return lines
    seen = {column.name: column for column in stats.columns}
    columns = [
        (c.name, c.kind, _column_detail(c, seen.get(c.name), imported=table.imported))
        for c in table.columns[:_MOST_COLUMNS]
    ]
    unnamed = "" if table.named else ", read by position"
    lines += [f"Columns ({len(table.columns)}{unnamed}):", *aligned(columns)]
    if len(table.columns) > _MOST_COLUMNS:
        lines.append("  ...")
    signature = signature_of(manifest)
    if signature.target is None:
        return lines
    answer = f"one of {', '.join(map(str, signature.classes))}" if signature.classes else "a number"
    return [*lines, f"Predicts {signature.target}: {answer}", *_positive_lines(signature)]


def _column_detail(column: Column, seen: ColumnStats | None, *, imported: bool) -> str:
    facts = []
    if column.categories:
        more = ", ..." if len(column.categories) > 6 else ""
        facts.append(", ".join(column.categories[:6]) + more)
    elif seen and column.kind == "number":
        facts.append(f"mean {seen.mean:.4g}, spread {seen.std:.4g}")
    if column.closed:
        facts.append("others are refused")
    if column.index_into:
        facts.append(f"an index below {column.index_into}")
    if imported and column.missing and column.kind != "text":
        facts.append("may be missing")
    return "; ".join(facts)


def _input_detail(given: Input) -> str:
    rows = "" if given.rows is None else f", {counted(given.rows, 'row')}"
    rows += f" at revision {given.revision}" if given.revision else ""
    return f"{given.name or 'a table in memory'}{rows}, SHA-256 {given.sha256}"


def timeline_lines(model: Path) -> list[str]:
    history, hashes = full_history(model), version_hashes(model)
    if not history.written:
        return []
    rows = [("Version", "Hash", "Written (UTC)", "State", "Promoted (UTC)")]
    for record in sorted(history.written, key=lambda record: int(record.version)):
        times = [_time(p.time) for p in history.promotions if p.version == record.version]
        written = _time(record.time) + (" (file date)" if record.found else "")
        short = (record.hash or "")[:_HASH_DIGITS]
        state = _state(record, history, hashes)
        rows.append((record.version, short, written, state, ", ".join(times)))
    promotions = [
        (_time(p.time), f"version {p.version}", f"by {p.by}", p.why or "")
        for p in history.promotions
        if p.by
    ]
    lines = ["Promotions:", *aligned(promotions)] if promotions else []
    return [*lines, "Versions:", *aligned(rows)]


def _state(record: Written, history: History, hashes: Mapping[str, str | None]) -> str:
    number = record.version
    if number not in hashes:
        return "missing"
    if hashes[number] is None:
        return "unreadable"
    if record.hash not in (None, hashes[number]):
        return "replaced"
    if history.promoted is None:
        return "newest" if number == [*hashes][-1] else ""
    if history.promoted.version == number:
        return "promoted"
    return "waiting" if history.waits(number) else ""


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
