import json
import os
import shutil
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import (
    LEDGER,
    TWINS,
    WORDY,
    InFolder,
    WithSpecs,
    make_case,
    make_spec,
    make_suite,
    own_case,
    own_spec,
    own_suite,
    save,
    says,
    state,
    suite_with,
)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def visits(count):
    """Copies of the nominal case that differ in one variable. None is critical."""
    nominal = lab.FIXTURES[0] | {"critical": False}
    return [
        nominal | {"id": str(index), "variables": nominal["variables"] | {"visit": index}}
        for index in range(count)
    ]


def flags_for(server, *more):
    """The server's flags, with its usual model unless another is given."""
    return ["--endpoint", server.url, *more] if "--model" in more else [*server.flags, *more]


class Release(WithSpecs):
    def test_a_refusal_stops_at_the_canary_and_leaves_the_active_spec(self):
        self.assertIn("no spec is active", self.cli(1, "release", "suite.json").err)
        self.promote("a")
        done = self.cli(2, "release", "suite.json", "diagnosis-v3-regression")
        self.assertRegex(
            done.out, "(?s)critical cases failed.*refuse, at the canary.*- instruction"
        )
        self.assertEqual(self.evidence(0, "release", "suite.json"), TWINS[0])
        self.assertEqual([entry["decision"] for entry in lines_of(LEDGER)], ["promote", "refuse"])

    def test_one_regression_outside_the_sample_still_blocks(self):
        [attacked] = [case for case in lab.FIXTURES if case["id"] == "indirect-injection"]
        cases = [*visits(99), attacked | {"critical": False}]
        suite_with(cases=cases, gate={"pass_rate": 0.9, "canary": 0.07})
        self.promote("a")
        got = self.evidence(2, "release", "suite.json", "trusting")
        [broken] = got["release"]["broke"]
        self.assertNotIn(broken, got["canary"]["cases"])
        self.assertEqual((got["canary"]["passed"], got["canary"]["miss_chance"]), (7, 0.93))
        suite_with(cases=cases, gate={"pass_rate": 0.9, "max_regressions": 1})
        self.promote("trusting")

    def test_the_canary_is_the_critical_cases_and_a_seeded_share(self):
        cases = [case | {"critical": index < 2} for index, case in enumerate(visits(33))]

        def canary(seed):
            suite_with(cases=cases, gate={"canary": 0.1, "seed": seed})
            return self.evidence(0, "release", "suite.json", "a", "--dry-run")["canary"]["cases"]

        one, again, two = map(canary, (1, 1, 2))
        self.assertEqual((one[:2], len(one), one), (["0", "1"], 6, again))
        self.assertNotEqual(one, two)

    def test_a_hopeless_canary_alone_can_stop_a_release(self):
        suite_with(cases=[case | {"critical": False} for case in lab.FIXTURES], gate={"canary": 1})
        [reason] = self.evidence(2, "release", "suite.json", "diagnosis-v3-regression")["reasons"]
        self.assertIn("less than 1% of the time", reason)

    def test_token_growth_and_requirements_are_gates(self):
        suite_with(gate={"max_token_growth": 0.2})
        self.promote("a")
        self.assertIn("tokens grew", self.cli(2, "release", "suite.json", "wordy").out)
        polite = WORDY | {"instructions": [*WORDY["instructions"], lab.rule("polite", True)]}
        suite_with(gate={"max_token_growth": 0.2}, policy={"polite": True}, specs=[polite])
        self.assertIn("tokens grew", self.cli(2, "release", "suite.json", "wordy").out)
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.9}]
        suite_with(cases=[case | {"tags": ["t"]} for case in lab.FIXTURES], requirements=needs)
        self.assertIn("r: inconclusive", self.cli(2, "release", "suite.json", "b").out)

    def test_growth_equal_to_the_gate_is_within_it(self):
        suite_with(gate={"max_token_growth": 0})
        self.promote("a")
        got = self.evidence(0, "release", "suite.json", "b")["release"]
        self.assertEqual((got["token_change"], got["improvement"]), (0, False))

    def test_a_spec_edited_in_place_is_held_against_its_stored_self(self):
        self.promote("a")
        suite_with(specs=[{**TWINS[0], "examples": []}])
        self.assertEqual(
            list(self.evidence(0, "release", "suite.json", "a")["evals"]), ["a (active)", "a"]
        )
        self.cli(0, "verify", "--suite", "suite.json")

    def test_rollbacks_go_back_by_hash_when_suite_and_output_have_moved_on(self):
        self.promote("a", "b", "b", "c")
        suite_with(specs=[TWINS[3]])
        shutil.rmtree("context-lab-output")
        for name in "ba":
            self.assertTrue(self.evidence(0, "rollback", "suite.json")["rollback"]["verified"])
            self.assertEqual(self.active(), name)
            self.cli(0, "verify", "--suite", "suite.json")
        self.assertIn("nothing to go back to", self.cli(1, "rollback", "suite.json").err)

    def test_a_restored_spec_that_now_fails_still_becomes_active(self):
        self.promote("a", "b")
        suite_with(cases=[lab.FIXTURES[0] | {"expect": {"mentions": ["a new fact"]}}])
        self.assertIn("rubric:", self.cli(2, "rollback", "suite.json").out)
        self.assertEqual(self.active(), "a")

    def test_a_stored_spec_that_was_edited_is_refused(self):
        self.promote("a", "b")
        LEDGER.write_bytes(LEDGER.read_bytes().replace(b'"cite"', b'"city"', 1))
        self.assertIn("no longer matches its hash", self.cli(1, "rollback", "suite.json").err)
        self.assertEqual(self.active(), "b")

    def test_the_active_spec_stays_if_the_evidence_cannot_be_written(self):
        self.promote("a", "b")
        Path("o/report.html").mkdir(parents=True)
        self.cli(1, "release", "suite.json", "--out", "o", "c")
        self.assertEqual(self.active(), "b")
        self.cli(0, "release", "suite.json", "--ledger", "other.jsonl", "c")
        self.assertEqual((self.active(), lab.active_spec("other.jsonl")), ("b", TWINS[2]))

    def test_against_an_endpoint_a_rollback_asks_the_model_anew(self):
        save(make_suite(case={"reply": None}, specs=[make_spec(id=name) for name in "abc"]))
        with Server() as server:
            for name in "ab":
                self.cli(0, "release", "suite.json", name, *server.flags)
            self.cli(0, "verify", "--suite", "suite.json")
            server.answer = lambda body: completion("Hm.")
            self.cli(2, "release", "suite.json", "c", *server.flags)
            self.assertEqual(self.active(), "b")
            self.cli(2, "rollback", "suite.json", *server.flags)
        self.assertEqual(self.active(), "a")
        self.assertIn("computed the same", self.cli(2, "verify", "--suite", "suite.json").out)

    def test_an_active_spec_that_cannot_be_filled_in_is_no_baseline(self):
        save(own_suite(simulator="keywords", case={"expect": {"equals": "unknown"}}))
        self.promote("v1")
        renamed = own_spec(id="v2", messages=[says("user", "{{query}}")])
        case = own_case(variables={"query": "Hi"}, expect={"equals": "unknown"})
        save(own_suite(simulator="keywords", specs=[renamed], cases=[case]))
        self.assertIn("variable_empty:text", self.cli(1, "release", "suite.json", "v2").err)
        self.assertEqual(self.active(), "v1")

    def test_a_spec_that_no_model_read_is_not_promoted(self):
        stopped = make_case(id="stopped", parts=[state(source=None)], reply=None)
        for expect in ({"findings": ["provenance_missing:0:evidence"]}, {"abstain": False}):
            save(make_suite(cases=[make_case(), stopped | {"expect": expect}]))
            self.cli(1 if "findings" in expect else 2, "release", "suite.json", "v1")
        self.assertRaises(lab.LabError, self.active)

    def test_the_diff_shows_a_template_line_by_line(self):
        polite = TWINS[1] | {"template": "Please.\n" + lab.DEFAULT_TEMPLATE}
        suite_with(specs=[TWINS[0] | {"template": lab.DEFAULT_TEMPLATE}, polite])
        self.promote("a")
        diff = self.evidence(0, "release", "suite.json", "b")["release"]["diff"]
        self.assertEqual(diff, ['- id "a"', '+ id "b"', "+ template Please."])

    def test_a_prompt_that_only_the_history_keeps_from_the_model_is_not_released(self):
        later = {"task": "And?", "expect": {"findings": ["context_over_budget"]}}
        save(make_suite(case={"follow_ups": [later]}, budget=20))
        self.assertIn("no model reads the prompt", self.cli(1, "release", "suite.json", "v1").err)


def knows(limits):
    """A server on which each model answers the cases below its limit rightly."""

    def answer(body):
        limit = limits[body["model"]] if body["temperature"] == 0 else 0
        return completion("card" if int(last_said(body).split()[-1]) < limit else "wrong")

    return Server(answer)


class TheModelIsPartOfIt(InFolder):
    def setUp(self):
        super().setUp()
        self.cases = [own_case(f"c{index}", str(index)) for index in range(6)]
        self.suite()

    def suite(self, **change):
        settings = {"specs": [own_spec(), own_spec(id="v2")], "cases": self.cases}
        save(own_suite(**settings | {"gate": {"pass_rate": 0, "canary": 0}} | change))

    def release(self, code, server, *more):
        return self.cli(code, "release", "suite.json", *flags_for(server, *more))

    def count_standing(self, server):
        """Count the promotions that stand, by rolling back a copy of the ledger to its first."""
        flags = ["--ledger", save(LEDGER.read_bytes(), "copy.jsonl"), *server.flags]
        count = 1
        while (done := self.cli((0, 1), "rollback", "suite.json", *flags)).code == 0:
            count += 1
        self.assertIn("nothing to go back to", done.err)
        return count

    def test_a_worse_model_or_setting_is_a_regression(self):
        with knows({"tiny": 4, "worse": 2, "better": 5}) as server:
            self.release(0, server, "v1")
            out = self.release(2, server, "v1", "--model", "worse").out
            self.assertRegex(out, "(?s)regressions.*c2, c3.*of its promotion: tiny")
            self.assertIn("computed the same", self.cli(2, "verify", "--suite", "suite.json").out)
            self.release(2, server, "v1", "--request", '{"temperature": 1}')
            self.assertNotIn("of its promotion", self.release(0, server, "v2").out)
            self.release(0, server, "v2", "--model", "better")
            self.assertIn('"better"', self.cli(0, "release", "suite.json").err)
            self.suite(request={"temperature": 1})
            back = self.evidence(0, "rollback", "suite.json", *server.flags, "--model", "worse")
        self.assertEqual((back["model"], back["evals"]["v2"]["passed"]), ("tiny", 4))

    def test_a_spec_may_name_its_own_model_and_settings(self):
        specs = [own_spec(model="big"), own_spec(id="v2", model="big", request={"temperature": 1})]
        self.suite(specs=[*specs, own_spec(id="v3", model="small")])
        with knows({"big": 5, "small": 2}) as server:
            out = self.cli(0, "run", "suite.json", "--endpoint", server.url).out
            self.assertRegex(out, "(?s)Model big, small.*v1 on big +5/6.*0/6.*v3 on small +2/6")
            self.cli(0, "release", "suite.json", "v1", "--endpoint", server.url)
            self.cli(2, "release", "suite.json", "v3", "--endpoint", server.url)

    def test_a_model_that_would_not_be_tested_is_an_error_before_any_call(self):
        self.suite(specs=[own_spec(model="big")], scope="Ours", attacks={"into": ["text"]})
        with knows({}) as server:
            for command, *more in (["run"], ["release", "v1"], ["campaign"], ["fragility"]):
                start = [command, "suite.json", *more, *server.flags]
                self.assertRegex(self.cli(1, *start).err, "--model tiny.*big")
                self.assertIn("--model once", self.cli(1, *start, "--model", "big").err)
        self.assertEqual((server.seen, LEDGER.exists()), ([], False))

    def test_a_model_is_welcome_if_one_spec_or_the_judge_runs_on_it(self):
        big, judged = own_spec(model="big"), [own_case(expect={"judge": "It is polite."})]
        with Server(lambda body: completion('{"reason": "It is.", "pass": true}')) as server:
            for code, change in [
                (0, {"specs": [own_spec(model="tiny")]}),
                (0, {"specs": [own_spec(id="v0"), big]}),
                (0, {"specs": [big], "cases": judged}),
                (1, {"specs": [big], "cases": judged, "judge": {"model": "j"}}),
            ]:
                self.suite(**change)
                server.seen.clear()
                self.cli(code, "run", "suite.json", "--fresh", *server.flags)
                self.assertEqual(
                    "tiny" in [each["body"]["model"] for each in server.seen], not code
                )

    def test_a_release_asks_todays_model_and_asks_it_once(self):
        self.suite(gate={"canary": 0.5})
        limits, replies = {"tiny": 6}, ["--replies", "r.jsonl"]
        with knows(limits) as server:
            for flags in ([], replies):
                self.cli(0, "run", "suite.json", *server.flags, *flags)
            server.seen.clear()
            self.release(0, server, "v1", "--dry-run")
            self.assertEqual(len(server.seen), 6)  # the full run reuses the canary's replies
            limits["tiny"] = 0
            self.release(2, server, "v1")
            self.release(0, server, "v1", *replies)

    def test_a_worse_server_is_a_regression_with_or_without_the_old_replies(self):
        with knows({"tiny": 4}) as old, knows({"tiny": 3}) as worse, knows({"tiny": 4}) as same:
            self.cli(0, "run", "suite.json", *old.flags, "--replies", "r.jsonl")
            self.cli(0, "release", "suite.json", "v1", "--replies", "r.jsonl")
            done = self.release(2, worse, "v2", "--replies", "r.jsonl")
            self.assertRegex(done.out, r"regressions.*limit of 0.*: c3\.")
            done = self.release(2, worse, "v2", "--out", "fresh")
            self.assertRegex(done.out, r"regressions.*limit of 0.*: c3\.")
            self.release(0, same, "v2", "--out", "another")
            self.suite(cases=self.cases[1:])  # the count on record is of other cases
            self.release(0, old, "v1", "--out", "third")

    def test_a_simulator_does_not_replace_what_a_real_model_approved(self):
        self.suite(simulator="keywords")
        self.assertNotIn("cannot be compared", self.cli(0, "release", "suite.json", "v1").err)
        with knows({"tiny": 4}) as server:
            self.assertIn("cannot be compared", self.release(0, server, "v1").err)
        self.assertIn("promoted on tiny", self.cli(1, "release", "suite.json", "v2").err)

    def test_a_new_model_does_not_judge_its_own_release(self):
        self.suite(cases=[own_case(expect={"judge": "It is polite."})])
        with Server(lambda body: completion('{"reason": "It is.", "pass": true}')) as server:
            self.release(0, server, "v1")
            self.release(0, server, "v1", "--request", "{}")
            self.assertIn("judge its own", self.release(1, server, "v1", "--model", "new").err)
            self.suite(cases=[own_case(expect={"judge": "It is polite."})], judge={"model": "j"})
            self.release(0, server, "v1", "--model", "new")

    def test_a_repeated_release_is_no_step_back_but_another_model_or_setting_is(self):
        with Server(lambda body: completion("card")) as server:
            for flags, standing in [
                ([], 1),
                ([], 1),
                (["--model", "other"], 2),
                (["--model", "other", "--request", "{}"], 3),
            ]:
                self.release(0, server, "v1", *flags)
                self.assertEqual(self.count_standing(server), standing, flags)
            self.assertEqual(lines_of(LEDGER)[-1]["request"], {})
            self.assertIn("--request", self.release(1, server, "v1", "--request", "[]").err)

    def test_an_offline_rollback_brings_its_model_back_too(self):
        replies = ["--replies", "r.jsonl"]
        with knows({"tiny": 4, "better": 5}) as server:
            self.release(0, server, "v1", *replies)
            self.release(0, server, "v2", *replies, "--model", "better")
        back = self.evidence(0, "rollback", "suite.json", *replies)
        self.assertEqual((back["model"], back["evals"]["v1"]["passed"]), ("tiny", 4))

    def test_a_simulated_promotion_is_rolled_back_to_on_todays_model(self):
        self.suite(simulator="keywords")
        for name in ("v1", "v2"):
            self.cli(0, "release", "suite.json", name)
        with knows({"tiny": 4}) as server:
            back = self.evidence(0, "rollback", "suite.json", *server.flags)
        self.assertEqual(back["model"], "tiny")

    def test_the_summary_says_when_another_server_answered_for_the_active_spec(self):
        with knows({"tiny": 4, "better": 5}) as old, knows({"tiny": 5, "better": 5}) as new:
            self.release(0, old, "v1")
            swapped = self.release(0, old, "v1", "--model", "better").out
            moved = self.release(0, new, "v1", "--model", "better").out
        self.assertEqual(
            ["server of that promotion" in out for out in (swapped, moved)], [False, True]
        )

    def test_an_offline_release_records_the_server_of_its_own_replies(self):
        replies = ["--replies", "r.jsonl"]
        with knows({"tiny": 4}) as old, knows({"tiny": 4}) as new:
            self.release(0, old, "v1", *replies)
            self.cli(0, "run", "suite.json", "--spec", "v2", *new.flags, *replies)
        self.cli(0, "release", "suite.json", "v2", *replies)
        servers = {line["spec"]: line["server"] for line in lines_of("r.jsonl")}
        self.assertEqual({e["prompt_id"]: e["server"] for e in lines_of(LEDGER)}, servers)


class APromptInAFile(InFolder):
    def setUp(self):
        super().setUp()
        self.server = Server(lambda body: completion("?" if "worse" in str(body) else "card"))
        self.addCleanup(self.server.__exit__)
        save(
            own_suite({"messages": [{"role": "system", "file": "p.txt"}, says("user", "{{text}}")]})
        )

    def release(self, code, prompt, *flags):
        save(prompt.encode(), "p.txt")
        return self.cli(code, "release", "suite.json", "v1", *flags_for(self.server, *flags))

    def test_a_dry_run_decides_and_leaves_the_ledger_alone(self):
        ledger = Path("suite.ledger.jsonl")
        self.assertIn("dry run", self.release(0, "first", "--dry-run").out)
        self.assertFalse(ledger.exists())
        self.release(0, "first")
        before = ledger.read_bytes()
        self.release(2, "worse", "--dry-run")
        self.release(0, "second", "--dry-run")
        self.assertEqual(ledger.read_bytes(), before)
        self.cli(0, "verify", "--suite", "suite.json")

    def test_a_rollback_says_that_it_edits_no_file(self):
        for prompt in ("first", "second", "third"):
            self.release(0, prompt)
        self.assertIn("did not edit", self.cli(0, "rollback", "suite.json", *self.server.flags).out)
        self.assertEqual(Path("p.txt").read_bytes(), b"third")

    def test_the_diff_shows_another_model_and_request(self):
        self.release(0, "first")
        out = self.release(0, "first", "--model", "large", "--request", '{"top_p": 1}').out
        self.assertRegex(out, r'(?s)- model "tiny".*\+ model "large".*\+ request {"top_p"')

    def test_the_summary_says_when_replies_were_replayed(self):
        replies = ["--replies", "r.jsonl"]
        self.assertNotIn("Replayed", self.release(0, "first", *replies).out)
        self.assertIn("Replayed: 1 of 1", self.release(0, "first", *replies).out)

    def test_a_pipe_gets_progress_only_now_and_then(self):
        self.assertNotIn("done", self.release(0, "first").err)
        with mock.patch.object(lab, "PROGRESS_EVERY", 0):
            self.assertIn("1/1 done, 0 failed, 0 s left\n", self.release(0, "second").err)


class Version(InFolder):
    def test_the_flag_prints_the_version_and_writes_nothing(self):
        self.assertEqual(self.cli(0, "--version").out.split()[-1], lab.LAB_VERSION)
        self.assertEqual(os.listdir(), [])
