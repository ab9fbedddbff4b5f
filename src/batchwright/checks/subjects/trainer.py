"""Check a Trainer: its own data loaders, its own training step and its own evaluation, with nothing updated."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from batchwright.checks.patching import Patches
from batchwright.checks.places import Place, argument_origin
from batchwright.checks.profile import is_stock, unwrapped
from batchwright.checks.scanning.collation import Fetched, collate, fetch
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.views import View
from batchwright.checks.subject import Subject
from batchwright.checks.subjects import common, trainer_scaling
from batchwright.checks.subjects.gradients import judge_gradients
from batchwright.checks.subjects.trainer_data import open_splits
from batchwright.checks.subjects.trainer_eval import try_evaluation
from batchwright.checks.subjects.trainer_step import Stepper
from batchwright.checks.verdict import apply_rules
from batchwright.deepspeed_config import RunSettings

_TRIAL_TOKENS = 512


def examine_trainer(subject: Subject, trainer: Any) -> None:
    model = trainer.model
    with common.left_as_found(model), Patches() as patches:
        _find_tokenizer(subject, trainer)
        _note_deepspeed(subject, trainer.args)
        _as_in_training(subject, trainer, patches)
        stepper = Stepper(subject, trainer, patches)
        batches = []
        for split in open_splits(subject, trainer, stepper):
            kept: dict[str, Fetched] = {}
            common.scan_split(subject, split, partial(_keep_extremes, kept, stepper), as_given=not stepper.is_custom)
            batches.append(list({id(fetched): fetched for fetched in kept.values()}.values()))
        if subject.ledgers:
            _try_training(subject, trainer, stepper, batches[0] or _first_batch(subject))
        for ledger, chosen in zip(subject.ledgers[1:], batches[1:], strict=True):
            if common.lacks_labels(ledger) and subject.ledgers[0]["labelled"].any():
                common.report_missing_labels(subject, ledger, severe=trainer.args.eval_strategy != "no")
            elif common.is_safe(subject, ledger):
                try_evaluation(subject, trainer, ledger, [_small(subject, ledger, one) for one in chosen])
        apply_rules(subject)


def note_places(subject: Subject, call: Place | None) -> None:
    """Find where the arguments of the call that made the Trainer come from."""
    keywords = {"model": "model", "arguments": "args", "collator": "data_collator", "train": "train_dataset"}
    keywords |= {"eval": "eval_dataset", "metrics": "compute_metrics"}
    for position, (role, keyword) in enumerate(keywords.items()):
        subject.places[role] = argument_origin(call, keyword, position, subject.files)
    subject.places["training"] = call


def _find_tokenizer(subject: Subject, trainer: Any) -> None:
    given = getattr(trainer, "processing_class", None)
    candidates = (given, getattr(given, "tokenizer", None), getattr(trainer.data_collator, "tokenizer", None))
    known = (one for one in (subject.tokenizer, *candidates) if isinstance(one, transformers.PreTrainedTokenizerBase))
    subject.tokenizer = next(known, None)


def _as_in_training(subject: Subject, trainer: Any, patches: Patches) -> None:
    """Do what `train` does before its first step, and undo it afterwards."""
    model, args = trainer.model, trainer.args
    before = dict(vars(trainer))
    patches.callback(lambda: (vars(trainer).clear(), vars(trainer).update(before)))
    for name in ("state", "control", "_metrics", "_signature_columns"):
        setattr(trainer, name, copy.deepcopy(before.get(name)))
    patches.set(trainer.callback_handler, "callbacks", [])
    patches.set(trainer.accelerator, "prepare", lambda *things, **_: things[0] if len(things) == 1 else things)
    patches.set(trainer.accelerator, "prepare_model", lambda model, **_: model)
    subject.asked["dispatches"] = trainer.accelerator.dispatch_batches is not False
    base = unwrapped(model)
    if args.gradient_checkpointing and not getattr(base, "is_gradient_checkpointing", True):
        with suppress(ValueError):  # an architecture without it
            base.gradient_checkpointing_enable(args.gradient_checkpointing_kwargs)
            patches.callback(base.gradient_checkpointing_disable)
    if not is_stock(model):
        return
    profile = subject.use_model(model)
    aligns = hasattr(transformers.trainer, "align_special_tokens") or hasattr(trainer, "_align_special_tokens")
    if aligns and (pad := getattr(trainer.processing_class, "pad_token_id", None)) is not None:
        patches.callback(
            setattr, profile.text_config, "pad_token_id", getattr(profile.text_config, "pad_token_id", None)
        )
        profile.text_config.pad_token_id = pad
    evaluates_batches = trainer.eval_dataset is not None and args.per_device_eval_batch_size > 1
    if args.per_device_train_batch_size > 1 or evaluates_batches:
        common.lend_pad_id(subject, profile, patches)


def _keep_extremes(kept: dict[str, Fetched], stepper: Stepper, fetched: Fetched) -> View | None:
    """The batches worth a real pass: the first, the last, and those with the shortest and the longest labels."""

    def width(one: Fetched) -> int:
        labels = one.batch.get("labels")
        return int((labels if getattr(labels, "ndim", 0) > 1 else one.batch["input_ids"]).shape[-1])

    view = stepper.look(fetched)
    if view is not None and isinstance(fetched.batch, Mapping) and torch.is_tensor(fetched.batch.get("input_ids")):
        kept.setdefault("first", fetched)
        kept["narrowest"] = min(kept.get("narrowest", fetched), fetched, key=width)
        kept["widest"] = max(kept.get("widest", fetched), fetched, key=width)
        kept["last"] = fetched
    return view


def _first_batch(subject: Subject) -> list[Fetched]:
    first = next(fetch(subject.ledgers[0].split, subject), None)
    return [first] if first and first.batch is not None and not subject.ledgers[0].troubles else []


def _small(subject: Subject, ledger: Ledger, fetched: Fetched) -> Any:
    """Two rows of a large batch prove as much as all of them, and fit in a laptop's memory."""
    ids = fetched.batch.get("input_ids") if isinstance(fetched.batch, Mapping) else None
    if ids is None or len(fetched.rows) <= 2 or fetched.troubles or ids.numel() <= _TRIAL_TOKENS:
        return fetched.batch
    smaller = collate(ledger.split, fetched.numbers[:2], fetched.rows[:2], subject)
    return fetched.batch if smaller.error else smaller.batch


def _try_training(subject: Subject, trainer: Any, stepper: Stepper, chosen: Sequence[Fetched]) -> None:
    ledger = subject.ledgers[0]
    batches = [_small(subject, ledger, fetched) for fetched in chosen] if common.is_safe(subject, ledger) else []
    losses = []
    for batch in batches:
        if (loss := stepper.train(batch)) is None:
            break
        losses.append(loss)
    if losses:
        subject.covered(f"Forward and backward passes on {len(losses)} batch(es), with no optimizer step.")
    else:
        subject.not_covered("A whole forward and backward pass: none could be made.")
    if subject.step_crashes and common.lacks_labels(ledger):
        common.report_missing_labels(subject, ledger)
    if losses or subject.step_crashes:
        judge_gradients(subject, trainer.model, stepper.optimizers, cut_off=stepper.spy.cut_off)
    if losses and not subject.step_crashes:
        trainer_scaling.try_accumulation(subject, trainer, stepper, chosen)
        trainer_scaling.try_several_devices(subject, trainer, stepper, batches[0])


def _note_deepspeed(subject: Subject, args: Any) -> None:
    config = subject.asked.get("deepspeed")
    if config is None and (filled := getattr(args, "hf_deepspeed_config", None)) is not None:
        config = filled.config
    if config is None:
        return
    asked = {name: getattr(args, name) for name in ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval")} | subject.asked
    settings = RunSettings(
        micro_batch_size=args.per_device_train_batch_size,
        accumulation_steps=args.gradient_accumulation_steps,
        fp16=bool(asked["fp16"] or asked["fp16_full_eval"]),
        bf16=bool(asked["bf16"] or asked["bf16_full_eval"]),
        max_grad_norm=args.max_grad_norm,
        learning_rate=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        epsilon=args.adam_epsilon,
        weight_decay=args.weight_decay,
    )
    if args.max_steps > 0:
        settings = replace(settings, total_steps=args.max_steps)
    if args.warmup_steps >= 1:
        settings = replace(settings, warmup_steps=int(args.warmup_steps))
    subject.deepspeed = (config, settings)
