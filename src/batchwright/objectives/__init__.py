"""What a run can learn. A new objective is a subclass of `Objective`, entered in `OBJECTIVES`.

Nothing outside this package asks for an objective by name. It imports torch and NumPy where it uses them, since
`batchwright --help` reads the list of tasks.
"""

from batchwright.errors import BatchwrightError
from batchwright.objectives.base import Family, Objective, TargetKind
from batchwright.objectives.embed import Embed
from batchwright.objectives.extract import Extract
from batchwright.objectives.language import Causal, Masked, Seq2Seq
from batchwright.objectives.prefer import Prefer
from batchwright.objectives.sequence import Classify, Multilabel, Regress
from batchwright.objectives.tag import Tag

OBJECTIVES: dict[str, Objective] = {
    objective.name: objective
    for objective in (
        Seq2Seq(),
        Causal(),
        Masked(),
        Classify(),
        Multilabel(),
        Regress(),
        Tag(),
        Prefer(),
        Embed(),
        Extract(),
    )
}
"""Where several fit some rows or a checkpoint, detection takes the first."""

_FAMILY_NAMES = {
    Family.CAUSAL: "a causal model (such as Llama)",
    Family.SEQ2SEQ: "a seq2seq model (such as T5)",
    Family.ENCODER: "an encoder (such as BERT)",
}


def tasks() -> dict[str, TargetKind]:
    """The values of --task, each with what its rows give the model to learn."""
    return {task: kind for objective in OBJECTIVES.values() for task, kind in objective.tasks.items()}


def usual_task(kind: TargetKind) -> str:
    return next(task for task, own in tasks().items() if own is kind)


def ranking_task() -> str:
    """For answers that are ranked or judged, and not just given."""
    return Prefer.name


def objective_for(task: str, family: Family, model_name: str) -> Objective:
    able = {each: o for o in OBJECTIVES.values() if task in o.tasks for each in o.families}
    if family not in able:
        suitable = " or ".join(_FAMILY_NAMES[each] for each in Family if each in able)
        others = dict.fromkeys(other for o in OBJECTIVES.values() if family in o.families for other in o.tasks)
        raise BatchwrightError(
            f"The task is {task!r}, which {model_name} cannot learn: it is {_FAMILY_NAMES[family]}.",
            f"Choose {suitable}, or set --task to one of: {', '.join(others)}.",
        )
    return able[family]


def language_objective(family: Family) -> Objective:
    """The one that models of this family are pretrained with."""
    return next(o for o in OBJECTIVES.values() if o.over_vocabulary and family in o.families)
