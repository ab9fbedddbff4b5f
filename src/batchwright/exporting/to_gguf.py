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
from batchwright.exporting.report import Agreement, ExportReport
from batchwright.exporting.samples import recipe_of
from batchwright.exporting.server import RuntimeFailure
from batchwright.family import Family
from batchwright.model.device.device_memory import release_memory
from batchwright.model.files.source import ModelSource
from batchwright.options import ExportOptions
from batchwright.reports.terminal import Notify
from batchwright.run.record import short_name
from batchwright.writing import sealed_script

GGUF = "model.gguf"
_WEIGHTS = {"auto": "F16", "fp16": "F16", "bf16": "BF16", "fp32": "F32"}


class GgufExport:
    def __init__(self, source: ModelSource, plain: PlainModel, options: ExportOptions, notify: Notify) -> None:
        if not plain.head.predicts_next:
            other = "hf" if plain.head.generates or source.family != Family.ENCODER else "onnx"
            raise BatchwrightError(
                f"--format {options.format} is for causal models that write text, and {source.name} is not one.",
                f"Use --format {other}.",
            )
        if source.tokenizer.eos_token is None:
            raise BatchwrightError(
                f"The tokenizer of {source.name} names no end token, which llama.cpp needs.",
                "Set eos_token in its tokenizer_config.json.",
            )
        for module in ("gguf", "sentencepiece"):
            require(module, package=EXTRA, purpose="llama.cpp's converter")
        self._source = source
        self._plain = plain
        self._notify = notify
        self._format = options.format
        self._tools = LlamaCpp(options.llama_cpp)
        self._weights = _WEIGHTS[options.precision]
        asked = self._weights if options.quantize is None else options.quantize
        self._quantized = None if asked.upper() == self._weights else self._tools.quantization_type(asked)
        self.files: tuple[str, ...] = (GGUF, MODELFILE) if options.format == "ollama" else (GGUF,)
        recipe = recipe_of(source, plain.task, plain.labels)
        # A runtime cuts no prompt, so the run's is compared uncut.
        uncut = replace(recipe, max_length=source.hard_limit or recipe.max_length)
        self._prompting = Prompting(source, uncut, keep_system=options.keep_system)
        self._most_tokens = min(MOST_TOKENS, recipe.answer_limit())
        built_in = self._prompting.built_in()
        if not built_in:
            raise BatchwrightError(f"{source.name} can take none of the built-in prompts.", "Use --format hf.")
        self._built_in = built_in
        self._probes = built_in + self._prompting.shapes()
        self._start = PromptStart.of(self._prompting, self._probes)
        self._ollama = shutil.which("ollama") if options.format == "ollama" else None
        if options.format == "ollama":
            self._modelfile([])  # refuses a template that cannot be derived
        for absent in self._untried():
            notify(f"Warning: {absent}")

    def write(self, plain: Path, scratch: Path, folder: Path) -> ExportReport:
        notes = self._prompting.notes()
        stops = self._stops(plain)
        files = {self._weights: scratch / GGUF, self._quantized or self._weights: folder / GGUF}
        self._convert(plain, files[self._weights], stops)
        expected, origin = self._run_answers(stops) if self._tools.server or self._ollama else (None, "")
        if taught := self._taught_control_tokens(stops, expected):
            print_tokens(files[self._weights], taught)
        if self._quantized:
            self._tools.quantize(files[self._weights], files[self._quantized], self._quantized)
        if self._format == "ollama":
            text, limits = self._modelfile(stops)
            (folder / MODELFILE).write_text(sealed_script(text), encoding="utf-8", newline="\n")
            notes += limits
        return ExportReport(
            format=self._format,
            file=GGUF,
            sizes={weights: file.stat().st_size for weights, file in files.items()},
            compared_on=origin,
            agreements=tuple(self._agreements(expected, files, scratch)) if expected else (),
            untried=tuple(self._untried()),
            notes=tuple(notes),
        )

    def _convert(self, plain: Path, file: Path, stops: list[int]) -> None:
        source = self._source
        self._notify("Converting with llama.cpp.")
        prepare_for_converter(plain, self._prompting, self._start, stops[0])
        self._tools.convert(
            plain, file, self._weights, short_name(source.record.model if source.record else source.name)
        )
        shutil.rmtree(plain)

    def _run_answers(self, stops: list[int]) -> tuple[RunAnswers, str]:
        rows, origin = self._plain.own_rows.samples(self._prompting.of_row, self._built_in)
        self._notify(f"Answering {origin} with the run's model.")
        model = self._plain.unmerged()
        expected = RunAnswers(model, self._source.tokenizer, rows, stops, self._most_tokens)
        device = model.device.type
        del model
        release_memory(device)
        return expected, origin

    def _agreements(self, expected: RunAnswers, files: dict[str, Path], scratch: Path) -> Iterator[Agreement]:
        """llama.cpp runs the model before and after quantizing, so that a fault is told apart from that cost."""

        def compared(name: str, weights: str, started: AbstractContextManager[Runtime]) -> Agreement:
            self._notify(f"Running the {weights} model in {name}.")
            try:
                with started as runtime:
                    return expected.compare(runtime, self._probes, weights, quantized=weights not in _WEIGHTS.values())
            except RuntimeFailure as failure:
                problem = f"{name} could not run the {weights} model: {failure}"
                return Agreement(runtime=name, weights=weights, problems=(problem,))

        prompts = [*self._probes, *(answer.sample for answer in expected.answers)]
        context = max(len(prompt.ids) for prompt in prompts) + self._most_tokens + 1
        if server := self._tools.server:
            for weights, file in files.items():
                yield compared(LlamaRuntime.name, weights, in_llama_cpp(server, file, context, scratch))
        if self._ollama:
            weights, file = list(files.items())[-1]
            started = in_ollama(self._ollama, file.with_name(MODELFILE), self._source.tokenizer, scratch)
            yield compared(OllamaRuntime.name, weights, started)

    def _untried(self) -> Iterator[str]:
        if not self._tools.server:
            yield f"It is not run in llama.cpp: no {SERVER} that starts was found."
        if self._format == "ollama" and not self._ollama:
            yield "It is not run in Ollama, which is not on PATH, so the Modelfile is untried."

    def _stops(self, plain: Path) -> list[int]:
        """The taught ones first, then those that the plain model's settings name."""
        named = json.loads((plain / "generation_config.json").read_bytes()).get("eos_token_id")
        named = named if isinstance(named, list) else [named]
        known = range(len(self._source.tokenizer))
        return [token for token in dict.fromkeys([*self._prompting.recipe.stop_token_ids, *named]) if token in known]

    def _taught_control_tokens(self, stops: list[int], expected: RunAnswers | None) -> list[int]:
        """Tokens that the run added or that its model writes, and that llama.cpp might not print."""
        tokenizer = self._source.tokenizer
        record = self._source.record
        written = {token for answer in (expected.answers if expected else ()) for token in answer.ids}
        ids = written.intersection(tokenizer.convert_tokens_to_ids(self._prompting.new_tokens()))
        ids.update(tokenizer.convert_tokens_to_ids(list(record.data_options.get("add_tokens", ()))) if record else ())
        template = self._prompting.recipe.chat_template or ""
        return [
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if number in ids.difference(stops) and token.content not in template
            if token.special or token.content.startswith("<")
        ]

    def _modelfile(self, stops: list[int]) -> tuple[str, list[str]]:
        source = self._source
        start = self._start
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
