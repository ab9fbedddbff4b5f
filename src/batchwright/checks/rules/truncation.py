"""Truncation that takes the cue off a prompt: the words, such as "Summary:", that tell the model to answer."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.rules import wording
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array
from batchwright.checks.subject import Subject, TokenizerCalls

_FIX = """# Cut the long field alone, then add the cue:
cue_ids = tokenizer(cue, add_special_tokens=False).input_ids
prompt_ids = tokenizer(text, truncation=True, max_length=max_length - len(cue_ids)).input_ids + cue_ids"""
_FEWEST_ROWS = 3
_ERROR_SHARE = 0.02


def measure(sheet: Sheet) -> dict[str, Array]:
    if sheet.kind != "causal":
        return {}
    stop = np.minimum(sheet.first(sheet.learned), sheet.end + 1)
    length = np.where(sheet.aligned & (stop > sheet.start + 1), stop - sheet.start, 0)
    return {"prompt length": length.astype(np.int32), "prompt end": np.where(length, sheet.at(sheet.ids, stop - 1), 0)}


def cue_lost_at_the_limit(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    """Prompts all end in the same token, except for those of the greatest length. This sees cuts made by slicing."""
    lengths, ends = ledger["prompt length"], ledger["prompt end"]
    if ledger.profile is None or not lengths.any():
        return
    shorter = (lengths > 0) & (lengths < lengths.max())
    if shorter.sum() < _FEWEST_ROWS:
        return
    cue, count = Counter(ends[shorter].tolist()).most_common(1)[0]
    cut = (lengths == lengths.max()) & (ends != cue)
    if count >= 0.98 * shorter.sum() and cut.any():
        message = f"Prompts are cut at {lengths.max()} tokens, which takes off the cue that all the others end with."
        decode = ledger.profile.decode
        evidence = f"{ledger.rows_with(cut)}\nthey end in {decode([int(ends[cut][0])])!r}, not in {decode([cue])!r}"
        sure = cut.sum() > 1 and cut.mean() >= _ERROR_SHARE and _is_a_limit(int(lengths.max()), subject, ledger)
        yield Finding("prompt-truncated", error_if(sure), message, evidence, ledger.location(), _FIX)


def _is_a_limit(length: int, subject: Subject, ledger: Ledger) -> bool:
    """The greatest length may also be a mere accident of the data."""
    named = {int(number) for number in re.findall(r"\b\d{1,6}\b", subject.source)}
    return length == ledger["length"].max() or bool(named & {length - 1, length, length + 1, length + 2})


def cue_cut_by_the_tokenizer(subject: Subject) -> Iterator[Finding]:
    """A heading that nearly every text has lies in the part that `truncation=True` removed."""
    for place, calls in list(subject.tokenizer_calls.items()):
        if not calls.at_limit or calls.tokenizer.truncation_side != "right":
            continue
        counts = Counter(cue for text in calls.texts for cue in wording.cues(text))
        template = {cue for cue, count in counts.items() if count >= 0.95 * len(calls.texts)}
        cuts = [_cut(calls, text) for text in calls.at_limit] if template else []
        losses = [(kept, rest, lost) for kept, rest in cuts if (lost := _lost(template, kept, rest))]
        if losses:
            kept, rest, lost = losses[0]
            message = f"Truncation at {calls.limit} tokens cuts off {min(lost)!r}, and whatever follows it."
            evidence = f"at least {len(losses):,} of the {calls.count:,} texts that are tokenized there\n"
            evidence += (
                f"kept: ...{kept[-60:]!r}\ncut: {rest if len(rest) < 90 else rest[:40] + ' ... ' + rest[-40:]!r}"
            )
            sure = len(losses) / len(cuts) > 0.9 and len(cuts) > len(calls.texts)
            sure |= len(losses) >= _ERROR_SHARE * calls.count
            prompted = any(ledger["prompted"].any() or ledger.kind == "seq2seq" for ledger in subject.ledgers)
            sure &= prompted or wording.answer_cues(rest) > 0 or rest.rstrip().endswith(tuple(lost))
            sure &= subject.profile is None or subject.profile.kind in ("causal", "seq2seq")
            yield Finding("prompt-truncated", error_if(sure), message, evidence, str(place or ""), _FIX)


def _lost(template: set[str], kept: str, rest: str) -> set[str]:
    return {cue for cue in template if cue.lower() in (kept[-40:] + rest).lower() and cue.lower() not in kept.lower()}


def _cut(calls: TokenizerCalls, text: str) -> tuple[str, str]:
    tokenizer = calls.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    room = (calls.limit or 0) - (tokenizer.num_special_tokens_to_add() if calls.special_tokens else 0)
    return tokenizer.decode(ids[:room]), tokenizer.decode(ids[room:])
