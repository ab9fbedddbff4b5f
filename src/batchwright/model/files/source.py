"""Where a model comes from, and all that is known of it before its weights are read."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import ImageProcessingMixin, ProcessorMixin

from batchwright.errors import BatchwrightError
from batchwright.family import Family
from batchwright.model import upstream
from batchwright.model.anatomy import family_of, position_limit, without_adapter
from batchwright.model.files.adapter import Adapter, adapter_shapes, merge_command
from batchwright.model.files.hub_files import commit_of, damaged_file, pinned_commit, unless_absent
from batchwright.model.files.modality import ChatImages, Modality, modality_class, parsed_settings
from batchwright.model.files.new_tokens import AddedTokens, with_tokens
from batchwright.model.files.opening import load_config, load_tokenizer, tokenizer_home
from batchwright.model.files.rope import with_scaled_rope
from batchwright.model.files.tokenizer import follow_its_file, wordless_tokenizer
from batchwright.model.multimodal import file_of, is_multimodal, media_family, processor_template
from batchwright.options import DataOptions, flag
from batchwright.run.folder import RunFolder
from batchwright.run.record import RunRecord
from batchwright.run_files import RECORD
from batchwright.writing import expand_home

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from batchwright.model_types import ModelOrName, TokenizerOrName

# Relative positions set no hard limit, but T5's quality and cost past this length are poor.
_RELATIVE_SOURCE_LIMIT = 1024
_FOR_TEXT = ["system", "as_chat", "max_length", "add_tokens", "rope_scaling", "teacher"]
_REMEMBERED_RUN = "_batchwright_run"


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A hub name, a folder (an adapter's or a run's too), or a model that is loaded already."""

    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    loaded: Any = None
    """The caller's own model, which is used in place."""
    revision: str | None = None
    """The commit of a hub model, where the user chose one."""
    added_tokens: AddedTokens = field(default_factory=dict)
    """In the tokenizer already. Loading gives the model their rows."""
    rope_scaling: float | None = None
    """In the config already, though not in the one that is stored."""
    processor: Any = None
    """The caller's own, for images or sound."""
    image_settings: Mapping[str, object] = field(default_factory=dict)
    trust_remote_code: bool = False
    follows_tokenizer_file: bool = True
    notices: tuple[str, ...] = ()

    @classmethod
    def open(
        cls,
        model: ModelOrName,
        tokenizer: TokenizerOrName | None = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        follow_tokenizer_file: bool = True,
    ) -> ModelSource:
        """`tokenizer` is a name, a loaded one or a processor. Left out, it is the one saved with the model."""
        processor = tokenizer if isinstance(tokenizer, ProcessorMixin | ImageProcessingMixin) else None
        tokenizer = tokenizer if processor is None else getattr(processor, "tokenizer", None)
        model = expand_home(model) if isinstance(model, str | Path) else model
        revision = revision and pinned_commit(model, revision)
        own_revision = revision if tokenizer is None else None
        if isinstance(model, str | Path):
            whole = RunFolder(Path(model)).model_path()
            name = str(model if whole == Path(model) else whole)
            loaded = None
            config = load_config(name, revision, trust_remote_code)
            tokenizer = tokenizer_home(name) if tokenizer is None else tokenizer
        elif not hasattr(model, "config"):
            raise BatchwrightError(
                f"The model is a {type(model).__name__}.", "Pass a hub name, a folder or a loaded model."
            )
        elif tokenizer is None and media_family(model.config) is not Family.IMAGE:
            raise BatchwrightError("A loaded model comes without its tokenizer.", "Pass tokenizer= as well.")
        else:
            name = model.config.name_or_path or type(model).__name__
            loaded = model
            config = model.config
        notices: tuple[str, ...] = ()
        if media_family(config) is Family.IMAGE:
            tokenizer = wordless_tokenizer()
        elif isinstance(tokenizer, str | Path):
            home = expand_home(tokenizer)
            opened = automatic = load_tokenizer(home, own_revision, trust_remote_code)
            if follow_tokenizer_file and (opened := follow_its_file(automatic, home, own_revision)) is not automatic:
                notices = (
                    f"AutoTokenizer gives other tokens than the tokenizer.json of {home}, so the file is followed.",
                )
            if not opened.chat_template and is_multimodal(config):
                opened.chat_template = processor_template(home, own_revision)
            tokenizer = opened
        if media_family(config) is None:
            family_of(config)  # refuses a model that is not for text either
        source = cls(
            name=name,
            config=config,
            tokenizer=tokenizer,
            loaded=loaded,
            processor=processor,
            revision=revision,
            trust_remote_code=trust_remote_code,
            follows_tokenizer_file=follow_tokenizer_file,
            notices=notices,
        )
        # An adapter's config is its base's, so only its run's record holds a longer context.
        is_stored_adapter = loaded is None and source.adapter is not None
        return source.with_scaled_rope(source.record.rope_scaling) if is_stored_adapter and source.record else source

    def with_scaled_rope(self, factor: float | None) -> ModelSource:
        if factor is None:
            return self
        if self.loaded is not None:
            raise BatchwrightError("A loaded model's positions cannot be scaled.", "Pass its name or folder instead.")
        return replace(self, config=with_scaled_rope(self.config, factor, self.name), rope_scaling=factor)

    @classmethod
    def as_asked(
        cls, model: ModelOrName, tokenizer: TokenizerOrName, options: DataOptions, *, follow_tokenizer_file: bool = True
    ) -> ModelSource:
        """With the revision, the trust, the context and the new tokens that the options give."""
        source = cls.open(
            model,
            tokenizer,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            follow_tokenizer_file=follow_tokenizer_file,
        )
        source.refuse_options_for_other_inputs(options)
        source = replace(source, image_settings=parsed_settings(options.image_setting))
        source = source.with_scaled_rope(options.rope_scaling)
        if not options.add_tokens:
            return source
        grown, added = with_tokens(source.tokenizer, options.add_tokens, source.vocabulary_size)
        if not source.adapter:
            return replace(source, tokenizer=grown, added_tokens=added)
        if any(list(pieces) != [token] for token, pieces in added.items()):
            raise BatchwrightError(
                f"The adapter {source.name} cannot take in new tokens.",
                f"Merge it first, and train the result: {merge_command(source.name)}",
            )
        return source

    def refuse_options_for_other_inputs(self, options: DataOptions) -> None:
        idle = [] if isinstance(self.modality, ChatImages) else ["image_column", "image_setting"]
        idle += [] if self.modality else ["media_folder"]
        idle += _FOR_TEXT if self.family.media else []
        if given := next((name for name in idle if getattr(options, name)), None):
            reads = {"image": "only images", "sound": "only sound", None: "no images"}[self.family.media]
            raise BatchwrightError(f"{flag(given)} does not apply to {self.name}, which reads {reads}.", "Drop it.")

    def reference_for(self, options: DataOptions) -> ModelSource | None:
        """The model that --reference names, which must read this one's tokens."""
        if options.reference is None:
            return None
        other = ModelSource.as_asked(
            options.reference, None, replace(options, revision=None, rope_scaling=self.rope_scaling)
        )
        if other.family != self.family or other.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise BatchwrightError(
                f"The reference {other.name} has other tokens than {self.name}, so their scores cannot be compared.",
                "Give --reference a causal model with the same tokenizer.",
            )
        return replace(other, tokenizer=self.tokenizer)

    def with_record(self, record: RunRecord) -> ModelSource:
        changed = copy.copy(self)
        vars(changed)["record"] = record
        return changed

    def with_its_own_head(self) -> ModelSource:
        """A loaded model's config names the class that its checkpoint was saved from, which may have another head."""
        if self.loaded is None:
            return self
        config = copy.deepcopy(self.config)
        config.architectures = [type(without_adapter(self.loaded)).__name__]
        return replace(self, config=config)

    @cached_property
    def family(self) -> Family:
        return media_family(self.config) or family_of(self.config)

    @cached_property
    def modality(self) -> Modality | None:
        """None for a model that reads only text."""
        kind = modality_class(self.config)
        if kind is None:
            return None
        return kind(self.config, self.homes, self.processor, self.image_settings, self.trust_remote_code)

    @cached_property
    def hard_limit(self) -> int | None:
        """The most tokens that a sequence can hold; None where positions are relative or absent."""
        return position_limit(self.config)

    @property
    def default_limit(self) -> int | None:
        """The length to cut at when the user gives none."""
        if self.hard_limit is None and self.family == Family.SEQ2SEQ:
            return _RELATIVE_SOURCE_LIMIT
        return self.hard_limit

    @property
    def stored_vocabulary_size(self) -> int | None:
        """The number of embeddings that its config gives. An adapter's config is its base's."""
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @property
    def vocabulary_size(self) -> int | None:
        """The number of embeddings, once it is loaded."""
        size = self.stored_vocabulary_size
        last = max([*self.added_tokens, self.last_token_of_adapter])
        return None if size is None else max(size, last + 1)

    @cached_property
    def last_token_of_adapter(self) -> int:
        """The highest id whose row an adapter holds, alone or in a whole embedding; -1 for none."""
        if not self.adapter:
            return -1
        tokens = len(self.tokenizer)
        if self.loaded is not None or tokens <= max(self.adapter.last_token + 1, self.stored_vocabulary_size or tokens):
            return self.adapter.last_token
        is_whole = any(shape[:1] == (tokens,) for shape in adapter_shapes(self.name, self.revision).values())
        return tokens - 1 if is_whole else self.adapter.last_token

    @property
    def head_labels(self) -> tuple[str, ...]:
        """The names of an existing classifier's labels, by id; empty where the checkpoint has no such head."""
        if not any(name.endswith("Classification") for name in self.config.architectures or ()):
            return ()
        return self.config_labels

    @property
    def config_labels(self) -> tuple[str, ...]:
        """By id. Every config has some, with or without a head."""
        return tuple(str(label) for _, label in sorted(self.config.id2label.items()))

    def json_file(self, path: str) -> object:
        """None only where the model is known to lack that file."""
        for home, revision in self.homes.items():
            if found := file_of(home, path, revision) or unless_absent(home, path, revision):
                try:
                    return json.loads(Path(found).read_bytes())
                except ValueError as error:
                    raise damaged_file(Path(found), error) from error
        return None

    @cached_property
    def adapter(self) -> Adapter | None:
        if self.loaded is None:
            return Adapter.at(self.name, self.revision)
        if without_adapter(self.loaded) is self.loaded:
            return None
        config = self.loaded.active_peft_config
        rank = getattr(config, "r", None)
        is_dora = getattr(config, "use_dora", False)
        return Adapter(config.base_model_name_or_path, rank, config.task_type, config.revision, is_dora=is_dora)

    @property
    def homes(self) -> dict[str, str | None]:
        """The folders or repositories that hold its files, with their revisions: an adapter's, then its base's."""
        own = self.name if self.loaded is None else self.config.name_or_path
        base = {self.adapter.base: self.adapter.base_revision} if self.adapter else {}
        return {name: revision for name, revision in ({own: self.revision} | base).items() if name}

    def lies_in(self, folder: Path) -> bool:
        """Whether its files are in that folder. A loaded model's are where it was loaded from."""
        return Path(self.name).is_dir() and Path(self.name).resolve() == folder.resolve()

    @cached_property
    def record(self) -> RunRecord | None:
        """The run that made the model: from its folder or repository, or noted on a model that was trained in place."""
        if self.loaded is not None and (remembered := getattr(self.loaded, _REMEMBERED_RUN, None)):
            return RunRecord.from_json(remembered)
        if self.loaded is not None or Path(self.name).is_dir():
            return RunFolder(Path(self.name)).record()
        found = upstream.optional_hub_file(self.name, RECORD, self.revision)
        return None if found is None else RunFolder(Path(found).parent).record()

    def remember(self, record: RunRecord) -> None:
        """As plain values, so that the loaded model can still be copied, and unpickled without this package."""
        setattr(self.loaded, _REMEMBERED_RUN, record.to_json())

    def commit(self) -> str | None:
        """Which version of a hub model it is. None for a folder."""
        name = self.name if self.loaded is None else self.config.name_or_path
        return self.revision or commit_of(name, None)
