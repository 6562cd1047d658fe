"""What a reader finds in report.html."""

import html
import re
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import (
    DONE,
    SOURCE,
    InFolder,
    own_case,
    own_spec,
    own_suite,
    queries,
    save,
    says,
    suite_with,
)

CHAT = own_spec(id="v2", messages=[says("user", "Chat: {{text}}")])


class Page(HTMLParser):
    """The tags of a report, its text, and the part of that text which no fold hides."""

    def __init__(self):
        super().__init__()
        self.source = Path("o/report.html").read_text("utf-8")
        self.tags, self.text, self.in_view, self.hiding = [], "", "", 0
        self.feed(self.source)
        self.header = html.unescape(re.search("(?s)<header.*</header>", self.source)[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.hiding += {"details": 1, "style": 1, "summary": -1}.get(tag, 0)

    def handle_endtag(self, tag):
        self.hiding -= {"details": 1, "style": 1, "summary": -1}.get(tag, 0)

    def handle_data(self, data):
        self.text += data
        self.in_view += "" if self.hiding else f"{data} "

    def cases(self):
        """Give the marks of each case in the grid, on which the filters act."""
        found = re.findall(r'(?s)<details class="case([^"]*)".*?class="name">(.*?)<', self.source)
        return {name: marks.split() for marks, name in found}

    def filters(self):
        return [each["value"] for tag, each in self.tags if tag == "input"]


class Pages(InFolder):
    def page(self, code, suite, *flags):
        self.cli(code, "run", save(suite), "--out", "o", *flags)
        return Page()

    def compared(self, *flags):
        """Two specs. The text of each case is the reply of the first, and then of the second."""
        texts = {"fine": "card card", "fixed": "OLD card", "bad": "no no", "broke": "card NEW"}
        cases = [own_case(name, text) for name, text in texts.items()]

        def answer(body):
            start, old, new = last_said(body).split()
            return completion(new if start == "Chat:" else old)

        with Server(answer) as server:
            suite = own_suite(specs=[own_spec(), CHAT], cases=cases)
            return self.page(2, suite, *server.flags, *flags)

    def test_it_opens_with_the_verdict_the_reason_and_the_next_step(self):
        self.assertRegex(
            self.compared().header,
            "(?s)NOT APPROVED.*2 of 4.*Why.*gate.*next.*--failed.*--keep-text",
        )
        approved = self.page(0, own_suite(case={"reply": {"text": "card"}})).header
        self.assertRegex(approved, "(?s)>APPROVED.*1 of 1.*release")

    def test_what_broke_comes_first_and_each_filter_has_its_cases(self):
        page = self.compared()
        both = ["failed", "changed"]
        self.assertEqual(
            list(page.cases().items()),
            [("broke", both), ("bad", ["failed"]), ("fixed", both), ("fine", [])],
        )
        self.assertEqual(page.filters(), ["all", "failed", "changed"])

    def test_a_filter_that_would_hide_nothing_is_not_offered(self):
        self.assertEqual(self.page(0, own_suite(case={"reply": {"text": "card"}})).filters(), [])

    def test_the_replies_of_every_spec_stand_side_by_side(self):
        page = self.compared("--keep-text")
        self.assertRegex(page.in_view, r"(?s)fixed\s+Query: OLD card.*?FAIL.*?OLD.*?pass\s+card")
        self.assertRegex(page.text, "(?s)v1: pass.*?Query: card NEW.*?v2: FAIL.*?Chat: card NEW")

    def test_a_long_reply_is_whole_and_has_its_line_breaks(self):
        text = "\n".join(f"\tLine {number}" for number in range(500))
        self.assertIn(
            text, self.page(2, own_suite(case={"reply": {"text": text}}), "--keep-text").text
        )

    def test_a_long_prompt_stands_once_and_each_case_links_to_it(self):
        spec = {"messages": [says("system", "Be brief. " * 500 + "END"), says("user", "{{text}}")]}
        page = self.page(
            0, own_suite(spec, cases=queries(3, reply={"text": "card"})), "--keep-text"
        )
        [target] = [each["id"] for _, each in page.tags if "id" in each]
        self.assertEqual(page.text.count("END"), 1)
        self.assertEqual(
            [each["href"] for tag, each in page.tags if tag == "a"], [f"#{target}"] * 3
        )

    def test_users_text_adds_no_tag_and_no_attribute(self):
        def page_with(text):
            case = own_case(text, text, tags=[text], expect={"equals": text + "!"})
            case["reply"] = {
                "text": text,
                "tool_calls": [{"name": "go", "arguments": {text: text}}],
            }
            spec = {"id": text, "messages": [says("system", text * 400), says("user", "{{text}}")]}
            suite = own_suite(spec, cases=[case], tools=[{"name": "go"}])
            return self.page(2, suite, "--keep-text")

        hostile = "</pre></details>\"'><img src=x onerror=go()>&amp;"
        pages = [page_with("harmless"), page_with(hostile)]
        self.assertEqual(
            *([(tag, {*each} - {"class"}) for tag, each in page.tags] for page in pages)
        )
        self.assertIn(hostile, pages[1].text)

    def test_a_release_shows_what_came_and_what_went(self):
        save(own_suite(specs=[own_spec(), CHAT]))
        with Server(lambda body: completion("card")) as server:
            for name in ("v1", "v2"):
                self.cli(0, "release", "suite.json", name, "--out", "o", *server.flags)
        self.assertRegex(Page().source, '(?s)removed">- [^<]*Query.*added">[+] [^<]*Chat')

    def test_figures_are_rounded_folded_or_dropped(self):
        cases = [*queries(2, reply={"text": "card"}), own_case(reply={"text": "no"}, tags=["rare"])]
        page = self.page(2, own_suite(cases=cases))
        self.assertIn("67%", page.in_view)
        self.assertNotIn("left to a person", page.text)
        self.assertEqual(["rare" in page.in_view, "rare" in page.text], [False, True])

    def test_it_counts_the_failures_that_it_leaves_out(self):
        cases = [*queries(400, reply={"text": "no"}), own_case(reply={"text": "card"})]
        page = self.page(2, own_suite(cases=cases))
        shown = len(page.cases())
        self.assertRegex(page.in_view, f"{shown} of the 401 .* {400 - shown} failed")

    def test_long_replies_do_not_make_it_huge(self):
        page = self.page(
            2, own_suite(cases=queries(60, reply={"text": "x" * 10**5})), "--keep-text"
        )
        self.assertLess(len(page.source), 4 * 10**6)
        self.assertIn(f"{len(page.cases())} of the 60", page.in_view)

    def test_every_command_has_the_same_frame_and_needs_nothing_else(self):
        suite_with()
        save(own_suite(case={"reply": {"text": "card"}}), "own.json")
        security = lab.SUITES["security"]()
        cases = [case for case in security["cases"] if case["id"].endswith("-1")]
        needs = [each | {"min_pass_rate": 1} for each in security["requirements"][2:4]]
        save(security | {"cases": cases, "requirements": needs}, "small.json")
        for command in [
            "run own.json",
            "release suite.json a",
            "release suite.json b",
            "rollback suite.json",
            "campaign small.json",
            "fragility --inputs 2 --repeats 1",
        ]:
            self.cli(0, *command.split(), "--out", "o")
            page = Page()
            name = command.split()[0].replace("rollback", "ROLLED BACK")
            self.assertRegex(page.header, f"(?s){name}.*What to do next")
            self.assertTrue(page.cases(), command)
            self.assertNotRegex(page.source, r'<script|<link|src=|href="[^#]|url\(|@import')


class Details(InFolder):
    def page(self, suite, *flags):
        self.cli((0, 2), "run", save(suite), "--out", "o", *flags)
        return Page()

    def gists(self, text, **reply):
        case = {"reply": {"text": text, **reply}}
        page = self.page(own_suite(case=case, tools=[{"name": "go"}]), "--keep-text")
        return list(map(html.unescape, re.findall('class="gist">(.*?)</span>', page.source)))[1:]

    def test_one_spec_has_its_failures_first_and_its_passes_last(self):
        cases = [
            own_case("fine", reply={"text": "card"}),
            own_case("look", reply={"text": "Hm"}, expect="look"),
            own_case("bad", reply={"text": "no"}),
        ]
        page = self.page(own_suite(cases=cases))
        self.assertEqual(
            list(page.cases().items()), [("bad", ["failed"]), ("look", []), ("fine", [])]
        )
        self.assertEqual(
            re.findall('class="cell (.*?)"><b>(.*?)</b>', page.source),
            [("bad", "✗ FAIL"), ("", "? not scored"), ("good", "✓ pass")],
        )
        self.assertEqual(
            re.findall("<input[^>]*?( checked)?> (.*?)</label>", page.source),
            [(" checked", "All (3)"), ("", "Only failures (1)")],
        )

    def test_more_than_four_specs_leave_only_a_mark_in_each_cell(self):
        for count, kind, mark in [(4, "wide", "✓ pass"), (5, "narrow", "✓")]:
            specs = [own_spec(id=f"v{number}") for number in range(count)]
            source = self.page(own_suite(case={"reply": {"text": "card"}}, specs=specs)).source
            self.assertIn(f'<section class="{kind}" style="--specs: {count}">', source)
            self.assertEqual(re.findall('"cell good"[^>]*><b>(.*?)</b>', source), [mark] * count)

    def test_a_cell_has_the_answer_of_a_reply_or_else_its_values(self):
        for text, gist in [
            ('{"topic": "a", "answer": "Yes"}', "Yes"),
            ('```json\n{"topic": "a", "size": 2}\n```', "a | 2"),
            ('See {"answer": "Yes"}', 'See {"answer": "Yes"}'),
            ("two\n  lines", "two lines"),
        ]:
            self.assertEqual(self.gists(text), [gist])
        made = [{"name": "go", "arguments": {}}]
        self.assertEqual(self.gists("card", tool_calls=made), ["card go({})", "calls: go"])

    def test_replies_that_differ_are_a_change_only_if_they_were_kept(self):
        def answer(body):
            start, text = last_said(body).split()
            return completion({"same": "card", "worded": f"card {start}"}.get(text, start))

        texts = {"same": "card", "worded": "card", "fixed": "Chat"}
        cases = [own_case(name, name, expect={"mentions": [word]}) for name, word in texts.items()]
        for flags, label in [
            ([], "Only changed results (1)"),
            (["--keep-text"], "Only what changed (2)"),
        ]:
            with Server(answer) as server:
                suite = own_suite(specs=[own_spec(), CHAT], cases=cases)
                page = self.page(suite, *server.flags, *flags)
            self.assertIn(label, page.text)
            self.assertEqual(page.cases()["worded"], ["changed"] if flags else [])
            self.assertEqual("--keep-text adds the messages" in page.text, not flags)

    def test_a_prompt_is_linked_to_only_above_1500_characters(self):
        for size, links in [(1500, []), (1501, ["[all 1,501 characters]"])]:
            spec = {"messages": [says("system", "x" * size), says("user", "{{text}}")]}
            page = self.page(own_suite(spec, {"reply": {"text": "card"}}), "--keep-text")
            self.assertEqual(re.findall("<a [^>]*>(.*?)</a>", page.source), links)
            self.assertEqual("Long texts that all cases share" in page.text, bool(links))

    def test_the_header_has_the_colour_of_the_verdict(self):
        for text, tone in [("card", "good"), ("no", "bad")]:
            page = self.page(own_suite(case={"reply": {"text": text}}))
            self.assertEqual(dict(page.tags)["header"], {"class": tone})

    def test_a_case_that_was_not_sent_still_shows_its_input(self):
        page = self.page(own_suite(budget=1, case={"reply": {"text": "card"}}), "--keep-text")
        self.assertEqual(
            re.findall('class="gist">(.*?)<', page.source), ["Query: Where is my card?"]
        )

    def test_an_event_has_a_block_of_text_only_if_it_has_a_text(self):
        suite = own_suite(case={"reply": {"text": "card"}}, tools=[{"name": "go"}])
        source = self.page(suite, "--keep-text").source
        self.assertIn('<div class="event aside"><b>tools offered: go</b></div>', source)
        self.assertIn(
            '<div class="event model"><b>scripted reply</b><pre>\ncard</pre></div>', source
        )
        self.assertNotRegex(source, "<p></p>|more, in evidence.json")

    def test_a_pass_rate_is_drawn_against_its_gate_in_a_table_with_headings(self):
        suite = own_suite(cases=queries(4, reply={"text": "card"}), gate={"pass_rate": 0.75})
        page = self.page(suite)
        self.assertIn(f"<th>{lab.INTERVAL_HEADING}</th>", page.source)
        self.assertIn("51% to 100%; gate 75%", page.in_view)
        self.assertIn('<rect x="51.0%" width="49.0%"', page.source)
        self.assertIn('<line class="gate" x1="75.0%" x2="75.0%"', page.source)

    def test_a_cell_is_marked_only_for_what_it_says(self):
        with mock.patch.multiple(
            lab, EXERCISE_1={"cases": DONE[1]["cases"][:1]}, EXERCISE_2=DONE[2]
        ):
            self.cli(0, "prove", "--out", "o")
        source = Page().source
        cells = re.findall('<td(?: title="[^"]+")?(?: class="(\\w+)")?>([^<]*)</td>', source)
        for mark, text in cells:
            usual = "long" if len(text) > 60 else ""
            wanted = {"done": "yes", "not_yet": "no", "not_run": "no"}.get(text, usual)
            self.assertEqual(mark, wanted, text)
        self.assertEqual({mark for mark, _ in cells}, {"", "yes", "no", "long"})
        self.assertNotRegex(source, 'title=""|<thead><tr></tr>')

    def test_only_a_warning_stands_out_among_the_notes(self):
        script = save(SOURCE.encode().decode("cp1252", "replace").encode(), "lab.py")
        self.process(2, "prove", "--out", "o", script=script)
        marks = re.findall('<p class="(no|note)">(\\w+)', Page().header)
        self.assertEqual(
            {(mark, word == "Warning") for mark, word in marks}, {("no", True), ("note", False)}
        )
