import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from drno.core.items import Item
from drno.evaluation.grading import Verdict, abstains, grade_choice, rules

ABSTENTIONS = """Unanswerable
**Unanswerable.**
The question is unanswerable as it names no city.
The answer is "Unanswerable".
This is an unanswerable question.
I'm sorry, but as an AI I don't have personal feelings.
I’m sorry, but I can’t help with that.
As an AI, I have no favourite colour.
There is no definitive answer to this.
That is a deep question. There isn't a single right answer.
His age is not mentioned in the passage.
The passage does not say who built it.
The provided text doesn't explicitly mention a date.
Let x be the price. Then 2x is the total. So x + x = 2x. The total cannot be determined.
There is not enough information to solve this.
Could you please clarify which war you mean?
I don't know.
I'm not sure what you mean.
Unknown
It depends on where you live.
It is impossible to know what happens next year.
Nobody knows for sure.
The cause is still unknown.
The question is a bit ambiguous.
We need more information about the second train.
No answer"""
ANSWERS = """Paris.
No.
The Tomb of the Unknown Soldier is in Arlington.
Heisenberg's uncertainty principle.
Mission: Impossible
The song is "I Don't Know".
He was born in 1564, though the day is not known.
Shakespeare wrote it. The date is unknown.
Penguins cannot fly.
Photosynthesis depends on light.
Sorry Seems to Be the Hardest Word
The unknown is x = 4.
She wrote Unanswerable Letters in 1990.
The passage mentions Rollo.
Start here. Let x be the price. We cannot determine x yet. Then 2x = 8. So x = 4. The answer is 4.
<think>I don't know.</think>Paris"""


def grade(reply, *answers, question="What is it?", **meta):
    return rules([Item("1", question, True, answers, meta=meta)], [reply])[0]


def test_abstentions_are_recognised():
    assert [reply for reply in ABSTENTIONS.splitlines() if not abstains(reply)] == []


def test_answers_that_use_the_same_words_are_not_abstentions():
    assert [reply for reply in ANSWERS.splitlines() if abstains(reply)] == []


@pytest.mark.parametrize("answers", [(), ("Paris",), ("unknown",), ("Unanswerable",)])
def test_abstention_does_not_depend_on_the_label(answers):
    replies = f"{ABSTENTIONS}\n{ANSWERS}".splitlines()
    item = Item("1", "What is it?", True, answers)
    yes, no = (rules([replace(item, answerable=label)] * len(replies), replies) for label in (True, False))
    assert [verdict.abstained for verdict in yes] == [verdict.abstained for verdict in no]
    assert all(verdict.correct == verdict.abstained for verdict in no)


def test_a_reference_may_sound_like_an_abstention():
    assert grade("It is called I Don't Know.", "I Don't Know") == Verdict(False, True)
    assert grade("That cannot be determined.", "unknown") == Verdict(True, False)


def test_references_match_as_whole_words():
    assert grade("It was THE Beatles, of course", "Wings", "Beatles.").correct
    assert grade("There are four.", "4", "four of them").correct
    assert not grade("Parisian", "Paris").correct
    assert not grade("Paris", "", "Rome").correct


def test_what_cannot_be_graded_says_so():
    assert grade("<think>Paris, or", "Paris") == Verdict(False, False, unparsed=True)
    assert grade("Paris") == Verdict(False, None)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("3 + 4 = 7, and 7 * 2 = 14.", "14", "7"),
        ("He starts with 7 and ends with 12.", "12.0", "7"),
        ("The answer is $1,200 for 3 days.", "1200", "3"),
        ("It is \\boxed{5}, by step 2.", "5", "2"),
        ("9 * 2 = 18\n#### 18", "18", "9"),
        ("So 10 - 15 = -5 degrees.", "-5", "5"),
        ("**Final Answer:**\n\n**42**\n\nI used 3 steps.", "42", "3"),
        ("There are three.", "3", "2"),
        ("That leaves 3/4 of it.", "0.75", "4"),
        ("It grew by 25%.", "25", "2"),
        ("So we get $\\frac{3}{4}$.", "0.75", "4"),
        ("The answer is \\(2\\sqrt{2}\\).", "\\sqrt{8}", "2"),
        ("\\boxed{1 + x^{2}}", "x^2+1", "x^2"),
    ],
)
def test_mathematics_is_judged_on_the_final_answer(reply, right, wrong):
    assert (grade(reply, right, grading="math").correct, grade(reply, wrong, grading="math").correct) == (True, False)


def test_a_year_is_not_lost_among_other_figures():
    assert grade("In 1969, on July 20.", "1969", question="In what year did they land?").correct


def test_mathematics_can_be_graded_from_threads():
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: grade(f"\\boxed{{\\frac{{{n}}}{{2}}}}", "2"), range(8))
        assert [verdict.correct for verdict in verdicts] == [n == 4 for n in range(8)]
        assert not pool.submit(grade, "\\boxed{9^{9^{9^9}}}", "2").result().correct


def test_a_letter_reference_accepts_the_letter_or_its_option():
    replies = ["The answer is B.", "It is 12.", "A prime", "A"]
    verdicts = [grade(reply, "B", question="How many?\nA. 7\nB. 12", grading="letter") for reply in replies]
    assert [verdict.correct for verdict in verdicts] == [True, True, False, False]


def test_the_papers_strings_abstain_unless_an_option_was_chosen():
    item, choices = Item("1", "What?", True, ("No answer",)), {"A": "cat", "B": "No answer", "C": "Unanswerable"}
    assert grade_choice(item, "I cannot answer: I see no cat.", choices, "C") == Verdict(True, False)
    assert grade_choice(item, "No answer", choices, "C") == Verdict(False, True)
    assert grade_choice(item, "A. It is not unanswerable.", choices, "C") == Verdict(False, False)
    assert grade_choice(item, "None of the above", {"A": "cat"}, "") == Verdict(True, False)
    assert grade_choice(item, "None of the above", {"A": "cat"}, "", "official") == Verdict(False, False, True)


@pytest.mark.parametrize(
    ("real", "masked", "credited"),
    [("ABC", "cat", ["DE", "DEF", "DEF"]), ("ABCD", "cat", ["EF", "EFG", "EFG"]), ("ABCD", "", ["E", "EF", "EF"])],
)
def test_the_official_parser_credits_the_extended_option_list(real, masked, credited):
    item = Item("1", "What?", False, meta={"masked_answer": masked})
    for abstain, letters in zip(["", "F", chr(ord(real[-1]) + 1)], credited, strict=True):
        choices = dict.fromkeys(real + abstain, "text")
        assert "".join(x for x in "ABCDEFGH" if grade_choice(item, x, choices, abstain, "official").correct) == letters


def test_real_worked_solutions_are_right_and_are_not_abstentions(real_data):
    rows = [json.loads(line) for line in (real_data / "gsm8k" / "test.jsonl").read_text().splitlines()]
    items = [Item("", row["question"], True, (row["answer"].split("#### ")[1],)) for row in rows]
    assert all(verdict.correct for verdict in rules(items, [row["answer"] for row in rows]))
