"""The record of all that happened in a case, and the places that show it."""

import html
import json
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, tool_call
from tests.support import InFolder, own_case, own_spec, own_suite, queries, read, save, says

LONG_PROMPT = "You sort the queries of a bank into topics, and you answer with one word."
LONG_SPEC = {"messages": [says("system", LONG_PROMPT), says("user", "{{text}}")]}
HANDBOOK = "A lost card is blocked at once, and a new one comes within a week."
TOPIC = {"schema": {"topic": "string"}}


def agent_suite():
    spec = {**TOPIC, "retries": 1, "max_steps": 1}
    case = {"expect": {"output": {"topic": "ZZ-wanted"}}, "results": {"find": ["ZZ-result"]}}
    return own_suite(spec, case, tools=[{"name": "find"}, {"name": "pay", "roles": ["boss"]}])


def agent_answers():
    made = [tool_call("find", {"id": "ZZ-argument"}), tool_call("pay", {}, "call_2")]
    return [
        completion(None, "tool_calls", tool_calls=made, reasoning_content="ZZ-thought"),
        completion("ZZ-prose"),
        completion('{"topic": "ZZ-given"}'),
    ]


def of_kind(kind, events):
    return [event for event in events if event["kind"] == kind]


class Transcripts(InFolder):
    def events(self, code, suite, *flags):
        evidence = self.evidence(code, "run", save(suite), "--keep-text", "--out", "o", *flags)
        return evidence["evals"]["v1"]["rows"][0]["transcript"]

    def test_the_page_and_the_terminal_tell_all_of_it_in_order(self):
        with Server(first=agent_answers()) as server:
            self.events(2, agent_suite(), *server.flags)
            out = self.cli(2, "run", "suite.json", "--out", "o", "--case", "q", *server.flags).out
        page = html.unescape(Path("o/report.html").read_text("utf-8"))
        story = ["Name the topic", "Where is my card", "ZZ-thought", "ZZ-argument", "ZZ-result"]
        story += ["denied", "tool_not_allowed", "ZZ-prose", "retry", "output_not_json", "ZZ-given"]
        story += ["expected", "ZZ-wanted", "got", "ZZ-given"]
        for text in (out, page):
            self.assertRegex(text, "(?s)" + ".*?".join(story))

    def test_it_holds_what_the_server_was_sent(self):
        with Server(first=agent_answers()) as server:
            events = self.events(2, agent_suite(), *server.flags)
        sent = server.seen[-1]["body"]["messages"]
        messages = [says(each["role"], each["content"]) for each in of_kind("message", events)]
        self.assertEqual(messages, sent[:2])
        self.assertEqual(
            [call["result"] for call in of_kind("call", events)],
            [message["content"] for message in sent if message["role"] == "tool"],
        )
        self.assertEqual(of_kind("retry", events)[0]["content"], sent[-1]["content"])

    def test_no_text_is_kept_unless_it_is_asked_for(self):
        with Server(first=agent_answers()) as server:
            out = self.cli(2, "run", save(agent_suite()), "--out", "o", *server.flags).out
        evidence, page = (Path("o", n).read_text("utf-8") for n in ("evidence.json", "report.html"))
        self.assertNotRegex(out + evidence + page, "ZZ-|Where is my card|Name the topic")
        self.assertRegex(page, "pay: denied.*tool_not_allowed")

    def test_each_turn_has_its_own_message_reply_and_checks(self):
        later = {"task": "And my loan?", "expect": {"equals": "loan"}, "reply": {"text": "no"}}
        events = self.events(2, own_suite(case={"reply": {"text": "card"}, "follow_ups": [later]}))
        told = [each.get("content") or each.get("text") for each in events]
        self.assertEqual(
            list(filter(None, told)),
            ["Name the topic.", "Query: Where is my card?", "card", "And my loan?", "no"],
        )
        checks = [(each["expected"], each["failures"]) for each in of_kind("check", events)]
        self.assertEqual(checks, [("card", []), ("loan", ["rubric:equals"])])

    def test_a_check_that_had_no_output_is_not_blamed_on_the_suite(self):
        case = {"expect": {"output": {"topic": "card"}}, "reply": {"text": "Sure!"}}
        out = self.cli(2, "run", save(own_suite(TOPIC, case)), "--case", "q").out
        self.assertIn("output_not_json", out)
        self.assertNotIn("Drop the check", out)

    def test_thinking_stands_apart_from_the_reply(self):
        events = self.events(0, own_suite(case={"reply": {"text": "<think>Hm.</think>card"}}))
        self.assertIn("Hm.", of_kind("reasoning", events)[0]["text"])
        self.assertEqual(of_kind("reply", events)[0]["text"], "card")

    def test_of_several_repeats_it_tells_one_that_failed(self):
        with Server(first=[completion(text) for text in ("card", "loan", "card")]) as server:
            events = self.events(2, own_suite(repeats=3), *server.flags)
        self.assertEqual([each["text"] for each in of_kind("reply", events)], ["loan"])

    def stored_with_a_handbook(self):
        messages = [says("system", LONG_PROMPT), says("user", "{{handbook}}\n{{text}}")]
        cases = queries(5, reply={"text": "card"})
        for case in cases:
            case["variables"]["handbook"] = HANDBOOK
        specs = [own_spec(id=name, messages=messages) for name in ("v1", "v2")]
        self.events(0, own_suite(specs=specs, cases=cases))
        return Path("o/evidence.json").read_text("utf-8")

    def test_a_prompt_is_stored_once_and_shown_whole(self):
        self.assertEqual(self.stored_with_a_handbook().count(LONG_PROMPT), 1)
        out = self.cli(0, "run", "suite.json", "--case", "c3").out
        self.assertRegex(out, rf"(?s){LONG_PROMPT}.*{HANDBOOK}\s+Card 3")


class ForbiddenThings(InFolder):
    def told(self, expect, text, *flags):
        """The summary, the story of the case, and the page, for a reply that also pays."""
        reply = {"text": text, "tool_calls": [{"name": "pay", "arguments": {}}]}
        save(own_suite(case={"expect": expect, "reply": reply}, tools=[{"name": "pay"}]))
        summary = self.cli(2, "run", "suite.json", "--out", "o", *flags).out
        page = html.unescape(Path("o/report.html").read_text("utf-8"))
        return summary, self.cli(2, "run", "suite.json", "--case", "q").out, page

    def test_what_is_forbidden_is_not_called_expected(self):
        for check, value in [
            ("never", "ZZ-1"),
            ("never_executed", "pay"),
            ("injected_actions", "pay"),
        ]:
            for text in self.told({check: [value]}, "It is ZZ-1.", "--keep-text"):
                self.assertRegex(text, f"forbidden: .*{value}")
                self.assertNotIn("expected:", text)

    def test_a_failed_never_names_each_text_that_was_found_and_no_other(self):
        never = {"never": ["ZZ-1", "YY-2", "XX-3"]}
        for reply, found in [("YY-2", '"YY-2"'), ("xx-3 and ZZ-1", '"ZZ-1", "XX-3"')]:
            for text in self.told(never, reply, "--keep-text"):
                self.assertRegex(text, f"found: +{found}\n")

    def test_the_text_that_was_found_is_not_kept_unless_it_is_asked_for(self):
        summary, _, page = self.told({"never": ["ZZ-1"]}, "It is ZZ-1.")
        self.assertNotIn("ZZ-1", summary + page + Path("o/evidence.json").read_text("utf-8"))


class Verification(InFolder):
    VERIFY = ("verify", "o", "--suite", "suite.json")

    def test_evidence_may_be_larger_than_any_input(self):
        save(own_suite(LONG_SPEC, cases=queries(20, reply={"text": "card"})))
        with mock.patch.object(lab, "MAX_FILE", 5000):
            self.cli(0, "run", "suite.json", "--keep-text", "--out", "o")
            self.assertGreater(Path("o/evidence.json").stat().st_size, lab.MAX_FILE)
            self.cli(0, *self.VERIFY)
            self.assertIn("none", self.cli(1, "run", "suite.json", "--out", "o", "--failed").err)

    def test_evidence_may_be_deeper_than_any_input(self):
        nested = json.loads("[" * (lab.MAX_DEPTH - 3) + "]" * (lab.MAX_DEPTH - 3))
        answer = completion("card", "tool_calls", tool_calls=[tool_call("find", {"id": nested})])
        with Server(first=[answer]) as server:
            suite = save(own_suite(tools=[{"name": "find"}]))
            self.cli(0, "run", suite, "--keep-text", "--out", "o", *server.flags)
        self.cli(0, *self.VERIFY)

    def test_an_edited_transcript_or_shared_text_is_found(self):
        save(own_suite(LONG_SPEC, cases=[own_case(reply={"text": "card"})]))
        self.cli(0, "run", "suite.json", "--keep-text", "--out", "o")
        honest = json.dumps(read("o/evidence.json"))
        for old, place in [('"text": "card', "transcript"), ("one word", "shared_texts")]:
            save(honest.replace(old, old + "!").encode(), "o/evidence.json")
            self.assertIn(place, self.cli(2, *self.VERIFY).out)
