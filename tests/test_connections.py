"""Connections that stay open: over HTTP and HTTPS, directly and through a proxy."""

import base64
import contextlib
import json
import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

from tests.server import OPENSSL, KeepingServer, certify, completion, hang, last_said
from tests.support import InFolder, command_for, own_case, own_suite, queries, save

KEY = "sk-test/0123456789"
RUN = ["run", "suite.json", "--out", "o", "--jobs", "1"]
CARD = completion("card")
BODY = json.dumps(CARD[1]).encode()
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LOGIN = "Basic " + base64.b64encode(b"ana:p@ss").decode()


def card(body):
    return CARD


def whole(*headers):
    head = ["HTTP/1.1 200 OK", f"Content-Length: {len(BODY)}", *headers, "", ""]
    return "\r\n".join(head).encode() + BODY


def chunks(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


def writing(data, close=False):
    def write(handler):
        handler.wfile.write(data)
        handler.close_connection = close

    return write


def reset(handler):
    """Make the close of this connection a reset, as a load balancer's is."""
    linger = struct.pack("HH" if os.name == "nt" else "ii", 1, 0)
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    handler.close_connection = True


class WithServer(InFolder):
    tls = None

    def setUp(self):
        super().setUp()
        self.waits = []
        for patch in (
            mock.patch.object(time, "sleep", self.waits.append),
            mock.patch.dict(os.environ, OPENAI_API_KEY=KEY),
        ):
            patch.start()
            self.addCleanup(patch.stop)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        save(own_suite(cases=queries(3)))

    def server(self, *first, answer=card):
        return KeepingServer(answer, first, self.tls)

    def run_on(self, server, code, *more):
        Path("o/replies.jsonl").unlink(missing_ok=True)
        return self.cli(code, *RUN, *server.flags, *more)

    def counts(self, server):
        """The requests, the connections, and the waits between tries."""
        return len(server.seen), len(server.connections), len(self.waits)


@unittest.skipUnless(OPENSSL, "the openssl program makes the certificates")
class WithAuthority(WithServer):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.tls, cls.authority = certify(folder.name)

    def setUp(self):
        super().setUp()
        os.environ["SSL_CERT_FILE"] = self.authority


class OverHttp(WithServer):
    def test_each_job_keeps_one_connection(self):
        together = threading.Barrier(3, timeout=30)

        def in_step(body):
            together.wait()
            return CARD

        save(own_suite(cases=queries(12)))
        with self.server(answer=in_step) as server:
            self.run_on(server, 0, "--jobs", 3)
        self.assertEqual(self.counts(server), (12, 3, 0))
        self.cli(0, "verify", "o", "--suite", "suite.json", "--replies", "o/replies.jsonl")

    def test_a_connection_that_was_closed_while_idle_costs_no_try_and_no_wait(self):
        farewell = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n\r\n"
        for first in ([writing(whole(), close=True)], [CARD, reset], [CARD, writing(farewell)]):
            self.waits.clear()
            with self.subTest(first), self.server(*first, *[(503, b"")] * 3) as server:
                self.run_on(server, 0)  # the fourth try is still there
                self.assertEqual((len(server.connections), self.waits), (2, [0.5, 1, 2]))

    def test_a_new_connection_that_breaks_costs_a_try(self):
        with self.server(answer=lambda body: writing(b"", close=True)) as server:
            self.assertIn("try 4 failed", self.run_on(server, 1).err)
        self.assertEqual(self.counts(server), (4, 4, 3))

    def test_a_body_that_breaks_off_costs_a_try(self):
        for half in (whole()[:-9], CHUNKED + chunks(BODY)):
            self.waits.clear()
            with self.subTest(half), self.server(CARD, writing(half, close=True)) as server:
                self.run_on(server, 0)
                self.assertEqual(self.counts(server), (4, 2, 1))

    def test_a_chunked_body_leaves_the_connection_usable(self):
        answer = writing(CHUNKED + chunks(BODY[:9], BODY[9:]) + b"0\r\nNote: end\r\n\r\n")
        with self.server(answer, answer) as server:
            self.run_on(server, 0)
        self.assertEqual(self.counts(server), (3, 1, 0))

    def test_a_connection_that_the_server_wants_closed_is_not_used_again(self):
        without_length = writing(b"HTTP/1.1 200 OK\r\n\r\n" + BODY, close=True)
        with self.server(writing(whole("Connection: close")), without_length) as server:
            self.run_on(server, 0)
        self.assertEqual(self.counts(server), (3, 3, 0))

    def test_the_rest_of_a_long_error_is_not_read_as_the_next_answer(self):
        with self.server((503, b"busy"), (503, b"x" * (2**18 + 9))) as server:
            self.run_on(server, 0)
        self.assertEqual(self.counts(server), (5, 2, 2))

    def test_a_call_that_times_out_is_hung_up_and_not_sent_again_for_free(self):
        for head in (CHUNKED, CHUNKED.replace(b"OK", b"OK\r\nConnection: close"), b"HTTP/1.1 2"):
            self.waits.clear()
            hung_up = threading.Event()

            def drip(handler, head=head, hung_up=hung_up):
                handler.wfile.write(head)
                with contextlib.suppress(OSError):
                    while not handler.server.closing.wait(0.01):
                        handler.wfile.write(b"1" if head.endswith(b"2") else chunks(b" "))
                hung_up.set()

            with self.subTest(head), self.server(CARD, drip, *[(503, b"")] * 3) as server:
                self.assertIn("try 4 failed", self.run_on(server, 1, "--timeout", 0.3).err)
                self.assertTrue(hung_up.wait(30))
                self.assertEqual(self.counts(server), (5, 2, 3))

    def test_a_request_is_sent_again_for_free_only_once(self):
        with self.server(CARD, answer=lambda body: (408, b"")) as server:
            self.assertIn("try 4 failed", self.run_on(server, 1).err)
        self.assertEqual(len(server.seen), 1 + 5)

    def test_a_connection_that_was_closed_between_tries_costs_no_try(self):
        closed = threading.Semaphore(0)

        def busy(handler):
            handler.wfile.write(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n")
            socket.socket.shutdown(handler.connection, socket.SHUT_RDWR)
            closed.release()

        until_closed = mock.patch.object(time, "sleep", lambda _: closed.acquire(timeout=30))
        with self.server(busy, busy, busy) as server, until_closed:
            self.run_on(server, 0)

    def test_an_interim_answer_does_not_shift_the_replies_to_other_cases(self):
        def hinted(body):
            data = json.dumps(completion(last_said(body))[1]).encode()
            interim = b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n"
            final = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(data)
            return writing(interim + final + data)

        cases = [own_case(text, text, expect={"equals": f"Query: {text}"}) for text in "abc"]
        save(own_suite(cases=cases))
        with self.server(answer=hinted) as server:
            self.run_on(server, 0)
        self.assertEqual(self.counts(server), (3, 1, 0))

    def test_a_redirect_is_not_followed(self):
        with self.server() as other, self.server(CARD, (308, b"", ("Location", other.url))) as one:
            self.assertIn("redirect", self.run_on(one, 1).err)
        self.assertEqual((len(one.seen), other.connections), (2, []))


class OverHttps(WithAuthority, OverHttp):
    """All of the above holds with TLS too."""

    def test_the_trusted_certificates_are_read_once(self):
        answer = writing(whole("Connection: close"))
        spy = mock.patch.object(ssl, "create_default_context", wraps=ssl.create_default_context)
        with self.server(answer, answer) as server, spy as made:
            self.run_on(server, 0)
        self.assertEqual((len(server.connections), made.call_count), (3, 1))

    @unittest.skipIf(os.name == "nt", "a test cannot press Ctrl-C on Windows")
    def test_ctrl_c_ends_a_call_on_a_connection_that_was_kept(self):
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # not "ignore"
        self.addCleanup(signal.signal, signal.SIGINT, before)
        with self.server(CARD, hang) as server:
            command = [*command_for(), *RUN, *server.flags]
            child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            self.addCleanup(child.kill)
            self.assertTrue(server.stuck.wait(60))
            child.send_signal(signal.SIGINT)
            self.assertRegex(child.communicate(timeout=60)[1], "^interrupted")
            self.assertEqual((child.returncode, len(server.connections)), (1, 1))
            self.assertIn("reused 1", self.cli(0, *RUN, *server.flags).err)


class Certificates(WithAuthority):
    def refusal(self, tls):
        with KeepingServer(card, tls=tls) as server:
            said = self.run_on(server, 1).err
        self.assertIn("try 1 failed", said)
        self.assertEqual(server.seen, [])
        return said

    def test_an_unknown_authority_is_not_tried_again(self):
        del os.environ["SSL_CERT_FILE"]
        self.assertIn("SSL_CERT_FILE", self.refusal(self.tls))

    def test_an_older_python_is_not_advised_where_it_would_refuse_too(self):
        tls, os.environ["SSL_CERT_FILE"] = certify("made", "basicConstraints=critical,CA:FALSE")
        self.assertNotIn("3.12", self.refusal(tls))

    def test_a_certificate_for_another_name_is_named_as_that(self):
        tls, os.environ["SSL_CERT_FILE"] = certify("made", names="DNS:other.test")
        self.assertRegex(self.refusal(tls), "mismatch.*; check the URL")

    @unittest.skipIf(sys.version_info < (3, 13), "earlier versions accept such an authority")
    def test_an_authority_without_key_usage_is_named_as_that(self):
        tls, os.environ["SSL_CERT_FILE"] = certify("made", "basicConstraints=critical,CA:TRUE")
        said = self.refusal(tls)
        self.assertIn("keyUsage", said)
        self.assertNotIn("SSL_CERT_FILE", said)


class Proxies(WithAuthority):
    """Only the proxy sees the name model.test. Any attempt to look it up fails at once."""

    def setUp(self):
        super().setUp()
        self.looked_up = []
        look_up = socket.getaddrinfo

        def only_loopback(host, port, *more):
            self.looked_up.append((host, port))
            if host != "127.0.0.1" or port < 1024:
                raise socket.gaierror("no such host")
            return look_up(host, port, *more)

        patch = mock.patch.object(socket, "getaddrinfo", only_loopback)
        patch.start()
        self.addCleanup(patch.stop)

    def proxy(self, *first):
        return KeepingServer(card, first, tunnel_tls=self.tls)

    def test_a_proxy_is_sent_the_whole_url_and_its_login(self):
        for start, login in [("http://ana:p%40ss@", LOGIN), ("ana:p%40ss@", LOGIN), ("", None)]:
            with self.subTest(start), self.proxy() as proxy:
                os.environ["http_proxy"] = start + proxy.address
                self.run_on(proxy, 0, "--endpoint", "http://model.test:81/v1?v=1")
                self.assertEqual(self.counts(proxy), (3, 1, 0))
                for seen in proxy.seen:
                    self.assertEqual(seen["path"], "http://model.test:81/v1/chat/completions?v=1")
                    self.assertEqual(seen["headers"]["Host"], "model.test:81")
                    self.assertEqual(seen["headers"]["Proxy-Authorization"], login)

    def test_a_tunnel_keeps_the_key_from_the_proxy_and_the_login_from_the_server(self):
        with self.proxy(writing(whole(), close=True)) as proxy:
            os.environ["https_proxy"] = f"http://ana:p%40ss@{proxy.address}"
            self.run_on(proxy, 0, "--endpoint", "https://model.test/v1")
        self.assertEqual((len(proxy.seen), len(proxy.tunnels), self.waits), (3, 2, []))
        for tunnel in proxy.tunnels:
            self.assertEqual(tunnel["path"], "model.test:443")
            self.assertEqual(tunnel["headers"]["Proxy-Authorization"], LOGIN)
            self.assertNotIn(KEY, str(tunnel["headers"]))
        for seen in proxy.seen:
            self.assertEqual(seen["path"], "/v1/chat/completions")
            self.assertEqual(seen["headers"]["Host"], "model.test")
            self.assertEqual(seen["headers"]["Authorization"], f"Bearer {KEY}")
            self.assertNotIn("Proxy-Authorization", seen["headers"])

    def test_the_password_of_a_proxy_need_not_be_escaped(self):
        for password in ("pa/ss", "pa#ss", "p[a]ss", "p@ss"):
            with self.subTest(password), self.proxy() as proxy:
                os.environ["https_proxy"] = f"http://ana:{password}@{proxy.address}/"
                self.run_on(proxy, 0, "--endpoint", "https://model.test/v1")
                login = proxy.tunnels[0]["headers"]["Proxy-Authorization"].split()[1]
                self.assertEqual(base64.b64decode(login).decode(), f"ana:{password}")

    def test_a_tunnel_is_tried_again_unless_the_proxy_wants_a_login(self):
        for status, tries, words in [(407, 1, "407.*password in https_proxy"), (502, 4, "502")]:
            with self.subTest(status), self.proxy() as proxy:
                proxy.tunnel_status = status
                os.environ["https_proxy"] = f"http://ana:wrong-word@{proxy.address}"
                said = self.run_on(proxy, 1, "--endpoint", "https://model.test/v1").err
                self.assertRegex(said, words)
                self.assertNotIn("wrong-word", said)
                self.assertEqual(len(proxy.tunnels), tries)

    def test_a_proxy_that_is_no_url_is_named(self):
        os.environ["https_proxy"] = "http://[proxy.test"
        said = self.cli(1, *RUN, "--endpoint", "https://model.test/v1", "--model", "tiny").err
        self.assertIn("https_proxy", said)

    def test_the_name_in_a_certificate_is_checked_through_a_tunnel(self):
        with self.proxy() as proxy:
            os.environ["https_proxy"] = proxy.address
            said = self.run_on(proxy, 1, "--endpoint", "https://other.test/v1").err
        self.assertIn("mismatch", said)
        self.assertEqual(proxy.seen, [])

    def test_a_host_in_no_proxy_is_called_directly(self):
        for listed in ("model.test", "other.test, .test", "model.test:81", "*"):
            with self.subTest(listed), self.proxy() as proxy:
                os.environ.update(http_proxy=proxy.address, no_proxy=listed)
                self.run_on(proxy, 1, "--endpoint", "http://model.test:81/v1")
                self.assertEqual(proxy.connections, [])
        self.assertEqual({*self.looked_up}, {("model.test", 81)})

    def test_loopback_takes_no_tunnel(self):
        with self.proxy() as proxy, self.server() as server:
            os.environ["https_proxy"] = proxy.address
            self.run_on(server, 0)
        self.assertEqual(proxy.connections, [])
