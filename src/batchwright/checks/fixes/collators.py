"""Try a replacement collator on the rows that showed a fault. The code that is tried is the code that is shown."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from batchwright.checks.editing import edits
from batchwright.checks.editing.edits import Edit
from batchwright.checks.editing.names import feeding_call, in_own_names
from batchwright.checks.events import BatchFault
from batchwright.checks.facts import Basic, Fact, LossKind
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
_JOIN = """from transformers import DataCollatorForSeq2Seq
def collator(rows):
    # One sequence for each row: the prompt, the answer and the end token. The last two are learned.
    joined, filler = [], (-100, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
    for row in rows:
        mask = row.get("attention_mask", [1] * len(row["input_ids"]))
        prompt = [int(token) for token, real in zip(row["input_ids"], mask) if real]
        answer = [int(token) for token in row["labels"] if token not in filler] + [tokenizer.eos_token_id]
        joined.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return DataCollatorForSeq2Seq(tokenizer)(joined)"""
_END = """from transformers import DataCollatorForSeq2Seq
def collator(rows):
    # Every row closes with the end token, and learns it.
    ended = []
    for row in rows:
        mask = row.get("attention_mask", [1] * len(row["input_ids"]))
        ids = [int(token) for token, real in zip(row["input_ids"], mask) if real]
        labels = [int(label) for label, real in zip(row.get("labels", row["input_ids"]), mask) if real]
        kept, end = len(ids) - (ids[-1] == tokenizer.eos_token_id), [tokenizer.eos_token_id]
        ended.append({"input_ids": ids[:kept] + end, "labels": labels[:kept] + end})
    return DataCollatorForSeq2Seq(tokenizer)(ended)"""


def _stock(name: str, arguments: str = "tokenizer") -> str:
    return f"from transformers import {name}\ncollator = {name}({arguments})"


def curing_code(rule: Rule, seen: Observations, facts: RowFacts) -> str | None:
    rows = _rows_that_show(rule.retried_on, facts)
    if not (rows and facts.split.batch_size and facts.profile and facts.profile.tokenizer is not None):
        return None
    for code in [rule.own_remedy] if rule.own_remedy else _candidates(facts):
        with suppress(Exception):
            if _cures(code, rule, list(rows), seen, facts):
                return code
    return None


def edits_for(code: str, seen: Observations, split: str) -> list[Edit]:
    """Put the code before the call that is given the rows, and hand that call the new collator."""
    if (fed := feeding_call(seen, split)) is None or (statement := edits.statement_at(fed[0])) is None:
        return []
    (file, _), call, for_trainer = fed
    slot = f"collator of {fed[0]}" if "collator" in code else ""
    if not slot:
        return [edits.insert(file, statement, in_own_names(code, seen))]
    keyword, position = ("data_collator", 2) if for_trainer else ("collate_fn", 6)
    code = in_own_names(code, seen)
    return [
        edits.insert(file, statement, code, slot=slot),
        edits.set_argument(file, call, keyword, "collator", position),
    ]


def _rows_that_show(sign: Fact | type[BatchFault] | None, facts: RowFacts) -> Sequence[object]:
    if isinstance(sign, Fact):
        return facts.samples[sign][0].rows if sign in facts.samples else ()
    affected = facts.affected(sign) if sign else None
    return affected.rows if affected else ()


def _candidates(facts: RowFacts) -> Iterator[str]:
    if facts.kind is LossKind.SEQ2SEQ:
        yield _stock("DataCollatorForSeq2Seq", "tokenizer, model=model")
        yield _MASK_TARGET_PADDING
    elif facts.kind is LossKind.CAUSAL and _answers_stand_apart(facts):
        yield _JOIN
    elif facts.kind is LossKind.CAUSAL:
        yield _stock("DataCollatorForSeq2Seq")
        # That collator learns the whole text, so it must not replace labels that say something else.
        if not any(
            facts[fact].any()
            for fact in (Ending.PROMPTED, Labelling.OVERWRITTEN, Labelling.OTHER_LENGTH, Labelling.OTHER_TEXT)
        ):
            yield _MASK_BY_POSITION
        yield _END
    elif facts.kind is LossKind.MASKED:
        yield _stock("DataCollatorForLanguageModeling")
    else:
        yield _stock(
            "DataCollatorForTokenClassification" if facts.kind is LossKind.TOKEN_CLASSES else "DataCollatorWithPadding"
        )


def _answers_stand_apart(facts: RowFacts) -> bool:
    """The labels are the answer alone, as for an encoder-decoder: no copy of the inputs, masked or cut."""
    for fact in (Labelling.OTHER_LENGTH, Labelling.OTHER_TEXT):
        if fact in facts.samples and (row := facts.samples[fact][0].before(facts.samples[fact][1])):
            ids, labels = ([int(token) for token in row.get(name, ())][:4] for name in ("input_ids", "labels"))
            return bool(labels) and labels[0] >= 0 and labels != ids[: len(labels)] and labels[:3] != ids[1:]
    return False


def _cures(code: str, rule: Rule, rows: list[object], seen: Observations, facts: RowFacts) -> bool:
    profile = facts.profile
    assert profile is not None
    quiet = replace(seen, options=replace(seen.options, on_progress=None), other_crashes=[], remakers=[])
    names = {"tokenizer": profile.tokenizer, "model": profile.base, "collator": facts.split.collate}
    with changed(profile.tokenizer, "padding_side", profile.tokenizer.padding_side):
        exec(code, names)
        split = replace(facts.split, collate=names["collator"], dataset=rows)
        scanner = SplitScanner(split, quiet, MEASURES)
        fetched = collate(split, list(range(len(rows))), rows, quiet)
        if fetched.error is not None:
            return False
        scanner.add(fetched, view_of(profile, named_batch(fetched.batch)))
        scanner.flush()
        cured = not any(rule.in_split(quiet, scanner.facts)) and not scanner.facts[Labelling.OTHER_TEXT].any()
        cured &= not (rule.retried_on is Ending.NO_END and scanner.facts[Ending.NO_END].any())
        return cured and len(scanner.facts) > 0 and bool(scanner.facts[Basic.LABELLED].all())
