"""Which objective and which encoder a task gets on each family of model. A new task is entered here."""

from collections.abc import Callable

from batchwright.errors import BatchwrightError
from batchwright.example import Objective
from batchwright.model_info import Family, ModelInfo
from batchwright.options.data import TaskName
from batchwright.tasks.base import Task, TaskSettings
from batchwright.tasks.causal import CausalTask
from batchwright.tasks.seq2seq import Seq2SeqTask
from batchwright.tasks.sequence import SequenceTask
from batchwright.tasks.tag import TagTask
from batchwright.tasks.text import CausalTextTask, MaskedTextTask

_Entry = tuple[Objective, Callable[[ModelInfo, TaskSettings], Task]]
_ANY: tuple[Family, ...] = ("causal", "seq2seq", "encoder")

_TASKS: dict[TaskName, dict[Family, _Entry]] = {
    "generate": {"causal": ("causal", CausalTask), "seq2seq": ("seq2seq", Seq2SeqTask)},
    "text": {"causal": ("causal", CausalTextTask), "encoder": ("masked", MaskedTextTask)},
    "classify": dict.fromkeys(_ANY, ("classify", SequenceTask)),
    "multilabel": dict.fromkeys(_ANY, ("multilabel", SequenceTask)),
    "regress": dict.fromkeys(_ANY, ("regress", SequenceTask)),
    "tag": dict.fromkeys(_ANY, ("tag", TagTask)),
}
_KINDS = {
    "causal": "a causal model (such as Llama)",
    "seq2seq": "a seq2seq model (such as T5)",
    "encoder": "an encoder (such as BERT)",
}


def objective_of(name: TaskName, info: ModelInfo) -> Objective:
    return _entry(name, info)[0]


def build_task(name: TaskName, info: ModelInfo, settings: TaskSettings, *, conversational: bool = False) -> Task:
    _, build = _entry(name, info)
    if conversational:
        from batchwright.tasks.chat.task import ChatTask

        return ChatTask(info, settings)
    return build(info, settings)


def _entry(name: TaskName, info: ModelInfo) -> _Entry:
    if info.family not in _TASKS[name]:
        suitable = " or ".join(_KINDS[family] for family in _TASKS[name])
        others = ", ".join(other for other, families in _TASKS.items() if info.family in families)
        raise BatchwrightError(
            f"The task is {name!r}, which {info.name} cannot learn: it is {_KINDS[info.family]}.",
            f"Choose {suitable}, or set --task to one of: {others}.",
        )
    return _TASKS[name][info.family]
