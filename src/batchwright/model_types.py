"""The types of a model and a tokenizer. Import this for annotations only, since it imports transformers and PEFT."""

from pathlib import Path
from typing import TypeAlias

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

Model: TypeAlias = PreTrainedModel | PeftModel
"""A loaded model, with or without an adapter."""
ModelOrName: TypeAlias = Model | str | Path
TokenizerOrName: TypeAlias = PreTrainedTokenizerBase | str | Path
