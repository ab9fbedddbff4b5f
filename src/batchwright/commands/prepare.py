"""`batchwright.prepare`: examples for someone else's training loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from batchwright.options import DataOptions, build, refuse_unknown

if TYPE_CHECKING:
    from batchwright.model_types import ModelOrName, TokenizerOrName


def prepare(model: ModelOrName, data: object, *, tokenizer: TokenizerOrName | None = None, **options: object) -> object:
    """Encode `data` for `model`, as `batchwright train` would. No weights are loaded.

    Returns a `datasets.Dataset` of `input_ids` and `labels` (and `token_type_ids` for sentence pairs) with every row's
    examples, in order and unpadded; batch it with `batchwright.Collator`. Given `eval_data` or an `eval_fraction`
    above 0, it returns a `datasets.DatasetDict` with "train" and "eval", which share their label ids.

    `model` is a hub name, a folder, or a loaded model with its `tokenizer`. `data` is a file, a folder, a glob, a hub
    name, a Dataset, a DataFrame or a list of dicts. The options are the command line's data options, with underscores.
    Without `tokenizer`, the tokens are those of `AutoTokenizer`, which the loop will save with its model.
    What was cut or skipped is reported on standard error.
    """
    from batchwright.dataset.dataset import prepare_for_others
    from batchwright.model.files.source import ModelSource

    refuse_unknown(options, [DataOptions], ("tokenizer",))
    chosen = build(DataOptions, options)
    source = ModelSource.as_asked(model, tokenizer, chosen, follow_tokenizer_file=False)
    return prepare_for_others(source, data, chosen)
