"""--format gguf and ollama: llama.cpp converts and quantizes, and each runtime that is installed runs the result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from batchwright.errors import BatchwrightError, require
from batchwright.exporting.answers import MOST_TOKENS, RunAnswers, Runtime
from batchwright.exporting.gguf_tokenizer import EXTRA, PromptStart, prepare_for_converter, print_tokens
from batchwright.exporting.llama_cpp import SERVER, LlamaCpp, LlamaRuntime, in_llama_cpp
from batchwright.exporting.merging import PlainModel
from batchwright.exporting.modelfile import MODELFILE, modelfile
from batchwright.exporting.ollama import OllamaRuntime, in_ollama
from batchwright.exporting.prompting import Prompting
from batchwright.exporting.samples import recipe_of, samples
from batchwright.exporting.server import RuntimeFailure
from batchwright.model.device_memory import release_memory
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Family
from batchwright.options import ExportOptions
from batchwright.reports.export import Agreement, ExportReport
from batchwright.reports.terminal import Notify
from batchwright.run.record import short_name

GGUF = "model.gguf"
_WEIGHTS = {"auto": "F16", "fp16": "F16", "bf16": "BF16", "fp32": "F32"}


class GgufExport:
    def __init__(self, source: ModelSource, plain: PlainModel, options: ExportOptions, notify: Notify) -> None:
        if not plain.objective.predicts_next:
            other = "hf" if plain.objective.generates or source.family != Family.ENCODER else "onnx"
            raise BatchwrightError(
                f"--format {options.format} is for causal models that write text, and {source.name} is not one.",
                f"Use --format {other}.",
            )
        for module in ("gguf", "sentencepiece"):
            require(module, package=EXTRA, purpose="llama.cpp's converter")
        self._source, self._plain, self._notify, self._format = source, plain, notify, options.format
        self._tools = LlamaCpp(options.llama_cpp)
        self._weights = _WEIGHTS[options.precision]
        self._quantized = None if options.quantize is None else self._tools.quantization_type(options.quantize)
        self.files: tuple[str, ...] = (GGUF, MODELFILE) if options.format == "ollama" else (GGUF,)
        recipe = recipe_of(source, plain)
        # A runtime cuts no prompt, so the run's is compared uncut.
        self._prompting = Prompting(source, replace(recipe, max_length=source.hard_limit or recipe.max_length))
        self._most_tokens = min(MOST_TOKENS, recipe.answer_limit())
        built_in = self._prompting.built_in()
        if not built_in:
            raise BatchwrightError(f"{source.name} can take none of the built-in prompts.", "Use --format hf.")
        self._probes = built_in + self._prompting.shapes()
        self._start = PromptStart.of(self._prompting, self._probes)
        if options.format == "ollama":
            self._modelfile([])

    def write(self, plain: Path, scratch: Path, folder: Path) -> ExportReport:
        source, prompting, notes = self._source, self._prompting, self._prompting.notes()
        stops = self._stops(plain)
        whole = (scratch if self._quantized else folder) / GGUF
        self._notify("Converting with llama.cpp.")
        prepare_for_converter(plain, prompting, self._start, stops[0])
        self._tools.convert(
            plain, whole, self._weights, short_name(source.record.model if source.record else source.name)
        )
        shutil.rmtree(plain)
        if taught := self._taught_control_tokens(stops):
            print_tokens(whole, taught)
        if self._quantized:
            self._tools.quantize(whole, folder / GGUF, self._quantized)
        if self._format == "ollama":
            text, limits = self._modelfile(stops)
            (folder / MODELFILE).write_text(text, encoding="utf-8", newline="\n")
            notes += limits
        sizes = {self._weights: whole.stat().st_size, self._quantized or self._weights: (folder / GGUF).stat().st_size}
        report = ExportReport(format=self._format, file=GGUF, sizes=sizes, notes=tuple(notes))
        return self._compared(report, stops, whole, scratch, folder)

    def _compared(
        self, report: ExportReport, stops: list[int], whole: Path, scratch: Path, folder: Path
    ) -> ExportReport:
        source, server = self._source, self._tools.server
        ollama = shutil.which("ollama") if self._format == "ollama" else None
        absent = [] if server else [f"It was not run in llama.cpp: no {SERVER} that starts was found."]
        if self._format == "ollama" and not ollama:
            absent.append("It was not run in Ollama, which is not on PATH, so the Modelfile is untried.")
        if not (server or ollama):
            return replace(report, untried=tuple(absent))
        rows, origin = samples(source, self._prompting.of_row, self._prompting.built_in(), self._notify)
        self._notify(f"Comparing with the run on {origin}.")
        model = self._plain.unmerged()
        expected, device = RunAnswers(model, source.tokenizer, rows, stops, self._most_tokens), model.device.type
        del model
        release_memory(device)
        context = max(len(sample.ids) for sample in rows + self._probes) + self._most_tokens + 1
        kept = self._quantized or self._weights

        def runs() -> Iterator[tuple[str, str, AbstractContextManager[Runtime]]]:
            for weights, file in {self._weights: whole, kept: folder / GGUF}.items() if server else ():
                yield LlamaRuntime.name, weights, in_llama_cpp(str(server), file, context, scratch)
            if ollama:
                yield OllamaRuntime.name, kept, in_ollama(ollama, folder / MODELFILE, source.tokenizer, scratch)

        agreements = []
        for name, weights, started in runs():
            try:
                with started as runtime:
                    quantized = weights not in _WEIGHTS.values()
                    agreements.append(expected.compare(runtime, self._probes, weights, quantized=quantized))
            except RuntimeFailure as failure:
                problem = f"{name} could not run the {weights} model: {failure}"
                agreements.append(Agreement(runtime=name, weights=weights, problems=(problem,)))
        return replace(report, compared_on=origin, agreements=tuple(agreements), untried=tuple(absent))

    def _stops(self, plain: Path) -> list[int]:
        """The taught ones first, then those that the plain model's settings name."""
        named = json.loads((plain / "generation_config.json").read_bytes()).get("eos_token_id")
        named = named if isinstance(named, list) else [named]
        known = range(len(self._source.tokenizer))
        return [token for token in dict.fromkeys([*self._prompting.recipe.stop_token_ids, *named]) if token in known]

    def _taught_control_tokens(self, stops: list[int]) -> list[int]:
        """Those that the run added for its texts, and that llama.cpp would not print."""
        tokenizer, record = self._source.tokenizer, self._source.record
        ids = tokenizer.convert_tokens_to_ids(list(record.data_options.get("add_tokens") or ())) if record else []
        added, template = tokenizer.added_tokens_decoder, self._prompting.recipe.chat_template or ""
        taught = {token: added[token] for token in ids if token in added and token not in stops}
        return [
            number
            for number, token in taught.items()
            if (token.special or token.content.startswith(("<", "["))) and token.content not in template
        ]

    def _modelfile(self, stops: list[int]) -> tuple[str, list[str]]:
        source, start = self._source, self._start
        longest = source.record.summary.get("train", {}).get("longest", 0) if source.record else 0
        context = longest + self._prompting.recipe.answer_limit()
        return modelfile(
            self._prompting,
            GGUF,
            source.tokenizer.convert_ids_to_tokens(stops),
            min(context, source.hard_limit or context),
            start=start.token,
            space_first=start.template_adds_space,
        )
