"""What an engineer meets around a release: a dry run, a stale file, a replay, a long run."""

from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import InFolder, own_suite, save, says


class Week(InFolder):
    def setUp(self):
        super().setUp()
        self.server = Server(lambda body: completion("?" if "worse" in str(body) else "card"))
        self.addCleanup(self.server.__exit__)
        save(
            own_suite({"messages": [{"role": "system", "file": "p.txt"}, says("user", "{{text}}")]})
        )

    def release(self, code, prompt, *flags):
        save(prompt.encode(), "p.txt")
        return self.cli(code, "release", "suite.json", "v1", *self.server.flags, *flags)

    def test_a_dry_run_decides_and_leaves_the_ledger_alone(self):
        ledger = Path("suite.ledger.jsonl")
        self.assertIn("dry run", self.release(0, "first", "--dry-run").out)
        self.assertFalse(ledger.exists())
        self.release(0, "first")
        before = ledger.read_bytes()
        self.release(2, "worse", "--dry-run")
        self.release(0, "second", "--dry-run")
        self.assertEqual(ledger.read_bytes(), before)
        self.cli(0, "verify", "--suite", "suite.json")

    def test_a_rollback_names_the_file_that_is_behind(self):
        for prompt in ("first", "second", "third"):
            self.release(0, prompt)
        self.assertIn("p.txt", self.cli(0, "rollback", "suite.json", *self.server.flags).out)
        self.assertEqual(Path("p.txt").read_bytes(), b"third")
        save(b"first", "p.txt")
        self.assertNotIn("p.txt", self.cli(0, "rollback", "suite.json", *self.server.flags).out)

    def test_the_diff_shows_another_model_and_request(self):
        self.release(0, "first")
        out = self.release(0, "first", "--model", "large", "--request", '{"top_p": 1}').out
        self.assertRegex(out, r'(?s)- model "tiny".*\+ model "large".*\+ request {"top_p"')

    def test_the_summary_says_when_replies_were_replayed(self):
        self.assertNotIn("Replayed", self.release(0, "first").out)
        self.assertIn("Replayed: 1 of 1", self.release(0, "first").out)

    def test_a_pipe_gets_progress_only_now_and_then(self):
        self.assertNotIn("done", self.release(0, "first").err)
        with mock.patch.object(lab, "PROGRESS_EVERY", 0):
            self.assertIn("1/1 done, 0 failed, 0 s left\n", self.release(0, "second").err)
