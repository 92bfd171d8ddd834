"""batchproof against its peers: the same networks, rows and cores, in shuffled rounds."""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from batchproof.serving import launch
from benchmarks.formats import BINARY_TENSOR, NAMED, TENSOR, Format
from benchmarks.load import drive
from benchmarks.networks import IMPORTED, LARGE, SMALL, Network, build
from benchmarks.servers import PEERS, start_peer
from benchmarks.serving_report import EXACT, FLOAT32, INT16, LOGGED, report

OURS = {EXACT: "exact", LOGGED: "exact", INT16: "int16", FLOAT32: "float32"}
# The precisions differ only in large products, and the log's cost shows beside a small model.
LEFT_OUT = {SMALL: INT16, IMPORTED: INT16, LARGE: LOGGED}


@contextmanager
def start(name: str, network: Network) -> Iterator[tuple[str, dict[str, Format]]]:
    if name in PEERS:
        with start_peer(PEERS[name], network) as url:
            yield url, PEERS[name].formats
        return
    named = {"named": NAMED} if network.name == SMALL else {}
    with (
        tempfile.TemporaryDirectory() as log,
        launch(
            network.source.parent / OURS[name],
            "--device=cpu",
            *[f"--decision-log={log}"] * (name == LOGGED),
        ) as server,
    ):
        yield server.url, {"JSON": TENSOR, **named, "binary": BINARY_TENSOR}


def cases(network: Network, forms: Iterable[str]) -> Iterator[tuple[int, int, str]]:
    """Rows a request, connections, and the format."""
    yield from ((1, 64, form) for form in forms if network.name != IMPORTED or form == "JSON")
    if network.name != IMPORTED:
        yield 1, 1, "JSON"
        yield from ((256, 64, form) for form in forms if form == "binary")


def measure(name: str, network: Network, seconds: int) -> Iterator[dict[str, object]]:
    with start(name, network) as (url, formats):
        load = partial(drive, url, network, tolerance=1e-4 if name == INT16 else 1e-5)
        load(formats["JSON"], rows=1, connections=64, seconds=1)  # to warm it
        for rows, connections, form in cases(network, formats):
            # 64 requests of 256 rows take the slower servers seconds to work through.
            length = seconds * (4 if rows * connections > 256 and network.name == LARGE else 1)
            case = {"rows": rows, "connections": connections}
            result = load(formats[form], **case, seconds=length)
            yield {"network": network.name, "server": name, "format": form, **case} | asdict(result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=1)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS])
    parser.add_argument("--out", type=Path, default=Path("build"))
    args = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This needs wrk: apt install wrk, or brew install wrk.")
    names = [*OURS, *dict.fromkeys(["FastAPI tutorial", *args.peers])]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        networks = [build(name, Path(folder)) for name in (SMALL, IMPORTED, LARGE)]
        for network in networks:
            for kind in {OURS[name] for name in OURS if name != LEFT_OUT[network.name]}:
                network.export(kind)
        for number, network in itertools.product(range(args.rounds), networks):
            taking_part = [name for name in names if name != LEFT_OUT[network.name]]
            random.Random(f"{number} {network.name}").shuffle(taking_part)
            for name in taking_part:
                print(f"Round {number + 1}: {network.name} on {name}", file=sys.stderr)
                measured = measure(name, network, args.seconds)
                results += [result | {"round": number} for result in measured]
    args.out.mkdir(exist_ok=True)
    (args.out / "serving.json").write_text(json.dumps(results, indent=1))
    report(results, args.out / "serving.svg")
