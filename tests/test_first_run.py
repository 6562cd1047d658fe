"""What a student who has only the script meets: the start screen, and the usual slips."""

import os
import re
from pathlib import Path

from tests.support import AS_BLOCK, SCRIPT, SOURCE, InFolder, read, save, student_script, typed

OUTPUT = Path("context-lab-output")
PLACEHOLDER = 'EXERCISE_6 = {"spec": None}\n'
ANSWER = 'EXERCISE_6 = {"spec": {**SPEC_V2, "examples": []}}\n'
NOTEBOOK = """
import sys, types
source = open(sys.argv[1], encoding="utf-8").read()
sys.argv = ["ipykernel_launcher.py", "-f", "kernel-1.json"]
sys.modules["ipykernel"] = types.ModuleType("ipykernel")
del __file__
exec(source)
main(["prove"])
"""


def line_of(text, source):
    return source.count("\n", 0, source.rindex(text)) + 1


class StartScreen(InFolder):
    def test_no_command_gives_the_three_steps_in_both_languages(self):
        done = self.cli(1)
        self.assertRegex(done.err, "(?s) bad .* prove .*section 3.* bad .* prove .*seção 3")
        self.assertNotRegex(done.err, "usage|error")
        self.assertLess(len(done.err.splitlines()), 20)
        self.assertEqual((done.out, os.listdir()), ("", []))

    def test_a_terminal_without_accents_still_gets_it(self):
        self.assertIn("section 3", self.process(1, env={"PYTHONIOENCODING": "ascii"}).err)

    def test_a_wrong_command_is_still_an_error(self):
        self.assertIn("porve", self.cli(1, "porve").err)

    def test_a_notebook_cell_says_the_same_and_can_then_prove(self):
        cell = save(NOTEBOOK.encode(), "cell.py")
        done = self.process(0, SCRIPT, script=cell, env={"PYTHONIOENCODING": "utf-8"})
        self.assertEqual(done.err, self.cli(1).err)
        self.assertIn("Exercises done: 0 of 6", done.out)

    def test_section_3_opens_in_portuguese(self):
        opening = SOURCE[SOURCE.index("# 3. Your work") : SOURCE.index('STUDENT = ""')]
        self.assertRegex(opening, "(?s)seção 3.*prove.*not_started.*not_yet.*done.*Entregue")


class Slips(InFolder):
    def proved(self, source, code=0):
        return self.process(code, "prove", script=save(source.encode(), "lab.py")).out

    def sixth(self, source):
        return re.search("shorter V4 +(.*)", self.proved(source))[1]

    def test_each_exercise_is_named_with_its_line_in_the_terminal_only(self):
        stored = []
        for source in (SOURCE, SOURCE.replace('STUDENT = ""', '# A note.\n\nSTUDENT = ""', 1)):
            out = self.proved(source)
            named = re.findall(r"(EXERCISE_\d) \(line (\d+)\)", out)
            self.assertEqual([name[-1] for name, _ in named], [*"123456", "1"])
            for name, number in named:
                self.assertRegex(source.split("\n")[int(number) - 1], f"^{name} = ")
            stored.append([path.read_text("utf-8") for path in sorted(OUTPUT.iterdir())])
        self.assertEqual(stored[0], stored[1])
        self.assertNotRegex("".join(stored[0]), r"\bline \d")

    def test_a_missing_name_is_asked_for_with_its_line(self):
        out = self.proved(student_script("", typed(AS_BLOCK)).decode())
        line = line_of('STUDENT = ""', SOURCE[: SOURCE.index(PLACEHOLDER)])
        self.assertIn(f"name in STUDENT (line {line})", out)

    def test_a_misplaced_or_misspelt_answer_is_shown_the_line_that_counts(self):
        for source in (
            SOURCE.replace(PLACEHOLDER, ANSWER + PLACEHOLDER, 1),
            SOURCE.replace(PLACEHOLDER, PLACEHOLDER + ANSWER.replace("EXERCISE", "EXERCICIO"), 1),
            SOURCE + ANSWER,
        ):
            line = line_of(PLACEHOLDER, source)
            self.assertRegex(self.sixth(source), rf"^EXERCISE_6 \(line {line}\) +not_started")
            self.assertEqual(self.verdicts(0)[0]["ex6"], "not_started")

    def test_of_two_answers_the_last_counts_and_is_named(self):
        source = SOURCE.replace(PLACEHOLDER, PLACEHOLDER + ANSWER, 1)
        self.assertRegex(self.sixth(source), rf"\(line {line_of(ANSWER, source)}\) +done")

    def test_garbled_accents_are_blamed_on_the_encoding(self):
        out = self.proved(SOURCE.encode().decode("cp1252", "replace"), 2)
        self.assertRegex(out, "encoding.*UTF-8")
        self.assertFalse(read("context-lab-output/evidence.json")["approved"])
        self.assertIn("encoding", self.verdicts(2)[0]["note"])
