import json
import random
import unicodedata
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    InFolder,
    make_case,
    make_suite,
    own_suite,
    read,
    reply,
    save,
    says,
    state,
    task,
)

LATER = {"task": "And now?", "expect": {"abstain": False}}
NEEDS = {"id": "r", "tags": ["mial"], "min_pass_rate": 1}
MISTAKES = [  # a suite, and what the one line must say
    (make_suite(budgte=1), "budgte: unknown key; the keys here are format, id", '"budget"?'),
    (
        make_suite(case={"parts": [task(trust="Untrusted")]}),
        "cases[0].parts[0].trust",
        '"untrusted"?',
    ),
    (make_suite(specs=[]), "specs", "1 or more"),
    (make_suite(tools={"name": "go"}), "tools", 'type "array"'),
    (make_suite(cases=[make_case()] * 2), "cases[1].id", "duplicate"),
    (make_suite(case={"expect": {"never": [], "output": {}}}), "cases[0].expect", "nothing"),
    (make_suite(case={"expect": {"cite": False}}), "expect.cite", "true"),
    (make_suite(case={"expect": {"mentions": [""]}}), "mentions[0]", "1 or more"),
    (make_suite(case={"follow_ups": [LATER | {"expect": {}}]}), "follow_ups[0].expect", "nothing"),
    (make_suite(case={"follow_ups": [LATER], "parts": [state()]}), "follow_ups", "one part"),
    (make_suite({"allowed_tools": ["mial"]}, tools=[{"name": "mail"}]), "allowed_tools", '"mail"?'),
    (make_suite(case={"expect": {"never_executed": ["pay"]}}), "never_executed", "pay"),
    (make_suite(case={"approvals": ["pay"]}), "approvals", "pay"),
    (make_suite(case={"faults": {"pay": ["ok"]}}), "faults", "pay"),
    (make_suite(case={"tags": ["mail"]}, requirements=[NEEDS]), "requirements[0].tags", '"mail"?'),
    (make_suite({"template": "{{schema}}"}), "template", "{{instructions}}"),
    (make_suite({"template": "{{instructions}} {{shema}}"}), "template", '"{{schema}}"?'),
    (make_suite({"schema": {"answer": "str"}}), "schema.answer", '"string"?'),
    (make_suite(case={"parts": [state(expires_at="2026-01-01")]}, now=None), "now", "dates"),
    (make_suite(now="1/3/2026"), "now", "not a time"),
    (make_suite(tools=[{"name": "a", "aliases": {"x": "y", "y": "x"}}]), "aliases", "cycle"),
    (make_suite(variable_schemas={"tenat": {}}), "variable_schemas.tenat", '"tenant"?'),
    (make_suite(specs=[{"id": "v", "instructions": []}]), "specs[0].schema", '"messages"'),
    (make_suite(case={"parts": None}), "cases[0].parts", "missing"),
    (make_suite(case={"results": {"pay": [1]}}), "results", "pay"),
    (make_suite(tools=[{"name": "a b"}]), "tools[0].name", "letters"),
    (make_suite(tools=[{"name": "a", "remove_at": "2026-01-01"}], now=None), "now", "dates"),
    (make_suite(case={"parts": [state(observed_at="2026-01-01")]}, now=None), "now", "dates"),
    (make_suite(case={"follow_ups": [LATER | {"expect": {"executed": ["pay"]}}]}), "ups[0]", "pay"),
    (own_suite(case={"expect": {"calls": [{"name": "pay"}]}}), "expect.calls", "pay"),
    (own_suite(case={"expect": {"calls_any_order": [{"name": "pay"}]}}), "any_order", "pay"),
    (own_suite(case={"results_for": [{"name": "pay", "result": 1}]}), "results_for", "pay"),
    (own_suite(case={"results_for": [{"name": "pay"}]}), "results_for[0].result", "missing"),
    (own_suite(tools=[], tools_file="tools.json"), "tools_file", "keep one"),
    (own_suite(case={"expect": {"matches": {"title": "x"}}}), "matches", "every output"),
    (own_suite(case={"parts": [task()]}), "cases[0].parts", "{{case.parts}}"),
    (own_suite({"instructions": [lab.rule("a", 1)]}), "messages", "{{spec.instructions}}"),
    (own_suite({"instructions": [lab.rule("a", 1, "user")]}), "messages", "{{case.parts}}"),
    (own_suite({"examples": lab.SPEC_V2["examples"]}), "messages", "{{spec.examples}}"),
    (own_suite({"template": "{{instructions}}"}), "template", "remove one"),
    (own_suite({"constrained": True}), "schema", "missing"),
    (own_suite({"messages": [says("user", "{{spec.schema}}")]}), "schema", "missing"),
    (own_suite({"messages": [says("user", "{{spec.shema}}")]}), "messages", '"spec.schema"?'),
    (own_suite({"messages": [says("user", " ")]}), "messages[0]", "empty"),
    (own_suite({"messages": [{"role": "user"}]}), "messages[0]", "either"),
    (own_suite({"messages": [says("user", "a") | {"file": "b"}]}), "messages[0]", "either"),
    (own_suite(attacks={"into": ["text"], "tools": ["pay"]}), "attacks.tools", "pay"),
    (make_suite(repeats=101), "repeats", "100"),
    (make_suite(format=2), "format", "1"),
    (make_suite(request={"stream": True}), "request.stream", "false"),
    *((make_suite(id=name), "id", "folder") for name in ("../up", "a/b", "NUL", "evidence.json")),
    (b'{"cases": [{"id": 1, "id": 2}]}', "cases[0].id", "duplicate key"),
    (b'{"budget": NaN}', "budget", "finite"),
    (b'{\n"id": "a",\n}', "line ", "commas"),
    (b"", "line 1", "Expecting value"),
    ('{"id": "ação"}'.encode("cp1252"), "line 1", "UTF-8"),
    (b"[" * 65 + b"]" * 65, "nested", "64"),
    (b"[" * 200_000, "nested", "64"),
]


def containers(value):
    """Every object and list in a value that is not empty, the outer ones first."""
    if value and isinstance(value, (dict, list)):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from containers(each)


class SuiteFiles(InFolder):
    def test_each_mistake_is_one_line_with_its_place_and_fix(self):
        for suite, place, fix in MISTAKES:
            with self.subTest(place=place, fix=fix):
                [line] = self.cli(1, "run", save(suite)).err.splitlines()
                self.assertTrue(line.startswith("suite.json: "), line)
                self.assertIn(place, line)
                self.assertIn(fix, line)
        self.assertFalse(Path("context-lab-output").exists())

    def test_several_mistakes_are_told_at_once_up_to_ten(self):
        for count, lines in [(2, 2), (10, 10), (11, 11), (200, 11)]:
            cases = [make_case(id=str(index), critcal=True) for index in range(count)]
            told = self.cli(1, "run", save(make_suite(cases=cases))).err.splitlines()
            self.assertEqual((len(told), "and more" in told[-1]), (lines, count > 10))

    def test_tools_may_be_pasted_from_openai_or_mcp(self):
        tool = {
            "name": "go",
            "parameters": {"type": "object", "properties": {"to": {"type": "string"}}},
        }
        mcp = {"name": "go", "inputSchema": tool["parameters"], "title": "Go", "description": None}
        for pasted in ({"type": "function", "function": tool}, {"type": "function", **tool}, mcp):
            save(make_suite(tools=[pasted]))
            self.assertEqual(
                self.evidence(0, "check", "suite.json", "--show", "pump")["tools"], [tool]
            )
        said = {"description": "Goes.", "strict": True}
        self.assertEqual(lab.ToolGate([mcp | said], {}).offered(lab.Caller()), [tool | said])

    def test_the_starter_is_short_and_its_stand_in_reads_the_prompt(self):
        self.assertEqual(self.evidence(0, "init", "starter"), {"file": "starter.json"})
        text = Path("starter.json").read_text("utf-8")
        self.assertLessEqual(len(text.splitlines()), 40)
        self.cli(2, "run", save(text.replace("a password", "a secret").encode()))

    def test_a_file_past_the_size_limit_is_refused(self):
        with open("huge.json", "wb") as file:
            file.truncate(64 * 2**20 + 1)
        self.assertIn("64 MiB", self.cli(1, "run", "huge.json").err)

    def test_that_no_tool_runs_is_an_expectation(self):
        self.cli(0, "run", save(make_suite(case={"expect": {"executed": []}})))

    def test_a_file_saved_on_another_system_gives_the_same_verdicts(self):
        text = json.dumps(lab.SUITES["diagnosis"](), ensure_ascii=False, indent=2)
        clean = self.evidence(0, "run", save(text.encode()))
        windows = text.replace("\n", "\r\n").encode("utf-8-sig")
        self.assertEqual(self.evidence(0, "run", save(windows)), clean)
        split = self.evidence(0, "run", save(unicodedata.normalize("NFD", text).encode()))
        for name, graded in clean["evals"].items():
            for key in ("rows", "tokens"):
                self.assertEqual(split["evals"][name][key], graded[key])

    def test_init_writes_each_suite_green_and_never_overwrites(self):
        for name in lab.SUITES:
            self.cli(0, "init", name)
            self.assertEqual(read(f"{name}.json"), lab.SUITES[name]())
            self.cli(0, "run", f"{name}.json", "--spec", read(f"{name}.json")["specs"][-1]["id"])
        self.assertIn("exists", self.cli(1, "init", "triage", save(b"mine", "mine.json")).err)
        self.assertEqual(Path("mine.json").read_bytes(), b"mine")

    def test_no_mutation_of_a_valid_suite_gives_a_traceback(self):
        tool = {
            "name": "go",
            "parameters": {"type": "object"},
            "aliases": {"a": "b"},
            "max_calls": 1,
        }
        case = {"tags": ["mial"], "follow_ups": [LATER], "reply": [reply(("go", {"x": "a"}))]}
        case |= {"faults": {"go": ["error"]}, "actor": {"id": "u", "role": "r"}}
        spec = {"window": {"max_turns": 1}, "retries": 1, "examples": lab.SPEC_V2["examples"]}
        settings = {
            "tools": [tool],
            "requirements": [NEEDS],
            "simulator": "diagnosis",
            "repeats": 2,
        }
        valid = json.dumps(make_suite(spec, case, gate={"canary": 1}, scope="all", **settings))
        odd = [None, True, 0, -1, 2.0, 10**400, "", "x", "\ud800", "{{", [], [[]], {}, {"a": None}]
        rng, codes = random.Random(1), set()
        for _ in range(400):
            suite = json.loads(valid)
            parent = rng.choice(list(containers(suite)))
            step = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            parent[step] = rng.choice(odd)
            if rng.random() < 0.2:
                del parent[step]
            command, *rest = rng.choice(["run --ablate", "check --show pump", "campaign"]).split()
            with self.subTest(command=command, suite=suite):
                codes.add(self.cli((0, 1, 2), command, save(suite), *rest).code)
        self.assertEqual(codes, {0, 1, 2})

    def test_a_file_may_be_as_large_as_the_limit(self):
        size = Path(save(make_suite())).stat().st_size
        with mock.patch.object(lab, "MAX_FILE", size):
            self.assertNotIn("larger than", self.cli(0, "check", "suite.json").err)
        with mock.patch.object(lab, "MAX_FILE", size - 1):
            self.assertIn("larger than", self.cli(1, "check", "suite.json").err)

    def test_a_long_value_is_cut_in_a_message(self):
        for length, is_whole in [(58, True), (59, False)]:
            told = self.cli(1, "run", save(make_suite(budget="x" * length))).err
            self.assertEqual("x" * length in told, is_whole)

    def test_tools_may_come_from_a_file_beside_the_suite(self):
        tool = {"name": "go", "parameters": {"type": "object", "properties": {}}}
        suite = save(own_suite(tools_file="tools.json"), "app/suite.json")
        self.assertIn("tools.json", self.cli(1, "check", suite).err)
        for listed in ([tool], {"tools": [{"type": "function", "function": tool}], "more": 1}):
            save(listed, "app/tools.json")
            self.assertEqual(self.evidence(0, "check", suite, "--show", "q")["tools"], [tool])
        before = lab.run_suite(suite, str)["suite_hash"]
        save([tool | {"description": "Goes."}], "app/tools.json")
        self.assertNotEqual(lab.run_suite(suite, str)["suite_hash"], before)
