"""What a PEFT adapter's files say, before any model is loaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from batchwright import shell
from batchwright.errors import BatchwrightError, first_line
from batchwright.model.files.hub_files import damaged_file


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
            raise damaged_file(Path(found), error) from error
        tokens = [token for ids in tokens.values() for token in ids] if isinstance(tokens, dict) else tokens
        return cls(
            base,
            stored.get("r"),
            stored.get("task_type"),
            stored.get("revision"),
            max(tokens, default=-1),
            bool(stored.get("use_dora")),
        )


def adapter_shapes(adapter: str, revision: str | None = None) -> dict[str, tuple[int, ...]]:
    """Of its tensors, by name."""
    import peft

    try:
        weights = peft.load_peft_weights(adapter, device="cpu", revision=revision)
        return {name: tuple(tensor.shape) for name, tensor in weights.items()}
    except Exception as error:  # safetensors, pickle and the hub each raise their own kinds
        raise BatchwrightError(
            f"Cannot read the weights of the adapter {adapter}: {first_line(error)}",
            "Check that its adapter_model.safetensors is there and whole. Copy or download it again.",
        ) from error


def merge_command(adapter: str) -> str:
    return shell.command(["batchwright", "export", shell.path_word(adapter), "--output-dir", "merged"])
