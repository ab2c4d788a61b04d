"""A report as plain blocks, and their spelling in Markdown, LaTeX, HTML and CSV.

Blocks hold text and no markup. Each writer escapes all of it, so a name can never become anything else.
"""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Literal

from cite_megatron.progress import printable
from cite_megatron.tables.delimited import spreadsheet_text


@dataclass(frozen=True)
class Text:
    role: Literal["title", "verdict", "heading", "subheading", "finding", "noise", "warning", "note"]
    text: str
    lead: str = ""  # the words before `text`, which the page stresses


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    name_columns: int = 1  # the rest hold figures
    stressed: frozenset[int] = frozenset()  # rows
    folded: str = ""  # if set, the page shows the table only after a click on these words


@dataclass(frozen=True)
class Figure:
    """The page holds it, and the Markdown links to its file."""

    name: str  # of its file, after a number
    svg: str
    caption: str
    heading: str = ""


Block = Text | TextTable | Figure

# In LaTeX and on the page an interval goes below its figure, so that five arms fit side by side.
_INTERVAL = re.compile(r"^([^(]+) (\([^(]+\))$")


def figure_files(blocks: Iterable[Block]) -> dict[str, Figure]:
    figures = (block for block in blocks if isinstance(block, Figure))
    return {f"figures/{number}-{figure.name}.svg": figure for number, figure in enumerate(figures, 1)}


def to_markdown(blocks: Sequence[Block]) -> str:
    files = iter(figure_files(blocks))
    starts = {
        "title": "# ",
        "heading": "## ",
        "subheading": "### ",
        "finding": "- ",
        "noise": "- ",
        "warning": "> **Warning:** ",
    }
    parts = []
    for block in blocks:
        if isinstance(block, Text):
            parts.append(starts.get(block.role, "") + _markdown(block.lead + block.text))
        elif isinstance(block, TextTable):
            parts.append(_markdown_table(block))
        else:
            parts.append(f"![{_markdown(block.caption)}]({next(files)})")
    return "\n\n".join(parts) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word and the < of a p-value mean nothing, and a terminal shows every escape.
    text = re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return re.sub(r"<(?! ?0\.001(\)\.|$)(\s|$))", "&lt;", text.replace("&", "&amp;"))


def _markdown_table(table: TextTable) -> str:
    """Padded, so that it reads as a table in a terminal too."""
    rows = [[_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    left = [index < table.name_columns for index in range(len(widths))]
    rule = [
        "-" * width if is_left else "-" * (width - 1) + ":"
        for width, is_left in zip(widths, left, strict=True)
    ]
    lines = []
    for row in (rows[0], rule, *rows[1:]):
        cells = zip(row, widths, left, strict=True)
        padded = (cell.ljust(width) if is_left else cell.rjust(width) for cell, width, is_left in cells)
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


_LATEX_START = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{lmodern}
\usepackage[landscape,margin=15mm]{geometry}
\usepackage{booktabs,longtable}
\setcounter{LTchunksize}{9999}
\newcommand{\stacked}[2]{%
  \begin{tabular}[t]{@{}r@{}}#1\\[-3pt]\scriptsize #2\rule[-7pt]{0pt}{0pt}\end{tabular}}
\setlength{\LTleft}{0pt}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\begin{document}"""

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a line's end, LaTeX would take these for arguments.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "−": "$-$",
        "±": r"$\pm$",
    }
)


def to_latex(blocks: Iterable[Block]) -> str:
    forms = {
        "title": r"{\LARGE %s}",
        "heading": r"\section*{%s}",
        "subheading": r"\subsection*{%s}",
        "warning": r"\textbf{Warning:} %s",
    }
    parts = [_LATEX_START]
    for block in blocks:
        if isinstance(block, Text):
            parts.append(forms.get(block.role, "%s") % _latex(block.lead + block.text))
        elif isinstance(block, TextTable):
            parts.append(_latex_table(block))
    return "\n\n".join([*parts, "\\end{document}\n"])


def _latex(text: str) -> str:
    # pdflatex stops at most characters beyond Latin-1, and makes one sign of a doubled hyphen or quote.
    text = re.sub(r"[^ -ÿ−]", lambda match: f"<U+{ord(match[0]):04X}>", printable(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(_LATEX_ESCAPES))


def _latex_table(table: TextTable) -> str:
    def cell(text: str) -> str:
        return _INTERVAL.sub(r"\\stacked{\1}{\2}", _latex(text))

    header, *rows = (
        " & ".join([*map(_latex, row[: table.name_columns]), *map(cell, row[table.name_columns :])]) + r" \\"
        for row in (table.header, *table.rows)
    )
    columns = "l" * table.name_columns + "r" * (len(table.header) - table.name_columns)
    kind = "longtable" if table.folded else "tabular"  # only a long table may break across pages
    start = [rf"{{\small\begin{{{kind}}}{{{columns}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*start, *rows, r"\bottomrule", rf"\end{{{kind}}}}}"])


def to_html(blocks: Sequence[Block]) -> str:
    tags = {"title": "h1", "heading": "h2", "subheading": "h3"}
    parts = []
    for block in blocks:
        if isinstance(block, Text):
            tag = tags.get(block.role, "p")
            lead = f"<strong>{_html(block.lead)}</strong>" if block.lead else ""
            parts.append(f'<{tag} class="{block.role}">{lead}{_html(block.text)}</{tag}>')
        elif isinstance(block, TextTable):
            table, summary = _html_table(block), f"<summary>{_html(block.folded)}</summary>"
            parts.append(f"<details>{summary}{table}</details>" if block.folded else table)
        else:
            parts += [f"<h3>{_html(block.heading)}</h3>"] if block.heading else []
            caption = f"<figcaption>{_html(block.caption)}</figcaption>"
            parts.append(f'<figure><div class="scroll">{block.svg}</div>{caption}</figure>')
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return page.replace("<main></main>", "\n".join(["<main>", *parts, "</main>"]))


def _html(text: str) -> str:
    return html.escape(printable(text))


def _html_table(table: TextTable) -> str:
    def cell(tag: str, column: int, text: str) -> str:
        if column < table.name_columns:
            return f'<{tag} class="name">{_html(text)}</{tag}>'
        inner = _INTERVAL.sub(r"\1 <span>\2</span>", _html(text))
        return f"<{tag}>{inner}</{tag}>"

    def line(tag: str, cells: Sequence[str], stressed: bool = False) -> str:
        inner = "".join(cell(tag, column, text) for column, text in enumerate(cells))
        return f'<tr class="stressed">{inner}</tr>' if stressed else f"<tr>{inner}</tr>"

    body = "\n".join(line("td", row, index in table.stressed) for index, row in enumerate(table.rows))
    head = line("th", table.header)
    return f'<div class="scroll"><table>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody></table></div>'


def to_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    def cell(value: str | float | None) -> str | float | None:
        return spreadsheet_text(value) if isinstance(value, str) else value

    def line(cells: Iterable[str | float | None]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(cells)  # it quotes a lone \r only if its own lines end in \r\n
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, [header, *(map(cell, row) for row in rows)]))
