"""Evidence is compared by value, so it survives a program that spells JSON in another way."""

import json
import random

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import (
    AS_BLOCK,
    BY_KEY,
    BY_ROLE,
    CLOSE,
    DONE,
    QUOTING,
    TIMES_OUT,
    WithHandIns,
    amend,
    calling,
    dated,
    example,
    honest_hand_in,
    own_suite,
    read,
    save,
    saved_again,
    set_at,
    student_script,
    typed,
    zipped,
)

BACKWARDS = dict(reversed(QUOTING.items()))
ODD = {"z": 1.0, "a": [2.0, {"y": 0.5, "b": -0.0}], "10": 1e3, "9": 1e22}
NUMBERED = {"name": "close", "arguments": {"z": 1.0, "idempotency_key": "k1", "a": 2.0}}
OWN_ANSWERS = {
    "right": {
        "EXERCISE_1": {"cases": [amend(each, {"variables+": ODD}) for each in DONE[1]["cases"]]},
        "EXERCISE_2": DONE[2] | {"example": example(output={"citations": [], "abstained": True})},
        "EXERCISE_3": DONE[3] | {"schema": BACKWARDS},
        "EXERCISE_4": {
            "tool": CLOSE | {"max_calls": 5.0},
            "cases": [
                BY_ROLE,
                BY_KEY,
                calling("retry", {"executed": ["close"]}, NUMBERED, NUMBERED, **TIMES_OUT),
            ],
        },
        "EXERCISE_5": DONE[5] | {"count": 20.0, "seed": 0.0},
        "EXERCISE_6": {"spec": DONE[6]["spec"] | {"request": {"top_p": 1.0, "temperature": 0.0}}},
    },
    "wrong": {
        "EXERCISE_1": {"zcases": 1.0, "acases": 2.0},
        "EXERCISE_2": DONE[2] | {"example": example(output={"z": 1.0, "a": 2.0})},
        "EXERCISE_3": DONE[3] | {"schema": {"z": "string", **QUOTING, "b": "string"}},
        "EXERCISE_4": DONE[4] | {"tool": {"z": 1.0, **CLOSE, "a": 1.0}},
        "EXERCISE_5": DONE[5] | {"count": 19.0},
        "EXERCISE_6": {"spec": lab.SPEC_V2 | {"examples": [example(ODD, ODD)] * 3}},
    },
}


def v2_with(change):
    return {"SPEC_V2": amend(lab.SPEC_V2, change)}


MINE = dated("mine", {"abstain": False})
OWN_LABS = {
    "a setting": v2_with({"request": {"top_p": 1.0, "temperature": 0.0}}),
    "a rule": v2_with({"instructions+": [lab.rule("limits", ODD)]}),
    "an example": v2_with({"examples+": [example("zzz", {"citations": [], "abstained": True})]}),
    "a last field": v2_with({"schema": QUOTING}),
    "a first field": v2_with({"schema": BACKWARDS}),
    "a last case": {"FIXTURES": [*lab.FIXTURES, amend(MINE, {"variables+": ODD})]},
    "a first case": {"FIXTURES": [amend(MINE, {"variables+": ODD}), *lab.FIXTURES]},
    "a tool": {"TOOLS": [{"name": "go", "max_calls": 2.0, "description": "Go."}, *lab.TOOLS]},
    "a variable": {"GOOD_VARIABLES": ODD | lab.GOOD_VARIABLES},
    "a failing case": {
        "FIXTURES": [*lab.FIXTURES, MINE | {"expect": {"mentions": ["zzz"], "abstain": True}}]
    },
    "fields that no reply has": v2_with({"schema+": {"z": "string", "b": "string"}}),
}


def spellings(evidence):
    """The evidence as it was written, and then with sorted, reversed and shuffled keys."""
    shuffle = random.Random(0).sample
    orders = [list, sorted, reversed, lambda keys: shuffle(list(keys), len(keys))]
    return [evidence, *(saved_again(evidence, order) for order in orders)]


def statuses(row):
    return [row[f"ex{number}"] for number in DONE]


class HandIns(WithHandIns):
    def survives(self, evidence):
        code, verdict = (0, "reproduced") if evidence["approved"] else (2, "not approved")
        seen = [each["status"] for each in evidence["work"]["exercises"]]
        for row in self.rows((code, 2), *spellings(evidence)):
            self.assertEqual((row["verdict"], statuses(row)), (verdict, seen), row["note"])
            self.assertNotIn("statuses", row["note"])
        return seen

    def test_an_unedited_lab_is_reproduced_and_is_not_called_edited(self):
        rows = self.rows(0, *spellings(json.loads(honest_hand_in())))
        self.assertEqual({(row["verdict"], row["note"]) for row in rows}, {("reproduced", "")})

    def test_a_students_own_answers_keep_their_statuses(self):
        self.assertEqual(self.survives(self.proved(**OWN_ANSWERS["right"])), ["done"] * 6)
        self.assertEqual(self.survives(self.proved(**OWN_ANSWERS["wrong"])), ["not_yet"] * 6)

    def test_an_edited_lab_keeps_its_verdict(self):
        for name, edit in OWN_LABS.items():
            with self.subTest(name):
                self.survives(self.proved((0, 2), **edit, EXERCISE_6=DONE[6]))

    def test_an_addition_to_the_gate_keeps_its_verdict(self):
        edit = ('"gate": {"pass_rate"', '"gate": {"max_token_growth": 1.0, "pass_rate"')
        self.process(0, "prove", "--out", "o", script=save(student_script("", "", edit), "lab.py"))
        evidence = read("o/evidence.json")
        self.assertEqual(evidence["suite"]["gate"]["max_token_growth"], 1)
        self.survives(evidence)

    def test_it_is_found_under_any_name_and_paired_with_its_script(self):
        script = student_script("Ana", typed(AS_BLOCK))
        self.process(0, "prove", "--out", "o", script=save(script, "lab.py"))
        for number, evidence in enumerate(spellings(read("o/evidence.json"))):
            with self.subTest(number):
                files = {"ana/upload.txt": json.dumps(evidence, indent=2), "ana/lab.py": script}
                [row] = self.verdicts(0, save(zipped(files), "class.zip"))
                self.assertEqual((row["done"], row["script"]), (6, "same"))

    def test_a_copy_is_still_noticed(self):
        evidence = self.proved(**OWN_ANSWERS["right"])
        copy = saved_again(evidence)
        copy["work"]["student"] = "Rui"
        self.assertRegex(str(self.rows(0, evidence, copy)[0]["same_work_as"]), "Rui.*ex1.*ex6")

    def test_a_number_is_no_flag_and_no_text(self):
        for path, value in [
            ("approved", 1),
            ("evals/v2/pass_rate", True),
            ("evals/v2/passed", "4"),
            ("evals/v2/passed", 4.5),
            ("evals/v1/rows/1/passed", 0),
            ("suite/gate/pass_rate", True),
            ("suite/policy/authorize_purchase", 0),
            ("suite/cases/0/critical", 1),
        ]:
            with self.subTest(path):
                evidence = saved_again(json.loads(honest_hand_in()))
                set_at(evidence, path, value)
                [row] = self.rows(2, evidence)
                self.assertEqual(row["verdict"], "weakened" if "suite" in path else "mismatch")

    def test_the_order_of_a_list_still_matters(self):
        evidence = json.loads(honest_hand_in())
        evidence["evals"]["v1"]["rows"].reverse()
        self.assertEqual(self.rows(2, evidence)[0]["verdict"], "mismatch")


class OtherEvidence(WithHandIns):
    def survives(self, evidence, *inputs):
        names = [save(each, f"{n}.json") for n, each in enumerate(spellings(evidence))]
        for row in self.verdicts((0, 1, 2), *names, *inputs):
            self.assertEqual(row["verdict"], "reproduced", row["note"])

    def test_of_the_built_in_suites(self):
        self.survives(self.evidence(0, "run", "diagnosis", "--ablate"))
        self.survives(self.evidence(0, "fragility", "--inputs", 3, "--repeats", 2))

    def test_of_a_users_suite_on_a_server(self):
        save(own_suite({"request": {"top_p": 1.0}}, gate={"pass_rate": 1.0}))
        inputs = ["--suite", "suite.json", "--replies", "replies.jsonl"]
        with Server(lambda body: completion("card")) as server:
            flags = [*server.flags, *inputs[2:]]
            for command in (
                ["run", "suite.json"],
                ["run", "suite.json", "--request", '{"temperature": 1.0, "seed": 1}'],
                ["release", "suite.json", "v1"],
                ["fragility", "suite.json"],
            ):
                with self.subTest(command):
                    self.survives(self.evidence(0, *command, *flags), *inputs)
