"""Learn to give the better of two answers, or those that got a thumbs up.

An example's value is its answer's summed loss, so its negative is the answer's log-probability. A reward is that
log-probability less the reference model's. Whatever a formula averages, it averages over the whole step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.objectives.base import Coupled, Defaults, Fields, TargetKind, positions_of
from batchwright.objectives.language import Causal
from batchwright.objectives.metrics import Metrics, Scorer, Values, finite

if TYPE_CHECKING:
    from torch import Tensor

    from batchwright.data.meaning import Columns
    from batchwright.options import DataOptions

CHOSEN, REJECTED = "chosen", "rejected"
MISMATCHED = "mismatched"
"""For KTO: a prompt with another prompt's answer."""
PROMPT = "prompt"
"""For ORPO, whose supervised part learns the prompt as well. In the shared layout it costs no token."""
_USUAL_BETA = 0.1
# SimPO's rewards are means over tokens, so they are far smaller than the others' sums. Its authors advise 2 or more.
_SIMPO_BETA = 2.0
_SIMPO_MARGIN = 0.5
# Rewards closer than this are a tie. Before training, all that parts them is rounding.
_TIE = 1e-4
_NOTABLE_FALL = 0.05


@dataclass(frozen=True)
class Prefer(Coupled, Causal):
    name = "prefer"
    tasks = {"prefer": TargetKind.ANSWER}
    # These losses go on pushing answers apart for as long as they run, so the run is short and gentle.
    defaults = Defaults(batch_size=16, rate_at_100m=2.5e-5, wanted_steps=50, most_epochs=3, least_rate=5e-7)
    takes_dropout = False  # it would pass for a difference from the reference
    options = ("loss", "beta", "reference", "rejected")
    mixing_cure = "Pass --loss kto, which takes pairs too."
    scored_with_the_loss = ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob")
    helper_sides = (MISMATCHED, PROMPT)
    constant_sides = (MISMATCHED,)

    loss: str = "dpo"
    beta: float = _USUAL_BETA

    def as_begun(self, begun: Self) -> Self:
        return begun

    def configured(self, options: DataOptions, columns: Columns) -> Self:
        thumbs = "verdict" in columns.extras
        loss = options.loss or ("kto" if thumbs else self.loss)
        beta = self.beta
        if (loss == "simpo") != (self.loss == "simpo"):
            beta = _SIMPO_BETA if loss == "simpo" else _USUAL_BETA
        chosen = replace(self, loss=loss, beta=options.beta or beta)
        if options.beta == 0:
            raise BatchwrightError("With --beta 0 no answer would be preferred.", "Give a number above 0, such as 0.1.")
        if thumbs and chosen.loss != "kto":
            raise BatchwrightError(
                f"--loss {chosen.loss} compares two answers, and these rows have one with a thumbs up or down.",
                "Pass --loss kto, or leave it out.",
            )
        if options.reference is not None and not chosen.needs_reference:
            raise BatchwrightError(f"--loss {chosen.loss} uses no reference model.", "Drop --reference.")
        return chosen

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("dpo", "ipo", "kto")

    @property
    def stays_within_rows(self) -> bool:
        return self.loss != "kto"

    @property
    def helper_side(self) -> str | None:
        return {"kto": MISMATCHED, "orpo": PROMPT}.get(self.loss)

    def terms(self, example: Example) -> int:
        return example.side == CHOSEN or (example.side == REJECTED and self.loss == "kto")

    def summed_loss(self, values: Tensor, examples: Sequence[Example], step: Sequence[Example]) -> Tensor:
        import torch
        from torch.nn.functional import logsigmoid

        known = [(example.reference, self.items(example), example.weight) for example in examples]
        reference, lengths, weights = values.new_tensor(known).T
        chosen, rejected = positions_of(examples, CHOSEN), positions_of(examples, REJECTED)
        scores = self._scores(values, reference, lengths)
        if self.loss == "kto":
            mismatched = scores[positions_of(examples, MISMATCHED)].detach()
            usual = (mismatched.sum() / max(1, len(mismatched))).clamp(min=0)
            gains = self.beta * (scores - usual)
            return torch.cat([(weights * (-gains).sigmoid())[chosen], (weights * gains.sigmoid())[rejected]]).sum()
        margins, supervised = scores[chosen] - scores[rejected], values.new_zeros(())
        if self.loss == "ipo":
            terms = (margins - 1 / (2 * self.beta)).square()
        elif self.loss == "orpo":
            terms = -self.beta * logsigmoid(margins)
            tokens = sum(self.items(step[index]) for index in positions_of(step, CHOSEN, PROMPT))
            summed = (weights * values)[positions_of(examples, CHOSEN, PROMPT)].sum()
            supervised = summed * sum(map(self.terms, step)) / tokens
        else:
            terms = -logsigmoid(self.beta * margins - (_SIMPO_MARGIN if self.loss == "simpo" else 0))
        return torch.add((weights[chosen] * terms).sum(), supervised)

    def _scores(self, values: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        """What the loss wants higher for a chosen answer than for a rejected one."""
        if self.needs_reference:
            return (reference - values) / lengths if self.loss == "ipo" else reference - values
        mean = -values / lengths
        # The log of the odds. A certain answer would have infinite ones.
        return mean - (-mean.clamp(max=-1e-7).expm1()).log() if self.loss == "orpo" else mean

    def figures(self, values: Tensor, examples: Sequence[Example]) -> Metrics:
        reference, lengths = values.new_tensor([(example.reference, self.items(example)) for example in examples]).T
        rewards = self.beta * self._scores(values, reference, lengths)
        chosen, rejected = positions_of(examples, CHOSEN), positions_of(examples, REJECTED)
        if self.loss == "kto":
            margins = values.new_tensor([*rewards[chosen].tolist(), *(-rewards[rejected]).tolist()])
        else:
            margins = rewards[chosen] - rewards[rejected]
        found = {
            "accuracy": (1 + margins.sign() * (margins.abs() > _TIE)).mean() / 2,
            "margin": rewards[chosen].mean() - rewards[rejected].mean(),
            "chosen_log_prob": -values[chosen].mean(),
            "rejected_log_prob": -values[rejected].mean(),
        }
        if self.needs_reference:
            found["reference_chosen_log_prob"] = -reference[chosen].mean()
        return {name: finite(float(value)) for name, value in found.items()}

    def remarks(self, metrics: Mapping[str, Any]) -> list[str]:
        now = metrics.get("chosen_log_prob")
        then = metrics.get("chosen_log_prob_before", metrics.get("reference_chosen_log_prob"))
        if now is None or then is None or now >= then * (1 + _NOTABLE_FALL):
            return []
        return [
            f"The chosen answers grew less likely: their log-probability fell from {then:.1f} to {now:.1f}. Read some "
            "answers. If they got worse, lower --learning-rate, train on the chosen answers first, or use --loss orpo."
        ]

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [_answer_length]

    def miss(self, reference: Any, fields: Fields) -> float:
        return 0  # a row says which answer is better, not which is right


def _answer_length(predictions: Values, references: Values) -> Metrics:
    return {"answer_characters": fmean(map(len, predictions))}
