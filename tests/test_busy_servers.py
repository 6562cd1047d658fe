"""A run finishes on a server that limits its rate, or that answers one request at a time."""

import contextlib
import itertools
import socket
import threading
import time
from unittest import mock

from tests.server import Server, completion, hang, last_said
from tests.support import InFolder, own_suite, queries, save

CARD = completion("card")
LIMITED = 429, {"error": {"message": "Slow down."}}
PATIENCE = 10  # seconds; only a test that fails waits so long


def hang_up(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


def meet(barrier):
    with contextlib.suppress(threading.BrokenBarrierError):
        barrier.wait(PATIENCE)


class Race:
    """The first case gets a fault many times. While it waits, another case is answered."""

    def __init__(self, fault, times):
        self.fault, self.times, self.lost = fault, times, 0
        self.may_answer, self.arrived = threading.Semaphore(0), threading.Semaphore(0)
        self.has_waited = False

    def answer(self, body):
        if "Card 0?" not in last_said(body):
            self.arrived.release()
            self.may_answer.acquire(timeout=PATIENCE)
            return CARD
        if self.lost == self.times:
            self.may_answer.release(99)
            return CARD
        self.lost += 1
        if self.fault[0] == 500 and self.lost == 4:
            self.may_answer.release(99)
        return self.fault[1]

    def sleep(self, seconds):
        if not self.has_waited:
            self.has_waited = self.arrived.acquire(timeout=PATIENCE)
        self.may_answer.release()
        self.arrived.acquire(timeout=PATIENCE)  # the next request shows that the last has ended


class Busy(InFolder):
    def ran(self, code, answer, cases, *more, sleep=lambda seconds: None):
        save(own_suite(cases=queries(cases)))
        with Server(answer) as self.server, mock.patch.object(time, "sleep", sleep):
            return self.cli(code, "run", "suite.json", *self.server.flags, "--fresh", *more)

    def test_a_call_keeps_its_tries_while_other_calls_succeed(self):
        faults = [(status, (status, b"")) for status in (408, 409, 429, 502, 503)]
        for fault in [*faults, (None, hang_up)]:
            with self.subTest(fault):
                race = Race(fault, times=7)
                self.ran(0, race.answer, 12, "--jobs", 2, sleep=race.sleep)
                self.assertEqual(len(self.server.seen), 12 + 7)

    def test_a_500_is_paid_for_four_times_however_many_others_succeed(self):
        race = Race((500, (500, {"error": "Failed to parse input at pos 3"})), times=7)
        done = self.ran(2, race.answer, 12, "--jobs", 2, sleep=race.sleep)
        self.assertEqual(race.lost, 4)
        self.assertIn("passed 11 of 12", done.out)

    def test_a_server_that_stays_busy_ends_the_job(self):
        for answered in (0, 6):
            count = itertools.count()
            done = self.ran(
                1, lambda body, c=count, n=answered: CARD if next(c) < n else LIMITED, 40
            )
            self.assertIn("HTTP 429: Slow down.", done.err)
            self.assertLessEqual(len(self.server.seen), answered + 4 * (4 + answered))

    def has_company_after(self, fault, *more):
        """Give four calls at once a fault. Say whether the next two calls are then made at once."""
        count, together, joined = itertools.count(), threading.Barrier(4), threading.Event()
        found = []

        def answer(body):
            number = next(count)
            if number < 4:
                meet(together)
                return fault
            if number == 4:
                found.append(joined.wait(PATIENCE if fault == (503, b"") else 0.2))
            joined.set()
            return CARD

        self.ran(0, answer, 6, *more)
        return found[0]

    def test_a_429_or_a_timeout_makes_the_whole_run_send_fewer_calls(self):
        self.assertFalse(self.has_company_after(LIMITED))
        self.assertFalse(self.has_company_after(hang, "--timeout", 1))

    def test_another_fault_does_not(self):
        self.assertTrue(self.has_company_after((503, b"")))

    def assert_ends_at_full_pace(self, jobs, refusals, rounds):
        """The last calls are answered only once `jobs` of them are there together."""
        count, together = itertools.count(), threading.Barrier(jobs)
        refused = threading.Event()

        def answer(body):
            number = next(count) - refusals
            if number >= 0:
                refused.wait(PATIENCE)  # or the successes might come before the run slows down
            if number >= jobs * rounds:
                meet(together)
            return LIMITED if number < 0 else CARD

        self.ran(0, answer, jobs * (rounds + 1), "--jobs", jobs, sleep=lambda _: refused.set())
        self.assertFalse(together.broken, f"{jobs} calls were never made at once again")

    def test_successes_bring_the_run_back_up_to_its_jobs(self):
        self.assert_ends_at_full_pace(jobs=4, refusals=3, rounds=4)

    def test_one_stray_429_does_not_slow_the_rest_of_a_run(self):
        for jobs in (2, 8, 32):
            with self.subTest(jobs=jobs):
                self.assert_ends_at_full_pace(jobs, refusals=1, rounds=3)

    def test_a_run_finishes_on_a_server_that_serves_one_call_and_refuses_the_rest(self):
        worker = threading.Lock()

        def answer(body):
            if not worker.acquire(blocking=False):
                return LIMITED
            threading.Event().wait(0.01)
            worker.release()
            return CARD

        def sleep(seconds):
            threading.Event().wait(seconds / 100)

        self.assertIn("passed 30 of 30", self.ran(0, answer, 30, sleep=sleep).out)
