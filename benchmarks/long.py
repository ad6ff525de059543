"""Time the wake-ups of long-lived runs on Salvor and on its peers, and print a table.

    python benchmarks/long.py [--only NAME ...] [--repeat 5] [--quick] [--tree DIR] [--keep DIR]

It needs only Python: the peers, and this checkout, are installed into `.venv-bench`.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness import HERE, Failed, Sample, copy_database, enter_venv, execute, postgres_server

GROUPS = ("fold", "flow", "chain", "postgres", "agent", "window", "gates", "served", "signals")
PEERS = {"langgraph": "LangGraph", "absurd": "Absurd"}


class Case(NamedTuple):
    """One workload on one runtime. Rows that name the same case share its samples."""

    who: str
    workload: str
    n: int
    shape: str = ""
    postgres: bool = False

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.who, self.workload, self.shape, str(self.n))))

    def run(self, workload: str, store: str) -> Sample:
        shape = ("--shape", self.shape) if self.shape else ()
        return execute(
            f"{self.who}_long.py", workload, "--n", str(self.n), *shape, "--store", store
        )


class Row(NamedTuple):
    group: str
    title: str
    ours: Case
    peer: Case | None = None
    smallest: Case | None = None  # The same at its least size, to show growth.


def rows(quick: bool) -> list[Row]:
    sizes = (1000, 3000) if quick else (1000, 10_000, 100_000)
    turns, gates, served, wake_ups = (
        (500, 100, 1000, 500) if quick else (10_000, 1000, 10_000, 5000)
    )

    def resume(group: str, title: str, n: int, theirs: str, least: int = 0) -> Row:
        ours, peer = Case("salvor", "resume", n, group), Case("langgraph", "resume", n, theirs)
        smallest = ours._replace(n=least) if 0 < least < n else None
        return Row(group, f"Resume {title.format(n)}", ours, peer, smallest)

    chain = Case("salvor", "resume", 1000, "chain", postgres=True)
    answer, few = Case("salvor", "gates", gates), Case("salvor", "served", 100)
    return [
        *(resume("fold", "a fold after {:,} steps", n, "loop", sizes[0]) for n in sizes),
        *(resume("flow", "a flow after {:,} steps", n, "loop", sizes[0]) for n in sizes),
        resume("chain", "a chain of {:,} nodes", 1000, "loop"),
        Row("postgres", "The same on Postgres", chain, chain._replace(who="absurd")),
        resume("agent", "an agent after {:,} turns, with no window", turns, "agent"),
        resume("window", "an agent after {:,} turns, with a window", turns, "window"),
        Row(
            "gates",
            f"An answer and a drive among {gates:,} gates",
            answer,
            answer._replace(who="langgraph"),
        ),
        Row("served", f"A detached answer among {few.n:,} gates", few),
        Row(
            "served", f"A detached answer among {served:,} gates", few._replace(n=served), None, few
        ),
        Row(
            "signals",
            f"A wake-up in the last fifth of {wake_ups:,}",
            Case("salvor", "signals", wake_ups),
        ),
    ]


class Stores:
    """Parks each run once, and gives every sample a store of its own."""

    def __init__(self, scratch: Path, kept: Path, server: Any) -> None:
        self._scratch, self._kept, self._server = scratch, kept, server
        self._parked: dict[Case, str] = {}

    def park(self, case: Case) -> None:
        print(f"parking {case.name}", file=sys.stderr)
        with suppress(Failed):
            self._parked[case] = self._park_in_postgres(case) if case.postgres else self._park(case)

    def fresh(self, case: Case) -> str:
        folder = self._scratch / "sample"
        shutil.rmtree(folder, ignore_errors=True)
        if case.workload != "resume":
            folder.mkdir()
        elif case not in self._parked:
            raise Failed(f"{case.name} could not be parked")
        elif case.postgres:
            return copy_database(self._server, self._parked[case])
        else:
            shutil.copytree(self._parked[case], folder)
            for path in filter(Path.is_file, folder.iterdir()):
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # Or the first commit would pay for the copy.
        return str(folder / "store.db")

    def _park(self, case: Case) -> str:
        kept, folder = self._kept / case.name, self._scratch / f"parking-{case.name}"
        if not kept.exists():
            folder.mkdir()
            case.run("park", str(folder / "store.db"))
            shutil.move(folder, kept)
        return str(kept)

    def _park_in_postgres(self, case: Case) -> str:
        case.run("park", url := str(self._server.create_database()))
        return url


def measure(cases: list[Case], stores: Stores, repeat: int) -> dict[Case, list[Sample]]:
    """The samples of the cases that never failed."""
    parked = sorted((case for case in cases if case.workload == "resume"), key=lambda c: -c.n)
    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:  # Much of it waits for the disk.
        list(pool.map(stores.park, parked))
    samples: dict[Case, list[Sample]] = {case: [] for case in cases}
    for turn in range(repeat):
        print(f"round {turn + 1} of {repeat}", file=sys.stderr)
        # A case that is not parked times many wake-ups in its one process.
        for case in [case for case in samples if turn == 0 or case in parked]:
            try:
                samples[case].append(case.run(case.workload, stores.fresh(case)))
            except Failed as error:
                print(error, file=sys.stderr)
                del samples[case]
    return samples


def table(chosen: list[Row], samples: dict[Case, list[Sample]]) -> str:
    def ms(case: Case | None, name: str = "seconds") -> float | None:
        if case is None or case not in samples or name not in samples[case][0]:
            return None
        return 1000 * float(statistics.median(each[name] for each in samples[case]))

    def shown(figure: float | None) -> str:
        return "failed" if figure is None else f"{figure:,.1f}"

    def ratio(above: float | None, below: float | None) -> str:
        return f"{above / below:.2f}x" if above and below else ""

    lines = [
        "| Workload | Salvor, ms | Peer | Peer, ms | Speed-up | Growth |",
        "|---|--:|---|--:|--:|--:|",
    ]
    for row in chosen:
        ours, theirs, first = ms(row.ours), ms(row.peer), ms(row.ours, "first")
        if first:
            lines.append(f"| {row.title.replace('last', 'first')} | {shown(first)} |  |  |  |  |")
        peer = (PEERS[row.peer.who], shown(theirs)) if row.peer else ("", "")
        ratios = ratio(theirs, ours), ratio(ours, first or ms(row.smallest))
        lines.append(f"| {' | '.join((row.title, shown(ours), *peer, *ratios))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="extend", nargs="+", choices=GROUPS)
    parser.add_argument("--repeat", type=int, help="samples of each resume: 5, or 1 if quick")
    parser.add_argument("--quick", action="store_true", help="use small sizes")
    parser.add_argument("--tree", type=Path, help="the checkout of Salvor to measure")
    parser.add_argument("--keep", type=Path, help="keep parked SQLite runs here, and reuse them")
    args = parser.parse_args()
    if args.repeat is not None and args.repeat < 1:
        parser.error("--repeat must be at least 1")
    if args.tree and not (args.tree / "salvor_core").is_dir():
        parser.error(f"{args.tree} is not a checkout of Salvor")
    tree = (args.tree or HERE.parent).resolve()
    enter_venv(tree)
    inherited = [] if args.tree else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [*(os.path.abspath(path) for path in inherited if path), str(tree)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The peers' bytecode is compiled too.
    chosen = [row for row in rows(args.quick) if row.group in (args.only or GROUPS)]
    cases = list(dict.fromkeys(case for row in chosen for case in (row.ours, row.peer) if case))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (kept := args.keep or scratch).mkdir(parents=True, exist_ok=True)
        needs_server = any(case.postgres for case in cases)
        server = stack.enter_context(postgres_server()) if needs_server else None
        repeat = args.repeat or (1 if args.quick else 5)
        samples = measure(cases, Stores(scratch, kept, server), repeat)
    print(table(chosen, samples))
    sys.exit(len(samples) < len(cases))


if __name__ == "__main__":
    main()
