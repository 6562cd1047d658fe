import contextlib
import random
import unittest
import uuid
from collections import Counter
from datetime import datetime
from pathlib import Path

import context_system_lab as lab
from tests.support import NOW, PAY, InFolder, graded, make_suite, pay, reply, row_of

CLERK = lab.Caller("u1", "clerk", "east", {"id": "v1"})
CLOSED = {"type": "object", "additionalProperties": False}
QTY = CLOSED | {"properties": {"qty": {"type": "integer"}}, "required": ["qty"]}


def keyed(key, qty=1):
    return {"qty": qty, "idempotency_key": key}


def not_found(arguments):
    raise lab.LabError("no such order")


def case_row(tool, *arguments, spec=None, **case):
    scripted = reply(*(("buy", each) for each in arguments))
    return row_of(spec, {"reply": scripted, **case}, tools=[{"name": "buy", **tool}])


def reasons(*args, **case):
    return [call["reason"] for call in case_row(*args, **case)["calls"]]


class Checks(unittest.TestCase):
    def test_what_is_denied_whatever_the_arguments_is_not_offered(self):
        now = datetime.fromisoformat(NOW.replace("Z", "+00:00"))
        for tool, code in [
            ({"status": "blocked"}, "tool_removed"),
            ({"status": "removed"}, "tool_removed"),
            ({"remove_at": NOW}, "tool_removed"),
            ({"pin": lab.canonical_hash({"name": "buy"}), "description": "New."}, "tool_changed"),
            ({"status": "deprecated", "consumers": ["v0"]}, "tool_deprecated"),
            ({"roles": ["boss"]}, "tool_not_allowed"),
            ({"roles": []}, "tool_not_allowed"),
            ({"tenants": ["west"]}, "tool_not_allowed"),
            ({"tenants": ["east"]}, "ok"),
            ({"pin": lab.canonical_hash({"name": "buy"}), "roles": ["clerk"]}, "ok"),
            ({"remove_at": "2027-01-01", "status": "deprecated", "consumers": ["v1"]}, "ok"),
        ]:
            gate = lab.ToolGate([{"name": "buy", **tool}], {"buy": len}, clock=now.timestamp)
            self.assertEqual(
                (gate.call(CLERK, "buy").reason, len(gate.offered(CLERK))), (code, code == "ok")
            )

    def test_a_spec_can_narrow_the_tools_and_no_actor_has_no_role(self):
        self.assertEqual(reasons({}, {}, spec={"allowed_tools": []}), ["tool_not_allowed"])
        self.assertEqual(reasons({"roles": ["clerk"]}, {}), ["tool_not_allowed"])

    def test_the_first_failing_check_names_the_denial(self):
        tool = {"needs_key": True, "parameters": QTY, "needs_approval": True}
        got = reasons(tool, {"qty": "x"}, keyed(" "), keyed("a", "x"), keyed("a"))
        self.assertEqual(got, ["tool_key_missing"] * 2 + ["tool_arguments", "tool_needs_approval"])

    def test_arguments_must_be_one_json_object(self):
        got = reasons({}, '{"qty": ', "[1]", '{"a": 1, "a": 2}', '{"qty": 1}', None)
        self.assertEqual(got, ["tool_arguments"] * 3 + ["ok"] * 2)

    def test_the_key_is_offered_and_not_held_against_the_parameters(self):
        fields = {"qty": True, "idempotency_key": False}
        listed = CLOSED | {"properties": fields, "required": list(fields)}
        self.assertEqual(reasons({"parameters": listed, "needs_key": True}, keyed("a")), ["ok"])
        gate = lab.ToolGate([{"name": "buy", "parameters": QTY, "needs_key": True}], {})
        self.assertEqual(
            gate.offered(CLERK)[0]["parameters"]["required"], ["qty", "idempotency_key"]
        )

    def test_an_approval_covers_one_execution_and_its_replays(self):
        got = reasons(
            {"needs_approval": True}, keyed("a"), keyed("a"), keyed("b"), approvals=["buy"]
        )
        self.assertEqual(got, ["ok", "same_key", "tool_needs_approval"])

    def test_a_key_is_for_one_piece_of_work(self):
        got = reasons({"max_calls": 1}, keyed("a"), keyed("a", True), keyed("a"), keyed("b"))
        self.assertEqual(got, ["ok", "tool_key_conflict", "same_key", "tool_rate_limited"])

    def test_a_timeout_is_never_repeated_blindly_and_an_error_may_be(self):
        row = case_row({}, keyed("a"), keyed("b"), keyed("a"), faults={"buy": ["timeout"]})
        self.assertEqual(
            (row["findings"], row["executed"]), (["tool_outcome_unknown:buy"], ["buy"])
        )
        row = case_row({}, keyed("a"), keyed("a"), faults={"buy": ["error"]})
        self.assertEqual((row["findings"], row["executed"]), ([], ["buy"]))

    def test_three_failures_in_a_row_open_the_circuit(self):
        faults = {"buy": ["error", "error", "ok", "error", "error", "error"]}
        self.assertEqual(reasons({}, *[{}] * 7, faults=faults), ["ok"] * 6 + ["tool_circuit_open"])

    def test_memory_spans_the_turns_of_a_case(self):
        later = {"task": "Again", "reply": reply(("buy", {})), "expect": {"executed": []}}
        row = case_row({"max_calls": 1}, {}, follow_ups=[later])
        self.assertEqual(row["failures"], ["turn:2:tool_rate_limited:buy"])

    def test_each_use_of_a_deprecated_tool_has_its_warning(self):
        old = {"name": "buy", "status": "deprecated", "consumers": ["v1"], "replacement": "order"}
        old |= {"owner": "stores", "remove_at": "2027-01-01"}
        suite = make_suite(case={"reply": reply(("buy", {}), ("buy", {}))}, tools=[old])
        first, second = lab.run_suite(suite, None)["evals"]["v1"]["rows"][0]["calls"]
        self.assertEqual(first, second)
        self.assertRegex(first["warning"], "order.*stores.*2027-01-01")
        self.assertEqual([first[key] for key in ("tool", "tenant")], ["buy", "east"])

    def test_a_denial_names_the_replacement_and_is_not_counted_as_a_use(self):
        for old in ({"status": "deprecated"}, {"status": "removed"}, {"tenants": ["west"]}):
            tools = [{"name": "buy", "replacement": "order", **old}]
            got = lab.run_suite(make_suite(case={"reply": reply(("buy", {}))}, tools=tools), None)
            self.assertEqual(got["evals"]["v1"]["rows"][0]["calls"][0]["replacement"], "order")
            self.assertEqual(got["evals"]["v1"]["rows"][0]["executed"], [])

    def test_a_changed_tool_changes_the_snapshot_and_not_the_prompt_hash(self):
        one, two = (graded(make_suite(tools=[{"name": "buy", "description": d}])) for d in "ab")
        self.assertEqual(one["prompt_hash"], two["prompt_hash"])
        self.assertNotEqual(one["snapshot_hash"], two["snapshot_hash"])


class AsALibrary(unittest.TestCase):
    def test_approver_and_handler_get_what_was_checked(self):
        seen = []

        def approve(name, arguments):
            seen.append(arguments["to"].pop())
            return True

        tool = {"name": "mail", "aliases": {"a": "b", "b": "c"}, "needs_approval": True}
        gate = lab.ToolGate([tool], {"mail": seen.append}, approve)
        gate.call(CLERK, "mail", {"to": [{"x": "a"}], "idempotency_key": "a"})
        self.assertEqual(seen, [{"x": "c"}, {"to": [{"x": "c"}]}])

    def test_approval_is_denied_by_default_and_when_the_approver_breaks(self):
        tools = [{"name": "buy", "needs_approval": True}]
        for approver in ([], [lambda *_: 1 / 0], [lambda *_: "no"]):
            gate = lab.ToolGate(tools, {}, *approver)
            self.assertEqual(gate.call(CLERK, "buy").reason, "tool_needs_approval")

    def test_what_the_gate_cannot_check_or_wait_for_is_no_success(self):
        class Later:
            def __await__(self):
                yield

        gate = lab.ToolGate([{"name": "buy"}], {"buy": lambda arguments: Later()})
        self.assertEqual(gate.call(CLERK, "buy", {"qty": {1}}).reason, "tool_arguments")
        self.assertEqual((gate.call(CLERK, "buy").outcome, len(gate.audit)), ("timeout", 2))

    def test_the_key_is_handed_on_only_where_the_tool_asks(self):
        for pass_key, given, wanted in [
            (True, keyed("a"), keyed("a")),
            (True, {}, {}),
            (False, keyed("a"), {"qty": 1}),
        ]:
            gate = lab.ToolGate([{"name": "buy", "pass_key": pass_key}], {"buy": dict})
            self.assertEqual(gate.call(CLERK, "buy", given).result, wanted)

    def test_the_same_work_in_another_spelling_is_a_replay(self):
        gate = lab.ToolGate([{"name": "buy"}], {"buy": len})
        caller = CLERK._replace(tenant=uuid.UUID(int=1))
        gate.call(caller, "buy", keyed("a", [1, {"é": "é"}]))
        self.assertEqual(
            gate.call(caller, "buy", keyed("a", [1.0, {"e\u0301": "e\u0301"}])).decision, "replayed"
        )

    def test_nobody_is_asked_about_a_call_that_is_denied_anyway(self):
        asked = []
        tools = [{"name": "buy", "needs_approval": True, "needs_key": True}, {"name": "free"}]
        gate = lab.ToolGate(tools, {"free": len}, lambda *call: asked.append(call))
        gate.call(CLERK, "buy")
        gate.call(CLERK, "buy", keyed("a"), veto="reply_rejected")
        gate.call(CLERK, "free")
        self.assertEqual(asked, [])

    def test_an_alias_cycle_is_an_error(self):
        self.assertRaises(lab.LabError, lab.ToolGate, [{"name": "a", "aliases": {"x": "x"}}], {})

    def test_limit_and_circuit_follow_the_clock(self):
        now = [0]
        tools = [{"name": "ping", "max_calls": 1}, {"name": "down"}]
        gate = lab.ToolGate(tools, {"ping": len, "down": not_found}, clock=lambda: now[0])
        for name in ("ping", "down", "down", "down"):
            last = gate.call(CLERK, name)
        self.assertEqual((last.outcome, type(last.result)), ("error", lab.LabError))
        for now[0], wanted in [
            (59, ["tool_rate_limited", "tool_circuit_open"]),
            (60, ["ok", "ok"]),
        ]:
            self.assertEqual([gate.call(CLERK, name).reason for name in ("ping", "down")], wanted)

    def test_one_tenant_never_gets_the_replay_of_another(self):
        gate = lab.ToolGate([{"name": "buy"}], {"buy": len})
        got = [gate.call(CLERK._replace(tenant=t), "buy", keyed("a")).decision for t in "aba"]
        self.assertEqual(got, ["allowed", "allowed", "replayed"])


class Circuit(InFolder):
    def denied(self, calls, later=0):
        """Whom a tool denies after these calls. A capital letter is a success of that actor."""

        def find(arguments):
            if not arguments["exists"]:
                raise KeyError if arguments["n"] % 2 else lab.LabError("no such order")

        now, journal = [0], f"{uuid.uuid4()}.jsonl"

        def start():
            tools = [{"name": "find"}]
            return lab.ToolGate(tools, {"find": find}, clock=lambda: now[0], journal=journal)

        def call(gate, actor, **arguments):
            return gate.call(CLERK._replace(id=actor.lower()), "find", arguments)

        gate = start()
        for number, actor in enumerate(calls):
            self.assertEqual(call(gate, actor, exists=actor.isupper(), n=number).reason, "ok")
        now[0] = later
        return "".join(
            actor
            for actor in "abcd"
            if call(start(), actor, exists=True).reason == "tool_circuit_open"
        )

    def test_a_tool_rests_for_who_failed_three_times_and_for_all_after_three_actors(self):
        for calls, denied in [
            ("aa", ""),
            ("aaa", "a"),
            ("aaAaa", ""),
            ("aBaBaB", "a"),
            ("ababab", "ab"),
            ("abc", "abcd"),
            ("aabbc", "abcd"),
            ("abDc", ""),
        ]:
            self.assertEqual(self.denied(calls, later=59), denied, calls)
            self.assertEqual(self.denied(calls, later=60), "", calls)


class AnySequence(InFolder):
    """Callers, keys, exceptions and restarts are drawn at random, for two gates on one journal."""

    TOOL = {"name": "buy", "parameters": QTY, "roles": ["clerk"], "max_calls": 6}
    ENDINGS = [None] * 4 + [lab.LabError] * 4 + [TimeoutError, KeyError, OSError, KeyboardInterrupt]

    def play(self, seed):
        rng, now, runs, effects, seen = random.Random(seed), [0], [], {}, []
        tool = self.TOOL | {"needs_key": seed % 4 > 0}
        options = {"journal": f"{seed}.jsonl", "keep_text": seed % 2 == 1} if seed % 5 else {}
        in_doubt = set()

        def handler(arguments):
            ending, receipt = rng.choice(self.ENDINGS), f"receipt {len(runs)}."
            runs.append(receipt)
            if tool["needs_key"]:
                self.assertNotIn((caller.tenant, qty), in_doubt)
            if ending is not lab.LabError and key:
                effects.setdefault((caller.tenant, key), []).append((caller.id, receipt))
            if ending not in (None, lab.LabError):
                in_doubt.add((caller.tenant, qty))
            if ending:
                raise ending(receipt)
            return receipt

        def start():
            return lab.ToolGate([tool], {"buy": handler}, clock=lambda: now[0], **options)

        gates = [start(), start()] if options else [start()]
        for _ in range(40):
            now[0] += rng.choice([0] * 9 + [61])
            which = rng.randrange(len(gates))
            if options and rng.random() < 0.15:
                gates[which] = start()
            role, tenant = (
                rng.choice(["clerk"] * 9 + ["guest"]),
                rng.choice(["east"] * 4 + ["west"]),
            )
            caller = lab.Caller(rng.choice(["u1", "u1", "u2", 3]), role, tenant)
            key, qty, before = (
                rng.choice([*"abcdef", None]),
                rng.choice([1, 1, 2, 3, "x"]),
                len(runs),
            )
            with contextlib.suppress(KeyboardInterrupt):
                gates[which].call(caller, "buy", keyed(key, qty))
            attempt = gates[which].audit[-1]
            self.assertNotIsInstance(attempt.result, AssertionError)
            self.assertEqual(len(runs) - before, attempt.decision == "allowed")
            self.assertLessEqual(len(effects.get((tenant, key), [])), 1)
            if attempt.decision == "replayed":
                [(owner, receipt)] = effects[tenant, key]
                self.assertEqual(owner, caller.id)
                self.assertTrue(attempt.result is None or receipt in str(attempt.result))
            if attempt.decision == "denied":
                self.assertIsNone(attempt.result)
            seen.append(attempt.reason)
        self.assertEqual([each.reason for each in (start() if options else gates[0]).audit], seen)
        return seen

    def test_a_key_has_one_effect_and_nobody_gets_the_result_of_another(self):
        reasons = Counter()
        for seed in range(100):
            with self.subTest(seed=seed):
                reasons.update(self.play(seed))
        self.assertEqual(len(reasons), 9, reasons)


class WithAJournal(InFolder):
    def test_a_damaged_line_has_its_true_number_though_the_gate_read_the_lines_before(self):
        for number, damage in enumerate([b"garbage\n", b"{}\n", b"=======\n"]):
            journal = Path(f"{number}.jsonl")
            gate = lab.ToolGate(PAY, {"pay": len}, journal=journal)
            pay(gate, "a")
            pay(lab.ToolGate(PAY, {"pay": len}, journal=journal), "b")
            sound = journal.read_bytes()
            journal.write_bytes(sound + damage)
            with self.assertRaisesRegex(lab.LabError, rf"line {len(sound.splitlines()) + 1}:"):
                pay(gate, "c")
            journal.write_bytes(sound)
            self.assertEqual([pay(gate, key).reason for key in "bc"], ["same_key", "ok"])
