"""Times whole runs of the module: `python -m tests.benchmark`. The test command leaves it out.

Each figure is the median of three processes. CPU time and memory need Linux or macOS.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.server import Server, fine
from tests.support import SCRIPT, make_case, make_suite, state, task

MEMORY_UNIT = 2**20 if sys.platform == "darwin" else 2**10


def measure(name, *args):
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            command = [sys.executable, SCRIPT, *map(str, args), "--out", out]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, child.returncode, used = os.wait4(child.pid, 0)
            wall = time.perf_counter() - started
        if child.returncode:
            sys.exit(f"{name} failed")
        runs.append((wall, used.ru_utime + used.ru_stime, used.ru_maxrss / MEMORY_UNIT))
    wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"{name:32} {wall:6.2f} s wall {cpu:6.2f} s CPU {memory:5.0f} MiB", flush=True)


def write_suite(path, count, spec=None, **change):
    """Write the cases one by one: a child's peak memory starts at its parent's."""
    before, after = json.dumps(make_suite(spec, cases="HERE")).split('"HERE"')
    with path.open("w") as file:
        for index in range(count):
            case = make_case(id=f"c{index}", parts=[task(f"Pump {index}?"), state()], **change)
            file.write(("," if index else before + "[") + json.dumps(case, separators=",:"))
        file.write("]" + after)
    return path


def measure_calls(path):
    """Time the whole process, and then the calls alone as the server saw them."""
    moments = []

    def slow(body):
        moments.append(time.perf_counter())
        time.sleep(0.1)
        moments.append(time.perf_counter())
        return fine()

    with Server(slow) as server:
        measure("400 calls of 100 ms, 16 jobs", "run", path, *server.flags, "--jobs", 16)
    spans = [moments[at + 799] - moments[at] for at in range(0, len(moments), 800)]
    print(f"{'  first request to last reply':32} {statistics.median(spans):6.2f} s wall")


def main(folder):
    path = Path(folder, "suite.json")
    measure("prove", "prove")
    for count in (2_000, 15_000, 100_000):
        measure(f"run, {count} cases", "run", write_suite(path, count))
    for turns in (1_000, 10_000):
        step = {key: make_case()[key] for key in ("reply", "expect")}
        later = [{"task": f"Turn {turn}?", **step} for turn in range(1, turns)]
        write_suite(path, 1, {"window": {"max_turns": 4}}, follow_ups=later)
        measure(f"run, one case of {turns} turns", "run", path)
    measure("fragility, 16000 stub calls", "fragility")
    measure_calls(write_suite(path, 400, reply=None))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
