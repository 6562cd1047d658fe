import unittest

import context_system_lab as lab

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
    ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[[1]]]),
]


class Validator(unittest.TestCase):
    def test_each_keyword_alone_as_a_field_and_as_an_item(self):
        for schema, good, bad in KEYWORDS:
            lab.require(schema, lab.SCHEMA, "schema")
            for value, off in [(v, False) for v in good] + [(v, True) for v in bad]:
                with self.subTest(schema=schema, value=value):
                    self.assertEqual(any(lab.Validator(schema).problems(value)), off)
                    field = lab.Validator({"properties": {"f": schema}}, schema)
                    self.assertEqual(any(field.problems({"f": value})), off)
                    item = lab.Validator({"items": schema}, schema)
                    self.assertEqual(any(item.problems([value])), off)

    def test_a_pydantic_schema_works_and_findings_name_the_path(self):
        lab.require(PYDANTIC, lab.SPEC_FIELDS["schema"], "schema")
        self.assertEqual(lab.validate_output({"items": [{"qty": 1}], "note": None}, PYDANTIC), [])
        found = lab.validate_output({"items": [{"qty": 0}], "note": 3}, PYDANTIC)
        self.assertEqual(found, ["schema:items.0.qty", "schema:note"])

    def test_a_long_chain_of_definitions_is_read(self):
        links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)}
        links["d1"]["type"], links["d2000"] = "array", True
        schema = {"type": "object", "$defs": links, "properties": {"a": {"$ref": "#/$defs/d0"}}}
        lab.require(schema, lab.SCHEMA, "schema")
        self.assertEqual(lab.validate_output({"a": [[], 1]}, schema), ["schema:a.1"])

    def test_a_schema_that_cannot_be_enforced_is_refused(self):
        for schema, word in [
            ({"properties": {"a": {"oneOf": []}}}, "oneOf"),
            ({"check": "x"}, "check"),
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
                lab.require(schema, lab.SCHEMA, "schema")
            self.assertIn(word, str(raised.exception))

    def test_the_shorthand_requires_every_field_and_allows_no_other(self):
        schema = {"type": "string", "sizes": "list[integer | null]"}
        self.assertEqual(lab.validate_output({"type": "a", "sizes": [1, None]}, schema), [])
        found = lab.validate_output({"sizes": ["1"], "more": 1}, schema)
        self.assertEqual(found, ["schema:more", "schema:sizes.0", "schema:type"])
