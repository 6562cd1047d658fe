"""Whose a hand-in is: an id in its path decides, or else a name there, or else STUDENT."""

import csv
import json
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import AS_BLOCK, DONE, InFolder, hand_in_bytes, save, save_all, zipped

PDF = b"%PDF-1.7"
NAMES = "Name\nAna Lima\nRui Sá\nEva Luz\n"
WITH_IDS = "Name,ID\nAna Lima,101\nRui Sá,102\nEva Luz,103\n"


class WithRoster(InFolder):
    def graded(self, roster, files, *more):
        shutil.rmtree("class", ignore_errors=True)
        flags = ("--roster", save(roster.encode(), "roster.csv"), "--json", *more)
        return json.loads(self.cli((0, 1, 2), "verify", save_all(files, "class"), *flags).out)

    def owners(self, roster, *folders):
        """The folder that each row of the roster is given, when each folder has one file."""
        rows = self.graded(roster, {f"{folder}/work.pdf": PDF for folder in folders})
        return [Path(row["file"]).name for row in rows[: roster.count("\n") - 1]]


class Ids(WithRoster):
    def test_row_numbers_and_marks_name_nobody(self):
        for cells in (["1", "2", "3"], ["7.5", "2.0", "10"], ["85", "2", "100"], ["2", "", ""]):
            roster = "N,Name\n{},Eva Luz\n{},Rui Sá\n{},Ana Lima\n".format(*cells)
            for folder in ("lab 2", "lab 10", "try 1"):
                with self.subTest(cells=cells, folder=folder):
                    rows = self.graded(roster, {f"{folder}/a.json": hand_in_bytes("Ana Lima")})
                    self.assertEqual([row["student"] for row in rows], ["", "", "Ana Lima"])

    def test_a_number_is_an_id_however_it_was_saved(self):
        for form in ("{}", "{}.0", '"{},00"', "00{}", " {} ", "Participante{}", "Participant {}"):
            roster = "ID,Grade\n" + "".join(f"{form.format(n)},\n" for n in (101, 102, 103))
            with self.subTest(form):
                got = self.owners(roster, "x_103_file", "y_0101", "z_1102")
                self.assertEqual(got, ["y_0101", "", "x_103_file"])

    def test_logins_and_the_names_of_e_mail_addresses_are_ids(self):
        for form in ("{}", "{}@uni.example"):
            roster = "Who\n" + "".join(f"{form.format(n)}\n" for n in ("a.lima", "rs-7", "luz9"))
            got = self.owners(roster, "lab-1-A.Lima", "lab-1-rs-7", "lab-1-luz99")
            self.assertEqual(got, ["lab-1-A.Lima", "lab-1-rs-7", ""], form)

    def test_one_odd_login_does_not_switch_off_the_others(self):
        for odd in ("EvaLuz9", "Eva", "el"):
            roster = f"Name,Login\nAna Lima,al77\nRui Sá,rs8\nEva Luz,{odd}\n"
            with self.subTest(odd):
                got = self.owners(roster, "lab-1-al77", "lab-1-rs8")
                self.assertEqual(got, ["lab-1-al77", "lab-1-rs8", ""])

    def test_a_login_may_have_capitals(self):
        roster = "Name,Login\nAna Lima,AnaL77\nRui Sá,rs8\nEva Luz,Moon-9\n"
        folders = ["lab-1-AnaL77", "lab-1-rs8", "lab-1-moon-9"]
        self.assertEqual(self.owners(roster, *folders), folders)

    def test_a_login_inside_a_longer_one_is_not_in_the_path(self):
        for short, long in (("alima", "alima-2"), ("a.lima", "a.lima.s"), ("lima7", "a_lima7")):
            roster = f"Name,Login\nAna Lima,{short}\nAda Lima,{long}\n"
            folders = [f"lab-1-{short}", f"lab-1-{long}"]
            with self.subTest(long):
                self.assertEqual(self.owners(roster, *folders), folders)

    def test_an_id_beats_a_name_and_the_instructor_is_told(self):
        ana, rui, _ = self.graded(WITH_IDS, {"Ana Lima_102/e.json": hand_in_bytes("Ana Lima")})
        self.assertEqual((ana["verdict"], rui["verdict"]), ("missing", "reproduced"))
        self.assertRegex(rui["note"], "somebody else.*Ana Lima")

    def test_a_namesake_with_another_id_gets_a_row_of_their_own(self):
        for path in ("Ana Lima_999_file/e.json", "limaana_999_5_e.json", "old/999/e.json"):
            files = {path: hand_in_bytes("Ana Lima"), "Rui Sá_102/a.pdf": PDF}
            ana, _, _, namesake = self.graded(WITH_IDS, files)
            self.assertEqual((ana["verdict"], namesake["verdict"]), ("missing", "reproduced"))
            self.assertIn("999", namesake["note"])

    def test_names_decide_where_the_numbers_in_paths_are_not_the_rosters(self):
        folders = ["Ana Lima_901", "Rui Sá_902", "Eva Luz_903"]
        self.assertEqual(self.owners(WITH_IDS, *folders), folders)

    def test_a_number_that_the_class_shares_is_not_another_id(self):
        got = self.owners(WITH_IDS, "cs240 101", "cs240 Rui Sá", "Eva Luz (123)")
        self.assertEqual(got, ["cs240 101", "cs240 Rui Sá", "Eva Luz (123)"])

    def test_everybody_gets_their_own_in_any_order(self):
        draw = random.Random(0)
        numbers = draw.sample(range(100, 3000), 40)
        names = [f"{draw.choice(['Ana', 'Rui'])} {draw.choice(['Sá', 'Luz'])}" for _ in numbers]
        people = list(enumerate(zip(names, numbers, strict=True), 1))
        roster = "".join(f"{n},{name},{number}\n" for n, (name, number) in people)
        folders = [f"{name}_{number}_lab {draw.randint(1, 40)}" for _, (name, number) in people]
        self.assertEqual(self.owners("N,Name,ID\n" + roster, *folders), folders)


class UntidyRosters(WithRoster):
    def test_a_repeated_row_is_one_person(self):
        got = self.owners(WITH_IDS + "Rui Sá,102\n", "101", "102", "Eva Luz")
        self.assertEqual(got, ["101", "102", "Eva Luz", "102"])

    def test_one_odd_surname_does_not_switch_off_the_names(self):
        for surname in (".", "-", ""):
            roster = f"First,Last\nAna,Lima\nAna,Sá\nRui,Sá\nSukarno,{surname}\n"
            folders = ["Ana Lima", "Ana Sá", "Rui Sá", "Sukarno"]
            self.assertEqual(self.owners(roster, *folders), folders, surname)

    def test_the_test_student_is_nobody(self):
        for cells in ("Student,Test", "Test,Student", '"Student, Test",', "Aluno,Teste"):
            roster = f"Last,First,ID\nLima,Ana,101\nSá,Rui,102\n{cells},999\n"
            rows = self.graded(roster, {"101/a.pdf": PDF})
            self.assertEqual([row["verdict"] for row in rows], ["unreadable", "missing", ""], cells)

    def refusal(self, content, name="roster.csv"):
        done = self.cli(1, "verify", save(PDF, "a.pdf"), "--roster", save(content, name))
        self.assertEqual(done.out, "")
        return done.err

    def test_a_roster_with_no_header_is_refused(self):
        for form in ("{}", "{}.0", " {}", "u{}@uni.example"):
            roster = f"Ana Lima,{form.format(101)}\nRui Sá,{form.format(102)}\n"
            self.assertIn("header", self.refusal(roster.encode()), form)

    def test_what_excel_saves_gets_excels_own_words(self):
        for encoding in ("cp1252", "utf-16", "utf-16-le"):
            self.assertIn('"CSV UTF-8"', self.refusal(NAMES.encode(encoding)), encoding)
        for name, content in (("r.xlsx", zipped({"a": b""})), ("r.xls", b"\xd0\xcf\x11\xe0")):
            self.assertIn('"CSV UTF-8"', self.refusal(content, name))


class FriendsAndPartners(WithRoster):
    def test_a_friends_file_never_beats_ones_own(self):
        own = hand_in_bytes("Ana Lima")
        forged = json.dumps(json.loads(own) | {"bonus": 1}).encode()
        for name, content, verdict in [
            ("named", own, "reproduced"),
            ("unnamed", hand_in_bytes(), "reproduced"),
            ("forged", forged, "mismatch"),
            ("cut short", own[:-9], "unreadable"),
        ]:
            files = {"101/evidence.json": content}
            files["101/a copy/evidence.json"] = hand_in_bytes("Rui Sá", **AS_BLOCK)
            with self.subTest(name):
                ana, rui, _ = self.graded(WITH_IDS, files)
                self.assertEqual((ana["verdict"], rui["verdict"]), (verdict, "missing"))
                self.assertNotEqual(ana["done"], 6)

    def test_work_with_a_partner_is_ones_own_and_the_partner_is_told_where_it_is(self):
        for student in ("Ana Lima e Rui Sá", "Sá, Rui; Lima, Ana", "101, 102", "Ana Lima & 102"):
            files = {"101/alone/evidence.json": hand_in_bytes("Ana Lima")}
            files["101/evidence.json"] = hand_in_bytes(student, EXERCISE_6=DONE[6])
            ana, rui, eva = self.graded(WITH_IDS, files)
            self.assertEqual((ana["done"], rui["verdict"]), (1, "missing"), student)
            self.assertIn(ana["file"], rui["note"])
            self.assertNotIn("partner", ana["note"] + eva["note"])

    def test_a_name_inside_a_longer_one_is_no_partner(self):
        roster = "Name\nAna Lima\nAna Lima Souza\n"
        short, long = self.graded(roster, {"a/e.json": hand_in_bytes("Ana Lima Souza")})
        self.assertEqual((short["note"], long["verdict"]), ("nothing was found", "reproduced"))


class WhatPeopleAreTold(WithRoster):
    def test_only_what_canvas_marks_as_late_is_noted(self):
        for path, is_late in [
            ("limaana_LATE_101_7_evidence.json", True),
            ("limaana_late_101_7_work/evidence.json", True),
            ("limaana_101_7_evidence.json", False),
            ("limaana_101_7_my_late_night_evidence.json", False),
            ("with_late_work/limaana_101_7_evidence.json", False),
        ]:
            with self.subTest(path):
                ana, *_ = self.graded(WITH_IDS, {path: hand_in_bytes()})
                self.assertEqual("late" in ana["note"], is_late)

    def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits(self):
        files = {"101/e.json": hand_in_bytes('x,=1+1;+2, -3,"@4;=5')}
        self.graded(WITH_IDS.replace(",", ";"), files, "--csv", "grades.csv")
        lines = Path("grades.csv").read_text("utf-8-sig").splitlines()
        self.assertIn("1+1", lines[1])
        for separator in ",;":
            for cell in next(csv.reader(lines[1:], delimiter=separator)):
                self.assertNotRegex(cell, r'^[ "]*[-=+@]')


class Labels(WithRoster):
    def test_a_note_calls_a_person_by_their_longest_name(self):
        for roster, ana, rui in [
            (WITH_IDS, "Ana Lima", "Rui Sá"),
            ("ID,Name\n1000000101, Ana Lima \n1000000102,Rui Sá\n", "Ana Lima", "Rui Sá"),
            ("First,Last\nAna,Lima\nRui,Sá\n", "Ana Lima", "Rui Sá"),
            ("Short,ID,Name\nAna,101,Ana Lima\nRui,102,Rui Sá\n", "Ana Lima", "Rui Sá"),
            ("Name,ID,Short\nAna Lima,101,Ana\nRui Sá,102,Rui\n", "Ana Lima", "Rui Sá"),
            ("A,ID,B\nAna Lima,101,Lima Ana\nRui Sá,102,Sá Rui\n", "Ana Lima", "Rui Sá"),
            ("Name,Mail\nAna Lima,al@uni.example\nRui Sá,rs@uni.example\n", "Ana Lima", "Rui Sá"),
            ("Mark,Mail\n,ana.lima@a.test\n,rui.sa@a.test\n", "ana.lima@a.test", "rui.sa@a.test"),
        ]:
            with self.subTest(roster):
                rows = self.graded(roster, {"Ana Lima/a.json": hand_in_bytes("Rui Sá")})
                self.assertEqual(
                    rows[0]["note"],
                    f"the path is that of {ana}, "
                    f"but STUDENT names somebody else on the roster: {rui}",
                )

    def test_a_login_that_is_also_a_classmates_name_is_no_id(self):
        roster = "Name,Login\nAna Lima,ana\nAna Reis,areis\nRui Sá,rsa\n"
        self.assertEqual(self.owners(roster, "Ana Reis", "rsa"), ["", "Ana Reis", "rsa"])

    def test_only_a_file_that_could_not_be_read_is_noted_beside_a_hand_in(self):
        files = {"a.json": hand_in_bytes("Ana Lima"), "b.zip": b"PK\x03\x04torn", "c.pdf": PDF}
        rows = self.graded(NAMES, {f"Ana Lima/{name}": data for name, data in files.items()})
        self.assertEqual(rows[0]["verdict"], "reproduced")
        self.assertRegex(rows[0]["note"], r"^not read: \S*Ana Lima.b\.zip \([^;]*(;[^;]*)?\)$")


class Archives(WithRoster):
    def test_zips_are_opened_five_deep_and_no_deeper(self):
        data = zipped({"evidence.json": hand_in_bytes("Ana Lima")})
        for _ in range(4):
            data = zipped({"inner.zip": data})
        self.assertEqual(self.graded(NAMES, {"Ana Lima.zip": data})[0]["verdict"], "reproduced")
        row = self.graded(NAMES, {"Ana Lima.zip": zipped({"inner.zip": data})})[0]
        self.assertEqual(row["verdict"], "unreadable")
        self.assertIn("zips are nested more than 5 deep here; unpack it first", row["note"])

    def test_only_an_inner_zip_is_held_to_the_size_that_fits_in_memory(self):
        inner = zipped({"evidence.json": hand_in_bytes("Ana Lima")})
        files = {"Ana Lima.zip": zipped({"inner.zip": inner, "c.pdf": PDF})}
        for most, verdict in [(len(inner), "reproduced"), (len(inner) - 1, "unreadable")]:
            with mock.patch.object(lab, "MAX_INNER_ZIP", most):
                row = self.graded(NAMES, files)[0]
            self.assertEqual(row["verdict"], verdict)
        self.assertIn("this inner zip is over", row["note"])


class SharedAnswers(InFolder):
    def test_the_summary_lists_ten_groups_and_counts_the_rest(self):
        for groups, rest in [(10, []), (12, ["2"])]:
            shutil.rmtree("class", ignore_errors=True)
            for number in range(2 * groups):
                evidence = json.loads(hand_in_bytes(f"S{number}", EXERCISE_3=DONE[3]))
                evidence["work"]["exercises"][2]["given"]["answer"] = f"Só a forma, {number // 2}."
                save(evidence, f"class/{number}/evidence.json")
            out = self.cli((0, 2), "verify", "class").out
            self.assertEqual(re.findall(r"(\d+) more groups share", out), rest)
