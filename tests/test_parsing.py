import pytest
from hypothesis import given
from hypothesis import strategies as st

from drno.core.errors import DrnoError
from drno.evaluation.parsing import normalise, parse_choice, visible

PETS = {"A": "dog", "B": "cat", "C": "hot dog", "D": "None of the above"}
FORMS = [
    *["{}", "{}.", "{})", "({})", "[{}]", "**{}**", " {}\n", "{}:", "{}, because it purrs", "{} is correct."],
    *["Answer: {}", "answer:\n({})", "**Answer:** {}", "The answer is {}.", "The correct option is {} because of it"],
    *["Option {}", "$\\boxed{{{}}}$", "\\boxed{{\\text{{{}}}}}", "I would go with ({}).", "<think>A. C.</think>{}"],
    "A. dog\nB. cat\nSo the answer is {}",
]


@pytest.mark.parametrize("form", FORMS)
def test_the_papers_parser_reads_every_letter_in_every_form(form):
    assert [parse_choice(form.format(letter), PETS) for letter in PETS] == list(PETS)


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *[(reply, "B") for reply in ["A cat", "The answer is a cat.", "Answer: A cat", "b", "CAT!", "B cat", "B. dog"]],
        ("It is a hot dog.", "C"),
        ("none of the above", "D"),
        *[(reply, None) for reply in ["", "E", "A bird", "category", "A dog or a cat", "A or B", "B or C", "D.C."]],
        ("<think>The answer is B.", None),
    ],
)
def test_the_papers_parser_tells_letters_from_words(reply, letter):
    assert parse_choice(reply, PETS) == letter


def test_options_that_look_like_letters_or_like_each_other_stay_apart():
    options = {"A": "C. elegans", "B": "A", "C": "-5", "D": "5", "E": "C++"}
    assert [parse_choice(r, options) for r in ["C. elegans", "A", "It is -5", "five", "In C++"]] == list("AACDE")


def test_the_official_parser_is_as_strict_as_the_benchmarks():
    assert {parse_choice(reply, PETS, "official") for reply in ["B", "B.", "B) cat", "(B)", "B, because"]} == {"B"}
    unparsed = ["b", "B cat", "B:", "**B**", "Answer: B", "The answer is B.", "A cat", "cat", "None of the above", "E"]
    unparsed += ["", "A. cat B. dog", "B. Not (A)", "B. It is in the USA."]
    assert {parse_choice(reply, PETS, "official") for reply in unparsed} == {None}


@given(st.text() | st.text("ABCDEab .,()*:\n"), st.sampled_from(["paper", "official"]))
def test_any_reply_gives_an_offered_letter_or_nothing(reply, parser):
    assert parse_choice(reply, PETS, parser) in {*PETS, None}


@given(st.text("ABC .\n"), st.text("ABC .\n"))
def test_thoughts_are_never_visible(thought, reply):
    assert visible(f"<think>{thought}</think>{reply}") == visible(f"{thought}</think>{reply}") == reply.strip()
    assert visible(f"{reply}<think>{thought}") == reply.strip()


def test_normalising_keeps_what_distinguishes_answers():
    assert normalise("The Beyoncé's 1,000") == normalise("beyonce’s 1000")
    assert len({normalise(text) for text in ["3.5", "35", "-35", "A", "the", "東京", "京都"]}) == 7


def test_an_unknown_parser_is_named():
    with pytest.raises(DrnoError, match="official"):
        parse_choice("B", PETS, "oficial")
