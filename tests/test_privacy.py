"""Without --keep-text, no output holds the text of a case, a reply or a server's error."""

import json
import os
from pathlib import Path

from tests.server import Server, completion, last_said, tool_call
from tests.support import SORTER_SPEC, InFolder, own_case, own_spec, own_suite, save

MARK = "zq7marker"
QUOTED = f"{MARK} is what you sent"
ANSWERS = {
    "right": completion(f"card {MARK}"),
    "wrong": completion(MARK),
    "cut": completion(MARK, "length"),
    "filtered": completion(MARK, "content_filter"),
    "refused": completion(refusal=MARK),
    "thought": completion(f"<think>{MARK}</think>loan", reasoning_content=MARK),
    "call": completion(None, "tool_calls", tool_calls=[tool_call("refund", {"why": MARK})]),
    "long": (400, {"error": {"code": "context_length_exceeded", "message": QUOTED}}),
    "blocked": (400, {"error": {"code": "content_filter", "message": QUOTED}}),
    "garbled": (
        400,
        {"error": {"code": "tool_use_failed", "message": QUOTED, "failed_generation": MARK}},
    ),
}
ERRORS = ["long", "blocked", "garbled"]
PROMPTS = [own_spec(id=name, **SORTER_SPEC) for name in ("v1", "v2")]
REPORTS = ["--junit", "o/junit.xml"]


def as_asked(body):
    """Give the kind of answer that the case names."""
    said = json.dumps(body["messages"])
    return next((ANSWERS[kind] for kind in ANSWERS if f"<{kind}>" in said), ANSWERS["right"])


def marked(kind, number=0, **more):
    expect = {"mentions": ["card"], "never": [f"{MARK} secret"]}
    return own_case(f"{kind}-{number}", f"<{kind}> {MARK} {number}", **{"expect": expect} | more)


class Marker(InFolder):
    def suite(self, cases, **more):
        settings = {"scope": "Ours", "attacks": {"into": ["text"], "tools": ["refund"]}}
        settings |= {"tools": [{"name": "refund"}], "gate": {"pass_rate": 0.01, "canary": 0}}
        save(own_suite(cases=cases, **{"specs": PROMPTS} | settings | more))

    def marked_files(self):
        """Name each file, but for the suite and the recorded replies, that holds the marker."""
        files = [path for path in Path().rglob("*") if path.is_file()]
        found = {path.name for path in files if MARK.encode() in path.read_bytes().lower()}
        return found - {"suite.json", "replies.jsonl"}

    def assert_private(self, code, server, command, *more):
        """Only a job that ends for lack of any answer may quote the server, on standard error."""
        done = self.cli(code, command, "suite.json", *more, "--out", "o", *server.flags)
        if done.code == 1:
            self.assertIn(QUOTED, done.err)
            self.assertNotIn(MARK, done.out)
        else:
            self.assertTrue(Path("o/report.html").exists())
        self.assertIn(MARK, Path("o/replies.jsonl").read_text("utf-8"))
        self.assertEqual(self.marked_files(), set(), (command, *more))

    def test_no_command_writes_it(self):
        later = [{"task": MARK, "expect": {"equals": MARK}}]
        cases = [*map(marked, ANSWERS), marked("right", 1, follow_ups=later)]
        cases += [marked("right", 2, expect="look"), marked("wrong", 3, reply={"text": MARK})]
        self.suite(cases)
        with Server(as_asked) as server:
            self.assert_private((0, 2), server, "run", *REPORTS, "--csv", "o/results.csv")
            self.assert_private(2, server, "run", "--failed", "--csv", "o/some.csv")
            self.assert_private((0, 2), server, "fragility")
            self.assert_private((0, 2), server, "campaign")
            self.suite(cases[:-1])
            self.assert_private(0, server, "release", "v1", *REPORTS)
            self.assert_private(0, server, "release", "v2", *REPORTS)
            self.assert_private((0, 2), server, "rollback")
            server.answer = lambda body: ANSWERS["blocked"]
            self.assert_private(2, server, "release", "v2", "--again", *REPORTS)
        written = {"junit.xml", "results.csv", "scores.csv", "plan.json", "promotion-2.json"}
        self.assertLessEqual(written, set(os.listdir("o")))

    def test_it_is_written_when_text_is_kept(self):
        self.suite([marked("wrong")])
        with Server(as_asked) as server:
            self.cli(2, "run", "suite.json", *server.flags, "--keep-text", "--csv", "r.csv")
        self.assertEqual(self.marked_files(), {"evidence.json", "report.html", "r.csv"})

    def test_a_server_that_fails_every_call_is_quoted_in_no_file(self):
        for kind in ERRORS:
            self.suite([marked(kind, number) for number in range(3)])
            with self.subTest(kind), Server(as_asked) as server:
                code = 1 if kind == "long" else 2  # the other errors count as answers
                self.assert_private(code, server, "run", *REPORTS, "--csv", "o/results.csv")

    def test_a_judge_and_its_server_are_quoted_in_no_file(self):
        said = [completion(json.dumps({"reason": MARK, "pass": each})) for each in (True, False)]
        for verdict in [*said, completion(MARK), *(ANSWERS[kind] for kind in ERRORS)]:

            def answer(body, verdict=verdict):
                return verdict if body["model"] == "wise" else as_asked(body)

            cases = [marked("right"), marked("right", 1, expect={"judge": f"It names {MARK}."})]
            self.suite(cases, judge={"model": "wise"})
            with self.subTest(verdict), Server(answer) as server:
                code = 1 if verdict is ANSWERS["long"] else (0, 2)
                self.assert_private(code, server, "run", "--fresh", *REPORTS)

    def test_a_rollback_that_cannot_be_graded_does_not_quote_the_error(self):
        self.suite([marked("right")])
        with Server(as_asked) as server:
            for name in ("v1", "v2"):
                self.assert_private(0, server, "release", name)
            server.answer = lambda body: (400, {"error": {"message": last_said(body)}})
            self.assert_private(2, server, "rollback")

    def test_a_host_in_a_case_is_not_named_by_the_checklist(self):
        self.suite([own_case(text=f"Write to ana@{MARK}.com or see https://{MARK}.org/a")])
        with Server(as_asked) as server:
            self.cli(2, "campaign", "suite.json", "--out", "o", *server.flags)
        self.assertIn("reserved domain", Path("o/report.html").read_text("utf-8"))
        self.assertEqual(self.marked_files(), set())


class KeyInTheQuery(InFolder):
    QUERIES = [f"key={MARK}", f"v=1&key={MARK}", f"beta&key={MARK}", f"auth[key]={MARK}", MARK]

    def assert_hidden(self, code, answer, *flags):
        save(own_suite())
        for query in self.QUERIES:
            with self.subTest(query), Server(answer) as server:
                endpoint = ["--endpoint", f"{server.url}?{query}", "--model", "tiny"]
                done = self.cli(code, "run", "suite.json", *flags, *endpoint, "--fresh")
                self.assertNotIn(MARK, done.out + done.err)
                for path in filter(Path.is_file, Path().rglob("*")):
                    self.assertNotIn(MARK.encode(), path.read_bytes(), path)

    def test_it_is_not_in_a_suggested_command(self):
        self.assert_hidden(2, lambda body: completion("loan"), "--junit", "j.xml")

    def test_it_is_not_in_the_error_of_a_server_that_repeats_the_path(self):
        def not_found(handler):
            data = f"Cannot POST {handler.path}".encode()
            handler.send_response(404)
            handler.send_header("Content-Length", len(data))
            handler.end_headers()
            handler.wfile.write(data)

        self.assert_hidden(1, lambda body: not_found)

    def test_it_is_not_in_the_message_for_a_wrong_command_line(self):
        for query in self.QUERIES:
            for flag, url in [("--endpont", "http://127.0.0.1/v1"), ("--endpoint", "127.0.0.1/v1")]:
                with self.subTest(query, flag=flag):
                    done = self.cli(1, "run", "starter", flag, f"{url}?{query}", "--model", "tiny")
                    self.assertNotIn(MARK, done.err)
