import contextlib
import io
import json
import re
from pathlib import Path

import context_system_lab as lab
from tests.support import ROOT, InFolder, read, save

README = (ROOT / "README.md").read_text("utf-8")


class Readme(InFolder):
    def follow_commands(self, block):
        for line in block.splitlines():
            command, _, comment = line.partition("#")
            self.assertEqual(command.split()[:2], ["python", "context_system_lab.py"])
            self.cli(2 if "exit 2" in comment else 0, *command.split()[2:])

    def paste_into_the_suite(self, block):
        suite, pasted = read("diagnosis.json"), json.loads(block)
        suite["cases" if "expect" in pasted else "specs"].append(pasted)
        save(suite, "diagnosis.json")

    def follow_python(self, block):
        """Run it. A comment after an expression at the margin is that expression's value."""
        checked = re.sub(r"(?m)^(?!def )(\S.*?)  # (.+)$", r"same((\1), \2)", block)
        with contextlib.redirect_stdout(io.StringIO()):
            exec(checked, self.names)

    def test_a_new_user_can_follow_it_from_top_to_bottom(self):
        self.names = {"same": self.assertEqual}
        steps = {"sh": self.follow_commands, "json": self.paste_into_the_suite}
        steps["python"] = self.follow_python
        for kind, block in re.findall(r"(?ms)^```(sh|json|python)\n(.*?)^```", README):
            steps[kind](block)
        decisions = [entry["decision"] for entry in lab.read_ledger(Path("diagnosis.ledger.jsonl"))]
        self.assertEqual(decisions, ["promote", "promote", "refuse", "rollback"])
        self.assertIn("turn", self.names)

    def test_it_lists_every_finding_code(self):
        codes = [*lab.SPEC_GUARDS, *lab.CONTEXT_GUARDS, *lab.REPLY_GUARDS, *lab.TOOL_GUARDS]
        for code in codes + [code for code, _ in lab.RUBRIC.values()]:
            self.assertTrue(re.search(f"`{code}(`|:<)", README), code)
            self.assertRegex(lab.explain(f"turn:2:{code}"), r"\. .+\.$")

    def test_it_lists_every_key_of_a_suite(self):
        tables = [lab.SUITE_FIELDS, lab.SPEC_FIELDS, lab.CASE_FIELDS, lab.PART_FIELDS]
        for fields in [*tables, lab.EXPECT_FIELDS, lab.TOOL_FIELDS, lab.GATE_FIELDS]:
            self.assertEqual([key for key in fields if f"`{key}`" not in README], [])
