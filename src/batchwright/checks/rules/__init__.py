"""The rules, one family to a module.

A family's `measure` turns a sheet of rows into facts. A rule over a split reads those facts from the ledger; a rule
over the run reads the subject. Where a fact only raises a suspicion, the rule settles it by an experiment.
"""

from batchwright.checks.rules import (
    batches,
    endings,
    labels,
    overlap,
    packing,
    padding,
    ranges,
    scaling,
    tagging,
    truncation,
    vocabulary,
)

MEASURES = tuple(
    family.measure
    for family in (batches, ranges, labels, tagging, endings, padding, packing, truncation, vocabulary, overlap)
)
SPLIT_RULES = (
    *batches.RULES,
    *ranges.RULES,
    *labels.RULES,
    *tagging.RULES,
    *endings.RULES,
    *padding.RULES,
    *packing.RULES,
    truncation.cue_lost_at_the_limit,
    vocabulary.unknown_tokens,
    scaling.values_that_cannot_be_split,
)
RUN_RULES = (
    vocabulary.tokenizer_mismatch,
    truncation.cue_cut_by_the_tokenizer,
    overlap.eval_leak,
    scaling.deepspeed_conflicts,
    scaling.precision_conflicts,
)
