"""The programs that the README and the manual show, and the demo."""

import contextlib
import inspect
import io
import os
import re
import runpy

import pytest

import instep
from harness import ROOT, run, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [instep, instep.active, instep.federated]
# test_trainers.py runs the programs of docs/trainers.md.
WORKFLOWS = ["train", "prepare-and-predict", "active-learning", "federated-learning"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def printed(program, ranks, folder):
    """What each rank prints when it runs `program` as a script."""
    (script := folder / "program.py").write_text(program)

    def job():
        os.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        return output.getvalue()

    return run(job, ranks, backend=None)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WORKFLOWS)])
@pytest.mark.slow
def test_whole_programs_check_their_own_results(page, tmp_path):
    opening, *others = blocks(page, "python")
    for program in [opening, *(each for each in others if "import instep" in each)]:
        assert "assert" in program
        printed(program, 2, tmp_path)


def start_script(mark):
    """One side of the first guide's diff: "-" for DDP's script, "+" for instep's."""
    (diff,) = blocks("docs/start.md", "diff")
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in ("", " ", mark))


def test_the_ddp_script_counts_a_sample_twice(tmp_path):
    assert "of 1002 are right" in printed(start_script("-"), 2, tmp_path)[0]


def test_the_ported_script_prints_the_same_on_any_ranks(tmp_path):
    (line,) = {each for ranks in (1, 3) for each in printed(start_script("+"), ranks, tmp_path)}
    assert int(re.fullmatch(r"(\d+) of 1001 are right\n", line)[1]) > 950


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = "benchmarks|bindings|examples|include|python|src|tests"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def public_objects():
    for module in MODULES:
        for name in module.__all__:
            if callable(found := getattr(module, name)):
                yield pytest.param(found, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_lists_every_public_name(module):
    page = ROOT / f"docs/reference/{module.__name__.split('.')[-1]}.md"
    listed = re.findall(r"^::: .*\.(\w+)$", page.read_text(), re.MULTILINE)
    public = [getattr(module, name) for name in module.__all__]
    assert {each.__name__ for each in public if callable(each)} <= set(listed)


@pytest.mark.parametrize("found", list(public_objects()))
def test_help_explains_every_parameter_and_method(found):
    text = found.__doc__
    assert text
    if inspect.isclass(found):
        members = vars(found).items()
        assert [name for name, each in members if is_undocumented(name, each)] == []
    only_instep_makes = (Exception, instep.Prepared)
    if not (inspect.isclass(found) and issubclass(found, only_instep_makes)):
        parameters = inspect.signature(found).parameters
        assert [name for name in parameters if not re.search(rf"\b{name}\b", text)] == []


def is_undocumented(name, member):
    is_call = inspect.isfunction(member) or isinstance(member, property)
    return is_call and not name.startswith("_") and not inspect.getdoc(member)


@pytest.mark.slow
def test_the_demo_learns_on_both_backends():
    shown = torchrun("examples/ddp_digits.py", 2, "--epochs", 6)
    accuracies = dict(re.findall(r"(\w+) +accuracy ([\d.]+)%", shown))
    assert list(accuracies) == ["instep", "gloo"]
    assert all(float(accuracy) > 90 for accuracy in accuracies.values())
