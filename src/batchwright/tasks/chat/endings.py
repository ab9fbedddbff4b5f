"""Find, by experiment, the token with which an assistant ends its turn.

The same answer is rendered as the last turn and as an earlier one. What follows it in both belongs to the turn, and
its last added token is the end of the turn. Templates differ: some add EOS after the last turn, some end it with
another token than earlier ones, and some end a turn only by opening the next.
"""

from dataclasses import dataclass
from os.path import commonprefix

from batchwright.errors import BatchwrightError
from batchwright.tasks.chat.marks import Marks
from batchwright.tasks.chat.template import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, TOOLS, Refusal, Template


@dataclass(frozen=True)
class Ending:
    written: str
    """How the template's text ends after a last turn."""
    taught: str
    """What is learned in its place. It ends with `token`."""
    token: str
    borrowed: bool = False
    """The template ends a turn with no token of this vocabulary, so EOS stands in."""


def ending_of_text(template: Template, marks: Marks, eos: str | None) -> Ending:
    whole = template.render([QUESTION, ANSWER], prompt=False)
    if ANSWER["content"] not in whole:
        raise BatchwrightError(
            "The chat template leaves out the assistant's turns.", "Give another with --chat-template."
        )
    last = whole.rpartition(ANSWER["content"])[2]
    earlier = _between(template.render([QUESTION, ANSWER, FOLLOW_UP], prompt=True), ANSWER["content"], "ZqFollowqZ")
    common = commonprefix([last, earlier])  # noqa: RUF071 (these are not paths)
    found = list(marks.pattern.finditer(common))
    always_prompts = whole == template.render([QUESTION, ANSWER], prompt=True)
    if mark := (found[-1] if found and not always_prompts else marks.pattern.search(last)):
        return Ending(last[mark.start() :], mark.group(), mark.group())
    if not last.strip() and (mark := marks.pattern.match(earlier.lstrip())):
        return Ending(last, earlier[: earlier.index(mark.group())] + mark.group(), mark.group())
    if eos is None:
        raise BatchwrightError(
            "The chat template ends the assistant's turn with no token, and the tokenizer has no end token.",
            "Give a template that uses this tokenizer's special tokens, with --chat-template.",
        )
    return Ending(last, (common if always_prompts else last).rstrip() + eos, eos, borrowed=True)


def ending_of_call(template: Template, marks: Marks, of_text: Ending) -> Ending:
    """The end of a turn that calls a tool, which may hand over with a token of its own."""
    try:
        whole = template.render([QUESTION, CALL], TOOLS, prompt=False)
        answered = template.render([QUESTION, CALL, RESULT], TOOLS, prompt=True)
    except Refusal:
        return of_text  # each row with a call is refused, in the template's own words
    if of_text.written and whole.endswith(of_text.written):
        return of_text
    if not of_text.written:
        mark = marks.pattern.match(answered, len(whole)) if answered.startswith(whole) else None
        return Ending("", mark.group(), mark.group()) if mark else of_text
    found = list(marks.pattern.finditer(whole))
    if found and not whole[found[-1].end() :].strip():
        return Ending(whole[found[-1].start() :], found[-1].group(), found[-1].group())
    return Ending("", of_text.token, of_text.token, borrowed=True) if of_text.borrowed else of_text


def _between(text: str, before: str, after: str) -> str:
    return text.rpartition(before)[2].partition(after)[0]
