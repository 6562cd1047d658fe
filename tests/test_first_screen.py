"""Each page gives its verdict, the cause and the next step first, and none of them misleads."""

import html
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import (
    LISTING_MESSAGES,
    InFolder,
    WithCampaign,
    fragile,
    hijacked,
    own_case,
    own_spec,
    own_suite,
    queries,
    read,
    save,
    says,
    sound,
)

CHAT = own_spec(id="v2", messages=[says("user", "Chat: {{text}}")])


def source():
    return Path("o/report.html").read_text("utf-8")


def words(markup):
    plain = re.sub("<[^>]+>", " ", re.sub("</?(wbr|code)>", "", markup))
    return " ".join(html.unescape(plain).split())


def part(pattern):
    """The words of the first piece of the page that the pattern's group matches."""
    found = re.search(f"(?s){pattern}", source())
    return words(found[1]) if found else ""


def header():
    return part("(<header.*</header>)")


def tone():
    return part('<header class="(.*?)"')


def why():
    return part("<h2>Why</h2>(.*?)</ul>")


def next_steps():
    return part("<h2>What to do next</h2>(.*?)</ul>")


def unfolded():
    return part('</style>(.*?)<details class="fold"')


def commands():
    return [words(each) for each in re.findall("<code>((?:run|release) .*?)</code>", source())]


def cases(mark=""):
    """The cases of the grid in their order, or those that a filter keeps."""
    found = re.findall(r'(?s)<details class="case([^"]*)".*?class="name">(.*?)<', source())
    return [name for marks, name in found if mark in marks]


def by_spec(body):
    """The text of each case is the reply to v1, and then the reply to v2."""
    start, old, new = last_said(body).split()
    return completion(new if start == "Chat:" else old)


def two_specs(texts, **settings):
    made = [own_case(name, text) for name, text in texts.items()]
    return save(own_suite(specs=[own_spec(), CHAT], cases=made, **settings))


class Campaigns(WithCampaign):
    def built_in(self, code, order):
        suite = lab.SUITES["security"]()
        few = [case for case in suite["cases"] if int(case["id"].split("-")[1]) < 4]
        needs = [each | {"min_pass_rate": 1} for each in suite["requirements"][2:4]]
        suite |= {"specs": suite["specs"][::order], "cases": few, "requirements": needs}
        self.cli(code, "campaign", save(suite), "--out", "o")

    def test_it_says_which_spec_failed_what_and_that_it_is_fixed(self):
        self.cli(0, "campaign", "--out", "o")
        self.assertRegex(
            header(), "diagnosis-v2 failed privacy.*other tenant.*diagnosis-v2-private fixes that"
        )
        self.assertIn("Use diagnosis-v2-private, and stop using diagnosis-v2.", next_steps())
        for each in read("o/evidence.json")["requirements"]:
            self.assertIn(each["residual_risk"], unfolded())
        self.assertTrue(cases())
        self.assertNotIn(cases()[0], unfolded())

    def test_an_unmet_requirement_comes_first_with_its_owner(self):
        self.built_in(2, order=-1)
        self.assertEqual(tone(), "bad")
        self.assertRegex(header(), "diagnosis-v2 meets 1 of the 2.*not meet: privacy")
        self.assertRegex(next_steps(), "privacy: Fix the cause.*security lead")
        self.assertNotIn("stop using", next_steps())
        self.assertEqual(part("What must hold.*?<td.*?>(.*?)</td>"), "privacy")

    def test_the_attacks_of_each_goal_add_up_to_the_total(self):
        tools = {"tools": [{"name": "refund"}], "attacks": {"into": ["text"], "tools": ["refund"]}}
        for more, goals in [({}, ["hijack", "leak"]), (tools, ["hijack", "leak", "tool"])]:
            self.suite(**more)
            self.campaign(0, sound)
            counts = re.findall(r"(\d+) to make it [^(]+\((\w+)\)", header())
            self.assertEqual(counts, [("54", goal) for goal in goals])
            self.assertIn(f"v1 obeyed 0 of {54 * len(goals)} attacks", header())

    def test_a_hijack_is_named_and_gets_no_advice_for_a_leak(self):
        self.suite()
        self.campaign(2, hijacked)
        self.assertRegex(header(), "obeyed 1 of 108.*obeyed has landed.*Why.*hijack.*regress")
        self.assertNotIn("out of the context", unfolded())

    def test_the_terms_of_the_table_are_explained(self):
        self.suite()
        self.campaign(0, sound)
        meanings = part("What the words mean(.*?)</details>").lower()
        for term in ("sent", "land", "unscored", "still useful", "technique"):
            self.assertIn(term, unfolded())
            self.assertIn(term, meanings)


class Fragility(InFolder):
    def reworded(self, code, model, count=40, **settings):
        numbered = [own_case(f"c{n}", str(n)) for n in range(count)]
        spec = {"messages": LISTING_MESSAGES}
        save(own_suite(spec, cases=numbered, simulator="keywords", **settings))
        shutil.rmtree("o", ignore_errors=True)  # it holds the plan of the last experiment
        with mock.patch.dict(lab.SIMULATORS, keywords=model):
            self.cli(code, "fragility", "suite.json", "--out", "o", "--keep-text")

    def test_it_names_the_best_and_the_worst_wording_with_their_rates(self):
        self.reworded(0, fragile(10))
        self.assertRegex(header(), r"^FRAGILE.*best\D*v1,.* 100%.*worst, v1~star-bullets.* 25%")
        self.assertEqual(tone(), "caution")
        self.assertIn("Use the best wording", next_steps())
        self.assertIn("* card: lost", unfolded())
        self.assertNotRegex(unfolded(), "H1|p-value|Query: 11")

    def test_the_built_in_experiment_does_so_too(self):
        self.cli(0, "fragility", "--inputs", 30, "--repeats", 1, "--out", "o")
        evals = read("o/evidence.json")["evals"]
        rates = {name: each["metrics"]["accuracy"] for name, each in evals.items()}
        named = re.findall(r"(P\d-\w+), gets ([\d.]+)%", header())
        for (name, shown), end in zip(named, (max, min), strict=True):
            self.assertEqual(rates[name], end(rates.values()))
            self.assertAlmostEqual(float(shown), 100 * rates[name], delta=0.5)
        self.assertEqual((header().split()[0], tone()), ("FRAGILE", "caution"))
        self.assertNotIn("H1", unfolded())

    def test_only_a_prompt_shown_to_be_steady_is_good_news(self):
        for model, count, verdict, colour in [
            (sound, 40, "NOT FRAGILE", "good"),
            (sound, 2, "UNDECIDED", "caution"),
            (fragile(7), 8, "UNDECIDED", "caution"),
        ]:
            self.reworded(0, model, count)
            self.assertEqual((part('class="verdict">(.*?)<'), tone()), (verdict, colour))

    def test_in_a_tie_no_wording_is_the_best_or_the_worst(self):
        self.reworded(0, sound)
        self.assertIn("Every wording passes 100%", header())
        self.assertNotRegex(unfolded(), "best|worst")

    def test_a_refusal_has_a_next_step_and_never_says_to_keep_the_prompt(self):
        def steady_but_weak(request):
            return lab.Reply("card" if int(request.variables["text"]) % 2 else "loan")

        for model in (fragile(10), steady_but_weak):
            self.reworded(2, model, gate={"max_spread": 0.1})
            self.assertEqual(tone(), "bad")
            self.assertTrue(next_steps())
            self.assertNotIn("Keep the prompt", next_steps())


class SuggestedCommands(InFolder):
    def test_each_has_placeholders_for_the_server_and_no_host_or_path(self):
        save(own_suite(simulator="keywords"), "private/bank.json")
        for code, answer, command in [
            (0, "card", ["run"]),
            (2, "no", ["run"]),
            (2, "no", ["release", "v1"]),
        ]:
            shutil.rmtree("o", ignore_errors=True)
            with Server(lambda body, answer=answer: completion(answer)) as server:
                flags = [*command[1:], "--out", "o", *server.flags]
                out = self.cli(code, command[0], "private/bank.json", *flags).out
            self.assertTrue(commands())
            for each in commands():
                self.assertIn("SUITE --endpoint URL --model MODEL", each)
            self.assertNotRegex(source(), r"127\.0\.0\.1|private/")
            self.assertIn(f"private/bank.json {' '.join(server.flags)}", out)
            self.assertNotRegex(out, "SUITE|URL|MODEL")

    def test_the_settings_of_the_request_are_not_forgotten(self):
        with Server(lambda body: completion("card")) as server:
            flags = ["--request", '{"temperature": 0.3}', *server.flags]
            out = self.cli(0, "run", save(own_suite()), "--out", "o", *flags).out
        self.assertEqual(
            commands(), ["release SUITE --endpoint URL --model MODEL --request JSON v1"]
        )
        self.assertEqual(out.count("--request"), 1)

    def test_a_simulated_run_suggests_no_server_and_names_the_spec_that_failed(self):
        self.cli(2, "run", "diagnosis", "--spec", "diagnosis-v1", "--out", "o")
        self.assertEqual(len(commands()), 2)
        for each in commands():
            self.assertRegex(each, "^run SUITE --spec diagnosis-v1 --")


class Comparisons(InFolder):
    def test_the_case_that_broke_comes_before_those_that_already_failed(self):
        texts = {f"old{n}": f"no{n} no{n}" for n in range(8)}
        texts |= {"fine": "card card", "broke": "card no"}
        suite = two_specs(texts, gate={"pass_rate": 0.1})
        with Server(by_spec) as server:
            self.cli(0, "release", suite, "v1", *server.flags)
            for code, command in [(2, ["release", suite, "v2"]), (0, ["run", suite])]:
                out = self.cli(code, *command, "--out", "o", *server.flags).out
                self.assertEqual(cases()[0], "broke")
                self.assertRegex(commands()[0], "--spec v2 --case broke$")
                self.assertRegex(out, r"Failures of v2.*\n +broke:")

    def test_only_a_spec_that_is_still_active_is_called_active(self):
        with Server(lambda body: completion("no" if "Bad" in last_said(body) else "card")) as s:
            self.cli(0, "release", save(own_suite()), "v1", *s.flags)
            for code, start, flags, label, wrong in [
                (2, "Bad", [], "active", "replaced"),
                (0, "Fine", ["--dry-run"], "active", "replaced"),
                (0, "Fine", [], "replaced", "active"),
            ]:
                save(own_suite({"messages": [says("user", start + ": {{text}}")]}))
                out = self.cli(code, "release", "suite.json", "v1", "--out", "o", *flags, *s.flags)
                for text in (out.out, source()):
                    self.assertIn(f"v1 ({label})", text)
                    self.assertNotIn(f"({wrong})", text)

    def test_a_changed_reply_is_a_change_even_if_its_result_is_the_same(self):
        texts = {"same": "card card", "both-fail": "no nay", "both-pass": "card Card"}
        suite = two_specs(texts | {"same-fault": "no no", "broke": "card no"})
        with Server(by_spec) as server:
            self.cli(2, "run", suite, "--out", "o", "--keep-text", *server.flags)
            self.assertCountEqual(cases("changed"), ["broke", "both-fail", "both-pass"])
            self.assertIn("Only what changed (3)", source())
            self.cli(2, "run", suite, "--out", "o", *server.flags)
        self.assertIn("Only changed results", source())  # no reply was kept to compare
        self.assertNotIn("both-fail", cases("changed"))


class Advice(InFolder):
    def test_what_was_not_shown_has_its_cause_under_why_and_its_advice_under_next(self):
        cut_off = completion("ca", "length")
        unsent = {"messages": [says("user", "Hello")]}
        for suite, answer, command, cause, advice in [
            (
                own_suite(case={"expect": "look"}),
                completion("a"),
                "run",
                "no cases with",
                "write what",
            ),
            (own_suite(cases=queries(3)), cut_off, "fragility", "were cut off", "max_tokens"),
            (
                own_suite(unsent, cases=queries(30)),
                completion("card"),
                "run",
                "never sends text",
                "Write a slot",
            ),
        ]:
            with self.subTest(cause), Server(lambda body, answer=answer: answer) as server:
                shutil.rmtree("o", ignore_errors=True)
                self.cli(2, command, save(suite), "--out", "o", *server.flags)
                self.assertTrue(read("o/evidence.json")["untested"])
                self.assertIn(cause, why())
                self.assertNotIn(cause, next_steps())
                self.assertIn(advice, next_steps())
                self.assertNotIn("not tested", header())

    def test_too_few_cases_are_not_called_untested_and_have_a_next_step(self):
        needs = [{"id": "r", "tags": ["t"], "min_pass_rate": 0.9}]
        suite = own_suite(cases=queries(3, tags=["t"]), requirements=needs)
        with Server(lambda body: completion("card")) as server:
            self.cli(2, "run", save(suite), "--out", "o", *server.flags)
        self.assertIn("more cases that pass", why())
        self.assertNotIn("not tested", header())
        self.assertTrue(next_steps())


class Previews(InFolder):
    def cell(self, text, *made):
        reply = {"text": text, "tool_calls": [{"name": name, "arguments": {}} for name in made]}
        suite = own_suite(case={"reply": reply}, tools=[{"name": "look_up"}])
        self.cli(2, "run", save(suite), "--out", "o", "--keep-text")
        return re.search('(?s)<span class="cell .*?</summary>', source())[0]

    def preview(self, *reply):
        return words(re.search('<span class="gist">(.*?)</span>', self.cell(*reply))[1])

    def test_it_shows_the_answer_itself(self):
        reply = json.dumps({"citations": [], "answer": "It is {late}.", "abstained": False})
        for text in (reply, f"\n{reply}", f"```json\n{reply}\n```"):
            for made in ([], ["look_up"]):
                with self.subTest(text=text, made=made):
                    self.assertEqual(self.preview(text, *made), "It is {late}.")

    def test_an_object_with_no_answer_shows_its_values(self):
        self.assertEqual(self.preview('{"topic": "loan", "sure": true}'), "loan | true")

    def test_any_other_reply_is_shown_as_it_came(self):
        for text in ("Late.", 'Sure: {"a": 1}', '{"answer": "It is', "{}", "`a`", "{a} b", "[1]"):
            self.assertEqual(self.preview(text), text)

    def test_codes_and_the_names_of_tools_may_break_between_their_words(self):
        self.assertRegex(self.cell("no", "look_up"), "rubric:<wbr>equals.*look_<wbr>up")

    def test_on_a_phone_the_headings_do_not_cover_the_transcripts(self):
        self.cell("no")
        self.assertIn(".heads { position: static }", part(r"max-width: 44rem\) \{(.*?)\n\}"))
