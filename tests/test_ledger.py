import errno
import io
import itertools
import json
import os
import subprocess
import unittest
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    LEDGER,
    TWINS,
    InFolder,
    WithSpecs,
    command_for,
    own_spec,
    own_suite,
    read,
    save,
    says,
    suite_with,
)

DIAGNOSIS = lab.SIMULATORS["diagnosis"]
TORN = b" <torn>\n"  # how earlier versions ended an unfinished line


def recorded():
    return [json.loads(line) for line in LEDGER.read_bytes().splitlines()]


def writing_the_ledger(instead):
    """Call `instead(replace)` in the place of the one step that replaces the ledger."""
    replace = Path.replace

    def replace_file(draft, path):
        if Path(path).name == LEDGER.name:
            return instead(lambda: replace(draft, path))
        return replace(draft, path)

    return mock.patch.object(Path, "replace", replace_file)


def failing_writes(error):
    return writing_the_ledger(mock.Mock(side_effect=error))


class Ledger(WithSpecs):
    def standing(self):
        """Name the promotions that rollbacks can reach, oldest first, by undoing them all."""
        names = [self.active()]
        while (done := self.cli((0, 1), "rollback", "suite.json")).code == 0:
            names.insert(0, self.active())
        self.assertIn("nothing to go back to", done.err)
        return names

    def overtaken_by(self, name):
        """Have somebody else's release reach the ledger while the model is answering."""
        theirs = save(LEDGER.read_bytes() if LEDGER.exists() else b"", "theirs.jsonl")
        self.cli(0, "release", "suite.json", name, "--ledger", theirs)

        def model(request):
            with suppress(FileNotFoundError):  # it happens once
                os.replace(theirs, LEDGER)
            return DIAGNOSIS(request)

        return mock.patch.dict(lab.SIMULATORS, diagnosis=model)

    def test_a_last_line_that_is_cut_short_never_yields_the_release_before_it(self):
        self.promote("a", "b")
        first, second = LEDGER.read_bytes().splitlines(keepends=True)
        for cut in [*range(1, len(second) - 1, 137), second.index("í".encode()) + 1]:
            LEDGER.write_bytes(first + second[:cut])
            for reader in (lab.active_spec, lab.active_release):
                self.assertRaisesRegex(lab.LabError, "line 2.*restore", reader, LEDGER)
            for command in (["release"], ["release", "c"], ["rollback"]):
                error = self.cli(1, command[0], "suite.json", *command[1:]).err
                self.assertRegex(error, "line 2.*restore")
            self.assertEqual(LEDGER.read_bytes(), first + second[:cut])

    def test_a_line_that_an_earlier_version_marked_as_torn_is_skipped(self):
        self.promote("a", "b")
        first, second = LEDGER.read_bytes().splitlines(keepends=True)
        LEDGER.write_bytes(first + second[:99] + TORN + second)
        self.promote("c")
        self.assertEqual(self.standing(), ["a", "b", "c"])

    def test_a_line_that_could_not_be_read_back_is_not_written(self):
        self.promote("a")
        before = LEDGER.read_bytes()
        prompt = {"role": "system", "file": save(b"x" * (2**20 - 9), "prompt.txt")}
        spec = {"messages": [prompt, says("user", "{{text}}")]}
        save(own_suite(spec, {"expect": {"equals": "unknown"}}, simulator="keywords"))
        with mock.patch.object(lab, "MAX_FILE", 2**20):
            done = self.cli(1, "release", "suite.json", "v1", "--new-baseline", "--out", "o")
        self.assertIn("could not be read back", done.err)
        self.assertEqual((LEDGER.read_bytes(), os.listdir("o")), (before, []))

    @unittest.skipIf(os.name == "nt", "Windows has other links and permissions")
    def test_the_ledger_keeps_its_link_and_its_permissions(self):
        self.promote("a")
        LEDGER.chmod(0o640)
        Path("kept").mkdir()
        LEDGER.symlink_to(LEDGER.rename("kept/real.jsonl"))
        self.promote("b")
        self.assertEqual((LEDGER.is_symlink(), LEDGER.stat().st_mode & 0o777), (True, 0o640))
        self.assertEqual((self.active(), os.listdir("kept")), ("b", ["real.jsonl"]))

    def test_an_editors_ledger_opens_and_a_merge_conflict_is_named(self):
        self.promote("a")
        LEDGER.write_bytes(b"\xef\xbb\xbf" + LEDGER.read_bytes().rstrip())
        self.promote("b")
        LEDGER.write_bytes(LEDGER.read_bytes().replace(b"\n", b"\r\n\r\n"))
        self.assertEqual(self.standing(), ["a", "b"])
        LEDGER.write_bytes(b"<<<<<<< HEAD\n" + LEDGER.read_bytes())
        self.assertIn("line 1", self.cli(1, "release", "suite.json").err)

    def test_releases_at_once_lose_no_entry(self):
        command = [*command_for(), "release", "suite.json"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        children = [subprocess.Popen([*command, name], **quiet) for name in "abcd"]
        self.assertEqual([child.wait(120) for child in children], [0] * 4)
        names = [entry["prompt_id"] for entry in recorded()]
        self.assertEqual((sorted(names), self.active()), (list("abcd"), names[-1]))
        entries = recorded()
        before = [None] + [entry["prompt_hash"] for entry in entries[:-1]]
        self.assertEqual([entry["compared_with"] for entry in entries], before)
        kept = [read(f"context-lab-output/diagnosis/promotion-{n}.json") for n in range(1, 5)]
        self.assertEqual([each["release"]["candidate"] for each in kept], names)

    def test_a_candidate_is_judged_against_a_spec_promoted_meanwhile(self):
        with self.overtaken_by("a"):
            self.assertEqual(
                self.evidence(0, "release", "suite.json", "b")["release"]["active"], "a"
            )

    def test_a_rollback_does_not_undo_a_release_made_while_it_is_graded(self):
        self.promote("a", "b")
        with self.overtaken_by("c"):
            self.cli(0, "rollback", "suite.json")
        self.assertEqual(self.active(), "c")

    def test_a_merge_of_two_branches_is_named_in_either_direction(self):
        self.promote("a")
        base = LEDGER.read_bytes()
        branches = []
        for name in "bc":
            LEDGER.write_bytes(base)
            self.promote(name)
            branches.append(LEDGER.read_bytes().removeprefix(base))
        for merged in (branches, branches[::-1], [b"<<<<<<< HEAD\n", *branches]):
            LEDGER.write_bytes(base + b"".join(merged))
            for command in (["release"], ["release", "d"], ["rollback"]):
                error = self.cli(1, command[0], "suite.json", *command[1:]).err
                self.assertRegex(error, "ledger.jsonl.*merge.*git checkout")

    def test_a_refusal_on_another_branch_merges_freely(self):
        self.promote("a")
        self.cli(2, "release", "suite.json", "trusting")
        first, refusal = LEDGER.read_bytes().splitlines(keepends=True)
        LEDGER.write_bytes(first)
        self.promote("b")
        LEDGER.write_bytes(LEDGER.read_bytes() + refusal)
        self.assertEqual(self.active(), "b")

    def test_any_line_ends_are_read_and_damage_is_named(self):
        self.promote("a", "b")
        LEDGER.write_bytes(LEDGER.read_bytes().replace(b"\n", b"\r"))
        self.assertEqual(self.active(), "b")
        self.promote("c")
        whole = LEDGER.read_bytes()
        for damaged in (b'{"torn\n' + whole, whole + b"note"):
            LEDGER.write_bytes(damaged)
            self.assertIn("not one JSON entry", self.cli(1, "release", "suite.json").err)

    def test_a_schema_in_another_order_is_another_version(self):
        self.promote("a")
        backwards = dict(reversed(lab.BASE_SCHEMA.items()))
        suite_with(specs=[TWINS[0] | {"schema": backwards}])
        self.promote("a")
        self.assertEqual(list(lab.active_spec(LEDGER)["schema"]), list(backwards))
        self.cli(0, "verify", "--suite", "suite.json")
        self.cli(0, "rollback", "suite.json")
        self.assertEqual(list(lab.active_spec(LEDGER)["schema"]), list(lab.BASE_SCHEMA))

    def test_entries_that_name_no_predecessor_keep_their_meaning(self):
        def entry(decision, spec):
            fields = {"format": 1, "decision": decision, "prompt_id": spec["id"], "spec": spec}
            return json.dumps(fields | {"prompt_hash": lab.canonical_hash(spec)}).encode() + b"\n"

        a, b, c, d = TWINS
        lines = [entry("promote", spec) for spec in (a, b, b, c)]
        for more, standing in [
            ([], "abc"),
            ([entry("rollback", a)], "a"),
            ([entry("rollback", d)], "abc"),
        ]:
            save(b"".join(lines + more), LEDGER)
            self.assertEqual(self.standing(), list(standing))

    def test_a_decision_that_cannot_be_recorded_leaves_no_evidence(self):
        with failing_writes(PermissionError(13, "Denied", "l")):
            self.cli(1, "release", "suite.json", "a", "--out", "o")
        self.assertEqual(list(Path("o").iterdir()), [])

    def test_an_entry_is_on_disk_before_the_command_ends(self):
        synced = []
        with mock.patch("os.fsync", lambda handle: synced.append(os.fstat(handle))):
            self.promote("a")
        sizes = [each.st_size for each in synced if os.path.samestat(each, LEDGER.stat())]
        self.assertIn(LEDGER.stat().st_size, sizes)

    def test_a_writer_waits_until_the_lock_is_free(self):
        command = [*command_for(), "release", "suite.json", "b", "--out", "other"]
        second = None

        def with_a_second_writer(replace):
            nonlocal second
            second = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            self.addCleanup(second.__exit__, None, None, None)
            self.assertIn(b"no spec is active yet", second.stderr.readline())
            self.assertRaises(subprocess.TimeoutExpired, second.wait, 1)
            replace()

        with writing_the_ledger(with_a_second_writer):
            self.promote("a")
        self.assertEqual(second.wait(120), 0)
        self.assertEqual([entry["prompt_id"] for entry in recorded()], ["a", "b"])

    def test_a_line_with_keys_of_its_own_breaks_nothing(self):
        self.promote("a", "b")
        lines = [json.loads(line) for line in LEDGER.read_text("utf-8").splitlines()]
        noted = [json.dumps(line | {"who": "Ana", "ticket": 7}) + "\n" for line in lines]
        save("".join(noted).encode(), LEDGER)
        self.promote("c")
        self.cli(0, "verify", "--suite", "suite.json")
        self.cli(0, "rollback", "suite.json")
        self.assertEqual(self.active(), "b")


class DamagedLedger(InFolder):
    def two_releases(self):
        specs = [own_spec(), own_spec(id="v2")]
        save(own_suite(specs=specs, simulator="keywords", case={"expect": {"equals": "unknown"}}))
        self.cli(0, "release", "suite.json", "v1")
        self.cli(0, "release", "suite.json", "v2")
        return LEDGER.read_bytes()

    def test_a_promotion_that_never_reached_the_ledger_is_a_mismatch(self):
        whole = self.two_releases()
        self.cli(0, "verify", "--suite", "suite.json")
        LEDGER.write_bytes(whole.splitlines(keepends=True)[0])
        self.assertIn("never took effect", self.cli(2, "verify", "--suite", "suite.json").out)

    def test_a_full_disk_names_the_log_and_leaves_no_approval(self):
        before = self.two_releases()
        with failing_writes(OSError(errno.ENOSPC, "No space left")):
            error = self.cli(1, "release", "suite.json", "v1", "--out", "o").err
        self.assertIn("suite.ledger.jsonl: No space left", error)
        self.assertEqual((LEDGER.read_bytes(), os.listdir("o")), (before, []))

    def test_whichever_write_fills_the_disk_the_exit_agrees_with_the_ledger(self):
        before = self.two_releases()
        codes = set()
        for writes in range(5):
            LEDGER.write_bytes(before)
            full = [*[None] * writes, *[OSError(errno.ENOSPC, "No space left")] * 9]
            with mock.patch("os.fsync", side_effect=full):
                code, _, told = self.cli((0, 1), "release", "suite.json", "v1", "--out", "o")
            codes.add(code)
            self.assertEqual(LEDGER.read_bytes() == before, code == 1)
            self.assertEqual(Path("o/evidence.json").exists(), code == 0)
            is_kept = code == 0 and "promotion-3.json: No space" not in told
            self.assertEqual(Path("o/promotion-3.json").exists(), is_kept)
            self.assertEqual(list(Path().rglob("*.tmp")), [])
        self.assertEqual(codes, {0, 1})


class Unwritable(io.StringIO):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def write(self, text):
        if text:
            raise self.error
        return 0


class TheExitAgreesWithTheLedger(WithSpecs):
    JOBS = [  # the command, its exit, and the decision that it records
        (["release", "suite.json", "b", "--again"], 0, "promote"),
        (["release", "suite.json", "trusting"], 2, "refuse"),
        (["rollback", "suite.json"], 0, "rollback"),
    ]

    def assert_recorded(self, decision, entries):
        ledger = recorded()
        self.assertEqual((ledger[-1]["decision"], len(ledger)), (decision, entries))
        self.assertEqual(read("o/evidence.json")["approved"], decision != "refuse")
        self.assertTrue(Path("o/report.html").exists())

    def test_when_the_summary_cannot_be_printed(self):
        self.promote("a")
        errors = [OSError(errno.ENOSPC, "Full"), BrokenPipeError(errno.EPIPE, "Closed")]
        jobs = itertools.product(errors, self.JOBS)
        for entries, (error, (command, code, decision)) in enumerate(jobs, 2):
            with redirect_stdout(Unwritable(error)), redirect_stderr(io.StringIO()) as told:
                self.assertEqual(lab.main([*command, "--out", "o"]), code)
            self.assertIn(f"recorded: {decision}", told.getvalue())
            self.assert_recorded(decision, entries)

    def test_when_an_interrupt_comes_just_after_the_line(self):
        def interrupted(replace):
            replace()
            raise KeyboardInterrupt

        self.promote("a")
        for entries, (command, code, decision) in enumerate(self.JOBS, 2):
            with writing_the_ledger(interrupted):  # a rollback is then not graded, so it exits 2
                self.cli(2 if decision == "rollback" else code, *command, "--out", "o")
            self.assertEqual((recorded()[-1]["decision"], len(recorded())), (decision, entries))
            if decision != "rollback":
                self.assert_recorded(decision, entries)

    def test_when_an_interrupt_comes_just_before_the_line(self):
        self.promote("a", "c")
        before = LEDGER.read_bytes()
        Path("o").mkdir()
        for command, _, _ in self.JOBS:
            with failing_writes(KeyboardInterrupt):
                self.cli(1, *command, "--out", "o")
            self.assertEqual((LEDGER.read_bytes(), os.listdir("o")), (before, []))

    def test_when_the_reader_of_a_pipe_has_gone(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        command = [*command_for(), "release", "suite.json", "a", "--out", "o"]
        done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotRegex(done.stderr, b"Traceback|Exception")
        self.assert_recorded("promote", 1)
