"""A key has one effect, whatever happens to the call, the process or the other threads."""

import threading
import uuid
from unittest import mock
from urllib.error import HTTPError, URLError

import context_system_lab as lab
from tests.support import PAY, PAYER, InFolder, pay


def error(name, *causes):
    """An exception as a client library names it."""
    return type(name, (Exception,), {})(*causes)


def gate_raising(*errors, **options):
    return lab.ToolGate(PAY, {"pay": mock.Mock(side_effect=[*errors, "paid"])}, **options)


class UnknownOutcomes(InFolder):
    def test_only_a_lab_error_frees_the_key(self):
        wrapping = RuntimeError()
        wrapping.__cause__ = lab.LabError("no such receipt")
        unknown = [KeyError("id"), ValueError(), StopIteration(), MemoryError(), wrapping]
        unknown += [TimeoutError(), ConnectionRefusedError(), URLError(TimeoutError())]
        unknown += [HTTPError("", 502, "Bad Gateway", {}, None), error("LabError")]
        failed = [lab.LabError("no funds"), type("NoFunds", (lab.LabError,), {})("none")]
        for number, each in enumerate(unknown + failed):
            gate = gate_raising(each, journal=f"{number}.jsonl")
            first = pay(gate, "a")
            self.assertIs(first.result, each)
            got = (first.outcome, pay(gate_raising(journal=f"{number}.jsonl"), "a").decision)
            wanted = ("timeout", "replayed") if each in unknown else ("error", "allowed")
            self.assertEqual(got, wanted, repr(each))

    def test_a_handler_that_is_missing_or_async_had_no_effect(self):
        async def later(arguments):
            return "paid"

        never_run = later({})
        self.addCleanup(never_run.close)
        for handlers in ({}, {"pay": lambda arguments: never_run}):
            gate = lab.ToolGate(PAY, handlers)
            self.assertEqual(pay(gate, "a").outcome, "error")
            handlers["pay"] = len
            self.assertEqual(pay(gate, "a").outcome, "ok")

    def reasons_after_a_doubt(self, tool, restarts):
        """Who may repeat work of unknown outcome: its actor, and another, 59 s and 60 s later."""
        now, journal = [0], f"{uuid.uuid4()}.jsonl"
        handlers = {"pay": mock.Mock(side_effect=[KeyError, "paid", "paid", "paid"])}

        def start():
            return lab.ToolGate([tool], handlers, clock=lambda: now[0], journal=journal)

        gate, reasons = start(), []
        pay(gate, "first")
        for now[0], actor in [(59, "u1"), (59, "u2"), (60, "u1"), (10**9, "u2")]:
            gate = start() if restarts else gate
            arguments = {"eur": 5, "idempotency_key": f"{now[0]} {actor}"}
            reasons.append(gate.call(PAYER._replace(id=actor), "pay", arguments).reason)
        return reasons

    def test_work_that_needs_a_key_is_denied_to_all_for_good(self):
        for restarts in (False, True):
            got = self.reasons_after_a_doubt({"name": "pay", "needs_key": True}, restarts)
            self.assertEqual(got, ["tool_outcome_unknown"] * 4)

    def test_other_work_is_denied_only_to_that_actor_and_for_the_period(self):
        for restarts in (False, True):
            got = self.reasons_after_a_doubt({"name": "pay"}, restarts)
            self.assertEqual(got, ["tool_outcome_unknown", "ok", "ok", "ok"])

    def test_an_interrupt_passes_through_and_is_on_record(self):
        gate = gate_raising(KeyboardInterrupt())
        self.assertRaises(KeyboardInterrupt, pay, gate, "a")
        self.assertEqual([each.outcome for each in gate.audit], ["timeout"])
        self.assertEqual(pay(gate, "a").decision, "replayed")

    def test_a_slow_handler_or_approver_holds_up_only_its_own_key(self):
        for slow in ("handler", "approver"):
            entered, release, runs = threading.Event(), threading.Event(), []

            def wait(who, arguments, slow=slow, entered=entered, release=release, runs=runs):
                runs.append((who, arguments["eur"]))
                if who == slow and len(runs) <= 2:
                    entered.set()
                    return release.wait(60)
                return True

            tools = [{"name": "pay", "needs_approval": True}]
            handlers = {"pay": lambda arguments, wait=wait: wait("handler", arguments)}
            gate = lab.ToolGate(
                tools, handlers, lambda _, a, wait=wait: a["eur"] == 6 or wait("approver", a)
            )
            threads = [threading.Thread(target=pay, args=(gate, "a")) for _ in range(2)]
            for thread in threads:
                thread.start()
            self.assertTrue(entered.wait(60))
            runs += [None] * 2
            self.assertEqual(pay(gate, "b", 6).outcome, "ok")
            release.set()
            for thread in threads:
                thread.join(60)
            self.assertEqual(runs.count(("handler", 5)), 1)

    def test_a_key_at_work_in_one_gate_holds_up_no_other_gate(self):
        other = gate_raising()

        def pay_elsewhere(arguments):
            thread = threading.Thread(target=pay, args=(other, "a"), daemon=True)
            thread.start()
            thread.join(20)
            return [attempt.result for attempt in other.audit]

        self.assertEqual(pay(lab.ToolGate(PAY, {"pay": pay_elsewhere}), "a").result, ["paid"])

    def test_the_same_work_without_a_key_may_run_side_by_side(self):
        def handler(arguments):
            if not inner:
                inner.append(None)
                inner.append(gate.call(PAYER, "pay"))
                raise TimeoutError

        inner = []
        gate = lab.ToolGate(PAY, {"pay": handler})
        gate.call(PAYER, "pay")
        self.assertEqual(inner[1].outcome, "ok")
        self.assertEqual(gate.call(PAYER, "pay").reason, "tool_outcome_unknown")

    def test_the_oldest_attempts_are_forgotten_and_no_key_is(self):
        gate = lab.ToolGate([{"name": "pay"}], {"pay": len})
        for number in range(100_001):
            pay(gate, str(number), number)
        self.assertEqual((len(gate.audit), gate.audit[0].arguments), (10_000, {"eur": 90_001}))
        self.assertEqual(pay(gate, "0", 0).decision, "replayed")

    def test_calls_without_a_key_do_not_wait_for_each_other(self):
        together = threading.Barrier(2, timeout=20)
        gate = lab.ToolGate(PAY, {"pay": lambda arguments: together.wait()})
        other = threading.Thread(target=gate.call, args=(PAYER, "pay"))
        other.start()
        gate.call(PAYER, "pay")
        other.join()
        self.assertEqual([attempt.outcome for attempt in gate.audit], ["ok", "ok"])


class Owners(InFolder):
    def gate(self, handler=lambda arguments: "paid"):
        tools, handlers = [{"name": "pay"}, {"name": "mail"}], {"pay": handler, "mail": len}
        return lab.ToolGate(tools, handlers, journal="j.jsonl", keep_text=True)

    def call(self, gate, actor, key="1", tool="pay"):
        return gate.call(PAYER._replace(id=actor), tool, {"idempotency_key": key})

    def test_a_key_belongs_to_its_actor_whatever_the_type_of_the_id(self):
        actors = ["ana", "Ana", "", None, 7, uuid.UUID(int=7), ("east", 7), "Conceic\u0327a\u0303o"]
        gate = self.gate()
        for key, actor in enumerate(actors):
            self.call(gate, actor, str(key))
        for each in (gate, self.gate()):
            for key, owner in enumerate(actors):
                got = [self.call(each, actor, str(key)) for actor in actors]
                wanted = [
                    ("same_key", "paid") if actor == owner else ("tool_key_conflict", None)
                    for actor in actors
                ]
                self.assertEqual([(call.reason, call.result) for call in got], wanted, owner)

    def test_a_key_is_free_for_another_tool_and_after_no_effect(self):
        gate = self.gate(mock.Mock(side_effect=[lab.LabError("no funds"), "paid"]))
        self.call(gate, "ana")
        self.assertEqual(self.call(gate, "bia").outcome, "ok")
        self.assertEqual(self.call(gate, "ana").reason, "tool_key_conflict")
        self.assertEqual(self.call(gate, "ana", tool="mail").outcome, "ok")
