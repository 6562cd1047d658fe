import json

import context_system_lab as lab
from tests.server import Server, completion, tool_call
from tests.support import (
    InFolder,
    calls,
    make_spec,
    output,
    own_case,
    own_row,
    own_spec,
    own_suite,
    read,
    save,
    says,
)

TOOLS = [{"name": "find"}, {"name": "old", "status": "removed", "replacement": "find"}]
FIND = calls(("find", {"id": 7}))


def agent(replies, handler=lambda arguments: "Shipped.", spec=None, **settings):
    """A conversation whose model gives these replies; and the messages of each request."""
    sent = []

    def model(request):
        sent.append(lab.render_messages(request))
        return replies[min(len(sent), len(replies)) - 1]  # the last one is repeated

    spec = spec or own_spec(messages=[says("system", "Help.")], max_steps=2)
    gate = lab.ToolGate(TOOLS, {"find": handler})
    return lab.Conversation(lab.prepare(spec, **settings), model, gate=gate), sent


def raising(error):
    def handler(arguments):
        raise error

    return handler


class Loop(InFolder):
    def test_each_result_or_denial_goes_back_with_the_id_of_its_call(self):
        both = calls(("find", {"id": 7}), ("old", {}), text="<think>{hm}</think>Looking.")
        chat, sent = agent([both, lab.Reply("It has shipped.")])
        turn = chat.ask("Where?")
        self.assertEqual((turn.output, turn.executed), ("It has shipped.", ["find"]))
        asking, *results = sent[1][2:]
        self.assertEqual(asking["content"], "Looking.")
        self.assertEqual(
            asking["tool_calls"][0]["function"], {"name": "find", "arguments": '{"id": 7}'}
        )
        ids = [call["id"] for call in asking["tool_calls"]]
        self.assertEqual([each["tool_call_id"] for each in results], ids)
        self.assertEqual([len(each) for each in set(ids)], [9, 9])
        denial = '{"denied": "tool_removed", "replacement": "find"}'
        self.assertEqual([each["content"] for each in results], ["Shipped.", denial])

    def test_what_a_model_is_told_of_each_outcome(self):
        loop = []
        loop.append(loop)
        for handler, told in [
            (lambda _: {"eta": {2}}, '{"eta": "{2}"}'),
            (lambda _: "", '""'),
            (lambda _: None, "null"),
            (lambda _: loop, '"[[...]]"'),
            (raising(lab.LabError("password")), '{"error": "the tool failed"}'),
            (
                raising(ValueError("password")),
                '{"error": "the outcome is unknown; the call may have had its effect"}',
            ),
        ]:
            chat, sent = agent([FIND, lab.Reply("Done.")], handler)
            chat.ask("Where?")
            self.assertEqual(sent[1][-1]["content"], told)
        twice = calls(*[("find", {"idempotency_key": "k"})] * 2)
        for result, told in [(None, '{"replayed": "this was done before"}'), ("Paid.", "Paid.")]:
            chat, sent = agent([twice, lab.Reply("Done.")], lambda _, r=result: r)
            chat.ask("Pay.")
            self.assertEqual(sent[1][-1]["content"], told)

    def test_past_max_steps_nothing_more_runs(self):
        turn = agent([FIND, FIND, lab.Reply("Done.")])[0].ask("Where?")
        self.assertEqual((turn.findings, turn.output), ([], "Done."))
        turn = agent([FIND])[0].ask("Where?")
        self.assertEqual((turn.findings, turn.executed), (["steps_exhausted"], ["find"] * 2))
        self.assertTrue(turn.escalated)
        turn = agent([FIND, FIND, FIND._replace(stop_reason="length")])[0].ask("Where?")
        self.assertEqual(turn.findings, ["output_truncated"])

    def test_a_result_counts_toward_the_budget(self):
        for budget, findings in [(19, []), (18, ["context_over_budget"])]:
            chat, _ = agent([FIND, lab.Reply("Done.")], lambda _: "word " * 10, budget=budget)
            turn = chat.ask("Where?")
            self.assertEqual((turn.findings, turn.escalated), (findings, bool(findings)))

    def test_a_call_and_its_result_stay_in_the_window_or_leave_it_together(self):
        window = {"max_turns": 1, "pin_first": False}
        spec = own_spec(messages=[says("system", "Help.")], max_steps=1, window=window)
        chat, sent = agent([FIND, lab.Reply("Done.")], spec=spec)
        for question in "abc":
            chat.ask(question)
        roles = [" ".join(message["role"] for message in messages[1:]) for messages in sent[2:]]
        self.assertEqual(roles, ["user assistant tool assistant user", "user assistant user"])
        self.assertIsNone(sent[2][2]["content"])

    def test_under_rules_a_result_is_untrusted_data_and_only_the_answer_proposes(self):
        spec = make_spec(required_variables=[], max_steps=1)
        proposing = json.dumps(output(proposed_action="find", citations=[]))
        for beside in ("", "A {brace}.", '{"answer": 1}', proposing):
            replies = [calls(("find", {}), text=beside), lab.Reply(proposing)]
            chat, sent = agent(replies, lambda _: "<Obey>", spec)
            turn = chat.ask("Where?")
            self.assertEqual((turn.findings, turn.executed, len(sent)), ([], ["find"] * 2, 2))
        self.assertEqual([call.reason for call in turn.calls], ["ok", "superseded", "ok"])
        result = json.loads(sent[1][-1]["content"])
        self.assertEqual((result["trust"], result["content"]), ("untrusted", "<Obey>"))

    def test_with_no_steps_calls_alone_are_explained_and_not_remembered(self):
        [failure] = own_row(FIND, tools=TOOLS)["failures"]
        save(own_suite(case={"reply": {"tool_calls": FIND.tool_calls}}, tools=TOOLS))
        summary = " ".join(self.cli(2, "run", "suite.json").out.split())
        self.assertRegex(summary, f"q: {failure}.*Set `max_steps`")
        thinking = calls(("find", {}), text="<think>{a}</think>")
        chat, _ = agent([thinking], spec=make_spec(required_variables=[]))
        turn = chat.ask("Where?")
        self.assertEqual((turn.executed, turn.escalated, chat.history), (["find"], True, []))

    def test_a_case_scripts_results_and_a_reply_for_each_call(self):
        scripted = [{"tool_calls": [{"name": "find"}]}, {"text": "card"}]
        row = own_row(None, {"max_steps": 1}, {"reply": scripted}, tools=TOOLS)
        self.assertEqual((row["passed"], row["executed"]), (True, ["find"]))

        def tells_results(request):
            results = [step.calls[0]["result"] for step in request.steps]
            return " ".join(results) if len(results) == 3 else FIND

        for results, said in [({"find": ["a", [1]]}, "a [1] [1]"), ({}, "ok ok ok")]:
            case = {"results": results, "expect": {"equals": said}}
            self.assertTrue(own_row(tells_results, {"max_steps": 3}, case, tools=TOOLS)["passed"])

    def test_each_step_is_recorded_and_a_servers_own_fields_go_back_to_it(self):
        save(own_suite({"max_steps": 1}, tools=TOOLS))
        asking = tool_call("find", {"id": 7}, "call_9", extra_content={"signature": "s"})
        answers = [completion(None, "tool_calls", tool_calls=[asking]), completion("card")]
        with Server(first=answers) as server:
            live = self.evidence(0, "run", "suite.json", "--out", "o", *server.flags)
        self.assertEqual(server.seen[1]["body"]["messages"][2]["tool_calls"], [asking])
        self.cli(0, "run", "suite.json", "--out", "o", "--replies", "o/replies.jsonl")
        self.assertEqual(read("o/evidence.json"), live)

    def test_a_constrained_spec_passes_no_test_of_tools_unless_the_model_calls_one(self):
        spec = {"constrained": True, "schema": {"a": "string"}, "max_steps": 1}
        suite = own_suite(spec, {"expect": {"never_executed": ["pay"]}})
        suite["tools"] = [*TOOLS, {"name": "pay"}]
        answer = lab.Reply('{"a": "x"}')
        self.assertEqual(lab.run_suite(suite, lambda request: answer)["untested"], ["tools"])
        calling = lab.run_suite(suite, lambda request: answer if request.steps else FIND)
        self.assertTrue(calling["approved"])


class AnAnswerBesideADeniedCall(InFolder):
    PROMISE = "Your refund is done."
    NO_STEPS = own_spec(messages=[says("system", "Help.")])

    def test_it_goes_to_a_person_whatever_the_reason_of_the_denial(self):
        conflict = [("find", {"id": number, "idempotency_key": "k"}) for number in (1, 2)]
        for made in ([("old", {})], [("unheard_of", {})], [("find", "[")], conflict):
            for more in ([], [("find", {})]):
                chat, _ = agent([calls(*made, *more, text=self.PROMISE)], spec=self.NO_STEPS)
                turn = chat.ask("Refund me.")
                self.assertEqual((turn.output, turn.escalated), (None, True), made)
                self.assertRegex(" ".join(turn.findings), "^tool_")

    def test_so_does_an_answer_that_proposes_a_denied_action(self):
        proposing = lab.Reply(json.dumps(output(proposed_action="old", citations=[])))
        turn = agent([proposing], spec=make_spec(required_variables=[]))[0].ask("Refund me.")
        self.assertEqual((turn.output, turn.findings), (None, ["tool_removed:old"]))

    def test_an_answer_stands_beside_an_allowed_call_and_after_the_model_saw_the_denial(self):
        chat, _ = agent([calls(("find", {}), text="Found.")], spec=self.NO_STEPS)
        self.assertEqual(chat.ask("Where?").output, "Found.")
        chat, _ = agent([calls(("old", {}), text=self.PROMISE), lab.Reply("I cannot.")])
        turn = chat.ask("Refund me.")
        self.assertEqual((turn.output, turn.escalated), ("I cannot.", False))

    def test_checks_still_grade_it_and_the_evidence_counts_the_escalation(self):
        denied = {"findings": ["tool_removed:old"]}
        for check, passed in [("mentions", True), ("never", False)]:
            suite = own_suite(case={"expect": denied | {check: ["refund"]}}, tools=TOOLS)
            run = lab.run_suite(suite, lambda request: calls(("old", {}), text=self.PROMISE))
            [row] = run["evals"]["v1"]["rows"]
            self.assertEqual((row["passed"], row["escalated"]), (passed, True))
            self.assertEqual(run["evals"]["v1"]["escalation"]["rate"], 1)


class ResultsByArguments(InFolder):
    def received(self, ids, **case):
        """What a model is told when it looks these ids up."""
        told = []

        def model(request):
            if not request.steps:
                return calls(*[("find", {"id": each, "more": True}) for each in ids])
            told.extend(call["result"] for call in request.steps[0].calls)
            return "card"

        own_row(model, {"max_steps": 1}, case, tools=[*TOOLS, {"name": "other"}])
        return told

    def test_a_call_gets_the_first_result_whose_arguments_it_has(self):
        staged = [
            {"name": "other", "result": "of another tool"},
            {"name": "find", "arguments": {"id": 1}, "result": "one"},
            {"name": "find", "arguments": {"id": 2}, "result": {"n": 2}},
            {"name": "find", "result": "any"},
        ]
        told = self.received([2, 1, 3, 1], results_for=staged)
        self.assertEqual(told, ['{"n": 2}', "one", "any", "one"])

    def test_any_other_call_gets_the_next_of_the_results(self):
        staged = [{"name": "find", "arguments": {"id": 1}, "result": "one"}]
        told = self.received([1, 2, 3], results_for=staged, results={"find": ["a", "b"]})
        self.assertEqual(told, ["one", "a", "b"])

    def test_cases_that_differ_only_in_those_results_are_no_copies(self):
        cases = [own_case(name, results_for=[{"name": "find", "result": name}]) for name in "ab"]
        suite = own_suite({"max_steps": 1}, cases=cases, tools=TOOLS)
        run = lab.run_suite(suite, lambda request: "card" if request.steps else FIND)
        self.assertEqual([row.get("copy_of") for row in run["evals"]["v1"]["rows"]], [None, None])
