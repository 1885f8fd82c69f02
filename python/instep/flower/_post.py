"""Gets a message to a site, and its reply back, whatever happens to the site's node meanwhile."""

import dataclasses
import itertools
import os
import sys
import time
from collections.abc import Collection
from typing import NamedTuple

from flwr.app import Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from instep._support.errors import Error
from instep.flower._wire import unpack

FIRST_QUERY = 15.0
"""Seconds until a silent node is asked whether it still has its task."""
_LAST_QUERY = 600.0
_SHORTEST_LIFE = 120.0
_TASK_LIFE = 365 * 86400.0  # Flower's 12 hours would end a long turn.
_PAUSES = 0.005, 0.5
_MOST_CRASHES = 3
_APP_ERRORS = (
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
    ErrorCode.INVALID_FAB,
)


def shown(text: object) -> str:
    """A site's words, as one line of text that cannot steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:1000])


@dataclasses.dataclass(eq=False)
class _Job:
    site: int
    kind: str
    content: RecordDict
    crashes: int = 0


class _Sent(NamedTuple):
    node: int
    job: _Job | None
    """None for a query."""
    order: int
    time: float
    life: float


@dataclasses.dataclass
class _Node:
    site: int | None = None
    task: _Sent | None = None
    """It gets no other meanwhile, so that a slow site never has a backlog."""
    next_query: float = 0
    interval: float = 0
    slowest: float = 0
    """Of its answers. A query costs a site the start of a process, so none comes sooner."""
    heard: int = -1
    """The order of the last message that it has answered."""
    named: int = -1
    """The order from which it is known as its site."""
    trouble: str = ""


class Post:
    """A node says which site it is in every reply, and takes its messages in order.

    Flower does not notice that a node which restarts quickly has lost its task. So a silent node
    gets a query now and then; if that is answered first, the task is sent again.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._nodes: dict[int, _Node] = {}
        self._jobs: dict[int, _Job] = {}
        self._sent: dict[str, _Sent] = {}
        self._orders = itertools.count()
        self._pause = _PAUSES[0]
        self._reports: dict[int, float] = {}
        self._report_after = float(os.environ.get("INSTEP_REPORT_AFTER") or 60)

    def send(self, site: int, kind: str, content: RecordDict) -> None:
        """In place of the site's last message, whose reply is dropped if it is yet to come."""
        self._jobs[site] = _Job(site, kind, content)
        self._reports.pop(site, None)
        self._pause = _PAUSES[0]
        self._dispatch()

    def cancel(self) -> None:
        self._jobs.clear()
        self._reports.clear()

    def present(self) -> dict[int, int]:
        """The node of each site that has exactly one."""
        return {site: ids[0] for site, ids in self._claims().items() if len(ids) == 1}

    def poll(self) -> list[tuple[int, RecordDict | str]]:
        """Each site's reply or error that has come. If there is none, this pauses briefly."""
        listed, now = set(self._grid.get_node_ids()), time.monotonic()
        replies = list(self._grid.pull_messages(list(self._sent))) if self._sent else []
        by_id = {each.metadata.reply_to_message_id: each for each in replies}
        answered = [(self._sent.pop(id), by_id[id]) for id in list(self._sent) if id in by_id]
        arrived = list(filter(None, (self._take(sent, reply) for sent, reply in answered)))
        self._nodes = {id: self._nodes.get(id) or _Node() for id in listed}
        self._sent = {id: each for id, each in self._sent.items() if self._matters(each, now)}
        self._query(now)
        self._dispatch()
        if answered:
            self._pause = _PAUSES[0]
        else:
            time.sleep(self._pause)
            self._pause = min(self._pause * 1.5, _PAUSES[1])
        return arrived

    def report(self, call: str, waits: dict[int, float]) -> None:
        """Names the sites that have been awaited for long, at doubling intervals."""
        for site, seconds in sorted(waits.items()):
            if seconds >= self._reports.get(site, self._report_after):
                self._reports[site] = 2 * seconds
                line = f"instep: {call}() has waited {seconds:.0f} s for {self.describe([site])}"
                print(line, file=sys.stderr, flush=True)

    def describe(self, sites: Collection[int]) -> str:
        claims, words = self._claims(), []
        for site in sorted(sites):
            match claims.get(site, []):
                case []:
                    words.append(f"site {site}, which is not connected")
                case [node]:
                    words.append(f"site {site}, whose node {node} has not answered")
                case nodes:
                    words.append(f"site {site}, until only one of its nodes {nodes} is left")
        if not claims.keys() >= set(sites):
            words += [f"node {id} {n.trouble}" for id, n in self._nodes.items() if n.trouble]
        return "; ".join(words)

    def _claims(self) -> dict[int, list[int]]:
        claims: dict[int, list[int]] = {}
        for id, node in self._nodes.items():
            if node.site is not None:
                claims.setdefault(node.site, []).append(id)
        return claims

    def _matters(self, sent: _Sent, now: float) -> bool:
        if sent.job and self._jobs.get(sent.job.site) is sent.job:
            return True
        node = self._nodes.get(sent.node)
        return node is not None and (node.task is sent if sent.job else now < sent.time + sent.life)

    def _take(self, sent: _Sent, reply: Message) -> tuple[int, RecordDict | str] | None:
        node, job = self._nodes.get(sent.node) or _Node(), sent.job
        result = self._error_of(node, sent, reply) if reply.has_error() else reply.content
        if isinstance(result, RecordDict) and (job or node.site is None):
            node.slowest = max(node.slowest, time.monotonic() - sent.time)
        if node.task and node.task.order <= sent.order and (job or result is not None):
            node.task = None
        if isinstance(result, RecordDict) and not self._identify(node, sent, result):
            return None
        if result is None or job is None or self._jobs.get(job.site) is not job:
            return None
        node.interval = 0
        return self._jobs.pop(job.site).site, result

    def _error_of(self, node: _Node, sent: _Sent, reply: Message) -> str | None:
        """None if the fault is the network's or the machine's, so that another try may succeed."""
        code, reason = reply.error.code, shown(reply.error.reason)
        if sent.job and code == ErrorCode.CLIENT_APP_CRASHED:
            sent.job.crashes += 1
            if sent.job.crashes >= _MOST_CRASHES:
                return f"its process ended {_MOST_CRASHES} times in one turn: {reason}"
        elif code in _APP_ERRORS:
            node.trouble = "" if sent.job else f"says: {reason}"
            return reason
        elif sent.job or code == ErrorCode.NODE_UNAVAILABLE:
            node.site, node.next_query = None, time.monotonic() + FIRST_QUERY / 15
        return None

    def _identify(self, node: _Node, sent: _Sent, content: RecordDict) -> bool:
        """False if the reply is of another site than the task's. An unfit one is the task's."""
        try:
            if type(site := unpack(content, "site")) is not int:
                raise ValueError("it names no site")
        except ValueError as error:
            node.trouble = f"gave an unfit reply: {shown(error)}"
            return True
        if site != node.site:
            node.site, node.named, node.interval = site, next(self._orders), 0
            for rival in self._claims().get(site, []):
                self._nodes[rival].next_query = 0
        node.heard, node.trouble = sent.order, f"is site {shown(site)}"
        rivals = {id: self._nodes[id] for id in self._claims().get(site, [])}
        # A node that was replaced stays listed for a minute, but answers no more.
        since = max((each.named for each in rivals.values()), default=0)
        if len(alive := sorted(id for id, each in rivals.items() if each.heard > since)) > 1:
            raise ValueError(f"the nodes {alive} both have partition-id={site}; give each its own")
        return sent.job is None or sent.job.site == site

    def _query(self, now: float) -> None:
        settled = set(self.present().values())
        for id, node in self._nodes.items():
            if (node.task or id not in settled) and now >= node.next_query:
                node.interval = min(2 * max(FIRST_QUERY, node.interval), _LAST_QUERY)
                node.next_query = now + node.interval
                self._push(id, None, max(_SHORTEST_LIFE, node.interval))

    def _dispatch(self) -> None:
        for site, id in self.present().items():
            if (node := self._nodes[id]).task is None and site in self._jobs:
                node.task = self._push(id, self._jobs[site], _TASK_LIFE)
                wait = max(FIRST_QUERY, node.interval, min(3 * node.slowest, _LAST_QUERY))
                node.next_query = node.task.time + wait

    def _push(self, node: int, job: _Job | None, life: float) -> _Sent:
        content, kind = (job.content, job.kind) if job else (RecordDict(), MessageType.QUERY)
        ids = list(self._grid.push_messages([Message(content, node, kind, ttl=life)]))
        if not ids:
            raise Error(f"the SuperLink refused a message to node {node}; its log says why")
        sent = _Sent(node, job, next(self._orders), time.monotonic(), life)
        if ids[0]:  # Or the node has just left, which the next list of nodes or a query shows.
            self._sent[ids[0]] = sent
        return sent
