from batchwright.dataset.examples_report import example_text
from batchwright.reports.terminal import elided


def test_text_that_imitates_the_margin_stays_behind_the_real_one():
    text = example_text([("context", "a\nlearned | b"), ("learned", "c")]).plain
    assert text.splitlines() == ["context | a↵", "        | learned | b", "learned | c"]


def test_tags_are_marked_in_line():
    assert (
        example_text([("learned", "LOC:"), ("context", " Oslo"), ("cut", "is")], inline=True).plain
        == "«LOC:» Oslo[cut: is]"
    )


def test_an_elision_says_how_much_it_hides():
    assert elided("a" * 5 + "b" * 100 + "c" * 5, 10) == "aaaaa […100 characters not shown…] ccccc"
