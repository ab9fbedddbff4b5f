"""Find the run that made a model: in its folder, in its hub repository, or on a model that was trained in place."""

from pathlib import Path
from typing import Any

from batchwright.run_folder import RECORD, RunRecord, read_record

_ATTRIBUTE = "_batchwright_run"


def remember_run(model: Any, record: RunRecord) -> None:
    """As plain values, so that the model can still be copied, and unpickled without this package."""
    setattr(model, _ATTRIBUTE, record.to_json())


def find_record(model: Any) -> RunRecord | None:
    from transformers.utils import cached_file

    if not isinstance(model, str | Path):
        if remembered := getattr(model, _ATTRIBUTE, None):
            return RunRecord.from_json(remembered)
        return read_record(source) if (source := model.config.name_or_path) else None
    if Path(model).is_dir():
        return read_record(model)
    found = cached_file(
        str(model), RECORD, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return None if found is None else read_record(Path(found).parent)
