"""A report's tables, in the readers of their formats."""

import csv
import html
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import tapeformer
from markdown_it import MarkdownIt

NAMES = ["=1+1", "[a](b) *c* | <i>`d`</i> _e_ &amp; \\", "*\\input{x} 5% $y^2$ #1 & a_b ~ -- '' βΔ≤"]
TINY = {"model": {"layers": 1, "width": 16, "heads": 2, "context": 16}, "train": {"steps": 3, "batch_size": 2}}


@pytest.fixture(scope="module")
def sweep(text_file, tmp_path_factory):
    arms = {name: {"optimizer.lr": 0.01 * (i + 1)} for i, name in enumerate(NAMES)}
    plan = {"set": TINY, "arms": arms, "grid": {"seed": [1, 2, 3]}}
    return tapeformer.sweep(plan, data=text_file, out=tmp_path_factory.mktemp("tables") / "sweep", quiet=True)


def figures(sweep):
    losses = [[run.summary["val_loss"] for run in sweep.runs[i : i + 3]] for i in (0, 3, 6)]
    return [(statistics.mean(own), statistics.stdev(own)) for own in losses]


def test_csv_has_every_digit_and_no_formula(sweep, tmp_path):
    tapeformer.report(sweep, table=tmp_path / "t.csv")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row["arm"] for row in rows] == ["'=1+1", *NAMES[1:]]
    for row, expected in zip(rows, figures(sweep), strict=True):
        assert (float(row["val_loss_mean"]), float(row["val_loss_deviation"])) == pytest.approx(expected, 1e-9)
        assert row["seeds"] == "3"


def test_markdown_shows_each_name_as_it_was_typed(sweep, tmp_path):
    tapeformer.report(sweep, table=tmp_path / "t.md")
    page = MarkdownIt().enable(["table", "strikethrough"]).render((tmp_path / "t.md").read_text())
    cells = re.findall("<td>(.*)</td>", page)
    assert "<" not in "".join(cells)
    assert [html.unescape(cell) for cell in cells[::4]] == NAMES
    assert cells[1::4] == [f"{mean:.3f} ± {deviation:.3f}" for mean, deviation in figures(sweep)]


def test_latex_has_no_command_of_the_users(sweep, tmp_path):
    tapeformer.report(sweep, table=tmp_path / "t.tex")
    text = (tmp_path / "t.tex").read_text()
    assert r"{*}\textbackslash{}input\{x\} 5\% \$y\textasciicircum{}2\$ \#1 \& a\_b" in text
    assert [len(re.findall(r"(?<!\\)&", line)) for line in text.splitlines() if line.endswith(r"\\")] == [3] * 4


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler")
def test_latex_compiles_and_shows_the_figures(sweep, tmp_path):
    tapeformer.report(sweep, table=tmp_path / "t.tex")
    Path(tmp_path, "a.tex").write_text(r"\documentclass{article}\begin{document}\tiny\input{t}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    shown = subprocess.check_output(["pdftotext", "-layout", "a.pdf", "-"], cwd=tmp_path, text=True)
    assert "input{x} 5%" in shown and "[a](b) *c* | <i>" in shown
    assert all(f"{mean:.3f}" in shown for mean, _ in figures(sweep))
