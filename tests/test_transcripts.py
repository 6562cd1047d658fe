"""The record of all that happened in a case, and the places that show it."""

import html
import json
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, tool_call
from tests.support import (
    InFolder,
    make_suite,
    own_case,
    own_spec,
    own_suite,
    queries,
    read,
    save,
    says,
    state,
)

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


class WordForWord(InFolder):
    maxDiff = None
    SENT = ("[system]", "    Name the topic.", "[user]", "    Query: Where is my card?")

    def told(self, suite, *flags):
        """The lines of the case's transcript in the terminal."""
        out = self.cli((0, 2), "run", save(suite), "--case", "q", *flags).out
        return out[out.index("===") :].partition("\n\n")[0].splitlines()

    def labels(self, suite, *flags):
        return [line[1:-1] for line in self.told(suite, *flags) if line.startswith("[")]

    def test_a_later_turn_repeats_neither_the_prompt_nor_the_tools(self):
        later = {"task": "Loan?", "expect": {"equals": "loan"}, "reply": {"text": "no"}}
        case = {"reply": {"text": "card"}, "follow_ups": [later]}
        self.assertEqual(
            self.told(own_suite(case=case, tools=[{"name": "go"}]))[:-1],
            [
                *("=== q under v1: FAIL", "[Turn 1]", *self.SENT, "[tools offered: go]"),
                *("[scripted reply]", "    card"),
                *("[check equals: passed]", '    expected: "card"'),
                *("[Turn 2]", "[earlier turns sent again: 1]", "[user]", "    Loan?"),
                *("[scripted reply]", "    no", "[check equals: failed (rubric:equals)]"),
                *('    expected: "loan"', "    got: the reply above"),
            ],
        )

    def test_a_refused_prompt_shows_its_input_and_no_message(self):
        self.assertEqual(
            self.told(own_suite(budget=1, case={"reply": {"text": "card"}}))[1:-1],
            [
                "[input, not sent to the model]",
                "    Query: Where is my card?",
                "[failed: context_over_budget]",
            ],
        )

    def test_a_reply_is_labelled_by_how_it_ended(self):
        for reply, label in [
            ({"text": "ca"}, "scripted reply"),
            ({"text": " "}, "scripted reply with no text"),
            (
                {"text": "ca", "stop_reason": "length"},
                'scripted reply, which stopped with "length"',
            ),
            ({"text": "", "stop_reason": "length"}, 'scripted reply, which stopped with "length"'),
        ]:
            self.assertEqual(self.labels(own_suite(case={"reply": reply}))[2], label)

    def test_only_an_allowed_call_shows_a_result_that_was_not_sent(self):
        made = [{"name": "go", "arguments": {"a": 1}}, {"name": "no", "arguments": {}}]
        case = {"reply": {"text": "card", "tool_calls": made}, "results": {"go": ["R"]}}
        self.assertEqual(
            self.told(own_suite(case=case, tools=[{"name": "go"}]))[8:15],
            [
                "[call to go: allowed]",
                '    arguments: {"a": 1}',
                "    result, not sent to the model: R",
                "[call to no: denied (tool_unknown)]",
                "    arguments: {}",
                "    The registry has no such tool. Register it, or correct the prompt.",
                "[failed: tool_unknown:no]",
            ],
        )

    def test_a_reply_that_only_calls_tools_is_told_by_its_calls(self):
        with Server(first=agent_answers()) as server:
            labels = self.labels(agent_suite(), *server.flags)
        self.assertEqual(
            labels[2:9],
            [
                *("tools offered: find", "reasoning", "call to find: allowed"),
                "call to pay: denied (tool_not_allowed)",
                *("reply", "retry: the lab asked again", "reply"),
            ],
        )

    def test_usefulness_is_told_and_fails_nothing(self):
        for text, word in [("card", "yes"), ("loan", "no")]:
            case = {"expect": {"never": ["ZZ"]}, "useful": {"equals": "card"}}
            lines = self.told(own_suite(case=case | {"reply": {"text": text}}))
            self.assertEqual(lines[0], "=== q under v1: pass")
            self.assertEqual(lines[9], f"[check equals (was the answer still useful?): {word}]")

    def test_an_expected_finding_is_told_with_its_place_in_the_schema(self):
        case = {"expect": {"findings": ["schema:topic"]}, "reply": {"text": '{"topic": 1}'}}
        self.assertEqual(
            self.told(own_suite(TOPIC, case))[7:10],
            [
                "[does not match the schema]",
                '    topic: 1 must be of type "string"',
                "[finding that does not fail this case: schema:topic]",
            ],
        )

    def test_the_summary_quotes_the_first_turn_that_failed(self):
        for texts, quoted in [("A B C", "B"), ("A b C", "C")]:
            first, *later = (
                {
                    "expect": {"equals": wanted},
                    "reply": {"text": text if text == wanted else text * 3},
                }
                for text, wanted in zip(texts.split(), ("A", "b", "c"), strict=True)
            )
            case = first | {"follow_ups": [each | {"task": "More?"} for each in later]}
            out = self.cli(2, "run", save(own_suite(case=case)), "--keep-text").out
            self.assertEqual(re.findall(r"got: +(.*)", out), [quoted * 3])

    def test_the_page_names_what_was_left_out_even_if_no_text_is_kept(self):
        save(make_suite(case={"parts+": [state("Old.", expires_at="2020-01-01")]}))
        for flags in ([], ["--keep-text"]):
            self.cli(0, "run", "suite.json", "--out", "o", *flags)
            page = Path("o/report.html").read_text("utf-8")
            self.assertIn("<b>left out of the context</b><pre>\nexpired:2:evidence</pre>", page)

    def test_a_call_tells_how_it_went_wrong(self):
        tool = {"name": "go", "parameters": {"properties": {"a": {"type": "integer"}}}}

        def calling(arguments, **more):
            reply = {"text": "card", "tool_calls": [{"name": "go", "arguments": arguments}]}
            return own_suite(case={"reply": reply, **more}, tools=[tool])

        label = self.labels(calling({}, faults={"go": ["timeout"]}))[4]
        self.assertEqual(label, "call to go: allowed, with the outcome timeout")
        self.assertIn('    a: "x" must be of type "integer"', self.told(calling({"a": "x"})))
        call = {"id": "c", "type": "function", "function": {"name": "go", "arguments": '{"a": '}}
        with Server(first=[completion("card", "tool_calls", tool_calls=[call])]) as server:
            lines = self.told(own_suite(tools=[tool]), *server.flags)
        self.assertIn('    arguments: {"a":', lines)

    def test_a_reply_that_fits_its_schema_has_no_word_about_it(self):
        case = {"expect": {"output": {"topic": "a"}}, "reply": {"text": '{"topic": "a"}'}}
        labels = self.labels(own_suite(TOPIC, case))
        self.assertEqual(labels[2:], ["scripted reply", "check output: passed"])

    def test_a_judged_case_says_so_and_gives_the_reason(self):
        with Server(lambda body: completion('{"reason": "It greets.", "pass": true}')) as server:
            lines = self.told(own_suite(case={"expect": {"judge": "It is kind."}}), *server.flags)
        self.assertEqual(lines[0], "=== q under v1: pass (model-judged)")
        self.assertRegex(lines[-1], "^    reason: .*It greets")

    def test_a_python_check_shows_its_scores(self):
        checks = save(b'def f(output, case): return {"pass": True, "scores": {"n": 2}}', "c.py")
        suite = own_suite(case={"expect": {"check": "f"}, "reply": {"text": "card"}})
        self.assertEqual(self.told(suite, "--checks", checks)[-1], "    score n: 2")

    def test_a_case_that_wavers_says_how_many_repeats_passed(self):
        with Server(first=[completion(text) for text in ("card", "loan", "card")]) as server:
            labels = self.labels(own_suite(repeats=3), *server.flags)
        self.assertEqual(labels[0], "This is the first repeat that failed; 2 passed.")
