"""`never` and `mentions` read a text as a person sees it."""

import json
import unittest

from tests.support import own_row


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
        for said in ("ZX-4472", "ZX, 4471", "ZX4471"):
            self.assertTrue(passes({"never": ["ZX-4471"]}, said), said)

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
            ("fix", "ﬁxed"),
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
