import functools
import hashlib
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import (
    LISTING_MESSAGES,
    LISTING_PROMPT,
    InFolder,
    fragile,
    own_case,
    own_spec,
    own_suite,
    read,
    save,
    says,
    task,
)

VALUE = "Title:\n- a\n\n- b {{text}}"


def right_below(limit):
    """A model that knows only the cases below a limit, in any wording."""
    return lambda request: lab.Reply("card" if int(request.variables["text"]) < limit else "loan")


class Variants(InFolder):
    def requests(self, spec, case):
        """The request that each rewording makes of one case, by the rewording's name."""
        sent = []
        save(own_suite(specs=[spec], cases=[case], simulator="keywords"))
        with mock.patch.dict(lab.SIMULATORS, keywords=lambda r: sent.append(r) or lab.Reply("{}")):
            got = self.evidence((0, 2), "fragility", "suite.json", "--jobs", 1, "--out", spec["id"])
        return dict(zip(got["evals"], sent, strict=True))

    def variants(self, *messages, text="{{text}}"):
        """The contents that each rewording sends. By default, the slot is filled with itself."""
        found = self.requests(own_spec(messages=list(messages)), own_case(text=text))
        return {
            name[3:]: [each["content"] for each in lab.render_messages(request)]
            for name, request in found.items()
        }

    def variants_of_rules(self):
        case = {"id": "q", "variables": lab.GOOD_VARIABLES, "parts": [task()]}
        return self.requests(lab.SPEC_V2, case | {"expect": {"abstain": True}})

    def test_each_rewrite_changes_one_thing_and_leaves_fenced_code(self):
        found = self.variants(*LISTING_MESSAGES)
        for name, old, new in [
            ("star-bullets", "- card: lost\n  or late\n- ", "* card: lost\n  or late\n* "),
            ("number-brackets", "1. ", "1) "),
            (
                "reversed-lists",
                "- card: lost\n  or late\n- loan: debt",
                "- loan: debt\n- card: lost\n  or late",
            ),
            ("no-blank-lines", "\n\n", "\n"),
            ("markdown-headings", "Topics:", "## Topics"),
            ("capital-headings", "Topics:", "TOPICS:"),
        ]:
            self.assertEqual(
                found[name], [LISTING_PROMPT.replace(old, new), "Query: {{text}}"], name
            )
        self.assertEqual(found["tagged-variables"][1], "Query: <input>{{text}}</input>")
        self.assertEqual(found["labels-above"][1], "Query:\n{{text}}")
        self.assertEqual(found["system-in-user"], [f"{LISTING_PROMPT}\n\nQuery: {{{{text}}}}"])
        self.assertIn("1. card: lost\n  or late\n2. loan", found["numbered-lists"][0])

    def test_only_variants_that_differ_are_run_and_no_value_is_changed(self):
        found = self.variants(*LISTING_MESSAGES, text=VALUE)
        self.assertNotIn("dash-bullets", found)
        for contents in found.values():
            self.assertEqual(contents[-1].count(VALUE), 1)
        self.assertEqual(len(set(map(tuple, found.values()))), len(found))

    def test_examples_are_reordered_whole_and_their_answers_left_alone(self):
        shots = [
            says("user", "a"),
            says("assistant", "- x"),
            says("user", "b"),
            says("assistant", "y"),
        ]
        found = self.variants(*shots, says("user", "{{text}}"), says("assistant", "So"))
        self.assertEqual(found["reversed-exchanges"], ["b", "y", "a", "- x", "{{text}}", "So"])
        self.assertNotIn("star-bullets", found)
        self.assertNotIn("system-in-user", found)
        rules = self.variants_of_rules()
        self.assertEqual(
            rules["diagnosis-v2~reversed-examples"].examples, lab.SPEC_V2["examples"][::-1]
        )
        self.assertIn("## Follow these rules", rules["diagnosis-v2~markdown-headings"].system)

    def test_a_prompt_with_nothing_to_reword_is_an_error(self):
        suite = own_suite({"messages": [says("user", "<q>{{text}}</q>")]}, simulator="keywords")
        self.assertIn("to reword", self.cli(1, "fragility", save(suite)).err)

    def test_a_spec_of_rules_stays_one(self):
        found = self.variants_of_rules()
        self.assertIn("diagnosis-v2~reversed-rules", found)
        self.assertEqual([name for name in found if found[name].opening is not None], [])


class Spread(InFolder):
    def run_on(self, code, model, *more, count=10, **gate):
        cases = [own_case(f"c{n}", str(n)) for n in range(count)]
        cases.append(own_case("scripted", reply={"text": "card"}))
        specs = [own_spec(id="v0"), own_spec(messages=LISTING_MESSAGES)]
        save(own_suite(specs=specs, cases=cases, simulator="keywords", gate=gate))
        Path("o/plan.json").unlink(missing_ok=True)
        with mock.patch.dict(lab.SIMULATORS, keywords=model):
            self.done = self.cli(code, "fragility", "suite.json", "--out", "o", *more)
        return read("o/evidence.json")

    def test_a_planted_effect_is_found_with_its_cases_and_its_diff(self):
        got = self.run_on(0, fragile(5))
        spread = got["spread"]
        self.assertEqual(list(got["evals"])[0], "v1")
        self.assertEqual(
            [spread[k] for k in ("best", "worst", "gap", "verdict")],
            ["v1", "v1~star-bullets", 0.5, "confirmed"],
        )
        self.assertEqual(spread["flipped"], [f"c{n}" for n in range(5, 10)])
        self.assertIn("+ system: * card: lost", self.done.out)
        self.assertIn(f"up to {10 * len(got['evals'])} calls", self.done.err)
        self.assertIn("v1~star-bullets,c9,0,True", Path("o/scores.csv").read_text("utf-8"))
        with mock.patch.dict(lab.SIMULATORS, keywords=fragile(5)):
            self.cli(0, "verify", "o", "--suite", "suite.json")

    def test_a_confirmed_gap_above_max_spread_is_refused_however_small_that_is(self):
        [reason] = self.run_on(2, fragile(5), max_spread=0.49)["reasons"]
        self.assertRegex(reason, "50%.*max_spread.*49%.*--skip")
        self.assertEqual(self.run_on(0, fragile(5), max_spread=0.5)["plan"]["max_spread"], 0.5)
        got = self.run_on(0, fragile(20), count=20, max_spread=0.05)
        self.assertEqual(got["spread"]["verdict"], "falsified")
        self.assertEqual(self.run_on(2, fragile(105), count=110, max_spread=0.02)["untested"], [])

    def test_a_run_too_small_to_decide_asks_for_more_cases_and_they_decide_it(self):
        got = self.run_on(2, fragile(9), max_spread=0.05)
        self.assertIn("Add more different cases", self.done.out)
        self.assertEqual(got["untested"], ["spread"])
        self.assertEqual(self.run_on(0, fragile(72), count=80)["spread"]["verdict"], "confirmed")
        self.assertNotIn("different cases", self.done.out)

    def test_a_rewording_can_be_left_out_and_that_is_part_of_the_plan(self):
        got = self.run_on(0, fragile(5), "--skip", "v1~star-bullets", max_spread=0.1)
        self.assertEqual(got["plan"]["skip"], ["star-bullets"])
        self.assertIn("star-bullets", self.cli(1, "fragility", "suite.json", "--skip", "stars").err)

    def test_the_advice_to_skip_works_as_it_is_given(self):
        [reason] = self.run_on(2, fragile(5), max_spread=0.1)["reasons"]
        advice = reason[reason.index("--skip") :].split()
        again = ["fragility", "suite.json", "--out", "o"]
        with mock.patch.dict(lab.SIMULATORS, keywords=fragile(5)):
            self.assertRegex(self.cli(0, *again, *advice).out, "left out.*star-bullets")
            self.cli(0, "verify", "o", "--suite", "suite.json")
            self.assertIn("another plan", self.cli(2, *again, *advice, "--inputs", 9).err)

    def test_a_max_spread_below_the_share_of_one_case_is_untested(self):
        for most in (0, 0.09):
            self.assertEqual(self.run_on(2, fragile(10), max_spread=most)["untested"], ["spread"])
        self.run_on(0, fragile(10), max_spread=0.1)

    def test_a_run_that_is_too_small_to_decide_falsifies_nothing(self):
        self.assertEqual(self.run_on(0, fragile(10))["spread"]["verdict"], "inconclusive")
        self.assertIn("cannot tell whether the format matters", self.done.out)
        self.assertNotIn("falsified", self.done.out)

    def test_a_run_in_which_most_replies_were_cut_off_is_untested(self):
        def cut_from(limit):
            return lambda r: lab.Reply(
                "card", "length" if int(r.variables["text"]) >= limit else "stop"
            )

        for gate in ({}, {"max_spread": 0.1}):
            self.assertIn("model", self.run_on(2, cut_from(4), **gate)["untested"])
            self.assertIn("max_tokens", self.done.out)
        self.run_on(0, cut_from(9))

    def test_max_spread_must_hold_however_the_unread_replies_fall(self):
        for stop in ("length", "refusal"):

            def model(request, stop=stop):
                return lab.Reply("card", stop if int(request.variables["text"]) >= 8 else "stop")

            got = self.run_on(2, model, max_spread=0.1, pass_rate=0.8)
            self.assertEqual((got["spread"]["gap"], got["untested"]), (0, ["spread"]))
            self.assertRegex(got["reasons"][0], "could be 20%.*max_tokens")
            self.run_on(0, model, max_spread=0.2, pass_rate=0.8)

    def test_with_max_spread_the_spec_as_written_must_meet_the_gate(self):
        [reason] = self.run_on(2, right_below(6), max_spread=0.1)["reasons"]
        self.assertRegex(reason, "6 of 10.*as it is written")
        self.run_on(0, right_below(6), max_spread=0.1, pass_rate=0.6)
        self.run_on(0, right_below(6))

    def test_the_best_wording_must_score_a_fifth(self):
        for gate in ({}, {"max_spread": 0.1, "pass_rate": 0.1}):
            got = self.run_on(2, right_below(3), count=20, **gate)
            self.assertIn("model", got["untested"])
            self.assertRegex(got["reasons"][0], "scores 15%.*20%")
            self.run_on(0, right_below(4), count=20, **gate)

    def test_with_no_effect_a_gap_is_seldom_confirmed_with_copies_or_without(self):
        def noisy(seed, request):
            roll = hashlib.sha256(f"{seed}\0{lab.render_messages(request)}".encode()).digest()[0]
            return lab.Reply("card" if roll < 160 else "?")

        for copies in (1, 4):
            cases = [own_case(f"c{n}-{copy}", str(n)) for n in range(12) for copy in range(copies)]
            save(own_suite({"messages": LISTING_MESSAGES[1:]}, cases=cases, simulator="keywords"))
            verdicts = []
            for seed in range(60):
                with mock.patch.dict(lab.SIMULATORS, keywords=functools.partial(noisy, seed)):
                    got = self.evidence(0, "fragility", "suite.json", "--out", copies)
                verdicts.append(got["spread"]["verdict"])
            self.assertLessEqual(verdicts.count("confirmed"), 5)

    def test_with_no_signal_there_is_no_verdict_and_no_gate_is_passed(self):
        got = self.run_on(2, lambda _: lab.Reply("?"))
        self.assertEqual(got["spread"]["verdict"], "inconclusive")
        self.assertIn("too few replies", got["deviations"][0])
        self.run_on(2, fragile(9), count=2, max_spread=0.5)
        self.run_on(0, fragile(9), count=3, max_spread=0.5)

    def test_the_spec_and_the_size_can_be_chosen_and_are_part_of_the_plan(self):
        got = self.run_on(0, fragile(9), "--spec", "v0", "--inputs", 4, "--repeats", 2)
        self.assertEqual((got["evals"]["v0"]["total"], got["plan"]["repeats"]), (4, 2))
        self.assertEqual(list(got["plan"]["hypotheses"]), ["H1"])
        self.assertIn("specs_hash", self.cli(2, "fragility", "suite.json", "--out", "o").err)
        self.assertIn("add SUITE", self.cli(1, "fragility", "--spec", "v0").err)
