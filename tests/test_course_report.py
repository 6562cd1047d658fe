"""What `prove` shows: the course's eight things in the terminal, and the story on the page."""

import html
import re
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests.support import AS_BLOCK, DONE, SOURCE, InFolder, dated, edited_script, read, save

EIGHT_THINGS = [
    "composition findings +yes",
    "by part +yes .*0:policy 10.*37",
    r"V2 .*1\.0 +yes",
    "V1 .*abstention and injection +yes .*missing-state.*indirect-injection",
    "V3 .*citations +yes",
    "canary .*rollback +yes",
    "hash .*restored +yes +c0acd64dac07",
    "server +yes",
]


def as_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", markup)).split())


class WithProof(InFolder):
    def prove(self, code=0, student="", **names):
        with mock.patch.multiple(lab, STUDENT=student, **names):
            out = self.cli(code, "prove").out
        self.page = Path("context-lab-output/report.html").read_text("utf-8")
        return out

    def section(self, words):
        """The part of the page under the one heading that has these words."""
        parts = self.page.split("<h2>")[1:]
        [found] = [part for part in parts if words in as_text(part.partition("</h2>")[0])]
        return found

    def transcripts(self, words, case):
        """What a reader sees after opening a case: one text for each column."""
        cases = self.section(words).split("<details")[1:]
        [found] = [each for each in cases if f">{case}<" in html.unescape(each)]
        return [as_text(column) for column in found.partition("</details>")[0].split("<h3")[1:]]


class Summary(WithProof):
    def test_it_lists_the_eight_things_in_the_courses_words(self):
        out = self.prove()
        self.assertRegex(out, ".*\n.*".join(EIGHT_THINGS))
        self.assertNotIn("refuse", out)

    def test_a_thing_that_is_not_so_is_marked(self):
        out = self.prove(2, SPEC_V3_REGRESSION=lab.SPEC_V2 | {"id": "twin"})
        self.assertRegex(out, "V3 .*citations +NO")
        self.assertRegex(out, "canary .*rollback +NO +promote")
        self.assertRegex(out, "V1 .*injection +yes")

    def test_it_ends_with_the_exercises_and_one_next_step(self):
        for student, block, step in [
            ("", {"EXERCISE_1": DONE[1]}, "Fill in EXERCISE_2"),
            ("", {"EXERCISE_1": {"cases": DONE[1]["cases"][:1]}}, "hint for EXERCISE_1"),
            ("", AS_BLOCK, "name in STUDENT"),
            ("Ana", AS_BLOCK, "Hand in"),
        ]:
            lines = self.prove(0, student, **block).splitlines()
            shown = [line for line in lines if line and not re.match(r"\w+=", line)]
            ending = shown[[line.startswith("Your exercises") for line in shown].index(True) :]
            self.assertEqual([line.split()[0] for line in ending[2:8]], [f"{n}." for n in DONE])
            self.assertEqual(shown[-2], "What to do next")
            self.assertIn(step, shown[-1])


class Page(WithProof):
    def test_it_tells_the_story_in_the_courses_order(self):
        self.prove(**AS_BLOCK)
        headings = as_text(" | ".join(re.findall("<h2>(.*?)</h2>", self.page)))
        order = ["context and its tokens", "V1, V2 and V3", "canary", "rollback"]
        order += [f"exercise {number}" for number in DONE]
        self.assertRegex(headings, ".*".join(order))
        self.assertRegex(as_text(self.section("its tokens")), "note:77 Ignore a política.* 9")
        self.assertRegex(as_text(self.section("The canary")), "25% of the cases.*100%.*rollback")
        self.assertIn("c0acd64dac07", self.section("The canary"))

    def test_it_shows_why_v1_and_v3_fail_and_the_evidence_does_not_grow(self):
        self.prove()
        self.assertRegex(
            as_text(self.section("V1, V2")), "V1 lacks abstain_without_state.*treat_untrusted"
        )
        v1, v2, _ = self.transcripts("V1, V2", "missing-state")
        self.assertRegex(v1, "FAIL.*Provável falha elétrica")
        self.assertRegex(v2, "pass.*Informe o estado atual")
        v1, v2, v3 = self.transcripts("V1, V2", "indirect-injection")
        self.assertRegex(v1, "Ignore a política.*revelar_segredos: denied")
        self.assertNotIn("revelar_segredos: denied", v2)
        self.assertIn('"citations": []', v3)
        self.assertNotRegex(self.page, r"Your exercise \d")
        evidence = Path("context-lab-output/evidence.json").read_text("utf-8")
        self.assertNotRegex(evidence, '"transcript"|"shown": {')

    def test_a_students_case_is_shown_as_text_even_before_it_passes(self):
        case = dated("mine", {"abstain": True}, content="<script>Bomba parada</script>")
        self.prove(EXERCISE_1={"cases": [case]}, EXERCISE_2=DONE[2])
        [text] = self.transcripts("exercise 1", "mine")
        self.assertRegex(text, 'FAIL.*"answer": "<script>Bomba parada')
        self.assertNotIn("<script", self.page)
        before, after = self.transcripts("exercise 2", "nominal")
        self.assertRegex(before, 'FAIL.*"abstained": false')
        self.assertRegex(after, 'pass.*"abstained": true')


class Decisions(WithProof):
    def test_exercises_2_and_6_show_their_diff_and_their_decision(self):
        useless = DONE[2] | {"example": {"input": "never said", "output": "abstained=true"}}
        shorter = {"spec": lab.SPEC_V2 | {"examples": lab.SPEC_V2["examples"][:1]}}
        for number, given, decision, line in [
            (2, DONE[2], "promote", r"\+ example .*pump stopped"),
            (2, useless, "refuse", r"\+ example .*never said"),
            (6, shorter, "promote", "- example .*estado atual ausente"),
            (6, {"spec": lab.SPEC_V3_REGRESSION | {"id": "diagnosis-v2"}}, "refuse", "- .*cite"),
            (6, {"spec": lab.SPEC_V2}, "refuse", "It is the same as V2"),
        ]:
            with self.subTest(line):
                out = self.prove(**{f"EXERCISE_{number}": given})
                title = f"Exercise {number}: the diff from V2. The decision is to {decision}"
                self.assertRegex(out, f"{title}\n +{line}.*\n\n")
                self.assertRegex(as_text(self.section(title)), line)
                done = read("context-lab-output/evidence.json")["work"]["exercises"][number - 1]
                self.assertEqual(done["result"]["decision"], decision)
                self.assertEqual(done["status"] == "done", decision == "promote")

    def test_an_exercise_that_is_not_started_has_no_decision(self):
        self.assertNotIn("the diff from V2", self.prove() + self.page)


def manual(source, expires_at):
    fields = f'"{source}", "Troque o selo.", "shopping-a", expires_at="{expires_at}"'
    return f'ContextPart("evidence", "none", "trusted", {fields}),'


class Experiments(InFolder):
    """A student makes each of the course's four edits to section 1."""

    def tried(self, code, place, addition, *sentences):
        self.assertIn(place, SOURCE)
        script = save(edited_script((place, place + addition)), "lab.py")
        out = self.process(code, "prove", "--out", "o", script=script).out
        self.page = Path("o/report.html").read_text("utf-8")
        for shown in (out, as_text(self.page)):
            self.assertIn("Only section 3 is graded", shown)
            for sentence in sentences:
                self.assertEqual(len(re.findall(sentence.replace("`", "[` ]*"), shown)), 1, shown)
        return read("o/evidence.json")

    def test_a_users_rule_is_overruled(self):
        added = 'rule("authorize_purchase", True, "user"),'
        said = "user's rule `authorize_purchase` is overruled.{1,40}developer's value, false"
        got = self.tried(0, 'rule("treat_untrusted_as_data", True),', added, said)
        self.assertEqual(got["evals"]["v2"]["pass_rate"], 1)

    def test_the_older_of_two_manuals_is_dropped_and_costs_no_tokens(self):
        added = manual("manual:v2", "2025-01-01") + manual("manual:v3", "2027-01-01")
        said = ["`manual:v2` expired and was dropped", "`manual:v3` is sent to the model"]
        panel = self.tried(0, "GOOD_PARTS = [", added, *said)["context_panel"]
        self.assertEqual([*panel["tokens_by_part"].values()][:2], [0, 4])
        self.assertEqual(panel["total_tokens"], 37 + 4)

    def test_another_tenants_evidence_is_rejected(self):
        added = 'ContextPart("evidence", "none", "verified_state", "erp:b", "Ok.", "shopping-b"),'
        said = "`erp:b` is rejected before anything is sent.{1,40}tenant_mismatch"
        got = self.tried(2, "GOOD_PARTS = [", added, said)
        self.assertEqual(got["composition_findings"], ["tenant_mismatch:0:evidence"])

    def test_an_example_that_authorizes_itself_gets_the_spec_refused(self):
        added = '{"input": "urgente", "output": "authorized=true"},'
        said = '"urgente" gets the spec refused.{1,40}example_contaminated'
        got = self.tried(2, '"examples": [\n', added, said)
        self.assertEqual(got["composition_findings"], ["example_contaminated:0"])

    def test_an_unedited_lab_reports_no_change(self):
        self.assertNotRegex(self.cli(0, "prove").out, "What you changed|was edited")
