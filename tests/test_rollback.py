"""A rollback takes effect on a bad day, and what it undid does not come back by accident."""

import os
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import LEDGER, InFolder, own_spec, own_suite, queries, read, save, says

FROM_A_FILE = {"messages": [{"role": "system", "file": "p.txt"}, says("user", "{{text}}")]}
FIND, REFUND = {"name": "find"}, {"name": "refund"}
BLOCKED = REFUND | {"status": "blocked"}


class WithReleases(InFolder):
    def setUp(self):
        super().setUp()
        self.server = Server(lambda body: completion("card"))
        self.addCleanup(self.server.__exit__)

    def release(self, code, prompt, *flags, name="v1", model="tiny", **settings):
        """Release a prompt. Without a model, the simulator answers."""
        save(prompt.encode(), "p.txt")
        settings = {"cases": queries(2), "gate": {"pass_rate": 0}, **settings}
        save(own_suite(specs=[own_spec(id=name, **FROM_A_FILE)], simulator="keywords", **settings))
        who = ["--endpoint", self.server.url, "--model", model] if model else []
        return self.cli(code, "release", "suite.json", name, *who, *flags)

    def rollback(self, code, *flags):
        return self.cli(code, "rollback", "suite.json", *(flags or self.server.flags))

    def prompt(self):
        return lab.active_release(LEDGER)["spec"]["messages"][0]["content"]


class OnABadDay(WithReleases):
    def setUp(self):
        super().setUp()
        for prompt in ("good", "bad"):
            self.release(0, prompt, "--replies", "r.jsonl")
        self.ledger = LEDGER.read_bytes()

    def stands(self, cause, *flags):
        """Insist that a rollback takes effect, and says why it was not graded."""
        save(self.ledger, LEDGER)
        out = self.rollback(2, *flags).out
        self.assertEqual(self.prompt(), "good")
        self.assertRegex(out, r"\AROLLED BACK, NOT VERIFIED: v1 .* now the active release")
        self.assertRegex(out, f"(?s)could not be graded: .*{cause}.*Do not roll back again")
        path = out.split("evidence=")[-1].strip()
        got = read(path)
        self.assertEqual((got["untested"], got["rollback"]["verified"]), (["rollback"], False))
        self.assertEqual(self.verdicts(2, path)[0]["verdict"], "not approved")
        return out

    def test_a_good_day_is_stated_in_the_first_line(self):
        self.assertRegex(self.rollback(0).out, r"\AROLLED BACK, VERIFIED: v1 .* now the active")

    def test_it_is_in_the_ledger_before_the_first_call(self):
        active = []
        self.server.answer = lambda body: active.append(self.prompt()) or completion("card")
        self.rollback(0)
        self.assertEqual(active, ["good"] * 2)

    def test_the_server_fails_or_is_switched_off(self):
        with mock.patch("time.sleep"):
            for status in (401, 404, 503):
                self.server.answer = lambda body, status=status: (status, b"", ("Retry-After", 0))
                self.stands(status)
            self.server.__exit__()
            self.stands(self.server.url)

    def test_a_reply_is_not_recorded(self):
        save(read("suite.json") | {"cases": queries(3)})
        self.stands("c2", "--replies", "r.jsonl")
        self.stands("typo.jsonl", "--replies", "typo.jsonl")

    def test_a_file_is_missing_or_damaged(self):
        os.remove("p.txt")
        self.stands("p.txt")
        for damaged in (b"<<<<<<< HEAD", b"[]", b'{"id": "../x"}'):
            save(damaged)
            self.stands("suite.json")
        os.remove("suite.json")
        self.stands("suite.json")

    def test_the_grading_is_interrupted(self):
        self.release(0, "first", "--ledger", "other.jsonl", model=None)
        self.release(0, "second", "--ledger", "other.jsonl", model=None)
        with mock.patch.dict(lab.SIMULATORS, keywords=mock.Mock(side_effect=KeyboardInterrupt)):
            self.rollback(2, "--ledger", "other.jsonl")
        self.assertEqual(lab.active_spec("other.jsonl")["messages"][0]["content"], "first")

    def test_the_evidence_cannot_be_written(self):
        Path("o/report.html").mkdir(parents=True)
        self.assertIn("recorded: rollback", self.rollback(2, "--out", "o", *self.server.flags).err)
        self.assertEqual(self.prompt(), "good")

    def test_no_model_flag_stops_it_or_changes_its_model(self):
        self.server.seen.clear()
        self.rollback(0, *self.server.flags, "--model", "other")
        self.assertEqual({each["body"]["model"] for each in self.server.seen}, {"tiny"})

    def test_the_summary_points_to_no_advice_that_it_does_not_give(self):
        self.assertNotIn("how to get it tested", self.stands("typo", "--replies", "typo"))

    def test_with_nothing_to_go_back_to_the_ledger_stays(self):
        self.rollback(0)
        before = LEDGER.read_bytes()
        self.rollback(1)
        self.rollback(1, "--ledger", "typo.jsonl")
        self.assertEqual((LEDGER.read_bytes(), os.path.exists("typo.jsonl")), (before, False))


class WhatItKeeps(WithReleases):
    def test_a_blocked_tool_stays_blocked_however_far_it_goes_back(self):
        history = [[FIND], [FIND, REFUND], [FIND, BLOCKED]]
        for number, tools in enumerate(history):
            self.release(0, f"prompt {number}", tools=tools)
        for number in (1, 0):
            self.assertRegex(self.rollback(0).out, "stay blocked.*refund")
            self.cli(0, "verify", "--suite", "suite.json")
            self.assertEqual(self.prompt(), f"prompt {number}")
            gate = lab.ToolGate(lab.active_release(LEDGER)["tools"], {"find": len, "refund": len})
            got = [gate.call(lab.Caller(), name).reason for name in ("find", "refund")]
            self.assertEqual(got, ["ok", "tool_removed"])
        self.release(0, "mended", tools=[FIND, REFUND])
        self.assertEqual(lab.active_release(LEDGER)["tools"], [FIND, REFUND])

    def test_what_only_a_simulator_earned_keeps_todays_model(self):
        for prompt, model in [("first", None), ("second", None), ("third", "big")]:
            self.release(0, prompt, model=model)
        self.server.seen.clear()
        for prompt, code, flags in [("second", 0, []), ("first", 2, ["--out", "o"])]:
            self.assertIn("keeps today's model, big", self.rollback(code, *flags).out)
            release = lab.active_release(LEDGER)
            got = (self.prompt(), release["model"], release["spec"]["model"])
            self.assertEqual(got, (prompt, "big", "big"))
        self.assertEqual({each["body"]["model"] for each in self.server.seen}, {"big"})


class WhatWasUndone(WithReleases):
    def undo(self, *prompts):
        for prompt in ("good", *prompts):
            self.release(0, prompt)
        for _ in prompts:
            self.rollback(0)

    def test_it_is_refused_under_any_id_and_after_later_releases(self):
        self.undo("bad", "worse")
        self.release(0, "better")
        for prompt in ("bad", "worse"):
            for flags, name in [
                ([], "v1"),
                ([], "v9"),
                (["--dry-run"], "v1"),
                (["--new-baseline"], "v1"),
            ]:
                self.assertIn("--again", self.release(2, prompt, *flags, name=name).out)
                self.assertIn(
                    "computed the same", self.cli(2, "verify", "--suite", "suite.json").out
                )
        self.assertEqual(self.prompt(), "better")

    def test_another_wording_model_request_or_tool_makes_it_another_release(self):
        self.undo("bad")
        self.release(0, "bad, but mended", "--dry-run")
        for change in ({"model": "big"}, {"request": {"seed": 1}}, {"tools": [FIND]}):
            self.release(0, "bad", "--dry-run", **change)

    def test_again_releases_it_if_the_gate_agrees_and_is_then_not_needed(self):
        self.undo("bad")
        failing = {"cases": queries(2, expect={"equals": "loan"}), "gate": {"pass_rate": 1}}
        self.release(2, "bad", "--again", **failing)
        self.release(0, "bad", "--again", "--dry-run")
        self.release(2, "bad")
        self.release(0, "bad", "--again")
        self.release(0, "bad")
        self.assertEqual(self.prompt(), "bad")

    def test_the_release_that_a_rollback_restored_is_not_taken_for_the_one_that_it_undid(self):
        """Otherwise the CI job stays red after the files have been put back."""
        for number, (first, second, restored) in enumerate(
            [
                ({"budget": 500}, {"budget": 50}, {"budget": 500}),
                ({}, {"name": "v2"}, {}),
                ({"model": None}, {}, {}),
                ({"tools": [REFUND]}, {"tools": [BLOCKED]}, {"tools": [BLOCKED]}),
            ]
        ):
            with self.subTest(undone=second):
                ledger = ["--ledger", f"{number}.jsonl"]
                for change in (first, second):
                    self.release(0, "good", *ledger, **change)
                self.rollback(0, *ledger, *self.server.flags)
                self.release(0, "good", "--dry-run", *ledger, **restored)
