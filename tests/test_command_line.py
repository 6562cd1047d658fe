import ast
import contextlib
import csv
import errno
import gc
import io
import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    SCRIPT,
    InFolder,
    command_for,
    make_suite,
    own_spec,
    own_suite,
    save,
    state,
)


class CommandLine(InFolder):
    def test_a_typo_exits_1_with_one_line(self):
        for line in ("bda", "prove --ou x", "run", "run nothing", "run triage --jobs 0", "init x"):
            self.assertEqual(len(self.cli(1, *line.split()).err.splitlines()), 1, line)
        self.assertIn(
            '"triage-pinned"?', self.cli(1, "run", "triage", "--spec", "triage-pined").err
        )
        self.assertIn("rollback", self.cli(0, "--help").out)

    def test_no_command_gives_a_start_screen_and_writes_nothing(self):
        done = self.cli(1)
        for words in ("bad", "prove"):
            self.assertIn(words, done.err)
        self.assertEqual((done.out, os.listdir()), ("", []))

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

    def test_counts_and_durations_have_their_bounds(self):
        for flag, good, bad in [
            ("--jobs", ["1", "10000"], ["0", "10001", "two"]),
            ("--timeout", ["0.5", "86400"], ["0", "86401", "nan"]),
        ]:
            for value in good:
                self.cli(0, "run", "starter", flag, value)
            for value in bad:
                self.assertIn(flag, self.cli(1, "run", "starter", flag, value).err)

    def test_an_ascii_console_gets_escapes_and_valid_json(self):
        show = ["check", "diagnosis", "--show", "nominal"]
        env = {"PYTHONIOENCODING": "ascii"}
        self.assertIn("pe\\xe7a", self.process(0, *show, env=env).out)
        self.assertIn("peça", str(json.loads(self.process(0, *show, "--json", env=env).out)))

    def test_a_closed_pipe_gives_no_traceback(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        for command, code in [("prove", 0), ("bad", 1), ("--help", 1)]:  # `prove` left evidence
            done = subprocess.run(
                [*command_for(python=["-E"]), command], stdout=writer, stderr=subprocess.PIPE
            )
            self.assertNotRegex(done.stderr, b"Traceback|Exception")
            self.assertEqual(done.returncode, code)

    def test_a_suite_that_is_not_there_is_named_with_the_built_in_ones(self):
        self.assertRegex(self.cli(1, "run", "bank.json").err, "bank.json: no such file.*starter")

    def test_what_python_raises_is_told_in_one_line(self):
        for error, words in [
            (OSError(errno.EINVAL, "Invalid", "a?.json"), "a?.json: Invalid; check the path\n"),
            (OSError(errno.ENOSPC, "Full"), "output: Full; free some space\n"),
            (OSError(errno.EPIPE, "Broken pipe"), ""),
            (RecursionError(), "a schema's $refs nest too deeply to follow; flatten them\n"),
            (KeyboardInterrupt(), "interrupted; any replies so far are recorded\n"),
        ]:
            with mock.patch.dict(lab.SUITES, starter=mock.Mock(side_effect=error)):
                self.assertEqual(self.cli(1, "check", "starter").err, words)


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

    def test_a_field_that_the_schema_forbids_is_a_finding(self):
        closed = {"type": "object", "additionalProperties": False}
        with_a = {"properties": {"a": {"type": "string"}}}
        either = {"anyOf": [closed | with_a, {"$ref": "#/$defs/B"}]}
        either["$defs"] = {"B": closed | {"properties": {"b": {"enum": [1]}}}}
        both = {"allOf": [with_a, {"properties": {"a": {"maxLength": 1}}}]}
        for schema, expect, forbidden in [
            ({"a": "string"}, {"output": {"a": "x", "b": 1}}, ["b"]),
            ({"a": "string"}, {"equals": {"a": 1}}, ["a"]),
            ({"a": "string"}, {"abstain": True}, ["abstained"]),
            ({"a": "string"}, {"output": {"b": 1}, "findings": ["schema:b"]}, []),
            (either, {"output": {"a": "x", "b": 2, "c": 1}}, ["b", "c"]),
            (both, {"output": {"a": "xy", "z": 1}}, ["a"]),
            (None, {"output": {"a": 1}}, ["a"]),
            (None, {"equals": {"a": 1}}, []),
        ]:
            save(own_suite(schema and {"schema": schema}, {"expect": expect}))
            found = self.evidence(2 if forbidden else 0, "check", "suite.json")["findings"]
            wanted = [f"expect_forbidden:{name}" for name in forbidden]
            self.assertEqual([each["finding"] for each in found], wanted, expect)

    def test_only_the_last_spec_decides_and_a_case_is_found_by_name(self):
        broken = own_spec(id="v0", required_variables=["absent"])
        save(own_suite(specs=[broken, own_spec()]))
        self.assertIn("v0, q, variable_empty:absent", self.cli(0, "check", "suite.json").out)
        self.assertIn("REFUSED", self.cli(2, "check", "suite.json", "--spec", "v0").out)
        self.assertIn("is not one of q", self.cli(1, "check", "suite.json", "--show", "x").err)

    def test_later_turns_are_checked_too(self):
        later = {"task": "word " * 50, "expect": {"cite": True}}
        self.cli(2, "check", save(make_suite(case={"follow_ups": [later]}, budget=40)))


class TheProcess(InFolder):
    def test_main_leaves_it_as_it_was(self):
        save(b"text\nHi\n", "t.csv")
        save(own_suite(cases={"file": "t.csv", "expect": {"equals": "a"}, "reply": {"text": "a"}}))
        out = io.TextIOWrapper(io.BytesIO(), "cp1252")

        def settings():
            return gc.get_threshold(), out.encoding, out.errors, csv.field_size_limit()

        before = settings()
        with contextlib.redirect_stdout(out):
            self.assertEqual(lab.main(["run", "suite.json", "--json"]), 0)
        self.assertEqual(settings(), before)

    def test_an_older_python_is_told_the_version_in_one_line(self):
        run = f"runpy.run_path({str(SCRIPT)!r})"
        older = "sys.version_info = (3, 9); del typing.ParamSpec, typing.TypeAlias"
        done = self.process(1, f"import runpy, sys, typing; {older}; {run}", script="-c")
        self.assertRegex(done.err, r"\AThis needs Python 3.10 or later[^\n]*\n\Z")
        ast.parse(SCRIPT.read_bytes(), feature_version=(3, 9))

    def test_the_help_has_no_empty_block_and_needs_no_docstring(self):
        out = self.process(0, "--help", python=["-OO"]).out
        self.assertNotIn("positional", out)
        self.assertIn("prove      run the course lab", out)
