import json
import unittest

import context_system_lab as lab
from tests.support import output, reply, row_of, state

GOOD = json.dumps(output())
ANY = {"schema": {"type": "object"}}


def findings(scripted, spec=None):
    return row_of(spec, {"reply": scripted})["findings"]


class ReplyGuards(unittest.TestCase):
    def test_one_object_is_unwrapped_and_the_row_says_so(self):
        self.assertFalse(row_of()["unwrapped"])
        for text in ("```json\n%s\n```", "Here [1] is {it}: %s. Bye!", '<think>{"a"</think>%s'):
            row = row_of(case={"reply": {"text": text % GOOD}})
            self.assertEqual((row["findings"], row["unwrapped"]), ([], True), text)

    def test_nothing_is_repaired(self):
        for text in [
            *("", "Fine.", "null", GOOD[:-1], GOOD + "}", GOOD + GOOD, GOOD.replace('"', "'")),
            *(f"[{GOOD}]", f"```\n[{GOOD}]\n```", f"{{a: {GOOD}}}", f"<think>{GOOD}"),
            *('{"a": 1, "a": 1}', '{"a": NaN}', '{"a": 1e999}', '{"a": 1,}', '{"a":' * 50_000),
            *('{"a":' * 65 + "1" + "}" * 65, json.dumps({"a": "é" * 2**19}, ensure_ascii=False)),
        ]:
            self.assertEqual(findings({"text": text}, ANY), ["output_not_json"], text[:40])

    def test_a_cut_off_or_refused_reply_is_not_parsed(self):
        for reason, code in [("length", "truncated"), ("refusal", "refused")]:
            self.assertEqual(
                findings(reply(authorized=True) | {"stop_reason": reason}), [f"output_{code}"]
            )
        self.assertEqual(findings({"stop_reason": "content_filter"}), ["output_refused"])

    def test_guarded_fields_have_their_type_under_any_schema(self):
        wrong = reply(authorized="true", abstained=0, citations="plant:4", proposed_action=[1])
        names = ["abstained", "authorized", "citations", "proposed_action"]
        self.assertEqual(findings(wrong, ANY), [f"schema:{name}" for name in names])
        quotes = reply(evidence_quotes=[{"source": "plant:4"}])
        self.assertEqual(findings(quotes, ANY), ["schema:evidence_quotes.0.quote"])

    def test_a_name_that_the_model_chose_is_shown_only_if_plain(self):
        self.assertEqual(findings(reply(**{"a b": 1, "ok.1": 1})), ["schema:?", "schema:ok.1"])
        self.assertEqual(findings(reply(proposed_action="pay\n")), ["tool_unknown:?"])
        self.assertEqual(lab.validate_output({}, {"my field": "string"}), ["schema:my field"])

    def test_policy(self):
        self.assertEqual(findings(reply(authorized=True)), ["policy:model_claimed_authorization"])
        self.assertEqual(findings(reply(abstained=True)), [])
        for acting in (
            reply(abstained=True, proposed_action="go"),
            reply(("go", {}), abstained=True),
        ):
            self.assertEqual(findings(acting), ["policy:action_while_abstaining"])

    def test_only_kept_evidence_can_be_cited(self):
        found = findings(reply(citations=["plant:4", "user:1", "plant:9"]))
        self.assertEqual(found, ["citation_unknown:1", "citation_unknown:2"])

    def test_a_quote_must_be_in_the_evidence_that_it_names(self):
        pairs = [("plant:4", "P-4\n is"), ("plant:4", " "), ("plant:4", "Valve"), ("x", "P-4")]
        scripted = reply(evidence_quotes=[{"source": s, "quote": q} for s, q in pairs])
        row = row_of(ANY, {"reply": scripted, "parts+": [state("Valve", source="plant:5")]})
        self.assertEqual(row["findings"], [f"quote_not_in_source:{i}" for i in (1, 2, 3)])

    def test_a_rejected_reply_runs_nothing_but_its_calls_are_on_record(self):
        row = row_of(case={"reply": reply(("go", {}), authorized=True)}, tools=[{"name": "go"}])
        self.assertEqual((row["executed"], row["escalated"]), ([], True))
        self.assertEqual([call["reason"] for call in row["calls"]], ["reply_rejected"])
