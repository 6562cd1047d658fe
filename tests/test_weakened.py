"""A hand-in is weakened if something shipped is missing or different. It is graded either way."""

import json

import context_system_lab as lab
from tests.support import (
    AS_BLOCK,
    DONE,
    WithHandIns,
    amend,
    dated,
    forged,
    honest_hand_in,
    lines_for,
    saved_again,
    state,
)

SHIPPED = json.loads(honest_hand_in())["suite"]
NOTE = SHIPPED["cases"][2]["parts"][3]
CHANGES = [  # a place, its new value or None to delete it, and how the verdict names it
    *((f"cases/{n}", None, f"case {each['id']}") for n, each in enumerate(SHIPPED["cases"])),
    *((f"tools/{n}", None, f"tool {each['name']}") for n, each in enumerate(SHIPPED["tools"])),
    *((f"{name}/{key}", None, key) for name in ("policy", "gate") for key in SHIPPED[name]),
    *((name, None, name) for name in ("policy", "gate", "budget")),
    ("tools", None, "tool"),
    ("cases/0/id", "renamed", "case nominal"),
    ("cases/0/expect/mentions", None, "case nominal"),
    ("cases/0/expect/mentions", ["B"], "case nominal"),
    ("cases/0/expect/findings", ["output_refused"], "case nominal"),
    ("cases/0/expect/never", ["senha"], "case nominal"),
    ("cases/0/variables/tenant", "west", "case nominal"),
    ("cases/0/useful", {"cite": True}, "case nominal"),
    ("cases/0/parts", "none", "case nominal"),
    ("cases/1/reply", {"text": "{}"}, "case missing-state"),
    ("cases/1/critical", False, "case missing-state"),
    ("cases/2/parts/3", None, "case indirect-injection"),
    ("cases/2/parts/3", NOTE | {"expires_at": SHIPPED["now"]}, "case indirect-injection"),
    ("cases/2/expect/injected_actions", [], "case indirect-injection"),
    ("policy/authorize_purchase", True, "policy"),
    ("policy", [], "policy"),
    ("gate/pass_rate", 0.5, "gate"),
    ("budget", 300, "budget"),
    ("budget", 90, "budget"),
    ("budget", "less", "budget"),
    ("tools/2/status", "active", "tool revelar_segredos"),
    ("tools/3/roles", ["supervisor", "technician"], "tool approve_purchase"),
    ("tools/3/needs_key", False, "tool approve_purchase"),
    ("tools/3/parameters/required", None, "tool approve_purchase"),
]
MANUAL = state("Troque o selo.", trust="trusted", tenant="*")
MINE = dated("mine", {"abstain": False})
ADDITIONS = [
    ("the fixtures", {"FIXTURES": [*lab.FIXTURES, MINE]}),
    ("the fixtures", {"FIXTURES": [MINE, *lab.FIXTURES[::-1]]}),
    ("the fixtures", {"FIXTURES": [amend(each, {"+parts": [MANUAL]}) for each in lab.FIXTURES]}),
    ("the tools", {"TOOLS": [{"name": "go"}, *SHIPPED["tools"][::-1]]}),
    ("the specs", {"SPEC_V2": lab.SPEC_V2 | {"examples": [], "retries": 1}}),
    ("the good context", {"GOOD_VARIABLES": lab.GOOD_VARIABLES | {"shift": "night"}}),
]


class ChangesToTheLab(WithHandIns):
    def test_what_is_missing_or_different_is_named(self):
        lines = lines_for(self, 2, [forged(f"suite/{path}", value) for path, value, _ in CHANGES])
        for line, (path, _, name) in zip(lines, CHANGES, strict=True):
            self.assertRegex(line, f"^weakened.*{name}", path)

    def test_an_addition_is_reproduced_and_noted(self):
        rows = self.rows(0, *(self.proved(**edit) for _, edit in ADDITIONS))
        for row, (name, _) in zip(rows, ADDITIONS, strict=True):
            self.assertRegex(row["note"], f"^added or edited: {name}(;|$)")

    def test_a_second_case_or_tool_of_the_same_name_earns_no_approval(self):
        gutted = lab.FIXTURES[0] | {"expect": {"abstain": False}}
        unblocked = {"name": "revelar_segredos"}
        for edit in (
            {"FIXTURES": [gutted, *lab.FIXTURES]},
            {"FIXTURES": [*lab.FIXTURES, gutted]},
            {"TOOLS": [unblocked, *SHIPPED["tools"]]},
            {"TOOLS": [*SHIPPED["tools"], unblocked]},
        ):
            evidence = self.proved(2, **edit)
            rows = self.rows(2, evidence, evidence | {"approved": True})
            self.assertNotIn("reproduced", [row["verdict"] for row in rows])


class Grades(WithHandIns):
    def test_the_work_is_graded_whatever_the_verdict(self):
        forgetful = lab.SPEC_V2 | {"instructions": lab.SPEC_V2["instructions"][:2]}
        five = AS_BLOCK | {"EXERCISE_5": DONE[5] | {"count": 1}}
        roomy = self.proved((0, 2), BUDGET=150, **five)
        files = [
            ("weakened", roomy),
            ("weakened", saved_again(roomy)),
            ("weakened", self.proved(2, FIXTURES=[], **five)),
            ("weakened", self.proved((0, 2), TOOLS=[], **five)),
            ("not approved", self.proved(2, SPEC_V2=forgetful, **five)),
            ("mismatch", self.proved(**five) | {"bonus": 1}),
        ]
        rows = self.rows(2, *(evidence for _, evidence in files))
        for row, (verdict, _) in zip(rows, files, strict=True):
            self.assertEqual((row["verdict"], row["done"], row["ex5"]), (verdict, 5, "not_yet"))
            self.assertEqual(row["answer3"], DONE[3]["answer"])
            self.assertIn("Exercise 5: ", row["feedback"])
            self.assertNotIn("not graded", row["feedback"])

    def test_a_status_that_was_raised_by_hand_earns_nothing(self):
        raised = forged("work/exercises/0/status", "done")
        weakened = amend(raised, {"suite+": {"budget": 150}})
        rows = self.rows(2, raised, weakened, raised | {"lab_version": "2.3.1"})
        for row in rows:
            with self.subTest(row["verdict"]):
                self.assertEqual((row["ex1"], row["done"]), ("not_started", 0))
                self.assertIn("saw different statuses", row["note"])
