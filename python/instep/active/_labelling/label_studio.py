"""An oracle for a team with a Label Studio server."""

import base64
import re
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from instep._support import checks, files
from instep._support.errors import Error
from instep.active import _labels, _tasks
from instep.active._labelling import brush, votes
from instep.active._labelling.label_studio_api import Api, Unreachable
from instep.active._labelling.shown import Picture, parts_shown
from instep.active._labelling.vocabulary import class_names
from instep.active._labels import Erased
from instep.active._people import Answer, PersonOracle, Query, first_problems, pause, say

_SECONDS_BETWEEN_LOOKS = 2.0
_CHARACTERS_OF_AN_IMPORT = 1 << 20  # Or one task. Proxies limit the size of a request.
_TITLE_LENGTHS = range(3, 51)
_TICKET = "instep_ticket"
_SIZE = "instep_size"
_ANNOTATIONS = f"id,overlap,annotations,{votes.FIELDS}"  # Without the images.
_SPELT = ("id", "result", "was_cancelled", "updated_at", "task")  # What a journal's "said" covers.
_NOTHING_TO_PAINT = 'a "segmentation" with classes needs an image from show, to paint on'
_NOT_FOR_A_DATABASE = re.compile("[\0\ud800-\udfff]")


class LabelStudioOracle(PersonOracle):
    """An oracle for `Loop` that asks people through a Label Studio server. Local.

    Each sample becomes one task, also after a restart. Its label is the ground truth's, or else
    the majority's, where each person has one vote and a rejected annotation none. A tie is reported
    and awaited, and a task that was only skipped gives None. A server that is down is awaited. It
    needs the extra `instep[label]`.

    Args:
        url: The server's address, such as "http://localhost:8080".
        token: A personal access token or a legacy one. It is never printed or stored.
        project: A title of 3 to 50 characters. The project is made if there is none.
        show: `show(id)` returns what the person must see: an image (tensor, array, PIL image or
            path), a text, or a list of those. A task has them as `$image`, `$image2`, ... and
            `$text`, `$text2`, ..., and the id as `$sample`.
        classes: Names to choose one of; the label is its index. For the task "multilabel" several
            are chosen, and the label is a tensor with a 1 or a 0 for each class. For
            "segmentation" they are painted with a brush on the first image, and the label is an
            int64 tensor of its height and width; the first class is what is left unpainted.
        config: Instead of `classes`, the XML of a new project's labelling interface. The task
            "regression" needs neither, and gets a number field.
        parse: With `config`, a function from an annotation's "result" list to the label. Its
            ValueError is reported with the task. By default the label is that list.
        guesses: If False, nobody sees the model's guess.

    Attributes:
        classes: The names as a list of strings, or None.

    Raises:
        TypeError, ValueError: An argument is wrong.
        instep.Error: When it is asked, the server refuses the token or a request, or an import
            fails.

    Notes:
        - New classes are added to the project, and an unknown one is reported and awaited. With
          `wait=False`, a server that is down ends the loop.
        - The model's guess is the task's prediction, which a new project does not fill in. A
          mask is filled in, for correction.
        - A task waits for as many people as the project's overlap asks for. Two masks, or numbers,
          agree only if they are equal. A tie that comes later takes the label back.
        - Label Studio cannot show a volume; give it slices.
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
        guesses: bool = True,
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
        self._guesses = checks.instance("guesses", guesses, bool, "True or False")
        self._tickets: dict[int, str | None] = {}
        """By the number of the task. None for a task that somebody else has added."""
        self._sizes: dict[str, list[int]] = {}
        """Of the image to paint on, by ticket."""
        self._imports: list[int] = []
        """Those that the server has queued."""
        self._verdicts: dict[str, tuple[object, votes.Verdict]] = {}
        self._said = ""

    def _accept(self, task: str) -> None:
        super()._accept(task)
        if task == "segmentation" and self.classes and len(self.classes) < 2:
            raise ValueError(
                'the first class of a "segmentation" is what is left unpainted; pass '
                f"classes={['background', *self.classes]}"
            )

    def _follow(self, query: Query) -> Iterator[list[Answer]]:
        if not (self.classes or self._config or self._parse or query.task == "regression"):
            raise TypeError("LabelStudioOracle needs classes, or config and parse")
        while True:
            seconds = _SECONDS_BETWEEN_LOOKS
            try:
                self._await_imports()
                start = time.monotonic()
                tasks = self._tasks_by_ticket(query)
                seconds = max(
                    seconds, min(3 * (time.monotonic() - start), 30)
                )  # Spares the server.
                self._add_tasks([each for each in query.wanted if each not in tasks], query)
            except Unreachable as error:
                waits = "; waiting for it" * query.wait
                self._say(f"Label Studio at {self._api.url} does not answer ({error}){waits}")
            else:
                answers, problems = self._answers(tasks, query)
                yield answers
                if self._report(answers, problems, query):
                    return
            if not query.wait:
                return
            pause(seconds)

    def _tasks_by_ticket(self, query: Query) -> dict[str, list[dict[str, Any]]]:
        self._project = self._project or self._find_project(query)
        if self._project is None:
            return {}
        project = self._project["id"]
        listing = {"project": project, "fields": "all", "include": _ANNOTATIONS}
        tasks = list(self._api.items("tasks/", "tasks", **listing))
        if any(task["id"] not in self._tickets for task in tasks):
            for task in self._api.items("tasks/", "tasks", project=project, include="id,data"):
                self._remember(task["id"], task["data"])
        found: dict[str, list[dict[str, Any]]] = {}
        for task in tasks:
            if ticket := self._tickets.get(task["id"]):
                found.setdefault(ticket, []).append(task)
        return found

    def _remember(self, number: int, data: dict[str, Any]) -> None:
        self._tickets[number] = data.get(_TICKET)
        if _SIZE in data:
            self._sizes[data[_TICKET]] = data[_SIZE]

    def _add_tasks(self, tickets: list[str], query: Query) -> None:
        """The server would take a task twice, so each attempt starts from what it has."""
        for batch in _batches(self._task(ticket, query) for ticket in tickets):
            assert self._project is not None
            path = f"projects/{self._project['id']}/import"
            added = self._api.found(self._api.call("POST", path, batch, return_task_ids=True))
            if "import" in added:
                self._imports.append(added["import"])
            for number, task in zip(added.get("task_ids", ()), batch, strict=False):
                self._remember(number, task["data"])
        self._await_imports()  # Also with wait=False, or the next run would send them again.

    def _await_imports(self) -> None:
        while self._imports and self._project:
            path = f"projects/{self._project['id']}/imports/{self._imports[0]}/"
            state = self._api.found(self._api.call("GET", path))
            if state["status"] not in ("completed", "failed"):
                self._say(f"waiting for Label Studio at {self._api.url} to import the tasks")
                pause(_SECONDS_BETWEEN_LOOKS / 2)
                continue
            del self._imports[0]
            if state["status"] == "failed":
                why = str(state.get("error") or "it gives no reason")[:500]
                raise Error(
                    f"Label Studio at {self._api.url} has failed to import the tasks: {why}"
                )

    def _paints(self, query: Query) -> bool:
        return bool(self.classes) and query.task == "segmentation"

    def _find_project(self, query: Query) -> dict[str, Any] | None:
        """Makes it only if there is something to ask."""
        alike = self._api.items("projects/", "results", title=self._title)
        named = (each for each in alike if each["title"] == self._title)
        project = min(named, key=lambda each: each["id"], default=None)
        if project is None and query.wanted:
            # A guess that is filled in beforehand gets accepted unseen, but a mask saves much work.
            settings = {"title": self._title, "show_collab_predictions": self._paints(query)}
            settings["model_version"] = "instep"
            settings["label_config"] = self._config or self._own_config(query)
            project = self._api.found(self._api.call("POST", "projects/", settings))
        elif project and (config := _with_classes(project, self.classes, self._paints(query))):
            project["label_config"] = config
            self._api.call("PATCH", f"projects/{project['id']}/", {"label_config": config})
        return project

    def _own_config(self, query: Query) -> str:
        if self._parse:
            raise ValueError(f"there is no project {self._title!r}; pass config to have it made")
        shown = (parts_shown(self._show, id) for id in query.wanted.values())
        keys = dict.fromkeys(key for parts in shown for key in _fields(parts))
        if not keys:
            raise ValueError("show returns nothing to show")
        view = ElementTree.Element("View")
        for key in keys:
            tag, size = ("Image", {"maxHeight": "50vh"}) if "image" in key else ("Text", {})
            size = {"zoom": "true"} if key == "image" and self._paints(query) else size
            ElementTree.SubElement(view, tag, size, name=key, value=f"${key}")
        control = {"name": "label", "toName": next(iter(keys))}
        if self.classes and self._paints(query):
            if "image" not in keys:
                raise ValueError(_NOTHING_TO_PAINT)
            view.insert(0, labels := ElementTree.Element("BrushLabels", control, toName="image"))
            _offer(labels, self.classes[1:])
        elif self.classes:
            control |= (
                {"choice": "multiple"} if query.task == "multilabel" else {"required": "true"}
            )
            _offer(
                ElementTree.SubElement(view, "Choices", control, showInline="true"), self.classes
            )
        else:
            ElementTree.SubElement(view, "Number", control, required="true", step="any")
        return ElementTree.tostring(view, encoding="unicode")

    def _task(self, ticket: str, query: Query) -> dict[str, Any]:
        assert self._project is not None
        id, view = query.wanted[ticket], ElementTree.fromstring(self._project["label_config"])
        is_ours = not (self._config or self._parse)
        # A sample may have fewer parts than the interface has places.
        places = [tag.get("value", "")[1:] for tag in view if tag.tag in ("Image", "Text")]
        parts = parts_shown(self._show, id)
        data = {**dict.fromkeys(places * is_ours, ""), **_fields(parts), "sample": id}
        task: dict[str, Any] = {"data": {**data, _TICKET: ticket}}
        if self._paints(query):
            if not (sizes := [part.size for part in parts if isinstance(part, Picture)]):
                raise ValueError(_NOTHING_TO_PAINT)
            task["data"][_SIZE] = sizes[0]
        tag = "BrushLabels" if self._paints(query) else "Choices" if self.classes else "Number"
        control, guess = view.find(f".//{tag}"), self._guesses and query.guesses.get(ticket)
        if is_ours and control is not None and guess:
            task["predictions"] = _predictions(
                guess, control, self.classes, task["data"].get(_SIZE)
            )
        return task

    def _answers(
        self, tasks: dict[str, list[dict[str, Any]]], query: Query
    ) -> tuple[list[Answer], list[str]]:
        answers, problems = list[Answer](), list[str]()
        for ticket in (each for each in tasks if each in (query.known or query.wanted)):
            verdict = self._verdict(ticket, tasks[ticket], query)
            problems += verdict.problems
            if won := verdict.annotation:
                spelt = {key: won[key] for key in _SPELT}
                words = f"annotation {won['id']} #{files.json_checksum(spelt):08x}"
                signature = votes.author(won), won["updated_at"]
                answers.append(Answer(ticket, self._title, words, verdict.label, *signature))
            elif verdict.is_tie or not verdict.problems or ticket in query.wanted:
                answers.append(Answer(ticket, self._title, "", Erased))
        return answers, problems

    def _verdict(self, ticket: str, tasks: list[dict[str, Any]], query: Query) -> votes.Verdict:
        """Kept while the tasks stay the same, since masks are slow to read."""
        stamp = query.task, hash(repr(tasks))
        if self._verdicts.get(ticket, (None,))[0] != stamp:
            given = [{**each, "task": task["id"]} for task in tasks for each in task["annotations"]]
            quorum = min(task.get("overlap") or 1 for task in tasks)
            found = votes.verdict(given, lambda x: self._label(x["result"], ticket, query), quorum)
            self._verdicts[ticket] = stamp, found
        return self._verdicts[ticket][1]

    def _label(self, result: list[dict[str, Any]], ticket: str, query: Query) -> Any:
        if self._parse or self._config:
            return self._parse(result) if self._parse else result
        if self.classes and self._paints(query):
            return brush.mask_of(result, self._sizes[ticket], self.classes)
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
        if query.task == "multilabel":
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


def _fields(parts: list[str | Picture]) -> dict[str, str]:
    fields, counts = {}, Counter[str]()
    for part in parts:
        if isinstance(part, str):
            kind, value = "text", _NOT_FOR_A_DATABASE.sub("\N{OPEN BOX}", part)
        elif part.volume and part.volume.values.shape[1] > 1:
            raise ValueError(
                "Label Studio cannot show a volume; show slices, or use CsvOracle's page"
            )
        else:
            kind = "image"
            value = f"data:image/{part.format};base64,{base64.b64encode(part.data).decode()}"
        counts[kind] += 1
        fields[f"{kind}{counts[kind] if counts[kind] > 1 else ''}"] = value
    return fields


def _offer(control: ElementTree.Element, names: Iterable[str]) -> None:
    for name in names:
        # In a value, $ directly before a word stands for a field. Results hold the alias.
        shown = {"value": name.replace("$", "$\u2060"), "alias": name} if "$" in name else {}
        tag = "Choice" if control.tag == "Choices" else "Label"
        ElementTree.SubElement(control, tag, shown or {"value": name})


def _with_classes(project: dict[str, Any], classes: list[str] | None, paints: bool) -> str | None:
    """The project's interface with the classes that it lacks, if it lacks any."""
    if not classes:
        return None
    view, title = ElementTree.fromstring(project["label_config"]), project["title"]
    if (control := view.find(".//BrushLabels" if paints else ".//Choices")) is None:
        what = "brush" if paints else "classes"
        raise ValueError(f"the project {title!r} offers no {what}; take another title")
    offered = {each.get("alias") or each.get("value") for each in control.iter()}
    if paints and classes[0] in offered:
        raise ValueError(
            f"the first class is what is left unpainted, but the project {title!r} paints "
            f"{classes[0]!r}; put the background first"
        )
    _offer(control, lacking := [name for name in classes[paints:] if name not in offered])
    return ElementTree.tostring(view, encoding="unicode") if lacking else None


def _predictions(
    guess: _tasks.Guess, control: ElementTree.Element, classes: list[str] | None, size: Any
) -> list[dict[str, Any]]:
    kind, label = control.tag.lower(), guess.get("label")
    if classes and "mask" in guess:
        # By name, since the list may have changed since the guess.
        named = brush.regions(_labels.decode(guess["mask"]), size, guess["classes"])
        found = [each for each in named if each["value"]["brushlabels"][0] in classes[1:]]
    elif classes:
        label = label if isinstance(label, list) else [label]
        found = [{"type": kind, "value": {kind: label}}] * (
            bool(label) and set(label) <= set(classes)
        )
    else:
        found = [{"type": kind, "value": {kind: label}}]
    names = {"from_name": control.get("name"), "to_name": control.get("toName")}
    result = [{"id": f"instep{at}", **names, **each} for at, each in enumerate(found)]
    prediction = {"model_version": "instep", "score": guess.get("confidence", 0), "result": result}
    return [prediction] * bool(result)
