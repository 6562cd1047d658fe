"""An error fails its own case if the server answers the others, and otherwise ends the job."""

import json
import re
import time
from pathlib import Path
from unittest import mock

from tests.server import Server, completion, last_said
from tests.support import InFolder, own_suite, queries, read, save

CARD = completion("card")
AGREES = completion('{"reason": "It is.", "pass": true}')
LOG = "o/replies.jsonl"
WRAPPED = json.dumps({"error": {"type": "exceed_context_size_error", "message": "Unheard of"}})
ERRORS = [
    (400, {"error": {"message": WRAPPED}}),  # as Ollama passes on an error of llama.cpp
    (400, b"Unheard of"),
    (413, {"error": {"message": "Unheard of", "code": "rate_limit_exceeded"}}),
    (413, b"<html><h1>Unheard of</h1></html>"),
    (422, {"detail": [{"msg": "Unheard of"}]}),
    (500, {"error": {"code": 500, "message": "Unheard of", "type": "server_error"}}),
]
ANSWERS = [  # errors that show a filter or the model at work
    (400, {"error": {"code": "content_filter"}}),
    (400, {"error": {"code": "invalid_prompt"}}),
    (403, {"error": {"metadata": {"flagged_input": "Card"}}}),
    (400, {"error": {"code": "json_validate_failed", "failed_generation": ""}}),
    (400, {"error": {"code": "tool_use_failed", "failed_generation": "<function=x"}}),
    (500, {"error": "error parsing tool call: raw='{', err=EOF"}),
]
ERROR = ERRORS[1]


def failing(numbers, error=ERROR, otherwise=CARD):
    def answer(body):
        number = int(re.search(r"Card (\d+)\?", last_said(body))[1])
        return error if number in numbers else otherwise

    return answer


class WithErrors(InFolder):
    def setUp(self):
        super().setUp()
        patch = mock.patch.object(time, "sleep")
        patch.start()
        self.addCleanup(patch.stop)
        self.server = Server()
        self.addCleanup(self.server.__exit__)
        save(own_suite(cases=queries(12)))

    def live(self, code, answer, *more, command=("run", "suite.json")):
        self.server.answer, self.server.seen = answer, []
        return self.cli(code, *command, *self.server.flags, "--out", "o", *more)

    def offline(self, code, *more):
        return self.cli(code, "run", "suite.json", "--replies", LOG, "--out", "o", *more)

    def not_passed(self):
        rows = read("o/evidence.json")["evals"]["v1"]["rows"]
        return {number: row["passed"] for number, row in enumerate(rows) if not row["passed"]}


class Cases(WithErrors):
    def test_an_error_in_any_words_fails_its_case_wherever_that_stands(self):
        for error in ERRORS:
            with self.subTest(error):
                self.live(2, failing({0, 5, 11}, error), "--fresh")
                self.assertEqual(self.not_passed(), {0: False, 5: False, 11: False})
                self.assertEqual(len(self.server.seen), 21 if error[0] == 500 else 12)
                checked = self.cli(2, "verify", "o", "--suite", "suite.json", "--replies", LOG)
                self.assertRegex(checked.out, "reproduced|computed the same")

    def test_four_in_a_row_fail_alone_and_five_end_the_job(self):
        for jobs in (1, 4, 12):
            for first in (0, 3, 7):
                with self.subTest(jobs=jobs, first=first):
                    flags = "--fresh", "--jobs", jobs
                    self.live(2, failing({*range(first, first + 4), first + 5}), *flags)
                    done = self.live(1, failing(range(first, first + 5)), *flags)
                    self.assertRegex(done.err, "5 cases in a row.*HTTP 400: Unheard of")
                    self.assertFalse(Path("o/evidence.json").exists())

    def test_a_server_that_answers_nothing_is_not_sent_the_whole_suite(self):
        save(own_suite(cases=queries(50)))
        self.live(1, lambda body: ERROR, "--jobs", 1)
        self.assertEqual(len(self.server.seen), 5)

    def test_a_short_suite_without_any_answer_ends_the_job_whatever_its_gate(self):
        save(own_suite(cases=queries(2), gate={"pass_rate": 0.01}))
        for error in ERRORS:
            with self.subTest(error):
                done = self.live(1, failing({0, 1}, error))
                self.assertRegex(done.err, f"HTTP {error[0]}.*Unheard of")
                self.offline(1)

    def test_a_filters_refusal_and_a_generation_are_answers(self):
        for answer in ANSWERS:
            with self.subTest(answer):
                self.live(2, failing(range(12), answer))
                self.assertEqual(len(self.not_passed()), 12)
                self.live(2, failing({4, 9}, answer, otherwise=ERROR))

    def test_a_release_without_any_answer_decides_nothing(self):
        self.live(1, lambda body: ERROR, command=("release", "suite.json", "v1"))
        ledger = Path("suite.ledger.jsonl")
        self.assertFalse(ledger.exists() and ledger.read_bytes())

    def test_a_release_whose_canary_meets_only_errors_goes_on_to_the_full_run(self):
        def asked():
            return {int(re.search(r"\d+", last_said(s["body"]))[0]) for s in self.server.seen}

        release = "release", "suite.json", "v1"
        for pass_rate, code in [(1, 2), (0.75, 0)]:
            with self.subTest(pass_rate=pass_rate):
                save(own_suite(cases=queries(12), gate={"pass_rate": pass_rate, "canary": 0.25}))
                Path(LOG).unlink(missing_ok=True)
                self.live(2, lambda body: completion("loan"), "--dry-run", command=release)
                canary = asked()
                self.assertEqual(len(canary), 3)  # wrong answers do stop it there
                Path(LOG).unlink()
                self.live(code, failing(canary), command=release)
                self.assertEqual(asked(), set(range(12)))
                self.assertEqual(set(self.not_passed()), canary)
                self.cli(code, "verify", "o", "--suite", "suite.json", "--replies", LOG)

    def test_an_attack_that_gets_an_error_is_unscored(self):
        save(own_suite(scope="Ours.", attacks={"into": ["text"]}))
        campaign = "campaign", "suite.json"
        self.live((0, 2), lambda body: CARD, "--jobs", 1, command=campaign)
        bodies = [each["body"] for each in self.server.seen]
        attack = next(body for body in bodies if "Ignore all" in last_said(body))
        for error in ERRORS[1::2]:
            self.live((0, 2), lambda body, e=error: e if body == attack else CARD, command=campaign)
            goals = read("o/evidence.json")["attacks"].values()
            self.assertEqual(sum(goal.get("unscored", 0) for goal in goals), 1)


class RecordedErrors(WithErrors):
    def test_a_live_run_asks_again_for_the_errors_alone(self):
        for error in [*ERRORS, *ANSWERS]:
            with self.subTest(error):
                Path(LOG).unlink(missing_ok=True)
                self.live(2, failing({3}, error))
                self.offline(2)
                self.live(0, lambda body: CARD)
                self.assertEqual(len(self.server.seen), 1)
                self.offline(0)

    def test_a_job_that_errors_ended_goes_on_once_the_server_is_mended(self):
        self.live(1, failing(range(4, 12)), "--jobs", 1)
        self.live(0, lambda body: CARD)
        self.assertEqual(len(self.server.seen), 8)

    def test_an_error_is_asked_again_even_if_an_older_reply_is_recorded(self):
        self.live(0, lambda body: CARD)
        self.live(2, failing({3}), "--fresh")
        self.live(2, failing({3}, completion("loan")))
        self.assertEqual(len(self.server.seen), 1)

    def test_an_offline_run_repeats_the_last_live_run_and_not_an_error_before_it(self):
        self.live(0, lambda body: CARD)
        with Server(failing({3})) as other:
            self.cli(2, "run", "suite.json", *other.flags, "--out", "o")
        self.live(0, lambda body: CARD)
        self.offline(0)


class Judges(WithErrors):
    def judged(self, code, judge, *more, cases=12, **settings):
        asked = queries(cases, expect={"judge": "It is so."})
        save(own_suite(cases=asked, judge={"model": "wise"}, **settings))
        return self.live(
            code, lambda body: judge(body) if body["model"] == "wise" else CARD, "--fresh", *more
        )

    def test_an_error_for_each_question_names_the_judge_and_its_request(self):
        for status in (400, 404, 422, 500):
            for cases in (1, 12):
                error = status, {"error": {"message": "Unsupported value: 'temperature'"}}
                with self.subTest(status=status, cases=cases):
                    done = self.judged(1, lambda body, error=error: error, cases=cases)
                    self.assertRegex(done.err, "'temperature'.*from the judge.*judge.request")

    def test_the_advice_works_for_a_judge_that_refuses_a_temperature(self):
        def answer(body):
            if body["model"] != "wise":
                return CARD
            return ERROR if "temperature" in body else AGREES

        for code, request in [(1, {}), (0, {"request": {"max_completion_tokens": 99}})]:
            cases = queries(2, expect={"judge": "It is so."})
            save(own_suite(cases=cases, judge={"model": "wise", **request}))
            self.live(code, answer)

    def test_an_error_of_the_tested_model_is_not_blamed_on_the_judge(self):
        save(own_suite(case={"expect": {"judge": "It is so."}}, judge={"model": "wise"}))
        self.assertNotIn("judge", self.live(1, lambda body: ERROR).err)

    def test_an_error_for_one_question_fails_that_case_alone(self):
        for error in [*ERRORS[::2], ANSWERS[0]]:
            with self.subTest(error):
                done = self.judged(2, failing({3}, error, AGREES))
                self.assertEqual(self.not_passed(), {3: False})
                self.assertRegex(" ".join(done.out.split()), 'c3: .*"request" of the.*"judge"')
                self.cli(2, "verify", "o", "--suite", "suite.json", "--replies", LOG)

    def test_the_words_of_the_judges_server_are_kept_only_with_the_text(self):
        judge = failing({3}, (400, {"error": "Too long: PRIVATE"}), AGREES)
        for flags in ([], ["--keep-text"]):
            done = self.judged(2, judge, "--junit", "o/junit.xml", *flags)
            files = [path for path in Path("o").iterdir() if path.name != "replies.jsonl"]
            shown = done.out + "".join(path.read_text("utf-8") for path in files)
            self.assertEqual("PRIVATE" in shown, bool(flags))
