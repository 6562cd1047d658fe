"""What a check says of a turn that has no output."""

import context_system_lab as lab
from tests.support import InFolder, calls, own_row, own_suite, save

ONLY_CALLS = calls(("go", {}))
CUT_OFF = lab.Reply("card", "length")
NO_ANSWER = "The model only called tools, and gave no answer. Set `max_steps` in the spec."
TEXT_CHECKS = {
    "equals": "card",
    "one_of": ["card", "loan"],
    "mentions": ["card"],
    "matches": {"type": "string"},
}


def row_for(answer, expect):
    return own_row(answer, None, {"expect": expect}, tools=[{"name": "go"}])


class NoOutput(InFolder):
    def test_a_check_of_the_text_fails_on_calls_alone_and_says_why(self):
        for key, wanted in TEXT_CHECKS.items():
            with self.subTest(key):
                self.assertIs(row_for("card", {key: wanted})["passed"], True)
                row = row_for(ONLY_CALLS, {key: wanted})
                [failure] = row["failures"]
                self.assertNotIn("ungraded", failure)
                self.assertEqual((row["passed"], row["causes"]), (False, {failure: NO_ANSWER}))

    def test_a_check_of_the_calls_needs_no_text(self):
        for expect in ({"executed": ["go"]}, {"calls": [{"name": "go"}]}, {"never": ["ZZ"]}):
            self.assertEqual(row_for(ONLY_CALLS, expect)["failures"], [], expect)

    def test_a_rejected_reply_fails_once_and_not_again_for_each_check_of_its_text(self):
        for answer, finding in [(CUT_OFF, "output_truncated"), ("", "output_empty")]:
            self.assertEqual(row_for(answer, TEXT_CHECKS)["failures"], [finding])
            failures = row_for(answer, {"executed": ["go"]})["failures"]
            self.assertEqual(failures, [finding, "rubric:executed"])

    def test_a_check_beside_an_expected_rejection_is_ungraded(self):
        stopped = {"findings": ["output_truncated"]}
        self.assertEqual(row_for(CUT_OFF, stopped)["failures"], [])
        for key, wanted in TEXT_CHECKS.items():
            failures = row_for(CUT_OFF, stopped | {key: wanted})["failures"]
            self.assertEqual(failures, [f"rubric:ungraded:{key}"])

    def test_a_check_beside_an_expected_refusal_of_the_prompt_is_ungraded(self):
        expect = {"findings": ["context_over_budget"], "equals": "card"}
        row = own_row("card", None, {"expect": expect}, budget=1)
        self.assertEqual(row["failures"], ["rubric:ungraded:equals"])

    def test_the_suite_is_blamed_only_if_it_expected_the_rejection(self):
        for expected, is_blamed in [({}, False), ({"findings": ["output_not_json"]}, True)]:
            case = {"expect": expected | {"output": {"topic": "a"}}, "reply": {"text": "Sure!"}}
            save(own_suite({"schema": {"topic": "string"}}, case))
            out = self.cli(2, "run", "suite.json", "--case", "q").out
            self.assertIn("output_not_json", out)
            told = ["[check output: failed" in out, "Remove this check" in out]
            self.assertEqual(told, [is_blamed] * 2)
