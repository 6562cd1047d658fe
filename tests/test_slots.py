"""What goes into a prompt: slots, histories and files."""

import os
from pathlib import Path

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import InFolder, make_suite, own_spec, own_suite, save, says, task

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


def suites_with(text):
    """A suite for each place where an author can write a text whose slots nothing fills."""
    later = {"task": "Sure?", "expect": {"equals": "card"}}
    cases = [
        {"expect": {"never": [text]}},
        {"expect": {"judge": text}},
        {"expect": {"mentions": [text]}},
        {"follow_ups": [later | {"task": text}]},
        {"follow_ups": [later | {"expect": {"never": [text]}}]},
        {"parts": [task(text)]},
        {"results": {"find": [text]}},
    ]
    spec = {"messages": [says("user", "{{text}} {{case.parts}}")]}
    given = {"variables": {"text": "Hi", "name": "Ana"}, "parts": [task()]}
    suites = [own_suite(spec, given | case, tools=[{"name": "find"}]) for case in cases]
    rules = {"instructions+": [lab.rule("greet", True) | {"text": text}]}
    return [*suites, make_suite(rules, {"variables+": {"name": "Ana"}})]


class Unfilled(InFolder):
    def test_a_slot_that_would_stay_unfilled_is_an_error_with_its_place_and_the_way_out(self):
        for text, told in [
            ("Hi {{name}}", '{{name}}.*{{ "{{" }}'),
            ("Hi {{ name.first }}", '{{name.first}}.*{{ "{{" }}'),
            ("Hi $name", r'\$name.*{{ "\$" }}'),
            ("Hi ${name}", r'\$name.*{{ "\$" }}'),
        ]:
            for suite in suites_with(text):
                self.assertRegex(
                    self.cli(1, "check", save(suite)).err, rf"(cases|specs)\[0\].*{told}"
                )

    def test_so_is_a_slot_that_names_no_variable(self):
        for suite in suites_with("Hi {{customer}}"):
            self.assertIn("{{customer}}", self.cli(1, "check", save(suite)).err)

    def test_quoted_marks_prices_and_other_names_are_no_slots(self):
        for text in ('{{ "{{" }}name}}', '{{ "$" }}name', "$5, US$ 6, $names, $HOME", '{{"a": 1}}'):
            for suite in suites_with(text):
                self.cli(0, "check", save(suite))

    def test_quoted_marks_are_sent_and_checked_as_the_marks(self):
        written, meant = '{{ "{{" }}text}} {{ "$" }}name', "{{text}} $name"
        later = [{"task": written, "expect": {"equals": written}}]
        suite = own_suite(case={"variables": {"text": "Hi", "name": "Ana"}, "follow_ups": later})
        sent = []

        def model(request):
            sent.append(lab.render_messages(request)[-1]["content"])
            return meant if request.history else "card"

        for _ in range(2):  # the first run must leave the suite as it was
            self.assertTrue(lab.run_suite(suite, model)["approved"])
        self.assertEqual(sent, ["Query: Hi", meant] * 2)

    def test_a_dollar_in_a_message_is_an_error_unless_a_slot_sends_the_variable(self):
        self.assertIn("{{text}}", self.cli(1, "check", save(suite_of("Q: $text", text="Hi"))).err)
        for content in ("In PHP, $text is {{text}}", 'Q: {{ "$" }}text'):
            self.cli(0, "check", save(suite_of(content, text="Hi")))

    def test_a_slot_in_another_spec_or_in_a_table_does_not_send_the_variable(self):
        faulty = own_spec(messages=[says("user", "Q: $text")])
        table = {"file": save(b"text\nHi\n", "t.csv"), "id": "{{text}}", "expect": {"says": "a"}}
        for suite in (
            own_suite(specs=[own_spec(id="v0"), faulty]),
            own_suite(specs=[faulty], cases=table),
        ):
            self.assertIn("$text", self.cli(1, "check", save(suite)).err)

    def test_a_value_and_a_cell_are_never_read_for_slots(self):
        text = "{{text}} {{other}} $name"
        self.cli(0, "check", save(suite_of("{{text}}", text=text, name="Ana")))
        table = {"file": save(f"text,name\n{text},Ana\n".encode(), "t.csv")}
        table["expect"] = {"equals": "Query: {{text}}"}
        got = lab.run_suite(own_suite(cases=table), lambda request: f"Query: {text}")
        self.assertTrue(got["approved"])
