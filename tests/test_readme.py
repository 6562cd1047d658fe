import contextlib
import io
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said, tool_call
from tests.support import ROOT, InFolder, save

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", README)
EXERCISE, APPLICATION = (block for _, kind, block in BLOCKS if kind == "python")
LOCAL_MODEL = "http://127.0.0.1:8080/v1"
TOPICS = {"card": "Card.", "money": "transfer", "password": "**login**"}


def answer(body):
    """Sort the README's queries, and look its orders up."""
    said = last_said(body)
    if "tools" not in body:
        return completion(next(TOPICS[word] for word in TOPICS if word in said))
    if body["messages"][-1]["role"] == "tool":
        return completion(f"I found {said}")
    call = tool_call("find_order", {"id": re.findall(r"order (\d+)", said)[0]})
    return completion(None, "tool_calls", tool_calls=[call])


class Readme(InFolder):
    def follow_commands(self, block):
        for line in block.splitlines():
            command, _, comment = line.partition("#")
            self.assertEqual(command.split()[:2], ["python", "context_system_lab.py"])
            self.cli(2 if "exit 2" in comment else 0, *command.split()[2:])

    def test_a_new_user_can_follow_it_from_top_to_bottom(self):
        with (
            Server(answer) as server,
            mock.patch.dict("os.environ", no_proxy="127.0.0.1"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            for name, kind, block in BLOCKS:
                if name:
                    save(block.encode(), name)
                elif kind == "sh":
                    self.follow_commands(block.replace(LOCAL_MODEL, server.url))
            exec(APPLICATION.replace(LOCAL_MODEL, server.url), {})
        decisions = [entry["decision"] for entry in lab.read_ledger(Path("bank.ledger.jsonl"))]
        self.assertEqual(decisions, ["promote", "refuse", "promote", "rollback", "promote"])
        self.assertEqual(printed.getvalue(), 'I found {"id": "1842", "status": "shipped"}\n')
        sent = server.seen[-1]["body"]
        self.assertEqual((sent["model"], sent["temperature"]), ("smol", 0))
        self.assertIn("Orders arrive in five days.", sent["messages"][1]["content"])
        self.assertEqual(len(Path("tools.jsonl").read_bytes().splitlines()), 2)

    def test_the_first_screen_shows_what_prove_prints(self):
        printed = " ".join(self.cli(0, "prove").out.replace("\\", "/").split())
        shown = next(block for _, kind, block in BLOCKS if kind == "text")
        for line in set(shown.splitlines()) - {"..."}:
            self.assertIn(" ".join(line.split()), printed)

    def test_the_start_on_an_exercise_gives_the_line_shown(self):
        names = dict(vars(lab))
        exec(EXERCISE, names)
        with mock.patch.object(lab, "EXERCISE_1", names["EXERCISE_1"]):
            printed = " ".join(self.cli(0, "prove").out.split())
        shown = re.search(r"(?m)^    (1\. dates.*) \.\.\.$", README)[1]
        self.assertIn(" ".join(shown.split()), re.sub(r"line \d+", "line ...", printed))

    def test_it_lists_every_finding_code_and_each_has_its_cause_and_fix(self):
        causes = [*lab.COMPOSITION_CAUSES.items(), *lab.REPLY_CAUSES.items()]
        causes += [(code, guard.cause) for code, guard in lab.TOOL_GUARDS.items()]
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
