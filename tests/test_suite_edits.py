"""An edit to the suite lowers no bar unseen: each case that passed is kept, broke or gone."""

import random
import re
from collections import Counter
from unittest import mock

import context_system_lab as lab
from tests.support import LEDGER, InFolder, own_case, own_suite, read, save, says

LOOSE = {"mentions": ["card"]}
STRICT = {"equals": "card"}
SHORT = "Sort."
LONG = "Sort each query of the bank into its one topic."


def model(request):
    """A request that has "wrong:3" or "chatty:3" in it gets such a reply to query 3."""
    said = str(lab.render_messages(request))
    number = re.search(r"Card (\d+)", said)[1]
    for word, text in [("wrong", "loan"), ("chatty", "a card, I think")]:
        if re.search(rf"{word}:{number}\b", said):
            return lab.Reply(text)
    return lab.Reply("card")


def marks(word, numbers):
    return "".join(f" {word}:{number}" for number in numbers)


def table(numbers, expect=LOOSE, **more):
    rows = "".join(f"Card {number}?,{'no' if number else 'yes'}\n" for number in numbers)
    return {"file": save(f"text,must\n{rows}".encode(), "t.csv"), "expect": expect, **more}


def case(number, expect=LOOSE, name=None, **more):
    return own_case(name or f"c{number}", f"Card {number}?", expect=expect, **more)


def with_document(text, count=10):
    save(text.encode(), "doc.txt")
    return table(range(count), variable_files={"doc": "doc.txt"})


class Edits(InFolder):
    def setUp(self):
        super().setUp()
        patch = mock.patch.dict(lab.SIMULATORS, keywords=model)
        patch.start()
        self.addCleanup(patch.stop)

    def release(self, code, prompt, cases, *flags, **gate):
        spec = {"messages": [says("system", prompt), says("user", "{{text}}")]}
        gate = {"pass_rate": 0.3, "canary": 0, **gate}
        save(own_suite(spec, cases=cases, simulator="keywords", gate=gate))
        self.out = self.cli(code, "release", "suite.json", "v1", "--out", "o", *flags).out
        self.got = read("o/evidence.json")
        return self.got["release"]

    def assert_verified(self, code):
        out = self.cli(code, "verify", "o/evidence.json", "--suite", "suite.json").out
        self.assertRegex(out, ": reproduced|computed the same")


class AStricterCheck(Edits):
    def test_it_hides_no_case_that_broke_though_the_active_spec_fails_it_too(self):
        self.release(0, SHORT + marks("chatty", range(4)), table(range(10)))
        got = self.release(2, SHORT + marks("wrong", range(4)), table(range(10), STRICT))
        self.assertEqual((got["broke"], got["gone"]), (["row-1", "row-2", "row-3", "row-4"], 0))
        self.assert_verified(2)

    def test_the_very_reply_of_the_active_spec_is_no_regression(self):
        self.release(0, SHORT + marks("chatty", range(4)), table(range(10)))
        got = self.release(0, LONG + marks("chatty", range(4)), table(range(10), STRICT))
        self.assertEqual((got["broke"], got["gone"]), ([], 0))
        self.assert_verified(0)

    def test_a_later_turn_is_known_by_what_it_sends_too(self):
        def cases(expect):
            return [case(0, follow_ups=[{"task": "And now?", "expect": expect}]), case(1)]

        self.release(0, SHORT, cases(LOOSE))
        self.assertEqual(self.release(0, LONG, cases(STRICT))["gone"], 0)


class CasesThatAreGone(Edits):
    def test_deleted_rows_are_stated_and_are_no_improvement(self):
        self.release(0, LONG, table(range(10), critical="{{must}}"))
        self.release(2, SHORT, table(range(3, 10), critical="{{must}}"))
        self.assertRegex(self.out, "critical[^\n]*gone: row-1.*--new-baseline")
        self.release(0, LONG, table(range(10)), "--new-baseline")
        got = self.release(0, SHORT + " wrong:0", table(range(3, 10)))
        self.assertLess(got["token_change"], 0)
        self.assertEqual((got["gone"], got["improvement"]), (3, False))
        self.assertRegex(self.out, r" gone[^\n]*\b3 cases")
        self.assertNotIn("an improvement", self.out)
        self.assert_verified(0)

    def test_a_case_that_never_passed_is_not_missed(self):
        self.release(0, LONG + " wrong:0", table(range(10)))
        got = self.release(0, SHORT, table(range(9, 0, -1)))
        self.assertEqual((got["gone"], got["improvement"]), (0, True))
        self.assertNotIn("gone", self.out)

    def test_a_case_that_lost_its_check_or_got_a_script_is_gone(self):
        rest = [case(1), case(2)]
        self.release(0, SHORT, [case(0), *rest])
        for edited in (case(0, lab.LOOK), case(0, reply={"text": "card"})):
            self.assertEqual(self.release(0, "wrong:0", [edited, *rest], "--dry-run")["gone"], 1)

    def test_with_another_shared_document_the_recorded_rate_must_be_reached(self):
        self.release(0, "{{doc}}", with_document("wrong:0"))
        self.assertEqual(self.release(2, "{{doc}}", with_document("wrong:0 wrong:1"))["gone"], 9)
        self.assertEqual(self.got["untested"], ["baseline"])
        self.assertRegex(self.out, "(?s)90% then.*only 80%.*do next.*--new-baseline")
        self.assert_verified(2)
        self.release(0, "{{doc}}", with_document("wrong:1"))

    def test_scripted_cases_do_not_lift_a_release_to_the_recorded_rate(self):
        def cases(doc):
            variables = [{"text": f"Card {n}?", "doc": doc} for n in range(5)]
            return [case(f"{doc} {each['text']}", variables=each) for each in variables]

        variables = [{"text": f"Card {n}?", "doc": "Any."} for n in range(10, 20)]
        scripted = [case(v["text"], variables=v, reply={"text": "card"}) for v in variables]
        self.release(0, "{{doc}}", cases("wrong:0"))
        self.release(2, "{{doc}}", cases("wrong:0 wrong:1") + scripted)
        self.assertEqual(self.got["untested"], ["baseline"])

    def test_the_rate_is_asked_for_only_if_more_than_half_are_gone(self):
        self.release(0, SHORT, table(range(10)))
        for code, first in [(0, 5), (2, 6)]:
            cases = [*map(case, range(first, 10)), case(99, {"equals": "loan"})]
            self.assertEqual(self.release(code, SHORT, cases, "--dry-run")["gone"], first)

    def test_a_row_at_the_top_of_a_sampled_table_is_accounted_for(self):
        def queries_in_the_run():
            return {each["variables"]["text"] for each in lab.load_suite("suite.json")["cases"]}

        self.release(0, SHORT, table(range(200), sample=20))
        before = queries_in_the_run()
        got = self.release(0, SHORT, table([999, *range(200)], sample=20))
        self.assertEqual(got["gone"], len(before - queries_in_the_run()))


class TwoCasesThatSendTheSame(Edits):
    def test_one_that_is_deleted_is_gone(self):
        lenient = case(0, {"mentions": ["card"]}, "lenient")
        self.release(0, LONG, [case(0, STRICT, "exact", critical=True), lenient, case(1)])
        got = self.release(2, "chatty:0", [lenient, case(1)])
        self.assertEqual((got["gone"], got["improvement"]), (1, False))
        self.assertRegex(self.out, "critical.*exact")

    def test_one_that_never_passed_is_no_regression(self):
        never = case(0, {"equals": "fee"}, "never")
        self.release(0, SHORT, [case(0), never, case(1)])
        got = self.release(0, "wrong:0", [case(0, {"equals": "loan"}), never, case(1)])
        self.assertEqual(got["broke"], [])


class EarlierLedgers(Edits):
    def forget(self, *keys):
        save(lab.without(read(LEDGER), "record", "tools", *keys), LEDGER)

    def test_one_with_the_digest_of_each_case_counts_those_that_are_gone(self):
        self.release(0, LONG + " chatty:0", table(range(10)))
        self.forget()
        got = self.release(0, SHORT, table(range(3, 10)), "--dry-run")
        self.assertEqual((got["gone"], got["improvement"]), (3, False))
        self.release(2, SHORT + " wrong:0", table(range(10), STRICT))
        self.assertEqual(self.got["untested"], ["baseline"])
        self.release(0, SHORT, table(range(10), STRICT))

    def test_copies_do_not_lower_the_rate_of_one_with_digests(self):
        def cases(text):
            save(text.encode(), "doc.txt")
            return table([*range(5)] * 2, variable_files={"doc": "doc.txt"})

        self.release(0, "{{doc}}", cases("Fine."))
        self.forget()
        self.release(2, "{{doc}}", cases("wrong:0"))

    def test_one_with_only_a_count_shows_that_rows_were_deleted(self):
        self.release(0, LONG, table(range(10)))
        self.forget("passes")
        got = self.release(0, "wrong:0", table(range(3, 10)))
        self.assertEqual((got["gone"], got["improvement"]), (3, False))

    def test_one_with_only_a_count_holds_the_candidate_to_it(self):
        self.release(0, "{{doc}}", with_document("Fine."))
        self.forget("passes")
        self.release(2, "{{doc}}", with_document("wrong:0"))
        self.assertIn("--new-baseline", self.out)
        self.release(0, "{{doc}}", with_document("Also fine."))


class AnyEdit(Edits):
    def test_each_case_that_passed_is_counted_once(self):
        seen = Counter()
        for seed in range(20):
            with self.subTest(seed=seed):
                seen.update(self.try_edits(random.Random(seed), "--ledger", f"{seed}.jsonl"))
        self.assertEqual(set(seen), {"kept", "broke", "gone", "excused"})

    def try_edits(self, draw, *flags):
        """Release, edit the suite and the prompt, and compare each outcome with the rule."""
        words = ["right", "right", "chatty", "wrong"]
        old, new = ([draw.choice(words) for _ in range(16)] for _ in range(2))
        old[0] = "right"
        old_prompt, new_prompt = (
            " ".join(f"{word}:{n}" for n, word in enumerate(each)) for each in (old, new)
        )
        gate = {"pass_rate": 0, "canary": 1, "max_regressions": draw.choice([0, 3, 99])}
        self.release(0, old_prompt, [case(n) for n in range(12)], *flags, **gate)

        today = draw.sample(range(16), draw.randint(4, 16))  # deleted, reordered and added
        strict = draw.sample(today, draw.randint(0, len(today)))
        names = {n: f"at-{place}" for place, n in enumerate(today)}
        cases = [case(n, STRICT if n in strict else LOOSE, names[n]) for n in today]
        got = self.release((0, 2), new_prompt, cases, *flags, **gate)

        def passes(replies, n):
            return replies[n] == "right" or (replies[n] == "chatty" and n not in strict)

        def outcome(n):
            if n not in today:
                return "gone"
            if passes(new, n):
                return "kept"
            return "excused" if n in strict and new[n] == old[n] else "broke"

        outcomes = {n: outcome(n) for n in range(12) if old[n] != "wrong"}
        broke = [n for n in outcomes if outcomes[n] == "broke"]
        broke += [n for n in today if n >= 12 and passes(old, n) and not passes(new, n)]
        gone = list(outcomes.values()).count("gone")
        self.assertCountEqual(got["broke"], [names[n] for n in broke])
        self.assertEqual(got["gone"], gone)
        self.assertFalse(got["improvement"] and (gone or broke))
        rate = sum(passes(new, n) for n in today) / len(today)
        too_low = 2 * gone > len(outcomes) and rate < len(outcomes) / 12
        self.assertEqual(
            self.got["approved"], len(broke) <= gate["max_regressions"] and not too_low
        )
        return outcomes.values()
