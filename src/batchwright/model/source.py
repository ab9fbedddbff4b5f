"""Where a model comes from, and all that is known of it before its weights are read."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from batchwright.errors import BatchwrightError
from batchwright.family import Family
from batchwright.heads import Head
from batchwright.model import upstream
from batchwright.model.anatomy import family_of, position_limit, without_adapter
from batchwright.model.fingerprint import folder_fingerprint, is_fingerprint_of
from batchwright.model.loading import Loaded, adapter_tensor_names, adopt, merge_command, read_weights
from batchwright.model.multimodal import config_that_names, file_of, is_multimodal, processor_template
from batchwright.model.new_tokens import AddedTokens, add_rows, with_tokens
from batchwright.model.quantization import Quantization, gguf_refusal, keep_four_bit_layout
from batchwright.model.tokenizer import follow_its_file
from batchwright.options import DataOptions
from batchwright.run.folder import RunFolder
from batchwright.run.record import RunRecord
from batchwright.run_files import RECORD
from batchwright.versions import refuse_old
from batchwright.writing import expand_home

# Relative positions set no hard limit, but T5's quality and cost past this length are poor.
_RELATIVE_SOURCE_LIMIT = 1024
_TOKENIZER_FILES = ("*tokenizer*", "*vocab*", "*.model", "*.spm", "*.tiktoken")
_REMEMBERED_RUN = "_batchwright_run"


class NotCachedError(BatchwrightError):
    """The hub cannot be asked whether a model has a file, and the cache does not know."""


@dataclass(frozen=True)
class Adapter:
    """What a PEFT adapter's config says."""

    base: str
    rank: int | None
    peft_task: str | None
    base_revision: str | None = None
    last_token: int = -1
    """The highest id among the tokens whose rows it holds. The base may have no such row."""
    is_dora: bool = False

    @classmethod
    def at(cls, name: str, revision: str | None = None) -> "Adapter | None":
        from transformers.utils import find_adapter_config_file

        if not (found := find_adapter_config_file(name, revision=revision)):
            return None
        try:
            stored = json.loads(Path(found).read_bytes())
            base, tokens = stored["base_model_name_or_path"], stored.get("trainable_token_indices") or []
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(Path(found), error) from error
        tokens = [token for ids in tokens.values() for token in ids] if isinstance(tokens, dict) else tokens
        return cls(
            base,
            stored.get("r"),
            stored.get("task_type"),
            stored.get("revision"),
            max(tokens, default=-1),
            bool(stored.get("use_dora")),
        )


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A hub name, a folder (an adapter's or a run's too), or a model that is loaded already."""

    name: str
    config: Any
    tokenizer: Any
    loaded: Any = None
    """The caller's own model, which is used in place."""
    revision: str | None = None
    """The commit of a hub model, where the user chose one."""
    added_tokens: AddedTokens = field(default_factory=dict)
    """In the tokenizer already. Loading gives the model their rows."""
    trust_remote_code: bool = False
    follows_tokenizer_file: bool = True
    notices: tuple[str, ...] = ()

    @classmethod
    def open(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        follow_tokenizer_file: bool = True,
    ) -> "ModelSource":
        """`tokenizer` is a name or a loaded one. Left out, it is the one saved with the model."""
        model = expand_home(model) if isinstance(model, str | Path) else model
        revision = revision and _commit(model, revision)
        own_revision = revision if tokenizer is None else None
        if isinstance(model, str | Path):
            whole = RunFolder(Path(model)).model_path()
            name = str(model if whole == Path(model) else whole)
            loaded = None
            config = _load_config(name, revision, trust_remote_code)
            tokenizer = _tokenizer_home(name) if tokenizer is None else tokenizer
        elif not hasattr(model, "config"):
            raise BatchwrightError(
                f"The model is a {type(model).__name__}.", "Pass a hub name, a folder or a loaded model."
            )
        elif tokenizer is None:
            raise BatchwrightError("A loaded model comes without its tokenizer.", "Pass tokenizer= as well.")
        else:
            name, loaded, config = model.config.name_or_path or type(model).__name__, model, model.config
        notices: tuple[str, ...] = ()
        if isinstance(tokenizer, str | Path):
            home = expand_home(tokenizer)
            tokenizer = automatic = _load_tokenizer(home, own_revision, trust_remote_code)
            if follow_tokenizer_file and (tokenizer := follow_its_file(automatic, home, own_revision)) is not automatic:
                notices = (
                    f"AutoTokenizer gives other tokens than the tokenizer.json of {home}, so the file is followed.",
                )
            if not tokenizer.chat_template and is_multimodal(config):
                tokenizer.chat_template = processor_template(home, own_revision)
        family_of(config)  # refuses a model that is not for text
        return cls(
            name=name,
            config=config,
            tokenizer=tokenizer,
            loaded=loaded,
            revision=revision,
            trust_remote_code=trust_remote_code,
            follows_tokenizer_file=follow_tokenizer_file,
            notices=notices,
        )

    @classmethod
    def as_asked(
        cls, model: Any, tokenizer: Any, options: DataOptions, *, follow_tokenizer_file: bool = True
    ) -> "ModelSource":
        """With the revision, the trust and the new tokens that the options give."""
        source = cls.open(
            model,
            tokenizer,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            follow_tokenizer_file=follow_tokenizer_file,
        )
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

    def reference_for(self, options: DataOptions) -> "ModelSource | None":
        """The model that --reference names, which must read this one's tokens."""
        if options.reference is None:
            return None
        other = ModelSource.as_asked(options.reference, None, replace(options, revision=None))
        if other.family != self.family or other.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise BatchwrightError(
                f"The reference {other.name} has other tokens than {self.name}, so their scores cannot be compared.",
                "Give --reference a causal model with the same tokenizer.",
            )
        return replace(other, tokenizer=self.tokenizer)

    def began_with(self) -> "ModelSource | None":
        """The model that its run began with, or that an adapter with no run lies on. None where that is not known."""
        record, trust = self.record, self.trust_remote_code
        if record and record.began_changed:
            raise BatchwrightError(
                f"The run began with a loaded model whose weights are not those of {record.model}.",
                "Save that model with save_pretrained(), and use its folder.",
            )
        if record is None or not record.command:  # an uploaded record keeps only the end of a path
            name, revision = (self.adapter.base, self.adapter.base_revision) if self.adapter else (None, None)
        else:
            name, revision = record.model, record.model_revision or record.model_commit
            is_folder = Path(name).is_dir()
            if is_folder and not record.began_loaded and not is_fingerprint_of(Path(name), record.model_fingerprint):
                raise BatchwrightError(f"{name} no longer holds the model that the run began with.", "Put it back.")
        if name is None:
            return None
        tokens = tuple(record.data_options.get("add_tokens", ())) if record else ()
        start = ModelSource.as_asked(
            name,
            None if tokens else self.tokenizer,
            DataOptions(revision=revision, trust_remote_code=trust, add_tokens=tokens),
        )
        return replace(start, tokenizer=self.tokenizer)

    def with_its_own_head(self) -> "ModelSource":
        """A loaded model's config names the class that its checkpoint was saved from, which may have another head."""
        if self.loaded is None:
            return self
        config = copy.deepcopy(self.config)
        config.architectures = [type(without_adapter(self.loaded)).__name__]
        return replace(self, config=config)

    @cached_property
    def family(self) -> Family:
        return family_of(self.config)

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
        last = max([*self.added_tokens, self.adapter.last_token if self.adapter else -1])
        return None if size is None else max(size, last + 1)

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

    def json_file(self, path: str) -> Any:
        """None only where the model is known to lack that file."""
        for home, revision in self.homes.items():
            if found := file_of(home, path, revision) or _unless_absent(home, path, revision):
                try:
                    return json.loads(Path(found).read_bytes())
                except ValueError as error:
                    raise _damaged(Path(found), error) from error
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
        return self.revision or _commit_of(name, None)

    def base_commit(self) -> str | None:
        """Of the hub model that an adapter trained from here will be opened on."""
        return _commit_of(self.adapter.base, self.adapter.base_revision) if self.adapter else self.commit()

    def fingerprint(self, earlier: str | None = None) -> str:
        """A folder is known by its config and its weights, so it may move; any other model by its name.

        Gives `earlier` if that is a fingerprint of this folder, though an earlier release took it in another way.
        """
        if self.loaded is None and Path(self.name).is_dir():
            folder = Path(self.name)
            return earlier if earlier and is_fingerprint_of(folder, earlier) else folder_fingerprint(folder)
        return hashlib.sha256("@".join(filter(None, [self.name, self.revision])).encode()).hexdigest()

    def base_fingerprint(self) -> str:
        """Of the folder that an adapter trained from here will be opened on; empty for a model on the hub."""
        base = self.adapter.base if self.adapter else self.name
        return folder_fingerprint(Path(base)) if base and Path(base).is_dir() else ""

    def _refuse_another_base(self) -> None:
        if not (self.adapter and (record := self.record) and Path(self.adapter.base).is_dir()):
            return
        expected = record.base_fingerprint
        # The first release kept only the fingerprint of the model that it began with, and none for a loaded one.
        if expected is None and record.model == self.adapter.base and not record.began_loaded:
            expected = record.model_fingerprint
        if expected and not is_fingerprint_of(Path(self.adapter.base), expected):
            raise BatchwrightError(
                f"The adapter {self.name} was trained on other weights, or another config, than {self.adapter.base} "
                "holds now.",
                "Put that model back, or name its new place as base_model_name_or_path in adapter_config.json. To use "
                f'the adapter on this one anyway, set "base_fingerprint" to "" in its {RECORD}.',
            )

    def load(
        self,
        head: Head,
        labels: Sequence[str] = (),
        *,
        dtype: torch.dtype = torch.float32,
        four_bit: bool = False,
        device: torch.device | None = None,
    ) -> Loaded:
        """The model, with the head that the head needs for these labels."""
        if self.adapter:
            refuse_old("peft", "An adapter")
        if self.loaded is None:
            self._refuse_another_base()
            loaded = read_weights(self, head, labels, dtype, four_bit, device)
        elif four_bit and Quantization.of(self.config) is None:
            raise BatchwrightError("4-bit loading needs a name or a folder.", "Pass the model's name instead.")
        else:
            loaded = adopt(self, head, labels, dtype, device)
        add_rows(loaded.model, self.added_tokens)
        keep_four_bit_layout(loaded.model)
        return loaded


def _tokenizer_home(name: str) -> str:
    """Other tools save an adapter without its tokenizer."""
    is_bare = Path(name).is_dir() and not any(Path(name).glob("tokenizer*"))
    return adapter.base if is_bare and (adapter := Adapter.at(name)) else name


def _commit(model: Any, revision: str) -> str:
    """A branch may move, between two files of a model or before a run is resumed."""
    if not isinstance(model, str | Path) or Path(model).is_dir():
        raise BatchwrightError("--revision chooses among the versions of a hub model, and this is none.", "Drop it.")
    if commit := _commit_of(str(model), revision):
        return commit
    raise BatchwrightError(
        f"The hub did not supply the revision {revision!r} of {model}.",
        "Give a branch, a tag or a commit from the model's page. A gated model needs `hf auth login`.",
    )


def _commit_of(model: str | None, revision: str | None) -> str | None:
    if not model or Path(model).is_dir():
        return None
    for name in ("config.json", "adapter_config.json"):
        if found := file_of(model, name, revision):
            return Path(found).parent.name  # the hub's cache names a snapshot by its commit
    return None


def _unless_absent(home: str, path: str, revision: str | None) -> str | None:
    """For a file that transformers did not find. It says the same of a missing file and of a hub that is down."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not (commit := _commit_of(home, revision)) or try_to_load_from_cache(home, path, revision=commit):
        return None
    try:
        return hf_hub_download(home, path, revision=revision)
    except Exception as error:  # the hub's client raises its own kinds and those of its HTTP library
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise NotCachedError(
            f"{home} is only partly cached, and the hub cannot be asked for its {path}, which says how it is used.",
            "Run this once where the hub can be reached, without HF_HUB_OFFLINE. Or give a folder with all its files.",
        ) from error


def _load_config(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    def load(source: str, revision: str | None) -> Any:
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)

    try:
        try:
            return load(name, revision)
        except (OSError, ValueError):
            if not (adapter := Adapter.at(name, revision)):
                raise
    except (OSError, ValueError) as error:
        raise RunFolder(Path(name)).why_no_model() or gguf_refusal(name) or _unloadable("model", name, error) from error
    try:
        config = load(adapter.base, adapter.base_revision)
    except (OSError, ValueError) as error:
        raise _unloadable_base(name, adapter.base, error) from error
    return config_that_names(adapter_tensor_names(name, revision), config) if is_multimodal(config) else config


def _load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    absent = BatchwrightError(f"{name} holds no tokenizer.", "Save one there with tokenizer.save_pretrained().")
    absent = gguf_refusal(name) or absent
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        is_bare = Path(name).is_dir() and not any(any(Path(name).glob(kind)) for kind in _TOKENIZER_FILES)
        raise absent if is_bare else _unloadable("tokenizer of", name, error) from error
    # With no vocabulary file, transformers builds a tokenizer of special tokens alone and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise absent
    return tokenizer


def _unloadable_base(adapter: str, base: str, error: Exception) -> BatchwrightError:
    moved = "Put it back, or give its new place as base_model_name_or_path in the adapter's adapter_config.json."
    is_a_path = PureWindowsPath(base).root or base.startswith("./")  # which reads both kinds of separator
    if is_a_path and not Path(base).exists():
        return BatchwrightError(f"The adapter {adapter} needs its base model, and {base} does not exist.", moved)
    failure = _unloadable("adapter's base model", base, error)
    return BatchwrightError(failure.cause, f"{failure.cure} The name comes from adapter_config.json in {adapter}.")


def _damaged(file: Path, error: Exception) -> BatchwrightError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return BatchwrightError(f"{file} is damaged: {reason}.", "Copy or download it again.")


def _unloadable(what: str, name: str, error: Exception) -> BatchwrightError:
    for file in sorted(
        {*Path(name).glob("*config.json"), *Path(name).glob("*token*.json"), *Path(name).glob("vocab.json")}
    ):
        try:
            json.loads(file.read_bytes())
        except ValueError as damage:
            return _damaged(file, damage)
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        cure = "It comes with Python code of its own. Read that code, then pass --trust-remote-code."
    elif "gated repo" in str(error):
        cure = f"Ask for access at https://huggingface.co/{name}, and then run `hf auth login`."
        return BatchwrightError(f"Cannot load the {what} {name!r}: it is gated, and you have no access yet.", cure)
    elif "sentencepiece" in str(error).lower() or "protobuf" in str(error):
        cure = "Run: pip install sentencepiece protobuf"
    else:
        cure = "Give a hub name (org/model) or a folder that holds config.json. A gated model needs `hf auth login`."
    if isinstance(error, OSError) and not Path(name).exists():
        reason = f"there is no such folder, and the hub did not supply it. {reason}"
    return BatchwrightError(f"Cannot load the {what} {name!r}: {reason}", cure)
