"""The programs that the README and the manual show, and the demo."""

import os
import re
import runpy

import pytest

from harness import ROOT, run, torchrun

JOBS = [
    "prepare-data",
    "gather-predictions",
    "rows",
    "one-loss",
    "active-learning",
    "federated-learning",
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README", *(f"docs/{job}" for job in JOBS)])
def test_the_opening_program_runs(page, tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)[1]
    assert "assert" in program, "it should check its own result"
    (script := tmp_path / "program.py").write_text(program)

    def job():
        os.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")

    run(job, 2, backend=None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_learns_on_both_backends():
    shown = torchrun("examples/ddp_digits.py", 2, "--epochs", 6)
    accuracies = dict(re.findall(r"(\w+) +accuracy ([\d.]+)%", shown))
    assert list(accuracies) == ["instep", "gloo"]
    assert all(float(accuracy) > 90 for accuracy in accuracies.values())
