"""A table of text as Markdown and as LaTeX, to paste into a document."""

import re

from fedpace.common.console import inert

Rows = list[dict[str, str]]
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "·": r"$\cdot$"}
# After a line break, LaTeX would take these for its arguments.
_LATEX |= {"[": "{[}", "*": "{*}"}


def markdown(rows: Rows) -> str:
    """Return a pipe table, with all columns but the first aligned to the right."""
    head, *body = (
        [re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", cell) for cell in line] for line in _lines(rows)
    )
    rule = [":--", *["--:"] * (len(head) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))


def latex(rows: Rows) -> str:
    """Return a `tabular`, which needs the package booktabs."""
    escapes = str.maketrans(_LATEX)
    head, *body = (" & ".join(c.translate(escapes) for c in line) + r" \\" for line in _lines(rows))
    begin = f"\\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"
    return "".join(f"{line}\n" for line in lines)


def _lines(rows: Rows) -> list[list[str]]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    return [[" ".join(inert(cell).split()) for cell in line] for line in lines]
