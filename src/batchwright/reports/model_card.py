"""README.md for a trained model: what it is, how to call it, how well it does. It quotes no row and no local path."""

import re
from pathlib import PureWindowsPath
from typing import Any

import yaml

from batchwright.data.columns import Columns
from batchwright.reports.scores import before_and_after
from batchwright.run_folder import RunRecord

_PIPELINES = {
    "causal": "text-generation",
    "masked": "fill-mask",
    "tag": "token-classification",
    **dict.fromkeys(("classify", "multilabel", "regress"), "text-classification"),
}
_CALL_OPTIONS = {
    "causal": ", return_full_text=False, do_sample=False",
    "multilabel": ", top_k=None",
    "regress": ', function_to_apply="none"',
    "tag": ', aggregation_strategy="first"',
}
_SETTINGS = ("batch_size", "learning_rate", "optimizer", "schedule", "warmup", "precision", "lora", "seed")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def model_card(record: RunRecord, name: str) -> str:
    """`name` is what loads the model: its repository or its folder."""
    base = record.model if _HUB_NAME.fullmatch(record.model) else None
    is_adapter = "adapter_config.json" in record.files
    objective, columns = record.recipe["settings"]["objective"], Columns.from_json(record.recipe["columns"])
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": base,
        "pipeline_tag": _PIPELINES.get(objective),
        "tags": ["batchwright"],
    }
    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    data = f" on {_code(PureWindowsPath(record.data).name)}" if record.data else ""
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {name.rpartition('/')[2]}",
        f"{kind} {_code(base or PureWindowsPath(record.model).name)}, trained with Batchwright{data}. "
        f"Task: {columns.task}; {_code(columns.describe())}.",
        *_use(record, columns, name, is_adapter=is_adapter),
        *_results(record),
        *_training(record),
    ]
    return "\n\n".join(parts) + "\n"


def _use(record: RunRecord, columns: Columns, name: str, *, is_adapter: bool) -> list[str]:
    parts = ["## Use", f"```sh\nbatchwright predict {name} rows.jsonl --output predictions.jsonl\n```"]
    if is_adapter:
        parts += ["To use it with transformers alone, merge it first:"]
        parts += [f"```sh\nbatchwright export {name} --output-dir merged\n```"]
    parts += [f"```python\n{_python(record, columns, 'merged' if is_adapter else name)}\n```"]
    return [*parts, "Every training row had tools: pass yours as `tools=`."] if "tools" in record.preamble else parts


def _python(record: RunRecord, columns: Columns, name: str) -> str:
    settings = record.recipe["settings"]
    objective, text = settings["objective"], _example_input(settings, columns)
    if "system" in record.preamble:
        text = [{"role": "system", "content": "<system prompt, as in training>"}, *text]
    lines = [f"text = {text!r}"]
    if objective != "seq2seq":
        lines += [f"pipe = pipeline({_PIPELINES[objective]!r}, {name!r})"]
        lines += [f"result = pipe(text{_CALL_OPTIONS.get(objective, '')})"]
        return "\n".join(["from transformers import pipeline", "", *lines])
    encode = "tokenizer.apply_chat_template(text, add_generation_prompt=True, " if columns.conversational else None
    lines += [
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})",
        f"model = AutoModelForSeq2SeqLM.from_pretrained({name!r})",
        f"ids = model.generate(**{encode or 'tokenizer(text, '}return_tensors='pt'))",
        "result = tokenizer.decode(ids[0], skip_special_tokens=True)",
    ]
    return "\n".join(["from transformers import AutoModelForSeq2SeqLM, AutoTokenizer", "", *lines])


def _example_input(settings: dict[str, Any], columns: Columns) -> Any:
    """With each field's name in its place, and ending as a prompt did in training."""
    texts = [
        "".join(f"<{part}>" if isinstance(part, str) else part.text for part in template.parts)
        for template in columns.inputs
    ]
    if columns.conversational:
        return [{"role": "user", "content": "<message>" if columns.form == "messages" else texts[0]}]
    if len(texts) == 2:
        return {"text": texts[0], "text_pair": texts[1]}
    if settings["objective"] == "masked":
        return "<text with the tokenizer's mask token>"
    if settings["objective"] != "causal" or columns.task == "text":
        return texts[0]
    if texts[0][-1].isspace():
        return texts[0].removesuffix(" ")
    return texts[0] + ("\n" if settings["newline"] == "prompt" else "")


def _results(record: RunRecord) -> list[str]:
    rows = before_and_after(record.metrics)
    if not rows:
        return []
    scored = record.metrics.get("scored_rows")
    sample = f"Metrics other than the loss are from {scored:,} held-out rows." if scored else "On held-out rows."
    return ["## Results", sample, _table(("Metric", "Before", "After"), rows)]


def _training(record: RunRecord) -> list[str]:
    rows = [("steps", record.metrics.get("steps")), ("rows", record.summary.get("train", {}).get("rows"))]
    rows += [(name, record.settings.get(name)) for name in _SETTINGS]
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    return [
        "## Training",
        _table(("Setting", "Value"), [row for row in rows if row[1] is not None]),
        f"Versions: {versions}.",
        "## Limits",
        "The results hold for rows like those it was trained on. The licences of the base model and of the data apply.",
    ]


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def _code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
