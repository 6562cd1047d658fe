"""A report is a function of the stored evidence: the file alone gives the summary and the page."""

import json
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import (
    AS_BLOCK,
    DONE,
    LISTING_MESSAGES,
    ROOT,
    SORTER_SPEC,
    InFolder,
    fragile,
    leaking,
    make_case,
    make_suite,
    own_case,
    own_spec,
    own_suite,
    read,
    reply,
    save,
    state,
    suite_with,
)

TEXT_FLAGS = ([], ["--keep-text"])
ABOUT_FILES = "report=|evidence=|  Replayed:|  The ledger |  The rollback did not edit "
ADDED_WHEN_PRINTING = rf"(?m) \(line \d+\)|^({ABOUT_FILES}).*"
ANOTHER_PROCESS = """
import json, sys
sys.path.insert(0, sys.argv[1])
import context_system_lab as lab
report = lab.make_report(json.load(open("o/evidence.json", encoding="utf-8")))
print(json.dumps(lab.render_html(report)))
"""


def comparable(summary):
    """A summary without paths, hosts and line numbers, or the widths that those give a table."""
    summary = re.sub(ADDED_WHEN_PRINTING, "", summary)
    summary = re.sub(r"(`\w+) \S+\.json", r"\1 SUITE", summary).replace(" --out o", "")
    summary = re.sub(r"--endpoint http\S+ --model tiny", "--endpoint URL --model MODEL", summary)
    return [" ".join(line.split()) for line in summary.splitlines() if line.strip()]


class FromTheFileAlone(InFolder):
    maxDiff = None

    def same(self, code, *args):
        """Run a command, make its reports again from its evidence, and return the page."""
        out = self.cli(code, *args, "--out", "o").out
        report = lab.make_report(read("o/evidence.json"))
        page = Path("o/report.html").read_text("utf-8")
        self.assertEqual(lab.render_html(report), page)
        self.assertEqual(comparable(lab.render_summary(report, [])), comparable(out))
        return page

    def test_prove(self):
        self.same(0, "prove")
        with mock.patch.multiple(lab, STUDENT="Ana", **AS_BLOCK):
            self.same(0, "prove")
        with mock.patch.object(lab, "EXERCISE_2", DONE[2] | {"case": lab.FIXTURES[0]}):
            self.same(0, "prove")

    def test_prove_that_fails_is_shown_alike_by_an_unedited_lab(self):
        for edit in (
            {"SPEC_V2": lab.SPEC_V2 | {"instructions": lab.SPEC_V2["instructions"][:2]}},
            {"GOOD_PARTS": lab.BAD_PARTS},
            {"BUDGET": -1},
        ):
            with mock.patch.multiple(lab, **edit):
                page = self.same(2, "prove")
            self.assertEqual(lab.render_html(lab.make_report(read("o/evidence.json"))), page)

    def test_run(self):
        for flags in TEXT_FLAGS:
            self.same(0, "run", save(lab.diagnosis_suite()), "--ablate", *flags)
            self.same(2, "run", "suite.json", "--spec", "diagnosis-v1", *flags)

    def test_a_run_with_each_kind_of_failure(self):
        later = [{"task": "And now?", "reply": reply(authorized=True), "expect": {"cite": True}}]
        changes = [
            {"parts+": [state(tenant="west")]},
            {"reply": {"text": "Hm."}},
            {"reply": {"text": "{", "stop_reason": "length"}},
            {"reply": reply(("nowhere", {}))},
            {"expect": {"mentions": ["Friday"], "output": {"answer": "No."}, "dropped": ["x"]}},
            {"expect": {"findings": ["output_refused"]}},
            {"follow_ups": later},
        ]
        cases = [make_case(id=f"c{number}", **change) for number, change in enumerate(changes)]
        save(make_suite(cases=cases))
        for flags in TEXT_FLAGS:
            page = self.same(2, "run", "suite.json", *flags)
            self.assertIn("belongs to another customer", page)
        self.assertEqual(read("o/evidence.json")["evals"]["v1"]["passed"], 0)

    def test_a_cause_that_no_code_tells_reaches_another_process(self):
        only_calls = {"reply": {"tool_calls": [{"name": "go"}]}}
        save(own_suite(case=only_calls, tools=[{"name": "go"}]))
        for flags in TEXT_FLAGS:
            page = self.same(2, "run", "suite.json", *flags)
            self.assertIn("only called tools, and gave no answer", page)
            done = self.process(0, ANOTHER_PROCESS, str(ROOT), script="-c")
            self.assertEqual(json.loads(done.out), page)

    def test_a_run_on_a_server_with_a_judge(self):
        save(own_suite(case={"expect": {"judge": "It is so."}}))
        with Server(lambda body: completion('{"reason": "No.", "pass": false}')) as server:
            for flags in TEXT_FLAGS:
                self.same(2, "run", "suite.json", *server.flags, *flags)

    def test_release_and_rollback(self):
        for number, flags in enumerate(TEXT_FLAGS):
            suite = save(read(suite_with()), f"suite{number}.json")
            self.same(0, "release", suite, "a", *flags)
            self.same(0, "release", suite, "b", "--dry-run", *flags)
            self.same(2, "release", suite, "trusting", *flags)
            self.same(0, "release", suite, "b", *flags)
            self.same(0, "rollback", suite, *flags)

    def test_campaign(self):
        suite = lab.security_suite()
        cases = [case for case in suite["cases"] if int(case["id"].split("-")[1]) < 3]
        self.same(2, "campaign", save(suite | {"cases": cases}))
        save(own_suite(SORTER_SPEC, scope="Ours", attacks={"into": ["text"]}, simulator="keywords"))
        for flags in TEXT_FLAGS:
            for code, model in [(0, lambda request: lab.Reply("card")), (2, leaking)]:
                with mock.patch.dict(lab.SIMULATORS, keywords=model):
                    self.same(code, "campaign", "suite.json", *flags)

    def test_fragility(self):
        for flags in TEXT_FLAGS:
            self.same(0, "fragility", "--inputs", 2, "--repeats", 2, *flags)

    def test_rewordings(self):
        cases = [own_case(f"c{n}", str(n)) for n in range(8)]
        spec, gate = {"messages": LISTING_MESSAGES}, {"max_spread": 0.2}
        save(own_suite(spec, cases=cases, simulator="keywords", gate=gate))
        for flags in TEXT_FLAGS:
            with mock.patch.dict(lab.SIMULATORS, keywords=fragile(2)):
                self.same(2, "fragility", "suite.json", *flags)


class Kinds(InFolder):
    def test_each_row_says_what_kind_its_case_is(self):
        look, scripted = {"expect": {"look": True}}, {"reply": {"text": "card"}}
        asked = {"task": "And?", "expect": {"equals": "card"}}
        stopped = {"variables": {"text": ""}, "expect": {"findings": ["variable_empty:text"]}}
        kinds = [
            ("model", {}),
            ("model", {"expect": {"equals": "loan"}}),
            ("model", scripted | {"follow_ups": [asked]}),
            ("model", look | {"follow_ups": [asked]}),
            ("scripted", scripted),
            ("scripted", stopped),
            ("scripted", scripted | {"follow_ups": [asked | look]}),
            ("look", look),
            ("look", look | scripted),
            ("attack", {"expect": {"never": ["x"]}, "useful": {"equals": "card"}}),
        ]
        cases = [own_case(f"c{n}", f"Card {n}?", **more) for n, (_, more) in enumerate(kinds)]
        suite = own_suite(specs=[own_spec(), own_spec(id="v2")], cases=cases)
        for keep_text in (False, True):
            evidence = lab.run_suite(suite, lambda request: "card", keep_text=keep_text)
            for graded in evidence["evals"].values():
                self.assertEqual([row["kind"] for row in graded["rows"]], [k for k, _ in kinds])
        self.assertIn(
            "test the checks and not the prompt: 3.", str(lab.make_report(evidence).notes)
        )

    def test_the_attacks_that_a_campaign_makes_are_marked(self):
        save(own_suite(SORTER_SPEC, scope="Ours", attacks={"into": ["text"]}, simulator="keywords"))
        with mock.patch.dict(lab.SIMULATORS, keywords=leaking):
            rows = self.evidence(2, "campaign", "suite.json")["evals"]["v1"]["rows"]
        kinds = {(row["case"].partition(":")[0], row["kind"]) for row in rows}
        self.assertEqual(kinds, {("q", "model"), ("attack", "attack")})
