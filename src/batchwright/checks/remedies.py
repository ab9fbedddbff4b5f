"""Try a replacement collator on the rows that showed a fault. The code that is tried is the code that is shown."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchwright.checks.events import BatchFault
from batchwright.checks.facts import Basic, Fact, LossKind
from batchwright.checks.findings import Finding, worked
from batchwright.checks.hooks import changed
from batchwright.checks.observations import Observations
from batchwright.checks.rules import MEASURES
from batchwright.checks.rules.base import Rule
from batchwright.checks.rules.endings import Ending
from batchwright.checks.rules.labels import Labelling
from batchwright.checks.scanning.collation import collate
from batchwright.checks.scanning.row_facts import RowFacts
from batchwright.checks.scanning.salvage import named_batch
from batchwright.checks.scanning.scanner import SplitScanner
from batchwright.checks.scanning.views import view_of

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


def with_tried_fix(rule: Rule, finding: Finding, seen: Observations, facts: RowFacts) -> Finding:
    rows = _rows_that_show(rule.retried_on, facts)
    if not (rows and facts.split.batch_size and facts.profile and facts.profile.tokenizer is not None):
        return finding
    for code in [rule.own_remedy] if rule.own_remedy else _candidates(facts):
        with suppress(Exception):
            if _cures(code, rule, list(rows), seen, facts):
                return replace(finding, fix=worked(code))
    return finding


def _rows_that_show(sign: Fact | type[BatchFault] | None, facts: RowFacts) -> Sequence[Any]:
    if isinstance(sign, Fact):
        return facts.samples[sign][0].rows if sign in facts.samples else ()
    return affected.rows if sign and (affected := facts.affected(sign)) else ()


def _candidates(facts: RowFacts) -> Iterator[str]:
    if facts.kind is LossKind.SEQ2SEQ:
        yield _stock("DataCollatorForSeq2Seq", "tokenizer, model=model")
        yield _MASK_TARGET_PADDING
    elif facts.kind is LossKind.CAUSAL:
        yield _stock("DataCollatorForSeq2Seq")
        # That collator learns the whole text, so it must not replace labels that say something else.
        if not any(
            facts[fact].any()
            for fact in (Ending.PROMPTED, Labelling.OVERWRITTEN, Labelling.OTHER_LENGTH, Labelling.OTHER_TEXT)
        ):
            yield _MASK_BY_POSITION
    elif facts.kind is LossKind.MASKED:
        yield _stock("DataCollatorForLanguageModeling")
    else:
        yield _stock(
            "DataCollatorForTokenClassification" if facts.kind is LossKind.TOKEN_CLASSES else "DataCollatorWithPadding"
        )


def _cures(code: str, rule: Rule, rows: list[Any], seen: Observations, facts: RowFacts) -> bool:
    profile = facts.profile
    assert profile is not None
    quiet = replace(seen, options=replace(seen.options, on_progress=None), other_crashes=[], remakers=[])
    names = {"tokenizer": profile.tokenizer, "model": profile.base, "collator": facts.split.collate}
    with changed(profile.tokenizer, "padding_side", profile.tokenizer.padding_side):
        exec(code, names)
        split = replace(facts.split, collate=names["collator"], dataset=rows)
        scanner, fetched = SplitScanner(split, quiet, MEASURES), collate(split, list(range(len(rows))), rows, quiet)
        if fetched.error is not None:
            return False
        scanner.add(fetched, view_of(profile, named_batch(fetched.batch)))
        scanner.flush()
        return (
            rule.is_cured(quiet, scanner.facts) and len(scanner.facts) > 0 and bool(scanner.facts[Basic.LABELLED].all())
        )
