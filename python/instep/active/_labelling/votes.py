"""Which of a Label Studio task's annotations gives its label."""

from collections.abc import Callable
from typing import Any, NamedTuple

from instep.active import _labels

Annotation = dict[str, Any]

FIELDS = "result,was_cancelled,updated_at,ground_truth,last_action,reviews,completed_by"


class Verdict(NamedTuple):
    annotation: Annotation | None
    """The newest of those that won; None if none did."""
    label: Any = None
    is_tie: bool = False
    problems: tuple[str, ...] = ()


def verdict(
    annotations: list[Annotation], read: Callable[[Annotation], Any], quorum: int
) -> Verdict:
    """The ground truth counts first, then the majority of at least `quorum` people."""
    # One person's skip undoes no label, not even their own.
    by_age = sorted(annotations, key=lambda each: (not each["was_cancelled"], each["updated_at"]))
    standing = [each for each in by_age if not _is_rejected(each)]
    truths = [each for each in standing if each.get("ground_truth") and not each["was_cancelled"]]
    by_person = {author(each) or each["id"]: each for each in standing}
    if not truths and len(by_person) < max(quorum, 1):
        return Verdict(None)
    votes = truths or [x for x in standing if x is by_person[author(x) or x["id"]]]
    if all(each["was_cancelled"] for each in votes):
        return Verdict(votes[-1])
    camps: list[tuple[Any, list[Annotation]]] = []
    problems = []
    for vote in (each for each in votes if not each["was_cancelled"]):
        try:
            label = read(vote)
        except (ValueError, LookupError) as error:
            problems.append(f"task {vote['task']}: {error}")
            continue
        if (camp := next((x for x in camps if _labels.same(0, x[0], label)), None)) is None:
            camps.append(camp := (label, []))
        camp[1].append(vote)
    if not camps:
        return Verdict(None, problems=tuple(problems))
    (label, winners), *others = sorted(camps, key=lambda camp: -len(camp[1]))
    if others and len(others[0][1]) == len(winners):
        remedy = "keep one ground truth" if truths else "add one, or mark one as ground truth"
        tie = f"task {winners[0]['task']}: its annotations are in a tie; {remedy}"
        return Verdict(None, is_tie=True, problems=(*problems, tie))
    return Verdict(winners[-1], label, problems=tuple(problems))


def author(annotation: Annotation) -> str | None:
    person = annotation.get("completed_by")
    if isinstance(person, dict):
        return str(person.get("email") or f"user {person.get('id')}")
    return None if person is None else f"user {person}"


def _is_rejected(annotation: Annotation) -> bool:
    """By a reviewer, and not mended since."""
    if action := annotation.get("last_action"):
        return bool(action == "rejected")
    reviews = sorted(annotation.get("reviews") or (), key=lambda each: each.get("created_at", ""))
    return bool(reviews) and reviews[-1].get("accepted") is False
