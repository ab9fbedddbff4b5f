"""Learn vectors that lie near each other for a query and the text that answers it.

An example's value is its vector. Each query must pick its own text from all those of the step, by 20 times the cosine.
The model's pooling and prompts come from, and go back to, the files of sentence-transformers.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.objectives.base import (
    Coupled,
    Defaults,
    Family,
    Fields,
    ModelFiles,
    ModelOutput,
    Objective,
    TargetKind,
    added_later,
    positions_of,
)
from batchwright.objectives.metrics import Metrics

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


SIDES = QUERY, POSITIVE, NEGATIVE = "query", "positive", "negative"
_SCALE, _QUERIES_AT_ONCE, _DEPTH = 20, 512, 10
_POOLING_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_MODULES, _SETTINGS, _LENGTH = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"


@dataclass(frozen=True)
class Embed(Coupled, Objective):
    """Labels: the number of the example's side."""

    name = "embed"
    tasks = {"embed": TargetKind.MATCH}
    families = (Family.ENCODER, Family.CAUSAL)
    # The other rows of a step are a query's negatives, so a step is large.
    defaults = Defaults(batch_size=64, rate_at_100m=2e-5, wanted_steps=50, most_epochs=5)
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    usage = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer({model})
result = model.similarity(model.encode_query(['<query>']), model.encode_document(['<text>', '<another>']))"""
    sized_head = has_head = per_token = labels_are_lists = scores_predictions = False
    label_type = "int64"
    mixing_cure = "Their prompts differ. Give their columns the same names, so that --input and --target hold for all."

    pooling: str = "mean"
    normalizes: bool = True
    lowers_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str | None = None
    own_length: int | None = None
    prompts_once: bool = added_later(False)
    """A text that brings a prompt gets no second one, and negatives fill the template of the positives."""

    def as_saved(self, model: ModelFiles) -> Self:
        if (modules := model.json_file(_MODULES)) is None:
            return replace(self, prompts_once=True, pooling="lasttoken" if model.family is Family.CAUSAL else "mean")
        if not (isinstance(modules, list) and modules and all(map(_is_a_module, modules))):
            raise _damaged(model, _MODULES, "it is no list of modules, each with a type and a path")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        pooling = _settings(model, f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
        modes = _pooling_modes(pooling)
        obstacles = [f"a {kind} layer" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
        obstacles += [f"the pooling {' and '.join(modes) or 'none'}"] * (
            len(modes) != 1 or modes[0] not in _POOLING_FLAGS
        )
        obstacles += ["a pooling that leaves out the prompt"] * (not pooling.get("include_prompt", True))
        if obstacles:
            raise BatchwrightError(
                f"{model.name} makes its vectors with {obstacles[0]}, which cannot be trained here.",
                "Choose a model that takes the mean, the maximum, the first or the last of its token vectors.",
            )
        settings = _settings(model, _SETTINGS)
        length = _settings(model, _LENGTH)
        prompts = settings.get("prompts") or {}
        if not (isinstance(prompts, dict) and all(isinstance(words, str | None) for words in prompts.values())):
            raise _damaged(model, _SETTINGS, "its prompts are not texts by name")
        return replace(
            self,
            prompts_once=True,
            pooling=modes[0],
            normalizes="Normalize" in paths,
            lowers_case=bool(length.get("do_lower_case")),
            prompts=tuple(prompts.items()),
            default_prompt=settings.get("default_prompt_name"),
            own_length=length.get("max_seq_length")
            or _settings(model, "tokenizer_config.json").get("model_max_length"),
        )

    def as_begun(self, begun: Self) -> Self:
        return replace(super().as_begun(begun), prompts=begun.prompts)

    def with_prompts(self, by_side: Mapping[str, str]) -> Self:
        named = {"query" if side == QUERY else "document": words for side, words in by_side.items()}
        return replace(self, prompts=tuple((dict(self.prompts) | named).items()))

    def refuse_small_step(self, rows: int, examples_per_row: int) -> None:
        if rows == 1 and examples_per_row <= 2:
            raise BatchwrightError(
                "A query learns to pick its text from those of its step, and a step of one row has no other text.",
                "Give several rows and a --batch-size above 1, or add a column named negative.",
            )

    @property
    def usual_length(self) -> int | None:
        return self.own_length

    @property
    def input_prefix(self) -> str:
        return self.prompt(QUERY)

    def prompt(self, side: str) -> str:
        """As `encode_query` and `encode_document` choose it."""
        names = ("query",) if side == QUERY else ("document", "passage", "corpus")
        prompts: dict[str | None, str] = dict(self.prompts)
        return next((prompts[name] for name in (*names, self.default_prompt) if prompts.get(name)), "")

    def write_files(self, config: Any, max_length: int | None, folder: Path) -> None:
        kinds = ["Transformer", "Pooling", *["Normalize"] * self.normalizes]
        flags = {f"pooling_mode_{flag}": mode == self.pooling for mode, flag in _POOLING_FLAGS.items()}
        files = {
            _MODULES: [
                {
                    "idx": n,
                    "name": str(n),
                    "path": f"{n}_{kind}" * bool(n),
                    "type": f"sentence_transformers.models.{kind}",
                }
                for n, kind in enumerate(kinds)
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": config.get_text_config().hidden_size, **flags},
            _LENGTH: {"max_seq_length": max_length, "do_lower_case": self.lowers_case},
            _SETTINGS: {
                "prompts": dict(self.prompts) | {"query": self.prompt(QUERY), "document": self.prompt(POSITIVE)},
                "default_prompt_name": self.default_prompt,
                "similarity_fn_name": "cosine",
            },
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")

    def is_saved_in(self, config: Any, model: ModelFiles) -> bool:
        return model.json_file(_MODULES) is not None

    def head_names(self, labels: Sequence[str]) -> Sequence[str]:
        return ()

    def stacked(self, labels: Sequence[Any]) -> NDArray[Any]:
        import numpy as np

        return np.array(labels, dtype=np.int64)

    def read(self, output: Any, mask: Tensor) -> Tensor:
        """[B, hidden]"""
        import torch

        states, padding = output.last_hidden_state.float(), mask[..., None] == 0
        if self.pooling == "mean":
            vectors = states.masked_fill(padding, 0).sum(1) / mask.sum(1, keepdim=True)
        elif self.pooling == "max":
            vectors = states.masked_fill(padding, -torch.inf).amax(1)
        elif self.pooling == "cls":
            vectors = states[:, 0]
        else:
            vectors = states.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)[:, 0]
        return torch.nn.functional.normalize(vectors, dim=-1) if self.normalizes else torch.as_tensor(vectors)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits

    def terms(self, example: Example) -> int:
        return example.side == QUERY

    def summed_loss(self, values: Tensor, examples: Sequence[Example], step: Sequence[Example]) -> Tensor:
        import torch

        weights = values.new_tensor([examples[index].weight for index in positions_of(examples, QUERY)])
        losses = [
            torch.nn.functional.cross_entropy(_SCALE * cosines, own, reduction="none")
            for cosines, own, _ in _contests(values, examples)
        ]
        return (weights * torch.cat(losses)).sum()

    def figures(self, values: Tensor, examples: Sequence[Example]) -> Metrics:
        """Each query ranks every different text of these rows. A tie counts against it."""
        import torch

        ranks = torch.cat(
            [
                1 + ((cosines >= cosines.gather(1, own[:, None])) & firsts).scatter(1, own[:, None], False).sum(1)
                for cosines, own, firsts in _contests(values, examples)
            ]
        ).double()
        found = (ranks <= _DEPTH).double()
        return {
            "recall_at_1": float((ranks == 1).double().mean()),
            "recall_at_10": float(found.mean()),
            "mrr_at_10": float((found / ranks).mean()),
            "ndcg_at_10": float((found / (ranks + 1).log2()).mean()),
        }

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        return ("a query", "near its query", "far from its query")[labels]

    def decode(self, output: ModelOutput) -> Fields:
        return {"prediction": output.logits.tolist()}


def _is_a_module(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))


def _settings(model: ModelFiles, path: str) -> dict[str, Any]:
    """Read a file of settings. One that the model lacks has none."""
    content = model.json_file(path)
    if not isinstance(content, dict | None):
        raise _damaged(model, path, "it is no JSON object")
    return content or {}


def _damaged(model: ModelFiles, path: str, reason: str) -> BatchwrightError:
    return BatchwrightError(f"{path} of {model.name} is damaged: {reason}.", "Copy or download it again.")


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Older files have a flag for each."""
    if mode := config.get("pooling_mode"):
        return [mode] if isinstance(mode, str) else list(mode)
    by_flag = {flag: mode for mode, flag in _POOLING_FLAGS.items()}
    flags = [
        name.removeprefix("pooling_mode_") for name, on in config.items() if name.startswith("pooling_mode_") and on
    ]
    return [by_flag.get(flag, flag) for flag in flags]


def _contests(values: Tensor, examples: Sequence[Example]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For some queries at a time: their cosines with all texts, each one's own text, and which texts are no repeats.

    A text that any row gives as a positive for the same query is no negative of it, so its cosine is minus infinity.
    """
    import torch

    numbers: dict[tuple[int, ...], int] = {}
    identities = torch.tensor([numbers.setdefault(tuple(each.input_ids), len(numbers)) for each in examples])
    queries, texts = positions_of(examples, QUERY), positions_of(examples, POSITIVE) + positions_of(examples, NEGATIVE)
    asked, offered, vectors = identities[queries], identities[texts], torch.nn.functional.normalize(values, dim=-1)
    order = torch.arange(len(texts))
    firsts = torch.full((len(numbers),), len(texts)).scatter_reduce(0, offered, order, "amin")[offered] == order
    candidates = vectors[texts].T
    for own, rows in zip(
        order[: len(queries)].split(_QUERIES_AT_ONCE), vectors[queries].split(_QUERIES_AT_ONCE), strict=True
    ):
        query, same_query = (asked[own, None] == asked).nonzero().T
        is_right = torch.zeros(len(own), len(numbers), dtype=torch.bool)  # by query and identity
        is_right[query, offered[same_query]] = True
        also_right = is_right[:, offered].scatter_(1, own[:, None], False)
        yield (rows @ candidates).masked_fill(also_right, -torch.inf), own, firsts
