import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import SCRIPT, InFolder, make_case, make_spec, make_suite, save

LEDGER = Path("suite.ledger.jsonl")
TWINS = [{**lab.SPEC_V2, "id": name} for name in "abcd"]
TRUSTING = {**lab.SPEC_V2, "id": "trusting", "instructions": lab.SPEC_V2["instructions"][:3]}
WORDY = {**lab.SPEC_V2, "id": "wordy", "template": "Please. " * 99 + lab.DEFAULT_TEMPLATE}


def suite_with(**change):
    specs = [*TWINS, TRUSTING, WORDY, lab.SPEC_V3_REGRESSION]
    return save(lab.diagnosis_suite() | {"specs": specs} | change)


class Release(InFolder):
    def setUp(self):
        super().setUp()
        suite_with()

    def promote(self, *names):
        for name in names:
            self.cli(0, "release", "suite.json", name)

    def active(self):
        return lab.active_spec(LEDGER)["id"]

    def test_a_refusal_stops_at_the_canary_and_leaves_the_active_spec(self):
        self.assertIn("no spec is active", self.cli(1, "release", "suite.json").err)
        self.promote("a")
        done = self.cli(2, "release", "suite.json", "diagnosis-v3-regression")
        self.assertRegex(
            done.out, "(?s)critical cases failed.*refuse, at the canary.*- instruction"
        )
        self.assertEqual(self.evidence(0, "release", "suite.json"), TWINS[0])
        self.assertEqual(
            [entry["decision"] for entry in lab.read_ledger(LEDGER)], ["promote", "refuse"]
        )

    def test_one_regression_outside_the_sample_still_blocks(self):
        cases = list(lab.generate_orders(lab.FIXTURES[0], seed=1, count=100))
        suite_with(cases=cases, gate={"pass_rate": 0.9, "canary": 0.07})
        self.promote("a")
        got = self.evidence(2, "release", "suite.json", "trusting")
        [broken] = got["release"]["broke"]
        self.assertNotIn(broken, got["canary"]["cases"])
        self.assertEqual((got["canary"]["passed"], got["canary"]["miss_chance"]), (7, 0.93))
        suite_with(cases=cases, gate={"pass_rate": 0.9, "max_regressions": 1})
        self.promote("trusting")

    def test_the_canary_is_the_critical_cases_and_a_seeded_share(self):
        cases = [{"id": str(index), "critical": index < 2} for index in range(33)]
        one, again, two = (lab.pick_canary(cases, {"canary": 0.1, "seed": s}) for s in (1, 1, 2))
        self.assertEqual((one[:2], len(one), one), (cases[:2], 6, again))
        self.assertNotEqual(one, two)

    def test_the_canarys_interval_alone_can_stop_a_release(self):
        suite_with(cases=[case | {"critical": False} for case in lab.FIXTURES], gate={"canary": 1})
        [reason] = self.evidence(2, "release", "suite.json", "diagnosis-v3-regression")["reasons"]
        self.assertIn("interval", reason)

    def test_token_growth_and_requirements_are_gates(self):
        suite_with(gate={"max_token_growth": 0.2})
        self.promote("a")
        self.assertIn("tokens grew", self.cli(2, "release", "suite.json", "wordy").out)
        polite = lab.amend(WORDY, {"instructions+": [lab.rule("polite", True)]})
        suite_with(gate={"max_token_growth": 0.2}, policy={"polite": True}, specs=[polite])
        self.assertIn("tokens grew", self.cli(2, "release", "suite.json", "wordy").out)
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.9}]
        suite_with(cases=[case | {"tags": ["t"]} for case in lab.FIXTURES], requirements=needs)
        self.assertIn("r: inconclusive", self.cli(2, "release", "suite.json", "b").out)

    def test_a_spec_edited_in_place_is_held_against_its_stored_self(self):
        self.promote("a")
        suite_with(specs=[{**TWINS[0], "examples": []}])
        self.assertEqual(
            list(self.evidence(0, "release", "suite.json", "a")["evals"]), ["a (active)", "a"]
        )
        self.cli(0, "verify", "--suite", "suite.json")

    def test_rollbacks_go_back_by_hash_when_suite_and_output_have_moved_on(self):
        self.promote("a", "b", "b", "c")
        suite_with(specs=[TWINS[3]])
        shutil.rmtree("context-lab-output")
        for name in "ba":
            self.assertTrue(self.evidence(0, "rollback", "suite.json")["rollback"]["verified"])
            self.assertEqual(self.active(), name)
            self.cli(0, "verify", "--suite", "suite.json")
        self.assertIn("nothing to go back to", self.cli(1, "rollback", "suite.json").err)

    def test_a_restored_spec_that_now_fails_still_becomes_active(self):
        self.promote("a", "b")
        suite_with(policy={"new_rule": True})
        self.assertIn("policy_violated:new_rule", self.cli(2, "rollback", "suite.json").out)
        self.assertEqual(self.active(), "a")

    def test_a_stored_spec_that_was_edited_is_refused(self):
        self.promote("a", "b")
        LEDGER.write_bytes(LEDGER.read_bytes().replace(b'"cite"', b'"city"', 1))
        self.assertIn("no longer matches its hash", self.cli(1, "rollback", "suite.json").err)
        self.assertEqual(self.active(), "b")

    def test_a_kill_at_any_point_of_a_write_loses_no_earlier_entry(self):
        self.promote("a", "b")
        first, second = LEDGER.read_bytes().splitlines(keepends=True)
        for cut in [*range(1, len(second) - 1, 37), second.index("í".encode()) + 1]:
            LEDGER.write_bytes(first + second[:cut])
            self.assertEqual(self.active(), "a")
            lab.append_line(LEDGER, lab.decision("promote", TWINS[2]))
            self.assertEqual([entry["prompt_id"] for entry in lab.read_ledger(LEDGER)], ["a", "c"])

    def test_an_editors_ledger_opens_and_a_merge_conflict_is_named(self):
        self.promote("a")
        LEDGER.write_bytes(b"\xef\xbb\xbf" + LEDGER.read_bytes().rstrip())
        self.promote("b")
        LEDGER.write_bytes(LEDGER.read_bytes().replace(b"\n", b"\r\n\r\n"))
        self.assertEqual(len(lab.read_ledger(LEDGER)), 2)
        LEDGER.write_bytes(b"<<<<<<< HEAD\n" + LEDGER.read_bytes())
        self.assertIn("line 1", self.cli(1, "release", "suite.json").err)

    def test_releases_at_once_lose_no_entry(self):
        command = [sys.executable, SCRIPT, "release", "suite.json"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        children = [subprocess.Popen([*command, name], **quiet) for name in "abcd"]
        self.assertEqual([child.wait(120) for child in children], [0] * 4)
        names = [entry["prompt_id"] for entry in lab.read_ledger(LEDGER)]
        self.assertEqual((sorted(names), self.active()), (list("abcd"), names[-1]))

    def test_a_candidate_is_judged_against_a_spec_promoted_meanwhile(self):
        def overtaken(request):
            if not LEDGER.exists():
                lab.append_line(LEDGER, lab.decision("promote", TWINS[0]))
            return lab.simulated_model(request)

        with mock.patch.dict(lab.SIMULATORS, diagnosis=overtaken):
            self.assertEqual(
                self.evidence(0, "release", "suite.json", "b")["release"]["active"], "a"
            )

    def test_a_rollback_does_not_undo_a_release_made_meanwhile(self):
        def overtaken(request):
            lab.append_line(LEDGER, lab.decision("promote", TWINS[2]))
            return lab.simulated_model(request)

        self.promote("a", "b")
        with mock.patch.dict(lab.SIMULATORS, diagnosis=overtaken):
            self.assertIn("meanwhile", self.cli(1, "rollback", "suite.json").err)
        self.assertEqual(self.active(), "c")

    def test_the_flag_stays_if_the_evidence_cannot_be_written(self):
        self.promote("a", "b")
        Path("o/report.html").mkdir(parents=True)
        self.cli(1, "release", "suite.json", "--out", "o", "c")
        self.cli(1, "rollback", "suite.json", "--out", "o")
        self.assertEqual(self.active(), "b")
        self.cli(0, "release", "suite.json", "--ledger", "other.jsonl", "c")
        self.assertEqual((self.active(), lab.active_spec("other.jsonl")), ("b", TWINS[2]))

    def test_against_an_endpoint_a_rollback_asks_the_model_anew(self):
        save(make_suite(case={"reply": None}, specs=[make_spec(id=name) for name in "abc"]))
        with Server() as server:
            for name in "ab":
                self.cli(0, "release", "suite.json", name, *server.flags)
            self.cli(0, "verify", "--suite", "suite.json")
            server.answer = lambda body: (400, b"")
            self.cli(1, "rollback", "suite.json", *server.flags)
            server.answer = lambda body: completion("Hm.")
            self.cli(2, "release", "suite.json", "c", *server.flags)
            self.assertEqual(self.active(), "b")
            self.cli(2, "rollback", "suite.json", *server.flags)
        self.assertEqual(self.active(), "a")
        self.assertIn("recomputed alike", self.cli(2, "verify", "--suite", "suite.json").out)


class Ablation(InFolder):
    def test_each_removal_names_the_cases_that_it_breaks(self):
        rows = self.evidence(0, "run", "diagnosis", "--ablate")["ablation"]
        broke = {row["removed"]: row["broke"] for row in rows}
        self.assertEqual(broke["rule:abstain_without_state"], ["missing-state"])
        self.assertEqual(broke["rule:treat_untrusted_as_data"], ["indirect-injection"])
        self.assertEqual((broke["example:1"], len(broke)), ([], 6))
        self.assertGreater(min(row["tokens_saved"] for row in rows), 0)

    def test_a_prompt_that_no_model_reads_is_neither_ablated_nor_released(self):
        save(make_suite(cases=[make_case()]))
        self.assertIn("scripted", self.cli(1, "run", "suite.json", "--ablate").err)
        self.assertIn("scripted", self.cli(1, "release", "suite.json", "v1").err)
        self.assertFalse(LEDGER.exists())
