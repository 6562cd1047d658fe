"""`verify --fill`: the platform's own sheet, with one column filled in."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

from tests.support import AS_BLOCK, ROOT, InFolder, hand_in_bytes, save, save_all, set_at, zipped

UPLOAD = Path("grades.upload.csv")
CANVAS = [
    ["Student", "ID", "Lab 1 (77)", "Essay (78)"],
    ["    Points Possible", "", "10.00", "5.00"],
    ["Lima, Ana", "0101", "", "4.50"],
    ["Sá, Rui", "0102", "", '-1; "see"\nme'],
    ["Student, Test", "999", "", ""],
]


def with_done(count):
    return hand_in_bytes(**dict(list(AS_BLOCK.items())[:count]))


def edited(path, value):
    evidence = json.loads(with_done(1))
    set_at(evidence, path, value)
    return json.dumps(evidence).encode()


def save_rows(rows, name="roster.csv", separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return save(text.getvalue().encode(), name)


def uploaded(separator=","):
    with UPLOAD.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


class Upload(InFolder):
    def fill(self, code, written="Lab 1 (77)=10", *more, roster="roster.csv"):
        flags = ("--roster", roster, "--csv", "grades.csv", "--fill", written)
        return self.cli(code, "verify", "class", *flags, *more)

    def canvas(self):
        save_rows(CANVAS)
        save(with_done(1), "class/limaana_101_7_evidence.json")

    def test_the_sheet_is_the_roster_with_one_column_filled_in(self):
        self.canvas()
        save(hand_in_bytes("A stranger"), "class/stranger_555_8_evidence.json")
        for separator, grade in ((",", "1.67"), (";", "1,67"), ("\t", "1.67")):
            save_rows(CANVAS, separator=separator)
            self.fill(1)
            wanted = [*CANVAS[:2], ["Lima, Ana", "0101", grade, "4.50"], *CANVAS[3:]]
            self.assertEqual(uploaded(separator), wanted)

    def test_the_grade_is_the_share_of_the_points(self):
        save_rows([["ID", "a=b"], *([100 + count, ""] for count in (0, 1, 3, 6))])
        save_all({f"{100 + n}/evidence.json": with_done(n) for n in (0, 1, 3, 6)}, "class")
        for points, grades in [
            ("100", ["0", "16.67", "50", "100"]),
            (" 0,6", ["0", "0.1", "0.3", "0.6"]),
            ("1.5", ["0", "0.25", "0.75", "1.5"]),
        ]:
            self.fill(0, f"a=b={points}")
            self.assertEqual([grade for _, grade in uploaded()[1:]], grades)

    def test_what_needs_a_decision_is_left_and_counted(self):
        files = {"101/evidence.json": with_done(6), "102/work.pdf": b""}
        files["103/evidence.json"] = edited("evals/v1/passed", 4)
        files["104/evidence.json"] = edited("suite/budget", 400)
        save_all(files, "class")
        self.cli(0, "run", "starter", "--out", "class/105")
        rows = [[number, ""] for number in (101, 101, 102, 103, 104, 105, 106, 106)]
        save_rows([["ID", "Grade"], ["Points Possible", "6"], *rows, [107, "EX"]])
        out = self.fill(2, "Grade=6").out
        self.assertEqual([grade for _, grade in uploaded()[2:]], ["6", "6", *[""] * 6, "EX"])
        self.assertRegex(out.splitlines()[-1], r"grades\.upload\.csv.* 6\.$")

    def test_json_stays_json(self):
        self.canvas()
        done = self.fill(1, "Lab 1 (77)=10", "--json")
        self.assertEqual(len(json.loads(done.out)), 4)
        self.assertIn(UPLOAD.name, done.err)

    def test_a_mistake_is_named_before_anything_is_written(self):
        self.canvas()
        for written in ("Lab 1 (77)", "10", *(f"Lab 1 (77)={n}" for n in ("", "-1", "nan", "1e3"))):
            self.assertIn("points", self.fill(1, written).err, written)
        for written in ("Lab 1=10", "Nota=10"):
            err = self.fill(1, written).err
            self.assertEqual([name for name in CANVAS[0] if name not in err], [], err)
        for flags in (("--roster", "roster.csv"), ("--csv", "grades.csv"), ()):
            err = self.cli(1, "verify", "class", "--fill", "ID=1", *flags).err
            self.assertRegex(err, "--roster.*--csv")
        save_rows([["ID", "Lab", "Lab"], [101, "", ""]])
        self.assertIn("twice", self.fill(1, "Lab=1").err)
        self.assertEqual(list(Path().glob("grades*")), [])

    def test_a_second_run_takes_in_late_work(self):
        self.canvas()
        self.fill(1)
        save(with_done(6), "class/sarui_102_8_evidence.json")
        self.fill(0)
        self.assertEqual([row[2] for row in uploaded()[2:4]], ["1.67", "10"])

    def test_nothing_of_the_instructors_is_overwritten(self):
        self.canvas()
        by_hand = [*CANVAS[:3], ["Sá, Rui", "0102", "7", CANVAS[3][3]], CANVAS[4]]
        for rows in (by_hand, [[*row, "Mine"] for row in CANVAS], [["My notes"]]):
            before = Path(save_rows(rows, UPLOAD)).read_bytes()
            self.assertIn(UPLOAD.name, self.fill(1).err)
            self.assertEqual(UPLOAD.read_bytes(), before)
        self.assertIn("roster", self.fill(1, roster=save_rows(CANVAS, UPLOAD)).err)
        self.assertEqual(uploaded(), CANVAS)
        self.assertFalse(Path("grades.csv").exists())

    def test_the_readmes_command_goes_from_the_download_to_the_upload(self):
        readme = (ROOT / "README.md").read_text("utf-8")
        command = re.search(r"context_system_lab\.py (verify .*--fill.*)", readme)[1]
        moodle = [["Identifier", "Full name", "Lab 1"], ["Participant 101", "Ana Lima", ""]]
        save_rows(moodle, "class.csv")
        files = {"Ana Lima_101_assignsubmission_file/evidence.json": with_done(3)}
        save(zipped(files), "submissions.zip")
        self.cli(0, *shlex.split(command))
        self.assertEqual(uploaded()[1], ["Participant 101", "Ana Lima", "5"])
