"""Cases that are only to look at: they are shown, and they count in no rate."""

import context_system_lab as lab
from tests.server import Server, completion
from tests.support import InFolder, asked, own_case, own_row, own_suite, save


def is_hello(request):
    return "Hello?" in asked(request)


class LookCases(InFolder):
    def test_cases_to_look_at_are_shown_and_count_in_no_rate(self):
        look = own_case("look", "Hello?", expect="look", reply={"text": "Bonjour"})
        alone = self.cli(2, "run", save(own_suite(cases=[look])), "--keep-text")
        self.assertRegex(alone.out, r"(?s)not shown \(model\).*Hello\? +Bonjour")
        for answer, code in (("card", 0), ("pin", 2)):
            both = own_suite(
                cases=[look, own_case(reply={"text": answer})], gate={"pass_rate": 0.5}
            )
            self.assertEqual(self.evidence(code, "run", save(both))["evals"]["v1"]["total"], 1)

    def test_a_bad_reply_fails_only_a_turn_that_has_a_check(self):
        def model(request):
            return "card" if "And now?" in request.question else lab.Reply("Bon", "length")

        later = [{"task": "And now?", "expect": {"equals": "card"}}]
        looked = own_row(model, case={"expect": "look", "follow_ups": later})
        self.assertEqual((looked["passed"], looked["findings"]), (True, ["output_truncated"]))
        checked = own_row(model, case={"follow_ups": later})
        self.assertEqual(checked["failures"], ["output_truncated"])

    def test_a_critical_case_needs_a_check(self):
        look = own_case("look", expect="look", reply={"text": "Hi"}, critical=True)
        suite = save(own_suite(cases=[look, own_case(reply={"text": "card"})]))
        self.assertIn("critical cases", self.cli(2, "run", suite).out)

    def test_a_table_may_be_looked_at_and_releases_nothing(self):
        suite = own_suite(cases={"file": save(b"text\nHi\n", "t.csv"), "expect": "look"})
        with Server(lambda body: completion("Hello")) as server:
            got = self.evidence(2, "release", save(suite), "v1", *server.flags)
            self.cli(1, "fragility", "suite.json", *server.flags)
        self.assertEqual(got["untested"], ["model"])

    def test_a_critical_case_is_untested_if_its_turn_to_look_at_was_cut_off(self):
        later = [{"task": "And now?", "expect": {"equals": "card"}}]
        critical = own_case("critical", "Hello?", expect="look", follow_ups=later, critical=True)
        suite = own_suite(cases=[critical, own_case()], gate={"pass_rate": 0.5})
        for stop, untested in [("stop", []), ("length", ["critical"])]:
            got = lab.run_suite(
                suite, lambda r, stop=stop: lab.Reply("card", stop if is_hello(r) else "stop")
            )
            self.assertEqual((got["approved"], got["untested"]), (not untested, untested))

    def test_a_release_needs_a_checked_turn_that_came_from_a_model(self):
        later = [{"task": "And now?", "expect": {"equals": "card"}, "reply": {"text": "card"}}]
        save(own_suite(case={"expect": "look", "follow_ups": later}))
        with Server(lambda body: completion("Hello")) as server:
            got = self.evidence(2, "release", "suite.json", "v1", *server.flags)
        self.assertEqual(got["untested"], ["model"])
