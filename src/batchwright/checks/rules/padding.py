"""Padding that changes the result: in the loss, in attention, or by moving the tokens."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.profile import IGNORE, Profile
from batchwright.checks.rules import experiments
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet, among
from batchwright.checks.scanning.views import SEQUENCE_KINDS, Array, View
from batchwright.checks.subject import Subject
from batchwright.checks.tokenization import without_padding

RIGHT_SIDE_FIX = 'tokenizer.padding_side = "right"  # left padding is for generation'


def measure(sheet: Sheet) -> dict[str, Array]:
    own = ~sheet.per_view([view.mended for view in sheet.views]) & sheet.real.any(1)
    shaped_mask = sheet.per_view([getattr(view.inputs.get("attention_mask"), "ndim", 0) > 2 for view in sheet.views])
    packed = sheet.per_view(["cu_seq_lens_q" in view.inputs for view in sheet.views])
    facts = {
        "padded": own & sheet.padding.any(1),
        "padded left": own & sheet.padding[:, 0],
        "padding attended": ~shaped_mask
        & ~packed
        & (own | ~sheet.real.any(1))
        & (sheet.padding & sheet.attended).any(1),
    }
    if sheet.kind in SEQUENCE_KINDS:
        count = _learned_padding(sheet).sum(1, dtype=np.int32)
        facts |= {"padding learned": count > 0, "padding labels": count, "labels": sheet.learned.sum(1, dtype=np.int32)}
    return facts


def _learned_padding(sheet: Sheet) -> Array:
    under_padding = sheet.learned & sheet.padding & sheet.aligned[:, None]
    if sheet.kind == "tag":
        return np.asarray(under_padding)
    under_padding &= (sheet.labels == sheet.ids) | among(sheet.labels, [sheet.profile.pad, 0])
    # Where the pad token is the end token, learning the first of them is how the end is learned.
    first_end = (sheet.columns == sheet.end[:, None] + 1) & among(sheet.labels, sheet.profile.enders)
    by_value = sheet.label_padding & ~(sheet.aligned[:, None] & sheet.real & (sheet.labels == sheet.ids))
    return np.asarray((under_padding & ~first_end) | (by_value & sheet.learned))


def padding_in_loss(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if not ledger["padding learned"].any():
        return
    share = ledger["padding labels"].sum() / ledger["labels"].sum()
    message = f"Padding is labelled like text, not with -100, so {share:.0%} of the targets are padding."
    fix = "labels = labels.masked_fill(attention_mask == 0, -100)"
    if ledger["other length"].any() or ledger["other text"].any():
        fix = "# Do not pad the labels yourself.\ncollator = DataCollatorForSeq2Seq(tokenizer)"
    elif ledger.kind == "seq2seq":
        fix = "# Do not pad the targets yourself.\ncollator = DataCollatorForSeq2Seq(tokenizer, model=model)"
    view, index = ledger.samples["padding learned"]
    before = view.before(index) or {}
    by_collator = view.labels is not None and len(before.get("labels", ())) < view.labels.shape[1]
    yield ledger.finding("padding-in-loss", "error", "padding learned", message, fix, collator=by_collator)


def _padding_of(view: View, index: int, profile: Profile) -> torch.Tensor:
    return torch.from_numpy(Sheet([view], profile).padding[index, : view.inputs["input_ids"].shape[-1]])


def missing_attention_mask(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if not (profile and ledger["padding attended"].any()):
        return
    view, index = ledger.samples["padding attended"]
    padding, moved = _padding_of(view, index, profile), 0.0
    with suppress(Exception):
        row = experiments.one_row(view, index, profile)
        other = experiments.with_other_tokens(row, padding, profile)
        kept = ~padding if not padding.all() else padding
        moved = experiments.change(experiments.states(profile, row)[kept], experiments.states(profile, other)[kept])
    matters = moved > profile.tolerance / 10
    cause = "The model gets no attention_mask" if view.mask is None else "The attention_mask marks padding as text"
    outcome = "so it reads the padding." if matters else "which does harm as soon as any token follows the padding."
    more = f"other pad tokens move the hidden states of the text by {moved:.2%}" if matters else ""
    fix = """batch = tokenizer(texts, padding=True, return_tensors="pt")
model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])"""
    message = f"{cause}, {outcome}"
    yield ledger.finding("missing-attention-mask", error_if(matters), "padding attended", message, fix, more=more)


def padding_moves_output(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    """Compare a padded row with the same row without its padding."""
    profile = ledger.profile
    fact = "padded left" if ledger["padded left"].any() else "padded"
    decoder_classifies = profile and profile.kind == "classify" and profile.language_kind == "causal"
    if not (profile and ledger[fact].any() and (fact == "padded left" or decoder_classifies)):
        return
    view, index = ledger.samples[fact]
    moved = 0.0
    with suppress(Exception):
        moved = _change_without_padding(view, index, profile) if view.mask is not None else 0.0
    if moved <= 10 * profile.tolerance:
        return
    more = f"without its padding, the row's output moves by {moved:.1%}"
    expected = profile.text_config.pad_token_id if decoder_classifies else profile.pad
    if expected != profile.pad:
        message = f"The classifier finds a row's end by the pad id {expected}, but rows are padded with {profile.pad}."
        fix = "model.config.pad_token_id = tokenizer.pad_token_id"
        yield ledger.finding("no-pad-token", "error", fact, message, fix, more=more)
    elif fact == "padded left":
        message = "Rows are padded on the left, and this model counts positions from the first column, padding or not."
        yield ledger.finding("wrong-padding-side", "error", fact, message, RIGHT_SIDE_FIX, more=more, collator=True)


def _change_without_padding(view: View, index: int, profile: Profile) -> float:
    row, text = experiments.one_row(view, index, profile), ~_padding_of(view, index, profile)
    bare = {name: value[:, text] for name, value in row.items()}
    if profile.kind == "classify":
        return experiments.change(experiments.logits(profile, bare), experiments.logits(profile, row))
    return experiments.change(experiments.states(profile, bare), experiments.states(profile, row)[text])


def padding_moves_labels(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    """Make padded rows again, alone and with no padding: the same tokens must be learned."""
    profile = ledger.profile
    if ledger["labels padded on the other side"].any():
        fact, message = "labels padded on the other side", "The inputs are padded on the left, the labels on the right."
        yield ledger.finding("wrong-padding-side", "error", fact, message, RIGHT_SIDE_FIX, collator=True)
    if not (profile and ledger.kind in ("causal", "tag") and ledger["padded"].any()):
        return
    fact = "padded left" if ledger["padded left"].any() else "padded"
    for padded, bare in _remade(subject, ledger, *ledger.samples[fact]):
        with_padding, without = _learned_text(padded, profile), _learned_text(bare, profile)
        if with_padding[0] == without[0] and without[1] and with_padding[1] != without[1]:
            side = "left" if fact == "padded left" else "right"
            message = f"Rows are padded on the {side}, but their labels are masked as if they were not."
            learned = profile.decode([without[0][column] for column in without[1]])
            more = f"with no padding, such a row learns only {learned[:120]!r}"
            fix = RIGHT_SIDE_FIX if side == "left" else "labels[: len(prompt_ids)] = -100  # count from the left"
            yield ledger.finding("wrong-padding-side", "error", fact, message, fix, more=more, collator=True)
            return


def _remade(subject: Subject, ledger: Ledger, view: View, index: int) -> list[tuple[Any, Any]]:
    pairs, split = [], ledger.split
    with suppress(Exception):
        for position in range(len(view.ids)) if split.batch_size and len(view.rows) == len(view.ids) else ():
            with without_padding():
                rows = [view.rows[position]] if split.streams else split.rows([view.numbers[position]])
                bare = split.collate(rows)
            padded = {name: view.inputs[name][position] for name in ("input_ids", "labels", "attention_mask")}
            pairs.append((padded, {name: bare[name][0] for name in padded}))
    for remake in (
        subject.remakers if len((view.before(index) or {}).get("input_ids", ())) == view.widths[index] else ()
    ):
        with suppress(Exception):
            padded_rows = remake()
            with without_padding():
                pairs += zip(padded_rows, remake(), strict=True)
    return pairs


def _learned_text(row: Mapping[str, Any], profile: Profile) -> tuple[list[int], list[int]]:
    """The tokens that are not padding, and which of them have a label."""
    ids, labels = (torch.as_tensor(row[name]).cpu().numpy() for name in ("input_ids", "labels"))
    if "attention_mask" not in row or labels.shape != ids.shape or ids.ndim != 1:
        return [], []
    text = torch.as_tensor(row["attention_mask"]).cpu().numpy() != 0
    learned = (labels[text] != IGNORE) & ~among(ids[text], profile.enders)
    return ids[text].tolist(), [int(column) for column in np.flatnonzero(learned) if column]


RULES = (padding_in_loss, missing_attention_mask, padding_moves_output, padding_moves_labels)
