"""A job that fails leaves no approval behind, and no output takes the place of an input."""

import errno
import json
import os
import stat
import subprocess
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import InFolder, command_for, make_suite, own_suite, read, save


def interrupt_on_opening(name):
    """Press Ctrl-C once, when a file is first opened."""
    opened, pending = Path.open, [KeyboardInterrupt]

    def open_file(path, *args, **options):
        if path.name == name and pending:
            raise pending.pop()
        return opened(path, *args, **options)

    return mock.patch.object(Path, "open", open_file)


class Outputs(InFolder):
    def test_a_typo_in_the_suite_voids_its_earlier_approval(self):
        good = make_suite()
        id_last = {key: good[key] for key in reversed(good)}
        for name, broken in [
            ("suite.json", good | {"budgte": 1}),
            ("suite.json", id_last | {"budgte": 1}),
            ("suite.json", json.dumps(good).encode()[:-1]),
            ("plant.json", b"{"),
        ]:
            for out, flags in [("o", ["--out", "o"]), ("context-lab-output/plant", [])]:
                self.cli(0, "run", save(good, name), "--junit", "j.xml", *flags)
                self.cli(1, "run", save(broken, name), "--junit", "j.xml", *flags)
                self.assertEqual((os.listdir(out), Path("j.xml").exists()), ([], False))

    def test_a_broken_suite_voids_nothing_else(self):
        kept = save({}, "context-lab-output/evidence.json")
        self.cli(1, "run", save(make_suite(id=".")))
        self.cli(1, "run", "absent.json")
        self.assertTrue(Path(kept).exists())

    def test_a_full_disk_leaves_nothing_old_or_half_written(self):
        self.cli(0, "run", "starter", "--out", "o")
        with mock.patch("os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space left")]):
            self.assertIn("free some space", self.cli(1, "run", "starter", "--out", "o").err)
        self.assertEqual(os.listdir("o"), [])

    def test_evidence_that_is_open_elsewhere_is_named_and_emptied(self):
        self.cli(0, "run", "starter", "--out", "o")
        with mock.patch.object(Path, "unlink", side_effect=PermissionError(13, "In use")):
            error = self.cli(1, "run", "starter", "--out", "o").err
        self.assertRegex(error, "evidence.json: In use; close any program")
        self.assertEqual(Path("o/evidence.json").read_bytes(), b"")

    def test_no_report_replaces_data(self):
        suite = save(make_suite(), "diagnosis.json")
        for junit in ("diagnosis.JSON", "new.jsonl", save(b"Be brief.", "prompt.txt")):
            self.assertIn("another name", self.cli(1, "run", suite, "--junit", junit).err)
        self.cli(0, "run", suite, "--junit", save(b"", "empty.xml"))
        self.cli(1, "run", save(make_suite(), "o/evidence.json"), "--out", "o")
        cases = {"file": save(b"text\nHi\n", "scores.csv"), "expect": {"equals": "x"}}
        save(own_suite(cases=cases, simulator="keywords"))
        self.assertIn("scores.csv", self.cli(1, "fragility", "suite.json", "--out", ".").err)
        self.cli(2, "run", "suite.json", "--out", ".")
        for name in ("o/evidence.json", "scores.csv", "prompt.txt", suite):
            self.assertGreater(Path(name).stat().st_size, 0)

    def test_a_folder_in_the_place_of_an_output_is_named(self):
        save(b"", "o/report.html/kept.txt")
        self.assertIn("not a regular file", self.cli(1, "run", "starter", "--out", "o").err)

    def test_an_interrupt_voids_the_earlier_approval(self):
        save(make_suite())
        for out, flags in [("o", ["--out", "o"]), ("context-lab-output/plant", [])]:
            self.cli(0, "run", "suite.json", *flags)
            with interrupt_on_opening("suite.json"):
                self.cli(1, "run", "suite.json", *flags)
            self.assertEqual(os.listdir(out), [])

    def test_a_release_that_cannot_be_decided_voids_its_earlier_junit_file(self):
        save(own_suite(simulator="keywords", case={"expect": {"equals": "unknown"}}))
        self.cli(0, "release", "suite.json", "v1", "--junit", "j.xml")
        self.assertTrue(Path("j.xml").exists())
        self.cli(1, "release", "suite.json", "absent", "--junit", "j.xml")
        self.assertFalse(Path("j.xml").exists())
        done = self.cli(1, "release", "suite.json", "v1", "--junit", "suite.ledger.jsonl")
        self.assertIn("another name", done.err)
        self.assertEqual(lab.active_spec("suite.ledger.jsonl")["id"], "v1")

    def test_a_command_line_that_cannot_be_parsed_touches_no_file(self):
        def files():
            return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

        save(make_suite())
        reports = "--junit j.xml --csv r.csv"
        for line in ("prove", f"run suite.json {reports}", "run suite.json --out o"):
            self.cli(0, *line.split())
        before = files()
        commands = ["prove", "verify", f"run suite.json {reports}", "release suite.json v1"]
        commands += [
            f"{name} suite.json" for name in ("check", "rollback", "campaign", "fragility")
        ]
        for command in commands:
            for typo in ("--jsno", "--jobs many", "--model", "--out o --jsno", "--out o --out"):
                self.cli(1, *command.split(), *typo.split())
                self.assertEqual(files(), before, (command, typo))

    def test_the_exit_agrees_with_the_evidence_when_nobody_reads_the_output(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        for code, text in [(0, "card"), (2, "loan")]:
            save(own_suite(case={"reply": {"text": text}}))
            for flags in ([], ["--json"]):
                command = [*command_for(), "run", "suite.json", "--out", "o", *flags]
                done = subprocess.run(command, stdout=writer, stderr=writer, timeout=120)
                self.assertEqual(
                    (done.returncode, read("o/evidence.json")["approved"]), (code, code == 0)
                )

    def test_the_refusal_of_another_plan_leaves_no_approval(self):
        for code, inputs in [(0, 1), (2, 2)]:
            self.cli(code, "fragility", "--inputs", inputs, "--repeats", 1, "--out", "o")
        self.assertEqual(os.listdir("o"), ["plan.json"])

    def test_only_a_regular_file_is_ever_replaced(self):
        real_stat, socket_mode = Path.stat, os.stat_result((stat.S_IFSOCK, *[0] * 9))

        def with_a_socket(path, **options):
            return socket_mode if path.name == "report.html" else real_stat(path, **options)

        with mock.patch.object(Path, "stat", with_a_socket):
            self.assertIn("not a regular file", self.cli(1, "run", "starter", "--out", "out").err)

    def test_the_drafts_of_a_killed_run_are_swept(self):
        old = save(b"half", "out/.evidence.json.99999999.tmp")
        os.utime(old, (0, 0))
        self.cli(0, "run", "starter", "--out", "out")
        self.assertEqual(sorted(os.listdir("out")), ["evidence.json", "report.html"])
