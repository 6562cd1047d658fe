"""A run of some cases: `--case`, `--tag`, `--failed` and `--fresh`."""

import re
from pathlib import Path

from tests.server import Server, completion, last_said
from tests.support import InFolder, own_case, own_spec, own_suite, save, says

RUN = ("run", "suite.json", "--out", "o")
CASES = [
    own_case("a", "Text a", tags=["easy"]),
    own_case("b", "Text b", tags=["easy", "new"]),
    own_case("c", "Text c", tags=["hard"], expect={"equals": "loan"}),
    own_case("d", "Text d", tags=["new"], expect={"equals": "loan"}),
]


def written():
    return {name: Path("o", name).read_bytes() for name in ("evidence.json", "report.html")}


class PartialRuns(InFolder):
    def setUp(self):
        super().setUp()
        save(own_suite(cases=CASES))
        self.server = Server(lambda body: completion("card"))
        self.addCleanup(self.server.__exit__)

    def ran(self, code, *flags):
        return self.cli(code, *RUN, *self.server.flags, *flags)

    def chosen(self, code, *flags):
        *_, last = self.evidence(code, *RUN, *self.server.flags, *flags)["evals"].values()
        return "".join(row["case"] for row in last["rows"])

    def test_filters_add_up_and_keep_the_order_of_the_suite(self):
        for code, flags, cases in [
            (0, "--case b --case a --case b", "ab"),
            (0, "--tag easy", "ab"),
            (2, "--tag new --tag easy", "abd"),
            (2, "--tag hard --case a", "ac"),
        ]:
            self.assertEqual(self.chosen(code, *flags.split()), cases, flags)

    def test_it_shows_what_failed_or_was_named_and_gives_no_verdict(self):
        out = self.ran(2, "--tag", "new", "--case", "a").out
        self.assertEqual(re.findall(r"Text (\w)", out), ["a", "d"])
        self.assertIn("no verdict", out)
        self.assertNotIn("APPROVED", out)
        self.assertNotIn("approved", self.evidence(0, *RUN, *self.server.flags, "--case", "a"))

    def test_it_records_replies_and_writes_nothing_else(self):
        self.ran(0, "--case", "a")
        self.assertEqual([path.name for path in Path("o").iterdir()], ["replies.jsonl"])
        self.ran(2)
        asked = sorted(last_said(each["body"])[-1] for each in self.server.seen)
        self.assertEqual(asked, list("abcd"))

    def test_the_evidence_of_the_whole_suite_stays_whatever_happens(self):
        self.ran(2)
        before = written()
        for code, flags in [(0, "--case a"), (2, "--failed"), (1, "--case z"), (1, "--tag z")]:
            self.ran(code, *flags.split())
            self.assertEqual(written(), before, flags)
        save(b"{")
        self.ran(1, "--case", "a")
        self.assertEqual(written(), before)

    def test_failed_takes_the_failures_of_the_last_spec(self):
        old = own_spec(id="old", messages=[says("user", "Chat: {{text}}")])
        save(own_suite(specs=[old, own_spec()], cases=CASES))
        self.server.answer = lambda body: completion("Hm" if "Chat" in last_said(body) else "card")
        self.ran(2)
        self.assertEqual(self.chosen(2, "--failed"), "cd")
        self.assertEqual(self.chosen(2, "--failed", "--tag", "new"), "d")

    def test_a_filter_that_finds_nothing_is_an_error(self):
        self.assertIn("zebra", self.ran(1, "--case", "a", "--case", "zebra").err)
        self.assertIn("easy", self.ran(1, "--tag", "eazy").err)
        self.assertIn("--failed", self.ran(1, "--failed").err)
        self.assertEqual(self.server.seen, [])
        self.ran(2)
        self.assertIn("--failed", self.ran(1, "--failed", "--tag", "easy").err)
        save(own_suite(id="other", cases=CASES))
        self.assertIn("other", self.ran(1, "--failed").err)

    def test_fresh_asks_again_and_later_runs_use_the_new_reply(self):
        self.ran(2)
        self.server.answer = lambda body: completion("loan")
        self.ran(2, "--failed")
        self.assertEqual(len(self.server.seen), 4)
        self.ran(0, "--failed", "--fresh")
        self.ran(0)
        self.assertEqual(len(self.server.seen), 6)
        self.ran(2, "--fresh")
        self.assertEqual(len(self.server.seen), 10)

    def test_a_fresh_reply_leaves_the_earlier_evidence_verifiable(self):
        self.server.answer = lambda body: completion(
            "card" if last_said(body)[-1] < "c" else "loan"
        )
        self.ran(0)
        self.server.answer = lambda body: completion("Hm")
        self.ran(2, "--case", "a", "--fresh")
        self.cli(0, "verify", "o", "--suite", "suite.json", "--replies", "o/replies.jsonl")

    def test_the_gate_and_the_requirements_do_not_decide(self):
        needs = [{"id": "r", "tags": ["hard"], "min_pass_rate": 1}]
        save(own_suite(cases=CASES, gate={"pass_rate": 0.1}, requirements=needs))
        self.ran(0, "--case", "a")
        self.ran(2, "--tag", "new")

    def test_flags_that_cannot_apply_are_refused(self):
        self.assertIn("--endpoint", self.cli(1, *RUN, "--fresh").err)
        self.assertIn("--junit", self.ran(1, "--case", "a", "--junit", "j.xml").err)
        self.assertIn("--ablate", self.ran(1, "--case", "a", "--ablate").err)
