"""The labels that a person may type, and what each means."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from instep.active import _tasks
from instep.active._labelling import cells
from instep.active._labelling.cells import CellError, folded, quoted, tidy

NO_CLASS = "(none)"

_CLASSES_SHOWN = 20


def class_names(classes: Iterable[Any]) -> list[str]:
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f"classes must be a list of names, not a {type(classes).__name__}")
    names: dict[str, None] = {}
    for name in (tidy(str(each)) for each in classes):
        if name in names:
            raise ValueError(f"classes holds {name!r} twice")
        names[name] = None
    if not names or "" in names:
        raise ValueError("classes must hold at least one name, and no blank one")
    return list(names)


class Vocabulary:
    """Turns a cell into a label: a class's index, several, `parse`'s result, a number or text."""

    def __init__(
        self,
        classes: Iterable[Any] | None,
        skip: str,
        parse: Callable[[str], Any] | None = None,
        task: str = "classification",
    ) -> None:
        if parse is not None and (classes is not None or not callable(parse)):
            raise TypeError("parse must be a function, and is for labels without classes")
        if not isinstance(skip, str) or not tidy(skip):
            raise ValueError(f"skip must be a word, not {skip!r}")
        self._parse = parse
        self.names = None if classes is None else class_names(classes)
        if self.names:
            self.kind = "classes" if task == "multilabel" else "class"
        else:
            self.kind = "text" if parse else "number" if task == "regression" else "number or text"
        if self.kind == "classes" and any(";" in name for name in self.names or ()):
            raise ValueError('no class of a "multilabel" sheet may hold ";", which separates them')
        self._exact = {name: index for index, name in enumerate(self.names or ())}
        self._by_value: dict[Hashable, set[int]] = {}
        for name, index in self._exact.items():
            for value in cells.values_of(name, is_typed=True):
                self._by_value.setdefault(value, set()).add(index)
        self.skip = None if self._alike(skip) else skip
        self._folded_skip = self.skip and folded(self.skip)
        self._listed = self._list()

    def __str__(self) -> str:
        return self._listed

    def _list(self) -> str:
        names = self.names or ["a number" if self.kind == "number" else "a number or text"]
        listed = ", ".join(names[:_CLASSES_SHOWN]) + ", ..." * (len(names) > _CLASSES_SHOWN)
        if self.kind == "classes":
            listed += f"; several with ; between them; or {NO_CLASS}"
        return listed + (f"; or {self.skip} to leave the sample out" if self.skip else "")

    def read(self, cell: str, delimiter: str) -> Any:
        """None skips the sample. For several classes, the result is their sorted indices."""
        text = tidy(cell)
        if folded(text) == self._folded_skip:
            return None
        if self._parse is not None:
            return self._of_text(text, delimiter)
        if self.kind == "class":
            return self._index(cell)
        if self.kind == "classes":
            parts = text.split(";", len(self._exact)) if ";" in text else [cell]
            is_empty = folded(text) == NO_CLASS and not self._alike(text)
            return [] if is_empty else sorted({self._index(part) for part in parts if part.strip()})
        return self._of_text(text, delimiter)

    def of_answer(self, answer: Any) -> Any:
        """Like `read`, for an answer of the page. That needs no guessing."""
        match answer:
            case {"skip": True} if self.skip:
                return None
            case {"classes": list(names)} if self.names:
                indices = sorted({self._named(str(name)) for name in names})
                if self.kind == "classes" or len(indices) == 1:
                    return indices if self.kind == "classes" else indices[0]
            case {"text": str(text)} if not self.names and text.strip():
                return self._of_text(text, ",")
        raise CellError("that is no answer")

    def answer_for(self, label: Any) -> dict[str, Any]:
        if label is None:
            return {"skip": True}
        if self.names:
            indices = label if isinstance(label, list) else [label]
            return {"classes": [self.names[index] for index in indices]}
        return {"text": str(label)}

    def cell_for(self, label: Any, delimiter: str) -> str:
        """Spelt, if it can be, so that it reads the same after a spreadsheet has saved it."""
        if label is None:
            return str(cells.as_text(self.skip))
        if self.names:
            names = list(map(cells.fitted, self.answer_for(label)["classes"]))
            plain = str(cells.as_text("; ".join(names) or NO_CLASS))
            with contextlib.suppress(CellError):
                if self.read(plain, delimiter) == label:
                    return plain
            return "; ".join(f"[{name}]" for name in names)
        text = cells.fitted(" ".join(str(label).split()))
        if isinstance(label, str):
            return str(cells.as_text(text))
        return text + "0" * (len(cells.readings(text)) > 1)  # 1.234 is not 1234.

    def _of_text(self, text: str, delimiter: str) -> Any:
        if self._parse is not None:
            try:
                return self._parse(text)
            except (ValueError, LookupError) as error:
                raise CellError(f"{quoted(text)} is not a label ({error})") from None
        label = cells.number_or_text(text.strip(), delimiter)
        if self.kind == "number" and isinstance(label, str):
            raise CellError(f"{quoted(text)} is not a number")
        return float(label) if self.kind == "number" else label

    def _named(self, name: str) -> int:
        if (index := self._exact.get(name, self._exact.get(tidy(name)))) is None:
            raise CellError(f"{quoted(name)} is not a class; type one of: {self}")
        return index

    def for_loop(self, label: Any) -> Any:
        """What `read` returned, as the task's loss takes it."""
        is_several = self.kind == "classes" and label is not None
        return _tasks.multi_hot(label, len(self._exact)) if is_several else label

    def could_go_on(self, cell: str) -> bool:
        """Whether `cell` may be only the start of what was typed."""
        start = folded(tidy(cell))
        words = [folded(word) for word in (*self._exact, self.skip or "")]
        is_start = any(word != start and word.startswith(start) for word in words)
        return self.kind != "class" or is_start or any(map(str.isdigit, start))

    def _index(self, cell: str) -> int:
        text = tidy(cell)
        is_marked = text != cells.visible(cell)
        if text in self._exact and (is_marked or not cells.may_be_reformatted(text)):
            return self._exact[text]
        if text[:1] + text[-1:] == "[]" and text[1:-1] in self._exact:
            return self._exact[text[1:-1]]
        matches = self._alike(text)
        if len(matches) == 1:
            return matches[0]
        if matches and self.names:
            choices = " or ".join(f"[{self.names[index]}]" for index in matches)
            raise CellError(
                f"{quoted(text)} is not a class that can be told from others, since a spreadsheet "
                f"may have reformatted it; type {choices}, with the brackets"
            )
        raise CellError(f"{quoted(text)} is not a class; type one of: {self}")

    def _alike(self, text: str) -> list[int]:
        values = cells.values_of(text, is_typed=False)
        return sorted({index for value in values for index in self._by_value.get(value, ())})
