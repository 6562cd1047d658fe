"""The journal of a tool gate keeps its keys, limits and audit across processes."""

import json
import os
import tracemalloc
from pathlib import Path

import context_system_lab as lab
from tests.support import PAY, ROOT, InFolder, pay

WITH_KEY = {"idempotency_key": "k"}
KILLED = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
import context_system_lab as lab
gate = lab.ToolGate({PAY}, {{"pay": lambda _: os._exit(9)}}, journal="j.jsonl")
gate.call(lab.Caller("u1", tenant="east"), "pay", {{"eur": 5, "idempotency_key": "a"}})
"""


def journal():
    return [json.loads(line) for line in Path("j.jsonl").read_text("utf-8").splitlines()]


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

    def test_a_journal_is_opened_in_less_memory_than_its_size(self):
        gate = lab.ToolGate([{"name": "pay"}], {"pay": len}, journal="j.jsonl", keep_text=True)
        pay(gate, "a", "x" * 2_000)
        started, ended = journal()
        # The arguments of a "started" line are needed by no replay and no audit.
        del ended["arguments"]
        with open("j.jsonl", "a") as file:
            for number in range(2_000):
                change = {"key": f"key {number}", "job": f"job {number}"}
                file.writelines(json.dumps(line | change) + "\n" for line in (started, ended))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.assertEqual(len(self.gate().audit), 2_001)
        self.assertLess(tracemalloc.get_traced_memory()[1], os.path.getsize("j.jsonl") / 2)

    def test_the_lines_before_a_damaged_one_count_once_after_the_repair(self):
        gate = self.gate()
        for key in "ab":
            pay(self.gate(), key)
        sound = Path("j.jsonl").read_bytes()
        Path("j.jsonl").write_bytes(sound + b"garbage\n")
        for _ in range(2):
            self.assertRaises(lab.LabError, pay, gate, "c")
        Path("j.jsonl").write_bytes(sound)
        self.assertEqual([pay(gate, key).reason for key in "cd"], ["ok", "tool_rate_limited"])
        self.assertEqual(len(gate.audit), 4)


class SharedJournal(InFolder):
    def gate(self, handler):
        return lab.ToolGate([{"name": "pay"}], {"pay": handler}, journal="gate.jsonl")

    def test_one_effect_after_a_change_of_folder_and_a_rename(self):
        paid = []
        one, two = self.gate(paid.append), self.gate(paid.append)
        Path("gate.jsonl").rename("old.jsonl")
        os.mkdir("sub")
        os.chdir("sub")
        decisions = [gate.call(lab.Caller(), "pay", WITH_KEY).decision for gate in (one, two)]
        self.assertEqual((decisions, len(paid)), (["allowed", "replayed"], 1))
        Path("../old.jsonl").unlink()
        with self.assertRaisesRegex(lab.LabError, "moved away"):
            one.call(lab.Caller(), "pay", {})
        self.assertEqual(len(paid), 1)

    def test_a_key_that_is_still_running_gets_a_clear_answer(self):
        other = self.gate(self.fail)
        first = self.gate(lambda _: other.call(lab.Caller(), "pay", WITH_KEY))
        second = first.call(lab.Caller(), "pay", WITH_KEY).result
        self.assertEqual((second.decision, second.took_effect), ("replayed", False))
        self.assertIn("still running", second.warning)
