"""What came of running an export in its runtimes, for the terminal and for the folder's README.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from batchwright import shell
from batchwright.reports.terminal import console, fact_line, printable

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """One file in one runtime, against the run."""

    runtime: str
    weights: str
    prompts: int = 0
    same_ids: int = 0
    answers: int = 0
    same_answers: int = 0
    difference: float | None = None
    """GGUF: the largest among the likeliest first tokens' log-probabilities. ONNX: of the logits, relative."""
    problems: tuple[str, ...] = ()
    changes_results: bool = False
    """Its weights are quantized, and that changed a result by more than a close call."""


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    format: str
    file: str
    sizes: Mapping[str, int]
    """In bytes, by the type of the weights. The last is the one that was kept."""
    compared_on: str = ""
    agreements: tuple[Agreement, ...] = ()
    untried: tuple[str, ...] = ()
    """Which runtimes were absent."""
    notes: tuple[str, ...] = ()

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(problem for agreement in self.agreements for problem in agreement.problems))

    @property
    def changes_results(self) -> bool:
        return any(agreement.changes_results for agreement in self.agreements)

    @property
    def verified(self) -> bool:
        """It ran in the runtime that its format is for, and gave the run's results in every runtime."""
        ran = {agreement.runtime.lower() for agreement in self.agreements}
        has_run = bool(ran) and (self.format != "ollama" or self.format in ran)
        return has_run and not self.problems and not self.changes_results


def warnings_of(report: ExportReport) -> list[str]:
    problems = report.problems
    more = [f"And {len(problems) - _PROBLEMS_SHOWN} more."] if problems[_PROBLEMS_SHOWN:] else []
    return [*problems[:_PROBLEMS_SHOWN], *more]


def print_export(report: ExportReport, folder: Path) -> None:
    weights, size = list(report.sizes.items())[-1]
    facts = [("Saved", f"{folder / report.file} ({weights}, {_megabytes(size)})"), *_findings(report)]
    facts += [("Note", note) for note in report.notes]
    facts += [("Run it", command) for command in _commands(report, folder, folder.resolve().name)]
    for name, fact in facts:
        console().print(fact_line(name, fact))


def export_card(report: ExportReport, name: str) -> str:
    """It quotes no row and no local path."""
    facts = [fact for _, fact in _findings(report)] + [*report.untried, *report.notes]
    commands = _commands(report, Path(), name)
    sections = [["# A model exported with Batchwright"], [f"    {command}" for command in commands]]
    sections += [["As printed by the export:"], [f"    {' '.join(printable(fact).split())}" for fact in facts]]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n\n"


def _findings(report: ExportReport) -> list[tuple[str, str]]:
    ran = [agreement for agreement in report.agreements if agreement.prompts]
    facts = [("Compared", _summary(agreement, report.format)) for agreement in ran]
    if len(report.sizes) > 1:
        facts.append(("Cost", _cost(report, ran)))
    if report.verified:
        result = f"Verified on {report.compared_on}."
    elif report.problems:
        result = "NOT verified: a runtime failed, or did not agree with the run."
    elif report.changes_results:
        result = f"NOT verified: quantizing changes results on {report.compared_on}, so the run's scores do not hold."
    else:
        result = "NOT verified: its runtime is not installed."
    return [*facts, ("Result", result)]


def _summary(found: Agreement, kind: str) -> str:
    answers, scores = ("predictions", "logits") if kind == "onnx" else ("greedy answers", "first log-probabilities")
    parts = [f"token ids equal for {found.same_ids} of {found.prompts} prompts"]
    parts += [f"{found.same_answers} of {found.answers} {answers} equal"] if found.answers else []
    parts += [] if found.difference is None else [f"{scores} within {found.difference:.2g}"]
    return f"{found.runtime}, {found.weights}: {'; '.join(parts)}"


def _cost(report: ExportReport, ran: list[Agreement]) -> str:
    (whole, before), (quantized, after) = report.sizes.items()
    saving = f"{quantized} takes {_megabytes(after)} in place of {_megabytes(before)}"
    pair = [agreement for agreement in ran if agreement.runtime == ran[0].runtime]
    if len(pair) < 2:
        return f"{saving}. What it changes against {whole} was not measured."
    if not pair[0].answers:
        return f"{saving}. Its logits differ from the run's by {pair[1].difference:.2g} of their size."
    changed = [agreement.answers - agreement.same_answers for agreement in pair]
    return f"{saving}. It changes {changed[1]} of {pair[1].answers} results, where {whole} changes {changed[0]}."


def _commands(report: ExportReport, folder: Path, name: str) -> list[str]:
    if report.format == "onnx":
        return []
    if report.format == "gguf":
        return [shell.command(["llama-server", "--jinja", "--model", shell.path_word(folder / report.file)])]
    name = "".join(filter(str.isascii, name.lower()))
    name = "".join(letter if letter.isalnum() else "-" for letter in name).strip("-")[:80] or "model"
    create = ["ollama", "create", name, "--file", shell.path_word(folder / "Modelfile")]
    return [shell.command(create), shell.command(["ollama", "run", name])]


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
