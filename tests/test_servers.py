"""Servers and SDKs, as their own docs describe them."""

import base64
import json
import os
import time
import urllib.parse
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said, tool_call
from tests.support import InFolder, calls, own_case, own_row, own_suite, queries, read, save


def agent(case=None, **more):
    return save(own_suite({"max_steps": 2}, case, **{"tools": [{"name": "look"}], **more}))


def asking(call, **more):
    return completion(None, "tool_calls", tool_calls=[call], **more)


class Servers(InFolder):
    def ran(self, code, suite, *first):
        with Server(lambda body: completion("card"), first) as server:
            got = self.evidence(code, "run", suite, *server.flags, "--jobs", 1)
        self.cli(code, "verify", "--suite", suite)
        return got, got["evals"]["v1"]["rows"], [each["body"] for each in server.seen]

    def test_a_broken_call_goes_back_in_a_valid_form_and_keeps_its_finding(self):
        for name, arguments, finding, echoed in [
            ("look", '{"id": ', "tool_arguments:look", "look"),
            ("look<|channel|>", "{}", "tool_unknown:?", "look__channel__"),
        ]:
            call = {"id": "c", "function": {"name": name, "arguments": arguments}}
            _, [row], sent = self.ran(2, agent(), asking(call))
            self.assertEqual(row["findings"], [finding])
            function = sent[1]["messages"][-2]["tool_calls"][0]["function"]
            self.assertEqual(function, {"name": echoed, "arguments": "{}"})

    def test_reasoning_goes_back_in_its_own_field(self):
        for thought in ({"reasoning_content": ""}, {"reasoning_details": [{"signature": "x"}]}):
            _, _, sent = self.ran(0, agent(), asking(tool_call("look", {}), **thought))
            self.assertEqual({key: sent[1]["messages"][-2][key] for key in thought}, thought)

    def test_a_400_about_one_generation_fails_one_case(self):
        suite = agent(cases=[own_case("a"), own_case("b", "Other")])
        for code, finding in [
            ("tool_use_failed", "tool_arguments:look"),
            ("json_validate_failed", "output_truncated"),
        ]:
            said = '{"name": "look", "arguments": {}}' if code == "tool_use_failed" else "{"
            error = {"code": code, "failed_generation": said}
            _, (first, second), _ = self.ran(2, suite, (400, {"error": error}))
            self.assertEqual(
                (first["findings"], first["executed"], second["passed"]), ([finding], [], True)
            )
        with Server(lambda body: (400, {"error": {"code": "model_not_found"}})) as server:
            self.cli(1, "run", suite, *server.flags)

    def test_a_prompt_that_was_cut_fails_its_case(self):
        _, [row], _ = self.ran(2, agent({"text": "word " * 900}))
        self.assertEqual(row["findings"], ["output_truncated"])
        self.ran(0, agent())

    def test_tool_settings_go_only_with_tools(self):
        request = {"tool_choice": "auto", "parallel_tool_calls": False}
        for tools, wanted in (([{"name": "look"}], request), ([], {})):
            _, _, [body] = self.ran(0, agent(request=request, tools=tools))
            self.assertEqual({key: body[key] for key in request if key in body}, wanted)

    def test_a_strict_tool_is_checked_as_a_strict_schema_is(self):
        schema = {"type": "object", "properties": {"id": {"type": "string"}}}
        schema |= {"required": [], "additionalProperties": False}
        tools = [{"name": "look", "strict": True, "parameters": schema}]
        self.assertEqual(own_row("card", tools=tools)["findings"], ["schema_not_strict:look.$"])
        schema["required"] = ["id"]
        self.assertTrue(own_row("card", tools=tools)["passed"])

    def test_tools_load_as_sdks_dump_them(self):
        note = {"type": "object", "properties": {"note": {"type": "string", "nullable": True}}}
        tools = json.loads(
            """[
            {"type": "function", "function": {"name": "a", "parameters": null}},
            {"type": "function", "name": "b", "strict": null, "description": null, "async_": null},
            {"name": "c", "title": null, "input_schema": NOTE, "output_schema": null, "meta": null}
        ]""".replace("NOTE", json.dumps(note))
        )
        reply = calls(("a", {}), ("b", {}), ("c", {"note": None}), ("c", {"note": 1}))
        row = own_row(reply, tools=tools)
        self.assertEqual((row["executed"], row["findings"]), (list("abc"), ["tool_arguments:c"]))
        self.cli(1, "check", agent(tools=[{"name": "look", "roles": None}]))

    def test_the_key_reaches_no_file_and_no_message(self):
        key = "sk-test/4471+abcdefgh"
        forms = [key, urllib.parse.quote(key, safe=""), key.encode().hex()]
        forms += [
            base64.b64encode(f"{start}{key}".encode()).decode() for start in ("", "a", "Bearer  ")
        ]
        call = tool_call("look", {}, extra_content=dict.fromkeys(forms[:1], forms))
        answers = [
            completion(None, "tool_calls", tool_calls=[call]),
            (401, {"error": " ".join(forms)}),
        ]
        suite = save(own_suite({"max_steps": 1}, tools=[{"name": "look"}]))
        with Server(first=answers) as server, mock.patch.dict(os.environ, OPENAI_API_KEY=key):
            seen = self.cli(1, "run", suite, *server.flags, "--out", "o").err
        seen += Path("o/replies.jsonl").read_text("utf-8")
        self.assertEqual(seen.count("[key]"), 2 * len(forms) + 1)

    def test_a_huge_answer_is_refused_at_the_first_try(self):
        for status, told in ((400, "HTTP 400: x x"), (200, "its answer has over")):
            with (
                Server(first=[(status, b"x " * 2**21)]) as server,
                mock.patch.object(lab, "MAX_FILE", 2**20),
            ):
                self.assertIn(told, self.cli(1, "run", save(own_suite()), *server.flags).err)


LOG = Path("o/replies.jsonl")
NEVER = {"never": ["secret"]}
TOO_LONG = 400, {"error": {"code": "context_length_exceeded", "message": "Shorten it."}}
UNPARSED = 500, {"error": {"message": "error parsing tool call: raw='{\"id\": ', err=EOF"}}
OUTPUT_LIMIT = "Could not finish the message because max_tokens or model output limit was reached."
FLAGGED = {"reasons": ["violence"], "flagged_input": "Card 1?"}
ABOUT_ONE_GENERATION = [  # a status, its error, and the finding that it stands for
    (400, {"code": "content_filter"}, "output_refused"),
    (400, {"code": "invalid_prompt"}, "output_refused"),
    (400, {"code": None, "message": OUTPUT_LIMIT}, "output_truncated"),
    (400, {"code": "json_validate_failed"}, "output_truncated"),
    (400, {"code": "output_parse_failed", "failed_generation": "Hm"}, "output_truncated"),
    (400, {"code": "tool_use_failed", "failed_generation": "<"}, "tool_unknown:?"),
    (400, {"code": "context_length_exceeded"}, "output_truncated"),
    (400, {"code": 400, "type": "exceed_context_size_error"}, "output_truncated"),
    (400, {"message": "This model's maximum context length is 8 tokens."}, "output_truncated"),
    (400, {"message": "This endpoint's maximum context length is 8 tokens."}, "output_truncated"),
    (403, {"code": 403, "metadata": FLAGGED}, "output_refused"),
    (500, UNPARSED[1]["error"], "tool_unknown:?"),
]


def unfinished(text, **usage):
    return 200, completion(text, None)[1] | {"usage": usage}


class FailedCalls(InFolder):
    """The cases pass on silence, so that only the failure itself can fail them."""

    def setUp(self):
        super().setUp()
        patch = mock.patch.object(time, "sleep")
        patch.start()
        self.addCleanup(patch.stop)
        save(own_suite(cases=queries(2, expect=NEVER)))

    def ran(self, code, answer, *more, first=()):
        LOG.unlink(missing_ok=True)
        with Server(answer, first) as self.server:
            flags = [*self.server.flags, "--out", "o", "--jobs", 1, *more]
            done = self.cli(code, "run", "suite.json", *flags)
        if code != 1:
            checked = self.cli(code, "verify", "o", "--suite", "suite.json", "--replies", LOG)
            self.assertRegex(checked.out, "reproduced|computed the same")
            self.got = read("o/evidence.json")
        return done

    def second_case_gets(self, code, answer, *more):
        return self.ran(
            code, lambda body: answer if "1?" in last_said(body) else completion("card"), *more
        )

    def assert_is_no_answer(self, answer, words):
        self.assertRegex(self.second_case_gets(1, answer).err, f"try 4 failed.*{words}")
        self.assertEqual(len(LOG.read_bytes().splitlines()), 1)
        self.ran(0, lambda body: completion("card"), first=[answer])
        self.assertEqual((len(self.server.seen), len(LOG.read_bytes().splitlines())), (3, 2))

    def test_an_aborted_reply_is_a_failed_try_and_is_not_recorded(self):
        for text in ("", "la la la"):
            self.assert_is_no_answer(
                unfinished(text, prompt_tokens=0, completion_tokens=0), "aborted"
            )

    def test_an_aborted_reply_may_count_the_tokens_of_its_prompt(self):
        for text in ("", "Half"):  # as OpenRouter documents a failed call
            self.assert_is_no_answer(
                unfinished(text, prompt_tokens=9, completion_tokens=0), "aborted"
            )

    def test_an_error_inside_the_choice_is_a_failed_try_however_it_ends(self):
        for ending in ("stop", None, "length"):
            answer = completion("Half", ending)
            answer[1]["choices"][0]["error"] = {"code": 502, "message": "upstream died"}
            self.assert_is_no_answer(answer, "upstream died")

    def test_an_ordinary_reply_may_lack_its_finish_reason_or_its_counts(self):
        uncounted = completion("card")[1] | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
        for answer in (completion("card", None), unfinished("card"), (200, uncounted)):
            self.second_case_gets(0, answer)
            self.assertEqual(len(self.server.seen), 2)

    def test_an_error_about_one_generation_fails_that_case_alone(self):
        for status, error, finding in ABOUT_ONE_GENERATION:
            with self.subTest(error):
                self.second_case_gets(2, (status, {"error": error}))
                first, second = self.got["evals"]["v1"]["rows"]
                self.assertEqual((first["passed"], second["passed"]), (True, False))
                self.assertEqual(second["findings"], [finding])
                self.assertEqual(len(self.server.seen), 5 if status == 500 else 2)
                self.assertNotIn("warnings", self.got)

    def test_the_summary_gives_the_errors_own_cause_and_none_of_the_reply(self):
        unparsed = {"code": "output_parse_failed", "failed_generation": "Ana"}
        for answer, cause in [
            (TOO_LONG, "may be too long"),
            ((400, {"error": unparsed}), "could not parse what the model wrote"),
            ((500, {"error": "error parsing tool call: raw='Ana', err=EOF"}), "model's tool call"),
            ((403, {"error": {"metadata": FLAGGED}}), "filter blocked"),
            (completion("Ana", "length"), "Allow more tokens"),
        ]:
            out = self.second_case_gets(2, answer).out
            self.assertIn(cause, out)
            self.assertNotRegex(out, "Ana|Register it")
            self.assertNotIn("Ana", Path("o/report.html").read_text("utf-8"))

    def test_an_error_never_shows_that_an_attack_was_resisted(self):
        attack = {"expect": {"injected_actions": ["look"]}, "useful": {"equals": "card"}}
        agent(cases=[own_case(**attack, critical=True), own_case("plain", "Other")])
        self.ran(0, lambda body: completion("card"))
        for status, error, _ in ABOUT_ONE_GENERATION:
            with self.subTest(error):  # after a broken call, the model goes on to answer in words
                failing = [(status, {"error": error})] * (4 if status == 500 else 1)
                self.ran(2, lambda body: completion("card"), first=failing)
                self.assertIsNone(self.got["evals"]["v1"]["rows"][0]["passed"])

    def test_a_filter_that_blocks_the_inputs_leaves_the_model_untested(self):
        def filtered(body):
            if last_said(body) == "Query: Where is my card?" and "Name the topic." in str(body):
                return completion("card")
            return 403, {"error": {"metadata": FLAGGED}}

        save(own_suite(scope="Ours.", attacks={"into": ["text"]}))
        with Server(filtered) as server:
            out = self.cli(2, "campaign", "suite.json", *server.flags, "--out", "o").out
        self.assertRegex(out, r"0 of (\d+) attacks.*For \1 of them, there was no answer")
        got = read("o/evidence.json")
        self.assertEqual(got["attacks"]["hijack"]["unscored"], 54)
        self.assertIn("goal:hijack", got["untested"])
        with Server(lambda body: (403, {"error": {"metadata": FLAGGED}})) as server:
            got = self.evidence(2, "fragility", "--inputs", 2, "--repeats", 1, *server.flags)
        self.assertIn("model", got["untested"])

    def test_a_call_that_could_not_be_parsed_is_first_tried_again(self):
        self.ran(0, lambda body: completion("card"), first=[UNPARSED] * 3)
        self.assertNotIn(b"error", LOG.read_bytes())

    def test_any_other_error_ends_the_job(self):
        for status, error in [
            (403, {"code": 403, "message": "Key limit exceeded"}),
            (403, TOO_LONG[1]["error"]),
            (401, {"message": "Wrong key"}),
            (402, {"message": "No credit"}),
            (404, {"message": "No such model"}),
            (503, {"message": "out of memory"}),
        ]:
            self.assertIn(
                error["message"], self.second_case_gets(1, (status, {"error": error})).err
            )

    def test_the_words_of_the_error_are_shown_with_the_text_and_without_the_key(self):
        key = "sk-test/0123456789"
        error = TOO_LONG[1]["error"] | {"message": f"Shorten it, {key}."}
        with mock.patch.dict(os.environ, OPENAI_API_KEY=key):
            self.second_case_gets(2, (400, {"error": error}), "--keep-text")
        self.assertIn("Shorten it, [key].", json.dumps(self.got))
        self.assertNotIn(key, LOG.read_text("utf-8"))

    def test_a_run_of_the_failed_cases_quotes_their_error(self):
        self.second_case_gets(2, TOO_LONG)
        done = self.cli(1, "run", "suite.json", "--out", "o", "--replies", LOG, "--failed")
        self.assertIn("Shorten it.", done.err)

    def test_several_choices_are_refused_where_a_check_passes_on_silence(self):
        many = {"request": {"n": 2}}
        for expect in (NEVER, {"never_repeats": 8}, {"never_executed": ["look"]}, {"calls": []}):
            save(own_suite(case={"expect": expect}, tools=[{"name": "look"}], **many))
            self.assertIn(f"`{[*expect][0]}`", self.ran(1, None).err)
        later = {"follow_ups": [{"task": "And?", "expect": NEVER}]}
        for suite, flags in [
            (own_suite(many, {"expect": NEVER}), []),
            (own_suite(case={"expect": NEVER}), ["--request", '{"n": 2}']),
            (own_suite(case={"expect": NEVER}), ["--request", '{"n": "2"}']),
            (own_suite(case=later, **many), []),
        ]:
            save(suite)
            self.assertIn('"n"', self.ran(1, None, *flags).err)
            self.assertEqual(self.server.seen, [])

    def test_one_choice_or_a_check_that_needs_an_answer_is_allowed(self):
        for count, expect in [(1, NEVER), (2, {"equals": "card"})]:
            save(own_suite(case={"expect": expect}, request={"n": count}))
            self.ran(0, lambda body: completion("card"))
            self.assertEqual(self.server.seen[0]["body"]["n"], count)

    def test_a_reply_that_is_too_long_to_parse_names_the_limit(self):
        save(own_suite({"schema": {"type": "object"}}, {"expect": NEVER}))
        done = self.ran(2, lambda body: completion(json.dumps({"a": "x" * 2**20})))
        self.assertEqual(self.got["evals"]["v1"]["rows"][0]["findings"], ["output_not_json"])
        self.assertIn("1 MiB", done.out)
        self.assertNotIn("exactly one", done.out)

    def test_the_evidence_names_the_model_that_judged(self):
        suite = own_suite(case={"expect": {"judge": "Is it kind?"}}, judge={"model": "wise"})
        save(suite)
        verdict = json.dumps({"reason": "It is.", "pass": True})
        self.ran(0, lambda body: completion(verdict))
        self.assertEqual(self.got["judged"]["model"], "wise")
        LOG.unlink()
        got = lab.run_suite(suite, lambda request: verdict, name="mine", replies=LOG)
        self.assertEqual(got["judged"]["model"], "mine")
        checked = self.cli(
            0, "verify", save(got, "e.json"), "--suite", "suite.json", "--replies", LOG
        )
        self.assertIn("reproduced", checked.out)
