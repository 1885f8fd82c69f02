"""A SuperLink and its SuperNodes in one process. Flower's messages pass through protobuf."""

import collections
import dataclasses
import itertools

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto


@dataclasses.dataclass
class Node:
    app: object
    config: dict
    inbox: collections.deque = dataclasses.field(default_factory=collections.deque)
    is_listed: bool = True
    is_paused: bool = False
    tamper: object = None
    """Gets each task's message and reply, and returns the reply to deliver, if any."""


def over_the_wire(message):
    return message_from_proto(message_to_proto(message))


class Grid:
    def __init__(self, folder, app, sites=3):
        self.folder, self.app, self.nodes, self.replies = folder, app, {}, {}
        self._numbers = itertools.count(1000)
        self.tasks, self.most_open = [], 0
        self.sites = [self.connect(site) for site in range(sites)]

    def connect(self, site, app=None):
        config = {"partition-id": site, "instep-folder": str(self.folder / f"site{site}")}
        node = self.nodes[next(self._numbers)] = Node(app or self.app, config)
        return node

    def get_node_ids(self):
        return [id for id, node in self.nodes.items() if node.is_listed]

    def push_messages(self, messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = id = str(next(self._numbers))
            self.nodes[message.metadata.dst_node_id].inbox.append(over_the_wire(message))
            if message.metadata.message_type == "train":
                self.tasks.append(message)
            yield id

    def pull_messages(self, ids):
        kinds = [m.metadata.message_type for node in self.nodes.values() for m in node.inbox]
        self.most_open = max(self.most_open, kinds.count("train"))
        for id, node in list(self.nodes.items()):
            if node.inbox and not (node.is_paused and node.is_listed):
                message = node.inbox.popleft()
                if reply := self._reply(id, node, message):
                    self.replies[message.metadata.message_id] = over_the_wire(reply)
        return [self.replies.pop(id) for id in ids if id in self.replies]

    def _reply(self, id, node, message):
        if not node.is_listed:
            return Message(Error(ErrorCode.NODE_UNAVAILABLE, "offline"), reply_to=message)
        reply = node.app(message, Context(1, id, node.config, RecordDict(), {}))
        is_task = message.metadata.message_type != "query"
        return node.tamper(message, reply) if node.tamper and is_task else reply
