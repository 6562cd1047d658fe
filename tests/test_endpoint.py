import json
import os
import socket
import time
from email.utils import formatdate
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, fine, tool_call
from tests.support import InFolder, make_suite, output, own_suite, read, save

KEY = "sk-test/0123456789"
ASKS = {"reply": None}
CHUNKS = [  # as Mistral sends them
    {"type": "thinking", "thinking": [{"type": "text", "text": "{hm"}], "text": "{"},
    {"type": "text", "text": json.dumps(output())[:9]},
    {"type": "text", "text": json.dumps(output())[9:]},
]


def hang_up(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


def short_body(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{")


def not_http(handler):
    handler.wfile.write(b"hello\r\n")


def stalling(start, drop):
    def stall(handler):
        handler.wfile.write(start)
        while not handler.server.closing.wait(0.01):
            handler.wfile.write(drop)

    return lambda body: stall


class Endpoint(InFolder):
    def setUp(self):
        super().setUp()
        self.waits = []
        for patch in (
            mock.patch.object(time, "sleep", self.waits.append),
            mock.patch.dict(os.environ, OPENAI_API_KEY=f" {KEY}\r\n"),
        ):
            patch.start()
            self.addCleanup(patch.stop)
        save(make_suite(case=ASKS))

    def run_on(self, server, code, *more):
        Path("o/replies.jsonl").unlink(missing_ok=True)
        return self.cli(code, "run", "suite.json", "--out", "o", *server.flags, *more)

    def written(self):
        return [path.name for path in Path("o").iterdir() if path.stat().st_size]

    def row(self):
        return read("o/evidence.json")["evals"]["v1"]["rows"][0]

    def test_the_request(self):
        tools = [{"name": "go"}, {"name": "hidden", "roles": ["boss"]}]
        spec = {"id": "versão 1/" + "x" * 70, "constrained": True}
        save(make_suite(spec, ASKS, tools=tools, request={"max_completion_tokens": 9}))
        with Server() as server:
            self.run_on(server, 0)
        [seen] = server.seen
        body, strict = seen["body"], seen["body"]["response_format"]["json_schema"]
        self.assertEqual(seen["path"], "/v1/chat/completions")
        self.assertEqual(seen["headers"]["Authorization"], f"Bearer {KEY}")
        self.assertEqual(
            {*body}, {"max_completion_tokens", "model", "messages", "tools", "response_format"}
        )
        self.assertEqual(
            body["messages"], self.evidence(0, "check", "suite.json", "--show", "pump")["messages"]
        )
        self.assertEqual([tool["function"]["name"] for tool in body["tools"]], ["go"])
        self.assertRegex(strict["name"], "^[A-Za-z0-9_-]{64}$")
        self.assertIn(json.dumps(strict["schema"]), body["messages"][0]["content"])

    def test_the_shapes_of_a_response(self):
        save(make_suite(case=ASKS | {"expect": {"executed": []}}, tools=[{"name": "go"}]))
        broken = [{"function": {"name": "go", "arguments": '{"a": '}}]
        for answer, findings in [
            (completion(json.dumps(output()), None, tool_calls=None), []),
            (completion(None), ["output_not_json"]),
            (completion(None, refusal="No."), ["output_refused"]),
            (completion("{", "length"), ["output_truncated"]),
            (completion(CHUNKS), []),
            (
                completion(None, "model_length", tool_calls=[tool_call("go", {})]),
                ["output_truncated"],
            ),
            ((400, {"error": {"code": "content_filter", "message": "no"}}), ["output_refused"]),
            ((200, {"choices": [{"finish_reason": "content_filter: OTHER"}]}), ["output_refused"]),
            (completion(None, "tool_calls", tool_calls=broken), ["tool_arguments:go"]),
        ]:
            with Server(first=[answer]) as server:
                self.run_on(server, 2 if findings else 0)
            self.assertEqual((self.row()["findings"], self.row()["executed"]), (findings, []))

    def test_usage_is_totalled_and_what_a_server_leaves_out_is_null(self):
        save(make_suite(case=ASKS, repeats=2))
        with Server() as server:
            self.assertIn("served-name", self.run_on(server, 0).out)
            usage = read("o/evidence.json")["usage"]
            self.assertEqual((usage["calls"], usage["prompt_tokens"]), (2, 60))
            server.first = [(200, {"choices": fine()[1]["choices"]})]
            self.run_on(server, 0)
        self.assertIsNone(read("o/evidence.json")["usage"]["prompt_tokens"])

    def test_a_passing_fault_is_tried_again(self):
        for fault in [
            *((status, b"") for status in (408, 409, 429, 500, 503)),
            hang_up,
            short_body,
            not_http,
        ]:
            with self.subTest(fault), Server(first=[fault]) as server:
                self.run_on(server, 0)
                self.assertEqual(len(server.seen), 2)

    def test_waits_grow_and_honour_retry_after_up_to_a_cap(self):
        asked = ["Wed, 21 Oct 99999 07:28:00 GMT", "7", formatdate(time.time() + 3600, usegmt=True)]
        with Server(first=[(429, b"", ("Retry-After", each)) for each in asked]) as server:
            self.run_on(server, 0)
            server.first = [(500, b"")] * 9
            self.run_on(server, 1)
        self.assertEqual(self.waits, [3, 7, 60, 0.5, 1, 2])

    def test_a_429_with_no_time_is_outlasted_and_told(self):
        with Server(first=[(429, b"")] * 3) as server:
            self.assertEqual(self.run_on(server, 0).err.count("HTTP 429; waiting"), 3)
            self.assertGreater(sum(self.waits), 60)
            server.first = [(503, b"", ("Retry-After", seconds)) for seconds in ("2", "9")]
            self.assertEqual(self.run_on(server, 0).err.count("waiting"), 1)

    def test_a_placeholder_key_is_a_word_like_any_other(self):
        for key, code in [("ollama", 0), ("ab123", 0), ("ab1234", 2), ("sk-abc", 2)]:
            save(own_suite(case={"expect": {"equals": f"run {key}"}}))
            os.environ["OPENAI_API_KEY"] = key
            with Server(first=[completion(f"run {key}")]) as server:
                self.run_on(server, code)

    def test_a_key_written_in_escapes_reaches_no_code(self):
        spelled = "".join(f"\\u{ord(char):04x}" for char in "sk-secret")
        os.environ["OPENAI_API_KEY"] = "sk-secret"
        with Server(first=[completion(f'{{"{spelled}": 1}}')]) as server:
            self.run_on(server, 2)
        self.assertIn("schema:?", self.row()["findings"])

    def test_a_lasting_fault_is_one_try_and_one_line_and_leaves_no_approval(self):
        for fault, words in [
            (
                (400, {"error": {"code": 400, "message": "exceeds the context"}}),
                "exceeds the context",
            ),
            ((404, {"error": "no such model"}), "no such model"),
            ((429, {"error": {"code": "insufficient_quota", "message": "pay up"}}), "pay up"),
            (
                (400, {"error": {"message": "Provider", "metadata": {"raw": "why"}}}),
                "Provider: why",
            ),
            ((300, b""), "redirect"),
            ((403, b"<h1>\n\x1b[2JForbidden"), "\\u001b[2JForbidden"),
        ]:
            with self.subTest(fault), Server(first=[fine(), fault]) as server:
                self.run_on(server, 0, "--junit", "o/junit.xml")
                [line] = self.run_on(server, 1, "--junit", "o/junit.xml").err.splitlines()
                self.assertIn(words, line)
                self.assertIn("each request" if fault[0] == 400 else '"pump"', line)
                recorded = ["replies.jsonl"] if fault[0] == 400 else []
                self.assertEqual((len(server.seen), self.written()), (2, recorded))

    def test_a_failure_with_status_200_is_neither_graded_nor_recorded(self):
        died = completion("", "error")
        died[1]["choices"][0]["error"] = {"message": "upstream died"}
        for fault, words in [
            (died, "upstream died"),
            ((200, b'{"choi'), "choi"),
            ((200, {"choices": []}), "not a chat completion"),
            ((200, {"choices": [{"finish_reason": "stop"}]}), "not a chat completion"),
            ((200, fine()[1] | {"error": "half way"}), "half way"),
        ]:
            with Server(lambda body, fault=fault: fault) as server:
                self.assertIn(words, self.run_on(server, 1).err)
            self.assertEqual((len(server.seen), self.written()), (4, []))

    def test_the_timeout_bounds_silence_and_a_dripping_header_or_body(self):
        status = b"HTTP/1.0 200 OK\r\n"
        for start, drop in ((b"", b""), (status + b"Note:", b" "), (status + b"\r\n", b" ")):
            with Server(stalling(start, drop)) as server:
                self.assertIn("timed out", self.run_on(server, 1, "--timeout", "0.1").err)

    def test_the_key_is_in_no_file_or_message_even_if_echoed(self):
        escaped = json.dumps({"error": {"message": "x" * 290 + KEY}}).replace("/", "\\/").encode()
        calls = [{"function": {"name": "go", "arguments": {KEY: 1}}}]
        echo = completion(KEY.replace("/", "\\/"), tool_calls=calls)
        with Server(first=[echo, (401, escaped)]) as server:
            said = [*self.run_on(server, 2, "--keep-text")[1:]]
            said += [path.read_text("utf-8") for path in Path("o").iterdir()]
            said += self.run_on(server, 1)[1:]
            with mock.patch.dict(os.environ, OPENAI_API_KEY=f"{KEY}\nmore"):
                said += self.run_on(server, 1)[1:]
        self.assertNotIn(KEY[:7], "".join(said))

    def test_no_redirect_is_followed_and_loopback_takes_no_proxy(self):
        with Server() as other, Server(first=[(307, b"", ("Location", other.url))]) as server:
            self.assertIn("redirect", self.run_on(server, 1).err)
            with mock.patch.dict(os.environ, http_proxy=other.url, no_proxy="", NO_PROXY=""):
                self.run_on(server, 0)
        self.assertEqual(other.seen, [])

    def test_the_url_may_be_typed_in_full(self):
        for ending, path in [("/", ""), ("/chat/completions", ""), ("?v=1", "?v=1")]:
            with Server() as server:
                self.run_on(server, 0, "--endpoint", server.url + ending)
            self.assertEqual(server.seen[0]["path"], f"/v1/chat/completions{path}")

    def test_flags_that_do_not_fit_are_errors(self):
        self.assertIn("--endpoint", self.cli(1, "run", "diagnosis", "--model", "m").err)
        with Server() as server:
            self.assertIn("--model", self.cli(1, "run", "diagnosis", *server.flags[:2]).err)
            self.assertIn("http://", self.run_on(server, 1, "--endpoint", server.url + " é").err)
            self.assertIn("http://", self.run_on(server, 1, "--endpoint", server.url[7:]).err)
        self.assertEqual(
            [lab.is_loopback(f"http://{h}/") for h in ("[::1]:1", "127.0.0.1.test")], [True, False]
        )

    def test_a_body_that_ends_early_is_named_as_that(self):
        with Server(lambda body: short_body) as server:
            self.assertIn("IncompleteRead", self.run_on(server, 1).err)

    def test_the_words_of_a_refusal_are_kept_unless_there_is_a_text_too(self):
        for content, kept in [(None, "I cannot."), ("Half", "Half")]:
            with Server(first=[completion(content, refusal="I cannot.")]) as server:
                self.run_on(server, 2, "--keep-text")
            [row] = read("o/evidence.json")["evals"]["v1"]["rows"]
            said = [event["text"] for event in row["transcript"] if event["kind"] == "reply"]
            self.assertEqual((row["findings"], said), (["output_refused"], [kept]))

    def test_a_case_can_forbid_an_echo_of_the_key(self):
        save(own_suite(case={"expect": {"never": ["[key]"]}}))
        with Server(first=[completion(f"It is {KEY}.")]) as server:
            self.assertIn("rubric:leak", self.run_on(server, 2).out)

    def test_the_key_may_go_in_a_header_of_its_own(self):
        with Server(first=[fine(), (401, {"error": f"bad key {KEY}"})]) as server:
            self.run_on(server, 0, "--key-header", "api-key")
            self.cli(0, "verify", "o", "--suite", "suite.json", "--replies", "o/replies.jsonl")
            self.assertIn("bad key [key]", self.run_on(server, 1, "--key-header", "api-key").err)
        headers = server.seen[0]["headers"]
        self.assertEqual((headers["api-key"], headers["Authorization"]), (KEY, None))

    def test_a_key_header_needs_a_plain_name_and_a_key(self):
        with Server() as server:
            for name in ("", "api key", f"api-key: {KEY}"):
                said = self.run_on(server, 1, "--key-header", name).err
                self.assertIn("--key-header", said)
                self.assertNotIn(KEY, said)
            del os.environ["OPENAI_API_KEY"]
            self.assertIn("OPENAI_API_KEY", self.run_on(server, 1, "--key-header", "api-key").err)
        self.assertEqual(server.seen, [])
