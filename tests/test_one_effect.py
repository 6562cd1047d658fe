"""A key has one effect, whatever happens to the call, the process or the other threads."""

import json
import threading
from pathlib import Path
from unittest import mock
from urllib.error import URLError

import context_system_lab as lab
from tests.support import ROOT, InFolder

CLERK = lab.Caller("u1", "clerk", "east", {"id": "v1"})
PAY = [{"name": "pay", "version": "3", "max_calls": 3}]
KILLED = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
import context_system_lab as lab
gate = lab.ToolGate({PAY}, {{"pay": lambda _: os._exit(9)}}, journal="j.jsonl")
gate.call(lab.Caller(tenant="east"), "pay", {{"eur": 5, "idempotency_key": "a"}})
"""


def pay(gate, key, eur=5):
    return gate.call(CLERK, "pay", {"eur": eur, "idempotency_key": key})


def error(name, *causes):
    """An exception as a client library names it."""
    return type(name, (Exception,), {})(*causes)


def gate_raising(*errors, **options):
    return lab.ToolGate(PAY, {"pay": mock.Mock(side_effect=[*errors, "paid"])}, **options)


def journal():
    return [json.loads(line) for line in Path("j.jsonl").read_text("utf-8").splitlines()]


class UnknownOutcomes(InFolder):
    def test_only_what_may_have_arrived_is_never_run_again(self):
        circular = ValueError()
        circular.__cause__ = circular
        unknown = [error("ReadTimeout"), error("RemoteProtocolError"), ConnectionResetError()]
        unknown += [
            URLError(TimeoutError()),
            error("APIConnectionError"),
            error("Sdk", BrokenPipeError()),
        ]
        failed = [ValueError(), circular, error("ConnectionError", ConnectionRefusedError())]
        for each in unknown + failed:
            gate = gate_raising(each)
            got = (pay(gate, "a").outcome, pay(gate, "a").decision)
            wanted = ("timeout", "replayed") if each in unknown else ("error", "allowed")
            self.assertEqual(got, wanted, repr(each))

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
            self.assertEqual(lab.KEY_LOCKS.locks, {})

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
                inner.append(gate.call(CLERK, "pay"))
                raise TimeoutError

        inner = []
        gate = lab.ToolGate(PAY, {"pay": handler})
        gate.call(CLERK, "pay")
        self.assertEqual(inner[1].outcome, "ok")
        self.assertEqual(gate.call(CLERK, "pay").reason, "tool_outcome_unknown")

    def test_memory_is_bounded(self):
        with mock.patch.multiple(lab, MOST_AUDIT=5, MOST_KEYS=3):
            gate = lab.ToolGate([{"name": "pay"}], {"pay": len})
            for number in range(20):
                pay(gate, str(number), number)
        past = gate.memory.pasts["pay"]
        sizes = [
            len(each) for each in (gate.audit, past.keys, past.unsettled, past.running, past.starts)
        ]
        self.assertEqual(sizes, [5, 3, 0, 0, 0])

    def test_calls_without_a_key_do_not_wait_for_each_other(self):
        together = threading.Barrier(2, timeout=20)
        gate = lab.ToolGate(PAY, {"pay": lambda arguments: together.wait()})
        other = threading.Thread(target=gate.call, args=(CLERK, "pay"))
        other.start()
        gate.call(CLERK, "pay")
        other.join()
        self.assertEqual([attempt.outcome for attempt in gate.audit], ["ok", "ok"])


class Journal(InFolder):
    def gate(self, handler=lambda arguments: "receipt-77", **options):
        return lab.ToolGate(PAY, {"pay": handler}, journal="j.jsonl", **options)

    def test_a_kill_in_the_handler_is_an_unknown_outcome_after_the_restart(self):
        self.process(9, KILLED, script="-c")
        gate = self.gate()
        self.assertEqual(
            [(each.decision, each.outcome) for each in gate.audit], [("allowed", "timeout")]
        )
        self.assertEqual(
            [pay(gate, key).reason for key in "ab"], ["same_key", "tool_outcome_unknown"]
        )

    def test_keys_limits_and_the_audit_outlive_a_gate_and_are_shared(self):
        one, two = self.gate(), self.gate()
        got = [pay(gate, key).reason for gate, key in zip([one, two] * 2, "aabc", strict=True)]
        self.assertEqual(got, ["ok", "same_key", "ok", "ok"])
        with open("j.jsonl", "ab") as file:
            file.write(b'{"format": 1, "at')
        later = self.gate()
        self.assertEqual([each.reason for each in later.audit], got)
        self.assertEqual(
            [pay(later, "d").reason, pay(later, "a", 6).reason],
            ["tool_rate_limited", "tool_key_conflict"],
        )
        self.assertEqual(len(self.gate().audit), 6)

    def test_a_line_has_time_spec_and_version_and_no_text_unless_asked(self):
        pay(self.gate(clock=lambda: 12), "order-77", "seventy")
        started, ended = journal()
        facts = [ended[key] for key in ("at", "spec", "version", "actor", "outcome")]
        self.assertEqual((started["decision"], facts), ("started", [12, "v1", "3", "u1", "ok"]))
        self.assertNotRegex(str(journal()), "order-77|seventy|receipt")
        pay(self.gate(keep_text=True), "b")
        self.assertEqual(journal()[-1]["arguments"], {"eur": 5})
        self.assertEqual(pay(self.gate(), "b").result, "receipt-77")

    def test_any_result_can_be_kept(self):
        deep = []
        for _ in range(70):
            deep = [deep]
        for key, result in [("a", deep), ("b", float("nan"))]:
            pay(self.gate(lambda _, r=result: r, keep_text=True), key)
            self.assertEqual(pay(self.gate(), key).result, str(result))
