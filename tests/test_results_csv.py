"""The results of a run for a spreadsheet."""

import csv
from pathlib import Path

from tests.support import InFolder, own_case, own_spec, own_suite, save

RUN = ("run", "suite.json", "--csv", "r.csv")
CASES = [
    own_case("a", "Cartão, já", tags=["x", "y"], reply={"text": "card"}),
    own_case("b", "Two", reply={"text": 'a "loan"'}),
]


class Results(InFolder):
    def rows(self, code, cases, *flags, **settings):
        save(own_suite(cases=cases, **settings))
        self.cli(code, *RUN, *flags)
        with open("r.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def test_a_row_for_each_spec_and_case_and_no_text(self):
        rows = self.rows(2, CASES, specs=[own_spec(), own_spec(id="v2")])
        self.assertEqual(list(rows[0]), ["spec", "case", "passed", "failures", "tags"])
        results = [["a", "true", "", "x, y"], ["b", "false", "rubric:equals", ""]]
        self.assertEqual(
            [list(row.values()) for row in rows],
            [[spec, *result] for spec in ("v1", "v2") for result in results],
        )

    def test_kept_text_adds_the_input_and_the_reply(self):
        self.assertEqual(
            [(row["input"], row["reply"]) for row in self.rows(2, CASES, "--keep-text")],
            [("Query: Cartão, já", "card"), ("Query: Two", 'a "loan"')],
        )

    def test_a_conversation_shows_the_turn_that_failed(self):
        turns = [
            {"task": task, "expect": {"equals": "card"}, "reply": {"text": text}}
            for task, text in [("Second", "loan"), ("Third", "card")]
        ]
        [row] = self.rows(2, [CASES[0] | {"follow_ups": turns}], "--keep-text")
        self.assertEqual((row["input"], row["reply"]), ("Second", "loan"))

    def test_a_case_with_no_checks_is_neither_passed_nor_failed(self):
        rows = self.rows(0, [CASES[0], CASES[1] | {"expect": "look"}])
        self.assertEqual([row["passed"] for row in rows], ["true", ""])

    def test_no_cell_is_a_formula(self):
        texts = [f"{start}SUM(A1)" for start in ("=", "+", "-", "@", "\t=", "\r=", " =", "\n=")]
        cases = [own_case(text, text, tags=[text], reply={"text": text}) for text in texts]
        spec = own_spec(id="=v1", messages=[{"role": "user", "content": "{{text}}"}])
        rows = self.rows(2, cases, "--keep-text", specs=[spec])
        self.assertEqual(len(rows), len(texts))
        for row in rows:
            self.assertIn("SUM(A1)", row["reply"])
            for cell in row.values():
                self.assertNotRegex(cell, r"^\s*[=+@-]")

    def test_a_run_of_some_cases_writes_those_and_no_text(self):
        [row] = self.rows(0, CASES, "--case", "a")
        self.assertEqual((row["case"], "reply" in row), ("a", False))

    def test_it_replaces_its_own_file_and_no_other(self):
        self.rows(2, CASES)
        self.assertEqual(len(self.rows(0, CASES[:1])), 1)
        save(b"text,label\n", "r.csv")
        for flags in ([], ["--case", "a"]):
            self.assertIn("another name", self.cli(1, *RUN, *flags).err)
        self.assertEqual(Path("r.csv").read_bytes(), b"text,label\n")

    def test_a_run_that_breaks_leaves_no_old_results(self):
        self.rows(0, CASES[:1])
        save(b"{")
        self.cli(1, *RUN)
        self.assertFalse(Path("r.csv").exists())
