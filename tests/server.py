"""A chat completions server on loopback, for the tests and the benchmark."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import output


def completion(content=None, finish_reason="stop", **message):
    choice = {"finish_reason": finish_reason, "message": {"content": content, **message}}
    usage = {"prompt_tokens": 30, "completion_tokens": 7}
    return 200, {"model": "served-name", "choices": [choice], "usage": usage}


def fine(body=None):
    return completion(json.dumps(output()))


def tool_call(name, arguments, call_id="call_1", **more):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function, **more}


def last_said(body):
    return body["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({"path": self.path, "headers": self.headers, "body": body})
        answer = self.server.first.pop(0) if self.server.first else self.server.answer(body)
        with contextlib.suppress(OSError):
            if callable(answer):  # it misbehaves on the socket itself
                answer(self)
                return
            status, payload, *headers = answer
            data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
            self.send_response(status)
            for name, value in [("Content-Length", len(data)), *headers]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Gives the answers in `first`, then what `answer` makes of each request's body."""

    request_queue_size = 64

    def __init__(self, answer=fine, first=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.first, self.seen = answer, list(first), []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = ["--endpoint", self.url, "--model", "tiny"]
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
