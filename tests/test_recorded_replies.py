import contextlib
import io
import itertools
import os
import re
import signal
import subprocess
import threading
import unittest
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, fine, hang
from tests.support import (
    InFolder,
    command_for,
    make_case,
    make_suite,
    own_spec,
    own_suite,
    read,
    save,
    state,
    task,
)

LOG = Path("o/replies.jsonl")
RUN = ["run", "suite.json", "--out", "o"]
CASES = [make_case(id=f"c{i}", parts=[task(f"Q{i}"), state()], reply=None) for i in range(6)]


class RecordedReplies(InFolder):
    def setUp(self):
        super().setUp()
        save(make_suite(cases=CASES))

    def test_a_second_run_asks_only_for_what_is_missing(self):
        with Server(first=[fine(), fine(), (401, b"")]) as server:
            self.cli(1, *RUN, *server.flags, "--jobs", 1)
            self.assertIn(
                "reused 2 recorded replies, asked for 4", self.cli(0, *RUN, *server.flags).err
            )
            LOG.write_bytes(LOG.read_bytes()[:-20])
            self.assertIn("reused 5", self.cli(0, *RUN, *server.flags).err)
            LOG.write_bytes(LOG.read_bytes().rstrip())
            save(make_suite(cases=CASES, repeats=2))
            self.assertIn("reused 6", self.cli(0, *RUN, *server.flags).err)
            self.assertIn("reused 12", self.cli(0, *RUN, *server.flags).err)
        self.assertEqual(len(server.seen), 14)

    def test_offline_and_verify_give_the_same_evidence_at_any_jobs(self):
        counter = itertools.count()
        save(make_suite({"retries": 1}, cases=[make_case(id=c, reply=None) for c in "abcdefgh"]))
        with Server(lambda body: completion(f"unlike {next(counter)}")) as server:
            live = self.evidence(2, *RUN, *server.flags, "--jobs", 8, "--keep-text")
        self.assertEqual(len(server.seen), 2)  # equal requests share a reply; a retry has its own
        self.assertEqual(self.evidence(2, *RUN, "--replies", LOG, "--keep-text"), live)
        checked = self.cli(2, "verify", "o", "--suite", "suite.json", "--replies", LOG)
        self.assertRegex(checked.out, "not approved .*computed the same")

    def test_a_miss_names_the_case_and_a_changed_setting_is_a_miss(self):
        with Server() as server:
            self.cli(0, *RUN, *server.flags)
        for suite in (make_suite({"id": "v2"}, cases=CASES), make_suite(cases=CASES, request={})):
            save(suite)
            self.assertIn('case "c0"', self.cli(1, *RUN, "--replies", LOG).err)
            self.assertFalse(Path("o/evidence.json").exists())

    def test_a_recorded_reply_does_not_get_past_composition(self):
        with Server() as server:
            self.cli(0, *RUN, *server.flags)
        save(make_suite(cases=CASES, budget=1))
        self.assertEqual(self.evidence(2, *RUN, "--replies", LOG)["usage"]["calls"], 0)

    def test_several_models_need_a_choice(self):
        with Server() as server:
            self.cli(0, *RUN, *server.flags)
            self.cli(0, *RUN, "--endpoint", server.url, "--model", "large")
        self.assertIn("large, tiny", self.cli(1, *RUN, "--replies", LOG).err)
        self.cli(0, *RUN, "--replies", LOG, "--model", "tiny")
        self.assertEqual(read("o/evidence.json")["model"], "tiny")

    def test_a_file_that_is_not_a_log_is_left_alone(self):
        before = Path("suite.json").read_bytes()
        with Server() as server:
            self.cli(1, *RUN, *server.flags, "--replies", "suite.json")
            copy = save(before, "copy.json")
            self.assertIn("line 1", self.cli(1, *RUN, *server.flags, "--replies", copy).err)
        self.assertEqual([Path("suite.json").read_bytes(), Path(copy).read_bytes()], [before] * 2)

    def test_a_server_is_answered_for_only_by_its_own_replies(self):
        with Server() as good, Server(lambda body: completion("Hm.")) as bad:
            for server, code in [(good, 0), (bad, 2), (good, 0)]:
                self.cli(code, *RUN, *server.flags)
                self.cli(code, *RUN, "--replies", LOG)  # offline repeats the last live run
            self.assertEqual((len(good.seen), len(bad.seen)), (6, 6))
            self.assertNotIn("127.0.0.1", LOG.read_text("utf-8"))
            save(re.sub(rb', "server": "\w+"', b"", LOG.read_bytes()), LOG)  # as 2.0.0 wrote them
            self.assertIn("asked for 0", self.cli(0, *RUN, *bad.flags).err)

    def test_nothing_is_asked_for_that_cannot_be_recorded(self):
        with Server() as server:
            self.cli(1, *RUN, *server.flags, "--replies", "suite.json/replies.jsonl")
        self.assertEqual(server.seen, [])
        self.assertIn("no such file", self.cli(1, *RUN, "--replies", "absent.jsonl").err)

    def test_two_runs_on_one_file_do_not_pay_twice(self):
        def answer_once_the_other_waits(body):
            if not others:
                flags = [*server.flags, "--replies", LOG, "--out", "other"]
                command = [*command_for(), "run", "suite.json", *flags]
                others.append(subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True))
                others.append(others[0].stderr.readline())
            return fine()

        others = []
        with Server(answer_once_the_other_waits) as server:
            self.cli(0, *RUN, *server.flags, "--jobs", 1)
            others[0].communicate(timeout=60)
        self.assertIn("waiting for another run", others[1])
        self.assertEqual((others[0].returncode, len(server.seen)), (0, 6))

    def test_a_huge_number_in_the_file_is_named(self):
        with Server() as server:
            self.cli(0, *RUN, *server.flags)
        save(re.sub(rb'"seconds": [\d.]+', b'"seconds": 1' + b"0" * 400, LOG.read_bytes()), LOG)
        self.assertIn("line 1: seconds", self.cli(1, *RUN, "--replies", LOG).err)

    def test_jobs_run_at_once_and_a_terminal_sees_progress(self):
        together, terminal = threading.Barrier(3, timeout=30), io.StringIO()
        terminal.isatty = lambda: True
        with (
            Server(lambda body: fine(together.wait())) as server,
            contextlib.redirect_stderr(terminal),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            self.assertEqual(lab.main([*RUN, *server.flags, "--jobs", "3"]), 0)
        self.assertRegex(terminal.getvalue(), r"\d/6 done, 0 failed, \d+ s left")

    @unittest.skipIf(os.name == "nt", "a test cannot press Ctrl-C on Windows")
    def test_ctrl_c_ends_a_stuck_run_and_keeps_its_replies(self):
        with Server(first=[fine(), hang]) as server:
            command = [*command_for(), *RUN, *server.flags, "--jobs", "1"]
            before = signal.signal(
                signal.SIGINT, signal.default_int_handler
            )  # a child may inherit "ignore"
            self.addCleanup(signal.signal, signal.SIGINT, before)
            child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            self.addCleanup(child.kill)
            self.assertTrue(server.stuck.wait(60))
            child.send_signal(signal.SIGINT)
            self.assertRegex(child.communicate(timeout=60)[1], "^interrupted")
            self.assertEqual(child.returncode, 1)
            self.assertIn("reused 1", self.cli(0, *RUN, *server.flags).err)

    def test_the_model_is_named_by_the_flag_the_specs_or_the_file(self):
        specs = [own_spec(id="v0", model="named"), own_spec()]
        save(own_suite(specs=specs, judge={"model": "wise"}))
        with Server(lambda body: completion("card")) as server:
            self.assertIn("add --model", self.cli(1, *RUN, "--endpoint", server.url).err)
            self.cli(0, *RUN, *server.flags)
        self.assertEqual(self.evidence(0, *RUN, "--replies", LOG)["model"], "tiny")
        self.assertIn("add --endpoint", self.cli(1, *RUN, "--model", "tiny").err)

    def test_an_endless_line_is_refused(self):
        with mock.patch.object(lab, "MAX_FILE", 2**20):
            told = self.cli(1, "run", "starter", "--replies", save(bytes(2**21), "r.jsonl")).err
        self.assertIn("r.jsonl: a line of over 1 MiB", told)

    def test_an_aborted_reply_that_is_on_record_is_asked_for_again(self):
        with Server() as server:
            self.cli(0, *RUN, *server.flags, "--jobs", 1)
            aborted = LOG.read_bytes().replace(b'"stop"', b"null", 1)
            save(re.sub(rb'_tokens": \d+', b'_tokens": 0', aborted, count=2), LOG)
            self.assertRegex(self.cli(1, *RUN, "--replies", LOG).err, 'case "c0".*server aborted')
            self.assertIn("asked for 1", self.cli(0, *RUN, *server.flags).err)
