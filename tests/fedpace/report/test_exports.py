"""Tables for documents, in which names stay text."""

from markdown_it import MarkdownIt

from fedpace.report import exports

NAME = "a|b *c* <i> $x_1$ & 5% \\input{f}\n[0]"
ROWS = [{"arm": NAME, "accuracy": "81.0%"}]


def test_markdown_renders_as_the_same_cells():
    tokens = MarkdownIt().enable("table").parse(exports.markdown(ROWS))
    cells = [[(c.type, c.content) for c in t.children] for t in tokens if t.type == "inline"]
    expected = "arm", "accuracy", NAME.replace("\n", " "), "81.0%"
    assert cells == [[("text", text)] for text in expected]


def test_latex_escapes_every_special_character():
    assert exports.latex(ROWS).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"arm & accuracy \\",
        r"\midrule",
        r"a\textbar{}b {*}c{*} \textless{}i\textgreater{} \$x\_1\$ \& 5\% "
        r"\textbackslash{}input\{f\} {[}0] & 81.0\% \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
