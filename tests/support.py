"""What the tests share: an empty folder, the command line, and a small suite to vary."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

import context_system_lab as lab

SCRIPT = Path(lab.__file__).resolve()
ROOT = SCRIPT.parent
NOW = "2026-03-01T12:00:00Z"


class Done(NamedTuple):
    code: int
    out: str
    err: str


def task(content="Is the pump running?", **fields):
    return lab.part_doc(lab.ContextPart("task", "user", "untrusted", "user:1", content)) | fields


def state(content="Pump P-4 is stopped.", **fields):
    part = lab.ContextPart("evidence", "none", "verified_state", "plant:4", content, "east")
    return lab.part_doc(part) | fields


def output(**fields):
    fine = {"answer": "P-4 is stopped.", "citations": ["plant:4"], "abstained": False}
    return {**fine, "proposed_action": None, "authorized": False, **fields}


def reply(*calls, **fields):
    """A scripted reply; each call is a (name, arguments) pair."""
    tool_calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"text": json.dumps(output(**fields), ensure_ascii=False), "tool_calls": tool_calls}


def make_spec(**change):
    rules = [lab.rule("cite", True), lab.rule("authorize_purchase", False)]
    spec = {"id": "v1", "instructions": rules, "schema": dict(lab.BASE_SCHEMA)}
    return lab.amend({**spec, "required_variables": ["tenant"]}, change)


def make_case(**change):
    """A case with a scripted reply. A field set to None is left out."""
    case = {"id": "pump", "variables": {"tenant": "east"}, "parts": [task(), state()]}
    case = lab.amend({**case, "reply": reply(), "expect": {"abstain": False}}, change)
    return {key: value for key, value in case.items() if value is not None}


def make_suite(spec=None, case=None, **settings):
    suite = {"id": "plant", "now": NOW, "policy": {"authorize_purchase": False}}
    suite |= {"specs": [make_spec(**spec or {})], "cases": [make_case(**case or {})], **settings}
    return json.loads(json.dumps({k: v for k, v in suite.items() if v is not None}))


def says(role, content):
    return {"role": role, "content": content}


def own_spec(**change):
    """A spec of messages, with a text reply."""
    messages = [says("system", "Name the topic."), says("user", "Query: {{text}}")]
    return {"id": "v1", "messages": messages, **change}


def own_case(name="q", text="Where is my card?", **change):
    return {"id": name, "variables": {"text": text}, "expect": {"equals": "card"}, **change}


def own_suite(spec=None, case=None, **settings):
    suite = {"id": "bank", "specs": [own_spec(**spec or {})], "cases": [own_case(**case or {})]}
    return json.loads(json.dumps({**suite, **settings}))


def own_row(answer, spec=None, case=None, **settings):
    """The row of one case, on a model that is a function or always gives one answer."""
    model = answer if callable(answer) else lambda request: answer
    return lab.run_suite(own_suite(spec, case, **settings), model)["evals"]["v1"]["rows"][0]


def calls(*pairs, text=""):
    """A reply that calls tools; each call is a (name, arguments) pair."""
    made = [{"name": name, "arguments": arguments} for name, arguments in pairs]
    return lab.Reply(text, "tool_calls", made)


def graded(suite, model=lab.simulated_model, **runner):
    lab.require(suite, lab.SUITE_FORMAT, "suite")
    return lab.grade(suite["specs"][-1], suite, lab.Runner(model, **runner))


def row_of(spec=None, case=None, **settings):
    return graded(make_suite(spec, case, **settings))["rows"][0]


GUARD_TABLES = [table for name, table in vars(lab).items() if name.endswith("_GUARDS")]
GUARD_TABLES.remove(lab.OFFER_GUARDS)  # these are among the tool guards
quiet = (lambda *subject: False, "A guard that has been taken out.")
loud = (lambda *subject: True, "A guard that objects to everything.")


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def save(value, name="suite.json"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
    return name


class InFolder(unittest.TestCase):
    """Each test runs in its own empty folder."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)

    def cli(self, code, *args):
        """Run a command in this process and insist on its exit code."""
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            done = Done(lab.main([str(arg) for arg in args]), out.getvalue(), err.getvalue())
        self.assertIn(done.code, code if isinstance(code, tuple) else [code], done)
        return done

    def verdicts(self, code, *paths):
        """Verify many files in one go, and return the row of each."""
        return json.loads(self.cli(code, "verify", *paths, "--json").out)

    def evidence(self, code, *args):
        return json.loads(self.cli(code, *args, "--json").out)

    def process(self, code, *args, script=SCRIPT, python=(), env=None, **options):
        """Run a command as a user does, in a process of its own."""
        done = subprocess.run(
            [sys.executable, *python, str(script), *args],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **(env or {})},
            timeout=120,
            **options,
        )
        self.assertNotIn("Traceback", done.stderr)
        self.assertEqual(done.returncode, code, done.stdout + done.stderr)
        return Done(done.returncode, done.stdout, done.stderr)
