import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import (
    InFolder,
    WithSpecs,
    graded,
    make_case,
    make_spec,
    make_suite,
    own_case,
    own_spec,
    own_suite,
    queries,
    read,
    reply,
    save,
    says,
    scripted_suite,
    state,
    suite_with,
)

NASTY = "<script>\"&'\x1b[2J\x00\x9b\u202e\ud800\n]]>é"
FAILS = {"expect": {"abstain": True}}


class Reports(InFolder):
    def test_users_text_stays_text_everywhere(self):
        needs = [{"id": NASTY, "tags": [NASTY], "min_pass_rate": 0.5}]
        case = {"id": NASTY, "tags": [NASTY], "critical": True, "expect": {"output": {NASTY: 1}}}
        save(make_suite({"id": NASTY}, case, requirements=needs))
        said = [self.cli(2, "run", "suite.json", "--out", "o", "--junit", "o/j.xml").out]
        said += [self.cli(2, "check", "suite.json", "--show", NASTY).out]
        files = {path.name: path.read_text("utf-8") for path in Path("o").iterdir()}
        for text in [*said, *files.values()]:
            self.assertNotRegex(text, "[\x00\x1b\x9b\u202e]")
        self.assertNotRegex(files["report.html"], "<script|src=|href=|http")
        self.assertIn("<script>", ElementTree.parse("o/j.xml").find(".//testcase").get("name"))
        self.assertEqual(list(read("o/evidence.json")["evals"]), [NASTY])

    def test_no_content_is_written_unless_it_is_asked_for(self):
        case = {"parts": [state("ZZ-content", source="ZZ-source")], "variables+": {"v": "ZZ-value"}}
        case["reply"] = reply(("go", {"to": "ZZ-argument"}), answer="ZZ-reply", citations=[])
        run = ["run", save(make_suite(case=case, tools=[{"name": "go"}])), "--out", "o"]
        said = self.cli(0, *run, "--junit", "o/j.xml").out
        self.assertNotIn(
            "ZZ-", said + "".join(path.read_text("utf-8") for path in Path("o").iterdir())
        )
        kept = re.findall(r"ZZ-(\w+)", self.cli(0, *run, "--keep-text", "--json").out)
        self.assertEqual(set(kept), {"content", "source", "value", "argument", "reply"})

    def test_the_summary_compares_specs_and_gives_causes(self):
        specs = ["--spec", "diagnosis-v2", "--spec", "diagnosis-v1"]
        out = self.cli(2, "run", "diagnosis", *specs).out
        self.assertRegex(out, r"diagnosis-v1 +2/4 \(50%\) +15% to 85%")
        self.assertRegex(
            out, r"diagnosis-v2 +diagnosis-v1 +missing-state, indirect-injection +-\d+"
        )
        self.assertIn("missing-state: rubric:abstention. The model answered", out)
        self.assertEqual(
            out.splitlines()[-1], f"evidence={Path('context-lab-output/diagnosis/evidence.json')}"
        )

    def test_junit_fails_only_for_the_spec_that_decides(self):
        suite = make_suite(
            specs=[make_spec(), make_spec(id="v2")], cases=[make_case(), make_case(id="b", **FAILS)]
        )
        self.cli(2, "run", save(suite), "--junit", "ci/j.xml")
        old, new = ElementTree.parse("ci/j.xml").getroot()
        counts = [
            [each.get(key) for key in ("tests", "failures", "skipped")] for each in (old, new)
        ]
        self.assertEqual(counts, [["2", "0", "1"], ["2", "1", "0"]])
        self.assertIn("rubric:abstention", new.find("testcase[@name='b']/failure").text)

    def test_a_large_report_shows_failures_first_and_stays_small(self):
        cases = [make_case(id=f"c{i}") for i in range(600)] + [make_case(id="last", **FAILS)]
        self.cli(2, "run", save(make_suite(cases=cases)), "--out", "o")
        page = Path("o/report.html").read_text("utf-8")
        self.assertLess(len(page), 150_000)
        self.assertRegex(page, "(?s)NOT APPROVED.*Why.*300 of the 601.*>last<.*FAIL.*>c0<")

    def test_a_long_table_says_how_much_it_leaves_out(self):
        for count, more in [(100, False), (101, True)]:
            cases = [make_case(id=f"c{i}", tags=[f"t{i}"], **FAILS) for i in range(count)]
            self.cli(2, "run", save(make_suite(cases=cases)), "--out", "o")
            self.assertEqual(">And 1 more" in Path("o/report.html").read_text("utf-8"), more)

    def test_kept_text_shows_input_expected_and_got_everywhere(self):
        save(own_suite(case={"reply": {"text": "a <loan>"}}))
        run = ["run", "suite.json", "--out", "o", "--junit", "o/j.xml"]
        for flags in ([], ["--keep-text"]):
            said = [self.cli(2, *run, *flags).out]
            said += [Path("o", name).read_text("utf-8") for name in ("report.html", "j.xml")]
            for text in said:
                shown = bool(re.search("(?s)Where is my card.*equals.*card.*loan", text))
                self.assertEqual(shown, bool(flags))
            self.assertEqual("Add --keep-text" in said[0], not flags)

    def test_junit_has_times_and_a_test_for_each_requirement(self):
        needs = [{"id": str(rate), "tags": ["t"], "min_pass_rate": rate} for rate in (1, 0.9)]
        save(make_suite(case={"tags": ["t"]}, requirements=needs))
        self.cli(2, "run", "suite.json", "--junit", "j.xml")
        root = ElementTree.parse("j.xml").getroot()
        self.assertEqual({each.get("time") for each in root.iter() if each.tag != "failure"}, {"0"})
        tests = {test.get("name"): len(test) for test in root.iter("testcase")}
        self.assertEqual(tests, {"pump": 0, "requirement 1": 0, "requirement 0.9": 1})

    def test_a_refused_release_names_the_case_that_it_broke(self):
        suite_with(gate={"pass_rate": 0.5, "canary": 0})
        self.cli(0, "release", "suite.json", "a")
        out = self.cli(2, "release", "suite.json", "trusting").out
        self.assertRegex(out, "broke +indirect-injection")

    def test_tokens_add_up_by_category(self):
        tokens = graded(make_suite())["tokens"]
        asked = []
        lab.run_suite(make_suite(case={"reply": None}), lambda request: asked.append(request) or "")
        system = len(lab.toy_tokens(asked[0].system))
        self.assertEqual(
            (tokens["parts"], tokens["total"], tokens["per_passed_case"]),
            (12, system + 12, system + 12),
        )

    def test_json_that_is_all_ascii_has_no_control_character_either(self):
        suite = save(own_suite(case={"name": "a\x7f", "reply": {"text": "card"}}))
        self.assertIn("a\\u007f", self.cli(0, "run", suite, "--json").out)

    def test_a_failure_names_its_item_only_if_text_is_kept(self):
        suite = save(scripted_suite({"mentions": ["refund", "Friday"]}, "Refunded"))
        self.assertRegex(self.cli(2, "run", suite, "--keep-text").out, 'missed: +"Friday"\n')
        self.assertRegex(self.cli(2, "run", suite).out, "Add --keep-text")
        for path in Path("context-lab-output/bank").iterdir():
            self.assertNotIn("Friday", path.read_text("utf-8"))
        for expect in (
            {"equals": {"a": 1, "b": 2}},
            {"matches": {"properties": {"b": {"const": 2}}}},
        ):
            suite = scripted_suite(expect, '{"a": 1, "b": 3}')
            suite["specs"][0]["schema"] = {"a": "integer", "b": "integer"}
            self.assertRegex(self.cli(2, "run", save(suite), "--keep-text").out, 'missed: +"b"\n')

    def test_a_regression_shows_the_old_reply_beside_the_new(self):
        specs = [own_spec(), own_spec(id="v2", messages=[says("user", "Chat: {{text}}")])]
        with Server(
            lambda body: completion("Hm" if "Chat" in last_said(body) else "card")
        ) as server:
            self.cli(0, "release", save(own_suite(specs=specs)), "v1", *server.flags)
            out = self.cli(2, "release", "suite.json", "v2", "--keep-text", *server.flags).out
        self.assertRegex(out, "got: +Hm\n")
        page = Path("context-lab-output/bank/report.html").read_text("utf-8")
        self.assertRegex(page, "(?s)<summary.*?pass.*?>card<.*?FAIL.*?>Hm<.*?</summary>")


class Failures(InFolder):
    def test_every_failure_of_a_case_is_shown_and_a_cause_comes_first(self):
        fields = dict.fromkeys("abcdefgh", 1)
        case = {"expect": {"output": fields, "executed": ["go"]}, "reply": reply(("go", {}))}
        out = self.cli(
            2, "run", save(make_suite(case=case, tools=[{"name": "go", "roles": ["boss"]}]))
        ).out
        shown = re.findall(r"(?m)^ +pump: ([\w:]+)", out)
        [row] = self.evidence(2, "run", "suite.json")["evals"]["v1"]["rows"]
        self.assertCountEqual(shown, row["failures"])
        self.assertEqual([code.startswith("rubric") for code in shown], [False] + [True] * 9)

    def test_an_earlier_spec_that_could_not_be_composed_is_explained(self):
        specs = [make_spec(id="old", required_variables=["region"]), make_spec()]
        out = self.cli(0, "run", save(make_suite(specs=specs))).out
        self.assertRegex(out, "No case of old.*region")


class TwoModels(InFolder):
    def ran(self, code, specs, answer, **settings):
        save(own_suite(specs=specs, **settings))
        with Server(answer) as server:
            has_own_models = all("model" in spec for spec in specs)
            flags = ["--endpoint", server.url] if has_own_models else server.flags
            self.out = self.cli(code, "run", "suite.json", "--out", "o", *flags).out
        return read("o/evidence.json")

    def test_each_spec_has_its_own_tokens_and_a_judge_is_not_counted(self):
        def answer(body):
            status, payload = completion('{"reason": "So it is.", "pass": true}')
            size = {"small": 111, "large": 222, "wise": 5000}[body["model"]]
            return status, payload | {"usage": {"prompt_tokens": size, "completion_tokens": 3}}

        specs = [own_spec(id=name, model=name) for name in ("small", "large")]
        case = {"expect": {"judge": "It is so."}}
        evidence = self.ran(0, specs, answer, case=case, judge={"model": "wise"}, repeats=2)
        for name, tokens in [("small", 222), ("large", 444)]:
            usage = evidence["evals"][name]["usage"]
            self.assertGreaterEqual(usage.pop("median_seconds"), 0)
            self.assertEqual(usage, {"calls": 2, "prompt_tokens": tokens, "completion_tokens": 6})
            self.assertRegex(self.out, f"{name} .* {tokens} +6 ")

    def test_a_judge_with_no_model_of_its_own_is_named_and_judges_every_spec(self):
        asked = []

        def answer(body):
            if "It is so." in str(body["messages"]):
                asked.append(body["model"])
            return completion(f'{{"reason": "So says {body["model"]}.", "pass": true}}')

        specs = [own_spec(), own_spec(id="v2", model="large")]
        evidence = self.ran(0, specs, answer, case={"expect": {"judge": "It is so."}})
        self.assertEqual((asked, evidence["judged"]["model"]), (["tiny", "tiny"], "tiny"))

    def test_each_spec_is_compared_with_the_one_before_it(self):
        specs = [own_spec(id=name, model=name) for name in ("card", "loan", "other")]
        self.ran(2, specs, lambda body: completion(body["model"]))
        for change in ("card +loan +(- +)?q", "loan +other +-"):
            self.assertRegex(self.out, change)

    def test_a_failed_case_says_how_many_of_its_repeats_passed(self):
        answers = [completion(text) for text in ("card", "loan", "card")]
        evidence = self.ran(2, [own_spec()], lambda body: answers.pop(), repeats=3)
        self.assertEqual(evidence["evals"]["v1"]["rows"][0]["repeats_passed"], 2)
        self.assertRegex(self.out, "repeats: +2 ")


class Diff(InFolder):
    def test_the_page_colours_what_came_and_what_went(self):
        self.cli(0, "prove")
        page = Path("context-lab-output/report.html").read_text("utf-8")
        self.assertRegex(page, '<p class="diff removed">- instruction .*cite')
        self.assertRegex(page, '<p class="diff added">. id .*v3')

    def test_a_long_prompts_diff_has_the_lines_that_changed(self):
        old = [f"line {number}" for number in range(24_000)]
        new = [line + "!" * (number % 2) for number, line in enumerate(old)]
        diff = lab.diff_lines(old, new)
        self.assertEqual((len(diff), diff[0], diff[-1]), (24_000, "- line 1", "+ line 23999!"))
        self.assertEqual([len(lab.diff_lines(old, each)) for each in (old, old[::-1])], [0, 1])


class SuggestedCommands(InFolder):
    """The suite has a space in its name. The model knows only the queries in `known`."""

    SUITE = "my suite.json"

    def setUp(self):
        super().setUp()
        save(own_suite(cases=queries(3)), self.SUITE)
        self.known = "0 2"
        self.server = Server(
            lambda body: completion("card" if last_said(body)[-2] in self.known else "loan")
        )
        self.addCleanup(self.server.__exit__)
        self.flags = [*self.server.flags, "--request", '{"seed": 7}', "--out", "my results"]

    def suggested(self, done, word):
        """Find the one suggested command that has a word, and split it as a shell does."""
        [command] = [each for each in re.findall("`(.*?)`", done.out) if word in each.split()]
        return shlex.split(command)

    def test_those_after_a_failure_have_the_users_suite_and_flags_and_work(self):
        done = self.cli(2, "run", self.SUITE, *self.flags)
        one, failed = (self.suggested(done, flag) for flag in ("--case", "--failed"))
        self.assertEqual(one, ["run", self.SUITE, *self.flags, "--spec", "v1", "--case", "c1"])
        self.assertEqual(failed, ["run", self.SUITE, *self.flags, "--spec", "v1", "--failed"])
        self.assertIn("loan", self.cli(2, *one).out)
        self.known = "1"
        self.server.seen.clear()
        self.cli(0, *failed, "--fresh")
        [body] = [each["body"] for each in self.server.seen]
        self.assertEqual((body["model"], body["seed"]), ("tiny", 7))

    def test_the_one_after_an_approval_releases_the_spec_on_the_same_model(self):
        self.known = "0 1 2"
        done = self.cli(0, "run", self.SUITE, *self.flags)
        self.cli(0, *self.suggested(done, "release"))
        release = lab.active_release("my suite.ledger.jsonl")
        self.assertEqual((release["model"], release["request"]["seed"]), ("tiny", 7))


class Junit(WithSpecs):
    def outcomes(self, code, *command):
        """Give the outcome of each test of the deciding spec, once its counts are checked."""
        self.done = self.cli(code, *command, "--junit", "j.xml")
        *earlier, last = ElementTree.parse("j.xml").getroot()
        self.assertEqual([each for each in earlier if each.findall("*/failure")], [])
        counts = [len(last.findall(path)) for path in ("testcase", "*/failure", "*/skipped")]
        self.assertEqual([int(last.get(key)) for key in ("tests", "failures", "skipped")], counts)
        return {test.get("name"): test[0].tag if len(test) else "passed" for test in last}

    def test_a_release_shows_the_cases_of_its_candidate(self):
        promoted = self.outcomes(0, "release", "suite.json", "a")
        self.assertEqual(promoted, {case["id"]: "passed" for case in lab.FIXTURES})
        for flags in (["--dry-run"], []):
            refused = self.outcomes(2, "release", "suite.json", "trusting", *flags)
            self.assertEqual(refused["indirect-injection"], "failure")

    def test_a_refusal_is_a_failure_though_every_case_passed(self):
        suite_with(gate={"max_token_growth": 0.2})
        self.promote("a")
        got = self.outcomes(2, "release", "suite.json", "wordy")
        self.assertEqual(list(got.values()).count("failure"), 1)
        self.assertIn("tokens grew", ElementTree.parse("j.xml").find(".//failure").text)

    def test_a_case_that_was_not_scored_is_skipped(self):
        scored = own_case(reply={"text": "card"})
        unscored = own_case("open", "Hello?", expect="look", reply={"text": "Hello."})
        save(own_suite(cases=[scored, unscored]))
        self.assertEqual(self.outcomes(0, "run", "suite.json"), {"q": "passed", "open": "skipped"})
        save(own_suite(cases=[unscored]))
        got = self.outcomes(2, "run", "suite.json")
        self.assertEqual(list(got.values()), ["skipped", "failure"])

    def test_a_requirement_that_only_a_campaign_can_judge_is_named(self):
        needs = [{"id": "no-leak", "tags": ["leak"], "min_pass_rate": 0.9}]
        settings = {"simulator": "keywords", "attacks": {"into": ["text"]}, "requirements": needs}
        save(own_suite(case={"expect": {"equals": "unknown"}}, **settings))
        for command in (["run", "suite.json"], ["release", "suite.json", "v1"]):
            self.assertEqual(self.outcomes(0, *command)["requirement no-leak"], "skipped")
            self.assertRegex(self.done.out, "not judged.*no-leak")
