"""Input that a command or a function refuses, with the words that say what to do."""

import os

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import WithCampaign, leaking, own_suite, save, sound


class Refusals(WithCampaign):
    def refuses(self, words, *args):
        self.assertEqual(self.cli(1, *args).err.replace(os.sep, "/").splitlines()[-1], words)

    def test_a_url_that_cannot_be_read(self):
        flags = ["--endpoint", "http://[unclosed", "--model", "m"]
        words = "--endpoint: Invalid IPv6 URL; write a URL like http://host/v1"
        self.refuses(words, "run", save(own_suite()), *flags)

    def test_a_number_that_python_will_not_read(self):
        words = "suite.json: a number has too many digits; write it as a string"
        self.refuses(words, "run", save(b'{"id": ' + b"1" * 5000 + b"}"))

    def test_a_key_header_in_a_campaign(self):
        words = "--key-header: a campaign never sends an API key; remove this flag"
        with Server() as server:
            self.refuses(words, "campaign", self.suite(), *server.flags, "--key-header", "api-key")
        self.assertEqual(server.seen, [])

    def test_the_failed_cases_of_a_campaign(self):
        self.suite()
        self.campaign(2, leaking)
        words = "--failed: o/evidence.json is from a campaign; use `regress` to make a suite of its"
        self.refuses(f"{words} failures", "run", "suite.json", "--out", "o", "--failed")

    def test_regressions_of_a_campaign_in_which_no_attack_landed(self):
        self.suite()
        self.campaign(0, sound)
        words = "o/evidence.json: no attack landed, so there is nothing to write"
        self.refuses(words, "regress", "suite.json", "--out", "o")

    def test_a_tables_variables_that_are_no_object(self):
        cases = {"file": save(b"text\nhi\n", "c.csv"), "variables": 3, "expect": {"equals": "x"}}
        words = 'suite.json: cases.variables: 3 must be of type "object"'
        self.refuses(words, "run", save(own_suite(cases=cases)))

    def test_a_judgement_that_was_never_recorded_is_not_blamed_on_the_judge(self):
        with Server(lambda body: completion('{"reason": "r", "pass": true}')) as server:
            suite = save(own_suite(case={"expect": {"judge": "It is kind."}}))
            self.cli(0, "run", suite, *server.flags, "--out", "o")
        save(own_suite(case={"expect": {"judge": "It is short."}}))
        err = self.cli(1, "run", suite, "--replies", "o/replies.jsonl").err
        self.assertIn("has no reply", err)
        self.assertNotIn(lab.JUDGE_ADVICE, err)

    def test_an_empty_folder_to_verify(self):
        os.mkdir("empty")
        [row] = self.verdicts(1, "empty")
        self.assertEqual(
            (row["file"], row["verdict"], row["note"]),
            ("empty", "unreadable", "evidence.json, which `prove` writes, is missing"),
        )

    def test_a_spec_to_prepare_that_is_no_object(self):
        with self.assertRaisesRegex(
            lab.LabError, '^spec: top level: "v1" must be of type "object"$'
        ):
            lab.prepare("v1")
