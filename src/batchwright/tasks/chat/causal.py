"""Conversations for a causal model: the assistant's turns are learned in place, after their own prompts."""

from collections.abc import Sequence
from dataclasses import replace

from batchwright.data.records import Conversation, Turn
from batchwright.model_info import ModelInfo
from batchwright.tasks.answers import prompt_limit
from batchwright.tasks.base import Encoded, TaskSettings, Unknown
from batchwright.tasks.chat.assembly import Chain, assemble
from batchwright.tasks.chat.fitting import A_SENTENCE, MOST_FOR_A_PROMPT, Fitted, Fitter, no_room
from batchwright.tasks.chat.replies import END_THINK, THINK, Replies
from batchwright.tasks.chat.scripts import Script, Scripts
from batchwright.tasks.chat.template import ANSWER, FOLLOW_UP, QUESTION, Refusal, Template
from batchwright.tasks.codec import Codec


class CausalChats:
    def __init__(self, info: ModelInfo, settings: TaskSettings, template: Template) -> None:
        self._info, self._settings = info, settings
        self._codec = Codec(info.tokenizer)
        self._replies = Replies(template, info.tokenizer)
        self._scripts = Scripts(self._replies)
        self.marks = self._replies.marks
        self.fitter = Fitter(template, self.marks, self._codec, settings.max_length)
        endings = (self._replies.text_ending, self._replies.call_ending)
        self.stop_token_ids = tuple(dict.fromkeys(info.tokenizer.convert_tokens_to_ids(end.token) for end in endings))
        self.notices = self._notices()

    def encode(self, conversations: Sequence[Conversation]) -> list[Encoded | Refusal]:
        scripts = [self._script(conversation) for conversation in conversations]
        tokens = self._tokens([script for script in scripts if isinstance(script, Script)])
        suspect = {unit for unit, ids in tokens.items() if self._codec.unknown("input", unit, ids)}
        results: list[Encoded | Refusal] = []
        for conversation, script in zip(conversations, scripts, strict=True):
            if isinstance(script, Refusal):
                results.append(script)
                continue
            try:
                chains = assemble(script, tokens, self._codec, self._settings.max_target_length)
                chains = [part for chain in chains for part in self._fitted(chain, conversation)]
            except Refusal as refusal:
                results.append(refusal)
                continue
            cuts = [replace(cut, example=number) for number, chain in enumerate(chains) for cut in chain.cuts]
            lost = self._unknown(script, tokens) if not suspect.isdisjoint(script.units) else []
            results.append(Encoded([chain.example() for chain in chains], cuts, lost, script.warnings))
        return results

    def prompt_limit(self, length: int, limit: int) -> int:
        return prompt_limit(length, limit, self._settings, self._info.hard_limit)

    def _script(self, conversation: Conversation) -> Script | Refusal:
        try:
            return self._scripts.of(conversation)
        except Refusal as refusal:
            return refusal

    def _tokens(self, scripts: Sequence[Script]) -> dict[str, list[int]]:
        units = list({unit: None for script in scripts for unit in script.units})
        return dict(zip(units, self._codec.ids(units), strict=True))

    def _fitted(self, chain: Chain, conversation: Conversation) -> list[Chain]:
        limit = self._settings.max_length
        if limit is None or len(chain.ids) <= limit:
            return [chain]
        *earlier, last = (
            Turn(turn.message, index in chain.turns)
            for index, turn in enumerate(conversation.turns[: chain.turns[-1] + 1])
        )
        history = replace(conversation, turns=tuple(earlier))
        prompt = self._prompt_beside(history, len(chain.ids) - chain.last_reply, limit)
        script = self._scripts.of(replace(conversation, turns=(*prompt.conversation.turns, last)))
        chains = assemble(script, self._tokens([script]), self._codec, self._settings.max_target_length, limit)
        if (longest := max(len(part.ids) for part in chains)) > limit:
            raise no_room(limit, longest)
        chains[-1].cuts[:0] = prompt.cuts
        return chains

    def _prompt_beside(self, history: Conversation, reply_length: int, limit: int) -> Fitted:
        """The reply has first claim on the room. One that cannot stay whole gains nothing from starving its prompt."""
        prompt = self.fitter.within(history, limit - reply_length)
        if len(prompt.ids) + reply_length <= limit:
            return prompt
        prompt = self.fitter.within(history, limit // 2, least=A_SENTENCE)
        if len(prompt.ids) > (most := int(MOST_FOR_A_PROMPT * limit)):
            prompt = self.fitter.within(history, most)
        if len(prompt.ids) >= limit:
            raise no_room(limit, len(prompt.ids))
        return prompt

    def _unknown(self, script: Script, tokens: dict[str, list[int]]) -> list[Unknown]:
        answers = {unit for exchange in script.exchanges for unit in exchange.answered}
        return [
            found
            for number, unit in enumerate(script.units)
            for found in self._codec.unknown("answer" if number in answers else "input", unit, tokens[unit])
        ]

    def _notices(self) -> list[str]:
        ending, notices = self._replies.text_ending, []
        if ending.borrowed:
            notices.append(
                f"The chat template ends an assistant's turn with no special token of this tokenizer, so "
                f"{ending.token} is learned after each turn, and each turn is an example of its own."
            )
        elif self._rewrites_history():
            notices.append(
                "The chat template writes an earlier turn differently from a last one, so each assistant's turn is an "
                "example of its own. A conversation's examples stay in one step."
            )
        if self._replies.opens_reasoning and not self._replies.needs_inline_reasoning:
            notices.append(
                f"The chat template's prompt opens {THINK}. A turn without reasoning learns to close it at once, "
                f"with {END_THINK}."
            )
        return notices

    def _rewrites_history(self) -> bool:
        answer = ANSWER | {"content": END_THINK + ANSWER["content"]} if self._replies.needs_inline_reasoning else ANSWER
        reply = self._replies.reply([QUESTION], answer, None)
        following = self._replies.template.render([QUESTION, answer, FOLLOW_UP], prompt=True)
        return not following.startswith(reply.prompt + reply.text)
