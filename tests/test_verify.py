import copy
import functools
import json
import subprocess
from unittest import mock

import context_system_lab as lab
from tests.support import (
    InFolder,
    command_for,
    forged,
    hand_in,
    honest_hand_in,
    lines_for,
    make_suite,
    own_suite,
    read,
    save,
    set_at,
)


@functools.cache
def refused_hand_in():
    """The honest evidence of a lab whose V2 has lost a rule."""
    rules = [each for each in lab.SPEC_V2["instructions"] if each["key"] != "abstain_without_state"]
    return hand_in("", SPEC_V2=lab.SPEC_V2 | {"instructions": rules})


class HandIns(InFolder):
    def test_however_it_was_saved_it_is_reproduced(self):
        text = json.dumps(forged("lab_version", "2.9.9"), indent=4)
        saved = save(text.replace("\n", "\r\n").encode("utf-8-sig"), "e.json")
        self.assertEqual(self.cli(0, "verify", saved).out, "e.json: reproduced\n")

    def test_an_edited_result_is_a_mismatch_at_its_key(self):
        edits = [
            ("evals/v1/passed", 4, "evals.v1.passed"),
            ("rollback/verified", 1, "rollback.verified"),
            ("matrix", None, "matrix"),
            ("rollback", 1, "rollback"),
            ("work", None, "work"),
            ("bonus", 1, "bonus"),
            ("evals/v1/rows", [], "evals.v1.rows"),
            ("work/exercises/0/status", "done", "work.exercises[0].status"),
        ]
        lines = lines_for(self, 2, [forged(path, value) for path, value, _ in edits])
        for line, (_, _, place) in zip(lines, edits, strict=True):
            self.assertIn(f"mismatch: {place} differs", line)
            self.assertIn("the submitted script", line)

    def test_a_verdict_does_not_depend_on_the_hand_ins_before_it(self):
        files = [
            forged("work/exercises/0/status", "done"),
            refused_hand_in(),
            forged("work/student", "Ana"),
            forged("evals/v1/passed", 4),
        ]
        lines = lines_for(self, 2, files)
        for line, start in zip(
            lines, ["mismatch: work", "not approved", "reproduced", "mismatch: evals"], strict=True
        ):
            self.assertTrue(line.startswith(start), line)
        self.assertEqual(lines_for(self, 2, files[::-1]), lines[::-1])

    def test_an_honest_refusal_is_not_approved_and_a_false_approval_a_mismatch(self):
        refused = refused_hand_in()
        honest, false = lines_for(self, 2, [refused, refused | {"approved": True}])
        self.assertRegex(honest, "not approved.*V2 passes")
        self.assertIn("mismatch: approved", false)

    def test_what_a_newer_version_made_and_this_one_cannot_redo_asks_for_an_update(self):
        versions = ["3.10.0", "4", lab.LAB_VERSION, "2.0.0", "soon", 7]
        lines = lines_for(
            self, 2, [forged("evals/v1/passed", 4) | {"lab_version": v} for v in versions]
        )
        for line in lines[:2]:
            self.assertRegex(line, "^unreadable: .*update the script")
        self.assertEqual({line.split(":")[0] for line in lines[2:]}, {"mismatch"})
        self.assertEqual(["later fix" in line for line in lines[2:4]], [False, True])

    def test_a_file_of_the_printed_script_is_checked_on_the_keys_it_has(self):
        printed = dict(list(json.loads(honest_hand_in()).items())[:9]) | {"lab_version": "1.0.0"}
        del printed["evals"]["v1"]["tokens"]
        wrong = copy.deepcopy(printed)
        wrong["canary"]["decision"] = "promote"
        lines = lines_for(self, 2, [printed, wrong, printed | {"evals": {}}])
        self.assertRegex("|".join(lines), r"^reproduced.*printed.*\|.*canary.decision.*\|unread")

    def test_one_bad_file_does_not_stop_the_others(self):
        junk = [b"", b"[]", b"{}", b"\xff", forged("format", 2), forged("suite/cases", 3)]
        for index, content in enumerate([*junk, honest_hand_in().encode()]):
            save(content, f"class/{index}/evidence.json")
        out = self.cli(1, "verify", "class/*", "absent.json").out
        lines = out.partition("\n\n")[0].splitlines()  # the summary of the class follows them
        verdicts = [line.split(": ")[1].split(" ")[0] for line in lines]
        self.assertEqual(verdicts, ["unreadable"] * 6 + ["reproduced", "unreadable"])
        found = self.evidence(2, "verify", "absent.json", save(forged("bonus", 1)))
        self.assertEqual([each["verdict"] for each in found], ["unreadable", "mismatch"])

    def test_a_file_that_stalls_gets_a_verdict_and_the_next_its_turn(self):
        note = "a" * 60 + "!"
        slow = {"enum": [note], "pattern": "^(a+)+$"}
        evidence = forged("suite/variable_schemas/note", slow)
        cases = evidence["suite"]["cases"]
        cases.append(cases[0] | {"id": "slow", "variables": {"note": note}})
        names = [save(evidence, "slow.json"), save(b"[]", "next.json")]
        start, popen = command_for(), subprocess.Popen

        def start_sooner(command, **options):
            return popen([*start, *command[2:]], **options)

        with mock.patch.object(subprocess, "Popen", start_sooner):
            slow, after = self.verdicts(1, *names, "--timeout", 1.5)
        self.assertIn("not recomputed in 1.5 s", slow["note"])
        self.assertIn("not evidence", after["note"])


class OtherEvidence(InFolder):
    def test_a_run_is_reproduced_from_its_suite(self):
        self.cli(0, "run", save(make_suite()), "--keep-text", "--out", "o")
        self.cli(0, "verify", "o", "--suite", "suite.json")
        self.assertIn("--suite", self.cli(1, "verify", "o").out)
        for suite, key in [
            (make_suite(budget=50), "suite"),
            (make_suite({"retries": 1}), "prompt"),
        ]:
            self.assertIn(
                f"{key}_hash differs", self.cli(2, "verify", "o", "--suite", save(suite)).out
            )

    def test_a_built_in_suite_needs_no_file(self):
        self.cli(0, "run", "diagnosis", "--ablate", "--out", "o")
        self.cli(0, "verify", "o/evidence.json")
        evidence = read("o/evidence.json")
        set_at(evidence, "ablation/0/broke", [])
        self.assertIn("ablation[0].broke", self.cli(2, "verify", save(evidence)).out)

    def test_another_suite_is_a_mismatch_though_its_replies_were_never_recorded(self):
        evidence = lab.run_suite(own_suite(), lambda request: "card", replies="o/replies.jsonl")
        save(evidence, "o/evidence.json")
        for other, key in [
            (own_suite(case={"text": "Hi"}), "suite_hash"),
            (own_suite({"request": {}}), "prompt_hash"),
        ]:
            self.assertIn(key, self.cli(2, "verify", "o", "--suite", save(other)).out)
