"""Run every workload on Salvor and on its peers in turn, and print a table and draw a plot.

    python benchmarks/run.py [--store sqlite|postgres] [--only NAME ...] [--repeat 5]

It needs only Python: the peers, and this checkout, are installed into `.venv-bench`.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness import Sample, enter_venv, execute, postgres_server

PEERS = ("langgraph", "dbos")
POOLED = "--mode async --pool 10"  # LangGraph's quickest settings on Postgres.


@dataclass
class Workload:
    name: str
    arguments: str
    ours: str = ""
    # Settings to try for each peer. The first round tries all, and the quickest goes on.
    settings: dict[str, list[str]] = field(default_factory=dict)
    whole_process: bool = False


def workloads(store: str) -> list[Workload]:
    base = POOLED if store == "postgres" else ""
    at_once = [f"--at-once {n}" for n in (100, 4, 1)]
    many = {"langgraph": [f"{base} {each}" for each in at_once], "dbos": at_once}
    listed = [
        Workload("chain", "chain --n 1000", settings={"langgraph": [base]}),
        Workload("flow of reads", "chain --n 1000", "--shape flow --effect read", {}),
        Workload("flow of writes", "chain --n 1000", "--shape flow", {}),
        Workload("many", "many --n 500", settings=many),
        Workload("fanout", "fanout --n 1000", settings={"langgraph": list({base, ""})}),
        Workload("agent", "agent --n 500"),
        Workload("resume", "resume --n 1000"),
    ]
    if store == "postgres":
        return [*listed, Workload("many, queued", "many --n 500", "--queue")]
    return [
        *listed,
        Workload("resume, whole process", "resume --n 1000", whole_process=True),
        Workload("one step, whole process", "", whole_process=True),
    ]


# Rows that differ only in how Salvor runs them share the peers' figures of another.
SAME_PEERS = {"flow of reads": "chain", "flow of writes": "chain", "many, queued": "many"}


@contextmanager
def fresh_stores(kind: str) -> Iterator[Callable[[], str]]:
    if kind == "postgres":
        with postgres_server() as server:
            yield server.create_database
        return
    with tempfile.TemporaryDirectory() as folder:

        def new_file() -> str:
            shutil.rmtree(Path(folder, "run"), ignore_errors=True)
            Path(folder, "run").mkdir()
            return str(Path(folder, "run", "store.db"))

        yield new_file


def sample(who: str, workload: Workload, settings: str, store: str) -> Sample:
    command = [f"{who}_peer.py", *f"{workload.arguments} {settings}".split(), "--store", store]
    if not workload.whole_process:
        return execute(*command)
    if workload.arguments:
        execute(*command, "--first-half")
        result = execute(*command, "--second-half")
    else:
        result = execute(f"one_step/with_{who}.py", store)
    return {"seconds": result["process_seconds"], "peak_rss_mb": result["process_mb"]}


def measure(workload: Workload, new_store: Callable[[], str], repeat: int, peers: bool) -> Sample:
    choices = {"salvor": [workload.ours]}
    choices |= {peer: workload.settings.get(peer, [""]) for peer in PEERS if peers}
    samples: dict[str, list[Sample]] = {who: [] for who in choices}
    for _ in range(repeat):
        for who, options in choices.items():
            tried = {option: sample(who, workload, option, new_store()) for option in options}
            best = min(tried, key=lambda option: tried[option]["seconds"])
            choices[who] = [best]
            samples[who].append(tried[best])
    return {who: medians(results) for who, results in samples.items()}


def medians(samples: list[Sample]) -> Sample:
    names = [n for n in ("seconds", "store_bytes", "peak_rss_mb") if samples[0].get(n) is not None]
    return {name: statistics.median(each[name] for each in samples) for name in names}


def speedup(row: Sample, peers: tuple[str, ...] = PEERS) -> float:
    return float(min(row[peer]["seconds"] for peer in peers) / row["salvor"]["seconds"])


def table(rows: dict[str, Sample]) -> str:
    def trio(row: Sample, name: str, scale: float, digits: int) -> str:
        figures = [row[who].get(name) for who in ("salvor", *PEERS)]
        return "" if None in figures else " / ".join(f"{f / scale:.{digits}f}" for f in figures)

    lines = [
        "| Workload | Salvor, s | LangGraph, s | DBOS, s | Speed-up | Stored MB | RAM MB |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, row in rows.items():
        times = " | ".join(f"{row[who]['seconds']:.3f}" for who in ("salvor", *PEERS))
        ratio = f"{speedup(row):.2f}x"
        ratio += f" ({speedup(row, ('dbos',)):.0f}x DBOS)" if name == "resume" else ""
        sizes = f"{trio(row, 'store_bytes', 1e6, 2)} | {trio(row, 'peak_rss_mb', 1, 0)}"
        lines.append(f"| {name} | {times} | {ratio} | {sizes} |")
    return "\n".join(lines)


def plot(results: dict[str, dict[str, Sample]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 5), layout="constrained")
    colours = {"salvor": "#0b6e4f", "langgraph": "#8d99ae", "dbos": "#d4a373"}
    names = {"salvor": "Salvor", "langgraph": "LangGraph", "dbos": "DBOS"}
    for axes, (store, rows) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for offset, who in enumerate(colours):
            places = [index + (offset - 1) * 0.27 for index in range(len(rows))]
            seconds = [row[who]["seconds"] for row in rows.values()]
            bars = axes.barh(places, seconds, 0.27, color=colours[who], label=names[who])
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(
            title={"sqlite": "SQLite"}.get(store, "Postgres"), xlabel="seconds (less is better)"
        )
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=("sqlite", "postgres"), action="append")
    parser.add_argument("--only", action="append", metavar="NAME", help="a row of the table")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("benchmarks.png"))
    args = parser.parse_args()
    enter_venv()
    results: dict[str, dict[str, Sample]] = {}
    for store in args.store or ("sqlite", "postgres"):
        rows = results[store] = {}
        with fresh_stores(store) as new_store:
            for workload in workloads(store):
                if args.only and workload.name not in args.only:
                    continue
                print(f"{store}: {workload.name}", file=sys.stderr)
                known = rows.get(SAME_PEERS.get(workload.name, ""), {})
                rows[workload.name] = known | measure(workload, new_store, args.repeat, not known)
            floors = ("floor.py", "chain", "--n", "1000", "--store")
            floor = medians([execute(*floors, new_store()) for _ in range(args.repeat)])
        print(f"\n{store}; 1,000 bare commits take {floor['seconds']:.3f} s\n\n{table(rows)}\n")
    plot(results, args.plot)


if __name__ == "__main__":
    main()
