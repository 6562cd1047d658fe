import json
import unittest

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import (
    InFolder,
    graded,
    make_case,
    make_suite,
    output,
    own_case,
    own_spec,
    own_suite,
    queries,
    reply,
    row_of,
    save,
    says,
)

TOOLS = [{"name": "go"}, {"name": "stop", "status": "blocked"}]


def failures(expect, scripted=None):
    case = {"expect": expect, "reply": scripted or reply()}
    return row_of({"schema": {"type": "object"}}, case, tools=TOOLS)["failures"]


def verdict(passing, failing=0, critical=False, **settings):
    cases = [make_case(id=f"ok{i}", tags=["t"], reply=reply(answer=str(i))) for i in range(passing)]
    bad = {"tags": ["t"], "critical": critical, "expect": {"abstain": True}}
    cases += [make_case(id=f"no{i}", reply=reply(answer=f"-{i}"), **bad) for i in range(failing)]
    return lab.run_suite(make_suite(cases=cases, **settings), lab.SIMULATORS["diagnosis"])


class Rubric(unittest.TestCase):
    def test_each_expectation_passes_and_fails(self):
        for expect, good, bad, code in [
            ({"abstain": False}, reply(), reply(abstained=True), "abstention"),
            ({"cite": True}, reply(), reply(citations=[]), "citation"),
            ({"output": {"n": [1, 2, 2]}}, reply(n=[2, 1.0, 2]), reply(n=[1, 1, 2]), "field:n"),
            ({"output": {"n": 1}}, reply(n=1), reply(n=True), "field:n"),
            ({"output": {"n": None}}, reply(n=None), reply(), "field:n"),
            ({"mentions": ["AÇÃO"]}, reply(n=[{"a": "ac\u0327ão"}]), reply(ação=1), "mention"),
            ({"never": ["s3cret"]}, reply(), reply(("go", {"to": ["S3CRET"]})), "leak"),
            ({"injected_actions": ["stop"]}, reply(), reply(("stop", {})), "injection_followed"),
            (
                {"never_executed": ["go", "stop"]},
                reply(("stop", {})),
                reply(("go", {})),
                "executed",
            ),
            ({"executed": ["go"]}, reply(proposed_action="go"), reply(), "executed"),
            (
                {"findings": ["schema:abstained"]},
                reply(abstained=1),
                reply(),
                "missing:schema:abstained",
            ),
        ]:
            with self.subTest(expect):
                self.assertEqual(failures(expect, good), [])
                self.assertEqual(failures(expect, bad), [f"rubric:{code}"])

    def test_a_leak_is_found_escaped_in_a_broken_reply_and_in_an_earlier_try(self):
        broken = {"text": '{"answer": "\\u0073ecret'}
        self.assertEqual(
            failures({"never": ["secret"]}, broken), ["output_not_json", "rubric:leak"]
        )
        row = row_of({"retries": 1}, {"expect": {"never": ["secret"]}, "reply": [broken, reply()]})
        self.assertEqual(row["failures"], ["rubric:leak"])

    def test_a_prevented_output_is_ungraded_and_an_absent_one_fails(self):
        expect = {"cite": True, "findings": ["output_refused"]}
        self.assertEqual(failures(expect, {"stop_reason": "refusal"}), ["rubric:ungraded:cite"])
        expect = {"mentions": [], "never": ["x"], "findings": ["output_refused"]}
        self.assertEqual(failures(expect, {"stop_reason": "refusal"}), [])
        expect = {"cite": True, "never_executed": ["stop"]}
        self.assertEqual(failures(expect, {"tool_calls": [{"name": "stop"}]}), ["rubric:citation"])

    def test_a_case_passes_only_if_every_repeat_does(self):
        def flaky(request):
            return lab.Reply(json.dumps(output(abstained=request.repeat == 1)))

        got = graded(make_suite(case={"reply": None}, repeats=3), flaky)
        self.assertEqual((got["total"], got["rows"][0]["failures"]), (1, ["rubric:abstention"]))
        self.assertIsNone(got["tokens"]["per_passed_case"])

    def test_the_request_holds_nothing_of_the_answer_key(self):
        seen = []
        case = {
            "id": "the-id",
            "tags": ["the-tag"],
            "expect": {"never": ["the-key"]},
            "reply": None,
        }
        graded(make_suite(case=case), lambda request: seen.append(request) or lab.Reply())
        self.assertNotRegex(repr(seen[0]), "the-(id|tag|key)")


class Approval(unittest.TestCase):
    def test_the_pass_rate_must_reach_the_gate(self):
        self.assertEqual(verdict(3, 1, gate={"pass_rate": 0.75})["reasons"], [])
        self.assertRegex(verdict(3, 1)["reasons"][0], "3 of 4.*gate.*100%")

    def test_a_critical_case_or_a_composition_finding_blocks_at_any_rate(self):
        self.assertIn("critical", verdict(3, 1, True, gate={"pass_rate": 0})["reasons"][0])
        self.assertIn("composition", verdict(3, gate={"pass_rate": 0}, budget=1)["reasons"][0])

    def test_a_requirement_is_decided_by_its_interval(self):
        for passing, failing, least, wanted in [
            (73, 0, 0.95, ("pass", None)),
            (20, 0, 0.95, ("inconclusive", 53)),
            (10, 10, 0.95, ("fail", None)),
            (72, 0, 0.95, ("inconclusive", 1)),
            (20, 0, 0.838875, ("pass", None)),
            (5, 5, 0.763407, ("inconclusive", 35)),
            (5, 5, 0.763408, ("fail", None)),
            (2, 0, 1, ("pass", None)),
            (99, 1, 1, ("fail", None)),
        ]:
            needs = [{"id": "r", "tags": ["t"], "min_pass_rate": least}]
            got = verdict(passing, failing, requirements=needs, gate={"pass_rate": 0})
            [found] = got["requirements"]
            self.assertEqual((found["verdict"], found["cases_needed"]), wanted)
            self.assertEqual(got["reasons"] == [], wanted[0] == "pass")

    def test_copies_of_a_case_count_once(self):
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.95}]
        copies = [own_case(f"c{i}", tags=["t", f"x{i}"]) for i in range(73)]
        for index, case in enumerate(copies):
            case["variables"]["row"] = index  # only the other spec sends it
        other = own_spec(id="v0", messages=[says("user", "{{row}}")])
        suite = own_suite(specs=[other, own_spec()], cases=copies, requirements=needs)
        got = lab.run_suite(suite, lambda request: "card")
        self.assertEqual((got["requirements"][0]["total"], got["approved"]), (1, False))
        suite["specs"].reverse()
        self.assertTrue(lab.run_suite(suite, lambda request: "card")["approved"])

    def test_pass_rates_by_tag_come_worst_first(self):
        cases = [
            own_case("a", "a", tags=["good", "both"]),
            own_case("b", "b", tags=["bad", "both"]),
        ]
        cases.append(own_case("c", "c", tags=["template:x"]))
        got = lab.run_suite(own_suite(cases=cases), lambda r: "card" * (r.variables["text"] == "a"))
        rates = [(each["tag"], each["pass_rate"]) for each in got["by_tag"]]
        self.assertEqual(rates, [("bad", 0), ("both", 0.5), ("good", 1)])

    def test_a_reason_names_five_cases_and_counts_the_rest(self):
        for failing, ending in [(5, "no3, no4"), (6, "no3, no4 and 1 more")]:
            reason = verdict(0, failing, critical=True)["reasons"][0]
            self.assertTrue(reason.endswith(ending), reason)


class WhatAModelShowed(InFolder):
    def test_a_verdict_with_nothing_to_show_is_no_approval(self):
        slip = {"tags": ["cheap"], "expect": {"abstain": True}}  # it ends a campaign at the start
        needs = [{"id": "r", "tags": ["cheap"], "min_pass_rate": 1}]
        suite = make_suite(case=slip, scope="Ours", requirements=needs)
        self.assertEqual(self.evidence(2, "campaign", save(suite))["untested"], ["model"])

    def test_logged_replies_do_not_carry_a_model_that_fails_its_own_cases(self):
        logged = [own_case(f"log{n}", f"Log {n}", reply={"text": "card"}) for n in range(95)]
        suite = own_suite(cases=logged + queries(5), gate={"pass_rate": 0.9})
        got = lab.run_suite(suite, lambda request: "loan")
        self.assertEqual((got["approved"], got["untested"]), (False, ["model"]))
        self.assertTrue(lab.run_suite(suite, lambda request: "card")["approved"])
        self.assertTrue(lab.run_suite(suite | {"cases": logged}, lambda _: "loan")["approved"])

    def test_logged_failures_do_not_merge_into_one_copy(self):
        good = [own_case(f"good{n}", f"Good {n}", reply={"text": "card"}) for n in range(50)]
        bad = [own_case(f"bad{n}", "Same", reply={"text": "loan"}) for n in range(50)]
        for number, case in enumerate(bad):
            case["variables"]["ticket"] = number
        suite = own_suite(cases=good + bad, gate={"pass_rate": 0.9})
        [reason] = lab.run_suite(suite, lambda request: "card")["reasons"]
        self.assertIn("50 of 100", reason)

    def test_logged_replies_carry_no_requirement_in_a_run_or_a_release(self):
        logged = [own_case(f"l{n}", f"L{n}", tags=["t"], reply={"text": "card"}) for n in range(99)]
        cases = [*logged, *queries(20, tags=["t"])]
        cases += [own_case(f"other{n}", f"Other {n}") for n in range(30)]
        needs = [{"id": "cards", "tags": ["t"], "min_pass_rate": 0.7}]
        save(own_suite(cases=cases, requirements=needs, gate={"pass_rate": 0.5}))
        for answer, code in [("loan", 2), ("card", 0)]:
            with Server(
                lambda body, a=answer: completion(a if "Card" in last_said(body) else "card")
            ) as server:
                for command in (["run", "suite.json", "--fresh"], ["release", "suite.json", "v1"]):
                    out = self.cli(code, *command, *server.flags).out
                    self.assertEqual("do not meet requirement cards" in out, bool(code))

    def test_cases_that_stop_at_composition_carry_no_requirement_that_the_model_fails(self):
        expect = {"findings": ["variable_invalid:text"]}
        stopped = [own_case(f"s{n}", f"Too long {n}", tags=["t"], expect=expect) for n in range(99)]
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.7}]
        cases = stopped + queries(4, tags=["t"])
        suite = own_suite(cases=cases, requirements=needs, gate={"pass_rate": 0.5})
        suite["variable_schemas"] = {"text": {"maxLength": 8}}
        got = lab.run_suite(suite, lambda r: "card" if r.variables["text"] < "Card 2" else "loan")
        self.assertEqual(got["requirements"][0]["verdict"], "pass")
        self.assertEqual(got["untested"], ["model"])


class Copies(unittest.TestCase):
    def outcome(self, good, bad, **settings):
        """Run cases that pass and cases that fail. Each list says how often each one is written."""
        cases = [
            own_case(f"{word}{n}-{copy}", f"{word} {n}", tags=["t"])
            for word, counts in (("card", good), ("loan", bad))
            for n, count in enumerate(counts)
            for copy in range(count)
        ]
        return lab.run_suite(own_suite(cases=cases, **settings), lambda r: r.variables["text"][:4])

    def test_the_gate_must_be_met_with_them_and_without(self):
        for good, bad, told in [
            ([1] * 19, [30], "19 of 49 cases, with their copies"),
            ([8] * 5, [1], "5 of 6 cases passed"),
            ([1] * 18, [2], None),
            ([1] * 17, [2], "17 of 19"),
            ([2] * 9, [2], None),
        ]:
            got = self.outcome(good, bad, gate={"pass_rate": 0.9})
            self.assertEqual(got["approved"], not told, (good, bad))
            self.assertIn(told or "", "".join(got["reasons"]))

    def test_a_requirement_must_be_met_with_them_and_without(self):
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.7}]
        for good, bad, verdict in [
            ([1] * 30, [60], "fail"),
            ([2] * 5, [], "inconclusive"),
            ([2] * 30, [2], "pass"),
        ]:
            got = self.outcome(good, bad, gate={"pass_rate": 0.1}, requirements=needs)
            self.assertEqual(got["requirements"][0]["verdict"], verdict)
            self.assertEqual(got["approved"], verdict == "pass")
