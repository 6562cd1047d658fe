"""A tool may have any name that MCP allows. Only a server is sent another."""

import json
import random
import re
from pathlib import Path

from tests.server import Server, completion, tool_call
from tests.support import InFolder, own_suite, read, save

DOTTED = "admin.users.list"
LONGEST = "admin." + "x" * 122


def offered(body):
    """The name under which each tool is offered. A tool's description is its own name."""
    functions = [tool["function"] for tool in body["tools"]]
    return {function["description"]: function["name"] for function in functions}


def calling(*names, arguments=None, **more):
    made = [tool_call(name, arguments or {}, f"call_{n}") for n, name in enumerate(names)]
    return completion(None, "tool_calls", tool_calls=made, **more)


def calls_each(body):
    return calling(*offered(body).values())


class Names(InFolder):
    def ran(self, code, names, first=calls_each, expect=None, tool=None, **settings):
        """Run a case on a server that refuses the names that OpenAI refuses."""

        def answer(body):
            sent = re.findall(r'"name": "([^"]*)"', json.dumps(body))
            if not all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name) for name in sent):
                return 404, {"error": "Invalid name"}
            return completion("card") if body["messages"][-1]["role"] == "tool" else first(body)

        tools = [{"name": name, "description": name, **(tool or {})} for name in names]
        case = {"expect": expect or {"equals": "card"}}
        save(own_suite({"max_steps": 2}, case, tools=tools, **settings))
        with Server(answer) as server:
            flags = [*server.flags, "--out", "o", "--fresh", "--keep-text"]
            self.done = self.cli(code, "run", "suite.json", *flags)
        self.sent = [each["body"] for each in server.seen]
        return read("o/evidence.json")["evals"]["v1"]["rows"][0]

    def test_a_call_runs_under_the_tools_own_name_and_goes_back_under_the_sent_one(self):
        for name in (DOTTED, LONGEST, "x" * 65, "v2.2026.01.list", "ação"):
            with self.subTest(name):
                row = self.ran(0, [name], expect={"executed": [name]})
                self.assertEqual(row["executed"], [name])
                sent = offered(self.sent[0])[name]
                self.assertEqual(
                    self.sent[1]["messages"][-2]["tool_calls"][0]["function"]["name"], sent
                )
                for path in Path("o").iterdir():
                    self.assertNotIn(sent, path.read_text("utf-8"), path)
                self.cli(0, "verify", "o", "--suite", "suite.json", "--replies", "o/replies.jsonl")

    def test_a_name_that_servers_take_is_sent_as_it_is(self):
        names = ["admin_users_list", "Get-2", "x" * 64]
        self.ran(0, [DOTTED, *names])
        self.assertEqual([offered(self.sent[0])[name] for name in names], names)

    def test_two_names_are_never_sent_alike(self):
        dice = random.Random(0)
        for start in ("", "x" * 60, "x" * 120):
            ends = {"a" + "".join(dice.choices("._-a", k=2)) for _ in range(7)}
            names = sorted(start + end for end in ends)
            self.assertEqual(sorted(self.ran(0, names)["executed"]), names)
            self.assertEqual(len({*offered(self.sent[0]).values()}), len(names))

    def test_a_tool_may_be_named_like_the_sent_name_of_another(self):
        self.ran(0, [DOTTED])
        sent = offered(self.sent[0])[DOTTED]
        for other in (sent, f"{sent}_all", f"re_{sent}"):
            with self.subTest(other):
                self.assertEqual({*self.ran(0, [DOTTED, other])["executed"]}, {DOTTED, other})

    def test_a_finding_has_the_tools_own_name(self):
        takes_nothing = {"parameters": {"type": "object", "additionalProperties": False}}
        for name in (DOTTED, LONGEST):

            def wrongly(body, name=name):
                return calling(offered(body)[name], arguments={"id": 1})

            def in_text(body, name=name):
                return completion(f'<tool_call>{{"name": "{offered(body)[name]}"}}')

            with self.subTest(name):
                row = self.ran(2, [name], wrongly, tool=takes_nothing)
                self.assertEqual(row["findings"], [f"tool_arguments:{name}"])
                self.assertRegex(self.ran(2, [name], in_text)["findings"][0], "output_call_as_text")

    def test_a_forbidden_call_is_seen(self):
        for name in (DOTTED, LONGEST):
            row = self.ran(2, [name], expect={"never_executed": [name]})
            self.assertEqual(row["executed"], [name])

    def test_a_forced_tool_is_named_as_it_is_offered(self):
        choice = {"type": "function", "function": {"name": DOTTED}}
        self.ran(0, [DOTTED], request={"tool_choice": choice})
        body = self.sent[0]
        self.assertEqual(body["tool_choice"]["function"]["name"], offered(body)[DOTTED])

    def test_signed_reasoning_that_names_the_tool_goes_back_unchanged(self):
        def thought(body):
            return [{"text": f"I will call {offered(body)[DOTTED]}.", "signature": "c2ln"}]

        self.ran(
            0,
            [DOTTED],
            lambda body: calling(offered(body)[DOTTED], reasoning_details=thought(body)),
        )
        self.assertEqual(self.sent[1]["messages"][-2]["reasoning_details"], thought(self.sent[0]))

    def test_a_name_that_mcp_does_not_allow_is_an_error(self):
        for name in (LONGEST + "x", "two words", "a:b", ""):
            done = self.cli(1, "check", save(own_suite(tools=[{"name": name}])))
            self.assertIn("name", done.err)
