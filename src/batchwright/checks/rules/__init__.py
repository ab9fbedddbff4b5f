"""The rules, one family to a module. A new rule is a subclass of `Rule`, entered in `RULES`."""

from batchwright.checks.rules import (
    batches,
    conversations,
    endings,
    labels,
    learning,
    loss,
    meaning,
    overlap,
    packing,
    padding,
    ranges,
    scaling,
    training,
    truncation,
    updates,
    vocabulary,
)
from batchwright.checks.rules.base import Rule, matches

_IN_ORDER: tuple[Rule, ...] = (
    training.RemovedArgument(),
    batches.DatasetNotExamples(),
    batches.DatasetNotTokenized(),
    batches.ExtraDimension(),
    padding.NoPadToken(),
    labels.LabelLengthMismatch(),
    batches.RaggedBatch(),
    batches.UnexpectedColumn(),
    batches.BatchNotTensors(),
    batches.MissingLabels(),
    batches.ColumnDropped(),
    vocabulary.TokenizerMismatch(),
    ranges.TokenOutOfRange(),
    batches.LabelTypeMismatch(),
    ranges.LabelOutOfRange(),
    ranges.SequenceTooLong(),
    training.NothingTrainable(),
    scaling.DeepspeedConflict(),
    scaling.PrecisionConflict(),
    scaling.ScalarInBatch(),
    labels.LabelsOverwritten(),
    padding.WrongPaddingSide(),
    labels.LabelsShifted(),
    labels.LabelsMisaligned(),
    meaning.AnswerStartMasked(),
    meaning.LabelMapDiffers(),
    conversations.ChatTemplateMismatch(),
    conversations.PairSidesEqual(),
    labels.NothingMasked(),
    labels.NoSupervisedTokens(),
    padding.PaddingInLoss(),
    endings.EosNotLearned(),
    padding.MissingAttentionMask(),
    packing.PackingLeak(),
    endings.DuplicateSpecialToken(),
    truncation.PromptTruncated(),
    vocabulary.UnknownTokens(),
    loss.SoftmaxBeforeLoss(),
    loss.LossMixesRows(),
    learning.WeightsNotInOptimizer(),
    learning.NewWeightsFrozen(),
    learning.WeightsNotSaved(),
    updates.GradientsNotCleared(),
    updates.GradientsDiscarded(),
    updates.OptimizerNeverSteps(),
    updates.GradientsNotClipped(),
    updates.ScheduleLength(),
    learning.WeightsDoNotMove(),
    meaning.ClassesNotShuffled(),
    updates.TrainingInEvalMode(),
    updates.EvaluationWithDropout(),
    overlap.EvalLeak(),
    training.MetricsDecodeIgnoreIndex(),
    training.MetricMissing(),
    training.AccumulationScale(),
    loss.LossNotFinite(),
    loss.LossDoesNotFall(),
)
RULES = {rule.name: rule for rule in _IN_ORDER}
"""In the order of a report: a cause comes before its consequences."""
MEASURES = tuple(dict.fromkeys(measure for rule in _IN_ORDER for measure in rule.measures))
FATAL_ON_A_GPU = tuple(fact for rule in _IN_ORDER for fact in rule.fatal_on_a_gpu)


def rules_for_error(text: str) -> list[Rule]:
    """The rules that can cause an error with this text, the likeliest first."""
    sure = [rule for rule in RULES.values() if matches(rule.errors, text)]
    return sure + [rule for rule in RULES.values() if rule not in sure and matches(rule.hints, text)]
