"""Labels that do not mean what the loss takes them to mean."""

from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.profile import IGNORE
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.salvage import is_sequence
from batchwright.checks.scanning.sheets import Sheet, among
from batchwright.checks.scanning.views import SEQUENCE_KINDS, TOKEN_KINDS, Array
from batchwright.checks.subject import Subject

JOINED_FIX = """prompt_ids = tokenizer(prompt).input_ids
answer_ids = tokenizer(answer, add_special_tokens=False).input_ids + [tokenizer.eos_token_id]
row = {"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids}
collator = DataCollatorForSeq2Seq(tokenizer)  # pads the labels with -100"""
WORD_TAGS_FIX = """encoded = tokenizer(row["words"], is_split_into_words=True, truncation=True)
words = encoded.word_ids()
encoded["labels"] = [-100 if w is None or w == words[i - 1] else row["tags"][w] for i, w in enumerate(words)]"""


def measure(sheet: Sheet) -> dict[str, Array]:
    if sheet.kind not in SEQUENCE_KINDS:
        return {}
    counted = sheet.learned[:, 1:] if sheet.kind == "causal" else sheet.learned
    facts = {"nothing learned": sheet.has_labels & ~counted.any(1)}
    if sheet.kind in TOKEN_KINDS:
        facts["other length"] = sheet.has_labels & ~sheet.aligned | _other_length_before(sheet)
    if sheet.kind == "causal":
        facts |= _agreement(sheet, ~facts["other length"] & sheet.aligned)
    if sheet.kind == "seq2seq":
        facts |= _decoder_agreement(sheet)
    if sheet.kind == "masked":
        facts["copied"] = sheet.learned.any(1) & ~(sheet.learned & sheet.real & (sheet.labels != sheet.ids)).any(1)
    if sheet.kind in ("causal", "seq2seq"):
        facts["overwritten"] = _overwritten(sheet)
    return facts


def _own_labels(sheet: Sheet, row: SupportsIndex) -> tuple[Any, Any] | None:
    view, index = sheet.origins[row]
    before: Mapping[str, Any] = view.before(index) or {}
    labels = before.get("labels", before.get("label"))
    return (before["input_ids"], labels) if is_sequence(labels) else None


def _other_length_before(sheet: Sheet) -> Array:
    """The collator hid the difference by padding. One that joins or aligns the two is doing its job."""
    found = np.zeros(len(sheet.ids), dtype=bool)
    for row in np.flatnonzero(sheet.aligned):
        own = _own_labels(sheet, row)
        if own is None or len(own[0]) == len(own[1]) or sheet.real[row].sum() > len(own[0]):
            continue
        labels, width = np.asarray(own[1]), sheet.widths[row]
        found[row] = any(
            np.array_equal(sheet.labels[row, s : s + len(labels)], labels) for s in (0, width - len(labels))
        )
    return found


def _agreement(sheet: Sheet, comparable: Array) -> dict[str, Array]:
    """A causal label must be the token above it. If not, is it that token's neighbour?"""
    filler = among(sheet.labels, [sheet.profile.pad, 0, *sheet.profile.enders]) & ~sheet.real
    judged = sheet.learned & ~filler & ~sheet.label_padding & comparable[:, None]
    count, wrong = judged.sum(1), (judged & (sheet.labels != sheet.ids)).sum(1)
    if not wrong.any():
        return {}
    shift = np.zeros(len(count), dtype=np.int8)
    for distance in (2, -2, -1, 1):
        misses = (judged & (sheet.labels != np.roll(sheet.ids, -distance, axis=1))).sum(1)
        shift[(misses <= abs(distance)) & (misses < wrong) & (wrong > count / 2) & (misses < count / 2)] = distance
    from_left = np.take_along_axis(sheet.ids, (sheet.columns + sheet.start[:, None]) % len(sheet.columns), axis=1)
    sides_differ = (wrong > 0) & (sheet.start > 0) & ~(judged & (sheet.labels != from_left)).any(1)
    shifted = (shift != 0) & ~sides_differ
    return {
        "shift": shift,
        "shifted": shifted,
        "labels padded on the other side": sides_differ,
        "other text": ~shifted & (wrong > count / 2),
        "some labels differ": ~shifted & (wrong > 1),
    }


def _decoder_agreement(sheet: Sheet) -> dict[str, Array]:
    same = sheet.learned.any(1) & ~(sheet.real & (sheet.labels != sheet.ids)).any(1)
    decoder_ids = sheet.extra("decoder_input_ids", IGNORE)
    start = getattr(sheet.profile.config, "decoder_start_token_id", None)
    shifted = (sheet.labels[:, 0] == start) & (start == sheet.profile.pad) & ~sheet.label_padding[:, 0]
    if decoder_ids is not None:
        judged = (sheet.learned & ~sheet.label_padding)[:, :-1] & (decoder_ids[:, 1:] != IGNORE)
        shifted |= (judged & (decoder_ids[:, 1:] != sheet.labels[:, :-1])).sum(1) > np.maximum(judged.sum(1) / 2, 1)
    return {"copied": same, "decoder out of step": shifted}


def _overwritten(sheet: Sheet) -> Array:
    """The labels are now a copy of the inputs, and the row's own labels said something else."""
    copy = ~(sheet.real & ~sheet.is_ender & (sheet.labels != sheet.ids))[:, 1:].any(1) & sheet.learned.any(1)
    found = np.zeros(len(copy), dtype=bool)
    for row in np.flatnonzero(copy):
        own = _own_labels(sheet, row)
        if own is None or (isinstance(own[1], list) and own[0] == own[1]):
            continue
        ids, labels = np.asarray(own[0]), np.asarray(own[1])
        if ids.ndim == labels.ndim == 1 and sheet.real[row].sum() <= len(ids):  # not joined by the collator
            text = ~among(ids, [sheet.profile.pad, sheet.profile.bos, *sheet.profile.enders])
            found[row] = len(ids) != len(labels) or ((ids != labels) & text)[1:].any()
    return found


def length_mismatch(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if not ledger["other length"].any():
        return
    view, index = ledger.samples["other length"]
    assert view.labels is not None
    before = view.before(index) or {}
    padded_over = view.labels.shape == view.ids.shape and is_sequence(before.get("labels"))
    tokens, labels = (before["input_ids"], before["labels"]) if padded_over else (view.ids[index], view.labels[index])
    message = f"A row has {len(tokens)} tokens but {len(labels)} labels; this model needs one label for each token."
    if ledger.kind == "tag":
        message += " Tags that belong to words must be spread over the tokens of those words."
    else:
        message += " Prompt and answer belong in one sequence: making the two lengths equal would only hide the fault."
    fix = WORD_TAGS_FIX if ledger.kind == "tag" else JOINED_FIX
    yield ledger.finding("label-length-mismatch", "error", "other length", message, fix)


def overwritten(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if ledger["overwritten"].any():
        message = (
            f"{ledger.split.collator_name} throws the data set's labels away and puts a copy of input_ids in their "
            "place, so the prompt is learned too."
        )
        fix = "collator = DataCollatorForSeq2Seq(tokenizer)  # keeps the labels"
        yield ledger.finding("labels-overwritten", "error", "overwritten", message, fix, collator=True)


def shifted_or_misaligned(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    mostly_shifted = ledger["shifted"].sum() > ledger["other text"].sum()
    if mostly_shifted:
        ahead = int(ledger["shift"][ledger["shifted"]][0])
        message = f"Each position is taught the token {ahead + 1} places ahead, not the next one."
        if ahead == -1:
            message = "Each position is taught the token that it has just read, not the next one."
        if ledger.samples["shifted"][0].outside is None:
            message += " The model shifts the labels itself."
            fix = 'batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)  # no shift'
        else:
            fix = "loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())  # shift exactly once"
        yield ledger.finding("labels-shifted", "error", "shifted", message, fix, collator=True)
    elif ledger["other text"].any() or ledger["some labels differ"].any():
        fact = "other text" if ledger["other text"].any() else "some labels differ"
        message = "The labels are other text than the inputs. A causal model learns by reading the answer itself."
        yield ledger.finding("labels-misaligned", error_if(fact == "other text"), fact, message, JOINED_FIX)
    if ledger.share("decoder out of step") > 0.5:
        message = "The decoder must read the labels one step late, behind its start token; here it does not."
        fix = "# Pass the plain target ids as labels and no decoder_input_ids: the model shifts them itself."
        yield ledger.finding("labels-shifted", "error", "decoder out of step", message, fix, collator=True)


def copied(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if ledger.share("copied") < 0.95 or ledger["overwritten"].any():
        return
    if ledger.kind == "masked":
        message = "No token is masked, so the model only has to copy its input."
        fix = "collator = DataCollatorForLanguageModeling(tokenizer, mlm=True)"
        yield ledger.finding("nothing-masked", "error", "copied", message, fix, collator=True)
    else:
        message = "The labels are a copy of the source, so the model learns to repeat its input."
        fix = "row = tokenizer(source, text_target=target)\ncollator = DataCollatorForSeq2Seq(tokenizer, model=model)"
        yield ledger.finding("labels-misaligned", "error", "copied", message, fix)


def nothing_supervised(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    share = ledger.share("nothing learned")
    if share == 0 or (ledger.kind == "masked" and share < 1):  # random masks miss a short row now and then
        return
    message = "Every label of these rows is -100: they teach nothing, and a batch of them has no loss, or a NaN."
    fix = "# Look for the answer's start in the token ids: the marker that you search for may be tokenized differently."
    if share < 1:
        fix = """# Shorten the prompt, never the answer:
prompt_ids = prompt_ids[-(max_length - len(answer_ids)):]"""
    severity = error_if(share >= 0.01 or ledger.kind != "tag")
    yield ledger.finding("no-supervised-tokens", severity, "nothing learned", message, fix)


RULES = (length_mismatch, overwritten, shifted_or_misaligned, copied, nothing_supervised)
