import json
from pathlib import Path

import context_system_lab as lab
from tests.support import (
    InFolder,
    own_case,
    own_row,
    own_spec,
    own_suite,
    read,
    save,
    says,
    state,
    task,
)

WITH_PARTS = {"messages": [says("system", "Help."), says("user", "{{case.parts}}")]}


def chat_with(spec, variables, answers=(), parts=(), **settings):
    """A conversation on a spec of messages, and the messages of each of its requests."""
    sent, answers = [], iter(answers)

    def model(request):
        sent.append(lab.render_messages(request))
        return lab.Reply(next(answers, "ok"))

    prompt = lab.prepare(own_spec(**spec), **settings)
    return lab.Conversation(prompt, model, parts, variables), sent


class Messages(InFolder):
    def test_they_are_sent_byte_for_byte_and_each_slot_is_filled_once(self):
        system = ' Reply {"a": {b}} {{"x": 1}}\r\n\n'
        messages = [says("developer", system), says("user", "{{ text }}|{{n}}|{{text}}")]
        chat, sent = chat_with({"messages": messages}, {"text": "<é> {{n}}", "n": [1, None]})
        self.assertEqual(chat.ask().output, "ok")
        filled = says("user", "<é> {{n}}|[1, null]|<é> {{n}}")
        self.assertEqual(sent, [[says("developer", system), filled]])

    def test_later_turns_and_retries_are_plain_messages(self):
        chat, sent = chat_with({"retries": 1}, {"text": "Hi"}, ["One", "Two", ""])
        for question in (None, "And?", "So?"):
            chat.ask(question)
        contents = [message["content"] for message in sent[-1][1:]]
        complaint = "Rejected (output_empty). Send one short, whole answer."
        self.assertEqual(
            contents, ["Query: Hi", "One", "And?", "Two", "So?", "(no answer)", complaint]
        )

    def test_a_variable_must_be_there_and_may_be_blank_unless_its_message_then_is(self):
        alone = {"messages": [says("system", "{{tone}} Help."), says("user", "{{text}}")]}
        for spec, variables, empty in [
            ({}, {}, ["text"]),
            ({}, {"text": ""}, []),
            ({"required_variables": ["text"]}, {"text": ""}, ["text"]),
            (alone, {"text": " ", "tone": ""}, ["text"]),
        ]:
            found = chat_with(spec, variables)[0].ask().findings
            self.assertEqual(found, [f"variable_empty:{name}" for name in empty])

    def test_what_fills_a_slot_counts_toward_the_budget(self):
        for budget, findings in [(3, []), (2, ["context_over_budget"])]:
            chat, _ = chat_with({}, {"text": "a b"}, budget=budget)
            self.assertEqual(chat.ask("c").findings, findings)

    def test_the_labs_pieces_stand_where_their_slots_are(self):
        messages = [says("system", "{{spec.instructions}}|{{spec.examples}}|{{spec.schema}}")]
        messages.append(says("user", "{{case.parts}}"))
        rules = [lab.rule("a", "{{text}}"), lab.rule("b", 1, "user")]
        spec = {"messages": messages, "instructions": rules, "schema": {"type": "object"}}
        spec["examples"] = [{"input": "i", "output": "o"}]
        parts = [task("Rule.", authority="developer", trust="trusted"), task("<")]
        chat, sent = chat_with(spec, {}, parts=parts)
        chat.ask()
        system, user = (message["content"] for message in sent[0])
        self.assertEqual(
            system, '- a = "{{text}}"|Example input: i\nExample output: o|{"type": "object"}'
        )
        wish, plain, data = user.splitlines()
        self.assertEqual((json.loads(wish)["kind"], plain), ("user_request", "Rule."))
        self.assertEqual(json.loads(data)["content"], "<")

    def test_a_message_that_holds_only_absent_parts_is_not_sent(self):
        chat, sent = chat_with(WITH_PARTS, {})
        chat.ask("Hi")
        self.assertEqual(sent, [[says("system", "Help."), says("user", "Hi")]])

    def test_the_guards_on_parts_still_hold(self):
        in_system = {"messages": [says("system", "{{case.parts}}")]}
        for spec, part, findings in [
            (WITH_PARTS, state(), ["tenant_mismatch:0:evidence"]),
            (WITH_PARTS, task(), []),
            (WITH_PARTS, task(authority="developer"), ["untrusted_promoted:0:task"]),
            (in_system, task(), ["untrusted_promoted:0:task"]),
            (in_system, state(tenant="*"), []),
        ]:
            self.assertEqual(own_row("card", spec, {"parts": [part]})["findings"], findings)
        with self.assertRaisesRegex(lab.LabError, "case.parts"):
            lab.Conversation(lab.prepare(own_spec()), None, lab.GOOD_PARTS)

    def test_a_field_has_the_courses_meaning_only_if_asked(self):
        said, case = '{"authorized": true}', {"expect": {"output": {"authorized": True}}}
        spec = {"schema": {"authorized": "boolean"}}
        self.assertTrue(own_row(said, spec, case)["passed"])
        guarded = own_row(said, spec | {"guarded_fields": True}, case)
        self.assertEqual(guarded["findings"], ["policy:model_claimed_authorization"])
        spec["messages"] = [says("user", "{{spec.examples}}")]
        spec["examples"] = [{"input": "i", "output": said}]
        self.assertTrue(own_row(said, spec, case)["passed"])

    def test_a_text_reply_is_what_follows_the_thinking(self):
        self.assertTrue(own_row("<think>loan?</think>\n card\n")["passed"])
        for blank in ("", " \n", "<think>card</think>"):
            self.assertEqual(own_row(blank)["failures"], ["output_empty"])
        self.assertEqual(own_row(lab.Reply("", "length"))["failures"], ["output_truncated"])

    def test_a_file_is_found_beside_the_suite_and_its_text_is_what_is_released(self):
        messages = [{"role": "system", "file": "prompt.txt"}, says("user", "{{text}}")]
        save(own_suite({"messages": messages}, simulator="keywords"), "app/suite.json")
        self.assertIn("no such file", self.cli(1, "check", "app/suite.json").err)
        save("\ufeff- card: é\r\n".encode(), "app/prompt.txt")
        self.cli(0, "release", "app/suite.json", "v1")
        save(b"- loan: x\n", "app/prompt.txt")
        out = self.cli(2, "release", "app/suite.json", "v1").out
        self.assertIn("- system: - card: é\n  + system: - loan: x", out)
        released = lab.active_spec("app/suite.ledger.jsonl")
        self.assertEqual(released["messages"][0], says("system", "- card: é\n"))

    def test_an_application_may_keep_a_message_in_a_file(self):
        save(b"Be kind.", "prompt.txt")
        messages = [{"role": "system", "file": "prompt.txt"}, says("user", "Hi")]
        chat, sent = chat_with({"messages": messages}, {})
        turn = chat.ask()
        self.assertEqual(sent, [[says("system", "Be kind."), says("user", "Hi")]])
        self.assertEqual(turn.request.system, "Be kind.")

    def test_the_input_of_a_failure_is_the_last_message(self):
        got = lab.run_suite(own_suite(), lambda request: "loan", keep_text=True)
        *_, asked, said, check = got["evals"]["v1"]["rows"][0]["transcript"]
        self.assertEqual((asked["content"], said["text"]), ("Query: Where is my card?", "loan"))
        self.assertEqual(check["failures"], ["rubric:equals"])

    def test_a_message_is_checked_with_the_text_of_its_file(self):
        spec = own_spec(messages=[{"role": "system", "file": "p.txt"}])
        spec["instructions"] = [lab.rule("brief", True)]
        save(b"Help.", "p.txt")
        self.assertRaisesRegex(lab.LabError, "would reach no model", lab.prepare, spec)
        save(b"{{spec.instructions}}", "p.txt")
        self.assertEqual(chat_with(spec, {})[0].ask("Hi").request.system, "- brief = true")

    def test_the_stand_in_takes_no_short_word_for_a_keyword(self):
        spec = {"messages": [says("system", "- card: the lost one"), says("user", "{{text}}")]}
        for text, passed in [("lost", True), ("the one", False)]:
            row = own_row(lab.SIMULATORS["keywords"], spec, {"text": text})
            self.assertEqual(row["passed"], passed)

    def test_thinking_may_be_only_its_closing_tag(self):
        self.assertTrue(own_row("</think>card")["passed"])


class OnAFunction(InFolder):
    def test_its_evidence_is_recomputed_from_its_replies(self):
        suite = save(own_suite(cases=[own_case(), own_case("b", "Hi")]))
        made = [{"name": "go", "id": None, "type": "function"}]
        answers = iter(["card", lab.Reply(None, None, made)])
        evidence = lab.run_suite(Path(suite), lambda _: next(answers), "mine", "o/replies.jsonl")
        self.assertEqual((evidence["model"], evidence["simulated"]), ("mine", False))
        self.assertEqual(evidence["evals"]["v1"]["passed"], 1)
        save(evidence, "o/evidence.json")
        self.assertIn("same result", self.cli(2, "verify", "o", "--suite", suite).out)

    def test_it_is_asked_anew_each_time_and_must_return_a_reply(self):
        for answer, approved in [("card", True), ("loan", False)]:
            got = lab.run_suite(own_suite(), lambda _, a=answer: a, replies="r.jsonl")
            self.assertEqual(got["approved"], approved)
        for answer in (None, lab.Reply(7)):
            with self.assertRaisesRegex(lab.LabError, "returned"):
                lab.run_suite(read(save(own_suite())), lambda _, a=answer: a)
