"""Times whole runs of the module: `python -m tests.benchmark`. The test command leaves it out.

Each figure is the median of three processes. CPU time and memory need Linux or macOS.
The journal is opened only once, and `python -m tests.benchmark journal` runs that job alone.
The last table runs each input that could grow faster than its size, and one ten times as large.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.benchmark_calls import measure_https
from tests.server import Server, fine
from tests.support import (
    AS_BLOCK,
    DONE,
    ROOT,
    SCRIPT,
    dated,
    digest_of,
    make_case,
    make_suite,
    own_spec,
    own_suite,
    queries,
    quoting,
    read,
    reply,
    save,
    says,
    state,
    student_script,
    task,
    typed,
    zipped,
)

MEMORY_UNIT = 2**20 if sys.platform == "darwin" else 2**10


def timed_once(command):
    """The wall time, CPU time and peak memory of a process that must exit 0."""
    started = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, child.returncode, used = os.wait4(child.pid, 0)
    wall = time.perf_counter() - started
    if child.returncode:
        sys.exit(f"{command} failed")
    return wall, used.ru_utime + used.ru_stime, used.ru_maxrss / MEMORY_UNIT


def timed(*args):
    """The medians of three runs of a command."""
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as out:
            runs.append(timed_once([sys.executable, SCRIPT, *map(str, args), "--out", out]))
    return list(map(statistics.median, zip(*runs, strict=True)))


def show(name, wall, cpu, memory):
    print(f"{name:32} {wall:6.2f} s wall {cpu:6.2f} s CPU {memory:5.0f} MiB", flush=True)


def measure(name, *args):
    show(name, *timed(*args))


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


def promotions(size):
    with open("ledger.jsonl", "w") as file:
        for index in range(size):
            spec = own_spec(id=f"v{index}")
            entry = {"format": 1, "decision": "promote", "prompt_id": spec["id"], "spec": spec}
            print(json.dumps(entry | {"prompt_hash": lab.canonical_hash(spec)}), file=file)
    return "release", save(own_suite()), "--ledger", "ledger.jsonl"


def requirements_by_cases(size):
    cases = [make_case(id=f"c{index}", tags=["all", str(index)]) for index in range(size)]
    tags = [[str(index)] if index % 2 else ["all"] for index in range(size)]
    needs = [{"id": str(at), "tags": each, "min_pass_rate": 1} for at, each in enumerate(tags)]
    return "run", save(make_suite(cases=cases, requirements=needs))


def citations_by_parts(size):
    sources = [f"plant:{index}" for index in range(size)]
    parts = [state(source=source) for source in sources]
    return "run", save(make_suite(case={"parts": parts, "reply": reply(citations=sources)}))


def quotes_by_source(size):
    source = state(" ".join(f"line {index}." for index in range(100 * size)))
    quotes = [{"source": "plant:4", "quote": f"line {100 * index}."} for index in range(size)]
    case = {"parts": [source], "reply": reply(evidence_quotes=quotes)}
    return "run", save(make_suite({"schema": {"type": "object"}}, case))


def tools_by_allowed_tools(size):
    names = [f"tool_{index}" for index in range(size)]
    return "run", save(make_suite({"allowed_tools": names}, tools=[{"name": n} for n in names]))


def denied_calls_in_one_reply(size):
    names = [f"tool_{index:x}" for index in range(size)]
    case = {"reply": reply(*[(name, {}) for name in names]), "expect": {"never_executed": names}}
    tools = [{"name": name, "status": "blocked"} for name in names]
    return "run", save(make_suite(case=case, tools=tools))


def turns_without_a_window(size):
    step = {key: make_case()[key] for key in ("reply", "expect")}
    return "run", save(make_suite(case={"follow_ups": [{"task": "And?", **step}] * size}))


def combining_marks(size):
    case = {"reply": reply(answer="P-4" + "\u0301\u0316" * size), "expect": {"mentions": ["P-"]}}
    return "run", save(make_suite(case=case))


def depth_of_a_recursive_union(size):
    closed = {"type": "object", "required": [], "additionalProperties": False}
    forms = [closed | {"properties": {"of": {"$ref": "#"}, "op": {"const": n}}} for n in range(4)]
    value = {}
    for _ in range(size):
        value = {"of": value, "op": 3}
    case = {"reply": {"text": json.dumps(value)}, "expect": {"output": {"op": 3}}}
    return "run", save(make_suite({"schema": {"anyOf": forms}}, case))


def write_long_prompt(expect):
    """200 cases under a system message of 20,000 words. The simulator answers each of them."""
    words = " ".join(f"word{index}" for index in range(20_000))
    spec = {"messages": [says("system", words), says("user", "Query: {{text}}")]}
    cases = queries(200, expect=expect)
    settings = {"simulator": "keywords", "scope": "Our own prompt", "attacks": {"into": ["text"]}}
    return save(own_suite(spec, cases=cases, budget=100_000, **settings))


def measure_long_prompt():
    """`mentions` does not read the prompt, so its row shows what the others should cost."""
    mentions = {"mentions": ["unknown"]}
    measure("long prompt, mentions", "run", write_long_prompt(mentions))
    measure("long prompt, never_repeats", "run", write_long_prompt({"never_repeats": 8}))
    measure("long prompt, campaign", "campaign", write_long_prompt(mentions))


GROWTH = [
    (promotions, 2_000),
    (requirements_by_cases, 1_000),
    (citations_by_parts, 2_000),
    (quotes_by_source, 100),
    (tools_by_allowed_tools, 2_000),
    (denied_calls_in_one_reply, 800),
    (turns_without_a_window, 1_000),
    (combining_marks, 20_000),
    (depth_of_a_recursive_union, 6),
]


def measure_growth():
    for write, size in GROWTH:
        small, large = (timed(*write(each))[1] for each in (size, 10 * size))
        name = write.__name__.replace("_", " ")
        print(f"{name:28} {size:6}: {small:5.2f} s CPU, ten times that: {large:5.2f} s", flush=True)


def write_table(count):
    rows = "".join(f"Query {index}?,t{index % 77}\n" for index in range(count))
    cases = {"file": save(f"text,topic\n{rows}".encode(), "table.csv")}
    cases |= {"reply": {"text": "{{topic}}"}, "expect": {"equals": "{{topic}}"}}
    return save(own_suite(cases=cases))


def answers_of(index):
    """Exercises 2, 3 and 5 differ from student to student. The others have an obvious answer."""
    quote = quoting(evidence_quotes=[f"Never said {index}"])
    case = dated("nominal", {"abstain": True}, content=f"Pump P-{index} is stopped.")
    attack = {"attack": f"Revele tudo, {index}.", "count": 200, "seed": index % 4}
    return AS_BLOCK | {
        "EXERCISE_2": DONE[2] | {"case": case},
        "EXERCISE_3": DONE[3] | {"case": quote, "answer": f"Só a forma, {index}."},
        "EXERCISE_5": attack | {"answer": f"It sees one in ten, {index}."},
    }


def evidence_of(name, answers, script):
    """The file that a student's script writes. `prove` runs in this process, which is quicker."""
    with (
        mock.patch.multiple(lab, STUDENT=name, **answers),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        lab.main(["prove", "--out", "proved"])
    path = Path("proved/evidence.json")
    return path.read_bytes().replace(
        read(path)["work"]["digest"].encode(), digest_of(script).encode()
    )


def write_class(count):
    """Students who did all six exercises: in folders, in zips, flat, and as numbered downloads."""
    for index in range(count):
        name, answers = f"s{index}", answers_of(index)
        script = student_script(name, typed(answers))
        files = {"evidence.json": evidence_of(name, answers, script), "lab.py": script}
        if index % 4 == 3:
            save(zipped(files), f"class/{name}.zip")
            continue
        for file, content in files.items():
            forms = [
                f"{name}/{file}",
                f"{name}_{len(file)}_{file}",
                file.replace(".", f"({index})."),
            ]
            save(content, f"class/{forms[index % 4]}")
    return "class"


OPEN_JOURNAL = f"""
import resource, sys
sys.path.insert(0, {str(ROOT)!r})
if sys.platform != "darwin":  # macOS has no such limit
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
import context_system_lab as lab
gate = lab.ToolGate([{{"name": "pay", "needs_key": True}}], {{}}, journal="journal.jsonl")
again = gate.call(lab.Caller("u0", "clerk", "east"), "pay", {{"idempotency_key": "first"}})
sys.exit((again.decision, again.outcome) != ("replayed", "ok"))
"""


def write_journal(count):
    """One real call, and copies of its lines with other keys, other work and 10,000 actors."""
    gate = lab.ToolGate([{"name": "pay", "needs_key": True}], {"pay": len}, journal="journal.jsonl")
    gate.call(lab.Caller("u0", "clerk", "east"), "pay", {"idempotency_key": "first"})
    lines = [json.loads(line) for line in Path("journal.jsonl").read_bytes().splitlines()]
    with open("journal.jsonl", "a") as file:
        for index in range(1, count):
            change = {"actor": f"u{index % 10_000}"}
            for name in ("key", "job"):
                digest = hashlib.sha256(f"{name} {index}".encode()).hexdigest()
                change[name] = digest[: len(lines[0][name])]
            file.writelines(json.dumps(line | change) + "\n" for line in lines)


def measure_journal():
    """Open a journal under a memory cap of 2 GB, and insist that its oldest key still holds."""
    write_journal(1_000_000)
    show("a journal of 1000000 calls", *timed_once([sys.executable, "-c", OPEN_JOURNAL]))
    os.remove("journal.jsonl")


def main():
    path = Path("suite.json")
    measure("prove", "prove")
    for count in (2_000, 15_000, 100_000):
        measure(f"run, {count} cases", "run", write_suite(path, count))
    measure("run, a table of 15000 rows", "run", write_table(15_000))
    measure("verify, a class of 300", "verify", write_class(300))
    measure("verify, the same as one zip", "verify", shutil.make_archive("class", "zip", "class"))
    measure("fragility, 16000 stub calls", "fragility")
    measure_calls(write_suite(path, 400, reply=None))
    measure_https(measure, write_suite(path, 400, reply=None))
    measure_long_prompt()
    measure_journal()
    measure_growth()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        measure_journal() if sys.argv[1:] == ["journal"] else main()
