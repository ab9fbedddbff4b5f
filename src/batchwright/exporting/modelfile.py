"""Ollama's Modelfile, with a Go template that gives the prompts of the run.

Ollama's reader has no escapes, ends a value at three quotes, and drops unprintable characters. So a template's words
are Go string literals, and a system prompt that the reader would change goes among them.
"""

from collections.abc import Mapping, Sequence

from batchwright.encoding.chat.template import QUESTION, prints_date
from batchwright.exporting.prompting import Prompting
from batchwright.exporting.turn_format import SYSTEM, TurnFormat, derive_format

MODELFILE = "Modelfile"
_LEAST_DEFAULT_CONTEXT = 4096
# Go's templates have no trimming and no arithmetic, but they can slice and recur. Bytes up to 32 are white space.
_TRIM = """{{- define "trim" }}{{ if . }}{{ $last := len (slice . 1) }}
{{- if le (index . 0) 32 }}{{ template "trim" slice . 1 }}
{{- else if le (index . $last) 32 }}{{ template "trim" slice . 0 $last }}
{{- else }}{{ . }}{{ end }}{{ end }}{{ end }}"""


def modelfile(
    prompting: Prompting, weights: str, stops: Sequence[str], context: int, *, start: str, space_first: bool
) -> tuple[str, list[str]]:
    """The text, and what to say about it. `start` is the token that Ollama puts before every prompt by itself."""
    system = prompting.system if prompting.system and _survives(prompting.system) else None
    jinja = prompting.template(space_first=space_first, with_system=system is None)
    notes: list[str] = []
    if prompting.is_chat:
        turns = derive_format(jinja)
        template = chat_template(turns, start)
        notes = list(turns.notes)
    else:
        template = _plain_template(jinja.render([QUESTION], prompt=True).removeprefix(start))
    if prints_date(jinja.source):
        notes.append("The model's template prints the date. The Modelfile holds today's for good.")
    if "tools" in jinja.source:
        notes.append("The Modelfile's template takes no tools. llama.cpp and Ollama from 0.30 use the file's own.")
    settings: dict[str, object] = {"repeat_penalty": 1}
    settings |= {} if prompting.is_chat else {"temperature": 0}
    settings |= {"num_ctx": context} if context > _LEAST_DEFAULT_CONTEXT else {}
    return _text(weights, template, system, stops, settings), notes


def _text(weights: str, template: str, system: str | None, stops: Sequence[str], settings: Mapping[str, object]) -> str:
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""']
    lines += [f'SYSTEM """{system}"""'] if system else []
    lines += [f'PARAMETER stop """{stop}"""' if '"' in stop else f'PARAMETER stop "{stop}"' for stop in stops]
    return "".join(f"{line}\n" for line in [*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())])


def chat_template(turns: TurnFormat, start: str) -> str:
    def fixed(name: str) -> str:
        """The words of this name, for a chat with a system prompt and for one without."""
        system = _value("$.System", "system" in turns.trimmed)
        texts = (getattr(words, name) for words in (turns.with_system, turns.without_system))
        texts = (text.removeprefix(start) if name.startswith("opening") else text for text in texts)
        return _choice("$.System", *(system.join(map(_literal, text.split(SYSTEM))) for text in texts))

    is_last = "eq (len (slice $.Messages $i)) 1"
    first = _choice(is_last, fixed("opening_alone"), fixed("opening"))
    later = _choice(is_last, fixed("before_last_question"), fixed("before_question"))
    lines = [
        *([_TRIM] if turns.trimmed else []),
        '{{- $before := "none" }}',
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "assistant" }}',
        '{{- if eq $before "none" }}' + fixed("opening") + "{{ end }}",
        fixed("before_answer") + _value(".Content", "assistant" in turns.trimmed) + '{{ $before = "answer" }}',
        '{{- else if ne .Role "system" }}',
        _choice('eq $before "none"', first, later),
        _value(".Content", "user" in turns.trimmed) + '{{ $before = "question" }}',
        "{{- end }}{{ end }}",
        '{{- if eq $before "question" }}' + fixed("closing") + "{{ end }}",
    ]
    return "\n".join("{{- " + line.removeprefix("{{- ").removeprefix("{{ ") for line in lines if line)


def _plain_template(prompt: str) -> str:
    before, _, after = prompt.partition(QUESTION["content"])
    last = '{{ $text := "" }}{{ range .Messages }}{{ $text = .Content }}{{ end }}'
    return last + _literal(before) + "{{ $text }}" + _literal(after)


def _choice(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}\n{{{{- else }}}}{otherwise}{{{{ end }}}}"


def _value(name: str, trimmed: bool) -> str:
    return f'{{{{ template "trim" {name} }}}}' if trimmed else f"{{{{ {name} }}}}"


def _literal(text: str) -> str:
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    if escape := {'"': r"\x22", "\\": r"\\", "\n": r"\n", "\t": r"\t"}.get(character):
        return escape
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _survives(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()
