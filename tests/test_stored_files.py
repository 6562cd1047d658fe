"""Files of format 1 must open in every later release. Never regenerate those in `stored`.

`replies.jsonl` is what SmolLM2-135M-Instruct really answered to `suite.json`.
"""

import gzip

import context_system_lab as lab
from tests.support import ROOT, InFolder, read, save

STORED = ROOT / "tests" / "stored"


class FormatOne(InFolder):
    def test_a_hand_in_is_still_reproduced(self):
        self.cli(0, "verify", STORED / "prove.json")

    def test_recorded_replies_still_give_their_evidence(self):
        got = self.evidence(2, "run", STORED / "suite.json", "--replies", STORED / "replies.jsonl")
        self.assertEqual(got, read(STORED / "run.json") | {"lab_version": lab.LAB_VERSION})

    def test_a_ledger_still_gives_its_specs(self):
        self.assertEqual(lab.active_spec(STORED / "suite.ledger.jsonl")["id"], "diagnosis-v2")
        self.cli(0, "verify", STORED / "release.json", "--suite", STORED / "suite.json")

    def test_evidence_of_the_built_in_suites_is_still_reproduced(self):
        campaign = save(
            gzip.decompress((STORED / "campaign.json.gz").read_bytes()), "campaign.json"
        )
        self.cli(0, "verify", STORED / "triage.json", STORED / "fragility.json", campaign)

    def test_a_rollback_is_still_reproduced(self):
        self.cli(
            0, "verify", STORED / "rollback.json", "--ledger", STORED / "rollback.ledger.jsonl"
        )

    def test_a_registered_plan_is_still_the_plan(self):
        save((STORED / "fragility.plan.json").read_bytes(), "o/plan.json")
        self.cli(0, "fragility", "--inputs", 3, "--repeats", 2, "--out", "o")

    def test_a_built_in_suite_that_is_given_by_name_is_taken_as_it_was_then(self):
        self.cli(0, "verify", STORED / "triage.json", "--suite", "triage")
        edited = save(lab.triage_suite() | {"budget": 500})
        self.cli(2, "verify", STORED / "triage.json", "--suite", edited)
