"""A large suite is checked, hashed and written as a small one is."""

import hashlib
import json
import random
from pathlib import Path

import context_system_lab as lab
from tests.support import InFolder, make_case, make_suite, own_case, own_spec, own_suite, save, says


def many_cases(count):
    return json.loads(json.dumps([make_case(id=f"c{number}") for number in range(count)]))


def objects_in(value):
    """Every object in a JSON value that is not empty, the outer ones first."""
    if isinstance(value, dict) and value:
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from objects_in(each)


class LargeSuites(InFolder):
    def test_a_slip_is_told_in_the_same_words_wherever_its_case_stands(self):
        odd = [None, True, 1, "", "x", [], [[]], {}, {"a": None}]
        rng, codes = random.Random(1), set()
        for at in [0, 249, 250, 299] * 10:
            cases = many_cases(300)
            parent = rng.choice(list(objects_in(cases[at])))
            key = rng.choice([*parent, "surplus"])
            parent[key] = rng.choice(odd)
            if rng.random() < 0.3:
                del parent[key]
            alone = self.cli((0, 1, 2), "check", save(make_suite(cases=[cases[at]])))
            among = self.cli(alone.code, "check", save(make_suite(cases=cases)))
            self.assertEqual(among.err, alone.err.replace("cases[0]", f"cases[{at}]"))
            codes.add(alone.code)
        self.assertEqual(codes, {0, 1, 2})

    def test_every_row_is_written_in_order_on_a_line_of_its_own(self):
        self.cli(0, "run", save(make_suite(cases=many_cases(501))), "--out", "o")
        text = Path("o/evidence.json").read_text("utf-8")
        lines = [line.strip(" ,") for line in text.splitlines() if '"case":' in line]
        rows = json.loads(text)["evals"]["v1"]["rows"]
        self.assertEqual([row["case"] for row in rows], [f"c{number}" for number in range(501)])
        self.assertEqual(list(map(json.loads, lines)), rows)

    def test_a_row_keeps_its_own_name_and_result_whatever_the_name_holds(self):
        said = {'a ""b""': "card", "ação": "cash", "back\\slash": "card", '{"case": 1}': "card"}
        cases = [
            own_case(name, variables={"text": name}, expect={"equals": "card"})
            | {"reply": {"text": text}}
            for name, text in said.items()
        ]
        specs = [own_spec(id="v1", messages=[says("user", "{{text}}")])]
        self.cli(2, "run", save({"id": "names", "specs": specs, "cases": cases}), "--out", "o")
        rows = json.loads(Path("o/evidence.json").read_text("utf-8"))["evals"]["v1"]["rows"]
        self.assertEqual(
            [(row["case"], row["passed"]) for row in rows],
            [(name, text == "card") for name, text in said.items()],
        )

    def test_the_suites_hash_is_that_of_its_plain_json_at_any_size(self):
        for count in 1, 250, 501:
            suite = make_suite(cases=many_cases(count), budget=99, scope={"cases": ["ação"]})
            got = self.evidence(0, "run", save(suite))["suite_hash"]
            del suite["specs"]
            text = json.dumps(suite, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
            self.assertEqual(got, hashlib.sha256(text.encode()).hexdigest())

    def test_each_case_is_shown_the_tools_of_its_own_role_and_tenant(self):
        tools = [{"name": "pay", "roles": ["lead"]}, {"name": "ship", "tenants": ["east"]}]
        people = [("lead", "east"), ("clerk", "east"), ("lead", "west"), ("clerk", "west")] * 2
        cases = [
            own_case(f"c{at}", actor={"role": role}, variables={"text": at, "tenant": tenant})
            for at, (role, tenant) in enumerate(people)
        ]
        shown = []

        def model(request):
            shown.append([tool["name"] for tool in request.tools])
            request.tools.clear()
            return "card"

        lab.run_suite(own_suite(cases=cases, tools=tools), model)
        self.assertEqual(shown, [["pay", "ship"], ["ship"], ["pay"], []] * 2)

    def test_rows_that_repeat_a_cell_still_expect_what_their_own_cells_say(self):
        rows = [("a", 1), ("a", True), ("b", 1), ("a", [1]), ("a", 1)]
        lines = "".join(f"{text},{json.dumps(more)}\n" for text, more in rows)
        save(f"text,more\n{lines}".encode(), "t.csv")
        save([{"text": text, "more": more} for text, more in rows], "t.json")
        for file in "t.csv", "t.json":
            for slots, wanted in [
                ("{{more}}", ["1", "true", "1", "[1]", "1"]),
                ("{{text}}{{more}}", ["a1", "atrue", "b1", "a[1]", "a1"]),
            ]:
                suite = own_suite(cases={"file": file, "expect": {"equals": slots}})
                run = lab.run_suite(save(suite), lambda request: "card", keep_text=True)
                expected = [row["transcript"][-1]["expected"] for row in run["evals"]["v1"]["rows"]]
                got = [each if isinstance(each, str) else json.dumps(each) for each in expected]
                self.assertEqual(got, wanted)

    def test_the_grid_puts_a_later_specs_failures_before_an_earlier_ones(self):
        specs = [
            own_spec(id=name, messages=[says("user", "{{" + name + "}}")]) for name in "abc"
        ]  # a spec fails the case that lacks its variable
        cases = [
            own_case(f"no-{gap}", variables=dict.fromkeys(set("abc") - {gap}, gap))
            | {"reply": {"text": "card"}}
            for gap in "xabc"
        ]
        self.cli(2, "run", save({"id": "grid", "specs": specs, "cases": cases}), "--out", "o")
        grid = Path("o/report.html").read_text("utf-8").partition(">Cases<")[2]
        self.assertRegex(grid, "(?s)>no-c<.*>no-b<.*>no-a<.*>no-x<")

    def test_nesting_is_refused_just_past_the_limit(self):
        for opening, closing in ["[", "]"], ['{"a":', "}"]:
            self.assertTrue(lab.parse_json(opening * 64 + "1" + closing * 64))
            with self.assertRaisesRegex(lab.LabError, "nested deeper than 64"):
                lab.parse_json(opening * 64 + "[]" + closing * 64)
