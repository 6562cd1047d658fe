import csv
import json

import context_system_lab as lab
from tests.support import InFolder, calls, make_spec, output, own_suite, read, save, says, task

CLEAN = 'text,the_topic\n"Lost, or ""gone""\nsince May",card\nPreço?,loan\n'
WANTED = [('Lost, or "gone"\nsince May', "card"), ("Preço?", "loan")]
CASE = {"file": "t.csv", "expect": {"equals": "{{the_topic}}"}}
TYPED = {
    "schema": {
        "n": "number",
        "i": "integer|null",
        "b": "boolean",
        "l": "list[string]",
        "s": "string",
    }
}
FITS_TYPED = {"n": 1, "i": 1, "b": True, "l": [], "s": ""}


def cases_of(suite):
    """Run a suite file, and give each case's id, the variables sent and what was expected."""
    spec = read(suite)["specs"][-1]
    said = json.dumps(output() if "instructions" in spec else FITS_TYPED)
    sent = []

    def model(request):
        if request.prompt_id != spec["id"]:
            return '{"reason": "So it is.", "pass": true}'
        sent.append(request.variables)
        return said

    rows = lab.run_suite(suite, model, keep_text=True)["evals"][spec["id"]]["rows"]
    cases = [{"id": row["case"], "expect": expected_in(row)} for row in rows]
    if len(sent) != len(cases):  # equal requests are sent once, so they cannot be told apart
        return cases
    return [case | {"variables": each} for case, each in zip(cases, sent, strict=True)]


def variables_sent(suite, **options):
    """Name the variables that a spec of rules sends."""
    sent = set()
    answer = json.dumps(output(citations=[]))
    lab.run_suite(suite, lambda request: sent.update(request.variables) or answer, **options)
    return sent


def of_kind(kind, row):
    return [event for event in row["transcript"] if event["kind"] == kind]


def expected_in(row):
    return {event["check"]: event["expected"] for event in of_kind("check", row)}


class Tables(InFolder):
    def write(self, text, case=None, spec=None, **settings):
        case = CASE | (case or {})
        save(text if isinstance(text, bytes) else text.encode(), f"app/{case['file']}")
        return save(own_suite(spec, cases=case, **settings), "app/suite.json")

    def cases(self, *args, **settings):
        return cases_of(self.write(*args, **settings))

    def error(self, *args):
        [line] = self.cli(1, "check", self.write(*args)).err.splitlines()
        return line

    def test_a_table_as_people_save_it_gives_the_same_cases(self):
        def parted(separator):
            return (
                CLEAN.replace("t,t", f"t{separator}t")
                .replace('",c', f'"{separator}c')
                .replace("?,", f"?{separator}")
            )

        for text in [
            *(CLEAN, parted(";"), parted("\t"), parted(", "), CLEAN.rstrip()),
            "\ufeff" + CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r"),
            "Queries, May, by topic\n\n" + CLEAN.replace("card\n", "card\n,\n\n"),
            "sep=;\n" + parted(";"),
            "title\n" * 49 + CLEAN,
            CLEAN.replace("text,the_topic", " TEXT ,The Topic"),
            CLEAN.replace("topic\n", "topic,,\n").replace("card\n", "card ,,\n"),
            CLEAN.replace("card\n", "card\ntext,the_topic\n"),
            "\ufeff" + CLEAN.replace("card\n", "card\n\ufefftext,the_topic\n"),
            CLEAN.replace("card\n", 'card\n\ufeff"text","the_topic"\n').replace("\n", "\r\n"),
            CLEAN.replace("card\n", "card\ntext,the_topic,,\n"),
        ]:
            cases = self.cases(text)
            got = [(case["variables"]["text"], case["expect"]["equals"]) for case in cases]
            self.assertEqual(
                (got, [case["id"] for case in cases]), (WANTED, ["row-1", "row-2"]), text
            )

    def test_a_cell_keeps_its_spaces_and_one_column_its_commas(self):
        [case] = self.cases("text,the_topic\n    return x,code\n")
        self.assertEqual(case["variables"]["text"], "    return x")
        [case] = self.cases("text\nOne, two\n", {"expect": {"equals": "x"}})
        self.assertEqual(case["variables"], {"text": "One, two"})

    def test_what_cannot_be_read_is_one_line_with_file_row_and_column(self):
        for text, words in [
            ("text,topic\na,b\n", 'row 1, column the_topic: no such column.*"topic"'),
            ("text,Text,the_topic\na,b,c\n", "row 1, column text: it is there twice"),
            ("text,the_topic\n\na,b\nc, \n", "row 4, column the_topic: blank"),
            ("text,the_topic\nc\n", "row 2 has 1 cells for 2"),
            ("text,the_topic,\na,b,c\n", "row 2 has 3 cells for 2 headings"),
            ('text,the_topic\na,b\n"c,d\n', "row 3: a quoted cell"),
            ("title\n" * 50 + CLEAN, "row 1, column text: no such column"),
            ("text,the_topic\n", "it has no rows"),
            ("", "it has no rows"),
            (CLEAN.encode("cp1252"), "line 4: not UTF-8"),
            ("text,the_topic\n".encode("utf-16-le"), "not UTF-8"),
        ]:
            self.assertRegex(self.error(text), f"t.csv: {words}")
        self.assertIn("cases.critcal: unknown key", self.error(CLEAN, {"critcal": True}))

    def test_a_cell_takes_the_type_of_its_field(self):
        for field, cell, value in [
            *[
                ("n", cell, 1234.5)
                for cell in ("1234.5", "1234,5", "1.234,50", "1,234.5", "1 234,5")
            ],
            *[("n", "−,5", -0.5), ("n", "+007", 7), ("n", "0.125", 0.125), ("n", "1E3", 1000)],
            *[
                ("i", "1.234.567", 1234567),
                ("i", "", None),
                ("i", "null", None),
                ("s", " 007", "007"),
            ],
            *[("b", "TRUE", True), ("b", "Não", False), ("b", "1", True), ("l", '["a"]', ["a"])],
        ]:
            expect = {"expect": {"output": {field: "{{v}}"}}}
            [case] = self.cases(f"text;v\nx;{cell}\n", expect, TYPED)
            self.assertEqual(case["expect"]["output"], {field: value})
            self.assertEqual(isinstance(case["expect"]["output"][field], bool), field == "b")
        for field, cell, words in [
            ("n", "1.234", "two ways; write 1234, or 1.2340"),
            ("n", "1,2,3", "not of type number"),
            ("n", "yes", "not of type number"),
            ("i", "1.5", "not of type integer"),
            ("b", "maybe", "not of type boolean"),
        ]:
            expect = {"expect": {"output": {field: "{{v}}"}}}
            self.assertRegex(
                self.error(f"text;v\nx;{cell}\n", expect, TYPED), f"row 2, column v: .*{words}"
            )

    def test_other_checks_take_their_types_too(self):
        tools = [{"name": "pay", "parameters": {"properties": {"eur": {"enum": [1, 5]}}}}]
        expect = {"abstain": "{{a}}", "calls": [{"name": "pay", "arguments": {"eur": "{{n}}"}}]}
        expect |= {"equals": {"n": "{{n}}", "other": "{{n}}", "s": "{{n}} €"}}
        [case] = self.cases("text,a,n\nx,no,5\n", {"expect": expect}, TYPED, tools=tools)
        self.assertEqual(case["expect"]["abstain"], False)
        self.assertEqual(case["expect"]["calls"][0]["arguments"], {"eur": 5})
        self.assertEqual(case["expect"]["equals"], {"n": 5, "other": "5", "s": "5 €"})

    def test_json_lines_keep_their_types_and_a_list_is_spliced_in(self):
        row = json.dumps({"Text": {"a": 1}, "bad": ["alpha", 7], "n": 5})
        expect = {"never": ["{{bad}}", "{{n}}"], "output": {"n": "{{n}}"}}
        written = {"file": "t.jsonl", "expect": expect}
        [case] = self.cases(f"\n{row}\n", written, TYPED)
        self.assertEqual(case["expect"], {"never": ["alpha", "7", "5"], "output": {"n": 5}})
        self.assertEqual(case["variables"]["text"], {"a": 1})
        self.assertIn("row 2: not a JSON object", self.error(f"{row}\n[]", written))
        self.assertIn("row 2, column text: no such", self.error(f"{row}\n{{}}", written))

    def test_the_case_has_slots_anywhere(self):
        later = [{"task": "Sure?", "expect": {"mentions": ["{{again}}"]}}]
        written = {
            "id": "q-{{key}}",
            "tags": ["{{tag}}", "all"],
            "variables": {"text": "<{{key}}>"},
        }
        written |= {"reply": {"text": "{{logged}}"}, "follow_ups": later}
        head = "key,tag,logged,the_topic,again\n"
        suite = self.write(head + "7, ,card,card,yes\n", written, simulator="keywords")
        run = self.evidence(2, "run", suite, "--keep-text", "--csv", "results.csv")
        [row] = run["evals"]["v1"]["rows"]
        with open("results.csv", encoding="utf-8-sig", newline="") as file:
            [tags] = [line["tags"] for line in csv.DictReader(file)]
        self.assertEqual(
            (row["case"], tags, of_kind("reply", row)[0]["text"]), ("q-7", "all", "card")
        )
        self.assertEqual(of_kind("message", row)[1]["content"], "Query: <7>")
        self.assertIn("column again: blank", self.error(head + "7,,card,card,\n", written))

    def test_a_spec_of_rules_is_not_sent_the_answer(self):
        spec = make_spec(required_variables=["kind"])
        expect = {"mentions": ["{{the_topic}}", "{{kind}}"]}
        text = "text,the_topic,kind\na,b,c\n"
        [case] = self.cases(text, {"parts": [], "expect": expect}, specs=[spec])
        self.assertEqual(case["variables"], {"text": "a", "kind": "c"})

    def test_a_row_that_shares_a_cell_with_the_header_is_a_case(self):
        self.assertEqual(len(self.cases(CLEAN + "text,card\nHi,the_topic\n")), 4)

    def test_a_spec_of_rules_is_not_sent_a_column_that_any_check_reaches_into(self):
        rows = json.dumps([{"text": "a", "gold": {"topic": "b"}}])
        reaching, plain = {"mentions": ["It is {{gold.topic}}"]}, {"abstain": False}
        for checks in (
            {"expect": reaching},
            {"expect": plain, "follow_ups": [{"task": "Sure?", "expect": reaching}]},
        ):
            for required, wanted in [([], {"text"}), (["gold"], {"text", "gold"})]:
                written = {"file": "t.json", "parts": [task()], **checks}
                suite = self.write(rows, written, specs=[make_spec(required_variables=required)])
                self.assertEqual(variables_sent(suite), wanted)

    def test_with_a_python_check_a_spec_of_rules_is_sent_only_what_it_requires(self):
        seen = []
        checks = {"right": lambda output, case: seen.append(case["variables"]) or True}
        written = {"parts": [task("{{text}}")], "expect": {"check": "right"}}
        for required in ([], ["kind"]):
            spec = make_spec(required_variables=required)
            suite = self.write("text,gold,kind\na,b,c\n", written, specs=[spec])
            self.assertEqual(variables_sent(suite, checks=checks), set(required))
        self.assertEqual(seen, [{"text": "a", "gold": "b", "kind": "c"}] * 2)

    def test_a_sample_follows_the_seed_and_the_hash_covers_the_rows(self):
        text = "text,the_topic\n" + "".join(f"{n},x\n" for n in range(50))
        one, again, other = (self.cases(text, {"sample": 5}, gate={"seed": s}) for s in (1, 1, 2))
        self.assertEqual((len(one), one), (5, again))
        self.assertNotEqual(one, other)
        hashes = {lab.run_suite(self.write(t), str)["suite_hash"] for t in (CLEAN, CLEAN + "a,b")}
        self.assertEqual(len(hashes), 2)

    def test_a_cell_takes_its_type_through_a_reference_or_a_constant(self):
        fields = {"n": {"$ref": "#/$defs/N"}, "c": {"const": 7}}
        schema = {"type": "object", "properties": fields, "$defs": {"N": {"type": "number"}}}
        expect = {"expect": {"output": {"n": "{{n}}", "c": "{{c}}"}}}
        [case] = self.cases("text,n,c\nx,2.5,7\n", expect, {"schema": schema})
        self.assertEqual(case["expect"]["output"], {"n": 2.5, "c": 7})

    def test_only_the_header_says_whether_spaces_after_a_separator_are_layout(self):
        for text, wanted in [
            ("the_topic, text\ncard, a\n", "a"),
            ("Queries, May\n\nthe_topic,text\ncard, a\n", " a"),
            ("Queries,May\n\nthe_topic, text\ncard, a\n", "a"),
        ]:
            [case] = self.cases(text)
            self.assertEqual(case["variables"]["text"], wanted, text)

    def test_rows_that_were_sorted_above_the_header_are_no_title(self):
        self.assertIn("row 1 looks like a case", self.error("a,b\ntext,the_topic\nz,y\n"))
        self.assertIn(
            "row 1 looks like a case", self.error("a\ntext\nz\n", {"expect": {"equals": "x"}})
        )
        for title in ("Queries,\n", "Queries,May\n\n", "Queries\n"):
            self.assertEqual(len(self.cases(title + CLEAN)), 2)

    def test_a_heading_may_have_punctuation(self):
        written = {"expect": {"never": ["{{secret (or not)?}}"]}}
        [case] = self.cases("text,Secret (or not)?\nHi,falcon\n", written)
        self.assertEqual(case["expect"], {"never": ["falcon"]})
        self.assertIn("no such column", self.error("text,secret\nHi,falcon\n", written))

    def test_a_cell_that_holds_a_list_is_a_list(self):
        for never in ("{{bad}}", ["{{bad}}"]):
            written = {"expect": {"never": never}}
            [case] = self.cases('text\tbad\nHi\t["a b", 42]\n', written)
            self.assertEqual(case["expect"], {"never": ["a b", "42"]})
            [case] = self.cases("""text\tbad\nHi\t['a, b', "it's", 'c\\'d']\n""", written)
            self.assertEqual(case["expect"], {"never": ["a, b", "it's", "c'd"]})
            for cell in ("['a' 'b']", "['a', str(1)]"):
                self.assertIn("row 2, column bad", self.error(f"text\tbad\nHi\t{cell}\n", written))
        self.assertIn(
            "not a JSON list", self.error("text\tbad\nHi\ta, b\n", {"expect": {"never": "{{bad}}"}})
        )

    def test_each_sampled_case_has_the_cells_of_its_own_row(self):
        rows = "".join(f"q{number},t{number}\n" for number in range(50))
        table = {"file": save(f"text,want\n{rows}".encode(), "t.csv"), "sample": 3}
        suite = save(own_suite(cases=table | {"id": "{{text}}", "expect": {"equals": "{{want}}"}}))
        cases = cases_of(suite)
        self.assertEqual(len(cases), 3)
        for case in cases:
            self.assertEqual(case["expect"]["equals"], case["id"].replace("q", "t"))

    def test_a_json_tables_number_is_a_number(self):
        table = {"file": save(b'{"text": "Sum?", "n": 18}', "t.jsonl"), "reply": {"text": "18.0"}}
        self.cli(0, "run", save(own_suite(cases=table | {"expect": {"equals": "{{n}}"}})))

    def test_a_number_and_its_text_never_share_a_hash_with_opposite_verdicts(self):
        table = {"file": "t.json", "expect": {"equals": "{{n}}"}, "reply": {"text": "5.0"}}
        table["variables"] = {"n": "hidden"}  # so the cell is only in what the case expects
        results = []
        for cell in (5, "5"):
            save([{"text": "Sum?", "n": cell}], "t.json")
            results.append(self.evidence((0, 2), "run", save(own_suite(cases=table))))
        number, text = results
        self.assertTrue(number["approved"])
        if not text["approved"]:
            self.assertNotEqual(number["suite_hash"], text["suite_hash"])


class MixedTables(InFolder):
    write, cases, error = Tables.write, Tables.cases, Tables.error

    def test_tables_and_written_cases_mix(self):
        save(CLEAN.encode(), "t.csv")
        written = {"id": "mine", "variables": {"text": "Hi"}, "expect": {"equals": "card"}}
        got = cases_of(save(own_suite(cases=[CASE, written, CASE])))
        names = ["row-1", "row-2", "mine", "table-2-row-1", "table-2-row-2"]
        self.assertEqual([case["id"] for case in got], names)
        slip = save(own_suite(cases=[CASE, written | {"tgas": []}]))
        self.assertIn("cases[1].tgas", self.cli(1, "check", slip).err)

    def test_a_column_says_which_rows_are_critical(self):
        rows = "".join(f"a;b;{word}\n" for word in ("VERDADEIRO", "Sim", "FALSO", "nao", ""))
        settings = {"simulator": "keywords", "gate": {"canary": 0}}  # only the critical cases
        suite = self.write(f"text;the_topic;must\n{rows}", {"critical": "{{must}}"}, **settings)
        self.assertEqual(
            self.evidence(2, "release", suite, "v1")["canary"]["cases"], ["row-1", "row-2"]
        )
        self.assertEqual(len(cases_of(suite)), 5)
        got = self.cases(f"text;the_topic;must\n{rows}", {"critical": "{{must}}", "sample": 1})
        self.assertEqual([case["id"] for case in got][:2], ["row-1", "row-2"])
        self.assertIn("row 2", self.error("text,the_topic,m\na,b,maybe", {"critical": "{{m}}"}))

    def test_a_json_array_is_a_table_and_its_slots_reach_into_cells(self):
        rows = json.dumps([{"text": "Hi", "want": {"any": ["a", 2]}}])
        [case] = self.cases(rows, {"file": "t.json", "expect": {"one_of": "{{want.any}}"}})
        self.assertEqual(case["expect"], {"one_of": ["a", 2]})

    def test_a_row_that_lacks_something_is_named(self):
        self.assertIn("row 3 has 2 cells", self.error("text,the_topic,note\na,b,c\na,b\n"))
        self.assertIn("row 2 has 4 cells", self.error("text,the_topic,note\na,1,5,\n"))
        null = self.error('{"text": null, "the_topic": "a"}', {"file": "t.jsonl"})
        self.assertIn("row 1, column text: null", null)
        self.assertIn("no header", self.error("Lost it,card\nSent it,loan\n"))


class BlankCells(InFolder):
    write, cases, error = Tables.write, Tables.cases, Tables.error

    def test_a_blank_cell_turns_its_check_off(self):
        for check, cell in [
            ({"never": ["{{v}}"]}, "pin"),
            ({"mentions": "{{v}}"}, '["a"]'),
            ({"equals": "{{v}}"}, '{"n": 5}'),
            ({"one_of": ["{{v}}"]}, "a"),
            ({"output": {"n": "{{v}}"}}, "5"),
            ({"judge": "{{v}}"}, "It is polite."),
            ({"calls_any_order": "{{v}}"}, "[]"),
        ]:
            written = {"expect": {"says": "card", **check}}
            off, on = self.cases(f"text\tv\na\t \nb\t{cell}\n", written, TYPED)
            self.assertEqual(off["expect"], {"says": "card"}, check)
            self.assertEqual(list(on["expect"]), ["says", *check])

    def test_the_other_items_of_a_list_stay_and_null_is_blank_too(self):
        written = {"file": "t.json", "expect": {"never": ["pin", "{{v}}"]}}
        got = self.cases(json.dumps([{"text": "a", "v": v} for v in (None, "key")]), written)
        self.assertEqual([case["expect"]["never"] for case in got], [["pin"], ["pin", "key"]])

    def test_what_is_inside_a_blank_cell_is_blank(self):
        written = {"expect": {"says": "card", "never": ["{{v.bad}}"]}}
        got = self.cases('text\tv\na\t\nb\t{"bad": "pin"}\n', written)
        self.assertEqual([case["expect"].get("never") for case in got], [None, ["pin"]])
        self.assertIn("blank in every row", self.error("text,v\na,\n", written))

    def test_the_summary_counts_what_was_skipped(self):
        written = {"expect": {"says": "card", "never": ["{{v}}"]}, "reply": {"text": "card"}}
        suite = self.write("text,v\na,\nb,\nc,pin\n", written)
        self.assertRegex(self.cli(0, "run", suite).out, "skipped.*2")
        self.cli(0, "verify", "--suite", suite)
        self.assertNotIn("skipped", self.cli(0, "run", self.write("text,v\nc,pin\n", written)).out)

    def test_a_blank_that_leaves_no_whole_check_is_an_error(self):
        both = {"says": "{{a}}", "never": ["{{b}}"]}
        for rows, expect, words in [
            ("q,x,y\nr,,\n", both, "row 3, column a, b: blank"),
            ("q,x,\nr,y,\n", both, "column b is blank in every row"),
            ("q,x,y\nr,x,\n", both | {"never": ["{{b}} days"]}, "row 3, column b: blank"),
        ]:
            self.assertIn(words, self.error(f"text,a,b\n{rows}", {"expect": expect}))


class ListsInCells(InFolder):
    write, cases, error = Tables.write, Tables.cases, Tables.error

    def test_a_cell_is_split_where_its_slot_stands_for_a_list(self):
        for key in ("never", "mentions", "one_of", "says"):
            for slot in ("{{v}}", ["{{v}}"]):
                written = {"split": ";", "expect": {key: slot, "equals": "{{v}}"}}
                [case] = self.cases("text,v\nq;r,a b; c;\n", written)
                self.assertEqual(case["expect"], {key: ["a b", "c"], "equals": "a b; c;"})
                self.assertEqual(case["variables"]["text"], "q;r")

    def test_a_json_list_is_not_split_but_texts_in_brackets_are(self):
        written = {"split": ";", "expect": {"never": "{{v}}"}}
        got = self.cases('text\tv\nq\t["a;b"]\nr\t[key]; [pin]\n', written)
        self.assertEqual([case["expect"]["never"] for case in got], [["a;b"], ["[key]", "[pin]"]])

    def test_with_split_a_json_list_or_a_number_is_still_read_as_one(self):
        for expect, cell, wanted in [
            ({"never": "{{v}}"}, "[41, 42]", ["41", "42"]),
            ({"one_of": ["{{v}}"]}, '["a", "b"]', ["a", "b"]),
            ({"one_of": "{{v}}"}, 5, [5]),
        ]:
            written = {"file": "t.json", "split": ";", "expect": expect}
            [case] = self.cases(json.dumps([{"text": "q", "v": cell}]), written)
            self.assertEqual(list(case["expect"].values()), [wanted])
        written = {"split": ";", "expect": {"never": "{{v}}"}}
        [case] = self.cases("text\tv\nq\t['a;b', 'c']\n", written)
        self.assertEqual(case["expect"], {"never": ["a;b", "c"]})

    def test_the_error_offers_split_and_then_a_listed_wrong_answer_fails(self):
        text = "text,v\nWhy?,It is flat; It is hollow\n"
        written = {"expect": {"never": "{{v}}"}, "reply": {"text": "It is hollow."}}
        self.assertIn('"split"', self.error(text, written))
        done = self.cli(2, "run", self.write(text, written | {"split": ";"}))
        self.assertIn("rubric:leak", done.out)

    def test_cells_that_mostly_look_like_lists_are_an_error_until_the_table_has_split(self):
        for mark in (";", "|", "\n"):
            text = f'text,v\nq,"a{mark}b"\nr,"c{mark}d"\ns,e\n'
            for key in ("never", "mentions", "one_of", "says"):
                written = {"expect": {key: ["{{v}}"]}}
                told = self.error(text, written)
                for words in ("column v", f'"split": {json.dumps(mark)}', '"split": false'):
                    self.assertIn(words, told)
                for split, wanted in [(mark, ["a", "b"]), (False, [f"a{mark}b"])]:
                    first = self.cases(text, written | {"split": split})[0]
                    self.assertEqual(first["expect"], {key: wanted})

    def test_a_mark_in_few_cells_or_where_no_list_is_wanted_needs_no_split(self):
        self.cases("text,v\nq,a; b\nr,c\ns,d;\n", {"expect": {"never": ["{{v}}"]}})
        [case] = self.cases("text,v\nq; r,a; b\n", {"expect": {"equals": "{{v}}"}})
        self.assertEqual(case["expect"], {"equals": "a; b"})

    def test_with_split_false_a_cell_in_brackets_is_one_text_and_true_is_an_error(self):
        written = {"split": False, "expect": {"never": "{{v}}"}}
        [case] = self.cases("text\tv\nq\t['a', 'b']\n", written)
        self.assertEqual(case["expect"], {"never": ["['a', 'b']"]})
        self.assertIn("split", self.error("text,v\nq,a\n", written | {"split": True}))

    def test_one_of_compares_a_json_tables_numbers_as_equals_does(self):
        for options in (["{{n}}", "none"], "{{all}}"):
            for said, code in [("18.0", 0), ("18.5", 2)]:
                written = {"file": "t.json", "expect": {"one_of": options}, "reply": {"text": said}}
                self.cli(
                    code, "run", self.write('[{"text": "?", "n": 18, "all": [1, 18]}]', written)
                )


class JsonInCells(InFolder):
    write, cases, error = Tables.write, Tables.cases, Tables.error

    def test_a_slot_reaches_into_a_cell_of_a_csv_file(self):
        spec = {"messages": [says("user", "{{order.items.1}}")]}
        text = 'order,n\n"{""items"": [""a"", ""b""], ""state"": ""sent""}",1\n'
        written = {"expect": {"equals": "{{order.state}}"}}
        self.assertEqual(self.cases(text, written, spec)[0]["expect"], {"equals": "sent"})
        shown = self.evidence(0, "check", "app/suite.json", "--show", "row-1")
        self.assertEqual(shown["messages"], [says("user", "b")])
        self.assertIn("row 3, column order.state", self.error(text + "{broken,2\n", written, spec))

    def test_the_arguments_of_calls_and_of_results_take_their_tools_types(self):
        tools = [{"name": "find", "parameters": {"properties": {"id": {"type": "integer"}}}}]
        call = {"name": "find", "arguments": {"id": "{{n}}"}}
        written = {
            "expect": {"calls_any_order": [call]},
            "results_for": [call | {"result": "staged"}],
        }
        suite = self.write("text,n\nq,7\n", written, {"max_steps": 1}, tools=tools)

        def model(request):
            return "Found." if request.steps else calls(("find", {"id": 7}))

        [row] = lab.run_suite(suite, model, keep_text=True)["evals"]["v1"]["rows"]
        self.assertEqual([each["result"] for each in of_kind("call", row)], ["staged"])
        [each] = expected_in(row)["calls_any_order"]
        self.assertEqual(each["arguments"], {"id": 7})
