"""A chat completions server on loopback, for the tests and the benchmark."""

import contextlib
import json
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support import output

OPENSSL = shutil.which("openssl")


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


def hang(handler):
    """Never answer, and tell the test that a call is stuck."""
    handler.server.stuck.set()
    handler.server.closing.wait()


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
        self.closing, self.stuck = threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = ["--endpoint", self.url, "--model", "tiny"]
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class KeptOpen(Handler):
    """Serves many requests on one connection, as real servers do."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def do_CONNECT(self):
        """Act as a proxy, and then as the server at the far end of the tunnel."""
        self.server.tunnels.append({"path": self.path, "headers": self.headers})
        self.send_response(self.server.tunnel_status)
        self.end_headers()
        if self.server.tunnel_status != 200:
            self.close_connection = True
            return
        with self.server.tunnel_tls.wrap_socket(self.connection, server_side=True) as inside:
            KeptOpen(inside, self.client_address, self.server)
        self.close_connection = True


class KeepingServer(Server):
    """A server that keeps connections open, and lists them. With `tls`, it speaks HTTPS.

    It can also be named as a proxy. It then answers by itself, and passes nothing on.
    """

    tunnel_status = 200

    def __init__(self, answer=fine, first=(), tls=None, tunnel_tls=None):
        self.tls, self.tunnel_tls = tls, tunnel_tls
        self.connections, self.tunnels = [], []
        super().__init__(answer, first)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = self.flags[1] = f"{'https' if tls else 'http'}://{self.address}/v1"

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):  # the client may refuse the certificate
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                KeptOpen(request, address, self)


AUTHORITY = "basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign"
CERTIFICATE_SETTINGS = """
[req]
distinguished_name=name
[name]
[authority]
subjectKeyIdentifier=hash
{authority}
[server]
authorityKeyIdentifier=keyid
subjectAltName={names}
"""


def certify(folder, authority=AUTHORITY, names="IP:127.0.0.1,DNS:model.test"):
    """Make a private authority with the `openssl` program, and let it sign for a server.

    Return the server's TLS context, and the file that a client names in SSL_CERT_FILE.
    """
    folder = Path(folder).resolve()
    folder.mkdir(exist_ok=True)
    (folder / "settings").write_text(CERTIFICATE_SETTINGS.format(authority=authority, names=names))
    for command in [
        "ecparam -name prime256v1 -genkey -out authority.key",
        "ecparam -name prime256v1 -genkey -out server.key",
        "req -new -x509 -config settings -extensions authority -subj /CN=authority"
        " -key authority.key -out authority.pem",
        "req -new -config settings -subj /CN=server -key server.key -out server.csr",
        "x509 -req -in server.csr -CA authority.pem -CAkey authority.key -set_serial 2 -sha256"
        " -extfile settings -extensions server -out server.pem",
    ]:
        subprocess.run([OPENSSL, *command.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context, str(folder / "authority.pem")
