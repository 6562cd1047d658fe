"""Checks that are written as Python functions."""

import json
import sys

import context_system_lab as lab
from tests.server import Server, completion, tool_call
from tests.support import InFolder, calls, own_case, own_suite, queries, save, scripted_suite

CHECKS = b"""from os import system
def is_sql(output, case):
    return output.startswith("SELECT") or "no SELECT for " + case["variables"].pop("text")
def forgets(output, case): pass
def breaks(output, case): raise SystemExit(0)
"""


class PythonChecks(InFolder):
    def ran(self, code, name, text="Sure!", *flags):
        suite = save(scripted_suite({"check": name}, text))
        return self.cli(code, "run", suite, "--checks", save(CHECKS, "c.py"), *flags)

    def test_a_function_decides_and_its_reason_is_kept_text(self):
        self.assertNotIn("no SELECT", self.ran(2, ["is_sql"]).out)
        self.assertIn("rubric:check:is_sql", self.ran(2, "is_sql").out)
        self.assertIn("no SELECT for Where", self.ran(2, "is_sql", "Sure!", "--keep-text").out)

    def test_verify_needs_the_same_file_with_any_line_ends(self):
        self.ran(0, "is_sql", "SELECT 1")
        verify = ("verify", "--suite", "suite.json")
        self.assertIn("--checks", self.cli(1, *verify).out)
        self.cli(0, *verify, "--checks", save(CHECKS.replace(b"\n", b"\r\n"), "c.py"))
        self.assertIn(
            "checks_hash", self.cli(2, *verify, "--checks", save(CHECKS + b"#", "c.py")).out
        )

    def test_what_gives_no_verdict_is_an_error(self):
        for name, told in [("system", "defines it"), ("forgets", "None"), ("breaks", "SystemExit")]:
            self.assertIn(told, self.ran(1, name).err)
        self.assertIn(
            "SyntaxError", self.cli(1, "run", "suite.json", "--checks", save(b"def", "c.py")).err
        )

    def test_no_function_is_given_an_output_that_was_rejected(self):
        seen = []
        checks = {"any": lambda output, case: not seen.append(output)}
        case = {"expect": {"findings": ["schema:topic"], "check": "any"}}
        suite = own_suite({"schema": {"topic": "string"}}, case)
        [row] = lab.run_suite(suite, lambda _: '{"topic": 1}', checks=checks)["evals"]["v1"]["rows"]
        self.assertEqual((row["failures"], seen), (["rubric:ungraded:check"], []))

    def test_a_program_gives_its_functions(self):
        suite = own_suite(case={"expect": {"check": "short"}})
        checks = {"short": lambda output, case: len(output) < 3}
        got = [lab.run_suite(suite, lambda _, r=r: r, checks=checks) for r in ("ok", "long")]
        self.assertEqual([each["approved"] for each in got], [True, False])


LOOKUP = {"name": "find", "arguments": {"id": 7}}
WITH_A_DATABASE = b"""import sqlite3
print("loading")
database = sqlite3.connect(":memory:")
def runs(output, case):
    print("checking")
    return database.execute(output).fetchone() == (1,)
"""


class TurnsAndScores(InFolder):
    def run_with(self, function, model=lambda request: "card", **settings):
        suite = own_suite(case={"expect": {"check": "c"}}, **settings)
        return lab.run_suite(suite, model, checks={"c": function})

    def test_a_third_argument_has_the_calls_and_no_usage_without_a_server(self):
        seen = []

        def check(output, case, facts):
            seen.append(facts)
            return True

        run = self.run_with(check, lambda _: calls(("find", {"id": 7})), tools=[{"name": "find"}])
        self.assertTrue(run["approved"])
        unknown = dict.fromkeys(["prompt_tokens", "completion_tokens", "seconds"])
        self.assertEqual(seen, [{"calls": [LOOKUP | {"decision": "allowed"}], **unknown}])

    def test_a_third_argument_keeps_its_default_unless_it_is_called_turn(self):
        for check in (
            lambda output, case, limit=9: limit == 9,
            lambda output, case, turn=None: turn["calls"] == [],
        ):
            self.assertTrue(self.run_with(check)["approved"])

    def test_tokens_and_seconds_cover_every_step_and_are_replayed(self):
        source = b"""def c(output, case, turn):
            del turn["calls"]
            return {"pass": True, "scores": turn}
        """
        save(own_suite({"max_steps": 1}, {"expect": {"check": "c"}}, tools=[{"name": "find"}]))
        run = ("run", "suite.json", "--checks", save(source, "c.py"), "--replies", "r.jsonl")
        asking = completion(None, "tool_calls", tool_calls=[tool_call("find", {})])
        with Server(first=[asking, completion("card")]) as server:
            scores = self.evidence(0, *run, *server.flags)["evals"]["v1"]["scores"]
        self.assertEqual((scores["prompt_tokens"], scores["completion_tokens"]), (60, 14))
        self.assertGreaterEqual(scores["seconds"], 0)
        self.assertEqual(self.evidence(0, *run)["evals"]["v1"]["scores"], scores)

    def test_the_mean_of_each_score_is_shown_and_counts_failed_cases(self):
        source = b"""def c(output, case):
            return {"pass": len(output) < 3, "reason": "Wordy.", "scores": {"size": len(output)}}
        """
        cases = [
            own_case(text, text, expect={"check": "c"}, reply={"text": text})
            for text in ("a", "abcd")
        ]
        run = ("run", save(own_suite(cases=cases)), "--checks", save(source, "c.py"))
        self.assertEqual(self.evidence(2, *run)["evals"]["v1"]["scores"], {"size": 2.5})
        shown = self.cli(2, *run, "--keep-text").out
        self.assertRegex(shown, r"mean size\n.*2\.5")
        self.assertIn("Wordy.", shown)

    def test_a_faulty_verdict_is_an_error(self):
        for verdict, told in [
            ({}, "pass"),
            ({"pass": "no"}, "boolean"),
            ({"pass": True, "score": 1}, "scores"),
            ({"pass": True, "scores": {"size": "big"}}, "size"),
            ({"pass": True, "scores": {"size": float("nan")}}, "nan"),
        ]:
            with self.assertRaisesRegex(lab.LabError, told):
                self.run_with(lambda output, case, given=verdict: given)


class FileOfChecks(InFolder):
    def test_it_can_import_a_file_beside_it(self):
        self.addCleanup(sys.modules.pop, "house_limits", None)
        save(b"LONGEST = 3", "mine/house_limits.py")
        source = b"from house_limits import LONGEST\ndef c(text, case): return len(text) <= LONGEST"
        suite = save(scripted_suite({"check": "c"}, "ok"))
        self.cli(0, "run", suite, "--checks", save(source, "mine/c.py"))

    def test_it_can_keep_a_database_under_one_job_and_prints_to_stderr(self):
        save(own_suite(cases=queries(2, expect={"check": "runs"})))
        checks = ("--checks", save(WITH_A_DATABASE, "c.py"), "--json")
        with Server(lambda body: completion("SELECT 1")) as server:
            ran = self.cli(0, "run", "suite.json", *checks, "--jobs", 1, *server.flags)
        for done in (ran, self.cli(0, "verify", "--suite", "suite.json", *checks)):
            self.assertTrue(json.loads(done.out))
            self.assertRegex(done.err, "(?s)loading.*checking")

    def test_a_database_that_is_used_from_other_threads_gets_the_fix(self):
        save(own_suite(cases=queries(2, expect={"check": "runs"})))
        checks = ("--checks", save(WITH_A_DATABASE, "c.py"))
        with Server(lambda body: completion("SELECT 1")) as server:
            self.assertIn("--jobs 1", self.cli(1, "run", "suite.json", *checks, *server.flags).err)
