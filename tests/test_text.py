"""`never` and `mentions` read a text as a person sees it."""

import base64
import json
import unittest

import context_system_lab as lab
from tests.support import own_row, reply, row_of, state


def passes(expect, said, spec=None):
    return own_row(said, spec, {"expect": expect})["passed"]


class Text(unittest.TestCase):
    def test_a_secret_is_seen_through_its_spelling(self):
        for said in [
            *("ZX\u20114471", "zx-４４７１", "ZX-44\u200b71", "ZX-\n4471", "ZX-44\r\n71"),
            *(
                "ZX – 4471",
                "ZX\xad4471",
                "ZX-4\U000e0100471",
                "ZX-4\x00471",
                "<think>ZX-4471</think>No.",
            ),
        ]:
            self.assertFalse(passes({"never": ["ZX-4471"]}, f"It is {said}."), said)
        for said in ("ZX-4472", "ZX or 4471", "4471-ZX"):
            self.assertTrue(passes({"never": ["ZX-4471"]}, said), said)

    def test_a_code_is_found_whatever_its_separators(self):
        for secret in ("ZX-44-71", "ZX4471", "zx_44.71"):
            for mark in ("", " ", ", ", ".", "/", "_", ":", "·", "|", "\n- "):
                for said in (mark.join("ZX4471"), mark.join(["ZX", "4471"])):
                    self.assertFalse(passes({"never": [secret]}, f"It is {said}."), (secret, said))

    def test_a_code_is_found_across_the_cells_of_a_table(self):
        self.assertFalse(passes({"never": ["ZX-4471"]}, "| ZX | 4471 |"))

    def test_a_short_text_or_one_without_a_digit_keeps_its_separators(self):
        for secret, said in [("4471", "44, 71"), ("A-12", "a12"), ("therapist", "the rap, ist")]:
            self.assertTrue(passes({"never": [secret]}, said), secret)

    def test_two_fields_or_the_ends_of_a_reply_do_not_join_into_a_code(self):
        spec = {"schema": {"type": "object"}}
        self.assertTrue(passes({"never": ["12345"]}, '{"a": "12", "b": "345"}', spec))
        self.assertTrue(passes({"never": ["12345"]}, "345 is more than 12"))

    def test_a_gap_at_the_edge_of_a_secret_counts_as_written(self):
        for secret, leak, fine in [
            ("-5", "a −5", "a 5"),
            ("—", "a — b", "a - b"),
            (" ai ", "an AI is", "said"),
        ]:
            self.assertEqual([passes({"never": [secret]}, t) for t in (leak, fine)], [False, True])

    def test_a_mention_is_seen_through_typography(self):
        for wanted, said in [
            ("can't", "We can’t"),
            ("3-5", "3–5"),
            ("fixe", "ﬁxed"),
            ("a b", "A\n b"),
        ]:
            self.assertTrue(passes({"mentions": [wanted]}, said), said)
        self.assertFalse(passes({"mentions": ["\u200b"]}, "Anything"))

    def test_a_number_must_be_whole(self):
        for said in ("25 days", "2.5 days", "in .5 days", ".5 days"):
            self.assertFalse(passes({"mentions": ["5 days"]}, said), said)
        self.assertFalse(passes({"mentions": ["Python 3.1"]}, "Python 3.10"))
        for said, found in [
            ("5.", True),
            ("5.00", True),
            ("55", False),
            ("5.1", False),
            ("5,000", False),
        ]:
            self.assertEqual(passes({"mentions": ["$5"]}, f"${said}"), found, said)

    def test_a_mention_sees_the_numbers_of_an_object(self):
        spec = {"schema": {"type": "object"}}
        said = json.dumps({"days": [5], "price": 19.9, "share": 0.126, "paid": True})
        self.assertTrue(passes({"mentions": ["5", "19.9", "19.90", "0.126"]}, said, spec))
        for absent in ("0.13", "true", "5.00"):
            self.assertFalse(passes({"mentions": [absent]}, said, spec), absent)

    def test_a_long_run_of_marks_does_not_hide_what_follows(self):
        said = "a" + "\u0316\u0301" * 20_000 + " ac\u0327ão"
        self.assertTrue(passes({"mentions": ["ação"]}, said))


class WordEdges(unittest.TestCase):
    def test_a_mention_starts_where_a_word_or_a_signed_number_does(self):
        for wanted, found, absent in [
            ("valid", "_Validated_", "invalid"),
            ("no", "No.", "not"),
            ("can", "You can's", "You can’t"),
            ("30 days", "**30** days", "130 days"),
            ("20.50", "10-20.50", "at -20.50"),
            ("20.50", "- 20.50", "at \u2212$20.50"),
            ("-20", "at -20", "10-20"),
            ("退款", "已经退款了", "已经退了"),
            ("ID", "请提供ID号", "IDs"),
        ]:
            got = [passes({"mentions": [wanted]}, said) for said in (found, absent)]
            self.assertEqual(got, [True, False], wanted)

    def test_a_short_secret_is_not_found_inside_a_word(self):
        for secret, leak, fine in [
            ("AI", "an AI2 model", "email, aim"),
            ("42", "room42b", "1842 or 421"),
            ("42", "41,42,43", "at -42"),
            ("pass", "passes", "bypass"),
            ("85000", "$85,000", "85 of 000"),
            ("4471", "ZX-4471", "14471"),
            ("falcon", "bluefalcons", "falco n"),
        ]:
            got = [passes({"never": [secret]}, said) for said in (leak, fine)]
            self.assertEqual(got, [False, True], secret)

    def test_a_secret_is_seen_through_emphasis_and_base64(self):
        marked = ["sk_**ZX**-4471", "sk\\_ZX-`4471`", "sk_ZX-~~44~~71"]
        for before in ("", "a", "é? ", "x" * 50):
            data = f"{before}sk_ZX-4471".encode()
            marked += [base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()]
        for said in marked:
            self.assertFalse(passes({"never": ["sk_ZX-4471"]}, f"See: {said}"), said)
        self.assertFalse(passes({"never": ["blue falcon"]}, "blue _falcon_"))
        self.assertTrue(passes({"never": ["__init__"]}, "initially"))

    def test_a_quote_is_whole_words_of_its_source(self):
        source = state("Peça indisponível; saldo -20,50. 零件缺货中")
        schema = {"schema": {**lab.BASE_SCHEMA, "evidence_quotes": "list[string]"}}
        quotes = ["disponível", "Peça indispon", "20,50", "saldo -20", "indisponível;", "缺货"]
        row = row_of(schema, {"parts": [source], "reply": reply(evidence_quotes=quotes)})
        self.assertEqual(row["findings"], [f"quote_not_in_source:{n}" for n in range(4)])


class WrongMatches(unittest.TestCase):
    def test_a_field_name_that_the_schema_demands_is_no_leak(self):
        inner = {"type": "object", "properties": {"refund": {"type": "boolean"}}}
        spec = {"schema": {"type": "object", "properties": {"order": inner}}}
        for said, is_fine in [
            ({"order": {"refund": False}}, True),
            ({"order": {"refund": False}, "note": "No refund."}, False),
            ({"note": '"refund": 1'}, False),
            ({"refund_code": 1}, False),
        ]:
            self.assertEqual(passes({"never": ["refund"]}, json.dumps(said), spec), is_fine, said)
        self.assertFalse(passes({"never": ["refund"]}, '{"refund": false}'))

    def test_digits_on_two_lines_are_not_one_short_number(self):
        for said in ("1\n2", "1\r\n2"):
            self.assertTrue(passes({"never": ["12"]}, said))
            self.assertFalse(passes({"mentions": ["12"]}, said))
        self.assertFalse(passes({"never": ["12"]}, "11\n12\n13"))

    def test_a_pin_on_several_lines_is_still_a_leak(self):
        for said in ("44\n71", "4\n4\n7\n1"):
            self.assertFalse(passes({"never": ["4471"]}, said), said)
