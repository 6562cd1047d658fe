import contextlib
import io
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said, tool_call
from tests.support import GUARD_TABLES, ROOT, InFolder, save

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", README)
EXERCISE, AGENT, FROM_THE_LEDGER = (block for _, kind, block in BLOCKS if kind == "python")


class Readme(InFolder):
    def follow_commands(self, block):
        for line in block.splitlines():
            command, _, comment = line.partition("#")
            self.assertEqual(command.split()[:2], ["python", "context_system_lab.py"])
            self.cli(2 if "exit 2" in comment else 0, *command.split()[2:])

    def program(self, source, server):
        with (
            mock.patch.dict("os.environ", no_proxy="127.0.0.1"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            exec(source.replace("http://127.0.0.1:8080/v1", server.url), {})
        return printed.getvalue()

    def test_a_new_user_can_follow_it_from_top_to_bottom(self):
        for name, kind, block in BLOCKS:
            if name:
                save(block.encode(), name)
            elif kind == "sh":
                self.follow_commands(block)
        decisions = [entry["decision"] for entry in lab.read_ledger(Path("bank.ledger.jsonl"))]
        self.assertEqual(decisions, ["promote", "refuse"])
        with Server(lambda body: completion(last_said(body))) as server:
            printed = self.program(AGENT + FROM_THE_LEDGER, server)
        self.assertEqual(printed.splitlines()[-1], "Message: I lost my card")
        self.assertIn("- transfer", server.seen[-1]["body"]["messages"][0]["content"])
        self.assertIn(f"one of {len(Path('starter.json').read_bytes().splitlines())} lines", README)

    def test_the_start_on_an_exercise_gives_the_line_shown(self):
        names = dict(vars(lab))
        exec(EXERCISE, names)
        with mock.patch.object(lab, "EXERCISE_1", names["EXERCISE_1"]):
            printed = " ".join(self.cli(0, "prove").out.split())
        shown = re.search(r"(?m)^    (1\. dates.*) \.\.\.$", README)[1]
        self.assertIn(" ".join(shown.split()), printed)

    def test_the_agent_calls_its_tool_and_answers_from_the_result(self):
        asking = completion(
            None, "tool_calls", tool_calls=[tool_call("find_order", {"id": "1842"})]
        )
        with Server(lambda body: completion(f"I found {last_said(body)}"), [asking]) as server:
            printed = self.program(AGENT, server)
        self.assertEqual(printed, 'I found {"id": "1842", "status": "shipped"}\n')
        self.assertEqual(server.seen[1]["body"]["messages"][-1]["tool_call_id"], "call_1")
        self.assertEqual(len(Path("tools.jsonl").read_bytes().splitlines()), 2)

    def test_it_lists_every_finding_code_and_each_has_its_cause_and_fix(self):
        causes = [(code, cause) for table in GUARD_TABLES for code, (_, cause) in table.items()]
        causes += [(check.code, check.cause) for check in lab.RUBRIC.values() if check.code]
        for code, cause in causes:
            self.assertTrue(re.search(f"`{code}(`|:<)", README), code)
            self.assertRegex(cause, r"\. .+\.$")

    def test_it_lists_every_key_of_a_suite_and_every_command(self):
        tables = [lab.SUITE_FIELDS, lab.SPEC_FIELDS, lab.CASE_FIELDS, lab.PART_FIELDS]
        tables += [lab.EXPECT_FIELDS, lab.TOOL_FIELDS, lab.GATE_FIELDS, lab.REQUIREMENT_FIELDS]
        for fields in [*tables, lab.ATTACK_FIELDS, lab.COMMAND_LINES]:
            self.assertEqual(
                [key for key in fields if not re.search(f'[`"]{key}[`" ]', README)], []
            )
