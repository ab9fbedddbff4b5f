"""A tag for each word, carried by the word's first token.

Words are encoded one by one, each as it would be after a space. That is what transformers does with
`is_split_into_words=True` and `add_prefix_space=True`, and it needs no offsets.
"""

from collections.abc import Sequence
from itertools import accumulate

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.example import IGNORE, Example
from batchwright.model_info import ModelInfo
from batchwright.tasks.base import Cut, Encoded, Prompt, Task, TaskSettings
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame
from batchwright.tasks.inputs import no_room
from batchwright.tasks.labels import LabelIds

_WORD_LOST = "A word holds nothing that the tokenizer keeps, so its tag is not learned."


class TagTask(Task):
    def __init__(self, info: ModelInfo, settings: TaskSettings) -> None:
        self.settings = settings
        self._codec = Codec(info.tokenizer)
        self._frame = Frame.around_text(self._codec)
        self._label_ids = LabelIds(settings.labels)
        special = len(self._frame.head) + len(self._frame.tail)
        self._room = None if settings.max_length is None else settings.max_length - special
        if settings.max_length is not None and settings.max_length <= special:
            raise no_room(settings.max_length, special)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        return [self._example(record, words) for record, words in zip(records, self._words(records), strict=True)]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        return [self._prompt(record, words) for record, words in zip(records, self._words(records), strict=True)]

    def _words(self, records: Sequence[Record]) -> list[list[list[int]]]:
        """For each record, the ids of each word."""
        distinct = list({word for record in records for word in record.words or ()})
        ids = dict(zip(distinct, self._codec.continuation_ids([" " + word for word in distinct]), strict=True))
        return [[ids[word] for word in record.words or ()] for record in records]

    def _prompt(self, record: Record, words: list[list[int]]) -> Prompt | BadRow:
        starts = [0, *accumulate(map(len, words))]
        if not starts[-1]:
            return BadRow(record.place, "the words hold no text that the tokenizer keeps", "Fill them in.")
        room = self._room or starts[-1]
        # Whole words only, unless the first one alone is too long.
        end = max(start for start in starts if start <= room) or room
        body = [token for word in words for token in word][:end]
        head, cuts = self._frame.head, []
        if end < starts[-1]:
            lost = [word for word, stop in zip(record.words or (), starts[1:], strict=True) if stop > end]
            cuts.append(Cut("input", " " + " ".join(lost), starts[-1] - end, len(head) + end))
        firsts = [
            len(head) + start if word and start < end else None for word, start in zip(words, starts, strict=False)
        ]
        return Prompt(head + body + self._frame.tail, word_starts=firsts, cuts=cuts)

    def _example(self, record: Record, words: list[list[int]]) -> Encoded | BadRow:
        prompt = self._prompt(record, words)
        if isinstance(prompt, BadRow):
            return prompt
        tags = self._label_ids.of(record)
        if isinstance(tags, BadRow):
            return tags
        labels = [IGNORE] * len(prompt.input_ids)
        for start, tag in zip(prompt.word_starts or (), tags, strict=True):
            if start is not None:
                labels[start] = tag
        unknown = self._codec.unknown("input", " ".join(record.words or ()), prompt.input_ids)
        return Encoded([Example(prompt.input_ids, labels)], prompt.cuts, unknown, [] if all(words) else [_WORD_LOST])
