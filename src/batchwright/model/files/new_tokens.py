"""Give a tokenizer new tokens, and a model the rows for them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from batchwright.errors import BatchwrightError
from batchwright.model.anatomy import without_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from batchwright.model_types import Model

AddedTokens = Mapping[int, Sequence[int]]
"""Each token's id, with the ids whose mean its rows start from. With none, they start from the mean of all."""


def with_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], rows: int | None
) -> tuple[object, AddedTokens]:
    """A copy that reads each text as one token. `rows` is the number of the model's embeddings."""
    if any(not token.strip() for token in tokens):
        raise BatchwrightError("--add-tokens has a token that is empty or only white space.", "Give it in quotes.")
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens}
    known = tokenizer.get_vocab()
    grown = copy.deepcopy(tokenizer)
    add_to_tokenizer(grown, tokens)

    def learned(ids: Sequence[int]) -> list[int]:
        return [each for each in ids if each != tokenizer.unk_token_id and (rows is None or each < rows)]

    return grown, {
        grown.convert_tokens_to_ids(token): learned([known[token]] if token in known else ids)
        for token, ids in pieces.items()
    }


def add_to_tokenizer(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> None:
    """They are not special, so decoding keeps them. A word that is one token already must not split longer words."""
    from tokenizers import AddedToken

    new = [token for token in tokens if tokenizer.tokenize(token) != [token]]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in new])


def add_rows(model: Model, tokens: AddedTokens) -> None:
    """A new token starts out meaning what its pieces meant, and no seed has a say in that."""
    if not tokens:
        return
    before = len(model.get_input_embeddings().weight)
    _resize(model, max(before, max(tokens) + 1))
    starts = dict.fromkeys(range(before, max(tokens) + 1), ()) | dict(tokens)
    for tensor in _by_token(model):
        mean = tensor[:before].mean(0, dtype=torch.float32)
        for token, pieces in starts.items():
            # An adapter holds no biases, so a new one must not depend on the pieces.
            keeps = tensor.ndim > 1 or list(pieces) == [token]
            tensor[token] = tensor[list(pieces)].mean(0, dtype=torch.float32) if pieces and keeps else mean


@contextmanager
def rows_restored(model: Model, tokens: AddedTokens) -> Iterator[None]:
    """For a loaded model that a run must leave as it came."""
    size = len(model.get_input_embeddings().weight)
    spare = [token for token in tokens if token < size]
    kept = [tensor[spare].clone() for tensor in _by_token(model)]
    try:
        yield
    finally:
        _resize(model, size)
        for tensor, rows in zip(_by_token(model), kept, strict=True):
            tensor[spare] = rows.to(tensor)


def _resize(model: Model, size: int) -> None:
    if size != len(model.get_input_embeddings().weight):
        embedding = model.get_input_embeddings()
        # transformers resizes the parameter in place, while any graph that the caller still holds pins its old shape.
        embedding.weight = torch.nn.Parameter(embedding.weight.data, embedding.weight.requires_grad)
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)


def _by_token(model: Model) -> list[torch.Tensor]:
    """The embeddings, the projection and its bias, each once."""
    plain = without_adapter(model)
    projection = plain.get_output_embeddings()
    found = [plain.get_input_embeddings().weight, *(getattr(projection, name, None) for name in ("weight", "bias"))]
    return [parameter.data for parameter in dict.fromkeys(found) if parameter is not None]
