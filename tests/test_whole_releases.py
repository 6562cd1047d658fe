"""A release is a spec with its model, its settings and its tools, and can be started afresh."""

import json
import shutil

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import (
    LEDGER,
    InFolder,
    make_suite,
    own_spec,
    own_suite,
    queries,
    read,
    save,
    says,
    state,
    task,
)


def tools(description="Find an order.", **more):
    return [{"name": "find", "description": description, **more}]


class OnAServer(InFolder):
    """The model fails one case of four if the word "worse" is anywhere in the request."""

    def setUp(self):
        super().setUp()
        self.retired = set()
        self.server = Server(self.answer)
        self.addCleanup(self.server.__exit__)

    def answer(self, body):
        if body["model"] in self.retired:
            return 404, {"error": {"message": "No such model"}}
        return completion("loan" if "worse" in str(body) and "Card 0" in str(body) else "card")

    def release(self, code, *flags, spec=None, **settings):
        save(own_suite(spec, **{"cases": queries(4), "gate": {"pass_rate": 0.5}, **settings}))
        has_model = "--model" in flags or "model" in (spec or {})
        usual = [] if has_model else ["--model", "tiny"]
        return self.job(code, "release", "suite.json", "v1", *usual, *flags)

    def rollback(self, code):
        return self.job(code, "rollback", "suite.json")

    def job(self, code, command, *more):
        """Run a command on new replies, and insist that its evidence can be verified."""
        shutil.rmtree("context-lab-output", ignore_errors=True)
        self.done = self.cli(code, command, "--endpoint", self.server.url, *more)
        if code == 1:
            return None
        verified = self.cli(code, "verify", "--suite", "suite.json").out
        self.assertRegex(verified, ": reproduced|computed the same")
        return read("context-lab-output/bank/evidence.json")


class Tools(OnAServer):
    def test_a_worse_description_is_in_the_diff_and_is_a_regression(self):
        self.release(0, tools=tools())
        got = self.release(2, tools=tools("A worse text."))["release"]
        self.assertEqual(got["broke"], ["c0"])
        self.assertRegex("\n".join(got["diff"]), r"\A- .*Find an order.*\n\+ .*A worse text.*\Z")
        self.assertEqual(lab.active_release(LEDGER)["tools"], tools())

    def test_the_active_spec_is_graded_with_its_own_tools(self):
        self.release(0, tools=tools("A worse text."))
        for now in (tools(), []):
            got = self.release(0, "--dry-run", tools=now)["release"]
            self.assertEqual((got["fixed"], got["improvement"]), (["c0"], True))

    def test_each_change_of_the_tools_alone_is_rolled_back(self):
        history = [[], tools(), tools(roles=["clerk"]), tools("Look an order up.")]
        for each in [*history, history[-1]]:
            self.release(0, tools=each)
        for each in reversed(history[:-1]):
            self.rollback(0)
            self.assertEqual(lab.active_release(LEDGER)["tools"], each)
        self.assertNotIn("tools", self.server.seen[-1]["body"])
        self.rollback(1)

    def test_parameters_in_another_order_are_another_release(self):
        for names in ("ab", "ba"):
            parameters = {"type": "object", "properties": dict.fromkeys(names, {"type": "string"})}
            got = self.release(0, tools=tools(parameters=parameters))
        self.assertIn("parameters", str(got["release"]["diff"]))
        self.rollback(0)
        [tool] = lab.active_release(LEDGER)["tools"]
        self.assertEqual(list(tool["parameters"]["properties"]), ["a", "b"])

    def test_a_ledger_that_has_no_tools_goes_on(self):
        self.release(0, tools=tools())
        line = read(LEDGER)
        del line["tools"], line["record"]
        save(line, LEDGER)
        self.assertIsNone(lab.active_release(LEDGER)["tools"])
        self.assertEqual(
            self.release(0, spec={"model": "big"}, tools=tools())["release"]["gone"], 0
        )
        self.assertEqual(lab.active_release(LEDGER)["tools"], tools())
        self.rollback(0)
        self.assertIsNone(lab.active_release(LEDGER)["tools"])


class TheApplication(OnAServer):
    def sent(self):
        """Give the body that an application makes from the active release."""
        release, bodies = lab.active_release(LEDGER), []

        def model(request):
            offered = [{"type": "function", "function": tool} for tool in request.tools]
            body = {"model": request.model, "messages": lab.render_messages(request)}
            bodies.append({**body, **request.settings, "tools": offered})
            return lab.Reply("card")

        gate = lab.ToolGate(release["tools"], {"find": lambda: "found"})
        prompt = lab.prepare(release["spec"])
        lab.Conversation(prompt, model, variables={"text": "Card 1?"}, gate=gate).ask()
        return bodies[0]

    def test_it_sends_what_was_tested_after_a_release_and_after_a_rollback(self):
        self.release(0, tools=tools(), request={"temperature": 0.2})
        first = self.sent()
        self.assertIn(first, [each["body"] for each in self.server.seen])
        self.release(0, "--model", "big", "--request", '{"top_p": 0.5}', tools=tools("Look."))
        self.assertIn(self.sent(), [each["body"] for each in self.server.seen])
        self.assertEqual((self.sent()["model"], self.sent()["top_p"]), ("big", 0.5))
        self.rollback(0)
        self.assertEqual(self.sent(), first)

    def test_the_spec_is_filled_in_and_the_active_spec_stays_as_written(self):
        self.release(0)
        who = {"model": "tiny", "request": {"temperature": 0}}
        self.assertEqual(lab.active_release(LEDGER), {"spec": own_spec(**who), **who, "tools": []})
        self.assertEqual(lab.active_spec(LEDGER), own_spec())

    def test_what_a_spec_names_itself_is_what_was_released(self):
        who = {"model": "big", "request": {"seed": 1}}
        self.release(0, spec=who, request={"temperature": 1})
        self.assertEqual(lab.active_release(LEDGER), {"spec": own_spec(**who), **who, "tools": []})

    def test_a_simulator_is_no_model_and_no_ledger_is_no_release(self):
        self.assertRaisesRegex(lab.LabError, "no spec is active", lab.active_release, LEDGER)
        save(own_suite(simulator="keywords", case={"expect": {"equals": "unknown"}}))
        self.cli(0, "release", "suite.json", "v1")
        release = lab.active_release(str(LEDGER))
        self.assertIsNone(release["model"])
        self.assertNotIn("model", release["spec"])

    def test_a_part_may_be_a_dict(self):
        prompt = lab.prepare(own_spec(messages=[says("user", "{{case.parts}}")]))

        def echoed(part):
            def model(request):
                return lab.Reply(str(lab.render_messages(request)))

            return lab.Conversation(prompt, model, [part], {"tenant": "east"}).ask().output

        part = lab.ContextPart("evidence", "none", "verified_state", "plant:4", "Stopped.", "east")
        self.assertIn("Stopped.", echoed(state("Stopped.")))
        self.assertEqual(echoed(state("Stopped.")), echoed(part))
        for wrong in ({"content": "Stopped."}, state(contnet="Stopped.")):
            self.assertRaises(lab.LabError, echoed, wrong)


class Guards(OnAServer):
    STRICT = {"budget": 40, "variable_schemas": {"text": {"type": "string", "pattern": "^Card"}}}

    def findings(self, text, **settings):
        prompt = lab.prepare(lab.active_release(LEDGER)["spec"], **settings)
        chat = lab.Conversation(prompt, lambda request: lab.Reply("card"), variables={"text": text})
        return [finding.split(":")[0] for finding in chat.ask().findings]

    def are_enforced(self):
        return [bool(self.findings(text)) for text in ("Card 1?", "Loan?", "Card " * 50)]

    def test_the_application_enforces_those_of_the_active_release(self):
        self.release(0, **self.STRICT)
        self.assertEqual(self.are_enforced(), [False, True, True])
        self.assertEqual(self.findings("Card " * 50, budget=99), [])
        self.release(0)
        self.assertEqual(self.are_enforced(), [False] * 3)
        self.rollback(0)
        self.assertEqual(self.are_enforced(), [False, True, True])

    def test_the_policy_stops_a_spec_that_the_application_has_changed(self):
        self.cli(0, "release", save(make_suite(case={"reply": None}, simulator="diagnosis")), "v1")
        spec = lab.active_release(LEDGER)["spec"] | {"instructions": [lab.rule("cite", True)]}
        turn = lab.Conversation(lab.prepare(spec), self.fail, [task()], {"tenant": "east"}).ask()
        self.assertEqual(turn.findings, ["policy_violated:authorize_purchase"])

    def test_each_alone_is_in_the_diff_and_is_rolled_back(self):
        self.release(0)
        before = lab.active_release(LEDGER)
        for key, value in (self.STRICT | {"policy": {}}).items():
            diff = self.release(0, "--again", **{key: value})["release"]["diff"]
            self.assertRegex("\n".join(diff), rf"\A\+ {key}")
            self.rollback(0)
            self.assertEqual(lab.active_release(LEDGER), before)

    def test_a_tighter_one_is_a_regression_and_a_rollback_is_graded_with_its_own(self):
        self.release(0)
        self.release(0, spec={"model": "big"})
        tighter = {"text": {"type": "string", "pattern": "[1-9]"}}
        self.assertEqual(self.release(2, variable_schemas=tighter)["release"]["broke"], ["c0"])
        self.assertEqual(self.rollback(0)["evals"]["v1"]["passed"], 4)

    def test_a_ledger_that_has_none_goes_on(self):
        self.release(0, **self.STRICT)
        line = read(LEDGER)
        del line["guards"], line["record"]["ids"]
        save(line, LEDGER)
        self.assertEqual(self.are_enforced(), [False] * 3)
        self.release(0, **self.STRICT)
        self.assertEqual(self.are_enforced(), [False, True, True])


class NewBaseline(OnAServer):
    WORSE = {"messages": [says("user", "A worse prompt: {{text}}")]}

    def test_it_accepts_a_lower_bar_on_record_and_can_be_rolled_back(self):
        self.release(0)
        self.release(2, spec=self.WORSE)
        got = self.release(0, "--new-baseline", spec=self.WORSE)
        self.assertIn("new baseline", self.done.out)
        self.assertEqual((got["options"]["new_baseline"], got["release"]["active"]), (True, None))
        marks = [json.loads(line).get("new_baseline") for line in LEDGER.read_bytes().splitlines()]
        self.assertEqual(marks, [None, None, True])
        self.release(0, spec=self.WORSE)
        self.rollback(0)
        self.assertEqual(lab.active_spec(LEDGER), own_spec())
        again = self.release(2, "--again", spec=self.WORSE)  # the earlier bar has come back too
        self.assertEqual(again["release"]["broke"], ["c0"])

    def test_the_gate_still_holds(self):
        self.release(0)
        self.release(2, "--new-baseline", spec=self.WORSE, gate={"pass_rate": 1})
        self.assertEqual(lab.active_spec(LEDGER), own_spec())

    def test_it_is_the_way_out_when_the_model_is_retired(self):
        self.release(0, "--model", "old")
        self.retired.add("old")
        self.release(1)
        self.assertIn("--new-baseline", self.done.err)
        self.server.seen.clear()
        self.release(0, "--new-baseline")
        self.assertEqual({each["body"]["model"] for each in self.server.seen}, {"tiny"})
        self.assertIn(
            "No such model", self.cli(2, "rollback", "suite.json", *self.server.flags).out
        )
        self.assertEqual(lab.active_release(LEDGER)["model"], "old")

    def test_a_refusal_names_it_only_if_it_would_help(self):
        self.release(0)
        wordy = {"messages": [says("user", "Please. " * 50 + "{{text}}")]}
        for change in ({"spec": self.WORSE}, {"spec": wordy, "gate": {"max_token_growth": 0.1}}):
            self.assertIn("--new-baseline", str(self.release(2, **change)["reasons"]))
            self.release(0, "--new-baseline", "--dry-run", **change)
        more = [*queries(4), queries(5, expect={"equals": "loan"})[-1]]
        self.release(2, cases=more, gate={"pass_rate": 1})
        self.assertNotIn("--new-baseline", self.done.out)

    def test_it_is_no_advice_for_a_server_that_fails_both_specs(self):
        self.release(0)
        self.retired.add("tiny")
        self.release(1)
        self.assertNotIn("--new-baseline", self.done.err)

    def test_it_needs_a_spec(self):
        self.release(0)
        self.assertIn("SPEC", self.cli(1, "release", "suite.json", "--new-baseline").err)

    def test_a_ledger_of_refusals_alone_is_stated_in_the_summary(self):
        self.release(2, spec=self.WORSE, gate={"pass_rate": 1})
        self.release(0)
        self.assertIn("first release", self.done.out)

    def test_it_lets_no_simulator_replace_a_real_model(self):
        self.release(0, simulator="keywords")
        done = self.cli(1, "release", "suite.json", "v1", "--new-baseline")
        self.assertIn("promoted on tiny", done.err)

    def test_a_ledger_that_does_not_exist_is_stated_in_the_summary(self):
        self.release(0)
        command = ["release", "suite.json", "v1", *self.server.flags, "--ledger", "typo.jsonl"]
        self.assertRegex(self.cli(0, *command).out, "typo.jsonl.*first release")
        self.assertNotIn("first release", self.cli(0, *command).out)
