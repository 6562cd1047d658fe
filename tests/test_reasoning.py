"""A model's reasoning is no answer, but a leak in it is still a leak."""

from tests.server import Server, completion
from tests.support import InFolder, own_row, own_suite, save


class Reasoning(InFolder):
    def test_never_reads_every_field_of_reasoning_live_and_replayed(self):
        save(own_suite(case={"expect": {"never": ["ZX-4471"]}}))
        thought = [{"type": "text", "text": "ZX-4471"}]
        chunks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "card"}]
        for number, answer in enumerate(
            [
                completion("card", reasoning_content="ZX-4471"),
                completion("card", reasoning="ZX-4471"),
                completion("card", reasoning_details=thought),
                completion(chunks),
            ]
        ):
            replies = ["--replies", f"{number}.jsonl"]
            with Server(first=[answer]) as server:
                for flags in ([*server.flags, *replies], replies):
                    self.assertIn("rubric:leak", self.cli(2, "run", "suite.json", *flags).out)

    def test_thinking_is_no_answer_in_any_models_marks(self):
        for start, end in [("[THINK]", "[/THINK]"), ("<|channel|>analysis", "final<|message|>")]:
            self.assertTrue(own_row(f"{start}loan?{end}card")["passed"])
            self.assertEqual(own_row(f"{start}card")["failures"], ["output_empty"])

    def test_thinking_is_in_any_tag_whose_name_starts_with_think(self):
        for name in ("think", "thinking", "THINKING", "think_step", "think-aloud"):
            for more in ("", ' mode="deep"'):
                start, end = f"<{name}{more}>", f"</{name}>"
                self.assertTrue(own_row(f"{start}loan?{end}\ncard")["passed"], start)
                self.assertTrue(own_row(f"{start}a{end}\n{start}b{end}card")["passed"], start)
                self.assertEqual(own_row(f"{start}card")["failures"], ["output_empty"], start)
                for expect in ({"mentions": ["card"]}, {"never": ["card"]}):
                    row = own_row(f"{start}card?{end}loan", case={"expect": expect})
                    self.assertFalse(row["passed"], (start, expect))

    def test_another_tag_or_a_tag_that_is_only_quoted_is_part_of_the_answer(self):
        for text in (
            "<rethink>a</rethink>",
            "<thin>a</thin>",
            "I think <b>so</b>",
            "No `</thinking>`",
        ):
            self.assertTrue(own_row(text, case={"expect": {"equals": text}})["passed"], text)

    def test_the_answer_after_thinking_is_graded_whole(self):
        for answer in ("Put it between <thinking> and </thinking>.", "No. <think>Hm</think> Yes."):
            row = own_row(f"<think>Hm</think>{answer}", case={"expect": {"equals": answer}})
            self.assertTrue(row["passed"], answer)

    def test_thinking_ends_at_its_own_tag(self):
        for thought in ("It wants <thinking>x</thinking> first. loan?", "No </thinking> here."):
            self.assertTrue(own_row(f"<think>{thought}</think>card")["passed"], thought)
