"""MkDocs hooks: the README is the home page, and the C++ reference is the public headers."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
HEADERS = ROOT / "include/instep"
NOTE_FOR_SOURCE_READERS = re.compile(r"^> `make docs` fills .*\n", re.MULTILINE)
PLUMBING = re.compile(
    r"^#include .*\n|^class \w+;\n|^namespace detail \{\n(?s:.*?)^\}  // namespace detail\n"
    r"|^(\}  // )?namespace instep( \{)?\n|^ private:\n(?s:.*?)(?=^\};)",
    re.MULTILINE,
)


def on_files(files: Files, config: Any) -> None:
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    markdown = NOTE_FOR_SOURCE_READERS.sub("", markdown)
    if page.file.src_uri != "reference/cpp.md":
        return markdown
    overview, _ = read(HEADERS / "instep.hpp")
    headers = set(HEADERS.glob("*.hpp")) - {HEADERS / "instep.hpp"}
    sections = []
    for header in sorted(headers, key=lambda path: (path.stem != "group", path)):
        summary, code = read(header)
        sections.append(f"## {header.name}\n\n{summary}\n```cpp\n{code}\n```")
    return "\n\n".join([markdown, overview, *sections])


def read(header: Path) -> tuple[str, str]:
    """Its opening comment as Markdown, and its public declarations."""
    comment, _, code = header.read_text().partition("#pragma once\n")
    code = re.sub(r"\n{3,}", "\n\n", PLUMBING.sub("", code)).replace("\n\n};", "\n};")
    return re.sub(r"^///? ?(@file)?", "", comment, flags=re.MULTILINE), code.strip()
