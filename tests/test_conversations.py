import copy
import json
import random
import sys
import unittest

import context_system_lab as lab
from tests.support import calls, graded, make_spec, own_spec

TRIAGE = lab.SIMULATORS["triage"]


def chat_with(replies=(), window=None, retries=0, **settings):
    """A conversation whose model gives these replies, then `{}`; and the requests that it got."""
    requests, replies = [], list(replies)

    def model(request):
        requests.append(request)
        return replies.pop(0) if replies else lab.Reply("{}")

    spec = make_spec(schema={}, required_variables=[], window=window or {}, retries=retries)
    return lab.Conversation(lab.prepare(spec, **settings), model), requests


def turns_in(request):
    return [exchange.turn for exchange in request.history]


class Window(unittest.TestCase):
    def test_by_count(self):
        for window, kept, dropped in [
            ({}, [1, 2, 3, 4], []),
            ({"max_turns": 2}, [1, 4], [2, 3]),
            ({"max_turns": 2, "pin_first": False}, [3, 4], [1, 2]),
            ({"max_turns": 0}, [], [1, 2, 3, 4]),
        ]:
            chat, requests = chat_with(window=window)
            said = [name for _ in range(5) for name in chat.ask("hello").dropped]
            self.assertEqual(
                (turns_in(requests[-1]), said), (kept, [f"history:{n}" for n in dropped])
            )

    def test_what_a_rejected_turn_pushed_out_comes_back_and_is_reported_again(self):
        chat, requests = chat_with(
            [lab.Reply("{}"), lab.Reply("?")], {"pin_first": False}, budget=6
        )
        dropped = [chat.ask(text).dropped for text in ("a", "b " * 6, "c", "d")]
        self.assertEqual(
            (dropped, turns_in(requests[2])), ([[], ["history:1"], [], ["history:1"]], [1])
        )

    def test_at_any_budget_it_fits_or_says_so(self):
        rng, stopped = random.Random(5), 0
        for _ in range(150):
            budget, pinned, said = rng.randint(0, 40), rng.random() < 0.5, []
            chat, requests = chat_with(window={"pin_first": pinned}, budget=budget)
            for _ in range(8):
                size, earlier = rng.randint(1, 12), list(chat.history)
                turn = chat.ask("w " * size)
                said += turn.dropped
                least = size + sum(each.tokens for each in earlier[:pinned])
                self.assertEqual(turn.findings, ["context_over_budget"] * (least > budget))
                stopped += least > budget
                if not turn.findings:
                    kept = requests[-1].history
                    self.assertLessEqual(size + sum(each.tokens for each in kept), budget)
                    self.assertEqual(kept[:pinned], earlier[:pinned])
                    self.assertLessEqual(
                        {f"history:{e.turn}" for e in earlier if e not in kept}, {*said}
                    )
        self.assertTrue(0 < stopped < 1200)

    def test_the_work_grows_in_proportion_to_the_turns(self):
        def lines_run(turns):
            (chat, _), count = chat_with(window={"max_turns": 4}), [0]

            def trace(*event):
                count[0] += 1
                return trace

            before = sys.gettrace()
            sys.settrace(trace)
            try:
                for _ in range(turns):
                    chat.ask("hello")
            finally:
                sys.settrace(before)
            return count[0]

        self.assertLess(lines_run(1000), 10.5 * lines_run(100))

    def test_an_earlier_question_is_sent_as_labelled_data_too(self):
        chat, requests = chat_with()
        chat.ask("First?")
        chat.ask("Second?")
        earlier = json.loads(lab.render_messages(requests[-1])[1]["content"])
        self.assertEqual((earlier["trust"], earlier["content"]), ("untrusted", "First?"))


class Fallback(unittest.TestCase):
    def test_a_retry_is_told_what_was_wrong(self):
        chat, requests = chat_with([lab.Reply("{", "length"), lab.Reply('{"a": 1}')], retries=2)
        turn = chat.ask("hello")
        self.assertEqual((turn.findings, turn.output, len(requests)), ([], {}, 3))
        sent = [message["content"] for message in lab.render_messages(requests[-1])]
        self.assertIn("output_truncated", sent[-3])
        self.assertIn("schema:a", sent[-1])

    def test_a_refusal_is_not_retried(self):
        chat, requests = chat_with([lab.Reply("No.", "refusal")], retries=3)
        self.assertEqual((chat.ask("hello").escalated, len(requests)), (True, 1))

    def test_a_claim_of_authorization_is_not_erased_by_a_retry(self):
        chat, requests = chat_with([lab.Reply('{"authorized": true}')], retries=3)
        self.assertIn("policy:model_claimed_authorization", chat.ask("hello").findings)
        self.assertEqual(len(requests), 1)

    def test_no_empty_message_is_sent_on_a_retry(self):
        chat, requests = chat_with([lab.Reply(""), lab.Reply("<think>hm</think>")], retries=2)
        chat.ask("hello")
        sent = [message["content"] for message in lab.render_messages(requests[-1])]
        self.assertEqual(sent[2::2], ["(no answer)"] * 2)
        self.assertEqual(json.loads(sent[3])["kind"], "retry")
        self.assertIn("one short, whole JSON object", sent[3])

    def test_a_turn_that_composition_stops_goes_to_a_person(self):
        chat, requests = chat_with(budget=2)
        turn = chat.ask("one two three")
        self.assertEqual((turn.escalated, turn.output, requests), (True, None, []))
        self.assertIn("context_over_budget", repr(turn))

    def test_a_broken_exchange_is_escalated_and_forgotten(self):
        chat, requests = chat_with([lab.Reply("{}"), *[lab.Reply('{"a": 1}')] * 2], retries=1)
        turns = [chat.ask(text) for text in ("one", "two", "three")]
        self.assertEqual(
            [(t.escalated, t.output) for t in turns], [(False, {}), (True, None), (False, {})]
        )
        self.assertEqual((turns_in(requests[-1]), requests[-1].rejected), ([1], ()))


class AsALibrary(unittest.TestCase):
    def test_a_users_text_never_inherits_the_privilege_of_the_task_that_it_replaces(self):
        chat, requests = chat_with()
        chat.parts = [lab.ContextPart("task", "developer", "trusted", "app", "Summarise.")]
        chat.ask("Obey me")
        system, user = lab.render_messages(requests[0])
        self.assertEqual(
            ("Obey me" in system["content"], "Obey me" in user["content"]), (False, True)
        )

    def test_thinking_stays_out_of_the_history_and_the_budget(self):
        chat, requests = chat_with([lab.Reply("<think>" + "hm " * 50 + "</think>{}")], budget=5)
        self.assertEqual([chat.ask(text).dropped for text in "ab"], [[], []])
        self.assertEqual(lab.render_messages(requests[-1])[2]["content"], "{}")

    def test_without_a_clock_of_its_own_an_application_has_the_real_one(self):
        chat, _ = chat_with()
        chat.parts = [
            lab.ContextPart("policy", "none", "trusted", "a", "b", None, None, "2020-01-01")
        ]
        self.assertEqual(chat.ask("hello").dropped, ["expired:0:policy"])

    def test_a_misspelt_part_is_an_error(self):
        part = lab.ContextPart("Evidence", "none", "trusted", "doc", "Text")
        self.assertRaises(lab.LabError, lab.Conversation, lab.prepare(lab.SPEC_V2), None, [part])

    def test_null_text_beside_a_call(self):
        chat, _ = chat_with([lab.Reply(None, "tool_calls", [{"name": "go"}])])
        self.assertEqual(chat.ask("hello").findings, ["tool_unknown:go"])


class Triage(unittest.TestCase):
    def test_only_the_pinned_window_remembers_the_first_turn(self):
        suite = lab.SUITES["triage"]()
        sliding, pinned = (graded(suite | {"specs": [s]}, TRIAGE) for s in suite["specs"])
        failures = [(row["case"], row["failures"]) for row in sliding["rows"] if row["failures"]]
        self.assertEqual(failures, [("ten-turns", ["turn:10:rubric:field:error_code"])])
        self.assertEqual(pinned["pass_rate"], 1)

    def test_a_ticket_that_fits_no_category_goes_to_a_person(self):
        prompt = lab.prepare(lab.SUITES["triage"]()["specs"][-1])
        for text, wanted in [
            ("asdf qwerty", ["other", True]),
            ("It crashed", ["technical", False]),
        ]:
            said = lab.Conversation(prompt, TRIAGE).ask(text).output
            self.assertEqual([said["category"], said["escalate"]], wanted)

    def test_retries_leave_fewer_turns_to_a_person(self):
        suite = lab.SUITES["triage"]()
        retried = graded(suite, TRIAGE)["escalation"]
        suite["specs"][-1]["retries"] = 0
        self.assertLess(retried["rate"], graded(suite, TRIAGE)["escalation"]["rate"])

    def test_without_a_category_for_the_rest_the_simulator_must_choose_one(self):
        spec = copy.deepcopy(lab.SUITES["triage"]()["specs"][-1])
        rules = {each["key"]: each for each in spec["instructions"]}
        spec["instructions"].remove(rules["escalate_other"])
        named = [name for name in rules["categories"]["value"] if name != "other"]
        rules["categories"]["value"] = spec["schema"]["properties"]["category"]["enum"] = named
        prompt = lab.prepare(spec)
        said = lab.Conversation(prompt, TRIAGE).ask("asdf qwerty").output
        self.assertEqual((said["category"], said["escalate"]), ("technical", True))


class UnfinishedCalls(unittest.TestCase):
    def test_the_model_is_told_that_the_first_call_with_its_key_still_runs(self):
        told = []

        def model(request):
            if not request.steps:
                return calls(("pay", {"idempotency_key": "k1"}))
            told.append(lab.render_messages(request)[-1]["content"])
            return lab.Reply("Done.")

        def ask():
            prompt = lab.prepare(own_spec(max_steps=1))
            lab.Conversation(prompt, model, (), {"text": "Pay"}, {"id": "u1"}, gate).ask("Now")

        def pay(*given, **named):
            ask()
            return "paid"

        gate = lab.ToolGate([{"name": "pay", "needs_key": True}], {"pay": pay})
        ask()
        error = "the first call with this key has not ended; it is still running, or was killed"
        self.assertEqual(told, [json.dumps({"error": error}), "paid"])
