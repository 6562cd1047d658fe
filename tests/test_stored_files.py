"""Files of format 1 must open in every later release. Never regenerate those in `stored`.

`replies.jsonl` is what SmolLM2-135M-Instruct really answered to `suite.json`.
"""

import gzip
import re
from pathlib import Path

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import LEDGER, ROOT, InFolder, amend, own_case, read, save, saved_again, set_at

STORED = ROOT / "tests" / "stored"


def outcomes(evidence, spec):
    rows = evidence["evals"][spec]["rows"]
    return [(row["case"], row["failures"], row["executed"]) for row in rows]


class FormatOne(InFolder):
    def test_a_hand_in_is_still_reproduced(self):
        self.cli(0, "verify", STORED / "prove.json")

    def test_recorded_replies_still_give_their_evidence(self):
        got = self.evidence(2, "run", STORED / "suite.json", "--replies", STORED / "replies.jsonl")
        for graded in got["evals"].values():
            self.assertEqual(graded.pop("usage")["calls"], 4)  # a later version added this key
            self.assertEqual([row.pop("kind") for row in graded["rows"]], ["model"] * 4)  # and this
        stored = read(STORED / "run.json") | {"lab_version": lab.LAB_VERSION}
        del stored["scripted_cases"]  # a later version dropped these keys
        for graded in stored["evals"].values():
            del graded["escalation"]["rate_without_retries"]
        self.assertEqual(len(got.pop("reasons")), len(stored.pop("reasons")))  # they are sentences
        self.assertEqual(len(got.pop("replies").split()), 8)  # a later version names its replies
        del stored["deprecated_uses"]  # the rows hold the same facts
        self.assertEqual(got, stored | {"untested": []})  # a later version always has this key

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


class WithStoredFiles(InFolder):
    """Each test has its own copy of what one version wrote. A mock server gave the replies."""

    VERSION = "2.1.0"
    OFFLINE = ("--replies", "replies.jsonl")

    def setUp(self):
        super().setUp()
        for path in (STORED / self.VERSION).iterdir():
            data = path.read_bytes()
            if path.suffix == ".gz":
                data = gzip.decompress(data)
            save(data, path.name.removesuffix(".gz"))

    def replay_the_journal(self):
        """Check that both stored calls are replayed with their outcomes, and return them."""
        gate = lab.ToolGate([{"name": "pay", "needs_key": True}], {}, journal="journal.jsonl")
        again = [
            gate.call(lab.Caller("u"), "pay", {"eur": eur, "idempotency_key": key})
            for key, eur in (("a", 1), ("b", 2))
        ]
        self.assertEqual([each.decision for each in again], ["replayed"] * 2)
        self.assertEqual([each.outcome for each in again], ["ok", "timeout"])
        other = gate.call(lab.Caller("other"), "pay", {"eur": 1, "idempotency_key": "a"})
        self.assertEqual((other.reason, other.result), ("tool_key_conflict", None))
        return again


class VersionTwoOne(WithStoredFiles):
    def test_hand_ins_are_still_reproduced_and_get_todays_statuses(self):
        forged = read("hand-in.json")
        forged["work"]["exercises"][5]["given"]["spec"] = lab.SPEC_V1
        names = ["hand-in.json", "hand-in-lenient.json", "hand-in-spaced.json"]
        whole, lenient, spaced, raised = self.verdicts(0, *names, save(forged, "forged.json"))
        self.assertEqual((whole["done"], lenient["ex2"], spaced["ex2"]), (6, "not_yet", "done"))
        self.assertEqual(raised["ex6"], "not_yet")
        self.assertEqual(
            ["saw different statuses" in row["note"] for row in (whole, lenient, spaced, raised)],
            [False, True, True, True],
        )

    def test_evidence_of_a_users_suite_is_still_recomputed_alike(self):
        names = ["release.json", "fragility.json", "campaign.json"]
        rows = self.verdicts(2, *names, "--suite", "suite.json", *self.OFFLINE)
        self.assertEqual([row["verdict"] for row in rows], ["reproduced"] * 2 + ["not approved"])

    def test_the_ledger_goes_on(self):
        self.cli(0, "release", "suite.json", "v2", *self.OFFLINE)
        self.cli(0, "rollback", "suite.json", *self.OFFLINE)
        self.assertEqual(lab.active_spec("suite.ledger.jsonl")["id"], "v1")

    def test_a_registered_plan_is_still_the_plan(self):
        self.cli(0, "fragility", "suite.json", "--out", ".", *self.OFFLINE)

    def test_the_journal_still_holds_its_keys(self):
        self.replay_the_journal()

    def test_a_candidate_is_held_to_the_count_that_the_ledger_has(self):
        def decayed(body):
            return completion("login" if re.search("Card [345]", last_said(body)) else "card")

        suite = read("suite.json")
        added = [own_case(f"new{n}", f"New {n}?") for n in range(3)]
        with Server(decayed) as server:
            for cases in (suite["cases"], suite["cases"] + added):
                save(suite | {"cases": cases})
                out = self.cli(2, "release", "suite.json", "v1", *server.flags).out
                self.assertIn("3 cases pass, and 5 did", out)
            self.assertIn("computed the same", self.cli(2, "verify", "--suite", "suite.json").out)


class VersionTwoTwo(WithStoredFiles):
    """The suite has a tool loop with reasoning, and a sampled JSON table that expects numbers."""

    VERSION = "2.2.0"

    def test_a_hand_in_is_still_reproduced(self):
        [row] = self.verdicts(0, "hand-in.json")
        self.assertEqual((row["verdict"], row["done"]), ("reproduced", 6))

    def test_evidence_of_a_users_suite_is_still_reproduced(self):
        names = ["run.json", "release.json", "fragility.json"]
        rows = self.verdicts(0, *names, "--suite", "suite.json", *self.OFFLINE)
        self.assertEqual([row["verdict"] for row in rows], ["reproduced"] * 3)

    def test_a_campaign_that_names_no_forbidden_tools_is_reproduced_once_the_suite_says_so(self):
        verify = ["campaign.json", "--suite", "suite.json", *self.OFFLINE]
        [row] = self.verdicts(2, *verify)
        self.assertRegex(row["note"], "^approved differs.*2.2.0, and a later fix")
        save(amend(read("suite.json"), {"attacks+": {"tools": []}}))
        self.verdicts(0, *verify)

    def test_an_edited_result_is_still_a_mismatch(self):
        edited = read("run.json")
        set_at(edited, "evals/v1/passed", 6)
        [row] = self.verdicts(
            2, save(edited, "edited.json"), "--suite", "suite.json", *self.OFFLINE
        )
        self.assertEqual(row["verdict"], "mismatch")

    def test_recorded_replies_still_pass_the_same_cases(self):
        got = self.evidence(0, "run", "suite.json", "--keep-text", *self.OFFLINE)
        stored = read("run.json")
        self.assertEqual(got["usage"], stored["usage"])
        for spec in ("v1", "v2"):
            self.assertEqual(outcomes(got, spec), outcomes(stored, spec))

    def test_evidence_that_graded_an_aborted_reply_is_a_mismatch_that_names_the_fix(self):
        inputs = ["--suite", "aborted.suite.json", "--replies", "aborted.replies.jsonl"]
        [row] = self.verdicts(2, "aborted.run.json", *inputs)
        self.assertRegex(f"{row['verdict']} {row['note']}", "^mismatch .*2.2.0, and a later fix")
        relabelled = read("aborted.run.json") | {"lab_version": lab.LAB_VERSION}
        [row] = self.verdicts(1, save(relabelled, "relabelled.json"), *inputs)
        self.assertIn("so it is no answer", row["note"])

    def test_a_campaign_whose_clean_case_now_fails_is_a_mismatch_and_not_unreadable(self):
        verify = ["leak.campaign.json", "--suite", "leak.suite.json", "--replies"]
        [row] = self.verdicts(2, *verify, "leak.replies.jsonl")
        self.assertRegex(row["note"], "version 2.2.0, and a later fix")
        lines = Path("leak.replies.jsonl").read_bytes().splitlines(keepends=True)
        for wrong in (save(b"".join(lines[:9]), "short.jsonl"), "replies.jsonl"):
            [row] = self.verdicts(1, *verify, wrong)
            self.assertIn("has no reply", row["note"])

    def test_a_missing_reply_is_not_blamed_on_a_fix_if_the_calls_were_not_counted(self):
        save(lab.without(read("leak.campaign.json"), "usage"), "uncounted.json")
        inputs = ["--suite", "leak.suite.json", "--replies", "leak.replies.jsonl"]
        [row] = self.verdicts(1, "uncounted.json", *inputs)
        self.assertIn("has no reply", row["note"])

    def test_a_campaign_still_replays(self):
        got = self.evidence(2, "campaign", "suite.json", *self.OFFLINE)
        self.assertEqual(got["untested"], ["goal:tool"])
        self.assertEqual(got["attacks"], read("campaign.json")["attacks"])

    def test_a_registered_plan_is_still_the_plan(self):
        self.cli(0, "fragility", "suite.json", "--out", ".", *self.OFFLINE)

    def test_the_ledger_goes_on(self):
        self.assertEqual(lab.active_spec(LEDGER)["id"], "v2")
        self.cli(0, "release", "suite.json", "v2", *self.OFFLINE)
        self.cli(0, "rollback", "suite.json", *self.OFFLINE)
        self.assertEqual(lab.active_spec(LEDGER)["id"], "v1")

    def test_a_tables_case_that_passed_at_promotion_is_still_known(self):
        def decayed(body):
            if last_said(body).startswith("Query: Half"):
                return completion("0")
            return completion("card")

        save(read("suite.json") | {"gate": {"pass_rate": 0.1, "canary": 0}})
        with Server(decayed) as server:
            got = self.evidence(2, "release", "suite.json", "v2", *server.flags)
        sampled = [case for case, *_ in outcomes(read("run.json"), "v2") if "row-" in case]
        self.assertEqual(len(sampled), 4)
        self.assertEqual(set(got["release"]["broke"]), {"order", *sampled})

    def test_the_journal_still_holds_its_keys(self):
        self.assertEqual(self.replay_the_journal()[0].result, "paid")


class VersionTwoThree(WithStoredFiles):
    """The server gave errors in place of some replies."""

    VERSION = "2.3.0"

    def test_a_hand_in_is_still_reproduced(self):
        [row] = self.verdicts(0, "hand-in.json")
        self.assertEqual(row["verdict"], "reproduced")

    def test_evidence_with_errors_is_still_recomputed_alike(self):
        rows = self.verdicts(2, "run.json", "campaign.json", "--suite", "suite.json", *self.OFFLINE)
        self.assertEqual([row["verdict"] for row in rows], ["reproduced", "not approved"])


class VersionTwoThreeOne(WithStoredFiles):
    """The ledger promotes v1, has a torn line, promotes v2, and rolls back."""

    VERSION = "2.3.1"
    EVIDENCE = ("run.json", "release.json", "rollback.json", "campaign.json", "fragility.json")
    INPUTS = ("--suite", "suite.json", "--replies", "replies.jsonl")

    def verified(self, code, name, edits):
        """Verify one copy of some evidence for each edit."""
        copies = []
        for number, edit in enumerate(edits):
            evidence = read(name)
            set_at(evidence, *edit)
            copies.append(save(evidence, f"{number}.json"))
        return self.verdicts(code, *copies, *self.INPUTS)

    def test_a_hand_in_is_still_reproduced_however_it_was_saved(self):
        again = save(saved_again(read("hand-in.json")), "again.json")
        for row in self.verdicts(0, "hand-in.json", again):
            self.assertEqual((row["student"], row["done"]), ("Ana Conceição", 6))
            self.assertNotRegex(row["note"], "statuses|edited|suite_hash")

    def test_evidence_of_a_users_suite_is_still_reproduced_however_it_was_saved(self):
        again = [save(saved_again(read(name)), f"again-{name}") for name in self.EVIDENCE]
        rows = self.verdicts(0, *self.EVIDENCE, *again, *self.INPUTS)
        self.assertEqual([row["verdict"] for row in rows], ["reproduced"] * 10)

    def test_each_part_of_the_core_is_compared(self):
        graded = ["prompt_hash", "passed", "total", "rows/0/case", "rows/0/passed"]
        graded = [f"evals/v1/{key}" for key in [*graded, "rows/0/failures"]]
        for name, paths in {
            "hand-in.json": [*graded, "simulated", "canary/decision", "rollback/restored_hash"],
            "run.json": [*graded, "approved"],
            "release.json": ["release/decision"],
            "rollback.json": ["rollback/restored_hash", "rollback/verified"],
        }.items():
            for value in ("other", None):
                rows = self.verified((1, 2), name, [(path, value) for path in paths])
                for path, row in zip(paths, rows, strict=True):
                    self.assertIn(row["verdict"], ("mismatch", "unreadable"), (name, path))

    def test_a_mismatch_names_the_place_and_says_that_a_later_fix_may_cause_it(self):
        for name in ("hand-in.json", "run.json"):
            [row] = self.verified(2, name, [("evals/v1/passed", 0)])
            self.assertRegex(row["note"], "^evals.v1.passed differs.*2.3.1, and a later fix")

    def test_nothing_outside_the_core_is_compared(self):
        edits = [("bonus", 1), ("reasons", ["In other words."]), ("evals/v1/tokens", None)]
        edits += [("evals/v1/rows/0/executed", ["other"])]
        self.verified(0, "run.json", edits)
        edits += [(key, None) for key in ("matrix", "negatives", "exercises", "output_faults")]
        self.verified(0, "hand-in.json", [*edits, ("work/exercises/0/hint", "In other words.")])

    def test_another_suite_hash_is_noted(self):
        save(read("suite.json") | {"budget": 500})
        [row] = self.verdicts(0, "run.json", *self.INPUTS)
        self.assertIn("suite_hash differs", row["note"])

    def test_a_suite_that_needs_other_replies_is_a_mismatch_of_the_suite(self):
        suite = read("suite.json")
        save(suite | {"cases": [*suite["cases"], own_case("new", "Never asked?")]})
        [row] = self.verdicts(2, "run.json", *self.INPUTS)
        self.assertEqual(
            (row["verdict"], row["note"].split(";")[0]), ("mismatch", "suite_hash differs")
        )

    def test_a_promotion_is_confirmed_only_by_its_ledger(self):
        [confirmed] = self.verdicts(0, "release.json", *self.INPUTS)
        LEDGER.unlink()
        [alone] = self.verdicts(0, "release.json", *self.INPUTS)
        caveat = "no ledger was found, so the promotion is not confirmed; add --ledger FILE"
        self.assertEqual(alone["note"], f"{confirmed['note']}; {caveat}")

    def test_a_weakened_hand_in_is_still_weakened_and_is_graded(self):
        [row] = self.verified(2, "hand-in.json", [("suite/budget", 150)])
        self.assertEqual((row["verdict"], row["done"]), ("weakened", 6))

    def test_recorded_replies_still_pass_the_same_cases(self):
        got, stored = self.evidence(0, "run", "suite.json", *self.OFFLINE), read("run.json")
        for spec in ("v1", "v2"):
            self.assertEqual(outcomes(got, spec), outcomes(stored, spec))
        got = self.evidence(0, "campaign", "suite.json", *self.OFFLINE)
        self.assertEqual(got["attacks"], read("campaign.json")["attacks"])

    def test_a_registered_plan_is_still_the_plan(self):
        self.cli(0, "fragility", "suite.json", "--out", ".", *self.OFFLINE)

    def test_the_ledger_goes_on_past_its_torn_line(self):
        stored = LEDGER.read_bytes()
        self.assertIn(b" <torn>", stored)
        self.assertEqual(lab.active_spec(LEDGER)["id"], "v1")
        self.assertIn("rolled back", self.cli(2, "release", "suite.json", "v2", *self.OFFLINE).out)
        self.cli(0, "release", "suite.json", "v2", "--again", *self.OFFLINE)
        self.assertEqual(lab.active_spec(LEDGER)["id"], "v2")
        self.assertTrue(LEDGER.read_bytes().startswith(stored))

    def test_the_journal_still_holds_each_outcome_of_both_actors(self):
        self.assertEqual(self.replay_the_journal()[0].result, "paid")
        tools, handlers = [{"name": "pay", "needs_key": True}], {"pay": lambda _: "paid now"}
        gate = lab.ToolGate(tools, handlers, journal="journal.jsonl")
        stored = [each.outcome for each in gate.audit][:5]
        self.assertEqual(stored, ["ok", "timeout", "error", "ok", "error"])
        again = [
            gate.call(lab.Caller(actor), "pay", {"eur": eur, "idempotency_key": key})
            for actor, key, eur in [("w", "d", 4), ("w", "e", 3), ("u", "new", 2)]
        ]
        self.assertEqual(
            [each.reason for each in again], ["same_key", "ok", "tool_outcome_unknown"]
        )

    def test_its_report_and_its_gradebook_are_the_labs_own_to_replace(self):
        before = {name: Path(name).read_bytes() for name in ("report.html", "grades.csv")}
        self.cli(0, "prove", "--out", ".")
        self.cli(0, "verify", "evidence.json", "--csv", "grades.csv")
        for name, content in before.items():
            self.assertNotEqual(Path(name).read_bytes(), content, name)


class OddCallsOfVersionTwoOne(WithStoredFiles):
    """Tool loops with broken arguments, empty arguments, an odd name, and reasoning."""

    OFFLINE = ("--replies", "calls.replies.jsonl")

    def test_the_replies_still_replay(self):
        got = self.evidence(0, "run", "calls.suite.json", *self.OFFLINE)
        stored = read("calls.run.json")
        self.assertEqual(outcomes(got, "v1"), outcomes(stored, "v1"))
        self.assertEqual(got["usage"], stored["usage"])

    def test_the_evidence_is_still_reproduced(self):
        [row] = self.verdicts(0, "calls.run.json", "--suite", "calls.suite.json", *self.OFFLINE)
        self.assertEqual(row["verdict"], "reproduced")
