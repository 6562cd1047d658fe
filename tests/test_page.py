"""What a reader finds in report.html."""

import html
import re
from html.parser import HTMLParser
from pathlib import Path

import context_system_lab as lab
from tests.server import Server, completion, last_said
from tests.support import InFolder, own_case, own_spec, own_suite, queries, save, says, suite_with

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
