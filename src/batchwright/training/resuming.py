"""Decide whether a folder may be written to, and whether a run may go on from an earlier one."""

import hashlib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.options.declare import flag
from batchwright.options.training import OutputOptions, RunOptions, TrainingOptions
from batchwright.run_folder import RunRecord, read_record
from batchwright.training import checkpoints
from batchwright.training.folder import RUNNING, finished_record, occupants, weight_files

_TRAINING = [option.name for option in fields(TrainingOptions) if option.name != "epochs"]  # stored as max_steps
_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Earlier:
    """The run that a folder holds."""

    record: RunRecord
    finished: bool = False
    checkpoint: Path | None = None
    damaged: tuple[Path, ...] = ()


def earlier_run(folder: Path, options: OutputOptions) -> Earlier | None:
    """The run to go on from, or None to start one. Refuses to replace anything unasked."""
    if options.resume and options.overwrite:
        raise BatchwrightError("--resume and --overwrite contradict each other.", "Give one of them.")
    if not (found := occupants(folder)):
        return None
    if options.resume:
        if finished := finished_record(folder):
            return Earlier(finished, finished=True)
        checkpoint, damaged = checkpoints.newest_whole(folder)
        if record := checkpoint.record if checkpoint else read_record(folder, RUNNING):
            return Earlier(record, checkpoint=checkpoint.path if checkpoint else None, damaged=tuple(damaged))
    if not options.overwrite:
        resumable = "" if options.resume else "--resume to go on with its run, "
        raise BatchwrightError(
            f"{folder} already holds {', '.join(found[:4])}{' and more' if found[4:] else ''}"
            f"{', but no run to resume' if options.resume else ''}.",
            f"Pass {resumable}--overwrite to replace {'them' if found[1:] else 'it'}, or another --output-dir.",
        )
    return None


def inherit(options: RunOptions, saved: dict[str, Any]) -> RunOptions:
    """Options that were left out take the values that the run began with."""
    training, scale, output = options
    learning = [name for name in _TRAINING if name != "max_steps" or training.epochs is None]
    speed = ["layout"]
    if all(getattr(scale, name) == saved[name] for name in ("processes", "engine", "zero_stage")):
        speed += ["micro_batch_tokens", "gradient_checkpointing"]  # these suit one division of memory

    def filled(group: Any, names: list[str]) -> Any:
        return replace(group, **{name: saved[name] for name in names if getattr(group, name) in (None, "auto")})

    return filled(training, learning), filled(scale, speed), filled(output, ["save_every"])


def refuse_differences(then: RunRecord, now: RunRecord, folder: Path) -> None:
    names = [name for name in ("seed", *_TRAINING) if name != "eval_every" or then.settings["keep_best"]]
    differences = _changes(then.settings, now.settings, names)
    if then.model_fingerprint != now.model_fingerprint:
        changed = f"The model was {then.model}, and is now {now.model}"
        differences.append(
            f"The weights or config of the model {now.model} have changed" if then.model == now.model else changed
        )
    if (then.fingerprint, then.recipe["settings"]["labels"]) != (now.fingerprint, now.recipe["settings"]["labels"]):
        differences.append(_data_change(then, now))
        differences += _changes(
            then.data_options, now.data_options, [name for name in now.data_options if name != "seed"]
        )
    if differences:
        raise BatchwrightError(
            f"The run in {folder} cannot be resumed, because its result would change:"
            + "".join(f"\n  {difference}." for difference in differences),
            f"Go back to the earlier values, or start anew with --overwrite. The run began as: {then.command}",
        )


def _changes(then: dict[str, Any], now: dict[str, Any], names: list[str]) -> list[str]:
    def shown(value: Any) -> str:
        return "not set" if value in (None, []) else repr(value)

    def label(name: str) -> str:
        return "The number of steps (--epochs, --max-steps)" if name == "max_steps" else flag(name)

    changed = [name for name in names if then.get(name) != now[name]]
    return [f"{label(name)} was {shown(then.get(name))}, and is now {shown(now[name])}" for name in changed]


def _data_change(then: RunRecord, now: RunRecord) -> str:
    def described(record: RunRecord) -> str:
        train, held_out = record.summary["train"], record.summary["eval"] or {"rows": 0}
        return f"{train['rows']:,} rows of {train['tokens']:,} tokens with {held_out['rows']:,} for evaluation"

    if described(then) == described(now):
        return "The data differs in its content or its order, or the tokenizer does"
    return f"The data was {described(then)}, and is now {described(now)}"


def model_fingerprint(model: Any, name: str) -> str:
    """A folder is known by its config and by samples of its weights, so it may move; any other model by its name."""
    digest = hashlib.sha256()
    if not isinstance(model, str | Path) or not Path(model).is_dir():
        digest.update(name.encode())
        return digest.hexdigest()
    for path in [*Path(model).glob("config.json"), *weight_files(Path(model))]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
