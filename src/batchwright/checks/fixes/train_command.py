"""The `batchwright train` command that does a script's job.

The texts that the script tokenized are matched against the rows of the data that it read. Putting the columns' names in
place of their values gives the script's templates. The command is shown only if those rows can be encoded with it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from batchwright import shell
from batchwright.checks.facts import LossKind
from batchwright.checks.observations import Observations
from batchwright.errors import BatchwrightError
from batchwright.objectives import usual_task
from batchwright.objectives.base import TargetKind
from batchwright.options import DataOptions

_ROWS_READ, _TEXTS_MATCHED, _ROWS_TRIED = 20_000, 6, 64
_ITEMS_REACHED = 8
Fields = dict[str, Any]


def train_command(seen: Observations) -> str | None:
    profile = seen.profile
    model = profile.config.name_or_path if profile else ""
    if not (profile and profile.tokenizer is not None and model and model in seen.asked.checkpoints):
        return None
    for data, subset in seen.data_sources:
        nestings: list[str | None] = [None]
        for records in nestings:
            with suppress(BatchwrightError):  # what cannot be read or encoded is not the script's job
                reading: dict[str, Any] = {"subset": subset, "records": records}
                rows = _rows(data, DataOptions(**reading))
                if rows and records is None:  # the script may have made a row of each item in a list
                    nestings += dict.fromkeys(path.partition(".0.")[0] for path in rows[0] if ".0." in path)
                if rows and (options := _options(seen, rows)):
                    _encode(model, data, DataOptions(**options | reading, max_rows=_ROWS_TRIED))
                    return _command(model, data, options | reading | _adapter(profile.model))
    return None


def _rows(data: str, options: DataOptions) -> list[Fields]:
    from batchwright.data.rows import Row
    from batchwright.data.sources import open_splits

    table = open_splits(data, options).main
    return [dict(_fields(row.values)) for row in islice(table, _ROWS_READ) if isinstance(row, Row)]


def _encode(model: str, data: str, options: DataOptions) -> None:
    from batchwright.encoding.dataset import prepare_for_others
    from batchwright.model.source import ModelSource

    prepare_for_others(ModelSource.open(model, None, trust_remote_code=False), data, options)


def _command(model: str, data: str, options: dict[str, Any]) -> str:
    words = ["batchwright", "train", shell.path_word(model), shell.path_word(data)]
    for name, given in options.items():
        for value in given if isinstance(given, tuple) else [] if given is None else [given]:
            words += shell.option_words(f"--{name}", value)
    return shell.command(words)


def _adapter(model: Any) -> dict[str, Any]:
    return {"lora": getattr(next(iter(getattr(model, "peft_config", {}).values()), None), "r", None)}


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value[:_ITEMS_REACHED]):
            yield from _fields(part, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _options(seen: Observations, rows: list[Fields]) -> dict[str, Any] | None:
    profile = seen.profile
    assert profile is not None
    specials = [text for text in (profile.tokenizer.bos_token, profile.tokenizer.eos_token) if text]
    samples = [*(calls.texts for calls in seen.tokenizer_calls.values()), seen.target_texts]
    found = (_template(texts, rows, specials) for texts in samples)
    templates = list(dict.fromkeys(filter(None, found)))
    kind = next((facts.kind for facts in seen.row_facts if facts.kind is not LossKind.OTHER), profile.kind)
    if not templates:
        return None
    paths = [part for one in templates for part in one if isinstance(part, _ColumnPath)]
    if any(path.endswith((".role", ".content")) for path in paths):
        # The words between the turns are a chat template's, which `train` applies itself.
        return {"task": usual_task(TargetKind.ANSWER)}
    if kind is LossKind.TEXT_CLASSES:
        used = {part for part in templates[0] if isinstance(part, _ColumnPath)}
        classes = {row.class_id for facts in seen.row_facts[:1] for row in facts.kept} - {None}
        count = len(classes) if classes else profile.classes
        labels = [name for name in rows[0] if name not in used and len({row.get(name) for row in rows}) == count]
        if len(labels) != 1:
            return None
        return {"task": usual_task(TargetKind.CLASS), "input": (_spelt(templates[0]),), "target": str(labels[0])}
    # The prompt may have been tokenized alone as well as with its answer.
    whole = [one for one in templates if not any(_opens(one, other) for other in templates)]
    fields = [index for index, part in enumerate(whole[0]) if isinstance(part, _ColumnPath)]
    if kind in (LossKind.CAUSAL, LossKind.SEQ2SEQ) and (len(whole) == 2 or (len(whole) == 1 and len(fields) > 1)):
        prompt, answer = whole if len(whole) == 2 else (whole[0][: fields[-1]], whole[0][fields[-1] :])
        return {"task": usual_task(TargetKind.ANSWER), "input": (_spelt(prompt),), "target": _spelt(answer)}
    if kind in (LossKind.CAUSAL, LossKind.MASKED) and len(whole) == 1:
        return {"task": usual_task(TargetKind.WHOLE_TEXT), "input": (_spelt(whole[0]),)}
    return None


class _ColumnPath(str):
    """A column's path, among a template's own words."""


def _opens(short: Sequence[str], long: Sequence[str]) -> bool:
    own, other = ([part for part in template if isinstance(part, _ColumnPath)] for template in (short, long))
    return len(own) < len(other) and other[: len(own)] == own


def _template(texts: Sequence[str], rows: list[Fields], specials: Sequence[str]) -> tuple[str, ...] | None:
    """The one that explains most of a few texts."""
    votes: Counter[tuple[str, ...]] = Counter()
    texts = list(dict.fromkeys(texts))[:_TEXTS_MATCHED]
    for text in texts:
        for special in specials:
            text = text.removeprefix(special).removesuffix(special)
        held = ({name: v for name, v in row.items() if isinstance(v, str) and v and v in text} for row in rows)
        values = max(held, key=lambda found: sum(map(len, found.values())))
        votes.update([_split(text, values)] if values else [])
    best, count = votes.most_common(1)[0] if votes else ((), 0)
    return best if count >= 2 and count > len(texts) / 2 else None


def _split(text: str, values: dict[str, str]) -> tuple[str, ...]:
    if not (inside := [name for name, value in values.items() if value in text]):
        return (text,) if text else ()
    name = max(inside, key=lambda name: len(values[name]))
    before, _, after = text.partition(values[name])
    others = {other: value for other, value in values.items() if other != name}
    return (*_split(before, others), _ColumnPath(name), *_split(after, others))


def _spelt(template: Sequence[str]) -> str:
    if len(template) == 1:
        return str(template[0])
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\t": "\\t", "{": "{{", "}": "}}"})
    return "".join(f"{{{part}}}" if isinstance(part, _ColumnPath) else part.translate(escapes) for part in template)
