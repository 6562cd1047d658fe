import csv
import json
from pathlib import Path

import context_system_lab as lab
from tests.support import (
    AS_BLOCK,
    DONE,
    InFolder,
    edited_script,
    forged,
    hand_in,
    hand_in_bytes,
    save,
    save_all,
)

OUTPUT = "context-lab-output/evidence.json"


class Gradebook(InFolder):
    def test_a_class_in_one_command(self):
        renamed = json.loads(
            json.dumps(DONE[4]).replace("close", "shut").replace('"role",', '"r",')
        )
        renamed["cases"].reverse()
        save(hand_in("Ana Sá", **AS_BLOCK), f"class/Ana Sá [1]/{OUTPUT}")
        late = {"EXERCISE_4": renamed, "EXERCISE_5": DONE[5] | {"answer": "=1+1; @x", "count": 1}}
        save(hand_in("-Rui", **late), "class/late/rui/hand in/rui_evidence (1).json")
        save(hand_in("Eva") | {"bonus": 1}, "class/eva/evidence.json")
        save(b"", "class/idle/notes.txt")
        save(b"PK", "class/zé.zip")
        self.cli(0, "run", "starter", "--out", "class/ivo")
        out = self.cli(2, "verify", "class", "--csv", "grades.csv").out

        self.assertTrue(Path("grades.csv").read_bytes().startswith(b"\xef\xbb\xbffile,student,"))
        with open("grades.csv", encoding="utf-8-sig", newline="") as file:
            ana, eva, idle, ivo, rui, zipped = csv.DictReader(file)
        keys = ("student", "verdict", "done", "ex1", "ex5", "script", "answer3")
        self.assertEqual(
            [[row[key] for key in keys] for row in (ana, eva, ivo, rui)],
            [
                ["Ana Sá", "reproduced", "6", "done", "done", "missing", "Só a forma."],
                ["Eva", "mismatch", "0", "not_started", "not_started", "missing", ""],
                ["", "reproduced", "", "", "", "", ""],
                ["'-Rui", "reproduced", "1", "not_started", "not_yet", "missing", ""],
            ],
        )
        self.assertEqual(rui["answer5"], "'=1+1; '@x")
        self.assertEqual(rui["same_work_as"], f"Ana Sá {ana['file']} (ex4)")
        self.assertIn("not a hand-in", ivo["note"])
        self.assertRegex(idle["note"], "evidence.json.* missing")
        self.assertIn("cannot be opened", zipped["note"])
        self.assertIn(f"ex4: {ana['file']}, {rui['file']}", out)
        self.assertEqual(out.count("script missing"), 3)
        totals = "6 submissions: 2 reproduced, 2 unreadable, 1 mismatch, 1 no hand-in"
        self.assertEqual(out.splitlines()[-1].strip(), totals)

    def test_the_script_is_compared_outside_the_block_and_never_run(self):
        block = 'STUDENT = ""  # your name'
        helpers = 'STUDENT = ""\nimport json\nSUPERVISOR = {}\nMINE = open("ran", "w")'
        scripts = {
            "a": edited_script((block, helpers), ("# A guard is a function", "# Reworded")),
            "b": edited_script(("BUDGET = 100", "BUDGET = 9"), ("if change >= 0:", "if False:")),
            "c": b"\xef\xbb\xbf" + edited_script().replace(b"\n", b"\r\n"),
            "d": edited_script((block, "def (")),
            "e": edited_script(('EXERCISE_6 = {"spec": None}', 'EXERCISE_6 = {"spec": SPEC_V1}')),
        }
        for name, text in scripts.items():
            save(hand_in_bytes("", text if name == "a" else None), f"class/{name}/{OUTPUT}")
            save(text, f"class/{name}/context_system_lab.py")
        save(b"", "class/a/another.py")
        rows = self.verdicts(0, "class")
        self.assertEqual(
            [row["script"] for row in rows],
            ["same", "differs: BUDGET, grade_shorter_spec", "same"]
            + ["cannot be parsed", "holds other work"],
        )
        self.assertEqual([row["same_work_as"] for row in rows], [[]] * 5)
        self.assertFalse(Path("ran").exists())
        doubts = self.cli(0, "verify", "class").out.partition("To look into")[2]
        self.assertEqual(doubts.count("holds other work"), 1)

    def test_the_statuses_are_those_of_the_unedited_lab(self):
        wordy = lab.SPEC_V2 | {"template": "Please. " + lab.DEFAULT_TEMPLATE}
        evidence = hand_in("Ana", SPEC_V2=wordy, EXERCISE_6={"spec": lab.SPEC_V2})
        self.assertEqual(evidence["work"]["exercises"][5]["status"], "not_yet")
        [row] = self.verdicts(0, save(evidence, "e.json"))
        self.assertEqual((row["ex6"], list(row)), ("not_yet", list(lab.GRADEBOOK_KEYS)))
        self.assertNotIn("other statuses", row["note"])
        self.assertEqual(row["feedback"], f"Exercise 6: {evidence['work']['exercises'][5]['hint']}")

    def test_what_matters_most_is_looked_into_first(self):
        common = {"EXERCISE_6": DONE[6]}
        files = {f"{name}/evidence.json": hand_in_bytes(name, **common) for name in ("Ana", "Bia")}
        for name in ("Rui", "Zé"):
            files[f"{name}/evidence.json"] = hand_in_bytes(name, **common, EXERCISE_3=DONE[3])
        for folder in ("Ivo", "Ivo again"):
            files[f"{folder}/evidence.json"] = hand_in_bytes("Ivo", EXERCISE_2=DONE[2])
        files["x/evidence.json"] = forged("suite/budget", 400)
        files["y/evidence.json"] = forged("evals/v1/passed", 4)
        out = self.cli(2, "verify", save_all(files, "class"), "--csv", "grades.csv").out
        doubts = out.partition("To look into\n")[2].splitlines()
        self.assertRegex("|".join(doubts[:4]), r"^[^|]*mismatch\|[^|]*weakened\|.*ex3.*\|.*ex6")
        self.assertNotIn("same ex2", out)

        with open("grades.csv", encoding="utf-8-sig", newline="") as file:
            ana, _, ivo, again, rui, _, weakened, mismatch = csv.DictReader(file)
        self.assertTrue(rui["same_work_as"].startswith("Zé"))
        self.assertEqual((ivo["same_work_as"], again["same_work_as"], ana["feedback"]), ("",) * 3)
        self.assertIn(again["file"], ivo["note"])
        self.assertIn(ivo["file"], again["note"])
        self.assertIn("missing or different", weakened["feedback"])
        self.assertIn("Do not edit the evidence", mismatch["feedback"])

    def test_what_counts_as_a_submission(self):
        for name in [
            *("flat/ana_evidence.json", "flat/ana_lab.py", "flat/rui_evidence.json", "flat/a.json"),
            *("unpacked.zip", "unpacked/evidence.json", "packed/work.rar", "packed/empty/.keep"),
            *("__MACOSX/evidence.json", ".git/evidence.json", "group/one/evidence.json"),
            *("group/two/notes.txt", "own/lab.py", "own/notes/a.txt", "own/out/evidence.json"),
            *(f"labs/{OUTPUT}", "evidence/a.txt"),
        ]:
            save(b"{}", f"class/{name}")
        start = b'{"lab_version": "2", "tokenizer": "toy-regex-v1"}'
        for name in (OUTPUT, "context-lab-output/again/evidence.json"):
            save(start, f"class/labs/{name}")
        self.cli(0, "run", "starter", "--out", "class/labs/context-lab-output/starter")
        rows = self.verdicts(1, "class")
        self.assertEqual(
            [Path(row["file"]).relative_to("class").as_posix() for row in rows],
            ["evidence", "flat/ana_evidence.json", "flat/rui_evidence.json"]
            + [
                "group/one/evidence.json",
                "group/two",
                "labs/context-lab-output/again/evidence.json",
            ]
            + [f"labs/{OUTPUT}", "own/notes", "own/out/evidence.json"]
            + ["packed/work.rar", "unpacked/evidence.json", "unpacked.zip"],
        )

    def test_the_gradebook_replaces_only_a_gradebook(self):
        self.assertIn("another name", self.cli(1, "verify", "--csv", save(b"a,b", "mine.csv")).err)
        self.cli(1, "verify", save(b"%PDF-1.7", "a.pdf"), "--csv", "grades.csv")
        self.assertIn("a.pdf", Path("grades.csv").read_text("utf-8"))
        self.cli(1, "verify", "--suite", "starter", "--csv", "grades.csv")
        self.assertNotIn("a.pdf", Path("grades.csv").read_text("utf-8"))
