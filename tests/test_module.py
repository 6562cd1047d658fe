import ast
import doctest
import os
import re
import sys

import context_system_lab as lab
from tests.support import ROOT, SCRIPT, InFolder

SOURCE = SCRIPT.read_text("utf-8")
TREE = ast.parse(SOURCE)
BANNERS = list(re.finditer(r"^# =+\n# (\d+)\. (.+)\n# =+$", SOURCE, re.M))
STARTS = [SOURCE.count("\n", 0, banner.start()) for banner in BANNERS]


def section_of(node):
    return sum(start < node.lineno for start in STARTS)


def bound_in(node):
    """The names that a statement binds, at any depth."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            yield each.id
        elif isinstance(each, ast.arg):
            yield each.arg


class Module(InFolder):
    def test_the_docstring_lists_the_sections(self):
        listed = re.findall(r"^ +(\d+)\. (.+?)(?:  |$)", lab.__doc__, re.M)
        self.assertEqual(listed, [banner.groups() for banner in BANNERS])
        self.assertEqual([int(number) for number, _ in listed], list(range(1, len(listed) + 1)))

    def test_a_section_names_only_what_stands_above_it(self):
        home = {}
        for node in TREE.body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                self.assertNotIn(node.name, home)
                home[node.name] = section_of(node)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                targets = getattr(node, "targets", None) or [node.target]
                home |= {name: section_of(node) for each in targets for name in bound_in(each)}
        for node in TREE.body:
            used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            below = {n for n in used - set(bound_in(node)) if home.get(n, 0) > section_of(node)}
            self.assertEqual(below, set(), f"line {node.lineno}")

    def test_only_the_command_line_prints_and_no_gate_is_an_assert(self):
        for node in ast.walk(TREE):
            self.assertNotIsInstance(node, ast.Assert)
            if isinstance(node, ast.Name) and node.id in ("print", "sys"):
                self.assertEqual(section_of(node), len(BANNERS), f"line {node.lineno}")

    def test_it_needs_only_the_standard_library(self):
        modules = set(re.findall(r"^ *(?:import (\w+)|from (\w+)[\w.]* import )", SOURCE, re.M))
        self.assertLessEqual({a or b for a, b in modules}, sys.stdlib_module_names)

    def test_importing_does_nothing_and_the_course_lab_loads_no_network_code(self):
        code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import context_system_lab as lab"
        self.assertEqual((self.process(0, code, script="-c")[1:], os.listdir()), (("", ""), []))
        code += "; lab.main(['bad']); lab.main(['prove']); sys.exit('socket' in sys.modules)"
        self.process(0, code, script="-c", python=["-S"])

    def test_the_public_names_exist(self):
        self.assertEqual([name for name in lab.__all__ if not hasattr(lab, name)], [])

    def test_the_doctests(self):
        failed, attempted = doctest.testmod(lab)
        self.assertEqual(failed, 0)
        self.assertGreater(attempted, 15)
