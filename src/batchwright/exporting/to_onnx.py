"""--format onnx: torch writes the graph of a model that labels or scores, and onnxruntime runs it."""

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from batchwright.data.records import Piece, Record, joined
from batchwright.encoding.encoder import Prompt
from batchwright.encoding.labelled import takes_token_types
from batchwright.encoding.settling import encoder_for
from batchwright.errors import BatchwrightError, require
from batchwright.exporting.answers import other_ids
from batchwright.exporting.merging import PlainModel
from batchwright.exporting.samples import BUILT_IN, TEXTS, recipe_of, samples
from batchwright.inference.batches import padded
from batchwright.model.anatomy import pad_id, without_adapter
from batchwright.model.comparison import Comparison
from batchwright.model.loading import auto_class
from batchwright.model.patching import evaluating
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Family, ModelOutput, Objective, TargetKind
from batchwright.options import ExportOptions
from batchwright.reports.export import Agreement, ExportReport
from batchwright.reports.terminal import Notify

ONNX = "model.onnx"
_EXTRA = "batchwright[onnx]"
_WEIGHTS, _QUANTIZED = "F32", "INT8"
_OUTPUT = "logits"
_LARGEST_SINGLE_FILE = 1.9 * 2**30  # of protobuf's 2 GiB
_LONG_INPUT = 512
_OTHER_SHAPES = {TargetKind.MATCH: "[batch, width], the vectors", TargetKind.SPAN: "[batch, length, 2], start and end"}
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TextSample:
    record: Record
    prompt: Prompt
    prefix: str

    @property
    def texts(self) -> list[Any]:
        """What the tokenizer is given. Each word of a tagger's stands after a space."""
        words = self.record.words
        if words:
            return ["".join(f" {word}" for word in words)]
        first, *second = map(joined, self.record.inputs)
        return [self.prefix + first, *second]


class _Logits(torch.nn.Module):
    def __init__(self, model: Any, objective: Objective, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._objective, self._names = model, objective, names

    def forward(self, inputs: list[Tensor]) -> Any:
        return self._objective.read(self.model(**dict(zip(self._names, inputs, strict=True))), inputs[1])


class OnnxExport:
    files: tuple[str, ...] = (ONNX, f"{ONNX}.data")

    def __init__(self, source: ModelSource, plain: PlainModel, options: ExportOptions, notify: Notify) -> None:
        if plain.objective.generates:
            raise BatchwrightError(
                f"--format onnx is for models that label or score a text, and {source.name} writes text.",
                f"Use --format {'gguf or hf' if source.family == Family.CAUSAL else 'hf'}.",
            )
        if options.precision not in ("auto", "fp32"):
            raise BatchwrightError(
                "ONNX is written in fp32.", "Leave out --precision; --quantize int8 makes it smaller."
            )
        if options.quantize is not None and options.quantize.upper() != _QUANTIZED:
            raise BatchwrightError(f"--quantize cannot be {options.quantize!r} for ONNX.", "Give int8.")
        if not source.tokenizer.is_fast:
            raise BatchwrightError(
                f"The tokenizer of {source.name} is written in Python, and has no tokenizer.json.", "Use --format hf."
            )
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module, package=_EXTRA, purpose="--format onnx")
        self._source, self._plain, self._notify, self._quantize = source, plain, notify, options.quantize is not None
        self._recipe = recipe_of(source, plain)
        self._encoder = encoder_for(
            source, replace(self._recipe, max_length=source.hard_limit or self._recipe.max_length)
        )
        self._inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if takes_token_types(source) else [])]

    def write(self, plain: Path, scratch: Path, folder: Path) -> ExportReport:
        built_in = list(filter(None, map(self._of_row, self._made_up(TEXTS))))
        if not built_in:
            raise BatchwrightError(f"{self._source.name} can take none of the built-in texts.", "Use --format hf.")
        rows, origin = samples(self._source, self._of_row, built_in, self._notify)
        for file in plain.iterdir():
            if file.is_file() and ".safetensors" not in file.name:
                shutil.copyfile(file, folder / file.name)
        self._limit_tokenizer(folder)
        checked = rows + [sample for sample in built_in if sample not in rows]
        problems = self._id_problems(folder, checked)
        self._notify("Converting with torch.onnx.")
        files = {_WEIGHTS: (scratch if self._quantize else folder) / ONNX}
        self._write_graph(plain, files[_WEIGHTS], [sample.prompt for sample in built_in[:2]])
        if self._quantize:
            files[_QUANTIZED] = folder / ONNX
            _quantize(files[_WEIGHTS], files[_QUANTIZED])
        self._notify(f"Comparing with the run on {origin}.")
        tokenized = Agreement(
            runtime="onnxruntime", weights="", prompts=len(checked), same_ids=len(checked) - len(problems)
        )
        first, *later = self._compared(files, rows, tokenized)
        return ExportReport(
            format="onnx",
            file=ONNX,
            sizes={weights: _size(file) for weights, file in files.items()},
            compared_on=origin,
            agreements=(replace(first, problems=tuple(problems)), *later),
            notes=tuple(self._notes()),
        )

    def _notes(self) -> Iterator[str]:
        objective, inputs = self._plain.objective, self._recipe.columns.inputs
        width = "vocabulary" if objective.over_vocabulary else "labels" if objective.named_labels else "1"
        shape = f"[batch, {'length, ' if objective.per_token else ''}{width}]"
        shape = _OTHER_SHAPES.get(self._recipe.columns.target_kind, shape)
        named = " config.json names the labels, under id2label." if objective.named_labels else ""
        yield f"It takes {', '.join(self._inputs)} as int64 [batch, length], and gives {_OUTPUT} {shape}.{named}"
        if objective.input_prefix:
            yield f"Put {objective.input_prefix!r} before a query, and its own prompt before a document."
        if self._recipe.columns.target_kind is TargetKind.TAGS:
            yield "Give the tokenizer each word after a space. A word's first token carries its tag."
        elif any(template.field is None for template in inputs):
            forms = " and ".join(f'"{template}"' for template in inputs)
            yield f"In training the text was {forms}. Write yours in that form."

    def _made_up(self, texts: Sequence[str]) -> Iterator[Record]:
        count = len(self._recipe.columns.inputs)
        for index, text in enumerate(texts):
            if self._recipe.columns.target_kind is TargetKind.TAGS:
                yield Record(BUILT_IN, words=tuple(text.split()))
            else:
                yield Record(BUILT_IN, tuple((Piece(part, "text"),) for part in (text, texts[index - 1])[:count]))

    def _of_row(self, record: Record) -> TextSample | None:
        """None where the run would cut the row, by a rule of its own."""
        (prompt,) = self._encoder.prompts([record])
        return (
            TextSample(record, prompt, self._plain.objective.input_prefix)
            if isinstance(prompt, Prompt) and not (prompt.cuts or prompt.more_windows)
            else None
        )

    def _limit_tokenizer(self, folder: Path) -> None:
        """So that tokenizer.json alone gives batches that the graph can take."""
        from tokenizers import Tokenizer

        source, file = self._source, str(folder / "tokenizer.json")
        tokenizer, limit = Tokenizer.from_file(file), source.hard_limit
        filler = source.tokenizer.pad_token_id
        filler = (getattr(source.config, "pad_token_id", None) or 0) if filler is None else filler
        tokenizer.enable_padding(pad_id=filler, pad_token=tokenizer.id_to_token(filler))
        tokenizer.no_truncation()
        if limit:
            tokenizer.enable_truncation(limit)
        tokenizer.save(file)

    def _id_problems(self, folder: Path, rows: Sequence[TextSample]) -> list[str]:
        from tokenizers import Tokenizer

        tokenizer, problems = Tokenizer.from_file(str(folder / "tokenizer.json")), []
        for sample in rows:
            found, prompt, is_built_in = tokenizer.encode(*sample.texts), sample.prompt, sample.record.place == BUILT_IN
            name = repr(sample.texts[0]) if is_built_in else str(sample.record.place)
            if found.ids != prompt.input_ids:
                tokens = self._source.tokenizer.convert_ids_to_tokens
                problems.append(other_ids("tokenizer.json", name, found.ids, prompt.input_ids, tokens))
            elif "token_type_ids" in self._inputs and found.type_ids != _types(prompt):
                problems.append(f"tokenizer.json gives other token types for {name} than the run.")
            else:
                continue
            if is_built_in:
                raise BatchwrightError(f"{problems[-1]} So nothing was written.", "Use --format hf, with `predict`.")
        return problems

    def _write_graph(self, plain: Path, file: Path, examples: Sequence[Prompt]) -> None:
        loading = {"trust_remote_code": self._source.trust_remote_code}
        loader = auto_class(self._plain.objective, AutoConfig.from_pretrained(plain, **loading))
        model = loader.from_pretrained(plain, dtype=torch.float32, attn_implementation="eager", **loading)
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = False
        inputs = self._batch(examples, pad_id(model))
        try:
            with _hushed():
                program = torch.onnx.export(
                    _Logits(model, self._plain.objective, self._inputs).eval(),
                    (list(inputs.values()),),
                    input_names=self._inputs,
                    output_names=[_OUTPUT],
                    dynamic_shapes=([{0: "batch", 1: "length"}] * len(inputs),),
                    dynamo=True,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise BatchwrightError(f"torch cannot write this model as ONNX: {reason}", "Use --format hf.") from error
        assert program is not None
        _forget_origins(program.model)
        size = sum(tensor.nbytes for tensor in model.state_dict().values())
        program.save(file, external_data=size > _LARGEST_SINGLE_FILE)

    def _compared(
        self, files: dict[str, Path], rows: Sequence[TextSample], tokenized: Agreement
    ) -> Iterator[Agreement]:
        """The rows go in one padded batch. One short and one long input go alone, since a graph may fix a size."""
        model = self._plain.unmerged()
        batches = [[sample.prompt for sample in rows], [rows[0].prompt], [self._lengthened(rows[0].prompt)]]
        prompts = [prompt for batch in batches for prompt in batch]
        with evaluating(model):
            expected = [self._run_alone(model, prompt) for prompt in prompts]
        comparison, filler = Comparison.in_use(model), pad_id(model)
        del model
        for weights, file in files.items():
            found = self._run_graph(file, batches, filler)
            difference = comparison.error(torch.cat(found), torch.cat(expected))
            if weights == _WEIGHTS and not difference <= comparison.allowed:
                raise BatchwrightError(
                    f"In onnxruntime the logits differ from the run's by {difference:.1e} "
                    f"(allowed: {comparison.allowed:.0e}), so nothing was written.",
                    "Use --format hf.",
                )
            decided = [
                (self._decision(row, its), self._decision(row, own))
                for row, its, own in zip(rows, found, expected, strict=False)
            ]
            decided = [pair for pair in decided if pair[1] is not None]
            same = sum(its == own for its, own in decided)
            yield replace(tokenized, weights=weights, answers=len(decided), same_answers=same, difference=difference)

    def _decision(self, sample: TextSample, logits: Tensor) -> object:
        """The labels or tokens that the logits choose. None for a score, which only `difference` can compare."""
        objective = self._plain.objective
        if objective.per_token:
            return logits.argmax(-1).tolist()
        if not objective.named_labels:
            return None
        output = ModelOutput(logits[0], sample.record, sample.prompt, self._recipe.labels, self._source.tokenizer)
        chosen = objective.decode(output)["prediction"]
        return sorted(chosen) if isinstance(chosen, list) else chosen

    def _lengthened(self, prompt: Prompt) -> Prompt:
        length = min(_LONG_INPUT, self._source.hard_limit or _LONG_INPUT)
        first, *body, last = prompt.input_ids if prompt.input_ids[2:] else prompt.input_ids * 3
        return Prompt([first, *(body * length)[: length - 2], last])

    def _run_alone(self, model: Any, prompt: Prompt) -> Tensor:
        """[N, V] at each token, or [1, V]."""
        inputs = {name: ids.to(model.device) for name, ids in self._batch([prompt], 0).items()}
        logits = self._plain.objective.read(without_adapter(model)(**inputs), inputs["attention_mask"])
        return logits.flatten(0, -2).float().cpu()

    def _run_graph(self, file: Path, batches: Sequence[Sequence[Prompt]], filler: int) -> list[Tensor]:
        import onnxruntime

        settings, found = onnxruntime.SessionOptions(), []
        settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
        try:
            session = onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"])
            for batch in batches:
                inputs = {name: ids.numpy() for name, ids in self._batch(batch, filler).items()}
                for prompt, logits in zip(batch, torch.from_numpy(session.run([_OUTPUT], inputs)[0]), strict=True):
                    found.append(logits[: len(prompt.input_ids)] if logits.ndim == 2 else logits[None])
        except Exception as error:  # onnxruntime's errors share no class
            raise BatchwrightError(
                f"onnxruntime cannot run the graph, so nothing was written: {str(error)[:300]}", "Use --format hf."
            ) from error
        return found

    def _batch(self, prompts: Sequence[Prompt], filler: int) -> dict[str, Tensor]:
        ids, mask = padded([prompt.input_ids for prompt in prompts], filler, _CPU)
        types, _ = padded(list(map(_types, prompts)), 0, _CPU)
        return dict(zip(self._inputs, (ids, mask, types), strict=False))


def _forget_origins(model: Any) -> None:
    """torch notes the stack trace that made each node, with the paths of this machine."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)


def _types(prompt: Prompt) -> list[int]:
    return prompt.token_type_ids or [0] * len(prompt.input_ids)


def _size(file: Path) -> int:
    return sum(part.stat().st_size for part in file.parent.glob(f"{file.name}*"))


def _quantize(whole: Path, file: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    with _hushed():
        quantize_dynamic(
            whole,
            file,
            per_channel=True,
            reduce_range=True,
            use_external_data_format=_size(whole) > _LARGEST_SINGLE_FILE,
        )


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns of its own internals, and prints a graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
