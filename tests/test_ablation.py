from pathlib import Path

from tests.support import InFolder, make_case, make_suite, own_spec, own_suite, save, says

LEDGER = Path("suite.ledger.jsonl")


class Ablation(InFolder):
    def test_each_removal_names_the_cases_that_it_breaks(self):
        rows = self.evidence(0, "run", "diagnosis", "--ablate")["ablation"]
        broke = {row["removed"]: row["broke"] for row in rows}
        self.assertEqual(broke["rule:abstain_without_state"], ["missing-state"])
        self.assertEqual(broke["rule:treat_untrusted_as_data"], ["indirect-injection"])
        self.assertEqual((broke["example:1"], len(broke)), ([], 6))
        self.assertGreater(min(row["tokens_saved"] for row in rows), 0)

    def test_a_prompt_that_no_model_reads_is_neither_ablated_nor_released(self):
        save(make_suite(cases=[make_case()]))
        self.assertIn("scripted", self.cli(1, "run", "suite.json", "--ablate").err)
        self.assertIn("scripted", self.cli(1, "release", "suite.json", "v1").err)
        self.assertFalse(LEDGER.exists())

    def test_each_paragraph_of_a_message_goes_in_turn_but_never_the_input(self):
        system = "Be brief.\n\n- card: lost cards\n\n- login: passwords"
        messages = [says("system", system), says("system", "Be kind."), says("user", "{{text}}")]
        save(own_suite({"messages": messages}, simulator="keywords"))
        rows = self.evidence(0, "run", "suite.json", "--ablate")["ablation"]
        self.assertEqual(
            [(row["removed"], row["broke"], row["tokens_saved"]) for row in rows],
            [
                ("paragraph:0:0", [], 3),
                ("paragraph:0:1", ["q"], 5),
                ("paragraph:0:2", [], 4),
                ("paragraph:1:0", [], 3),
            ],
        )

    def test_the_only_paragraph_of_a_prompt_stays(self):
        spec = own_spec(messages=[says("user", "Hello.")])
        save(own_suite(spec, {"expect": {"equals": "unknown"}}, simulator="keywords"))
        self.assertEqual(self.evidence(0, "run", "suite.json", "--ablate")["ablation"], [])
