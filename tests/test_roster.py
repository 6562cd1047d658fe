"""`verify --roster`: one row for each person, from the export and the class list of a platform."""

import csv
import io
import json
import unicodedata
from pathlib import Path
from typing import NamedTuple

import context_system_lab as lab
from tests.support import DONE, InFolder, both_files, hand_in_bytes, save, save_all, set_at, zipped

PDF = b"%PDF-1.7"


class Student(NamedTuple):
    number: int
    first: str
    last: str
    role: str

    @property
    def name(self):
        return f"{self.first} {self.last}"

    @property
    def plain(self):
        """The surname and the given name, in lower case and with only the letters a to z."""
        letters = unicodedata.normalize("NFKD", self.last + self.first).lower()
        return "".join(char for char in letters if "a" <= char <= "z")

    @property
    def login(self):
        return f"{self.plain[:5]}{self.number % 97}"


CLASS = [
    Student(101, "João", "D'Ávila", "honest"),
    Student(102, "Ana", "Lima", "absent"),
    Student(103, "Ana Paula", "Lima", "pdf"),
    Student(104, "Rui", "Sá", "again"),
    Student(105, "Eva", "Melo", "forged"),
    Student(106, "Ivo", "Reis", "weakened"),
    Student(107, "Zé", "Brito", "copied"),
    Student(108, "Maria", "Silva", "namesake"),
    Student(109, "Maria", "Silva", "namesake"),
    Student(110, "Lia", "Costa-Neves", "borrowed"),
]


def own_answer(number):
    return {"EXERCISE_3": DONE[3] | {"answer": f"Só a forma, {number}."}}


def uploads(student, first):
    """What a student uploads each time. `first` is the one whose work and name others take."""
    if student.role in ("absent", "pdf"):
        return [{"trabalho.pdf": PDF}] if student.role == "pdf" else []
    name = first.name if student.role == "borrowed" else student.name
    files = both_files(name, **own_answer((first if student.role == "copied" else student).number))
    if student.role in ("forged", "weakened"):
        evidence = json.loads(files["evidence.json"])
        set_at(evidence, "evals/v1/passed" if student.role == "forged" else "suite/budget", 400)
        files["evidence.json"] = json.dumps(evidence).encode()
    return [both_files(name), files] if student.role == "again" else [files]


def numbered(file, attempt, form):
    return file.replace(".", form.format(attempt) + ".") if attempt else file


class Moodle:
    def path(self, student, attempt, file):
        folder = f"{student.name}_{student.number}_assignsubmission_file"
        return f"{folder}/{numbered(file, attempt, ' ({})')}"

    def roster(self, students):
        yield ["Identifier", "Full name", "Email address", "Status", "Grade", "Feedback comments"]
        for each in students:
            status = "No submission" if each.role == "absent" else "Submitted for grading"
            yield [f"Participant {each.number}", each.name, f"{each.login}@uni.br", status, "", ""]


class Canvas:
    def path(self, student, attempt, file):
        late = "_LATE" if attempt else ""
        attachment = 70000 + 100 * student.number + 30 * attempt + len(file)
        return (
            f"{student.plain}{late}_{student.number}_{attachment}_{numbered(file, attempt, '-{}')}"
        )

    def roster(self, students):
        yield ["Student", "ID", "SIS User ID", "SIS Login ID", "Section"]
        yield ["    Points Possible", "", "", "", ""]
        for each in students:
            yield [f"{each.last}, {each.first}", each.number, f"S{each.number}", each.login, "A"]
        yield ["Student, Test", 999, "", "5f3ac0", "A"]


class Classroom:
    def path(self, student, attempt, file):
        repeat = attempt + (student.role == "namesake") * (student.number % 2)
        return f"{student.name} - {numbered(file, repeat, '({})')}"

    def roster(self, students):
        yield ["Last Name", "First Name", "Email Address", "Lab 1"]
        yield ["Date", "", "", "1 Mar"]
        yield ["Points", "", "", "100"]
        for each in students:
            yield [each.last, each.first, f"{each.login}@uni.br", ""]


class GitHub:
    def path(self, student, attempt, file):
        folder = "context-lab-output/" if file == "evidence.json" else ""
        return f"lab-1-submissions/lab-1-{student.login}/{'v2/' * attempt}{folder}{file}"

    def roster(self, students):
        yield ["identifier", "github_username", "github_id", "name"]
        for each in students:
            account = [each.login, 5000 + each.number, each.name if each.number % 7 != 1 else ""]
            yield [f"ra{each.number}", *(["", "", ""] if each.role == "absent" else account)]


def export(platform, students):
    return {
        platform.path(student, attempt, file): content
        for student in students
        for attempt, files in enumerate(uploads(student, students[0]))
        for file, content in files.items()
    }


def as_csv(rows, separator=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue().encode(encoding)


def rows_in(path, separator=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


class PlantedClass(InFolder):
    VERDICTS = {"absent": "missing", "pdf": "unreadable", "forged": "mismatch"}
    VERDICTS |= {"weakened": "weakened"}

    def check(self, platform, students, as_zip):
        files = export(platform, students)
        path = save(zipped(files), "class.zip") if as_zip else save_all(files, "class")
        roster = [list(map(str, row)) for row in platform.roster(students)]
        flags = ("--roster", save(as_csv(roster), "roster.csv"), "--csv", "grades.csv")
        out = self.cli(2, "verify", path, *flags).out

        width, written = len(roster[0]), rows_in("grades.csv")
        self.assertEqual([row[:width] for row in written[: len(roster)]], roster)
        rows = [dict(zip(lab.GRADEBOOK_KEYS, row[width:], strict=True)) for row in written[1:]]
        people = [row for row in rows[: len(roster) - 1] if row["verdict"]]
        further = rows[len(roster) - 1 :]
        # Google Classroom gives only names, and so namesakes are left to the instructor.
        unclear = [each for each in students if each.role == "namesake"]
        unclear = unclear if isinstance(platform, Classroom) else []
        self.assertEqual(["equally" in row["note"] for row in further], [True] * len(unclear))
        for student, row in zip(students, people, strict=True):
            if student not in unclear:
                with self.subTest(student=student):
                    self.check_row(student, students[0], row)
        doubts = out.partition("To look into")[2].strip("\n-=:").splitlines()
        self.assertEqual([line.split()[-1] for line in doubts[:2]], ["mismatch", "weakened"])
        self.assertIn("same ex3", doubts[2])
        self.assertNotIn("belong to no hand-in", out)

    def check_row(self, student, first, row):
        role = student.role
        self.assertEqual(row["verdict"], self.VERDICTS.get(role, "reproduced"), row)
        self.assertEqual(row["script"], "" if role in ("absent", "pdf") else "same", row)
        self.assertEqual(bool(row["feedback"]), role in self.VERDICTS, row)
        self.assertEqual(bool(row["same_work_as"]), role == "copied" or student is first, row)
        self.assertEqual("2 hand-ins" in row["note"], role == "again", row)
        self.assertEqual("somebody else" in row["note"], role == "borrowed", row)
        self.assertEqual("trabalho.pdf" in row["note"], role == "pdf", row)
        if role not in self.VERDICTS:
            author = first if role == "copied" else student
            self.assertEqual((row["done"], row["answer3"]), ("1", f"Só a forma, {author.number}."))

    def test_moodle(self):
        self.check(Moodle(), CLASS, as_zip=True)

    def test_canvas(self):
        self.check(Canvas(), CLASS, as_zip=False)

    def test_google_classroom(self):
        self.check(Classroom(), CLASS, as_zip=True)

    def test_github_classroom(self):
        self.check(GitHub(), CLASS, as_zip=False)


class Rosters(InFolder):
    PEOPLE = [["Nome", "Matrícula"], ["Sá, João", "0042"], ["Lima, Ana", "0043"]]

    def graded(self, code, roster, files):
        flags = ("--roster", save(roster, "roster.csv"), "--csv", "grades.csv", "--json")
        return json.loads(self.cli(code, "verify", save_all(files, "class"), *flags).out)

    def test_however_a_spreadsheet_saved_it_it_comes_back_with_its_separator(self):
        for separator, encoding in [(";", "utf-8-sig"), (",", "utf-8-sig"), ("\t", "utf-8")]:
            roster = as_csv([*self.PEOPLE, ["", ""]], separator, encoding)
            rows = self.graded(1, roster, {"JOAO SA.pdf": PDF})
            self.assertEqual([row["verdict"] for row in rows], ["unreadable", "missing"])
            written = rows_in("grades.csv", separator)
            self.assertEqual([row[:2] for row in written], self.PEOPLE)
            self.assertEqual(written[0][2:], list(lab.GRADEBOOK_KEYS))
            Path("grades.csv").unlink()

    def test_an_id_is_a_whole_number_and_a_stranger_gets_a_row(self):
        rows = self.graded(1, as_csv(self.PEOPLE), {"aluno_42/a.pdf": PDF, "aluno_143/a.pdf": PDF})
        self.assertEqual(
            [(row["Matrícula"], row["verdict"]) for row in rows],
            [("0042", "unreadable"), ("0043", "missing"), ("", "unreadable")],
        )

    def test_the_best_counts_and_a_forgery_beside_it_still_decides_the_exit_code(self):
        forged = json.loads(hand_in_bytes("Ana Lima")) | {"bonus": 1}
        files = {"43/a/evidence.json": forged, "43/b/evidence.json": hand_in_bytes("Ana Lima")}
        files["upload/evidence.json"] = hand_in_bytes("joão sá")
        files["other/evidence.json"] = hand_in_bytes("Rui")
        joao, ana, rui = self.graded(2, as_csv(self.PEOPLE), files)
        self.assertEqual([row["verdict"] for row in (joao, ana, rui)], ["reproduced"] * 3)
        self.assertRegex(ana["note"], "2 hand-ins.*mismatch")
        self.assertEqual((joao["student"], rui["Nome"]), ("joão sá", ""))
        self.assertIn("nobody", rui["note"])

    def test_a_roster_that_cannot_serve_is_refused_and_is_never_overwritten(self):
        save(PDF, "class/a.pdf")
        for roster in (b"", b"Name\n", b"Group,N\nA,1\nA,2\n", as_csv(self.PEOPLE, ";", "cp1252")):
            done = self.cli(1, "verify", "class", "--roster", save(roster, "roster.csv"))
            self.assertEqual((done.out, "roster.csv" in done.err), ("", True))
        roster = save(b"Name,same_work_as\nAna,\n", "roster.csv")
        done = self.cli(1, "verify", "class", "--roster", roster, "--csv", roster)
        self.assertIn("another name", done.err)

    def test_only_the_platforms_own_rows_are_no_people(self):
        roster = [["Last Name", "First Name", "Email Address", "Lab"]]
        roster += [["", "", "", "Manual Posting"], ["Date", "", "", ""]]
        roster += [["Date", "Ana", "a1@uni.br", ""], ["Lima", "Rui", "r2@uni.br", ""]]
        rows = self.graded(1, as_csv(roster), {"Ana Date - work.pdf": PDF})
        self.assertEqual([row["verdict"] for row in rows], ["", "", "unreadable", "missing"])

    def test_a_title_above_the_header_is_not_taken_for_it(self):
        roster = as_csv([["Turma A"], *Moodle().roster(CLASS)], ";")
        done = self.cli(1, "verify", save(PDF, "a.pdf"), "--roster", save(roster, "roster.csv"))
        self.assertIn("first row", done.err)
