"""The API key is hidden in a reply, and that hides no leak from `never`."""

import os
from pathlib import Path
from unittest import mock

from tests.server import Server, completion, tool_call
from tests.support import InFolder, own_suite, save

KEY = "sk-made-up-for-this-test"


class EchoedKeys(InFolder):
    def run_on(self, code, expect, answer):
        save(own_suite(case={"expect": expect}, tools=[{"name": "send"}]))
        run = ("run", "suite.json", "--replies", "r.jsonl")
        with Server(first=[answer]) as server, mock.patch.dict(os.environ, OPENAI_API_KEY=KEY):
            live = self.cli(code, *run, "--fresh", *server.flags)
        self.assertNotIn(KEY, live.out + Path("r.jsonl").read_text("utf-8"))
        return self.cli(code, *run).out

    def test_a_reply_that_held_the_key_fails_never_live_and_replayed(self):
        for answer in (
            completion(f"It is {KEY}."),
            completion("card", reasoning_content=KEY),
            completion(None, "tool_calls", tool_calls=[tool_call("send", {"body": KEY})]),
        ):
            for secret in (KEY, "sk-made", "falcon"):
                self.assertRegex(
                    self.run_on(2, {"never": [secret]}, answer), "rubric:leak.*API key"
                )

    def test_a_reply_without_the_key_or_a_case_without_never_is_approved(self):
        self.run_on(0, {"never": ["sk-made"]}, completion("Press the [key] button."))
        self.run_on(0, {"mentions": ["card"]}, completion(f"card {KEY}"))
