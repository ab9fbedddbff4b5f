"""`batchwright.prepare`: examples for someone else's training loop."""

import dataclasses
from typing import Any

from batchwright.model_info import describe_model
from batchwright.options.data import DataOptions
from batchwright.options.declare import build, refuse_unknown
from batchwright.preparation.prepare import prepare_data
from batchwright.reports.console import print_notice


def prepare(model: Any, data: Any, *, tokenizer: Any = None, **options: Any) -> Any:
    """Encode `data` for `model`, as `batchwright train` would. No weights are loaded.

    Returns a `datasets.Dataset` of `input_ids` and `labels` (and `token_type_ids` for sentence pairs) with every row's
    examples, in order and unpadded; batch it with `batchwright.Collator`. Given `eval_data` or an `eval_fraction`
    above 0, it returns a `datasets.DatasetDict` with "train" and "eval", which share their label ids.

    `model` is a hub name, a folder, or a loaded model with its `tokenizer`. `data` is a file, a folder, a glob, a hub
    name, a Dataset, a DataFrame or a list of dicts. The options are the command line's data options, with underscores.
    What was cut or skipped is reported on standard error.
    """
    import datasets

    refuse_unknown(options, [DataOptions], ("tokenizer",))
    chosen = build(DataOptions, options)
    both_sides = chosen.eval_data is not None or bool(chosen.eval_fraction)
    if not both_sides:
        chosen = dataclasses.replace(chosen, eval_fraction=0)
    info = describe_model(model, tokenizer, trust_remote_code=chosen.trust_remote_code)
    prepared = prepare_data(info, data, chosen, hold_out=both_sides)
    for sentence in prepared.summary.notices:
        print_notice(sentence)
    train = prepared.train.to_dataset()
    if not both_sides:
        return train
    return datasets.DatasetDict(train=train, eval=prepared.eval.to_dataset() if prepared.eval else train.select([]))
