"""A comparison's tables for a paper. They need the packages booktabs and graphicx."""

import re
from collections.abc import Iterable, Iterator

from zoo.studies.judging.comparison import Comparison
from zoo.studies.judging.statistics import CONFIDENCE
from zoo.studies.reporting import display, finding, scaling
from zoo.studies.reporting.display import Table

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
# pdflatex cannot read these as Unicode.
_SYMBOLS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True))
_SYMBOLS |= {"±": "pm", "≈": "approx", "≤": "leq", "≥": "geq", "∞": "infty"}
_COMMANDS = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after a row's end, they would be its options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "−": "$-$",
    **{char: f"$\\{name}$" for char, name in _SYMBOLS.items()},
}


def escaped(text: str) -> str:
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub("-(?=-)", "-{}", line.translate(str.maketrans(_COMMANDS)))  # `--` is a dash


def arms(comparison: Comparison) -> str:
    """A table travels without its report, so it carries the finding and the notes."""
    tables = list(display.under_conditions(comparison))
    for ranking in comparison.rankings:
        caption = finding.of_ranking(ranking)
        if ranking.title:
            caption = f"{ranking.title.removesuffix('.')}: {caption}"
        tables.append(
            Table(caption, display.for_a_paper(ranking), ranking.notes + comparison.notes)
        )
    return _file(tables)


def scores(comparison: Comparison) -> str:
    tables = display.further_scores(comparison)
    return _file(table._replace(notes=comparison.all_notes) for table in tables)


def fits(comparison: Comparison) -> str:
    caption = "Power laws of loss against {} compute, with factor a and exponent −b."
    notes = [f"Intervals are {CONFIDENCE:.0%}.", scaling.COUNTING]
    laws = display.laws(comparison)
    return _file(Table(caption.format(kind), cells, notes) for kind, cells in laws.items())


def _file(tables: Iterable[Table]) -> str:
    """Empty without tables."""
    body = "\n\n".join("\n".join(_lines(table)) for table in tables)
    return body and f"% Needs \\usepackage{{booktabs, graphicx}}\n{body}\n"


def _lines(table: Table) -> Iterator[str]:
    headers = list(table.cells.columns)
    numeric = [header.startswith(">") for header in headers]
    yield from (r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}")
    yield rf"\caption{{{escaped(table.title)}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"  # only ever smaller
    yield rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}"
    yield r"\toprule"
    yield _row(escaped(header.removeprefix(">")) for header in headers)
    yield r"\midrule"
    for row in table.cells.values:
        pairs = zip(row, numeric, strict=True)
        yield _row(_number(cell) if right else escaped(cell) for cell, right in pairs)
    yield from (r"\bottomrule", r"\end{tabular}}")
    if table.notes:
        notes = escaped(" ".join(table.notes))
        yield rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {notes}}}"
    yield r"\end{table}"


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _number(cell: str) -> str:
    if power := re.fullmatch(r"([\d.]+)e\+(\d+)", cell):
        return rf"${power[1]} \times 10^{{{int(power[2])}}}$"
    return escaped(cell.replace("-", "−"))
