"""A conversation with a model that stays loaded, and with the model that it was trained from."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from batchwright.data import conversations, media_cells
from batchwright.data.records import Record, Turn
from batchwright.data.rows import BadRow
from batchwright.data.values import BadValue
from batchwright.dataset.media_binding import NO_IMAGES
from batchwright.encoding.chat.template import Tools
from batchwright.encoding.tool_calls import calls_in
from batchwright.errors import BatchwrightError
from batchwright.example import Media
from batchwright.inference.bound_rows import BoundRows, bind_texts, text_fields
from batchwright.inference.predictor import Prediction, Predictor, no_trained_head
from batchwright.inference.sampling import GREEDY, Sampling
from batchwright.model.files.lineage import began_with
from batchwright.model.files.modality import ChatImages
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions, InferenceOptions, SamplingOptions
from batchwright.reports.terminal import notices_once
from batchwright.tasks import saved_task
from batchwright.writing import expand_home

_USUAL_SAMPLING = SamplingOptions(temperature=0.7, top_p=0.9)


@dataclass
class Speaker:
    """One model, with the history in which its own answers stand."""

    name: str
    predictor: Predictor
    as_itself: Callable[[], AbstractContextManager[object]] = nullcontext
    history: tuple[Turn, ...] = ()

    def answer(self, record: Record, on_text: Callable[[str], None]) -> Prediction:
        """`record` is a conversation of its own, whose last turn goes on from the history."""
        if record.conversation and self.history:
            turns = (*self.history, record.conversation.turns[-1])
            record = replace(record, conversation=replace(record.conversation, turns=turns))
        self.predictor.forget_findings()
        with self.as_itself():
            result = self.predictor.stream(record, on_text)
        if isinstance(result, BadRow):
            raise _unusable(result)
        if record.conversation:
            self.history = (*record.conversation.turns, conversations.turn("assistant", result.value))
        return result


class Dialogue:
    def __init__(
        self,
        source: ModelSource,
        options: DataOptions,
        speed: InferenceOptions,
        sampling: SamplingOptions,
        *,
        with_base: bool,
        tools: Tools = None,
    ) -> None:
        """Reads the weights."""
        self._source = source
        self._tools = tools
        self._images: list[str] = []
        self._say_once = notices_once()
        self.fields = text_fields(source, options)
        writes = saved_task(source) is None
        is_chat_model = source.record is None and options.task is None and writes and source.tokenizer.chat_template
        self._options = replace(options, as_chat=True) if is_chat_model else options
        bound = bind_texts(source, self.fields, self._options, self._notify)
        self.keeps_history = bound.recipe.columns.conversational
        if tools and not self.keeps_history:
            raise BatchwrightError(f"--tools is for a chat model, and {source.name} is none.", "Drop it.")
        base = _base_of(source) if with_base else None
        chosen = _sampling(bound, sampling)
        tuned = bound.predictor(speed, chosen)
        if tuned.has_new_head:
            raise no_trained_head(source)
        self.speakers = [Speaker("tuned", tuned)]
        if base is None:
            return
        if not bound.task.head.over_vocabulary or not (source.adapter and source.adapter.base == base.name):
            predictor = replace(bound, source=base).predictor(speed, chosen)
            if predictor.has_new_head:
                raise BatchwrightError(no_trained_head(base).cause, "Leave out --compare.")
            self.speakers.append(Speaker("base", predictor))
        else:  # so that only one model is in memory
            self.speakers.append(Speaker("base", tuned, tuned.model.disable_adapter))

    def _notify(self, notice: str) -> None:
        if notice != NO_IMAGES:  # any line may bring one, and earlier ones stay in the history
            self._say_once(notice)

    def attach(self, path: str) -> None:
        """The image goes with the next line."""
        modality = self._source.modality
        if not (isinstance(modality, ChatImages) and self.keeps_history):
            raise BatchwrightError(f"{self._source.name} takes no image with a line.", "Type the line by itself.")
        try:
            paths = media_cells.paths_in(expand_home(path.strip().strip("'\"")), Path(self._options.media_folder or ""))
        except BadValue as bad:
            raise BatchwrightError(f"Cannot show that: {bad.problem}.", bad.cure) from None
        for whole in paths:
            modality.text(Media("image", whole))  # refuses a file that is none
        self._images += paths

    def tool_result(self, text: str) -> Record:
        """Give what a tool returned as the conversation's next turn."""
        if not (self.keeps_history and self.speakers[0].history):
            raise BatchwrightError("No tool has been called yet.", "Ask something first.")
        record = self.record("result")
        assert record.conversation is not None
        calls = calls_in(self.speakers[0].history[-1].message["content"])
        named = {"name": calls[0]["name"]} if calls else {}
        turn = Turn({"role": "tool", "content": text, **named}, learned=False)
        return replace(record, conversation=replace(record.conversation, turns=(turn,)))

    def record(self, line: str) -> Record:
        """The line in the run's own template, with its system prompt. Tabs part the fields of one input."""
        texts = line.split("\t") if self.fields[1:] else [line]
        if len(texts) != len(self.fields):
            raise BatchwrightError(
                f"The input has the fields {', '.join(self.fields)}, and the line has {len(texts)}.",
                "Write them in that order, with a tab between.",
            )
        images = self._images
        self._images = []
        _, record = next(iter(bind_texts(self._source, texts, self._options, self._notify, images)))
        if isinstance(record, BadRow):
            raise _unusable(record)
        if self._tools and record.conversation:
            return replace(record, conversation=replace(record.conversation, tools=self._tools))
        return record

    def forget(self) -> None:
        self._images = []
        for speaker in self.speakers:
            speaker.history = ()


def read_tools_file(path: str) -> Tools:
    try:
        return conversations.read_tools(json.loads(Path(expand_home(path)).read_bytes()))
    except (OSError, ValueError, BadValue) as error:
        reason = error.problem if isinstance(error, BadValue) else getattr(error, "strerror", None) or error
        raise BatchwrightError(
            f"Cannot read the tools in {path}: {reason}.", "Give a JSON file with a list of them."
        ) from error


def _unusable(row: BadRow) -> BatchwrightError:
    return BatchwrightError(f"Cannot answer: {row.problem}.", row.cure)


def _sampling(bound: BoundRows, asked: SamplingOptions) -> Sampling:
    """A conversation is sampled unless the user says otherwise. Any other task has a right answer."""
    if asked != SamplingOptions():
        return Sampling.of(asked, bound.options.seed)
    return Sampling.of(_USUAL_SAMPLING, bound.options.seed) if bound.recipe.columns.conversational else GREEDY


def _base_of(source: ModelSource) -> ModelSource:
    cure = "Leave out --compare."
    try:
        base = began_with(source)
    except BatchwrightError as error:
        raise BatchwrightError(error.cause, cure) from error
    if base is None:
        raise BatchwrightError(f"{source.name} does not say which model it was trained from.", cure)
    return base
