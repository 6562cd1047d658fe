import ast
import doctest
import re
import sys

import context_system_lab as lab
from tests.support import ROOT, SCRIPT, InFolder, own_case, own_suite

SOURCE = SCRIPT.read_text("utf-8")
TREE = ast.parse(SOURCE)
BANNERS = list(re.finditer(r"^# =+\n# (\d+)\. (.+)\n# =+$", SOURCE, re.M))
STARTS = [SOURCE.count("\n", 0, banner.start()) for banner in BANNERS]
PART_STARTS = [n for n, line in enumerate(SOURCE.split("\n")) if re.match(r"# Part [IV]+\. ", line)]


def section_of(node):
    return sum(start < node.lineno for start in STARTS)


def bound_in(node):
    """The names that a statement binds, at any depth."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            yield each.id
        elif isinstance(each, ast.arg):
            yield each.arg


def part_of(node):
    return sum(start < node.lineno for start in PART_STARTS)


HOME = {}  # each top-level name, with the statement that defines it
for statement in TREE.body:
    if hasattr(statement, "name"):
        HOME[statement.name] = statement
    elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
        for target in getattr(statement, "targets", None) or [statement.target]:
            HOME |= dict.fromkeys(bound_in(target), statement)


class Module(InFolder):
    def test_each_section_is_listed(self):
        listed = re.findall(r"^#? {2,}(\d+)\. (.{30}) \S", SOURCE, re.M)
        listed = [(number, title.strip()) for number, title in listed]
        self.assertEqual(listed, [banner.groups() for banner in BANNERS])
        self.assertEqual([int(number) for number, _ in listed], list(range(1, len(listed) + 1)))

    def test_the_machinery_names_only_the_course_shared_names_and_two_records(self):
        for node in TREE.body:
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            names -= {"Exchange", "Step"}  # a Request holds them
            homes = [HOME[name] for name in names - set(bound_in(node)) if name in HOME]
            parts = {part_of(home) for home in homes if section_of(home) not in (0, 1, 2, 4)}
            allowed = {3} if part_of(node) == 3 else parts
            self.assertLessEqual(parts, allowed, f"line {node.lineno}")

    def test_the_first_part_is_short_and_holds_what_the_course_names(self):
        self.assertLessEqual(PART_STARTS[1], 950)
        self.assertEqual(section_of(HOME["STUDENT"]), 3)
        named = lab.__all__[: lab.__all__.index("Caller")]
        self.assertEqual([name for name in named if part_of(HOME[name]) != 1], ["main"])

    def test_no_name_is_defined_twice_or_shadowed(self):
        defined = [node.name for node in TREE.body if hasattr(node, "name")]
        self.assertEqual(len(defined), len(set(defined)))
        for node in ast.walk(TREE):
            if isinstance(node, ast.FunctionDef):
                self.assertEqual(HOME.keys() & set(bound_in(node)), set(), node.name)

    def test_the_typed_shapes_are_those_of_the_format(self):
        for shape, fields in [
            (lab.Spec, lab.SPEC_FIELDS),
            (lab.Case, lab.CASE_FIELDS),
            (lab.Suite, lab.SUITE_FIELDS),
            (lab.ReleaseGate, lab.GATE_FIELDS),
            (lab.ContextPart, lab.PART_FIELDS),
        ]:
            loaded = set(fields) - {"schema_file", "tools_file", "variable_files"}
            self.assertEqual(set(shape.__annotations__) - {"skipped_checks"}, loaded)

    def test_the_typed_results_are_those_of_the_evidence(self):
        case = {"expect": {"judge": "It is so.", "check": "scored"}, "useful": {"equals": "x"}}
        verdict = '{"reason": "No.", "pass": false}'
        suite = own_suite(
            {"model": "m"}, cases=[own_case(name, **case) for name in "ab"], repeats=2
        )
        checks = {"scored": lambda output, case: {"pass": True, "scores": {"size": 1}}}
        run = lab.run_suite(suite, lambda _: verdict, keep_text=True, checks=checks)
        measured = self.evidence(0, "fragility", "--inputs", 1, "--repeats", 1)["constrained"]
        both = [run["evals"]["v1"], measured]
        derived = {"passed", "total", "pass_rate", "interval", "distinct"}
        self.assertEqual(
            {*both[0], *both[1], "shared_texts"}, {*lab.Graded.__annotations__, *derived}
        )
        rows = [both[0]["rows"][1], both[1]["rows"][0]]
        self.assertEqual({*rows[0], *rows[1], "causes"}, set(lab.Row.__annotations__))

    def test_only_the_last_part_prints_and_no_gate_is_an_assert(self):
        for node in ast.walk(TREE):
            self.assertNotIsInstance(node, ast.Assert)
            if isinstance(node, ast.Name) and node.id == "print":
                self.assertEqual(part_of(node), 5, f"line {node.lineno}")
            if isinstance(node, ast.Attribute) and node.attr in ("exit", "stdout", "stderr"):
                self.assertEqual(part_of(node), 5, f"line {node.lineno}")

    def test_it_needs_only_the_standard_library(self):
        modules = set(re.findall(r"^ *(?:import (\w+)|from (\w+)[\w.]* import )", SOURCE, re.M))
        self.assertLessEqual({a or b for a, b in modules}, sys.stdlib_module_names)

    def test_importing_does_nothing_and_the_course_lab_loads_only_what_it_needs(self):
        code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import context_system_lab as lab"
        code += "; import os; print(os.listdir()); print('imported', file=sys.stderr)"
        code += "; lab.main(['bad']); lab.main(['prove']); print(*sys.modules)"
        done = self.process(0, code, script="-c", python=["-S"])
        self.assertEqual([text.splitlines()[0] for text in done[1:]], ["[]", "imported"])
        loaded = done.out.splitlines()[-1].split()
        self.assertIn("json", loaded)
        self.assertEqual({"socket", "subprocess", "csv", "graphlib"} & set(loaded), set())

    def test_the_public_names_exist(self):
        self.assertEqual([name for name in lab.__all__ if not hasattr(lab, name)], [])

    def test_the_doctests(self):
        failed, attempted = doctest.testmod(lab)
        self.assertEqual(failed, 0)
        self.assertGreater(attempted, 15)
