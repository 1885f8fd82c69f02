"""The programs that the README and the manual show, and the demo."""

import inspect
import os
import re
import runpy

import pytest

import instep
from harness import ROOT, run, torchrun

JOBS = [
    "same-bits",
    "prepare-data",
    "gather-predictions",
    "windows",
    "rows",
    "one-loss",
    "active-learning",
    "federated-learning",
    "federated-clients",
    "shared-buffers",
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
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def public_objects():
    for module in (instep, instep.active, instep.federated):
        for name in module.__all__:
            if callable(found := getattr(module, name)):
                yield pytest.param(found, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("found", list(public_objects()))
def test_help_explains_every_parameter_and_method(found):
    text = found.__doc__
    assert text
    if inspect.isclass(found):
        members = vars(found).items()
        assert [name for name, each in members if is_undocumented(name, each)] == []
    if not (inspect.isclass(found) and issubclass(found, Exception)):
        parameters = inspect.signature(found).parameters
        assert [name for name in parameters if not re.search(rf"\b{name}\b", text)] == []


def is_undocumented(name, member):
    is_call = inspect.isfunction(member) or isinstance(member, property)
    return is_call and not name.startswith("_") and not inspect.getdoc(member)


def test_the_demo_learns_on_both_backends():
    shown = torchrun("examples/ddp_digits.py", 2, "--epochs", 6)
    accuracies = dict(re.findall(r"(\w+) +accuracy ([\d.]+)%", shown))
    assert list(accuracies) == ["instep", "gloo"]
    assert all(float(accuracy) > 90 for accuracy in accuracies.values())
