"""Which files a suite may name, and what is said of one that cannot serve."""

import json
import os
import unittest
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import InFolder, make_suite, own_suite, reply, save, says, zipped

TABLE = b"text\nWhere is my card?\n"
EXPECT = {"expect": {"equals": "card"}}


def suites_that_name(file):
    """A suite for each place at which a file can be named."""
    yield own_suite({"messages": [{"role": "system", "file": file}, says("user", "{{text}}")]})
    yield own_suite(case={"variables": {}, "variable_files": {"text": file}})
    yield own_suite(cases={"file": file, **EXPECT})
    yield own_suite(cases={"file": "rows.csv", "variable_files": {"doc": file}, **EXPECT})


class WhereTheyLie(InFolder):
    def setUp(self):
        super().setUp()
        for name in ("private.csv", "project/kb/faq.csv", "project/evals/rows.csv"):
            save(TABLE, name)
        os.chdir("project")

    def assert_refused(self, file, suite_path="evals/suite.json"):
        for suite in suites_that_name(file):
            self.assertIn("outside", self.cli(1, "check", save(suite, suite_path)).err)
        for suite in (own_suite({"schema_file": file}), own_suite(tools_file=file)):
            self.assertIn("outside", self.cli(1, "check", save(suite, suite_path)).err)

    def test_one_in_the_working_folder_is_read_with_no_warning(self):
        for file in ("../kb/faq.csv", str(Path("kb/faq.csv").resolve())):
            for suite in suites_that_name(file):
                self.assertEqual(self.cli(0, "check", save(suite, "evals/suite.json")).err, "")

    def test_one_in_the_suites_folder_is_read_from_anywhere(self):
        os.chdir("kb")
        for suite in suites_that_name("rows.csv"):
            self.cli(0, "check", save(suite, "../evals/suite.json"))

    def test_any_other_is_refused(self):
        self.assert_refused("../../private.csv")
        self.assert_refused(str(Path("../private.csv").resolve()))
        os.chdir("evals")
        self.assert_refused("../kb/faq.csv", "suite.json")

    @unittest.skipIf(os.name == "nt", "a link needs a privilege on Windows")
    def test_a_link_counts_as_the_file_that_it_leads_to(self):
        Path("evals/link.csv").symlink_to("../../private.csv")
        self.assert_refused("link.csv")

    def test_a_cell_cannot_lead_out_of_the_folder_before_its_slot(self):
        save(b"KEY=1", ".env")
        for code, written, cell in [
            (0, "../kb/{{name}}", "faq.csv"),
            (1, "../kb/{{name}}", "../.env"),
            (1, "../kb/{{name}}.csv", "../evals/rows"),
            (1, "{{name}}", "../.env"),
            (1, "{{name}}", Path(".env").resolve()),
        ]:
            save(f"name\n{cell}\n".encode(), "evals/rows.csv")
            table = {"file": "rows.csv", "variable_files": {"text": written}, **EXPECT}
            done = self.cli(code, "check", save(own_suite(cases=table), "evals/suite.json"))
            self.assertEqual("outside" in done.err, bool(code), (written, cell))


class OnesThatCannotServe(InFolder):
    def check(self, code, content, name, **more):
        table = {"file": save(content, name), **EXPECT, **more}
        return self.cli(code, "check", save(own_suite(cases=table))).err

    def test_a_workbook_is_named_as_one(self):
        for name in ("t.xlsx", "t.csv"):
            error = self.check(1, zipped({"xl/workbook.xml": "<a/>"}), name)
            self.assertRegex(error, f"{name}: .*workbook.*CSV UTF-8")

    def test_json_lines_under_another_name_are_named_as_that(self):
        self.assertRegex(self.check(1, b'{"text": "a"}\n' * 2, "t.json"), r"JSON Lines.*\.jsonl")

    def test_a_table_with_too_many_rows_is_refused_before_the_rest_is_read(self):
        row = json.dumps({"text": "a"}).encode() + b"\n"
        with mock.patch.object(lab, "MAX_ROWS", 60):
            for name, start, line, broken in [
                ("t.csv", b"text,more\n", b"a,b\n", b"a,b,c\n"),
                ("t.jsonl", b"", row, b"{\n"),
            ]:
                self.check(0, start + line * 60, name)
                self.check(0, start + line * 61, name, sample=5)
                self.assertIn("over 60 rows", self.check(1, start + line * 61 + broken, name))

    def test_a_reply_with_too_many_quotes_is_told_so(self):
        spec = {"schema+": {"evidence_quotes": "list[string]"}}
        for code, count in [(0, 1000), (2, 1001)]:
            said = reply(evidence_quotes=["Pump P-4 is stopped."] * count)
            out = self.cli(code, "run", save(make_suite(spec, {"reply": said}))).out
            self.assertEqual("over 1,000 quotes" in out, bool(code))

    def test_the_replies_file_is_read_once(self):
        run = ["run", save(own_suite()), "--replies", "replies.jsonl"]
        with Server(lambda body: completion("card")) as server:
            self.cli(0, *run, *server.flags)
            for repeats, flags in [(1, []), (2, server.flags)]:
                save(own_suite(repeats=repeats))
                with mock.patch.object(
                    Path, "open", autospec=True, side_effect=Path.open
                ) as opened:
                    self.cli(0, *run, *flags)
                calls = [call.args for call in opened.call_args_list]
                self.assertEqual(calls.count((Path("replies.jsonl"), "rb")), 1)
