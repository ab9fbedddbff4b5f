"""Objectives whose head scores the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from batchwright.objectives import metrics
from batchwright.objectives.base import GENERATING, Decode, Family, Fields, ModelOutput, Objective, TargetKind, short

if TYPE_CHECKING:
    from batchwright.encoding.encoder import Prompt


class _Language(Objective):
    over_vocabulary = True
    sized_head = False

    def scorers(self, labels: Sequence[str]) -> list[metrics.Scorer]:
        return [metrics.exact_match, metrics.rouge, metrics.translation]

    def miss(self, reference: Any, fields: Fields) -> float:
        return 1 - SequenceMatcher(None, reference.split(), fields["prediction"].split()).ratio()


class Causal(_Language):
    """Labels: an id or IGNORE for each input token, unshifted."""

    name = "causal"
    tasks = {"generate": TargetKind.ANSWER, "text": TargetKind.WHOLE_TEXT}
    families = (Family.CAUSAL,)
    defaults = GENERATING
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    pipeline = "text-generation"
    pipeline_options = ", return_full_text=False, do_sample=False"
    predicts_next = True
    added_fields = ("prediction_stopped",)


class Seq2Seq(_Language):
    """Labels: the answer's ids."""

    name = "seq2seq"
    tasks = {"generate": TargetKind.ANSWER}
    families = (Family.SEQ2SEQ,)
    defaults = GENERATING
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    has_decoder = True
    added_fields = ("prediction_stopped",)


class Masked(_Language):
    """Labels: the true id at each chosen token, and IGNORE elsewhere."""

    name = "masked"
    tasks = {"text": TargetKind.WHOLE_TEXT}
    families = (Family.ENCODER,)
    auto_class = "AutoModelForMaskedLM"
    pipeline = "fill-mask"
    added_fields = ("prediction_scores",)

    def label_notes(self, labels: Mapping[int, int], names: Sequence[str], decode: Decode, end: int) -> dict[int, str]:
        return {position + 1: f"({decode([label]).strip()})" for position, label in labels.items()}

    def prompt_problem(self, prompt: Prompt, tokenizer: Any) -> tuple[str, str] | None:
        if tokenizer.mask_token_id in prompt.input_ids:
            return None
        return "the text has no gap to fill", f"Write {tokenizer.mask_token} for each."

    def decode(self, output: ModelOutput) -> Fields:
        """The likeliest token at each mask."""
        tokenizer = output.tokenizer
        masks = [position for position, token in enumerate(output.prompt.input_ids) if token == tokenizer.mask_token_id]
        scores, tokens = (values.tolist() for values in output.logits[masks].softmax(-1).max(-1))
        words = [tokenizer.decode([token]).strip() for token in tokens]
        return {"prediction": words, "prediction_scores": list(map(short, scores))}
