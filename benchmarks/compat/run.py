"""Times the drop-in classes beside their originals: `python benchmarks/compat/run.py sb3 mpcrl`."""

import gc
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from case import Case

TURNS, TURN_SECONDS = 15, 0.06


def turn(call: Callable[[], object]) -> float:
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < TURN_SECONDS:
        call()
        count += 1
    return elapsed / count


def row(library: str, case: Case) -> str:
    """The two take turns, so that drift and neighbours touch both alike."""
    calls = [call for call in (case.ours, case.original) if call]
    for call in calls * 2:  # compiles, and maps the files
        turn(call)
    gc.collect()
    turns = [[turn(call) for call in calls] for _ in range(TURNS)]
    times = [f"{statistics.median(column) * 1e6:,.0f}" for column in zip(*turns, strict=True)]
    if case.original:
        ratio = statistics.median(ours / original for ours, original in turns)
        verdict = [f"{ratio:.2f}"]
    else:
        verdict = ["", ""]
    return "| " + " | ".join([f"{library} `{case.name}`", case.workload, *times, *verdict]) + " |"


def main() -> None:
    build = Path(__file__).parents[2] / "build"
    build.mkdir(exist_ok=True)
    sys.path.append(str(Path(__file__).parents[1]))  # for `data`, the recorded Atari play
    for library in sys.argv[1:]:
        with tempfile.TemporaryDirectory(dir=build) as folder:
            for case in importlib.import_module(f"{library}_rounds").cases(Path(folder)):
                print(row(library, case), flush=True)
            del case
            gc.collect()  # closes the stores while their folder is there


if __name__ == "__main__":
    main()
