"""Name the cause of a crash that no rule has explained, or show the user's own part of its traceback."""

import re
import traceback

from batchwright.checks.catalogue import rules_for_error
from batchwright.checks.findings import Finding, first_line
from batchwright.checks.places import crash_place, is_users

_REMOVED_NAMES = {
    "AdamW": "from torch.optim import AdamW",
    "load_metric": "from evaluate import load as load_metric",
    "prepare_model_for_int8_training": "from peft import prepare_model_for_kbit_training",
    "DataCollatorForCompletionOnlyLM": '# Give SFTTrainer rows with "prompt" and "completion": it masks the prompt.',
    "as_target_tokenizer": "labels = tokenizer(text_target=targets).input_ids",
    "batch_encode_plus": "encoded = tokenizer(texts)",
    "encode_plus": "encoded = tokenizer(text)",
    "prepare_seq2seq_batch": "encoded = tokenizer(sources, text_target=targets)",
    "TextDataset": 'dataset = datasets.load_dataset("text", data_files=path)',
    "LineByLineTextDataset": 'dataset = datasets.load_dataset("text", data_files=path)',
}


def diagnose(error: BaseException) -> Finding | None:
    location, evidence = str(crash_place(error) or ""), first_line(error)
    if isinstance(error, ImportError | AttributeError):
        name = next((word for word in re.findall(r"\w+", str(error)) if word in _REMOVED_NAMES), None)
        if name is not None:
            message = f"{name} is no longer in the installed version of the library."
            return Finding("removed-argument", "error", message, evidence, location, _REMOVED_NAMES[name])
    for rule in rules_for_error(f"{type(error).__name__}: {error}", certain=True):
        return Finding(rule.name, "error", rule.summary, evidence, location, f"# For example:\n{rule.good}")
    return None


def users_traceback(error: BaseException) -> str:
    """The traceback without the checker's own frames, unless it is the checker that failed."""
    summary = traceback.TracebackException.from_exception(error)
    ours = [frame for frame in summary.stack if not is_users(frame.filename) and "batchwright" in frame.filename]
    ours = [frame for frame in ours if re.search(r"batchwright[/\\](checks|api|cli)[/\\]", frame.filename)]
    if len(ours) < len(summary.stack) or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list([frame for frame in summary.stack if frame not in ours])
    return "".join(summary.format(chain=False)).rstrip()
