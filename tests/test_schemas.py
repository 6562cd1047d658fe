import json
import unittest

import context_system_lab as lab
from tests.support import InFolder, make_suite, own_case, own_row, own_suite, save

TEXT = {"type": "string"}
# As Pydantic 2 writes a model with a nested list, an enum and an optional field.
PYDANTIC = {
    "$defs": {
        "Line": {
            "properties": {"qty": {"exclusiveMinimum": 0, "title": "Qty", "type": "integer"}},
            "required": ["qty"],
            "title": "Line",
            "type": "object",
        }
    },
    "properties": {
        "items": {"items": {"$ref": "#/$defs/Line"}, "title": "Items", "type": "array"},
        "note": {
            "anyOf": [{"format": "date", "type": "string"}, {"type": "null"}],
            "default": None,
        },
    },
    "required": ["items"],
    "type": "object",
}
KEYWORDS = [  # a schema, values that fit, values that do not
    ({"type": "integer"}, [1, 1.0, 10**400], [1.5, True, "1", None]),
    ({"type": ["number", "null"]}, [1.5, None], [False, []]),
    ({"enum": [1, "é", [False]]}, [1.0, "é", [False]], [True, "e\u0301", [0]]),
    ({"const": {"a": [1]}}, [{"a": [1.0]}], [{"a": [True]}, {}]),
    ({"minLength": 2, "maxLength": 2}, ["💩💩", 7], ["a", "abc"]),
    ({"minItems": 1, "maxItems": 1}, [[0], "abc"], [[], [0, 0]]),
    ({"minimum": 1, "maximum": 2}, [1, 2, False], [0.9, 3]),
    ({"exclusiveMinimum": 1, "exclusiveMaximum": 2}, [1.5], [1, 2]),
    ({"pattern": "b+"}, ["abc", 1], ["ac"]),
    ({"items": False}, [[], {}], [[1]]),
    ({"items": {"enum": ["a"]}}, [["a"]], [["a", "b"]]),
    ({"required": ["a"]}, [{"a": None}, []], [{}]),
    ({"properties": {"a": True}, "additionalProperties": {"type": "null"}}, [{"a": 1}], [{"b": 1}]),
    ({"anyOf": [{"type": "null"}, {"minimum": 2}]}, [None, 2], [1]),
    ({"$defs": {"a/b c": {"type": "null"}}, "$ref": "#/$defs/a~1b%20c"}, [None], [1]),
    ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, [1, 2.5], [2, 1.5]),
    ({"oneOf": [{"const": 1}, {"const": 2}, {"const": 3}]}, [1, 3], [4]),
    ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, [1], [0, 3]),
    ({"not": {"type": "null"}}, [0], [None]),
    ({"prefixItems": [{"type": "null"}], "items": {"const": 1}}, [[], [None, 1]], [[1], [None, 2]]),
    ({"items": [{"type": "null"}], "additionalItems": False}, [[None]], [[1], [None, 2]]),
    ({"uniqueItems": True}, [[1, True], [[1], [2]]], [[1, 1.0], [{"a": 1}, {"a": 1}]]),
    ({"uniqueItems": False}, [[1, 1]], []),
    ({"multipleOf": 0.1}, [0.3, 2, 10**400], [0.35]),
    ({"propertyNames": {"maxLength": 1}}, [{"a": 1}, ["ab"]], [{"ab": 1}]),
    ({"minProperties": 1, "maxProperties": 1}, [{"a": 1}], [{}, {"a": 1, "b": 1}]),
    ({"definitions": {"n": {"type": "null"}}, "$ref": "#/definitions/n"}, [None], [1]),
    ({"items": {"$ref": "#/prefixItems/0"}, "prefixItems": [{"const": 1}]}, [[1, 1]], [[1, 2]]),
    ({"dependentSchemas": {"a": {"required": ["b"]}}}, [{}, {"a": 1, "b": 1}, "a"], [{"a": 1}]),
    (
        {"properties": {"ab": {"minimum": 1}}, "patternProperties": {"^a": {"maximum": 2}}},
        [{"ab": 1, "z": 9}],
        [{"ab": 3}, {"ab": 0}, {"ac": 3}],
    ),
    ({"additionalProperties": False, "patternProperties": {"^a": True}}, [{"a": 1}], [{"b": 1}]),
    ({"deprecated": True, "readOnly": True, "x-order": 1, "contentEncoding": "hex"}, [1], []),
    ({"type": "string", "minLength": 1}, ["a"], ["", 1]),
    ({"pattern": r"^\d{4}$"}, ["1842"], ["1842\n", "١٢٣٤"]),
    ({"pattern": r"^[\w-.]+\s.$"}, ["a-b.\xa0é"], ["é a", "a \r"]),
    ({"pattern": r"^[$.\s[]\$(?<n>\S)[^]$"}, ["$$a\n", "\xa0$aa", "[$aa"], ["a$aa", "$$\xa0a"]),
    ({"pattern": "(?m)^a$"}, ["a\nb"], ["b"]),
    ({"pattern": "(?s)a.b"}, ["a\nb"], ["ab"]),
    ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[[1]]]),
]


def closed(fields, *required, **more):
    """The schema of an object that may have these fields and no others."""
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return schema | {"additionalProperties": False} | more


def load(schema):
    """Have a suite loaded that holds any schema. One that cannot be enforced raises LabError."""
    lab.run_suite(own_suite(variable_schemas={"text": schema}), lambda request: "card")


def findings(value, schema):
    """What is found in a reply that gives this value, under a spec with this schema."""
    return own_row(json.dumps(value), {"schema": schema})["findings"]


def not_strict(schema):
    """The places for which a constrained spec with this schema is refused."""
    found = own_row("{}", {"schema": schema, "constrained": True})["findings"]
    return [each.split(":")[1] for each in found if each.startswith("schema_not_strict:")]


class Validator(unittest.TestCase):
    def test_each_keyword_alone_as_a_field_and_as_an_item(self):
        for schema, good, bad in KEYWORDS:
            load(schema)
            for value, off in [(v, False) for v in good] + [(v, True) for v in bad]:
                with self.subTest(schema=schema, value=value):
                    self.assertEqual(any(lab.Validator(schema).problems(value)), off)
                    field = lab.Validator({"properties": {"f": schema}}, schema)
                    self.assertEqual(any(field.problems({"f": value})), off)
                    item = lab.Validator({"items": schema}, schema)
                    self.assertEqual(any(item.problems([value])), off)

    def test_a_pydantic_schema_works_and_findings_name_the_path(self):
        self.assertEqual(findings({"items": [{"qty": 1}], "note": None}, PYDANTIC), [])
        found = findings({"items": [{"qty": 0}], "note": 3}, PYDANTIC)
        self.assertEqual(found, ["schema:items.0.qty", "schema:note"])

    def test_a_long_chain_of_definitions_is_read(self):
        links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1100)}
        links["d1"]["type"], links["d1100"] = "array", True
        schema = {"type": "object", "$defs": links, "properties": {"a": {"$ref": "#/$defs/d0"}}}
        load(schema)
        self.assertEqual(findings({"a": [[], 1]}, schema), ["schema:a.1"])

    def test_a_schema_that_cannot_be_enforced_is_refused(self):
        for schema, word in [
            ({"properties": {"a": {"oneOf": []}}}, "oneOf"),
            ({"check": "x"}, "check"),
            ({"contains": {}}, "cannot enforce"),
            ({"items": [{"type": "str"}]}, "items[0].type"),
            ({"patternProperties": {"(": True}}, "pattern"),
            ({"not": {"$ref": "#"}}, "itself"),
            ({"minLenght": 1}, '"minLength"'),
            ({"type": "str"}, '"string"'),
            ({"type": [["string"]]}, "type"),
            ({"pattern": "("}, "pattern"),
            ({"$ref": "#/$defs/Lin", "$defs": {"Line": {}}}, '"#/$defs/Line"'),
            ({"$ref": "https://schemas.example/a"}, "nowhere"),
            ({"$ref": "#/required", "required": []}, "nowhere"),
            ({"$ref": "#"}, "itself"),
            ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}}, "itself"),
        ]:
            with self.subTest(schema), self.assertRaises(lab.LabError) as raised:
                load(schema)
            self.assertIn(word, str(raised.exception))

    def test_the_root_may_be_a_reference_or_a_union(self):
        cat = closed({"pet": {"const": "cat"}}, "pet")
        for root in ({"$ref": "#/$defs/Cat"}, {"oneOf": [{"$ref": "#/$defs/Cat"}, False]}):
            schema = root | {"$defs": {"Cat": cat}}
            lab.prepare({"id": "v", "instructions": [], "schema": schema})
            self.assertEqual(findings({"pet": "cat"}, schema), [])
            self.assertEqual(len(findings({"pet": "dog"}, schema)), 1)

    def test_what_strict_mode_refuses(self):
        for field, is_strict in [
            ({"type": "array", "items": TEXT}, True),
            ({"anyOf": [TEXT, {"type": "null"}]}, True),
            ({"$ref": "#"}, True),
            ({"$ref": "#", "description": "A node."}, False),
            ({"type": "array"}, False),
            ({}, False),
            (True, False),
            ({"oneOf": [TEXT], "type": "string"}, False),
            ({"type": "object"}, False),
            ({"enum": [{}], "properties": {}}, False),
        ]:
            places = not_strict(closed({"f": field}, "f"))
            self.assertEqual(places, [] if is_strict else ["f"], field)
        open_ended = closed({}, additionalProperties=True)
        self.assertEqual(not_strict(open_ended), ["$"])
        self.assertEqual(not_strict({"anyOf": [closed({})]}), ["$"])
        self.assertEqual(not_strict(closed({}, anyOf=[TEXT])), ["$"])

    def test_the_shorthand_requires_every_field_and_allows_no_other(self):
        schema = {"type": "string", "sizes": "list[integer | null]"}
        self.assertEqual(findings({"type": "a", "sizes": [1, None]}, schema), [])
        found = findings({"sizes": ["1"], "more": 1}, schema)
        self.assertEqual(found, ["schema:more", "schema:sizes.0", "schema:type"])

    def test_a_reference_to_another_file_is_not_taken_for_a_local_one(self):
        schema = {"type": "object", "$defs": {"A": {}}, "items": {"$ref": "b.json#/$defs/A"}}
        with self.assertRaisesRegex(lab.LabError, "leads nowhere"):
            lab.prepare({"id": "v", "instructions": [], "schema": schema})

    def test_a_long_list_of_options_is_cut_in_a_message(self):
        for count, ending in [(30, ", 29"), (31, ", 29 and 1 more")]:
            [problem] = lab.Validator({"enum": list(range(count))}).problems(-1)
            self.assertTrue(str(problem).endswith(ending), problem)


class RecursiveSchemas(InFolder):
    def test_a_deep_value_of_a_recursive_union_is_validated(self):
        """To try each form anew at each level would take 4**25 steps, and the run would not end."""
        forms = [closed({"of": {"$ref": "#"}, "op": {"const": n}}) for n in range(4)]
        value = {}
        for _ in range(25):
            value = {"of": value, "op": 3}
        case = {"reply": {"text": json.dumps(value)}, "expect": {"output": {"op": 3}}}
        self.process(0, "run", save(make_suite({"schema": {"anyOf": forms}}, case)))

    def test_a_tree_with_over_100_items_at_each_level_is_validated(self):
        """A fault at the bottom must not make each level check those below it again."""
        schema = {"type": "object", "properties": {"of": {"type": "array", "items": {"$ref": "#"}}}}
        cases = []
        for name, value, expect in [
            ("sound", {}, {"matches": {"required": ["of"]}}),
            ("faulty", 7, {"findings": ["schema:" + ".".join(["of.101"] * 20)]}),
        ]:
            for _ in range(20):
                value = {"of": [{}] * 101 + [value]}
            cases.append(own_case(name, name, reply={"text": json.dumps(value)}, expect=expect))
        self.process(0, "run", save(own_suite({"schema": schema}, cases=cases)))
