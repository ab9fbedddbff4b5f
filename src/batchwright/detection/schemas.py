"""All schemas in their order: each task's own, and those here, in which the target's values choose the task."""

from dataclasses import replace

from batchwright.data import detection, names
from batchwright.data.schemas import CONTEXT, IN_CONTEXT, TARGET, TEXT, TWO_INPUTS, Role, Schema
from batchwright.data.target_kind import TargetKind
from batchwright.detection import choices
from batchwright.tasks import all_tasks

_LABEL = (TargetKind.CLASS, TargetKind.CLASSES, TargetKind.NUMBER)
_TWIN = Role((), otherwise=detection.twin)

_SHARED = (
    Schema(
        name="multiple choice",
        order=80,
        learns=(TargetKind.ANSWER, TargetKind.CLASS, TargetKind.CLASSES),
        roles={
            "input": Role(("question", "stem", "ctx", "goal", *names.INPUTS, "context"), any_values=True),
            "target": Role((*names.RIGHT_CHOICES, *names.ANSWERS), any_values=True, absent_in_prediction=True),
            "choices": Role(names.CHOICES, (), choices.choice_columns, any_values=True, shape=choices.marked_list),
            "context": replace(CONTEXT, names=(*names.CONTEXTS, "article", "story", "premise")),
        },
        templates=("{context}\n\n{input}\n{choices}\nAnswer: ",),
        by_target=lambda rows: not rows.can_write,
    ),
    Schema(
        name="prompt and answer",
        order=130,
        learns=(TargetKind.ANSWER,),
        roles={"target": TARGET, "input": TEXT, "context": CONTEXT},
        templates=IN_CONTEXT,
        by_target=lambda _: True,
    ),
    Schema(
        name="sentence pair and label",
        order=150,
        learns=_LABEL,
        roles={"target": TARGET, "input": _TWIN, "second": _TWIN},
        templates=TWO_INPUTS,
        by_target=lambda _: True,
    ),
    Schema(
        name="text and label",
        order=160,
        learns=_LABEL,
        roles={"target": TARGET, "input": TEXT},
        by_target=lambda _: True,
    ),
)


def all_schemas() -> list[Schema]:
    own = (schema for task in all_tasks() for schema in task.schemas)
    return sorted([*_SHARED, *own], key=lambda schema: schema.order)
