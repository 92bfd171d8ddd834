"""How often drift's verdicts are wrong, for traffic that is unchanged and traffic that is shifted.

Each table is shuffled and split. A model is trained on one part, and the other is the traffic, so
the truth is known from how the traffic was made and not from any statistic of the server's.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, split, take
from batchproof_service.models.drift.findings import Drift
from batchproof_service.models.drift.monitor import Monitor
from batchproof_training import train
from benchmarks.tables import print_table

MOST_TRAFFIC, ROWS_A_SECOND = 4000, 250
MARGINS = (1, 2, 4)  # the sizes of the shifts
# The documented margins: standard deviations, a part of the spread, and a share of the rows.
MEAN, SPREAD, SHARE = 0.2, 0.25, 0.05
VERDICTS = ("ok", "not judged", "drifted")


def tables(data: Path) -> Iterator[tuple[str, pd.DataFrame, str, int]]:
    """Each with its target, and the rows to train on."""
    adult = pd.read_csv(data / "adult.data", header=None, skipinitialspace=True).add_prefix("x")
    telco = pd.read_csv(data / "Telco-Customer-Churn.csv", na_values=" ").drop(columns="customerID")
    wine = pd.read_csv(data / "winequality-white.csv", sep=";").drop_duplicates()
    digits = pd.concat(pd.read_csv(data / f"optdigits.{x}", header=None) for x in ("tra", "tes"))
    for name, frame, target, large in (
        ("Adult", adult, "x14", 10_000),
        ("Telco", telco, "Churn", 3500),
        ("white wine", wine, "quality", 2000),
        ("optdigits", digits.add_prefix("x"), "x64", 3000),
    ):
        yield name, frame, target, large
        yield name, frame, target, 500
    yield "penguins", pd.read_csv(data / "penguins.csv"), "species", 170


def drift_after(scorer: Scorer, traffic: Tensors) -> Drift:
    monitor = Monitor(scorer.bundle)
    for second in split(traffic, ROWS_A_SECOND):
        monitor.observe(second, scorer.run(second))
        monitor.digest()
    return monitor.report()


def with_less_of(members: Array, less: float, rng: np.random.Generator) -> Array | None:
    """Which rows to keep, so that the share of `members` falls by `less`."""
    wanted = members.mean() - less
    if wanted < 0 or members.all():
        return None
    kept = round(wanted / (1 - wanted) * np.count_nonzero(~members))
    dropped = rng.permutation(np.flatnonzero(members))[kept:]
    return np.delete(np.arange(len(members)), dropped)


def shifts(
    scorer: Scorer, traffic: pd.DataFrame, margins: int, rng: np.random.Generator
) -> Iterator[tuple[str, str, Tensors]]:
    """A kind of change, the finding that it is made in, and the traffic. Columns are at random."""
    table, unchanged = scorer.manifest.table, scorer.schema.encode(traffic)
    assert table is not None
    numbers = [c.name for c in table.columns if not c.categorical and traffic[c.name].std()]
    name = str(rng.choice(numbers))
    cells = traffic[name].astype(float)
    moved = {
        "mean": cells + margins * MEAN * cells.std(),
        "spread": cells.mean() + (cells - cells.mean()) * (1 + margins * SPREAD),
        "missing rate": cells.mask(rng.random(len(cells)) < margins * SHARE),
    }
    for kind, changed in moved.items():
        yield kind, name, scorer.schema.encode(traffic.assign(**{name: changed}))

    groups = []
    if categories := [column.name for column in table.columns if column.categorical]:
        name = str(rng.choice(categories))
        groups.append(("category's share", name, traffic[name]))
    if table.classes:
        answers = scorer.answers(unchanged, scorer.run(unchanged))
        groups.append(("predicted class's share", "prediction", pd.DataFrame(answers).prediction))
    for kind, name, labels in groups:
        members = (labels == labels.mode()[0]).to_numpy()
        if (kept := with_less_of(members, margins * SHARE, rng)) is not None:
            yield kind, name, take(unchanged, kept)


def tally(verdicts: Counter[str]) -> str:
    return " / ".join(str(verdicts[verdict]) for verdict in VERDICTS)


def main(data: Path, splits: int) -> None:
    lines, shifted = [], defaultdict[tuple[str, int], Counter[str]](Counter)
    for title, frame, target, rows in tables(data):
        findings, models = Counter[str](), Counter[str]()
        for seed in range(splits):
            rng, shuffled = np.random.default_rng(seed), frame.sample(frac=1, random_state=seed)
            traffic = shuffled[rows : rows + MOST_TRAFFIC].drop(columns=target)
            with tempfile.TemporaryDirectory() as folder:
                path = train(shuffled[:rows], target=target, out=Path(folder, "model")).path
                scorer = Scorer(Engine(open_bundle(path), device="cpu", threads=1))
                drift = drift_after(scorer, scorer.schema.encode(traffic))
                findings.update(f.verdict for f in (*drift.columns, *drift.outputs, *drift.norms))
                models[drift.verdict] += 1
                for margins in MARGINS:
                    for kind, name, changed in shifts(scorer, traffic, margins, rng):
                        drift = drift_after(scorer, changed)
                        (found,) = (f for f in (*drift.columns, *drift.outputs) if f.name == name)
                        shifted[kind, margins][found.verdict] += 1
        lines.append([title, f"{rows:,}", f"{len(traffic):,}", tally(findings), tally(models)])
    print(f"Each cell counts {' / '.join(VERDICTS)}.\n")
    header = ["Unchanged traffic", "Rows given to `train`", "Traffic", "Findings", "Models"]
    print_table(header, lines)
    print_table(
        ["Shifted figure", "By the margin", "By twice that", "By four times"],
        [
            [kind, *(tally(shifted[kind, margins]) for margins in MARGINS)]
            for kind in dict.fromkeys(kind for kind, _ in shifted)
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    main(args.data, args.splits)
