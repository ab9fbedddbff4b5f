"""The training step and its evaluation: old arguments, weights that nothing updates, metrics, accumulation."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from batchwright.checks.code_lines import CodeLine, syntax
from batchwright.checks.events import (
    ArgumentRefused,
    BackwardPass,
    Evaluated,
    IgnoreIndexDecoded,
    IgnoreIndexLookedUp,
    LoopAccumulated,
    OverrideWithoutItemCount,
    RemovedNameUsed,
    TrainerAccumulated,
)
from batchwright.checks.findings import Finding, first_line
from batchwright.checks.fixes import edits
from batchwright.checks.fixes.edits import Edit
from batchwright.checks.rules.base import Rule

if TYPE_CHECKING:
    from batchwright.checks.observations import Observations


_REMOVED_NAMES = {
    "AdamW": "from torch.optim import AdamW",
    "load_metric": "from evaluate import load as load_metric",
    "prepare_model_for_int8_training": "from peft import prepare_model_for_kbit_training",
    "DataCollatorForCompletionOnlyLM": '# Give SFTTrainer rows with "prompt" and "completion": it masks the prompt.',
    "as_target_tokenizer": "labels = tokenizer(text_target=targets).input_ids",
    "batch_encode_plus": "encoded = tokenizer(texts)",
    "encode_plus": "encoded = tokenizer(text)",
    "prepare_seq2seq_batch": "encoded = tokenizer(sources, text_target=targets)",
    "pad_to_max_length": 'padding="max_length", truncation=True  # in place of pad_to_max_length=True',
    "evaluation_strategy": "args.eval_strategy",
    "AutoModelWithLMHead": "from transformers import AutoModelForCausalLM  # or ForMaskedLM, or ForSeq2SeqLM",
    "setup_chat_format": "# Give SFTConfig chat_template_path=, the name of a model whose template is to be used.",
    "TextDataset": 'dataset = datasets.load_dataset("text", data_files=path)',
    "LineByLineTextDataset": 'dataset = datasets.load_dataset("text", data_files=path)',
}
_MOVED_IMPORTS = {
    "AdamW": ("torch.optim", "AdamW"),
    "load_metric": ("evaluate", "load"),
    "prepare_model_for_int8_training": ("peft", "prepare_model_for_kbit_training"),
}
_OF_THE_OLD_ADAMW = ("correct_bias", "no_deprecation_warning")
_DECODE_FIX = """predictions = np.where(predictions != -100, predictions, tokenizer.pad_token_id)
labels = np.where(labels != -100, labels, tokenizer.pad_token_id)"""
_ACCUMULATION_FIX = """# With no accumulation the loss is exact. Otherwise, in a loss of your own:
loss = cross_entropy(logits, labels, reduction="sum") / num_items_in_batch"""


class RemovedArgument(Rule):
    """The script uses an argument or a name that the installed library does not have.

    Tutorials outlive the versions that they were written for: `evaluation_strategy` became `eval_strategy`, Trainer's
    `tokenizer` became `processing_class`, and `compute_loss` gained `num_items_in_batch`. The check goes on with the
    new name.
    """

    name = "removed-argument"
    setting = "classification"
    example = """
    - args = TrainingArguments("out", evaluation_strategy="no")
    + args = TrainingArguments("out", eval_strategy="no")
    """
    errors = (r"__init__\(\) got an unexpected keyword argument", "unexpected keyword argument 'num_items_in_batch'")
    hints = (
        f"(cannot import name|has no attribute) '?({'|'.join(_REMOVED_NAMES)})",
        "unexpected keyword argument",
        "not used by the HfArgumentParser",
    )
    many = True

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.events:
            match event:
                case ArgumentRefused():
                    message = f"{event.owner} has no argument {event.name} in the installed version."
                    yield self.finding("error", message, event.error, event.location, _moved_argument(event))
                case RemovedNameUsed(name, location):
                    message = f"{name} is no longer in the installed version of the library."
                    evidence = (
                        "it is ignored without a word" if name == "pad_to_max_length" else "the script stops here"
                    )
                    yield self.finding(
                        "error", message, evidence, location, _REMOVED_NAMES.get(name, f"# Remove {name}.")
                    )
                case OverrideWithoutItemCount(method, parameters, location):
                    message = f"Trainer now passes num_items_in_batch to {method}, and this override does not take it."
                    signature = f"{method}({', '.join(['self', *parameters])}"
                    fix = f"def {signature}, num_items_in_batch=None):"
                    yield self.finding("error", message, f"{signature})", location, fix)

    def edits(self, seen: Observations, finding: Finding) -> list[Edit]:
        if (place := edits.place_of(finding.location, seen.files)) is None:
            return []
        for refused in seen.recorded(ArgumentRefused):
            if refused.location == finding.location and f" {refused.name} " in finding.message:
                return _argument_edits(place, refused)
        name = finding.message.split()[0]
        places = [edits.place_of(e.location, seen.files) for e in seen.recorded(RemovedNameUsed) if e.name == name]
        return [edit for one in places if one for edit in _name_edits(one, name)]

    def in_crash(self, error: BaseException, location: str) -> Finding | None:
        name = next((word for word in re.findall(r"\w+", str(error)) if word in _REMOVED_NAMES), None)
        if name is None or not isinstance(error, ImportError | AttributeError):
            return super().in_crash(error, location)
        message = f"{name} is no longer in the installed version of the library."
        return self.finding("error", message, first_line(error), location, _REMOVED_NAMES[name])


class NothingTrainable(Rule):
    """No weight would change.

    Every parameter is frozen (a saved adapter loads frozen unless `is_trainable=True`), the loss is cut off from the
    weights, or the optimizer was made for other parameters.
    """

    name = "nothing-trainable"
    setting = "causal"
    example = """
    model.requires_grad_(False)
    + model.lm_head.requires_grad_(True)
    """
    stops_a_batch = True
    errors = (
        "does not require grad and does not have a grad_fn",
        "optimizer got an empty parameter list",
        "fine-tuning on purely quantized models",
        "No inf checks were recorded",
    )

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.events:
            if isinstance(event, BackwardPass) and (
                fault := _frozen(seen, event) or _cut_off(event) or _not_updated(event)
            ):
                message, evidence, fix = fault
                yield self.finding("error", message, evidence, seen.location(seen.lines.model), fix)


class MetricsDecodeIgnoreIndex(Rule):
    """compute_metrics decodes -100.

    Trainer pads labels, and predictions from batches of different widths, with -100. No tokenizer can decode that, so
    the run dies at its first evaluation.
    """

    name = "metrics-decode-ignore-index"
    setting = "encoder-decoder"
    example = """
    def compute_metrics(result):
    -     labels = result.label_ids
    +     labels = np.where(result.label_ids != -100, result.label_ids, tokenizer.pad_token_id)
        return {"characters": np.mean([len(text) for text in tokenizer.batch_decode(labels)])}
    Trainer(model, args, collator, rows[8:], rows[:8], compute_metrics=compute_metrics).train()
    """
    errors = (
        "out of range integral type conversion attempted",
        "piece id is out of range",
        "can't convert negative int",
    )
    hints = (r"KeyError: (np.int64\()?-100",)

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.events:
            match event:
                case IgnoreIndexDecoded(error, location):
                    message = "compute_metrics decodes -100, which Trainer pads labels and predictions with."
                    evidence = f"it crashes at the first evaluation: {error}"
                    yield self.finding("error", message, evidence, location, _DECODE_FIX)
                case IgnoreIndexLookedUp(error):
                    message = "compute_metrics looks up the label -100, which marks positions that are to be left out."
                    fix = "kept = labels != -100\npredictions, labels = predictions[kept], labels[kept]"
                    yield self.finding("error", message, error, seen.location(seen.lines.metrics), fix)


class MetricMissing(Rule):
    """The metric that picks the best model is never computed.

    Trainer notices only when it first saves a checkpoint.
    """

    name = "metric-missing"
    setting = "classification"
    example = """
    rows, eval_rows = rows[8:], rows[:8]
    - args = TrainingArguments("out", eval_strategy="epoch", metric_for_best_model="f1")
    + args = TrainingArguments("out", eval_strategy="epoch", metric_for_best_model="loss")
    """
    errors = ("metric_for_best_model.* not found in the evaluation metrics",)
    hints = (r"KeyError: 'eval_\w+'",)

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.events:
            if not (isinstance(event, Evaluated) and (wanted := event.chooses_by)):
                continue
            if f"eval_{wanted.removeprefix('eval_')}" not in event.metrics:
                message = f"metric_for_best_model is {wanted!r}, but the evaluation gives no such metric."
                names = [name for name in event.metrics if not name.endswith(("runtime", "per_second", "_time"))]
                fix = f"metric_for_best_model={names[-1]!r}" if names else 'label_names=["labels"]'
                evidence = f"it gives: {', '.join(names) or 'only timings'}"
                yield self.finding("error", message, evidence, seen.location(seen.lines.arguments), fix)


class AccumulationScale(Rule):
    """A step's loss changes with how its rows are split into micro-batches.

    Averaging each micro-batch by itself gives the tokens of short rows more weight, and a loss that is not divided at
    all grows with the number of accumulation steps. This is a warning: training works, but not as it would in one
    batch.
    """

    name = "accumulation-scale"
    example_severity = "warning"
    setting = "causal"
    example = """
    optimizer = torch.optim.AdamW(model.train().parameters())
    for start in range(0, len(rows), 4):
        batches = [collator(rows[start : start + 2]), collator(rows[start + 2 : start + 4])]
        counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
        for batch, count in zip(batches, counts):
    -         (model(**batch).loss / len(batches)).backward()
    +         (model(**batch).loss * count / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        message = "A step's loss changes with how its rows are split into micro-batches."
        for event in seen.events:
            match event:
                case TrainerAccumulated(together, apart) if seen.profile:
                    if abs(apart - together) > seen.profile.tolerance * abs(together):
                        evidence = f"two rows give {together:.4f} in one batch, and {apart:.4f} accumulated from two"
                        location = seen.location(seen.lines.arguments)
                        yield self.finding("warning", message, evidence, location, _ACCUMULATION_FIX)
                case LoopAccumulated(steps) if evidence := _misweighted(steps):
                    fix = "(loss * targets_in_this_batch / targets_in_the_whole_step).backward()"
                    yield self.finding("warning", message, evidence, seen.location(seen.lines.training), fix)


def _moved_argument(event: ArgumentRefused) -> str:
    if event.accepted_as is None:
        return f"# Remove {event.name}={event.value}."
    if event.accepted_by is None:
        return f"{event.accepted_as}={event.value}  # in place of {event.name}"
    return f"args = {event.accepted_by}(..., {event.accepted_as}={event.value})"


def _argument_edits(place: CodeLine, event: ArgumentRefused) -> list[Edit]:
    keywords = (item for call in edits.around(place, ast.Call) for item in call.keywords if item.arg == event.name)
    if (keyword := next(keywords, None)) and event.accepted_by is None:
        if event.accepted_as is None:
            return [edits.drop_argument(place.file, keyword)]
        return [edits.replace(place.file, keyword, f"{event.accepted_as}={edits.source_of(place.file, keyword.value)}")]
    flags = [node for node in syntax(place.file) if isinstance(node, ast.Constant) and node.value == f"--{event.name}"]
    return [edits.replace(place.file, flag, f'"--{event.accepted_as}"') for flag in flags if event.accepted_as]


def _name_edits(place: CodeLine, name: str) -> list[Edit]:
    file = place.file
    for node in edits.around(place, ast.ImportFrom) if name in _MOVED_IMPORTS else ():
        others = [alias for alias in node.names if alias.name != name]
        own = next((alias.asname for alias in node.names if alias.name == name), None) or name
        module, new = _MOVED_IMPORTS[name]
        moved = f"from {module} import {new}" + f" as {own}" * (own != new)
        if not others:
            return [edits.replace(file, node, moved)]
        kept = ast.unparse(ast.ImportFrom(node.module, others, 0))
        flags = [item for _, call in edits.calls_named([file], own) for item in call.keywords]
        gone = [edits.drop_argument(file, item) for item in flags if item.arg in _OF_THE_OLD_ADAMW]
        return [edits.replace(file, node, kept), edits.insert(file, node, moved, after=True), *gone]
    for call in edits.around(place, ast.Call):
        if isinstance(call.func, ast.Attribute) and call.func.attr == name and name.endswith("encode_plus"):
            return [edits.replace(file, call.func, edits.source_of(file, call.func.value))]
        for item in (item for item in call.keywords if item.arg == name == "pad_to_max_length"):
            cuts = any(other.arg == "truncation" for other in call.keywords)
            return [edits.replace(file, item, 'padding="max_length"' + ", truncation=True" * (not cuts))]
    return []


def _frozen(seen: Observations, event: BackwardPass) -> tuple[str, str, str] | None:
    if event.parameters and seen.asked.quantized and not event.holds_adapter:
        fix = 'model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))'
        return "Quantized weights cannot be trained, and the model has no adapter.", "it is loaded in 4 or 8 bits", fix
    if not event.parameters or event.trainable:
        return None
    fix = "model.requires_grad_(True)"
    if event.is_peft_model:
        fix = "model = PeftModel.from_pretrained(base, adapter, is_trainable=True)"
        fix += "  # a new LoraConfig: inference_mode=False"
    evidence = f"none of its {event.parameters} parameter tensors has requires_grad"
    return "Every parameter of the model is frozen.", evidence, fix


def _cut_off(event: BackwardPass) -> tuple[str, str, str] | None:
    if event.cut_off is None:
        return None
    if event.checkpointing:
        message = "With gradient checkpointing and frozen embeddings, the loss does not depend on any trainable weight."
        return message, event.cut_off, "model.enable_input_require_grads()"
    fix = "# Compute the loss from the logits, with no argmax, detach(), item() or torch.no_grad() between."
    return "The loss does not depend on any trainable weight.", event.cut_off, fix


def _not_updated(event: BackwardPass) -> tuple[str, str, str] | None:
    if event.crashed or event.has_gradient or not (count := event.optimized or event.parameters):
        return None
    evidence = f"after a backward pass, none of its {count} parameter tensors has a gradient"
    if not event.optimized:
        return "The loss does not depend on the model's weights.", evidence, "# Compute the loss from the logits."
    fix = "optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)  # after the model's last change"
    return "The optimizer holds other parameters than those that the loss depends on.", evidence, fix


def _misweighted(steps: Sequence[Sequence[tuple[float, int]]]) -> str:
    """The evidence, where a micro-batch's weight does not follow its share of the step's targets."""
    for step in steps[: max(1, len(steps) - 1)]:  # the last step may be short
        weights, counts = zip(*step, strict=True)
        if any(abs(weight - count / max(sum(counts), 1)) > 0.02 * weight for weight, count in step):
            return f"micro-batches of {list(counts[:8])} targets get the weights {[round(w, 3) for w in weights[:8]]}"
    return ""
