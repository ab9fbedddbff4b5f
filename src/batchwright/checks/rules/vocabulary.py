"""Text that the vocabulary cannot hold, and a tokenizer that is not the model's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from batchwright.checks.findings import Finding, Severity, error_if
from batchwright.checks.profile import Profile
from batchwright.checks.rules.overlap import digest
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array
from batchwright.checks.subject import Subject

_SPARE_EMBEDDINGS = 1024
"""Tables are padded to a round size, so a gap up to this means nothing."""


def measure(sheet: Sheet) -> dict[str, Array]:
    profile = sheet.profile
    if profile.unknown is None or profile.unknown in (profile.bos, *profile.enders):
        return {}
    read = ((sheet.ids == profile.unknown) & sheet.real).sum(1, dtype=np.int32)
    facts = {"unknown read": read > 0, "unknown tokens": read}
    if sheet.kind in ("causal", "seq2seq"):
        taught = (sheet.labels == profile.unknown) & ~sheet.label_padding
        facts["unknown taught"] = (taught & sheet.real if sheet.kind == "causal" else taught).any(1)
    return facts


def unknown_tokens(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if not (profile and (ledger["unknown taught"].any() or ledger["unknown read"].any())):
        return
    token, share = profile.token(profile.unknown), ledger["unknown tokens"].sum() / max(ledger["length"].sum(), 1)
    if ledger["unknown taught"].any():
        fact, sure = "unknown taught", ledger.share("unknown taught") >= 0.1
        message = f"The answers hold characters that the tokenizer lacks, so the model learns to write {token}."
    else:
        fact, sure = "unknown read", share >= 0.02 and ledger.share("unknown read") >= 0.5
        message = f"{share:.1%} of the input tokens are {token}: the tokenizer lacks some of the text's characters."
    lost = _lost_characters(subject, profile)
    fix = f"tokenizer.add_tokens({lost or '[...]'})\nmodel.resize_token_embeddings(len(tokenizer))"
    fix = fix if len(lost) < 20 else "# Choose a model whose tokenizer was made for this language."
    yield ledger.finding("unknown-tokens", error_if(sure or share >= 0.1), fact, message, fix)


def _lost_characters(subject: Subject, profile: Profile) -> list[str]:
    characters = {character for calls in subject.tokenizer_calls.values() for text in calls.texts for character in text}
    if not characters:
        return []
    encode = profile.tokenizer.encode
    return [text for text in sorted(characters)[:2000] if profile.unknown in encode(text, add_special_tokens=False)][
        :20
    ]


def tokenizer_mismatch(subject: Subject) -> Iterator[Finding]:
    profile = subject.profile
    if profile is None or profile.tokenizer is None:
        return
    tests = (_other_than_the_trainers, _two_in_the_data, _other_than_the_checkpoints)
    if fault := next(filter(None, (test(subject, profile) for test in tests)), None):
        severity, message, evidence = fault
        source = repr(profile.config.name_or_path) if profile.config.name_or_path else "model_name"
        fix = f"tokenizer = AutoTokenizer.from_pretrained({source})  # one name for the model and its tokenizer"
        yield Finding("tokenizer-mismatch", severity, message, evidence, subject.place("model"), fix)


def _other_than_the_trainers(subject: Subject, profile: Profile) -> tuple[Severity, str, str] | None:
    if subject.tokenizer is None or not (difference := _difference(profile.tokenizer, subject.tokenizer)):
        return None
    return "error", "The text is encoded by one tokenizer, but padded and saved with another.", difference


def _two_in_the_data(subject: Subject, profile: Profile) -> tuple[Severity, str, str] | None:
    """A second tokenizer may only count words or serve a teacher, so look for its output among the rows."""
    for place, calls in list(subject.tokenizer_calls.items()):
        if calls.texts and (difference := _difference(calls.tokenizer, profile.tokenizer)):
            encoded = [digest(np.array(calls.tokenizer.encode(text)).tobytes()) for text in calls.texts[:20]]
            if any(np.isin(np.array(encoded, dtype=np.uint64), ledger["digest"]).any() for ledger in subject.ledgers):
                return "error", f"Some rows were encoded by another tokenizer than the rest ({place}).", difference
    return None


def _other_than_the_checkpoints(subject: Subject, profile: Profile) -> tuple[Severity, str, str] | None:
    tokenizer, name = profile.tokenizer, profile.config.name_or_path
    fitted = profile.vocabulary == len(tokenizer)
    pretrained = name in subject.asked.get("checkpoints", ())
    if name and name == tokenizer.name_or_path:
        return None
    if name and (pretrained or not fitted) and (own := _tokenizer_of(name)) is not None:
        message = f"The tokenizer ({tokenizer.name_or_path}) is not that of the model ({name}): ids mean other tokens."
        return ("error", message, difference) if (difference := _difference(tokenizer, own)) else None
    pad = profile.model_pad
    sizes = f"the tokenizer has {len(tokenizer):,} tokens, the model {profile.vocabulary:,} embeddings"
    message = "The tokenizer does not look like the one that this model was made for."
    if tokenizer.vocab_size > profile.vocabulary:
        return "error", message, sizes
    if profile.vocabulary - len(tokenizer) > _SPARE_EMBEDDINGS:
        differs = pad is not None and profile.pad is not None and pad != profile.pad
        return (
            error_if(differs and tokenizer.name_or_path),
            message,
            sizes + f"; their pad ids are {profile.pad} and {pad}" * differs,
        )
    return None


def _tokenizer_of(name: str) -> Any:
    with suppress(Exception):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # With no vocabulary file, transformers builds a tokenizer of special tokens alone.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
    return None


def _difference(used: Any, expected: Any) -> str | None:
    """Added and renamed special tokens are no difference; a twentieth of the ids is."""
    if used is expected:
        return None
    size = min(used.vocab_size, expected.vocab_size)
    ids = list(range(0, size, max(1, size // 500)))
    pairs = zip(ids, used.convert_ids_to_tokens(ids), expected.convert_ids_to_tokens(ids), strict=True)
    differing = [pair for pair in pairs if pair[1] != pair[2]]
    if len(differing) <= len(ids) / 20:
        return None
    number, ours, theirs = differing[len(differing) // 2]
    return f"{len(differing) / len(ids):.0%} of the ids differ: {number} is {ours!r} in one and {theirs!r} in the other"
