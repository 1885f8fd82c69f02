"""An oracle for a team with a Label Studio server."""

import base64
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from instep._support import checks, files
from instep.active import _tasks
from instep.active._labelling.label_studio_api import Api, Unreachable
from instep.active._labelling.shown import parts_shown
from instep.active._labelling.vocabulary import class_names
from instep.active._labels import Erased
from instep.active._people import Answer, PersonOracle, Query, first_problems, say

_SECONDS_BETWEEN_LOOKS = 2.0
_CHARACTERS_OF_AN_IMPORT = 1 << 20  # Or one task. Proxies limit the size of a request.
_TITLE_LENGTHS = range(3, 51)
_TICKET = "instep_ticket"
_ANNOTATIONS = "id,annotations,result,was_cancelled,updated_at"  # Without the images.


class LabelStudioOracle(PersonOracle):
    """An oracle for `Loop` that asks people through a Label Studio server. Local.

    Each sample becomes one task, also after a restart. Its newest annotation is its label, and a
    task that was only skipped gives None. A server that is down is awaited. It needs the extra
    `instep[label]`.

    Args:
        url: The server's address, such as "http://localhost:8080".
        token: A personal access token or a legacy one. It is never printed or stored.
        project: A title of 3 to 50 characters. The project is made if there is none.
        show: `show(id)` returns what the person must see: an image (tensor, array, PIL image or
            path), a text, or a list of those. A task has them as `$image`, `$image2`, ... and
            `$text`, `$text2`, ..., and the id as `$sample`.
        classes: Names to choose one of; the label is its index. For the task "multilabel" several
            are chosen, and the label is a tensor with a 1 or a 0 for each class.
        config: Instead of `classes`, the XML of a new project's labelling interface. The task
            "regression" needs neither, and gets a number field.
        parse: With `config`, a function from an annotation's "result" list to the label. Its
            ValueError is reported with the task. By default the label is that list.

    Attributes:
        classes: The names as a list of strings, or None.

    Raises:
        TypeError, ValueError: An argument is wrong.
        instep.Error: When it is asked, the server refuses the token or a request.

    Notes:
        - New classes are added to the project, and an unknown one is reported and awaited. With
          `wait=False`, a server that is down ends the loop.
        - The model's guess is the task's prediction, which a new project does not fill in.
        - Images travel inside the tasks, and so lie in Label Studio's database.

    Example:
        ```python
        config = (
            '<View><Image name="image" value="$image"/><RectangleLabels name="box" toName="image">'
            '<Label value="car"/></RectangleLabels></View>'
        )


        def boxes(result):  # In per cent of the image.
            return [[box["value"][key] for key in ("x", "y", "width", "height")] for box in result]


        oracle = LabelStudioOracle(
            url, token, project="Cars", show=paths.__getitem__, config=config, parse=boxes
        )
        ```
    """

    def __init__(
        self,
        url: str,
        token: str,
        *,
        project: str,
        show: Callable[[int], Any],
        classes: Iterable[Any] | None = None,
        config: str | None = None,
        parse: Callable[[list[dict[str, Any]]], Any] | None = None,
    ) -> None:
        self._api = Api(url, token)
        self._title = checks.instance("project", project, str, "a title").strip()
        if len(self._title) not in _TITLE_LENGTHS:
            raise ValueError(f"project must have 3 to 50 characters, not {len(self._title)}")
        self._show = checks.function("show", show)
        if classes is not None and (config is not None or parse is not None):
            raise TypeError("config and parse are for labels without classes")
        self.classes = None if classes is None else class_names(classes)
        self._config = config and checks.instance("config", config, str, "a string of XML")
        self._parse = None if parse is None else checks.function("parse", parse)
        self._project: dict[str, Any] | None = None
        self._tickets: dict[int, str | None] = {}
        """By the number of the task. None for a task that somebody else has added."""
        self._said = ""

    def _follow(self, query: Query) -> Iterator[list[Answer]]:
        if not (self.classes or self._config or self._parse or query.task == "regression"):
            raise TypeError("LabelStudioOracle needs classes, or config and parse")
        while True:
            start, pause = time.monotonic(), _SECONDS_BETWEEN_LOOKS
            try:
                annotations = self._exchange(query)
            except Unreachable as error:
                waits = "; waiting for it" * query.wait
                self._say(f"Label Studio at {self._api.url} does not answer ({error}){waits}")
            else:
                pause = max(pause, min(3 * (time.monotonic() - start), 30))  # Spares the server.
                answers, problems = self._answers(annotations, query)
                yield answers
                if self._report(answers, problems, query):
                    return
            if not query.wait:
                return
            time.sleep(pause)

    def _exchange(self, query: Query) -> dict[str, list[dict[str, Any]]]:
        """Adds the tasks that are missing, and returns the annotations by ticket."""
        self._project = self._project or self._find_project(query)
        if self._project is None:
            return {}
        project = self._project["id"]
        listing = {"project": project, "fields": "all", "include": _ANNOTATIONS}
        tasks = list(self._api.items("tasks/", "tasks", **listing))
        if any(task["id"] not in self._tickets for task in tasks):
            for task in self._api.items("tasks/", "tasks", project=project, include="id,data"):
                self._tickets[task["id"]] = task["data"].get(_TICKET)
        annotations: dict[str, list[dict[str, Any]]] = {}
        for task in tasks:
            if ticket := self._tickets.get(task["id"]):
                own = [{**each, "task": task["id"]} for each in task["annotations"]]
                annotations.setdefault(ticket, []).extend(own)
        # The server would take a task twice, so each attempt starts from what it has.
        missing = (ticket for ticket in query.wanted if ticket not in annotations)
        for batch in _batches(self._task(ticket, query) for ticket in missing):
            added = self._api.call(
                "POST", f"projects/{project}/import", batch, return_task_ids=True
            )
            tickets = [task["data"][_TICKET] for task in batch]
            numbers = self._api.found(added).get("task_ids", ())
            self._tickets.update(zip(numbers, tickets, strict=False))
        return annotations

    def _find_project(self, query: Query) -> dict[str, Any] | None:
        """Makes it only if there is something to ask."""
        alike = self._api.items("projects/", "results", title=self._title)
        named = (each for each in alike if each["title"] == self._title)
        project = min(named, key=lambda each: each["id"], default=None)
        if project is None and query.wanted:
            # A guess that is filled in beforehand gets accepted unseen.
            settings = {"title": self._title, "show_collab_predictions": False}
            settings["label_config"] = self._config or self._own_config(query)
            project = self._api.found(self._api.call("POST", "projects/", settings))
        elif project and self.classes and (config := _with_classes(project, self.classes)):
            project["label_config"] = config
            self._api.call("PATCH", f"projects/{project['id']}/", {"label_config": config})
        return project

    def _own_config(self, query: Query) -> str:
        if self._parse:
            raise ValueError(f"there is no project {self._title!r}; pass config to have it made")
        keys = dict.fromkeys(key for id in query.wanted.values() for key in self._fields(id))
        if not keys:
            raise ValueError("show returns nothing to show")
        view = ElementTree.Element("View")
        for key in keys:
            tag, size = ("Image", {"maxHeight": "50vh"}) if "image" in key else ("Text", {})
            ElementTree.SubElement(view, tag, size, name=key, value=f"${key}")
        control = {"name": "label", "toName": next(iter(keys))}
        if self.classes:
            control |= (
                {"choice": "multiple"} if query.task == "multilabel" else {"required": "true"}
            )
            _offer(
                ElementTree.SubElement(view, "Choices", control, showInline="true"), self.classes
            )
        else:
            ElementTree.SubElement(view, "Number", control, required="true", step="any")
        return ElementTree.tostring(view, encoding="unicode")

    def _fields(self, id: int) -> dict[str, str]:
        fields, counts = {}, Counter[str]()
        for part in parts_shown(self._show, id):
            kind = "text" if isinstance(part, str) else "image"
            counts[kind] += 1
            if not isinstance(part, str):
                part = f"data:image/{part.format};base64,{base64.b64encode(part.data).decode()}"
            fields[f"{kind}{counts[kind] if counts[kind] > 1 else ''}"] = part
        return fields

    def _task(self, ticket: str, query: Query) -> dict[str, Any]:
        assert self._project is not None
        id, view = query.wanted[ticket], ElementTree.fromstring(self._project["label_config"])
        is_ours = not (self._config or self._parse)
        # A sample may have fewer parts than the interface has places.
        places = [tag.get("value", "")[1:] for tag in view if tag.tag in ("Image", "Text")]
        data = {**dict.fromkeys(places * is_ours, ""), **self._fields(id)}
        task: dict[str, Any] = {"data": {**data, "sample": id, _TICKET: ticket}}
        control = view.find(".//Choices" if self.classes else ".//Number")
        if is_ours and control is not None and (guess := query.guesses.get(ticket)):
            task["predictions"] = _predictions(guess, control, self.classes)
        return task

    def _answers(
        self, annotations: dict[str, list[dict[str, Any]]], query: Query
    ) -> tuple[list[Answer], list[str]]:
        answers, problems = [], []
        for ticket, all_of_it in annotations.items():
            if ticket not in (query.known or query.wanted):
                continue
            # One person's skip does not undo another's label.
            by_age = sorted(
                all_of_it, key=lambda each: (not each["was_cancelled"], each["updated_at"])
            )
            if not by_age:
                answers.append(Answer(ticket, self._title, "", Erased))
                continue
            last = by_age[-1]
            words = f"annotation {last['id']} #{files.json_checksum(last):08x}"
            try:
                # A skipped task keeps whatever was filled in.
                label = None if last["was_cancelled"] else self._label(last["result"], query.task)
                answers.append(Answer(ticket, self._title, words, label))
            except (ValueError, LookupError) as error:
                problems.append(f"task {last['task']}: {error}")
                answers += [Answer(ticket, self._title, words, Erased)] * (ticket in query.wanted)
        return answers, problems

    def _label(self, result: list[dict[str, Any]], task: str) -> Any:
        if self._parse or self._config:
            return self._parse(result) if self._parse else result
        values = [each.get("value", {}) for each in result]
        if not self.classes:
            numbers = [value["number"] for value in values if "number" in value]
            if len(numbers) != 1 or not isinstance(numbers[0], int | float):
                raise ValueError("it needs one number")
            return numbers[0]
        names = [name for value in values for name in value.get("choices", ())]
        if unknown := [name for name in names if name not in self.classes]:
            raise ValueError(f"{reprlib.repr(unknown[0])} is not a class")
        indices = [self.classes.index(name) for name in names]
        if task == "multilabel":
            return _tasks.multi_hot(indices, len(self.classes))
        if len(indices) != 1:
            raise ValueError(f"it needs one class, but has {len(indices)}")
        return indices[0]

    def _report(self, answers: list[Answer], problems: list[str], query: Query) -> bool:
        """Returns whether all wanted labels are in."""
        count = sum(each.ticket in query.wanted and each.label is not Erased for each in answers)
        if self._project and (query.wanted or problems):
            news = f"{self._api.url}/projects/{self._project['id']}: "
            news += f"{count} of {len(query.wanted)} labels are in" * bool(query.wanted)
            news += f"{'; ' * bool(query.wanted)}correct these:" * bool(problems)
            self._say("\n  ".join([news, *first_problems(problems)]))
        return count == len(query.wanted)

    def _say(self, text: str) -> None:
        if text != self._said:
            say(text)
        self._said = text


def _batches(tasks: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    size = 0
    for task in tasks:
        size += (own := len(str(task)))
        if batch and size > _CHARACTERS_OF_AN_IMPORT:
            yield batch
            batch, size = [], own
        batch.append(task)
    yield from [batch] * bool(batch)


def _offer(choices: ElementTree.Element, names: Iterable[str]) -> None:
    for name in names:
        # In a value, $ directly before a word stands for a field. Results hold the alias.
        shown = {"value": name.replace("$", "$\u2060"), "alias": name} if "$" in name else {}
        ElementTree.SubElement(choices, "Choice", shown or {"value": name})


def _with_classes(project: dict[str, Any], classes: list[str]) -> str | None:
    """The project's interface with the classes that it lacks, if it lacks any."""
    view = ElementTree.fromstring(project["label_config"])
    if (choices := view.find(".//Choices")) is None:
        raise ValueError(f"the project {project['title']!r} offers no classes; take another title")
    offered = {each.get("alias") or each.get("value") for each in choices.iter("Choice")}
    _offer(choices, lacking := [name for name in classes if name not in offered])
    return ElementTree.tostring(view, encoding="unicode") if lacking else None


def _predictions(
    guess: _tasks.Guess, control: ElementTree.Element, classes: list[str] | None
) -> list[dict[str, Any]]:
    kind, label = control.tag.lower(), guess["label"]
    if classes:
        label = label if isinstance(label, list) else [label]
        if not label or not set(label) <= set(classes):
            return []
    names = {"from_name": control.get("name"), "to_name": control.get("toName")}
    result = [{**names, "type": kind, "value": {kind: label}}]
    return [{"model_version": "instep", "score": guess.get("confidence", 0), "result": result}]
