"""The lab replaces and removes only what it wrote, and keeps the evidence of each promotion."""

import csv
import gzip
from pathlib import Path
from unittest import mock

from tests.server import Server, completion
from tests.support import LEDGER, ROOT, InFolder, WithSpecs, own_spec, own_suite, read, save

STORED = ROOT / "tests/stored"
THEIRS = {
    "evidence.json": [b'{"approved": true}', b'{"format": 1, "exhibit": "lab_version"}', b"\xff"],
    "report.html": [b'<!doctype html><html lang="en"><meta charset="utf-8"><title>Mine</title>'],
    "junit.xml": [b'<?xml version="1.0"?>\n<testsuites><testsuite name="pytest" errors="0">'],
    "results.csv": [b"text,label\n", b"spec,case,passed,failures,tags,mine\n", b"PK\x03\x04"],
    "scores.csv": [b"name,simulated\n", b"spec,input,passed,simulated,mine\n"],
    "promotion-1.json": [b'{"discount": 10}'],
}
COMMANDS = {
    "prove": ["evidence.json", "report.html"],
    "run suite.json --junit o/junit.xml --csv o/results.csv": list(THEIRS)[:4],
    "release suite.json v1": ["evidence.json", "report.html", "promotion-1.json"],
    "campaign suite.json": ["evidence.json", "report.html"],
    "fragility suite.json": ["evidence.json", "report.html", "scores.csv"],
}


def stored(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


class FilesOfTheUser(InFolder):
    def test_one_at_an_outputs_path_is_refused_before_any_call(self):
        save(own_suite())
        with Server() as server:
            for command, names in COMMANDS.items():
                flags = [] if command == "prove" else server.flags
                for name, content in [(key, each) for key in names for each in THEIRS[key]]:
                    path = Path(save(content, f"o/{name}"))
                    error = self.cli(1, *command.split(), "--out", "o", *flags).err
                    self.assertRegex(error, f"{name}: .*another name")
                    self.assertEqual(path.read_bytes(), content)
                    path.unlink()
        self.assertEqual((server.seen, LEDGER.exists()), ([], False))

    def test_a_job_that_fails_removes_none(self):
        save(b'{"id": "bank", ')
        for out, flags in [("o", ["--out", "o"]), ("context-lab-output/bank", [])]:
            for name in ("evidence.json", "report.html"):
                save(b"Mine.", f"{out}/{name}")
            self.cli(1, "run", "suite.json", *flags)
            self.assertEqual([path.read_bytes() for path in Path(out).iterdir()], [b"Mine."] * 2)


class FilesOfTheLab(InFolder):
    def test_the_evidence_and_the_page_of_earlier_versions_are_replaced(self):
        kinds = ("prove", "hand-in", "run", "release", "rollback", "campaign", "fragility")
        old = [path for kind in kinds for path in STORED.rglob(f"{kind}.json*")]
        self.assertGreater(len(old), 20)
        for path in old:
            save(stored(path), "o/evidence.json")
            save(stored(STORED / "2.3.1/report.html.gz"), "o/report.html")
            self.cli(0, "run", "starter", "--out", "o")

    def test_they_are_replaced_whatever_the_ids_and_the_line_ends(self):
        for name in ('a "b" <c>', "ação", "two\nlines", "x" * 200):
            save(own_suite({"id": name}, {"id": name, "reply": {"text": "loan"}}))
            for _ in range(2):
                self.cli(2, "run", "suite.json", "--out", "o", "--junit", "o/j.xml", "--csv", "o/c")
                for path in Path("o").iterdir():
                    save(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"), path)

    def test_one_that_another_job_removes_meanwhile_is_no_error(self):
        self.cli(0, "run", "starter", "--out", "o")
        opened = Path.open

        def open_too_late(path, *args, **options):
            if path.name in ("evidence.json", "report.html"):
                path.unlink(missing_ok=True)
            return opened(path, *args, **options)

        with mock.patch.object(Path, "open", open_too_late):
            self.cli(0, "run", "starter", "--out", "o")


class Marks(InFolder):
    ROSTER = b"Name,Group,Mark\nAna Lima,A,\nRui Melo,A,\nEva Reis,B,7\n"

    def grade(self, *flags):
        return self.cli(1, "verify", *Path("class").iterdir(), "--csv", "grades.csv", *flags)

    def edit(self, change, separator=",", encoding="utf-8-sig"):
        """Change the gradebook's rows, and save it as a spreadsheet does."""
        with open("grades.csv", encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file))
        change(rows)
        with open("grades.csv", "w", encoding=encoding, errors="replace", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(rows)
        return Path("grades.csv").read_bytes()

    def graded_once(self, *flags):
        for path in ("grades.csv", "class/Rui Melo.pdf"):
            Path(path).unlink(missing_ok=True)
        save(self.ROSTER, "roster.csv")
        save(b"%PDF-1.7", "class/Ana Lima.pdf")
        self.grade(*flags)
        save(b"%PDF-1.7", "class/Rui Melo.pdf")

    def test_those_that_were_typed_in_survive_a_late_hand_in(self):
        def new_column(rows):
            rows[0].append("mark")
            rows[1].append("9")

        def no_heading(rows):
            rows[1].append("9")

        def rosters_column(rows):
            rows[2][2] = "9"

        roster = ["--roster", "roster.csv"]
        edits = [(each, flags) for each in (new_column, no_heading) for flags in ([], roster)]
        for change, flags in [*edits, (rosters_column, roster)]:
            for saved in [(",", "utf-8"), (";", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")]:
                with self.subTest(change.__name__, flags=flags, saved=saved):
                    self.graded_once(*flags)
                    marked = self.edit(change, *saved)
                    self.assertRegex(self.grade(*flags).err, "grades.csv: .*another name")
                    self.assertEqual(Path("grades.csv").read_bytes(), marked)

    def test_a_gradebook_that_was_only_saved_again_is_replaced(self):
        for flags in ([], ["--roster", "roster.csv"]):
            for separator in ",;":
                self.graded_once(*flags)
                self.edit(lambda rows: rows.append(rows.pop(1)), separator)
                self.grade(*flags)
                self.assertIn("Rui Melo.pdf", Path("grades.csv").read_text("utf-8"))


class Promotions(WithSpecs):
    def kept(self):
        return {path.name: path.read_bytes() for path in Path("o").glob("promotion-*")}

    def test_each_is_named_after_its_line_and_no_job_removes_it(self):
        wanted = {}
        for line, name in enumerate(["a", "trusting", "b"], 1):
            if not self.cli((0, 2), "release", "suite.json", name, "--out", "o").code:
                wanted[f"promotion-{line}.json"] = Path("o/evidence.json").read_bytes()
        self.assertEqual(list(wanted), ["promotion-1.json", "promotion-3.json"])
        for code, line in [
            (0, "release suite.json c --dry-run"),
            (0, "rollback suite.json"),
            (0, "run starter"),
            (1, "release suite.json absent"),
        ]:
            self.cli(code, *line.split(), "--out", "o")
            self.assertEqual(self.kept(), wanted, line)
        for name in wanted:
            self.cli(0, "verify", f"o/{name}", "--suite", "suite.json")

    def test_that_of_another_ledger_is_kept_too(self):
        for name in "ab":
            self.cli(0, "release", "suite.json", name, "--out", "o", "--ledger", f"{name}.jsonl")
        candidates = [read(f"o/{name}")["release"]["candidate"] for name in self.kept()]
        self.assertEqual(sorted(candidates), ["a", "b"])

    def test_it_verifies_whatever_was_recorded_later(self):
        save(own_suite(specs=[own_spec()], repeats=2))
        with Server(lambda body: completion("card")) as server:
            self.cli(0, "release", "suite.json", "v1", "--out", "o", *server.flags)
            for code, text in [(0, "card"), (2, "loan")]:
                server.answer = lambda body, text=text: completion(text)
                self.cli(code, "run", "suite.json", "--fresh", "--out", "o", *server.flags)
                given = ["--suite", "suite.json", "--replies", "o/replies.jsonl"]
                self.cli(0, "verify", "o/promotion-1.json", *given)
                self.assertNotIn(
                    "mismatch", self.cli(code, "verify", "o/evidence.json", *given).out
                )
