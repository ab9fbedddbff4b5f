"""The parts of a self-contained HTML page: no script, and nothing fetched.

Every function escapes the plain strings that it is given. Only a `Markup` passes as HTML.
"""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files

from markupsafe import Markup, escape

from batchwright.reports.console import printable

_SHELL = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<header><p class="brand">BATCHWRIGHT</p><h1>{title}</h1><p>{subtitle}</p></header>
<main>
{body}
</main>
</body>
</html>
""")
_MARKS = {"learned": Markup("<mark>{}</mark>"), "cut": Markup("<del>{}</del>")}


def page(title: str, subtitle: str, *sections: Markup) -> str:
    style = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    return str(_SHELL.format(title=text(title), subtitle=text(subtitle), style=style, body=joined(sections)))


def text(value: object) -> Markup:
    """Any value as text, with its control characters made visible."""
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def joined(parts: Iterable[Markup]) -> Markup:
    return Markup("\n").join(parts)


def section(title: str, *parts: str, half: bool = False) -> Markup:
    """A plain string among `parts` becomes a paragraph. Two `half` sections share a row where there is room."""
    body = joined(part if isinstance(part, Markup) else Markup("<p>{}</p>").format(text(part)) for part in parts)
    return Markup('<section class="{}"><h2>{}</h2>\n{}</section>').format("half" if half else "", text(title), body)


def heading(title: str) -> Markup:
    return Markup("<h3>{}</h3>").format(text(title))


def cards(figures: Mapping[str, object]) -> Markup:
    card = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
    body = joined(card.format(text(name), text(value)) for name, value in figures.items())
    return Markup('<dl class="cards">{}</dl>').format(body)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """With no header, each row's first cell names it."""

    def row(cells: Sequence[object], headings: int) -> Markup:
        tags = (Markup("<th>{}</th>" if i < headings else "<td>{}</td>") for i in range(len(cells)))
        return Markup("<tr>{}</tr>").format(joined(tag.format(text(c)) for tag, c in zip(tags, cells, strict=True)))

    lines = [row(header, len(header))] if header else []
    lines += [row(cells, 0 if header else 1) for cells in rows]
    return Markup('<div class="scroll"><table>{}</table></div>').format(joined(lines))


def notes(sentences: Iterable[str]) -> Markup:
    items = joined(Markup("<li>{}</li>").format(text(sentence)) for sentence in sentences)
    return Markup('<ul class="notes">{}</ul>').format(items)


def marked(segments: Iterable[Sequence[str]]) -> Markup:
    """An example's (kind, text) segments. Learned text is underlined and cut text struck out, so colour is a bonus."""
    body = Markup("").join(_MARKS.get(kind, Markup("{}")).format(text(part)) for kind, part in segments)
    return Markup('<pre tabindex="0">\n{}</pre>').format(body)  # a parser drops the first newline of a <pre>


def key_to_marks() -> Markup:
    return Markup("<p>Context is plain. <mark>Learned text</mark> counts in the loss. <del>Cut text</del> is gone.</p>")
