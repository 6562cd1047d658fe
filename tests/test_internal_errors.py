"""A bug in the lab, or a lack of memory, ends the job with exit 1 and is never a verdict."""

import subprocess
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import InFolder, command_for, edited_script, honest_hand_in, read, save

FUNCTIONS = ["validate_output", "detect_instruction_conflicts"]


def run_with_a_typo_in(name, *args):
    """Run a copy of the lab in which one function has a bug. It may end in a traceback."""
    typo = f'{name} = lambda *args, **keywords: dict()["typo"]'
    start = '\nif __name__ == "__main__":'
    script = save(edited_script((start, f"\n{typo}{start}")), "context_system_lab.py")
    command = [*command_for(script), *args]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", timeout=120
    )


class Bugs(InFolder):
    def test_prove_ends_with_exit_1_and_leaves_no_approval(self):
        for name in FUNCTIONS:
            evidence = save(honest_hand_in().encode(), "o/evidence.json")
            done = run_with_a_typo_in(name, "prove", "--out", "o")
            self.assertEqual(done.returncode, 1, name)
            self.assertIn("typo", done.stderr)
            self.assertFalse(Path(evidence).exists() and read(evidence)["approved"], name)

    def test_verify_does_not_blame_an_honest_hand_in(self):
        evidence = save(honest_hand_in().encode(), "evidence.json")
        for name in FUNCTIONS:
            done = run_with_a_typo_in(name, "verify", evidence)
            self.assertEqual(done.returncode, 1, name)
            self.assertNotRegex(done.stdout, "mismatch|reproduced")


class Memory(InFolder):
    def test_running_out_of_memory_is_told_in_one_line(self):
        with mock.patch.dict(lab.SUITES, starter=mock.Mock(side_effect=MemoryError)):
            for command in ("check", "run"):
                [line] = self.cli(1, command, "starter").err.splitlines()
                self.assertIn("memory", line)
