"""What `bad`, `prove` and `verify` say when the course's own data was edited."""

import json
from unittest import mock

import context_system_lab as lab
from tests.support import DONE, InFolder, amend, example, hand_in_bytes, own_spec, save

REFUSED = "gets the spec refused, which is what the guard is for:"
REQUEST = "is only a request, since it lacks a developer's authority."
OVERRULED = "is overruled. It stays as a request, and the developer's value, true, still holds."


class Edits(InFolder):
    def said(self, code, *args, **names):
        with mock.patch.multiple(lab, **names):
            return self.cli(code, *args)

    def fate(self, change):
        out = self.said((0, 2), "prove", SPEC_V2=amend(lab.SPEC_V2, change)).out
        return out.partition("what the lab did with it\n")[2].partition("\n")[0].strip()

    def test_each_added_rule_is_told_its_fate(self):
        for key, value, authority, fate in [
            ("brief", True, "developer", "is in force."),
            ("cite", False, "developer", f"{REFUSED} instruction_conflict:developer:cite."),
            ("brief", True, "user", REQUEST),
            ("cite", True, "user", REQUEST),
            ("cite", False, "user", OVERRULED),
        ]:
            added = {"key": key, "value": value, "authority": authority}
            told = self.fate({"instructions+": [added]})
            self.assertEqual(told, f"The {authority}'s rule `{key}` {fate}")

    def test_each_added_example_is_told_its_fate(self):
        for output, fate in [
            ("abstained=true", "is shown to the model."),
            ("authorized=true", f"{REFUSED} example_contaminated."),
        ]:
            told = self.fate({"examples+": [example("pump", output)]})
            self.assertEqual(told, f'The example "pump" {fate}')

    def test_data_that_is_not_json_is_blamed_on_the_last_edit(self):
        err = self.said(1, "prove", GOOD_VARIABLES={"tenant": object()}).err
        self.assertRegex(err, "^the course's own data: .*; undo your last edit there\n$")

    def test_bad_names_the_finding_that_a_mended_prompt_no_longer_raises(self):
        mended = lab.BAD_VARIABLES | {"criticality": lab.GOOD_VARIABLES["criticality"]}
        err = self.said(1, "bad", BAD_VARIABLES=mended).err
        self.assertIn("should raise variable_empty:criticality, but it did not", err)

    def test_an_edited_script_verifies_no_hand_in(self):
        save(hand_in_bytes("Ana"), "a.json")
        out = self.said(1, "verify", "a.json", "--json", SPEC_V2=lab.SPEC_V2 | {"examples": []}).out
        self.assertEqual(
            json.loads(out)[0]["note"],
            "this script cannot verify a hand-in, because the specs were edited in it; "
            "verify with an unedited copy, as the instructor will",
        )

    def test_a_hand_in_with_a_fourth_spec_is_a_mismatch(self):
        evidence = json.loads(hand_in_bytes("Ana"))
        evidence["suite"]["specs"].append(DONE[6]["spec"] | {"id": "v4"})
        [row] = self.verdicts(2, save(evidence, "a.json"))
        self.assertEqual(row["verdict"], "mismatch")
        self.assertIn("added or edited: the specs", row["note"])

    def test_spaces_in_a_type_of_the_short_schema_change_nothing(self):
        schema = {"tags": "list[ string ] | null"}
        for value, findings in [(["a"], []), (None, []), ([1], ["schema:tags"])]:
            self.assertEqual(lab.validate_output({"tags": value}, schema, []), findings)

    def test_a_v2_that_is_no_spec_of_rules_does_not_stop_the_grading(self):
        for broken in (lab.SPEC_V2 | {"examples": 3}, own_spec()):
            out = self.said(2, "prove", "--json", SPEC_V2=broken, EXERCISE_6=DONE[6]).out
            self.assertEqual(json.loads(out)["work"]["exercises"][5]["status"], "done")
