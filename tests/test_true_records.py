"""Records stay true when files move, runs are killed, disks fill and inputs grow."""

import base64
import errno
import os
import stat
import urllib.parse
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, tool_call
from tests.support import InFolder, own_spec, own_suite, save, says

KEYED = {"idempotency_key": "k"}
LEDGER = Path("suite.ledger.jsonl")


class Journal(InFolder):
    def gate(self, handler):
        return lab.ToolGate([{"name": "pay"}], {"pay": handler}, journal="gate.jsonl")

    def test_one_effect_after_a_change_of_folder_and_a_rename(self):
        paid = []
        one, two = self.gate(paid.append), self.gate(paid.append)
        Path("gate.jsonl").rename("old.jsonl")
        os.mkdir("sub")
        os.chdir("sub")
        decisions = [gate.call(lab.Caller(), "pay", KEYED).decision for gate in (one, two)]
        self.assertEqual((decisions, len(paid)), (["allowed", "replayed"], 1))
        Path("../old.jsonl").unlink()
        with self.assertRaisesRegex(lab.LabError, "moved away"):
            one.call(lab.Caller(), "pay", {})
        self.assertEqual(len(paid), 1)

    def test_a_key_that_is_still_running_gets_a_clear_answer(self):
        other = self.gate(self.fail)
        first = self.gate(lambda _: other.call(lab.Caller(), "pay", KEYED))
        second = first.call(lab.Caller(), "pay", KEYED).result
        self.assertEqual((second.decision, second.took_effect), ("replayed", False))
        self.assertIn("still running", second.warning)


class Files(InFolder):
    def two_releases(self):
        specs = [own_spec(), own_spec(id="v2")]
        save(own_suite(specs=specs, simulator="keywords", case={"expect": {"equals": "unknown"}}))
        self.cli(0, "release", "suite.json", "v1")
        self.cli(0, "release", "suite.json", "v2")
        return LEDGER.read_bytes()

    def test_a_ledger_that_lost_its_end_says_so(self):
        LEDGER.write_bytes(self.two_releases()[:-9])
        self.assertIn("line 2 is cut short", self.cli(0, "release", "suite.json").err)
        with self.assertWarnsRegex(UserWarning, "line 2"):
            lab.active_spec(LEDGER)

    def test_a_promotion_that_never_reached_the_ledger_is_a_mismatch(self):
        whole = self.two_releases()
        self.cli(0, "verify", "--suite", "suite.json")
        LEDGER.write_bytes(whole.splitlines(keepends=True)[0])
        self.assertIn("ledger lacks it", self.cli(2, "verify", "--suite", "suite.json").out)

    def test_a_full_disk_names_the_log(self):
        full = OSError(errno.ENOSPC, "No space left")
        with (
            mock.patch("os.fsync", side_effect=[None, None, full]),
            self.assertRaises(AssertionError) as told,
        ):
            self.two_releases()
        self.assertIn("suite.ledger.jsonl: No space left", str(told.exception))

    def test_only_a_regular_file_is_ever_replaced(self):
        Path("out").mkdir()
        socket_mode = os.stat_result((stat.S_IFSOCK, *[0] * 9))
        with (
            mock.patch.object(Path, "stat", return_value=socket_mode),
            self.assertRaisesRegex(lab.LabError, "not a regular file"),
        ):
            lab.write_files({Path("out/report.html"): "text"})

    def test_the_drafts_of_a_killed_run_are_swept(self):
        old = save(b"half", "out/.evidence.json.99999999.tmp")
        os.utime(old, (0, 0))
        self.cli(0, "run", "starter", "--out", "out")
        self.assertEqual(sorted(os.listdir("out")), ["evidence.json", "report.html"])

    def test_a_file_outside_the_suites_folder_gets_a_notice(self):
        save(b"Private", "notes.txt")
        messages = [{"role": "system", "file": "../notes.txt"}, says("user", "{{text}}")]
        done = self.cli(0, "check", save(own_suite({"messages": messages}), "in/suite.json"))
        self.assertIn("../notes.txt is outside", done.err)

    def test_the_key_reaches_no_file_and_no_message(self):
        key = "sk-test/4471+abcdefgh"
        forms = [key, urllib.parse.quote(key, safe=""), key.encode().hex()]
        forms += [
            base64.b64encode(f"{start}{key}".encode()).decode() for start in ("", "a", "Bearer  ")
        ]
        call = tool_call("look", {}, extra_content=dict.fromkeys(forms[:1], forms))
        answers = [
            completion(None, "tool_calls", tool_calls=[call]),
            (401, {"error": " ".join(forms)}),
        ]
        suite = save(own_suite({"max_steps": 1}, tools=[{"name": "look"}]))
        with Server(first=answers) as server, mock.patch.dict(os.environ, OPENAI_API_KEY=key):
            seen = self.cli(1, "run", suite, *server.flags, "--out", "o").err
        seen += Path("o/replies.jsonl").read_text("utf-8")
        self.assertEqual(seen.count("[key]"), 2 * len(forms) + 1)


class Growth(InFolder):
    def test_a_long_prompts_diff_has_the_lines_that_changed(self):
        old = [f"line {number}" for number in range(24_000)]
        new = [line + "!" * (number % 2) for number, line in enumerate(old)]
        diff = lab.diff_lines(old, new)
        self.assertEqual((len(diff), diff[0], diff[-1]), (24_000, "- line 1", "+ line 23999!"))
        self.assertEqual([len(lab.diff_lines(old, each)) for each in (old, old[::-1])], [0, 1])

    def test_an_endless_line_is_refused(self):
        with mock.patch.object(lab, "MAX_FILE", 2**20):
            told = self.cli(1, "run", "starter", "--replies", save(bytes(2**21), "r.jsonl")).err
        self.assertIn("r.jsonl: a line of over 1 MiB", told)

    def test_a_huge_answer_is_refused_at_the_first_try(self):
        for status, told in ((400, "HTTP 400: x x"), (200, "its answer has over")):
            with (
                Server(first=[(status, b"x " * 2**21)]) as server,
                mock.patch.object(lab, "MAX_FILE", 2**20),
            ):
                self.assertIn(told, self.cli(1, "run", save(own_suite()), *server.flags).err)

    def test_a_sample_builds_only_its_own_cases(self):
        rows = "".join(f"q{number},t{number}\n" for number in range(50))
        table = {"file": save(f"text,want\n{rows}".encode(), "t.csv"), "sample": 3}
        suite = save(own_suite(cases=table | {"id": "{{text}}", "expect": {"equals": "{{want}}"}}))
        with mock.patch.object(lab, "typed_value", wraps=lab.typed_value) as built:
            self.assertEqual((len(lab.load_suite(suite)["cases"]), built.call_count), (3, 3))
