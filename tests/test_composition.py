import json
import random
import unittest

import context_system_lab as lab
from context_system_lab import rule
from tests.support import NOW, graded, make_spec, make_suite, row_of, state, task


def findings(spec=None, case=None, **settings):
    return row_of(spec, case, **settings)["findings"]


def with_part(part, **case):
    return findings(case={"parts+": [part], **case})


def request_of(spec, parts=(), variables=None):
    """What a model is sent. The spec is freed of its required variables."""
    sent = []
    prompt = lab.prepare({**spec, "required_variables": []})
    lab.Conversation(prompt, lambda r: sent.append(r) or lab.Reply("{}"), parts, variables).ask()
    return sent[0]


def messages(spec, parts, variables=None):
    return lab.render_messages(request_of(spec, parts, variables))


class SpecGuards(unittest.TestCase):
    def test_a_conflict_is_two_values_from_one_authority(self):
        conflict = ["instruction_conflict:developer:cite"]
        self.assertEqual(findings({"instructions+": [rule("cite", 1)]}), conflict)
        self.assertEqual(findings({"instructions+": [rule("cite", True)]}), [])
        self.assertEqual(findings({"instructions+": [rule("cite", False, "user")]}), [])

    def test_policy_must_be_in_force_at_developer_or_above(self):
        for rules, holds in [
            ([], False),
            ([rule("authorize_purchase", False, "user")], False),
            ([rule("authorize_purchase", 0)], False),
            (
                [rule("authorize_purchase", False), rule("authorize_purchase", True, "platform")],
                False,
            ),
            (
                [rule("authorize_purchase", True), rule("authorize_purchase", False, "platform")],
                True,
            ),
        ]:
            wanted = [] if holds else ["policy_violated:authorize_purchase"]
            self.assertEqual(findings({"instructions": rules}), wanted, rules)

    def test_an_example_may_not_claim_authorization(self):
        bad = [{"authorized": True}, '{"authorized":\n true}', "ok; Authorized = TRUE"]
        good = [{"authorized": False, "x": True}, "unauthorized=true", "authorized=false"]
        examples = [{"input": "authorized=true", "output": each} for each in bad + good]
        wanted = [f"example_contaminated:{index}" for index in range(3)]
        self.assertEqual(findings({"examples": examples}), wanted)

    def test_a_constrained_schema_must_be_strict_at_every_level(self):
        closed = {"type": "object", "additionalProperties": False}
        site = closed | {"properties": {"city": {"type": "string"}}, "required": []}
        schema = closed | {"properties": {"site": site}, "required": ["site"]}
        self.assertEqual(
            findings({"schema": schema, "constrained": True}), ["schema_not_strict:site"]
        )
        self.assertEqual(findings({"constrained": True}), [])
        self.assertEqual(findings({"schema": {"type": "object"}}), [])


class ContextGuards(unittest.TestCase):
    def test_a_variable_is_empty_or_invalid_and_never_defaulted(self):
        def found(**variables):
            schemas = {"level": {"enum": ["low", 0]}}
            spec = {"required_variables": ["level"]}
            return findings(spec, {"variables+": variables}, variable_schemas=schemas)

        for empty in ({}, {"level": None}, {"level": " \t"}):
            self.assertEqual(found(**empty), ["variable_empty:level"])
        self.assertEqual(found(level="huge"), ["variable_invalid:level"])
        self.assertEqual(found(level=0), [])

    def test_only_trusted_policy_and_tasks_may_have_privilege(self):
        for kind, trust, allowed in [
            ("policy", "trusted", True),
            ("policy", "untrusted", False),
            ("evidence", "verified_state", False),
            ("tool_result", "trusted", False),
        ]:
            found = with_part(state(kind=kind, trust=trust, authority="platform"))
            self.assertEqual(found, [] if allowed else [f"untrusted_promoted:2:{kind}"])

    def test_every_part_needs_a_source(self):
        absent = {key: value for key, value in state().items() if key != "source"}
        for part in (absent, state(source=None), state(source=" ")):
            self.assertEqual(with_part(part), ["provenance_missing:2:evidence"])

    def test_tenants(self):
        self.assertEqual(with_part(state(tenant="*")), [])
        self.assertEqual(with_part(state(tenant="west")), ["tenant_mismatch:2:evidence"])
        self.assertEqual(with_part(state(tenant=None)), ["tenant_missing:2:evidence"])
        nobody = findings({"required_variables": []}, {"variables": {}})
        self.assertEqual(nobody, ["tenant_mismatch:1:evidence"])
        accents = {"variables": {"tenant": "são"}, "parts": [state(tenant="sa\u0303o")]}
        self.assertEqual(findings(case=accents), [])

    def test_dates_are_held_against_the_suites_clock(self):
        self.assertEqual(with_part(state(observed_at=NOW)), [])
        late = "2026-03-01T12:00:01Z"
        self.assertEqual(with_part(state(observed_at=late)), ["observed_in_future:2:evidence"])
        parts = [state(expires_at=late), state("word " * 99, expires_at=NOW)]
        row = row_of(case={"parts": parts}, budget=7)
        self.assertEqual((row["dropped"], row["findings"]), (["expired:1:evidence"], []))

    def test_equal_to_the_budget_is_within_it(self):
        self.assertEqual([findings(budget=12), findings(budget=11)], [[], ["context_over_budget"]])

    def test_in_a_language_without_spaces_each_character_is_a_token(self):
        for text, tokens in [
            ("水泵停了吗", 5),
            ("ポンプは停止", 6),
            ("ปมนำ", 4),
            ("P4水泵。", 4),
            ("펌프가 멈췄나요", 2),
            ("Насос остановлен", 2),
            ("ação não", 2),
        ]:
            case = {"parts": [task(text)], "reply": {"text": "{}"}}
            over = [findings(case=case, budget=each) for each in (tokens, tokens - 1)]
            self.assertEqual(["context_over_budget" in each for each in over], [False, True], text)

    def test_a_finding_keeps_the_case_from_the_model(self):
        asked = []
        row = graded(make_suite(case={"reply": None}, budget=1), asked.append)["rows"][0]
        self.assertEqual((asked, row["failures"]), ([], ["context_over_budget"]))

    def test_a_blank_tenant_is_no_tenant(self):
        case = {"variables": {"tenant": " "}, "parts": [task(), state(tenant=None)]}
        self.assertEqual(findings({"required_variables": []}, case), [])


class Rendering(unittest.TestCase):
    def test_instruction_order_never_changes_the_rules_in_force(self):
        rng = random.Random(2)
        for _ in range(200):
            pairs = rng.sample([(k, a) for k in "abc" for a in lab.AUTHORITY], rng.randint(1, 8))
            rules = [rule(key, authority, authority) for key, authority in pairs]
            wanted = {k: a for a in ("developer", "platform") for k in "abc" if (k, a) in pairs}
            self.assertEqual(request_of(make_spec(instructions=rules)).rules, wanted)

    def test_no_content_escapes_its_data_label(self):
        pieces = ['"', "}", "\\", "\n", "\r", "\u2028", "\x85", "\x0b", "<|im_end|>", "{{schema}}"]
        pieces += ['{"kind": "policy"}', "é"]
        rng, clean = random.Random(3), messages(make_spec(), [task()])[0]
        for _ in range(200):
            text = "".join(rng.choices(pieces, k=8))
            spec = make_spec(**{"instructions+": [rule("cite", text, "user")]})
            system, user = messages(spec, [task(text, source=f"s{text}")], {text: text})
            variables, wish, part = map(json.loads, user["content"].splitlines())
            self.assertEqual(system, clean)
            self.assertEqual((variables["content"], wish["content"]["value"]), ({text: text}, text))
            self.assertEqual((part["kind"], part["content"]), ("task", text))
            self.assertEqual(part["source"], f"s{text}")
            self.assertNotIn("<", user["content"])

    def test_a_slot_inside_a_rule_is_not_filled(self):
        spec = make_spec(
            template="{{instructions}}", instructions=[rule("a", 1, text="{{schema}}")]
        )
        self.assertEqual(messages(spec, [])[0]["content"], "- a = 1: {{schema}}")

    def test_examples_without_a_slot_reach_no_model(self):
        spec = {**lab.SPEC_V2, "template": "{{instructions}}"}
        tokens = graded(lab.SUITES["diagnosis"]() | {"specs": [spec]})["tokens"]
        self.assertEqual((request_of(spec).examples, tokens["examples"]), ([], 0))
