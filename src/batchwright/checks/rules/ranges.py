"""Ids, labels and lengths that the model has no room for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.profile import IGNORE, Profile
from batchwright.checks.rules import experiments
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import SEQUENCE_KINDS, Array, View
from batchwright.checks.subject import Subject

_LONGEST_EXPERIMENT = 2048


def measure(sheet: Sheet) -> dict[str, Array]:
    profile = sheet.profile
    outside = (sheet.ids < 0) | (sheet.ids >= profile.vocabulary)
    facts: dict[str, Any] = {"id outside": outside.any(1)}
    if (decoder_ids := sheet.extra("decoder_input_ids", 0)) is not None:
        facts["id outside"] |= ((decoder_ids < 0) | (decoder_ids >= profile.vocabulary)).any(1)
    segments, known = sheet.extra("token_type_ids", 0), getattr(profile.config, "type_vocab_size", 0)
    if segments is not None and known:
        facts["segment outside"] = (segments >= known).any(1)
    if sheet.kind in SEQUENCE_KINDS:
        classes = sheet.per_view([view.classes or np.inf for view in sheet.views])[:, None]
        wrong = sheet.learned & ((sheet.labels < 0) | (sheet.labels >= classes))
        facts["label outside"] = (wrong & ~(outside & (sheet.labels == sheet.ids))).any(1)
    else:
        facts["label outside"] = np.concatenate([_impossible(view).any(1) for view in sheet.views])
    if profile.limit:
        facts |= _lengths(sheet, profile.limit)
    return facts


def _impossible(view: View) -> Array:
    labels = view.labels
    if labels is None:
        return np.zeros((len(view.ids), 1), dtype=bool)
    if labels.dtype.kind == "f" or not view.classes or view.classes == 1 or labels.shape[1] > 1:
        return np.asarray(~np.isfinite(labels))
    return np.asarray((labels != IGNORE) & ((labels < 0) | (labels >= view.classes)))


def _lengths(sheet: Sheet, limit: int) -> dict[str, Array]:
    positions = sheet.extra("position_ids", 0)
    widths = sheet.per_view([view.inputs["input_ids"].shape[-1] for view in sheet.views])
    needed = widths if positions is None else positions.max(1) + 1
    own = np.minimum(needed, sheet.real.sum(1))
    if sheet.kind == "seq2seq":
        needed, own = np.maximum(needed, sheet.label_widths), np.maximum(own, sheet.learned.sum(1))
    return {"too wide": needed > limit, "too long": own > limit, "excess": np.maximum(needed - limit, 0)}


def token_out_of_range(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if profile and ledger["id outside"].any():
        view, index = ledger.samples["id outside"]
        ids = np.concatenate([view.ids[index], view.extras.get("decoder_input_ids", view.ids)[index]])
        token = int(ids[(ids < 0) | (ids >= profile.vocabulary)][0])
        if token < 0:
            message = f"The inputs hold the id {token}. Only labels may hold -100; was one list used for both?"
            fix = 'batch["labels"] = batch["input_ids"].clone()  # mask the copy, never the inputs'
        else:
            message = (
                f"The inputs hold the id {token} ({profile.token(token)}), but the model has only "
                f"{profile.vocabulary:,} embeddings."
            )
            fix = "model.resize_token_embeddings(len(tokenizer))  # after adding tokens to the tokenizer"
        yield ledger.finding("token-out-of-range", "error", "id outside", message, fix)
    if profile and ledger["segment outside"].any():
        message = f"token_type_ids go beyond the {profile.config.type_vocab_size} segment type(s) of this model."
        fix = "tokenizer(first, second, return_token_type_ids=False)"
        yield ledger.finding("token-out-of-range", "error", "segment outside", message, fix)


def label_out_of_range(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if not ledger["label outside"].any():
        return
    view, index = ledger.samples["label outside"]
    assert view.labels is not None
    labels = view.labels[index]
    value = labels[(labels != IGNORE) & ~((labels >= 0) & (labels < (view.classes or np.inf)))][0].item()
    if not np.isfinite(value):
        message, fix = f"A label is {value}, which makes the loss NaN.", "# Drop the rows that have no label."
    elif view.outside and view.outside.ignore_index != IGNORE and value == IGNORE - 1:
        message = f"Labels hold -100, but the loss ignores {view.outside.ignore_index} instead."
        fix = "loss_function = torch.nn.CrossEntropyLoss(ignore_index=-100)"
    else:
        message = f"A label is {value}, but the model has {view.classes:,} classes, numbered from 0."
        fix = "# Number the classes from 0, set num_labels to their count, and use -100 for what is to be ignored."
        if view.kind == "classify":
            fix += '\nnames = sorted(set(dataset["label"]))\nlabel_id = {name: i for i, name in enumerate(names)}'
    yield ledger.finding("label-out-of-range", "error", "label outside", message, fix)


def sequence_too_long(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if not (profile and profile.limit and ledger["too wide"].any()):
        return
    crashes = _crashes_past_limit(profile, profile.limit)
    fact = "too long" if ledger["too long"].any() else "too wide"
    if crashes or fact == "too long":
        longest = profile.limit + int(ledger["excess"].max())
        outcome = "has positions for only" if crashes else "was made for at most"
        message = f"Sequences reach {longest:,} tokens, but the model {outcome} {profile.limit:,}."
        fix = f"tokenizer(texts, truncation=True, max_length={profile.limit})"
        yield ledger.finding("sequence-too-long", error_if(crashes), fact, message, fix)


def _crashes_past_limit(profile: Profile, limit: int) -> bool:
    """A table of positions ends; rotary and relative positions go on."""
    if limit > _LONGEST_EXPERIMENT or profile.device.type != "cpu":  # on a GPU the crash would end the process
        return not any(
            word in name for name in profile.text_config.to_dict() for word in ("rope", "rotary", "relative")
        )
    try:
        experiments.states(profile, {"input_ids": torch.full((1, limit + 1), 5)})
    except (IndexError, RuntimeError, ValueError):
        return True
    return False


RULES = (token_out_of_range, label_out_of_range, sequence_too_long)
