"""A reply proves nothing if the server did not read the whole request."""

from tests.server import Server, completion
from tests.support import InFolder, own_suite, save, says

SPEC = {"messages": [says("user", "{{text}}")]}


def counting(tokens):
    status, body = completion("card")
    usage = None if tokens is None else {"prompt_tokens": tokens, "completion_tokens": 1}
    return lambda _: (status, body | {"usage": usage})


class CutPrompts(InFolder):
    def run_on(self, code, words, tokens, *more, expect=None):
        save(own_suite(SPEC, {"text": "word " * words, "expect": expect or {"equals": "card"}}))
        with Server(counting(tokens)) as server:
            return self.cli(code, "run", "suite.json", "--replies", "r.jsonl", *server.flags, *more)

    def test_the_case_fails_with_both_numbers_whatever_its_check(self):
        for expect in ({"equals": "card"}, {"never": ["falcon"]}, {"calls": []}):
            out = self.run_on(2, 300, 269, "--fresh", expect=expect).out
            self.assertRegex(out, "output_truncated.*269 tokens.*300 words")
        self.run_on(2, 201, 1, "--fresh")

    def test_a_replay_fails_too_and_a_longer_context_is_the_way_out(self):
        self.assertRegex(self.run_on(2, 300, 100).out, "context length.*--fresh")
        replayed = self.cli(2, "run", "suite.json", "--replies", "r.jsonl")
        self.assertIn("output_truncated", replayed.out)
        self.run_on(0, 300, 400, "--fresh")

    def test_a_short_request_enough_tokens_or_no_count_is_approved(self):
        for words, tokens in [(200, 1), (300, 270), (300, 0), (300, None)]:
            self.run_on(0, words, tokens, "--fresh")

    def test_a_judge_that_read_part_of_the_reply_passes_nothing(self):
        case = {"expect": {"judge": "It is polite."}, "reply": {"text": "word " * 300}}
        with Server(lambda body: completion('{"reason": "Ok", "pass": true}')) as server:
            told = self.cli(1, "run", save(own_suite(case=case)), *server.flags).err
        self.assertIn("verdict depends on", told)
