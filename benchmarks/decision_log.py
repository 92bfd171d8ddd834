"""Writing, replaying and erasing a decision log, at two sizes. Linux only."""

import argparse
import tempfile
import time
from pathlib import Path

from batchproof.audit.recorder import Recorder, RequestInfo
from batchproof.audit.writer import Writer
from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from benchmarks.files import PREDICT, make_rows, measure
from benchmarks.networks import READY
from benchmarks.tables import print_table

RUN_ROWS = 50


def write_log(log: Path, count: int) -> float:
    """The CPU seconds that recording took, for requests of one row."""
    scorer = Scorer(Engine(open_bundle(READY), device="cpu"))
    rows = make_rows(scorer.schema.names, RUN_ROWS).to_dict("records")
    inputs = scorer.encode(rows)
    outputs, recorder, writer = (
        scorer.run(inputs),
        Recorder(scorer),
        Writer(log, lambda *_, **__: 0),
    )
    began = time.thread_time()
    for start in range(0, count, RUN_ROWS):
        asked = [RequestInfo(f"r{n}", 1, [row], [n]) for n, row in enumerate(rows, start)]
        assert writer.write(recorder, asked, inputs, outputs)
    writer.close()
    return time.thread_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    lines = []
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            seconds = write_log(log := Path(folder), count)
            size = sum(file.stat().st_size for file in log.iterdir()) / 1e6
            lines.append([f"{count:,}", f"Writing {size:,.0f} MB", f"{seconds:.1f}", ""])
            for name, arguments in {
                "replay": ("replay", log, READY.parent, "--device=cpu"),
                "replay --id": ("replay", log, READY.parent, "--device=cpu", "--id=7"),
                "forget --id": ("forget", log, "--id=7"),
            }.items():
                cost = measure(PREDICT, *arguments)
                lines.append(
                    [f"{count:,}", f"`{name}`", f"{cost.cpu:.1f}", f"{cost.megabytes:.0f}"]
                )
    print_table(["Records", "Task", "CPU seconds", "Peak MB"], lines)
