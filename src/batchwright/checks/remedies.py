"""Try a replacement collator on the rows that showed a fault. The code that is tried is the code that is shown."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchwright.checks.findings import Finding, worked
from batchwright.checks.patching import changed
from batchwright.checks.rules import MEASURES, SPLIT_RULES
from batchwright.checks.rules.padding import RIGHT_SIDE_FIX
from batchwright.checks.scanning.collation import collate
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.salvage import named_batch
from batchwright.checks.scanning.scanner import Scanner
from batchwright.checks.scanning.views import view_of
from batchwright.checks.subject import Subject

_FACTS = {
    "ragged-batch": (),
    "labels-overwritten": ("overwritten",),
    "eos-not-learned": ("end masked",),
    "padding-in-loss": ("padding learned",),
    "labels-shifted": ("shifted",),
    "wrong-padding-side": ("padded left",),
}
_MASK_BY_POSITION = """def collator(rows):
    inputs = [{name: row[name] for name in ("input_ids", "attention_mask") if name in row} for row in rows]
    batch = tokenizer.pad(inputs, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch"""
_MASK_TARGET_PADDING = """from transformers import DataCollatorForSeq2Seq
def collator(rows):
    batch = DataCollatorForSeq2Seq(tokenizer)(rows)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch"""


def _stock(name: str, arguments: str = "tokenizer") -> str:
    return f"from transformers import {name}\ncollator = {name}({arguments})"


def with_tried_fix(finding: Finding, subject: Subject, ledger: Ledger) -> Finding:
    if finding.rule not in _FACTS or ledger.profile is None or ledger.profile.tokenizer is None:
        return finding
    samples = [ledger.samples[fact][0].rows for fact in _FACTS[finding.rule] if fact in ledger.samples]
    rows = ledger.troubles[finding.rule].rows if finding.rule in ledger.troubles else next(iter(samples), [])
    for code in _candidates(finding.rule, ledger) if rows and ledger.split.batch_size else ():
        with suppress(Exception):
            if _cures(code, finding.rule, list(rows), subject, ledger):
                return replace(finding, fix=worked(code))
    return finding


def _candidates(rule: str, ledger: Ledger) -> Iterator[str]:
    if rule == "wrong-padding-side":
        yield RIGHT_SIDE_FIX
    elif ledger.kind == "seq2seq":
        yield _stock("DataCollatorForSeq2Seq", "tokenizer, model=model")
        yield _MASK_TARGET_PADDING
    elif ledger.kind == "causal":
        yield _stock("DataCollatorForSeq2Seq")
        # That collator learns the whole text, so it must not replace labels that say something else.
        if not any(ledger[fact].any() for fact in ("prompted", "overwritten", "other length", "other text")):
            yield _MASK_BY_POSITION
    elif ledger.kind == "masked":
        yield _stock("DataCollatorForLanguageModeling")
    else:
        yield _stock("DataCollatorForTokenClassification" if ledger.kind == "tag" else "DataCollatorWithPadding")


def _cures(code: str, rule: str, rows: list[Any], subject: Subject, ledger: Ledger) -> bool:
    profile = ledger.profile
    assert profile is not None
    quiet = replace(subject, options=replace(subject.options, on_progress=None), other_crashes=[], remakers=[])
    names = {"tokenizer": profile.tokenizer, "model": profile.base, "collator": ledger.split.collate}
    with changed(profile.tokenizer, "padding_side", profile.tokenizer.padding_side):
        exec(code, names)
        split = replace(ledger.split, collate=names["collator"], dataset=rows)
        scanner, fetched = Scanner(split, quiet, MEASURES), collate(split, list(range(len(rows))), rows, quiet)
        if fetched.error is not None:
            return False
        scanner.add(fetched, view_of(profile, named_batch(fetched.batch)))
        scanner.flush()
        left = {finding.rule for judge in SPLIT_RULES for finding in judge(quiet, scanner.ledger)}
    unmasked = rule == "eos-not-learned" and scanner.ledger["ends"].any() and not scanner.ledger["end masked"].any()
    return bool(rule not in left or unmasked) and bool(scanner.ledger["labelled"].all()) and len(scanner.ledger) > 0
