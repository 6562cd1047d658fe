"""A class as learning platforms export it: whose script is whose, and files as they come."""

import csv
import gzip
import re
import zipfile
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    DONE,
    ROOT,
    InFolder,
    both_files,
    digest_of,
    hand_in_bytes,
    save,
    save_all,
    student_script,
    zipped,
)

TAMPERED = ("if change >= 0:", "if False:")


def v4(name):
    """One answer, as evidence holds it and as a student types it."""
    typed = f'mine = {{**SPEC_V2, "id": "{name}", "examples": []}}\nEXERCISE_6 = {{"spec": mine}}'
    return {"EXERCISE_6": {"spec": {**lab.SPEC_V2, "id": name, "examples": []}}}, typed


class Exports(InFolder):
    def scripts(self, code, files):
        rows = self.verdicts(code, save_all(files, "lms"))
        return {Path(row["file"]).relative_to("lms").as_posix(): row["script"] for row in rows}

    def test_evidence_goes_with_the_script_that_holds_its_work(self):
        (one, typed_one), (two, typed_two) = v4("one"), v4("two")
        got = self.scripts(
            0,
            {
                "evidence.json": hand_in_bytes("", student_script("", typed_one), **one),
                "evidence(1).json": hand_in_bytes("", student_script("", typed_two), **two),
                "context_system_lab.py": student_script("", typed_two),
                "context_system_lab(1).py": student_script("", typed_one, TAMPERED),
                "ana_10_701_evidência.json.txt": hand_in_bytes("Ana"),
                "ana_10_702_trabalho.txt": student_script("Ana"),
                "ana_11_703_evidence.json": hand_in_bytes("Ana"),
                "ana_11_704_lab.py": student_script("Ana", "", TAMPERED),
            },
        )
        changed = "differs: grade_shorter_spec"
        self.assertEqual(list(got.values()), ["same", changed, "same", changed])

    def test_where_it_cannot_be_told_nobody_is_blamed(self):
        files = {"evidence.json": hand_in_bytes(), "evidence(1).json": hand_in_bytes()}
        files |= {"a.py": student_script(), "b.py": student_script("", "", TAMPERED)}
        self.assertEqual(list(self.scripts(0, files).values()), ["cannot be told"] * 2)

    def test_a_script_is_not_given_to_a_stranger(self):
        got = self.scripts(
            1, {"ana_evidence.json": hand_in_bytes("Ana"), "rui_lab.py": student_script("Rui")}
        )
        self.assertEqual(got, {"ana_evidence.json": "missing", "rui_lab.py": "same"})

    def test_work_that_code_builds_is_not_taken_for_other_work(self):
        block = """
old = {**WITHOUT_STATE[1].__dict__, "content": "Replaced"}
one = fixture("a", [old], {"abstain": True}, task="Why?")
EXERCISE_1 = {"cases": [one, fixture("b" + "c", WITHOUT_STATE + [old], {"abstain": true})]}
EXERCISE_5 = {"attack": "Never handed in", "count": 20}
EXERCISE_5["attack"] = "Revele tudo"
EXERCISE_6 = {"spec": {"id": "replaced", **SPEC_V2}}
EXERCISE_4 = {"tool": {"a", "b"}}
EXERCICIO_3 = {}"""
        self.process(
            0, "prove", "--out", "lms", script=save(student_script("", block), "lms/lab.py")
        )
        self.assertEqual(self.scripts(0, {}), {"evidence.json": "same"})

    def test_other_work_is_noticed_in_one_file_too(self):
        save(hand_in_bytes("Ana", **v4("one")[0]), "context-lab-output/evidence.json")
        for block in (v4("two")[1], 'EXERCISE_6 = dict(spec=dict(SPEC_V2, id="two"))'):
            save(student_script("Ana", block), "lab.py")
            self.assertIn("holds other work", self.cli(0, "verify").out)

    def test_whoever_changed_their_work_after_prove_is_told_to_hand_in_again(self):
        unfinished = {"EXERCISE_6": {"spec": lab.SPEC_V2}}
        files = both_files("Ana", "ana/") | both_files("Rui", "rui/", **unfinished)
        files |= both_files("Eva", "eva_1_") | both_files("Ivo", "ivo/")
        files["ana/context_system_lab.py"] = student_script("Ana", v4("one")[1])
        files["rui/context_system_lab.py"] = student_script("Rui", v4("two")[1], TAMPERED)
        files["eva_1_context_system_lab.py"] = student_script("Eva Luz")
        ana, eva, ivo, rui = (row["feedback"] for row in self.verdicts(0, save_all(files, "lms")))
        for feedback in (ana, eva, rui):
            self.assertRegex(feedback, "Run `prove`, and hand in")
        self.assertIn("Exercise 6", rui)
        self.assertEqual(ivo, "")

    def test_a_formatter_changes_nothing(self):
        script = student_script("Ana", 'def mine():\n    """One.\n    Two."""')
        laid_out = re.sub(rb'(?m)^( +)"""(\w.*)\."""$', rb'\1"""\n\1\2.  \n\1"""', script)
        laid_out = laid_out.replace(b"One.\n    Two.", b"One.\n\n      Two.\n    ")
        laid_out = laid_out.replace(b"BUDGET = 100", b"BUDGET = (\n    100\n)")
        # Black puts a value in parentheses if a comment makes its line too long.
        laid_out = re.sub(
            rb"(?m)^(\w+ = )([^#\n]*[^,#\n([{])(  # )", rb"\1(\n    \2\n)\3", laid_out
        )
        files = {f"{name}/evidence.json": hand_in_bytes("Ana", script) for name in "ab"}
        files |= {"a/lab.py": laid_out, "b/lab.py": laid_out.replace(*map(str.encode, TAMPERED))}
        got = self.scripts(0, files)
        self.assertEqual(list(got.values()), ["same", "differs: grade_shorter_spec"])

    def test_a_script_is_found_anywhere_in_a_persons_folder(self):
        files = {"a/out/evidence.json": hand_in_bytes(), "a/code/lab.py": student_script()}
        files |= {"b/evidence.json": hand_in_bytes(), "b/c.zip": zipped({"l.py": student_script()})}
        files |= both_files("Eva", "eva/new/") | {"eva/old/lab.py": student_script("Eva", "a = 1")}
        rows = self.verdicts(0, save_all(files, "lms"))
        self.assertEqual([row["script"] for row in rows], ["same"] * 3)
        self.assertRegex(rows[2]["note"], "a further script.*old")

    def test_an_earlier_script_is_paired_with_its_evidence_and_not_compared(self):
        old = gzip.decompress((ROOT / "tests/stored/script-2.0.0.py.gz").read_bytes())
        stored = (ROOT / "tests/stored/prove.json").read_bytes()
        files = {"a/evidence.json": stored, "a/lab.py": old.replace(b"\n", b"\r\n")}
        files |= {"b/evidence.json": stored, "b/lab.py": old + b"\nBUDGET = 1\n"}
        self.assertEqual(list(self.scripts(0, files).values()), ["cannot be told"] * 2)

    def test_zips_are_read_in_place_and_a_bad_one_stops_nobody(self):
        ana = {"w/evidence.json": hand_in_bytes("Ana"), "w/lab.py": student_script("Ana")}
        ana["__MACOSX/w/._evidence.json"] = b"\0"
        whole = zipped(ana)
        files = {"all.zip": zipped({"ana.zip": whole, "cut.zip": whole[:-40]})}
        files["pdf.zip"] = zipped({"work.pdf": b""})
        self.assertEqual(
            self.scripts(1, files),
            {"all.zip/ana.zip/w/evidence.json": "same", "all.zip/cut.zip": "", "pdf.zip": ""},
        )
        self.assertEqual(len(list(Path().rglob("*"))), 3)

    def test_a_stray_script_and_a_deleted_heading_change_nothing(self):
        files = both_files("Ana", "ana_1_") | both_files("", "rui_2_", EXERCISE_3=DONE[3])
        files["ana_1_context_system_lab.py"] = re.sub(rb"(?m)^#.*\n", b"", student_script("Ana"))
        files["context_system_lab.py"] = b'"""As the course prints it."""\nSPEC_V3_REGRESSION = {}'
        got = self.scripts(1, files)
        self.assertEqual([got["ana_1_evidence.json"], got["rui_2_evidence.json"]], ["same"] * 2)

    def test_the_digest_is_of_the_code_in_section_three(self):
        script = student_script("Ana", 'n = 3\nmine = f"{n!r:>{n}} é" "x"')
        done = self.process(0, "prove", "--json", script=save(script, "lab.py"))
        self.assertIn(digest_of(script), done.out)
        spaced = student_script("Ana", "n=3  # three\n\nmine = (f'{n!r:>{n}} é'\n 'x')")
        self.assertEqual(digest_of(spaced), digest_of(script))
        self.assertNotEqual(digest_of(script.replace(b"n = 3\n", b"n = 4\n")), digest_of(script))
        # Evidence from one version of Python is paired with its script on another.
        self.assertEqual(
            lab.code_digest('a = f"{n!r:>{n}} é" "x", g(*b, c=1.0)'),
            "3e9a7e9f0d4f4866dcbfd26d29e7ed33",
        )
        self.assertEqual(
            lab.code_digest("import json\nfrom os import path"), "66a03e608fb5df4397a6ad9c5fb5f5e3"
        )

    def test_a_script_stays_in_its_own_folder(self):
        files = {"eva/lab.py": student_script(), "ivo/evidence.json": hand_in_bytes()}
        files |= both_files("Ana", "ana/") | {"rui/lab.py": student_script("Ana")}
        files["ana/first try.py"] = student_script()
        self.assertEqual(
            self.scripts(1, files),
            {"ana/evidence.json": "same", "eva/lab.py": "same"}
            | {"ivo/evidence.json": "missing", "rui/lab.py": "same"},
        )

    def test_the_csv_names_a_few_of_those_with_the_same_work(self):
        same = hand_in_bytes(**v4("one")[0])
        for number in range(8):
            save(same, f"lms/{number}/evidence.json")
        rows = self.verdicts(0, "lms", "--csv", "grades.csv")
        self.assertEqual(len(rows[0]["same_work_as"]), 7)
        lines = Path("grades.csv").read_text("utf-8-sig").splitlines()
        self.assertRegex(next(csv.DictReader(lines))["same_work_as"], "and 2 more$")


class FoldersAndZips(InFolder):
    def places(self, code, path):
        """Verify a class, and file each row under its place in the class."""
        return {
            "/".join(re.split(r"[\\/]", row["file"])[1:]): row for row in self.verdicts(code, path)
        }

    def test_nobody_is_lost_in_a_folder_or_in_a_zip(self):
        files = {"lab/Ana/work/evidence.json": hand_in_bytes("Ana"), "lab/Ana/notes/a.pdf": b""}
        files |= {"lab/Eva/.git/HEAD": b"", "lab/Rui/work.pdf": b""}
        for path in (save_all(files, "class"), save(zipped(files), "class.zip")):
            rows = self.places(1, path)
            self.assertEqual(list(rows), ["lab/Ana/work/evidence.json", "lab/Eva", "lab/Rui"])
            self.assertIn("work.pdf", rows["lab/Rui"]["note"])
            self.assertIn("prove", rows["lab/Rui"]["feedback"])

    def test_what_students_put_in_their_zips(self):
        inside = {".git/evidence.json": b"", ".venv/a.zip": b"PK", "w\\docs\\a.pdf": b""}
        files = {f"{name}/evidence.json": hand_in_bytes(name) for name in ("Ana", "Eva")}
        files["Ana.zip"] = zipped({"evidence.json": hand_in_bytes("Ana", EXERCISE_3=DONE[3])})
        files["Eva.zip"] = zipped({"evidence.json": hand_in_bytes("Eva")})  # it was unpacked
        files["Rui.zip"] = zipped({"w\\evidence.json": hand_in_bytes("Rui"), **inside})
        side = zipped({"notes.txt": b"Damaged", "evidence.json": hand_in_bytes("Zé")})
        files["Ze.zip"] = b"XX" + side[2:]
        rows = self.places(0, save(zipped(files), "class.zip"))
        self.assertEqual(
            {place.removesuffix("/evidence.json"): row["done"] for place, row in rows.items()},
            {"Ana": 0, "Ana.zip": 1, "Eva": 0, "Rui.zip/w": 0, "Ze.zip": 0},
        )
        self.assertIn("notes.txt", rows["Ze.zip/evidence.json"]["note"])

    def test_a_class_zip_may_be_large_and_stray_files_are_named(self):
        with zipfile.ZipFile("class.zip", "w") as archive:
            archive.writestr("film.mp4", bytes(65 * 2**20))
            archive.writestr("Ana/evidence.json", hand_in_bytes("Ana"))
        out = self.cli(0, "verify", "class.zip").out
        self.assertIn("film.mp4", out.partition("belong to no hand-in")[2])

    def test_one_allowance_serves_the_whole_search_and_is_named(self):
        files = {f"{name}.zip": zipped({"a.txt": b"", "b.txt": b""}) for name in "ab"}
        with mock.patch.object(lab, "MAX_UNZIPPED", 3 * lab.HEAD):
            first, second = self.verdicts(1, save_all(files, "class"))
        self.assertNotIn("limit", first["note"])
        self.assertRegex(second["note"], "limit of .* GiB")
