"""The tokens at a row's two ends: an end token that is never learned, a start or end token that comes twice."""

from collections.abc import Iterator

import numpy as np

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.profile import IGNORE, Profile
from batchwright.checks.rules import wording
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet, among
from batchwright.checks.scanning.views import Array
from batchwright.checks.subject import Subject

_APPEND_FIX = "answer_ids = answer_ids[: max_length - 1] + [tokenizer.eos_token_id]  # after any truncation"
_MASK_FIX = """# Mask by position, not by token id:
labels = input_ids.masked_fill(attention_mask == 0, -100)"""


def measure(sheet: Sheet) -> dict[str, Array]:
    facts = _doubles(sheet)
    if sheet.kind not in ("causal", "seq2seq"):
        return facts
    enders, count = sheet.profile.enders, sheet.learned.sum(1, dtype=np.int32)
    counted = sheet.learned & (sheet.columns > 0) if sheet.kind == "causal" else sheet.learned
    last_label = sheet.at(sheet.labels, sheet.last(sheet.learned))
    closers = [token for token in sheet.profile.specials if token not in (sheet.profile.unknown, sheet.profile.pad)]
    ends = (counted & among(sheet.labels, enders)).any(1) | np.isin(last_label, closers)
    facts |= {"learned": count, "ends": ends, "no end": (count > 0) & ~ends, "last label": last_label}
    if sheet.kind == "causal":
        facts["opening"] = sheet.at(sheet.ids, sheet.start + sheet.profile.adds_bos)
        follows_answer = sheet.is_ender[:, 1:] & sheet.learned[:, :-1] & sheet.real[:, 1:]
        facts["end masked"] = facts["no end"] & (follows_answer.any(1) | _ended_before(sheet, facts["no end"]))
        facts["prompted"] = (count > 0) & (sheet.first(sheet.learned) > sheet.start + 1)
    return facts


def _ended_before(sheet: Sheet, asked: Array) -> Array:
    """Rows that came with an end token which the collator then took for padding."""
    found = np.zeros(len(asked), dtype=bool)
    for row in np.flatnonzero(asked & sheet.at(sheet.is_ender, sheet.end + 1)):
        view, index = sheet.origins[row]
        before = view.before(index)
        if before is not None and before.get("attention_mask", [1])[-1]:
            found[row] = len(before["input_ids"]) == sheet.real[row].sum() + 1
    return found


def _doubles(sheet: Sheet) -> dict[str, Array]:
    profile, start, end = sheet.profile, sheet.start, sheet.end
    is_bos = (sheet.ids == profile.bos) & sheet.real
    last = sheet.at(sheet.ids, end)
    facts = {
        "two starts": sheet.at(is_bos, start) & sheet.at(is_bos, start + 1) & (end > start + 1),
        "two ends": among(last, profile.enders) & (last == sheet.at(sheet.ids, end - 1)) & (end > start + 1),
    }
    if profile.pad in profile.enders:  # with no mask, the second may be a single pad token
        facts["two ends"] &= sheet.per_view([view.mask is not None for view in sheet.views])
    if sheet.kind == "seq2seq":
        stop = sheet.last(sheet.learned)
        twice = (sheet.at(sheet.labels, stop) == profile.eos) & (sheet.at(sheet.labels, stop - 1) == profile.eos)
        facts["two ends"] |= twice & (profile.pad != profile.eos) & ~sheet.label_padding.any(1)
    if sheet.kind == "causal" and profile.adds_bos and profile.bos not in profile.enders:
        after_end = np.roll(sheet.is_ender, 1, axis=1) | np.roll(sheet.is_ender, 2, axis=1)
        inner = is_bos & ~after_end & (sheet.columns > start[:, None] + 1)
        if (positions := sheet.extra("position_ids", 1)) is not None:
            inner &= positions != 0
        facts["inner start"] = inner.any(1) & sheet.at(is_bos, start)
    return facts


def is_in_blocks(ledger: Ledger) -> bool:
    """Rows of one length that begin anywhere. Each `map` batch may leave one short block.

    Examples from one template may be of one length too, but they all open with the same token.
    """
    lengths = ledger["length"]
    short = (lengths < lengths.max() - 1).sum()
    templated = len(np.unique(ledger["opening"])) == 1
    return not templated and len(lengths) > 2 and bool(short <= max(1, 0.1 * len(lengths)))


def _is_running_text(ledger: Ledger) -> bool:
    return (is_in_blocks(ledger) or len(ledger) <= 2) and not ledger["prompted"].any()


def _has_answers(ledger: Ledger, profile: Profile) -> bool:
    view, index = ledger.samples["row"]
    text = profile.decode(view.ids[index].tolist())
    return ledger.kind == "seq2seq" or ledger.share("prompted") > 0.5 or wording.answer_cues(text) > 0


def eos_not_learned(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if not (profile and profile.enders and ledger["no end"].any()):
        return
    eos, consequence = profile.token(profile.eos), "so the model never learns to stop."
    if ledger["end masked"].any() or (not ledger["ends"].any() and _texts_end_with_eos(subject, ledger)):
        fact = "end masked" if ledger["end masked"].any() else "no end"
        message = f"The end token is in the text, but its label is -100, {consequence}"
        message += f" The pad token is {eos} too, and masking by its id hits both." * (profile.pad in profile.enders)
        if absent := int((ledger["no end"] & ~ledger[fact]).sum()):
            message += f" Another {absent:,} row(s) have no end token at all, as happens when truncation cuts it off."
        yield ledger.finding(
            "eos-not-learned", error_if(ledger.share(fact) > 0.1), fact, message, _MASK_FIX, collator=True
        )
    elif ledger.kind == "causal" and _is_running_text(ledger):
        return
    elif not ledger["ends"].any():
        message = f"No row ends with {eos}, {consequence}"
        sure = _has_answers(ledger, profile) and not _stops_otherwise(ledger, profile)
        yield ledger.finding("eos-not-learned", error_if(sure), "no end", message, _APPEND_FIX)
    elif _has_answers(ledger, profile):  # a document that was cut short rightly has no end token
        message = f"These answers do not end with {eos}, as happens when truncation cuts it off."
        yield ledger.finding("eos-not-learned", error_if(ledger.share("no end") > 0.25), "no end", message, _APPEND_FIX)


def _texts_end_with_eos(subject: Subject, ledger: Ledger) -> bool:
    """The text had an end token, and nothing cut it, so it has been hidden with the padding."""
    profile = ledger.profile
    if profile is None or profile.pad != profile.eos:
        return False
    uncut = [calls.texts for calls in subject.tokenizer_calls.values() if calls.texts and not calls.at_limit]
    return any(all(text.endswith(profile.token(profile.eos)) for text in texts) for texts in uncut)


def _stops_otherwise(ledger: Ledger, profile: Profile) -> bool:
    """One-word answers need no end token, and a closing newline can serve as one."""
    last = np.unique(ledger["last label"][ledger["no end"]])
    newline = len(last) == 1 and last[0] != IGNORE and profile.decode([int(last[0])]).endswith("\n")
    return newline or int(ledger["learned"].max()) == 1


def duplicate_special_token(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if profile is None:
        return
    bos, fix = profile.token(profile.bos), "tokenizer(text, add_special_tokens=False)"
    messages = {
        "two starts": f"Rows start with {bos} twice: the text already holds it, and the tokenizer adds another.",
        "inner start": f"A second {bos} stands inside the row: two parts were each tokenized with special tokens.",
        "two ends": "Rows close with the end token twice: the text already holds it, and another is added.",
    }
    for fact, message in messages.items():
        # A template's fault is in most rows; a stray one is an accident of the text.
        common = ledger.share(fact) > (0.1 if fact == "two starts" else 0.5)
        if common and not (fact == "inner start" and _is_running_text(ledger)):
            yield ledger.finding("duplicate-special-token", "error", fact, message, fix)
            return


RULES = (eos_not_learned, duplicate_special_token)
