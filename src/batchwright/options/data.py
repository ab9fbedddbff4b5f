"""Options that say which rows to read and how they become examples."""

from dataclasses import dataclass
from typing import Any, Literal

from batchwright.options.declare import option

TaskName = Literal["generate", "text", "classify", "multilabel", "regress", "tag"]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data"""

    task: TaskName | None = option(None, "What to learn. Detected when left out.")
    input: tuple[str, ...] = option(
        (), 'A column, or a template such as "{article}\\nSummary: ". Twice for a sentence pair.', metavar="COLUMN"
    )
    target: str | None = option(None, "The column or template to learn. Detected when left out.", metavar="COLUMN")
    records: str | None = option(
        None, "Where the rows lie in nested JSON, such as data.paragraphs.qas.", metavar="PATH"
    )
    as_chat: bool = option(False, "Wrap input and target as user and assistant turns.")
    chat_template: str | None = option(None, "A Jinja file to use in place of the model's template.", metavar="FILE")
    max_length: int | None = option(None, "Tokens in one example (seq2seq: in its source).", at_least=1)
    max_target_length: int | None = option(None, "Tokens in one answer, end token included.", at_least=1)
    bad_rows: Literal["error", "skip"] = option("error", "Stop at a bad row, or skip and list it. Default: error.")
    encoding: str | None = option(None, "A text file's encoding. Detected when left out.", metavar="NAME")
    first_row: Literal["header", "data"] | None = option(None, "What a table's first row is. Detected when left out.")
    subset: str | None = option(None, "A subset of a hub data set or folder, or a workbook's sheet.", metavar="NAME")
    split: str | None = option(None, "The split to read.", metavar="NAME")
    max_rows: int | None = option(None, "Read only the first N rows of each split.", at_least=1)
    eval_data: Any = option(None, "Held-out rows.", metavar="DATA")
    eval_fraction: float | None = option(None, "Share of the rows to hold out; 0 means none.", at_least=0, below=1)
    seed: int = option(0, "Decides the split, the steps, new weights and dropout. Default: 0.", at_least=0, below=2**32)
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")
