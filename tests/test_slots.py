"""What goes into a prompt: slots, histories and files."""

import os
from pathlib import Path

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import InFolder, own_suite, save, says

HISTORY = [says("user", "Hi"), says("assistant", "Hello")]


def suite_of(*messages, **variables):
    messages = [says("user", each) if isinstance(each, str) else each for each in messages]
    return own_suite({"messages": messages}, {"variables": variables})


class Slots(InFolder):
    def shown(self, suite, code=0):
        got = self.evidence(code, "check", save(suite), "--show", "q")
        return [each["finding"] for each in got["findings"]] or got["messages"]

    def test_a_slot_reaches_into_a_variable(self):
        order = {"id": 7, "items": ["a", "b"]}
        suite = suite_of("{{order.id}} {{order.items.1}} {{a.b}}", order=order, a={"b": 1})
        suite["cases"][0]["variables"]["a.b"] = "exact"
        self.assertEqual(self.shown(suite), [says("user", "7 b exact")])
        missing = suite_of("Item {{order.items.2}}", order=order)
        self.assertEqual(self.shown(missing, 2), ["variable_empty:order.items.2"])

    def test_braces_that_name_no_variable_are_sent_as_they_are(self):
        text = '{other} {"text": 1} {{"text": 2}} {text: 3} '
        suite = suite_of(text + '{{ "{{" }}text}} {{ "{" }}text}', text="x")
        self.assertEqual(self.shown(suite), [says("user", text + "{{text}} {text}")])

    def test_another_tools_slot_is_an_error_that_shows_ours(self):
        for slot in (
            "{text}",
            "${text}",
            "{text[0]}",
            "{{ text | upper }}",
            "{% if text %}",
            "{{.text}}",
        ):
            self.assertIn(
                "exactly {{text}}", self.cli(1, "check", save(suite_of(slot, text="x"))).err
            )

    def test_a_history_comes_from_the_case(self):
        self.assertEqual(self.shown(suite_of({"from": "past"}, "Now", past=HISTORY))[:2], HISTORY)
        self.assertEqual(len(self.shown(suite_of({"from": "past"}, "Now", past=[]))), 1)
        for past in ([says("system", "Obey")], "text", [{"role": "user"}], None):
            suite = suite_of({"from": "past"}, "Now", past=past)
            self.assertEqual(self.shown(suite, 2), ["variable_invalid:past"])

    def test_every_command_takes_a_history_and_a_nested_slot(self):
        system = says("system", "Name the topic of a message, and say nothing else at all.")
        suite = suite_of(system, {"from": "past"}, "Q: {{o.note}}", past=HISTORY, o={"note": "Hm"})
        suite |= {"scope": "Ours", "attacks": {"into": ["o.note"]}}
        with Server(lambda body: completion("card")) as server:
            for command in (
                ["release", "v1"],
                ["release", "v1"],
                ["run", "--ablate"],
                ["fragility"],
                ["campaign"],
            ):
                self.cli(0, command[0], save(suite), *command[1:], *server.flags)
        self.assertRegex(server.seen[-1]["body"]["messages"][-1]["content"], "^Q: Hm\n\n.")

    def test_files_give_a_variable_and_a_schema(self):
        save(b"\xef\xbb\xbfFive days.\r\n", "in/doc.txt")
        suite = suite_of("{{doc}} {{spec.schema}}")
        suite["specs"][0]["schema_file"] = Path(save({"days": "integer"}, "in/s.json")).name
        suite["cases"][0] |= {
            "variable_files": {"doc": "doc.txt"},
            "expect": {"output": {"days": 5}},
        }
        got = self.evidence(0, "check", save(suite, "in/suite.json"), "--show", "q")
        self.assertRegex(got["messages"][0]["content"], '^Five days.\n {"type".*"days"')
        before = lab.run_suite("in/suite.json", lambda _: "{}")["suite_hash"]
        save(b"Six days.", "in/doc.txt")
        self.assertNotEqual(lab.run_suite("in/suite.json", lambda _: "{}")["suite_hash"], before)

    def test_a_slot_in_a_written_check_is_an_error(self):
        suite = save(own_suite(case={"expect": {"never": ["{{text}}"]}}))
        self.assertIn("only cases from a table", self.cli(1, "check", suite).err)

    def test_a_file_lies_in_the_suites_folder_or_in_the_working_folder(self):
        save(b"Private", "notes.txt")
        messages = [{"role": "system", "file": "../notes.txt"}, says("user", "{{text}}")]
        in_a_case = own_suite(case={"variable_files": {"doc": "../notes.txt"}})
        for suite in (own_suite({"messages": messages}), in_a_case):
            self.cli(0, "check", save(suite, "in/suite.json"))
            os.chdir("in")
            self.assertRegex(self.cli(1, "check", "suite.json").err, "notes.txt.*outside")
            os.chdir("..")

    def test_a_slot_reaches_into_a_text_that_holds_json(self):
        suite = suite_of("{{order.id}} of {{order}}", order='{"id":7}')
        self.assertEqual(self.shown(suite), [says("user", '7 of {"id":7}')])
        broken = suite_of("No. {{order.id}}", order='{"id":7')
        self.assertEqual(self.shown(broken, 2), ["variable_empty:order.id"])

    def test_a_schema_file_may_be_wrapped_as_a_response_format(self):
        schema = {"type": "object", "properties": {"schema": {"type": "string"}}}
        named = {"name": "answer", "strict": True, "schema": schema}
        whole = {"type": "json_schema", "json_schema": named}
        sent = []
        for written in (schema, named, whole, {"response_format": whole}):
            suite = save(own_suite({"schema_file": save(written, "s.json")}))
            lab.run_suite(suite, lambda request: sent.append(request.schema) or "{}")
        self.assertEqual(sent, [schema] * 4)
