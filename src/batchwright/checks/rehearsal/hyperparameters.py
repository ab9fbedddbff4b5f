"""How long and how fast the script means to train, in the terms of `batchwright train`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from batchwright.checks.facts import Basic
from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal.events import ScheduleFollowed
from batchwright.checks.rehearsal.updates import Account
from batchwright.checks.rehearsal.weights import peak_rate

if TYPE_CHECKING:
    from transformers import Trainer


def note_trainers(seen: Observations, trainer: Trainer) -> None:
    args = trainer.args
    seen.asked.max_length = getattr(args, "max_length", getattr(args, "max_seq_length", None))
    length = {"max_steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    own = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    optimizing = _optimizing(str(args.optim), args.learning_rate) if own is None else _of_optimizer(own)
    seen.asked.training = length | {"batch_size": rows_in_a_step(seen, args)} | optimizing


def rows_in_a_step(seen: Observations, args: Any) -> int:
    return int(args.train_batch_size * args.gradient_accumulation_steps * (seen.options.processes or 1))


def note_loops(seen: Observations, accounts: list[Account], epochs: int | None) -> None:
    seen.asked.training = {"epochs": epochs}
    if not accounts:
        return
    account = max(accounts, key=lambda account: len(account.rates))
    facts = seen.row_facts[0]
    rows = facts.split.batch_size or (len(facts.samples[Basic.ROW][0].ids) if Basic.ROW in facts.samples else 0)
    devices = seen.options.processes if seen.options.processes and seen.asked.distributed else 1
    seen.asked.training |= {"batch_size": rows * account.most_batches * devices or None}
    # A schedule of the script's own may multiply the optimizer's rate by anything.
    rates = [rate for event in seen.recorded(ScheduleFollowed) if event.planned is None for rate in event.rates]
    seen.asked.training |= _of_optimizer(account.optimizer, max(rates, default=None))


def _of_optimizer(optimizer: Any, rate: float | None = None) -> dict[str, object]:
    largest = max(optimizer.param_groups, key=lambda group: sum(weight.numel() for weight in group["params"]))
    return _optimizing(type(optimizer).__name__, rate or peak_rate(largest))


def _optimizing(name: str, rate: float | None) -> dict[str, object]:
    """A rate means nothing to another kind of optimizer."""
    kind = next((kind for kind in ("adam", "adafactor", "sgd") if kind in name.lower()), None)
    return {"optimizer": None if kind == "adam" else kind, "learning_rate": rate} if kind else {}
