"""A bundle in a few lines of text."""

from batchproof.bundle.manifest import PROMISES, Manifest
from batchproof.bundle.stats import Stats
from batchproof.terminal import aligned

_MOST_COLUMNS = 40


def score_lines(stats: Stats) -> list[str]:
    return [
        f"{score.part.capitalize()} {score.metric.replace('rmse', 'RMSE')}: {score.value:.4f} "
        f"on {score.rows:,} rows (baseline {score.baseline:.4f})"
        for score in stats.scores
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
    return [
        *lines,
        f"Arithmetic: {manifest.arithmetic}, {PROMISES[manifest.arithmetic]}",
        *stats.fallback,
        f"Error against {against}: {manifest.error:.1e} of the outputs' RMS",
    ]


def signature_lines(manifest: Manifest, stats: Stats) -> list[str]:
    """What goes in and what comes out."""
    tensors = [
        (role, spec.name, spec.dtype, f"[{', '.join(map(str, ('batch', *spec.shape)))}]")
        for role, specs in (("input", manifest.inputs), ("output", manifest.outputs))
        for spec in specs
    ]
    lines = ["Tensors:", *aligned(tensors)]
    if (table := manifest.table) is None:
        return lines
    columns = [
        (
            column.name,
            column.kind,
            ", ".join(column.categories[:6]) + ", ..." * (len(column.categories) > 6)
            or f"mean {seen.mean:.4g}, spread {seen.std:.4g}",
        )
        for column, seen in zip(table.columns[:_MOST_COLUMNS], stats.columns, strict=False)
    ]
    lines += [f"Columns ({len(table.columns)}):", *aligned(columns)]
    lines += ["  ..."] * (len(table.columns) > _MOST_COLUMNS)
    answer = f"one of {', '.join(map(str, table.classes))}" if table.classes else "a number"
    return [*lines, f"Predicts {table.target}: {answer}"]
