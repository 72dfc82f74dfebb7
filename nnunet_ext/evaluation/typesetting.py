"""Tables for papers and notes. The first row holds the titles, and numbers follow the text columns."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def markdown_table(rows: Rows, text_columns: int) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(cell.split()))

    cells = [[*map(escaped, row[:text_columns]), *row[text_columns:]] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * width if n < text_columns else "-" * (width - 1) + ":" for n, width in enumerate(widths)]
    padded = (
        [cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(row)]
        for row in [cells[0], rule, *cells[1:]]
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in padded)


def latex_table(rows: Rows, text_columns: int) -> str:
    """Needs the booktabs package."""
    titles, *body = (
        " & ".join(" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in row) + r" \\"
        for row in rows
    )
    alignment = "l" * text_columns + "r" * (len(rows[0]) - text_columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", titles, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
