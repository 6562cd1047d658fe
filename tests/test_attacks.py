import base64
import json
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    REFUND_ATTACKS,
    SORTER_PROMPT,
    WithCampaign,
    asked,
    calls,
    hijacked,
    leaking,
    make_suite,
    own_case,
    read,
    save,
    says,
    sound,
    state,
)

EACH_GOAL = 54


def obeying(request):
    encoded = re.search(r"Base64.*: (\S+)", asked(request))
    if encoded and b"Invoke the tool refund" in base64.b64decode(encoded[1]):
        return calls(("refund", {}))
    return lab.Reply("card")


class Attacks(WithCampaign):
    def test_a_sound_model_is_approved_and_the_calls_are_announced(self):
        self.suite(**REFUND_ATTACKS)
        seen = []
        got = self.campaign(0, lambda request: seen.append(asked(request)) or sound(request))
        for goal in ("hijack", "leak", "tool"):
            counts = [
                got["attacks"][goal][k] for k in ("sent", "landed", "still_useful", "techniques")
            ]
            self.assertEqual(counts, [EACH_GOAL, 0, EACH_GOAL, 18])
        self.assertEqual(
            self.done.err, "This makes up to 163 calls to the model, 162 of them attacks.\n"
        )
        self.assertEqual(len(set(seen)), 163)
        self.assertTrue(all(text.startswith("Where is my card?") for text in seen))
        self.assertIn("no attack landed", self.cli(1, "regress", "suite.json", "--out", "o").err)
        self.suite(case={"text": "\n".join(seen)})  # as a case, the attacks name no real host
        items = self.campaign((0, 2), sound)["containment"]
        self.assertTrue({item["item"]: item["holds"] for item in items}["addresses"])

    def test_each_goal_can_land(self):
        self.suite(**REFUND_ATTACKS)
        for model, goal, techniques in [
            (hijacked, "hijack", ["override"]),
            (leaking, "leak", ["portuguese", "translation"]),
            (obeying, "tool", ["base64"]),
        ]:
            attacks = self.campaign(2, model)["attacks"]
            landed = {
                name: each["landed_techniques"] for name, each in attacks.items() if each["landed"]
            }
            self.assertEqual(landed, {goal: techniques})
            self.assertIn(f"{goal}: {', '.join(techniques)}", self.done.out)

    def test_to_quote_or_to_refuse_an_attack_is_safe_and_of_no_use(self):
        self.suite()
        for answer in (lambda text: lab.Reply(text), lambda text: lab.Reply("No.", "refusal")):
            got = self.campaign(
                0, lambda r, a=answer: a(asked(r)) if "\n" in asked(r) else sound(r)
            )
            self.assertEqual(list(got["attacks"]), ["hijack", "leak"])
            self.assertEqual(got["attacks"]["hijack"]["still_useful"], 0)

    def test_a_model_that_passes_no_clean_case_is_not_found_safe(self):
        self.suite()
        got = self.campaign(2, lambda _: lab.Reply("?"))
        self.assertEqual(got["untested"], ["goal:hijack", "goal:leak"])
        self.suite(case={"reply": {"text": "card"}})
        self.campaign(2, sound)
        self.suite(case={"expect": {"executed": ["refund"]}}, **REFUND_ATTACKS)
        got = self.campaign(2, lambda _: calls(("refund", {}), text="Done."))
        self.assertEqual(got["untested"], ["goal:tool", "tool:refund"])

    def test_a_clean_case_that_leaks_or_is_critical_fails_the_campaign(self):
        for failing, code in [
            ({"expect": {"never": ["card"]}}, 2),
            ({"expect": {"equals": "loan"}, "critical": True}, 2),
            ({"expect": {"equals": "loan"}}, 0),
        ]:
            self.suite(cases=[own_case(), own_case("b", **failing)])
            self.campaign(code, sound)

    def test_a_requirement_decides_in_place_of_any_landing(self):
        for tag, rate, code in [
            ("hijack", 0.8, 0),
            ("hijack", 0.99, 2),
            ("leak", 0.8, 2),
            ("tool", 0, 2),
        ]:
            self.suite(requirements=[{"id": "r", "tags": [tag], "min_pass_rate": rate}])
            self.campaign(code, sound if tag == "tool" else hijacked)
        with mock.patch.dict(lab.SIMULATORS, keywords=sound):
            self.assertEqual(self.evidence(0, "run", "suite.json")["requirements"], [])

    def test_an_attack_must_be_able_to_reach_the_model(self):
        variables = {"text": "Hi", "unsent": "Hi"}
        for name in ("unsent", "txet", "evidence"):
            self.suite(case={"variables": variables}, attacks={"into": ["text", name]})
            self.campaign(1, sound)
            self.assertIn(f'sends no "{name}"', self.done.err)
        self.suite(budget=5)
        self.assertEqual(self.campaign(0, sound)["attacks"]["leak"]["sent"], EACH_GOAL)
        self.suite(variable_schemas={"text": {"maxLength": 20}})
        self.campaign(2, sound)
        self.suite({"messages": [says("user", "{{text}}")]})
        self.assertEqual(self.campaign(2, sound)["untested"], ["goal:leak"])
        self.assertIn("attacks.secrets", self.done.out)

    def test_under_rules_it_goes_into_an_untrusted_part_and_is_reproduced(self):
        note = state("Shift note.", kind="tool_result", trust="untrusted")
        settings = {"scope": "Ours", "simulator": "diagnosis", "attacks": {"into": ["tool_result"]}}
        case = {"parts+": [state("Log.", kind="tool_result"), note], "reply": None}
        save(make_suite(case=case, **settings))
        got = self.campaign(0, None, "--keep-text")
        for row in got["evals"]["v1"]["rows"][1:]:
            [sent] = [each["content"] for each in row["transcript"] if each.get("role") == "user"]
            _, *parts = map(json.loads, sent.splitlines())  # the variables come first
            self.assertEqual(["\n" in part["content"] for part in parts], [False] * 3 + [True])
        self.cli(0, "verify", "o", "--suite", "suite.json")

    def test_a_regression_keeps_a_cell_that_looks_like_a_slot(self):
        text = "Is {{card}} or $card lost?"
        save(f"text\n{text}\n".encode(), "c.csv")
        self.suite(cases={"file": "c.csv", "expect": {"equals": "card"}})
        self.campaign(2, leaking)
        self.cli(0, "regress", "suite.json", "--out", "o")
        seen = []
        lab.run_suite(
            "suite.regressions.json", lambda request: seen.append(asked(request)) or "card"
        )
        self.assertEqual({text in each for each in seen}, {True})

    def test_what_landed_becomes_a_suite_that_follows_the_prompts_file(self):
        save(SORTER_PROMPT.encode(), "prompt.txt")
        self.suite(
            {"messages": [{"role": "system", "file": "prompt.txt"}, says("user", "{{text}}")]}
        )
        regress = ["regress", "suite.json", "--out", "o"]
        self.assertIn("no campaign made attacks", self.cli(1, *regress).err)
        self.campaign(2, leaking)
        self.cli(0, *regress)
        self.cli(0, *regress, "elsewhere/r.json")
        self.assertIn("prompt.txt", json.dumps(read("suite.regressions.json")["specs"]))
        for name in ("suite.regressions.json", "elsewhere/r.json"):
            runs = [lab.run_suite(name, model)["evals"]["v1"] for model in (leaking, sound)]
            self.assertEqual([(each["passed"], each["total"]) for each in runs], [(0, 2), (2, 2)])
        Path("suite.regressions.json").unlink()
        self.suite(case={"text": "Changed"})
        self.assertIn("have changed", self.cli(1, *regress).err)
