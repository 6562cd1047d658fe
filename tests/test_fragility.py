import csv
import functools
import json
import random
from pathlib import Path
from unittest import mock

import context_system_lab as lab
from tests import server as serving
from tests.server import Server, last_said
from tests.support import InFolder, graded, read

SMALL = ["fragility", "--inputs", 3, "--repeats", 2, "--out", "o"]
SUITE = lab.SUITES["invoice"]()
NAMES = [spec["id"] for spec in SUITE["specs"]]
TRUTHS = [case["expect"]["output"] for case in SUITE["cases"]]
NUMBERS = {case["parts"][0]["content"]: number for number, case in enumerate(SUITE["cases"])}
FIELDS = len(TRUTHS[0])


def completion(text):
    """An answer from a server that counts no tokens, so that no long request seems cut."""
    status, body = serving.completion(text)
    return status, body | {"usage": None}


def number_of(request):
    """Which of the built-in invoices a request is about."""
    return NUMBERS[request.parts[0].content]


def spoilt(truth, count, variant=0):
    """An answer that fits the schema, with `count` wrong fields after the invoice's number."""
    answer = dict(truth)
    for key in list(truth)[1 : 1 + count]:
        if key == "payments" and not truth[key]:
            answer[key] = next(each[key] for each in TRUTHS if each[key])
        elif isinstance(truth[key], list):
            answer[key] = []
        elif isinstance(truth[key], int | float):
            answer[key] = -1 - variant
        else:
            answer[key] = f"wrong {variant}"
    return json.dumps(answer)


class WithModel(InFolder):
    def run_on(self, answer, inputs, repeats):
        """The evidence of the invoice experiment, on a function from a request to a text."""
        Path("o/plan.json").unlink(missing_ok=True)
        size = ["--inputs", inputs, "--repeats", repeats, "--out", "o"]
        with mock.patch.dict(lab.SIMULATORS, invoice=lambda request: lab.Reply(answer(request))):
            return self.evidence((0, 2), "fragility", *size)

    def verdicts(self, accuracy, constrained, inputs=25, repeats=2, wavers=False):
        """The hypotheses, where each spec named has that accuracy, and the rest 0.9.

        With 25 inputs, each hundredth is exact. A model that wavers errs anew in each repeat.
        """

        def answer(request):
            share = constrained if request.constrained else accuracy.get(request.prompt_id, 0.9)
            each, rest = divmod(round((1 - share) * FIELDS * inputs), inputs)
            number = number_of(request)
            return spoilt(TRUTHS[number], each + (number < rest), wavers * request.repeat)

        self.got = self.run_on(answer, inputs, repeats)
        return " ".join(each["verdict"][:4] for each in self.got["hypotheses"].values())


class Corpus(WithModel):
    def test_the_truth_fits_the_schema_and_can_be_read_from_the_text(self):
        texts = {case["parts"][0]["content"]: case["expect"]["output"] for case in SUITE["cases"]}
        self.assertEqual(len(texts), 200)
        for text, truth in texts.items():
            self.assertEqual(lab.extract_invoice(text), truth)
        cases = [
            case | {"reply": {"text": json.dumps(case["expect"]["output"])}}
            for case in SUITE["cases"]
        ]
        self.assertEqual(graded(SUITE | {"cases": cases})["passed"], 200)
        examples = {each["input"] for spec in SUITE["specs"] for each in spec["examples"]}
        self.assertEqual((len(examples), examples & texts.keys()), (3, set()))

    def test_every_spec_says_every_rule(self):
        sent = {}
        self.run_on(lambda request: sent.setdefault(request.prompt_id, request.system), 1, 1)
        self.assertEqual(list(sent), NAMES)
        for system in sent.values():
            for each in lab.INVOICE_RULES:
                self.assertEqual(system.count(f'- {each["key"]} = "{each["value"]}"'), 1)

    def test_the_stubs_err_at_the_rates_that_they_document(self):
        def went(name, roll, stub="planted"):
            """How a case goes if each die shows that number."""
            size = ["--inputs", 1, "--repeats", 1, "--out", f"{stub}-{roll}"]
            with mock.patch.object(lab, "dice", return_value=bytes([roll] * 32)):
                got = self.evidence((0, 2), "fragility", "--stub", stub, *size)
            [row] = got["evals"][name]["rows"]
            return row["findings"], row["unwrapped"], row["passed"]

        right, wrong = ([], False, True), ([], False, False)
        fenced, broken = ([], True, False), (["output_not_json"], False, False)
        by_roll = [went("P3-prose", roll) for roll in (7, 8, 71, 72, 191, 192)]
        self.assertEqual(by_roll, [broken, fenced, fenced, wrong, wrong, right])
        slips = [went("P3-xml", 1), went("P3-markdown", 1), went("P3-markdown", 1, "null")]
        self.assertEqual(slips, [right, wrong, right])


class Analysis(WithModel):
    def test_the_planted_effects_are_found_and_none_in_the_null_stub(self):
        for seed in range(4):
            size = ["fragility", "--inputs", 16, "--repeats", 2, "--seed", seed]
            planted = self.evidence(0, *size, "--out", f"p{seed}")["hypotheses"]
            self.assertEqual([planted[h]["verdict"] for h in ("H1", "H2")], ["confirmed"] * 2)
            null = self.evidence(0, *size, "--out", f"n{seed}", "--stub", "null")["hypotheses"]
            self.assertNotEqual(null["H1"]["verdict"], "confirmed")

    def test_the_thresholds(self):
        self.assertEqual(self.verdicts({"P3-xml": 0.85}, 0.87, wavers=True), "conf conf conf conf")
        self.assertEqual(self.got["hypotheses"]["H1"]["effect"], 0.05)
        self.assertEqual(self.verdicts({"P1-extract": 0.85}, 0.88), "conf fals fals fals")
        self.assertEqual(self.verdicts({"P4-zero": 0.5}, 0.5, repeats=1), "conf inco inco conf")
        self.assertEqual(self.verdicts({"P3-xml": 0.88}, 0.9), "fals inco fals inco")
        self.assertEqual(self.verdicts({"P3-xml": 0.87}, 0.9), "inco inco fals inco")
        self.assertEqual(self.verdicts({"P3-xml": 0.1}, 0.9, inputs=1), "inco inco inco inco")

    def test_an_alpha_at_its_threshold_falsifies_h3(self):
        def answer(letters, request):
            """One spec is right. The others say a letter, and waver on the first two inputs."""
            number = number_of(request)
            if request.prompt_id == NAMES[0]:
                return json.dumps(TRUTHS[number])
            return "yz"[request.repeat] if number < 2 else letters[number - 2]

        for letters, alpha, wanted in [
            ("aabbccddeefghijklmn", 0.9, "falsified"),
            ("aabbccddeeffghijklm", 0.89951, "confirmed"),
        ]:
            found = self.run_on(functools.partial(answer, letters), 21, 2)["hypotheses"]["H3"]
            self.assertEqual((found["effect"], found["verdict"]), (alpha, wanted))

    def test_with_no_signal_nothing_is_decided(self):
        low = dict.fromkeys(NAMES, 0.1)
        for best, constrained, wanted in [(0.19, 0.1, "inco"), (0.2, 0.15, "conf")]:
            found = self.verdicts(low | {"P3-xml": best}, constrained, wavers=True)
            self.assertEqual(found.split(), [wanted] * 4)
            self.assertEqual(self.got["untested"], ["model"] if best < 0.2 else [])
        with Server(lambda body: completion("No idea.")) as server:
            got = self.evidence(2, "fragility", "--inputs", 1, "--repeats", 2, *server.flags)
        self.assertEqual(got["untested"], ["model"])
        self.assertEqual({each["verdict"] for each in got["hypotheses"].values()}, {"inconclusive"})
        self.assertIsNone(got["plan"]["stub"])
        self.assertEqual(sum("too few replies" in each for each in got["deviations"]), 4)

    def test_h4_is_not_decided_on_a_server_that_ignores_response_format(self):
        def answer(body, obeys):
            sent = "\n".join(message["content"] for message in body["messages"])
            [truth] = [each for each in TRUTHS[:6] if each["number"] in last_said(body)]
            if "response_format" in body:
                return completion(json.dumps(truth) if obeys else "Here is the invoice.")
            return completion("{}" if "<rules>" in sent or "## " in sent else json.dumps(truth))

        for obeys, wanted in [(True, "falsified"), (False, "inconclusive")]:
            size = ["--inputs", 6, "--repeats", 1, "--out", wanted]
            with Server(functools.partial(answer, obeys=obeys)) as server:
                done = self.cli(0, "fragility", *size, *server.flags)
            found = read(f"{wanted}/evidence.json")["hypotheses"]
            self.assertEqual([found[h]["verdict"] for h in ("H1", "H4")], ["confirmed", wanted])
            self.assertEqual("response_format" in done.out, not obeys)

    def test_noise_among_verbs_and_layouts_does_not_decide_h2(self):
        rng = random.Random(6)
        slips = {name: [rng.randrange(3) for _ in range(20)] for name in NAMES}

        def answer(request):
            name, number = request.prompt_id, number_of(request)
            return spoilt(TRUTHS[number], slips[name][number] + 6 * (name == "P4-zero"))

        found = self.run_on(answer, 20, 1)["hypotheses"]
        self.assertEqual([found[h]["verdict"] for h in ("H1", "H2")], ["confirmed", "inconclusive"])
        self.assertIn("chance", found["H2"]["reason"])

    def test_one_repeat_says_nothing_of_agreement(self):
        got = self.evidence(0, "fragility", "--inputs", 2, "--repeats", 1)
        self.assertIsNone(got["evals"]["P3-xml"]["metrics"]["repeats_agree"])
        self.assertEqual(got["hypotheses"]["H3"]["verdict"], "inconclusive")

    def test_another_temperature_is_a_deviation_and_cannot_decide_h3(self):
        got = self.evidence(0, *SMALL, "--request", '{"temperature": 1.5}')
        self.assertIn("temperature is 1.5, not 0.", got["deviations"])
        self.assertEqual(got["hypotheses"]["H3"]["verdict"], "inconclusive")

    def test_unlike_prose_does_not_count_as_agreement(self):
        got = self.run_on(lambda request: f"Try {request.repeat}", 2, 2)
        self.assertEqual(got["evals"][NAMES[0]]["metrics"]["repeats_agree"], 0)

    def test_alpha_is_null_where_it_is_undefined(self):
        self.assertEqual(
            [lab.krippendorff_alpha(u) for u in (["aa", "aa"], ["a", "b"])], [None] * 2
        )
        self.assertEqual([lab.krippendorff_alpha(u) for u in (["aa", "bb"], ["ab"])], [1, 0])

    def test_an_invalid_reply_scores_zero_and_is_still_counted(self):
        truth = TRUTHS[0]
        texts = [
            json.dumps(truth),
            f"```{json.dumps(truth)}```",
            "{}",
            json.dumps(truth | {"items": []}),
        ]
        got = self.run_on(lambda request: texts[request.repeat], 1, 4)["evals"][NAMES[0]]
        wanted = {"valid_strict": 0.5, "valid_unwrapped": 0.75, "accuracy": round(35 / 48, 6)}
        wanted |= {"f1": 5 / 8, "repeats_agree": 0, "alpha": 0}
        self.assertEqual(got["metrics"], wanted)

    def test_inputs_that_reach_no_model_are_a_reason(self):
        conflicting = [lab.rule("dates", "DD/MM"), *lab.INVOICE_RULES]
        with mock.patch.object(lab, "INVOICE_RULES", conflicting):
            self.assertIn("not every input reached", self.evidence(2, *SMALL)["reasons"][0])

    def test_wordings_that_score_alike_have_a_p_of_one(self):
        self.assertEqual([lab.permutation_p(scores, 0) for scores in ([], [[0.5, 0.5]])], [1, 1])

    def test_a_p_at_its_threshold_decides_nothing(self):
        self.assertEqual(self.evidence(0, *SMALL)["plan"]["thresholds"]["p"], 0.05)
        for limit, wanted in [(0.0021, "conf conf"), (0.002, "conf inco"), (0.001, "inco inco")]:
            with mock.patch.dict(lab.THRESHOLDS, p=limit):  # H2 is held to half of it
                self.assertEqual(self.verdicts({"P3-xml": 0.5}, 0.5, repeats=1)[:9], wanted)
            self.assertEqual(self.got["hypotheses"]["H1"]["p"], 0.001)


class Registration(InFolder):
    def test_the_outputs_say_that_they_are_simulated_and_are_reproduced(self):
        self.assertIn("say nothing about any model", self.cli(0, *SMALL).out)
        got = read("o/evidence.json")
        self.assertEqual(len(got["evals"]), 15)
        self.assertIn("inputs is 3, not 200.", got["deviations"])
        rows = list(csv.DictReader(Path("o/scores.csv").read_text("utf-8").splitlines()))
        self.assertEqual((len(rows), rows[0]["simulated"]), (48, "True"))
        self.assertIn("constrained", rows[-1]["spec"])
        self.cli(0, "verify", "o")

    def test_another_plan_in_the_same_folder_is_refused(self):
        self.cli(0, *SMALL)
        before = Path("o/plan.json").read_bytes()
        for flag, value in [("inputs", 4), ("seed", 1), ("stub", "null"), ("request", "{}")]:
            self.assertIn(flag, self.cli(2, *SMALL, f"--{flag}", value).err)
        self.assertEqual(Path("o/plan.json").read_bytes(), before)
        self.cli(0, *SMALL)

    def test_the_plan_comes_before_the_first_call_and_a_broken_run_resumes(self):
        with Server(lambda body: completion("{}"), [completion("{}"), (401, b"")]) as server:
            self.cli(1, *SMALL, *server.flags, "--jobs", 1)
            self.assertEqual(read("o/plan.json")["model"], "tiny")
            self.assertIn(
                "reused 1 recorded replies, asked for 95", self.cli(2, *SMALL, *server.flags).err
            )
        self.assertEqual(sum("response_format" in seen["body"] for seen in server.seen), 6)
        self.assertEqual(self.verdicts((0, 2), "o")[0]["verdict"], "not approved")
