"""The serving benchmark's results as tables and a chart. A ratio is taken within each round."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks.networks import LARGE, SMALL
from benchmarks.tables import print_table

_CASE = ["network", "format", "rows", "connections"]
TUTORIAL, EXACT, FLOAT32 = "FastAPI tutorial", "batchproof exact", "batchproof float32"
INT16, LOGGED = "batchproof int16", "batchproof exact, with a decision log"


def spread(ratios: pd.Series) -> str:
    return f"{ratios.median():.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def report(results: list[dict[str, Any]], chart: Path) -> None:
    frame = pd.DataFrame(results)
    servers = sorted(set(frame.server), key=lambda name: (not name.startswith("batch"), name))
    rates = frame.pivot_table("rate", _CASE, "server", "median").reindex(columns=servers)
    for network in (SMALL, LARGE):
        print(f"{network}, requests a second:\n")
        cases = rates.loc[network].dropna(axis=1, how="all")
        print_table(
            ["Server", *(f"{form}, {rows} x {clients}" for form, rows, clients in cases.index)],
            ([s, *("" if pd.isna(r) else f"{r:,.0f}" for r in cases[s])] for s in cases),
        )
    print_table(["Measure", "Ratio: median (range)"], _ratios(frame, servers))
    print(f"Wrong or failed answers: {frame.groupby('server').failed.sum().to_dict()}")
    _draw(frame, servers, chart)


def _ratios(frame: pd.DataFrame, servers: list[str]) -> list[tuple[str, str]]:
    single = frame[frame.rows == 1].set_index(["network", "server", "connections", "format"])
    single = single.sort_index()

    def of(network: str, server: str, connections: int = 64, form: str = "JSON") -> pd.DataFrame:
        return single.loc[[(network, server, connections, form)]].set_index("round")

    ours = [name for name in servers if name.startswith("batchproof")]
    peers = [name for name in servers if name not in ours]
    rivals = [name for name in peers if name in (TUTORIAL, "Mosec", "PyTriton")]
    lines = [
        (
            f"{network}, {form}: {name} / {peer}",
            spread(of(network, name, 64, form).rate / of(network, peer).rate),
        )
        for network, name, connections, form in single.index.unique()
        if name in ours and connections == 64 and form != "binary"
        for peer in rivals
    ]
    for peer in peers:
        lone = of(SMALL, EXACT, 1)["median"] / of(SMALL, peer, 1)["median"]
        lines.append((f"A lone request's median time: {EXACT} / {peer}", spread(lone)))
    for network, name in ((SMALL, EXACT), (LARGE, FLOAT32), (LARGE, INT16), (LARGE, EXACT)):
        loaded = of(network, name)
        lines.append((f"{network}: p99 / median of {name}", spread(loaded.p99 / loaded["median"])))
    bulk = frame[frame.rows > 1].pivot_table("rate", ["network", "round"], "server")
    if others := [name for name in peers if name in bulk]:
        for network, name in ((SMALL, EXACT), (LARGE, FLOAT32)):
            best = bulk.loc[network][name] / bulk.loc[network][others].max(axis=1)
            lines.append((f"{network}, 256 rows in binary: {name} / the best peer", spread(best)))
    for case, logged in {
        "One row": of(SMALL, LOGGED).rate / of(SMALL, EXACT).rate,
        "256 rows in binary": bulk.loc[SMALL][LOGGED] / bulk.loc[SMALL][EXACT],
    }.items():
        lines.append((f"{case}: {LOGGED} / without", spread(logged)))
    return lines


def _draw(frame: pd.DataFrame, servers: list[str], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "batchproof"}
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True, layout="constrained")
    panels = [
        (SMALL, 64, "rate", "requests a second, 64 connections"),
        (LARGE, 64, "rate", "requests a second, 64 connections"),
        (SMALL, 1, "median", "milliseconds for a lone request"),
    ]
    single = frame[(frame.rows == 1) & (frame.format == "JSON")]
    colours = ["#1f6feb" if name.startswith("batchproof") else "#9aa4af" for name in servers]
    for axis, (network, connections, figure_name, label) in zip(axes, panels, strict=True):
        chosen = single[(single.network == network) & (single.connections == connections)]
        low, middle, high = (
            chosen.groupby("server")[figure_name].quantile(q).reindex(servers) for q in (0, 0.5, 1)
        )
        axis.barh(servers, middle, xerr=[middle - low, high - middle], color=colours)
        axis.set(title=network, xlabel=label)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})
