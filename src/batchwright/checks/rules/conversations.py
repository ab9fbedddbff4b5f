"""Is the model fed as it was pretrained, and as it will be used? Chat templates, and the two sides of a pair."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from batchwright.checks.events import PairsEncoded
from batchwright.checks.facts import LossKind
from batchwright.checks.findings import Finding, error_if
from batchwright.checks.rules.base import Rule
from batchwright.example import IGNORE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from batchwright.checks.observations import Observations
    from batchwright.checks.scanning.row_facts import RowFacts

_TURN_MARKERS = ("<|im_start|>", "[INST]", "<|start_header_id|>", "<start_of_turn>", "<|user|>")
_ROWS_READ = 64
_ONCE_FIX = """# Render the whole conversation once, and take the answer as what follows the prompt:
prompt = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
answer = tokenizer.apply_chat_template(messages, tokenize=False)[len(prompt) :]
# TRL's trainers do this themselves if they are given lists of messages."""


class ChatTemplateMismatch(Rule):
    """The rows are not in the form that the model's chat template gives in use.

    A prompt and an answer that each go through the template alone have a second header between them, which the model
    learns to write. Another model's turn markers are plain text to this one; that is a warning.
    """

    name = "chat-template-mismatch"
    setting = "causal"
    example = """
    tokenizer.chat_template = (
        "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    rows = []
    for prompt, answer in pairs:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        head = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    -     tail = tokenizer.apply_chat_template(turns[1:], tokenize=False)
    +     tail = tokenizer.apply_chat_template(turns, tokenize=False)[len(head) :]
        head, tail = tokenizer([head, tail], add_special_tokens=False).input_ids
        rows.append({"input_ids": head + tail, "labels": [-100] * len(head) + tail})
    """

    def in_setup(self, seen: Observations) -> Iterator[Finding]:
        tokenizer = seen.encoding_tokenizer
        for event in seen.recorded(PairsEncoded) if tokenizer is not None else ():
            texts = [tokenizer.decode([*prompt, *chosen]) for prompt, chosen, _ in event.pairs[:_ROWS_READ]]
            yield from self._in_texts(tokenizer, texts, seen.location(seen.lines.train_rows))

    def in_split(self, seen: Observations, facts: RowFacts) -> Iterator[Finding]:
        if facts.kind is LossKind.CAUSAL and facts.profile and facts.profile.tokenizer is not None:
            rows = [row for row in facts.kept[:_ROWS_READ] if row.labels is not None and (row.labels != IGNORE).any()]
            texts = [facts.profile.decode(row.ids.tolist()) for row in rows]
            yield from self._in_texts(facts.profile.tokenizer, texts, facts.location())

    def _in_texts(self, tokenizer: PreTrainedTokenizerBase, texts: list[str], location: str) -> Iterator[Finding]:
        opening, cue = _headers(tokenizer)
        if not (texts and opening.strip()):
            return
        # After the cue to answer comes the start of another turn, or of another conversation.
        restarts = [cue + start for start in (cue, opening, opening[: len(opening) // 2]) if len(start) > 5]
        doubled = [(text, text.find(one)) for text in texts for one in restarts if cue.strip() and one in text]
        count = len({text for text, _ in doubled})
        if count > len(set(texts)) / 2:
            text, at = doubled[0]
            message = "A second header follows the cue to answer: the parts went through the chat template one by one."
            evidence = f"{count} of {len(set(texts))} rows that were read\n...{text[at : at + len(cue) + 90]!r}"
            yield self.finding("error", message, evidence, location, _ONCE_FIX)
        elif not any(cue.strip() in text for text in texts if cue.strip()):
            foreign = (one for one in _TURN_MARKERS if one not in opening + cue and all(one in text for text in texts))
            if marker := next(foreign, None):
                message = f"The rows mark their turns with {marker}, but the model's chat template does not."
                yield self.finding("warning", message, f"it opens with {opening[:90]!r}", location, _ONCE_FIX)


class PairSidesEqual(Rule):
    """The chosen and the rejected answer of a preference pair are the same tokens.

    Both come from one column, or truncation has left only what they share. Such a pair gives no gradient.
    """

    name = "pair-sides-equal"
    setting = "causal"
    example = """
    import copy
    from trl import DPOConfig, DPOTrainer
    - rows = [{"prompt": prompt, "chosen": answer, "rejected": answer} for prompt, answer in pairs[:4]]
    + rows = [{"prompt": prompt, "chosen": answer, "rejected": " bad"} for prompt, answer in pairs[:4]]
    args, rows = DPOConfig("out", bf16=False), Dataset.from_list(rows)
    DPOTrainer(model, copy.deepcopy(model), args=args, train_dataset=rows, processing_class=tokenizer).train()
    """

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.recorded(PairsEncoded):
            rooms = (event.limit and max(event.limit - len(prompt), 0) for prompt, _, _ in event.pairs)
            equal = [one[:room] == other[:room] for (_, one, other), room in zip(event.pairs, rooms, strict=True)]
            if (share := sum(equal) / len(equal)) > 0.02:
                message = "The two answers of these pairs are the same tokens, so they teach nothing."
                evidence = f"{sum(equal):,} of the first {len(equal):,} pairs, such as row {equal.index(True)}"
                fix = "# Take the two answers from different columns, and leave them room within max_length."
                yield self.finding(error_if(share > 0.25), message, evidence, seen.location(seen.lines.train_rows), fix)


def _headers(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """What the template puts before a first user turn's text, and what it adds to ask for an answer."""
    turns = [{"role": "user", "content": "\0"}]
    with suppress(Exception):
        plain, asking = (
            tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask) for ask in (False, True)
        )
        return plain.partition("\0")[0], asking.removeprefix(plain) if asking.startswith(plain) else ""
    return "", ""
