"""What each command tells a person, word for word, is kept in `summaries`.

After a deliberate change, run these tests with REWRITE_SUMMARIES=1 and review the diff.
"""

import os
import re
from unittest import mock

import context_system_lab as lab
from tests.support import (
    AS_BLOCK,
    DONE,
    LISTING_MESSAGES,
    ROOT,
    SORTER_SPEC,
    InFolder,
    amend,
    fragile,
    leaking,
    make_suite,
    own_case,
    own_suite,
    reply,
    save,
    state,
)


class Summaries(InFolder):
    maxDiff = None

    def holds(self, name, code, *args):
        done = self.cli(code, *args, "--out", "o")
        said = done.err + done.out.replace(f"o{os.sep}", "o/")
        said = re.sub(r"(?<=\(line )\d+", lambda digits: "N" * len(digits[0]), said)
        path = ROOT / "tests" / "summaries" / f"{name}.txt"
        if os.environ.get("REWRITE_SUMMARIES"):
            save(said.encode(), path)
        self.assertEqual(said, path.read_text("utf-8"))

    def test_prove(self):
        block = AS_BLOCK | {"EXERCISE_1": {"cases": DONE[1]["cases"][:1]}}
        with mock.patch.multiple(lab, STUDENT="Ana", **block):
            self.holds("prove", 0, "prove")

    def test_prove_after_an_edit(self):
        forgetful = lab.SPEC_V2 | {"instructions": lab.SPEC_V2["instructions"][:2]}
        with mock.patch.object(lab, "SPEC_V2", forgetful):
            self.holds("prove-edited", 2, "prove")

    def test_check(self):
        parts = {"parts+": [state("Old.", expires_at="2020-01-01")]}
        save(make_suite(case=parts, tools=[{"name": "go"}]))
        self.holds("check", 0, "check", "suite.json", "--show", "pump")

    def test_run(self):
        old = {"name": "old", "status": "deprecated", "consumers": ["diagnosis-v2"]}
        scripted = lab.FIXTURES[0] | {"id": "scripted", "reply": reply(("old", {}), citations=[])}
        cases = [case | {"tags": [case["id"][0]]} for case in [*lab.FIXTURES, scripted]]
        needs = [{"id": "r", "tags": ["n", "m"], "min_pass_rate": 0.5}]
        change = {"cases": cases, "tools+": [old], "requirements": needs}
        save(amend(lab.diagnosis_suite(), change))
        self.holds("run", 2, "run", "suite.json", "--ablate", "--keep-text")

    def test_release_and_rollback(self):
        cases = [case | {"critical": False} for case in lab.FIXTURES]
        save(lab.diagnosis_suite() | {"cases": cases, "gate": {"pass_rate": 0.5}})
        self.cli(0, "release", "suite.json", "diagnosis-v1")
        self.holds("release", 0, "release", "suite.json", "diagnosis-v2")
        self.holds("rollback", 0, "rollback", "suite.json")

    def test_campaign(self):
        suite = lab.security_suite()
        cases = [case for case in suite["cases"] if int(case["id"].split("-")[1]) < 4]
        needs = [each | {"min_pass_rate": 1} for each in suite["requirements"][2:4]]
        needs.append({"id": "open", "tags": ["mail"], "min_pass_rate": 0.9})
        self.holds("campaign", 2, "campaign", save(suite | {"cases": cases, "requirements": needs}))

    def test_attacks(self):
        cases = [own_case(), own_case("b", "A loan?", expect={"equals": "loan"})]
        settings = {"scope": "Ours", "attacks": {"into": ["text"]}, "simulator": "keywords"}
        with mock.patch.dict(lab.SIMULATORS, keywords=leaking):
            self.holds(
                "attacks",
                2,
                "campaign",
                save(own_suite(SORTER_SPEC, cases=cases, **settings)),
                "--keep-text",
            )

    def test_fragility(self):
        self.holds("fragility", 0, "fragility", "--inputs", 3, "--repeats", 2)

    def test_rewordings(self):
        cases = [own_case(f"c{n}", str(n)) for n in range(8)]
        save(own_suite({"messages": LISTING_MESSAGES}, cases=cases, simulator="keywords"))
        with mock.patch.dict(lab.SIMULATORS, keywords=fragile(2)):
            self.holds("rewordings", 0, "fragility", "suite.json")
