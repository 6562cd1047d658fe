import itertools
import unittest
from datetime import datetime, timezone

import context_system_lab as lab


class Measures(unittest.TestCase):
    def test_tokens_do_not_depend_on_how_an_accent_is_spelled(self):
        self.assertEqual(
            [lab.toy_tokens(t) for t in ("ação!", "ac\u0327a\u0303o!", " ")],
            [["ação", "!"], ["ação", "!"], []],
        )

    def test_wilson_matches_the_textbook_interval(self):
        self.assertEqual(lab.wilson(5, 10), [0.236593, 0.763407])
        self.assertEqual(str(lab.wilson(0, 7)[0]), "0.0")
        self.assertLess(lab.wilson(72, 72)[0], 0.95)

    def test_no_data_is_null(self):
        self.assertEqual([lab.wilson(0, 0), lab.ratio(1, 0)], [None] * 2)

    def test_the_chance_to_draw_a_failure_equals_a_count_of_all_samples(self):
        samples = list(itertools.combinations(range(9), 3))
        drawn = sum(bool({0, 1} & set(sample)) for sample in samples)
        self.assertEqual(lab.chance_to_draw(9, 3, 2, 1), round(drawn / len(samples), 6))

    def test_each_form_of_a_time_gives_the_same_moment(self):
        midnight = datetime(2026, 3, 1, tzinfo=timezone.utc).timestamp()
        for rest in ("", "T00:00", " 00:00:00", "t00:00:00.000z", "T05:30+05:30"):
            self.assertEqual(lab.parse_time("2026-03-01" + rest), midnight, rest)

    def test_what_is_not_a_time_is_refused(self):
        for text in ("01/03/2026", "2026-02-30", "20260301", "2026-03-01T25:00", "2026-03-01\n"):
            self.assertRaises(ValueError, lab.parse_time, text)
