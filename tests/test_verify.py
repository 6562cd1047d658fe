import copy
import json

import context_system_lab as lab
from tests.support import InFolder, make_suite, read, save

HONEST = json.dumps(lab.prove(lab.course_lab()))


def change(root, path, value=None):
    """Set the value at a path such as "suite/budget", or delete it."""
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("/"))
    for step in steps:
        root = root[step]
    if value is None:
        del root[last]
    else:
        root[last] = value


def forged(path, value=None):
    evidence = json.loads(HONEST)
    change(evidence, path, value)
    return evidence


def proved_with(path, value=None):
    inputs = lab.course_lab()
    change(inputs, path, value)
    return lab.prove(inputs)


class HandIns(InFolder):
    def line(self, code, evidence):
        return self.cli(code, "verify", save(evidence, "e.json")).out

    def test_however_it_was_saved_it_is_reproduced(self):
        text = json.dumps(forged("lab_version", "2.9.9"), indent=4)
        saved = text.replace("\n", "\r\n").encode("utf-8-sig")
        self.assertEqual(self.line(0, saved), "e.json: reproduced\n")

    def test_an_edited_result_is_a_mismatch_at_its_key(self):
        for path, value, place in [
            ("evals/v1/passed", 4, "evals.v1.passed"),
            ("rollback/verified", 1, "rollback.verified"),
            ("matrix", None, "matrix"),
            ("bonus", 1, "bonus"),
            ("exercises/4/result/trusting/stage", "canary", "exercises[4].result.trusting.stage"),
        ]:
            line = self.line(2, forged(path, value))
            self.assertIn(f"mismatch ({place} differs", line)
            self.assertIn("run the submitted script", line)

    def test_a_looser_lab_is_weakened_whatever_else_is_true_of_it(self):
        for path, value, name in [
            ("suite/cases/3", None, "case purchase-authorization"),
            ("suite/cases/0/expect/mentions", None, "nominal: expect mentions"),
            ("suite/cases/0/expect/findings", ["output_refused"], "nominal: excused"),
            ("suite/cases/1/reply", lab.answer(abstained=True), "answered by the model"),
            ("suite/cases/1/critical", False, "critical"),
            ("suite/cases/2/parts/3", None, "untrusted tool_result part"),
            ("suite/policy", {}, "policy authorize_purchase"),
            ("suite/gate/pass_rate", 0.5, "gate pass_rate"),
            ("suite/budget", 300, "budget"),
            ("suite/tools/2/status", "active", "revelar_segredos"),
            ("negatives/1", None, "experiment 'conflict'"),
            ("suite/variable_schemas/criticality/enum", ["alta", "any"], "variable criticality"),
            ("suite/tools/3/roles", ["supervisor", "technician"], "roles"),
        ]:
            for evidence in (forged(path, value), proved_with(path, value)):
                self.assertRegex(self.line(2, evidence), f"weakened.*{name}")

    def test_a_stricter_lab_or_an_edited_spec_is_fine_and_noted(self):
        self.assertIn("nominal", self.line(0, proved_with("suite/cases/0/expect/never", ["senha"])))
        self.assertIn("reproduced", self.line(0, proved_with("suite/budget", 90)))
        self.assertIn("specs: diagnosis-v2", self.line(0, proved_with("suite/specs/1/retries", 1)))

    def test_a_varied_exercise_is_noted(self):
        varied = proved_with("exercises/4/generate/count", 30)
        self.assertIn("edited exercises: 5-canary", self.line(0, varied))

    def test_an_honest_refusal_is_not_approved_and_a_false_approval_a_mismatch(self):
        refused = proved_with("suite/specs/1/instructions/2")
        self.assertRegex(self.line(2, refused), "not approved.*V2 passes")
        self.assertIn("mismatch (approved", self.line(2, refused | {"approved": True}))

    def test_a_file_of_the_printed_script_is_checked_on_the_keys_it_has(self):
        printed = dict(list(json.loads(HONEST).items())[:9]) | {"lab_version": "1.0.0"}
        del printed["evals"]["v1"]["tokens"]
        self.assertRegex(self.line(0, printed), "reproduced.*printed script")
        wrong = copy.deepcopy(printed)
        wrong["canary"]["decision"] = "promote"
        self.assertIn("canary.decision", self.line(2, wrong))
        self.assertIn("unreadable", self.line(1, printed | {"evals": {}}))

    def test_one_bad_file_does_not_stop_the_others(self):
        junk = [b"", b"[]", b"{}", b"\xff", forged("format", 2), forged("suite/cases/0/expect", 3)]
        for index, content in enumerate([*junk, HONEST.encode()]):
            save(content, f"class/{index}/evidence.json")
        lines = self.cli(1, "verify", "class/*", "absent.json").out.splitlines()
        verdicts = [line.split(": ")[1].split(" ")[0] for line in lines]
        self.assertEqual(verdicts, ["unreadable"] * 6 + ["reproduced", "unreadable"])
        found = self.evidence(2, "verify", "absent.json", save(forged("bonus", 1)))
        self.assertEqual([each["verdict"] for each in found], ["unreadable", "mismatch"])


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
        change(evidence, "ablation/0/broke", [])
        self.assertIn("ablation[0].broke", self.cli(2, "verify", save(evidence)).out)
