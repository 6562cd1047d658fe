"""What a model function does to its request changes no later request."""

import copy
import json

import context_system_lab as lab
from tests.support import InFolder, make_case, make_spec, make_suite, output, own_spec, says


def scribble(value):
    """Change every list and object in a value, at any depth."""
    if isinstance(value, dict):
        for each in value.values():
            scribble(each)
        value[f"scribbled_{len(value)}"] = True
    elif isinstance(value, list):
        for each in value:
            scribble(each)
        value.append({"name": "scribbled"})


FIELDS = ["settings", "tools", "rules", "variables", "schema", "examples", "user_rules", "opening"]
BY_ID = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": []}
TOOLS = [{"name": "find", "parameters": BY_ID | {"additionalProperties": False}}]


def suite_of(spec):
    """Two specs and two cases, each with a second turn."""
    later = [{"task": "And now?", "expect": {"never": ["falcon"]}}]
    cases = [
        make_case(id=name, variables={"tenant": "east", "text": name, "more": {"list": [1]}})
        | {"expect": {"never": ["falcon"]}, "follow_ups": later}
        for name in "ab"
    ]
    for case in cases:
        del case["reply"]
        if "messages" in spec:
            del case["parts"]
    return make_suite(specs=[spec, spec | {"id": "v2"}], cases=cases, tools=TOOLS, policy=None)


def run_with(suite, edit):
    """The requests as they arrived, and the grades, when the model edits each request."""
    seen = []

    def model(request):
        seen.append(repr(request))
        edit(request)
        return json.dumps(output())

    evidence = lab.run_suite(suite, model)
    for graded in evidence["evals"].values():
        del graded["usage"]["median_seconds"]  # no two runs take the same time
    return seen, evidence["suite_hash"], evidence["evals"]


class Requests(InFolder):
    def test_an_edit_reaches_no_later_turn_case_spec_or_run(self):
        messages = [says("system", "Help."), says("user", "{{text}}")]
        for spec in (make_spec(), own_spec(messages=messages, request={"stop": ["END"]})):
            untouched = run_with(suite_of(spec), lambda request: None)
            self.assertEqual(len(untouched[0]), 8)
            for field in FIELDS:
                with self.subTest(field=field, has_messages="messages" in spec):
                    edited = run_with(
                        suite_of(spec),
                        lambda request, field=field: scribble(getattr(request, field)),
                    )
                    self.assertTrue(edited == untouched, "the edit changed this run")
                    later = run_with(suite_of(spec), lambda request: None)
                    self.assertTrue(later == untouched, "the edit changed a later run")

    def test_an_edit_reaches_neither_a_conversations_next_turn_nor_its_caller(self):
        seen = []

        def model(request):
            seen.append(repr([getattr(request, field) for field in FIELDS]))
            for field in FIELDS:
                scribble(getattr(request, field))
            return lab.Reply(json.dumps(output(citations=[], abstained=True)))

        variables = {"tenant": "east"}
        gate = lab.ToolGate(copy.deepcopy(TOOLS), {"find": len})
        chat = lab.Conversation(lab.prepare(make_spec()), model, variables=variables, gate=gate)
        chat.ask("Is it running?")
        chat.ask("And now?")
        self.assertEqual(seen[1], seen[0])
        self.assertEqual(variables, {"tenant": "east"})
