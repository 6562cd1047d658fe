import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.support import SCRIPT, InFolder, make_suite, save, state


class CommandLine(InFolder):
    def test_a_typo_exits_1_with_one_line(self):
        for line in (
            "",
            "bda",
            "prove --ou x",
            "run",
            "run nothing",
            "run triage --jobs 0",
            "init x",
        ):
            self.assertEqual(len(self.cli(1, *line.split()).err.splitlines()), 1, line)
        self.assertIn(
            '"triage-pinned"?', self.cli(1, "run", "triage", "--spec", "triage-pined").err
        )
        self.assertIn("rollback", self.cli(0, "--help").out)

    def test_out_goes_before_or_after_and_nothing_else_overwrites_the_course_evidence(self):
        self.cli(0, "--out", "a", "run", "triage")
        self.cli(0, "run", "triage", "--out", "b")
        self.cli(0, "run", "triage")
        self.assertEqual(Path("a/evidence.json").read_bytes(), Path("b/evidence.json").read_bytes())
        self.assertEqual(os.listdir("context-lab-output"), ["triage"])

    def test_a_case_that_nobody_can_answer_is_an_error(self):
        self.assertIn("--endpoint", self.cli(1, "run", save(make_suite(case={"reply": None}))).err)

    def test_an_output_path_that_cannot_be_used_is_named(self):
        self.assertIn("taken", self.cli(1, "prove", "--out", save(b"", "taken")).err)
        self.cli(1, "run", save(make_suite()), "--junit", "suite.json")
        self.cli(0, "run", "suite.json")

    def test_a_full_disk_leaves_the_earlier_files_whole(self):
        self.cli(0, "run", "triage", "--out", "o")
        before = {path: path.read_bytes() for path in Path("o").iterdir()}
        with mock.patch("os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space left")]):
            self.assertIn("No space left", self.cli(1, "prove", "--out", "o").err)
        self.assertEqual({path: path.read_bytes() for path in Path("o").iterdir()}, before)

    def test_an_ascii_console_gets_escapes_and_valid_json(self):
        show = ["check", "diagnosis", "--show", "nominal"]
        env = {"PYTHONIOENCODING": "ascii"}
        self.assertIn("pe\\xe7a", self.process(0, *show, env=env).out)
        self.assertIn("peça", str(json.loads(self.process(0, *show, "--json", env=env).out)))

    def test_a_closed_pipe_gives_no_traceback(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        for command in ("prove", "bad", "--help"):
            done = subprocess.run(
                [sys.executable, "-E", SCRIPT, command], stdout=writer, stderr=subprocess.PIPE
            )
            self.assertNotRegex(done.stderr, b"Traceback|Exception")
            self.assertEqual(done.returncode, 1)


class Check(InFolder):
    def test_show_gives_messages_tokens_and_what_was_dropped(self):
        save(make_suite(case={"parts+": [state("Old news.", expires_at="2020-01-01")]}))
        got = self.evidence(0, "check", "suite.json", "--show", "pump")
        self.assertEqual((got["dropped"], got["tokens"]["parts"]), (["expired:2:evidence"], 12))
        self.assertNotIn("Old news", str(got["messages"]))
        self.assertEqual(os.listdir(), ["suite.json"])

    def test_what_a_guard_refuses_is_not_rendered(self):
        case = {"parts+": [state("Their secret.", tenant="west")]}
        out = self.cli(2, "check", save(make_suite(case=case)), "--show", "pump").out
        self.assertIn("tenant_mismatch:2:evidence", out)
        self.assertNotIn("secret", out)
        case["expect"] = {"findings": ["tenant_mismatch:2:evidence"]}
        self.cli(0, "check", save(make_suite(case=case)))

    def test_later_turns_are_checked_too(self):
        later = {"task": "word " * 50, "expect": {"cite": True}}
        self.cli(2, "check", save(make_suite(case={"follow_ups": [later]}, budget=40)))
