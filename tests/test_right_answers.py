"""Saying what a right answer is: Python checks, cases to look at, several answers, numbers."""

import json
from pathlib import Path

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import InFolder, own_case, own_row, own_spec, own_suite, save, says

CHECKS = b"""from os import system
def is_sql(output, case):
    return output.startswith("SELECT") or "no SELECT for " + case["variables"].pop("text")
def forgets(output, case): pass
def breaks(output, case): raise SystemExit(0)
"""


def scripted(expect, text):
    return own_suite(case={"expect": expect, "reply": {"text": text}})


class PythonChecks(InFolder):
    def ran(self, code, name, text="Sure!", *flags):
        suite = save(scripted({"check": name}, text))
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

    def test_a_program_gives_its_functions(self):
        suite = own_suite(case={"expect": {"check": "short"}})
        checks = {"short": lambda output, case: len(output) < 3}
        got = [lab.run_suite(suite, lambda _, r=r: r, checks=checks) for r in ("ok", "long")]
        self.assertEqual([each["approved"] for each in got], [True, False])


class Answers(InFolder):
    def test_cases_to_look_at_are_shown_and_count_in_no_rate(self):
        look = own_case("look", "Hello?", expect="look", reply={"text": "Bonjour"})
        alone = self.cli(2, "run", save(own_suite(cases=[look])), "--keep-text")
        self.assertRegex(alone.out, r"(?s)not tested \(model\).*Hello\? +Bonjour")
        for answer, code in (("card", 0), ("pin", 2)):
            both = own_suite(
                cases=[look, own_case(reply={"text": answer})], gate={"pass_rate": 0.5}
            )
            self.assertEqual(self.evidence(code, "run", save(both))["evals"]["v1"]["total"], 1)

    def test_a_bad_reply_fails_only_a_turn_that_has_a_check(self):
        def model(request):
            return "card" if "And now?" in request.question else lab.Reply("Bon", "length")

        later = [{"task": "And now?", "expect": {"equals": "card"}}]
        looked = own_row(model, case={"expect": "look", "follow_ups": later})
        self.assertEqual((looked["passed"], looked["findings"]), (True, ["output_truncated"]))
        checked = own_row(model, case={"follow_ups": later})
        self.assertEqual(checked["failures"], ["output_truncated"])

    def test_a_critical_case_needs_a_check(self):
        look = own_case("look", expect="look", reply={"text": "Hi"}, critical=True)
        suite = save(own_suite(cases=[look, own_case(reply={"text": "card"})]))
        self.assertIn("critical cases", self.cli(2, "run", suite).out)

    def test_a_table_may_be_looked_at_and_releases_nothing(self):
        suite = own_suite(cases={"file": save(b"text\nHi\n", "t.csv"), "expect": "look"})
        with Server(lambda body: completion("Hello")) as server:
            got = self.evidence(2, "release", save(suite), "v1", *server.flags)
            self.cli(1, "fragility", "suite.json", *server.flags)
        self.assertEqual(got["untested"], ["model"])

    def test_a_number_in_any_spelling_and_a_text_as_it_is(self):
        for wanted, right, wrong in [
            (18, ["18.00", "+18", "1.8e1", "18,0"], ["18.5", "-18", "18 or 19", "eighteen"]),
            (1500, ["1,500", "1.500,00"], ["1.500"]),
            (1, ["1.0"], ["true"]),
            ("01310", ["01310"], ["1310"]),
        ]:
            for expect in ({"equals": wanted}, {"one_of": ["other", wanted]}):
                passed = [
                    own_row(text, case={"expect": expect})["passed"] for text in right + wrong
                ]
                self.assertEqual(passed, [True] * len(right) + [False] * len(wrong), wanted)

    def test_a_json_tables_number_is_a_number(self):
        table = {"file": save(b'{"text": "Sum?", "n": 18}', "t.jsonl"), "reply": {"text": "18.0"}}
        self.cli(0, "run", save(own_suite(cases=table | {"expect": {"equals": "{{n}}"}})))

    def test_each_sentence_for_the_judge_must_hold(self):
        def answer(body):
            verdict = {
                "reason": "So it seems.",
                "pass": "rude" not in body["messages"][0]["content"],
            }
            return completion(json.dumps(verdict))

        with Server(answer) as server:
            self.cli(0, "run", save(scripted({"judge": ["kind", "short"]}, "Hi")), *server.flags)
            suite = save(scripted({"judge": ["kind", "rude"]}, "Hi"))
            self.assertRegex(self.cli(2, "run", suite, *server.flags).out, 'missed: +"rude"\n')

    def test_a_failure_names_its_item_and_no_file_holds_it(self):
        out = self.cli(2, "run", save(scripted({"mentions": ["refund", "Friday"]}, "Refunded"))).out
        self.assertRegex(out, 'missed: +"Friday"\n')
        for path in Path("context-lab-output/bank").iterdir():
            self.assertNotIn("Friday", path.read_text("utf-8"))
        for expect in (
            {"equals": {"a": 1, "b": 2}},
            {"matches": {"properties": {"b": {"const": 2}}}},
        ):
            suite = scripted(expect, '{"a": 1, "b": 3}')
            suite["specs"][0]["schema"] = {"a": "integer", "b": "integer"}
            self.assertRegex(self.cli(2, "run", save(suite)).out, 'missed: +"b"\n')

    def test_a_regression_shows_the_old_reply_beside_the_new(self):
        specs = [own_spec(), own_spec(id="v2", messages=[says("user", "Chat: {{text}}")])]
        with Server(
            lambda body: completion("Hm" if "Chat" in last_said(body) else "card")
        ) as server:
            self.cli(0, "release", save(own_suite(specs=specs)), "v1", *server.flags)
            out = self.cli(2, "release", "suite.json", "v2", "--keep-text", *server.flags).out
        self.assertRegex(out, "got: +Hm\n +before: +card")
        page = Path("context-lab-output/bank/report.html").read_text("utf-8")
        self.assertIn('<td title="got">Hm</td><td title="before">card</td>', page)
