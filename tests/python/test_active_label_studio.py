"""LabelStudioOracle against a mock or, by `make test-label-studio`, against the real server."""

import base64
import contextlib
import io
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
import requests
import torch
from PIL import Image
from werkzeug.serving import make_server

import instep
from active_kit import impatient, visit  # noqa: F401
from harness import free_port
from instep.active import LabelStudioOracle, read_labels
from instep.active._labelling import label_studio as oracle_module
from instep.active._labelling import label_studio_api
from label_studio_mock import LEGACY_TOKEN, label_studio

POOL = torch.arange(8.0)[:, None, None].expand(8, 2, 3) / 255
CLASSES = ["cat", '<dog & "co">', "$5"]
BOXES = """<View><Image name="i" value="$image"/>
<RectangleLabels name="box" toName="i"><Label value="car"/></RectangleLabels></View>"""


@contextlib.contextmanager
def mock(port):
    server = make_server("127.0.0.1", port, label_studio())
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield
    server.shutdown()
    server.server_close()


@contextlib.contextmanager
def real(port, program, folder):
    settings = {"COLLECT_ANALYTICS": "false", "LATEST_VERSION_CHECK": "false"}
    settings |= {"SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": "", "LABEL_STUDIO_BASE_DATA_DIR": folder}
    words = f"start --no-browser --internal-host 127.0.0.1 --port {port} --enable-legacy-api-token"
    words += f" --username test@example.com --password only-a-test --user-token {LEGACY_TOKEN}"
    options = {"env": {**os.environ, **settings}, "start_new_session": True}
    with subprocess.Popen([program, *words.split()], **options) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None
                time.sleep(0.5)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, program = free_port(), os.environ.get("LABEL_STUDIO")
    with real(port, program, str(tmp_path_factory.mktemp("data"))) if program else mock(port):
        yield f"http://127.0.0.1:{port}"


class Team:
    """The people of one project, and the script that asks them."""

    def __init__(self, url, folder):
        self.url, self.folder, self.title = url, folder, folder.name

    def call(self, method, path, body=None, **query):
        headers = {"Authorization": f"Token {LEGACY_TOKEN}"}
        response = requests.request(
            method, f"{self.url}/api/{path}", json=body, params=query, headers=headers, timeout=60
        )
        response.raise_for_status()
        return response.content and response.json()

    def project(self):
        alike = self.call("GET", "projects/", title=self.title)["results"]
        (project,) = (each for each in alike if each["title"] == self.title)
        return project

    def tasks(self):
        tasks = self.call("GET", "tasks/", project=self.project()["id"], fields="all")["tasks"]
        return sorted(tasks, key=lambda each: each["id"])

    def annotate(self, task, *choices, kind="choices", value=None, **fields):
        names = {"from_name": "label", "to_name": "image", "type": kind}
        result = [{**names, "value": value or {"choices": list(choices)}}]
        return self.call("POST", f"tasks/{task['id']}/annotations/", {"result": result, **fields})

    def oracle(self, pool=POOL, token=LEGACY_TOKEN, **options):
        defaults = {"project": self.title, "show": pool.__getitem__, "classes": CLASSES}
        return LabelStudioOracle(self.url, token, **{**defaults, **options})

    def go(self, pool=POOL, predict_fn=None, loop=None, **options):
        """All labels by the grey of their sample, and how many are open."""
        oracle = self.oracle(pool, **options)
        _, pending = visit(self.folder, pool, oracle, predict_fn, **loop or {})
        labels = read_labels(self.folder / "journal").items()
        return {round(255 * float(pool[id, 0, 0])): label for id, label in labels}, len(pending)


@pytest.fixture
def team(url, tmp_path):
    return Team(url, tmp_path)


def grey(task):
    return Image.open(io.BytesIO(base64.b64decode(task["data"]["image"][22:]))).getpixel((0, 0))


def test_a_run_with_restarts_skips_faults_and_corrections(team, monkeypatch, capsys):
    def logits(batch):
        return torch.tensor([0.0, 0, 2]).expand(len(batch), 3)

    monkeypatch.setattr(label_studio_api, "_PAGE_SIZE", 2)
    team.call("POST", "projects/", {"title": f"{team.title} too", "label_config": BOXES})
    assert team.go() == team.go(POOL.flip(0)) == ({}, 2)
    one, two = team.tasks()
    first = team.annotate(one, CLASSES[1])
    team.annotate(two, "bird")
    assert team.go() == ({grey(one): 1}, 1)
    assert f"task {two['id']}: 'bird' is not a class" in capsys.readouterr().err
    team.annotate(two, "cat")
    team.annotate(two, "$5", was_cancelled=True)
    assert team.go(POOL.roll(3, 0), logits) == ({grey(one): 1, grey(two): 0}, 2)
    *_, three, four = team.tasks()
    (guess,) = three["predictions"]
    assert (guess["result"][0]["value"], guess["score"]) == ({"choices": ["$5"]}, 0.787)
    assert team.project()["show_collab_predictions"] is False
    team.annotate(three, "$5", was_cancelled=True)
    last = team.annotate(four, "$5")
    first["result"][0]["value"]["choices"] = ["$5"]
    team.call("PATCH", f"annotations/{first['id']}/", {"result": first["result"]})
    labels = {grey(one): 2, grey(two): 0, grey(three): None}
    assert team.go(loop={"budget": 3}) == ({**labels, grey(four): 2}, 0)
    team.call("DELETE", f"annotations/{last['id']}/")
    assert team.go(loop={"budget": 3}) == (labels, 1)
    assert len(team.tasks()) == 4


def test_a_new_class_is_offered_and_names_stay_text(team):
    team.go()
    team.go(classes=["ant", *CLASSES])
    choices = ElementTree.fromstring(team.project()["label_config"]).iter("Choice")
    assert [each.get("alias", each.get("value")) for each in choices] == [*CLASSES, "ant"]


def test_boxes_numbers_and_several_classes(team):
    box = {"x": 1, "y": 2, "width": 3, "height": 4, "rectanglelabels": ["car"]}
    own = {"classes": None, "config": BOXES, "parse": lambda result: result[0]["value"]["width"]}
    for task, options, kind, value, label in [
        ("segmentation", own, "rectanglelabels", box, "3"),
        ("regression", {"classes": None}, "number", {"number": 4}, "4.0"),
        ("multilabel", {}, "choices", {"choices": ["$5", "cat"]}, "tensor([1., 0., 1.])"),
    ]:
        part = Team(team.url, team.folder / task)
        options = {**options, "loop": {"task": task, "per_round": 1}}
        options["loop"]["strategy"] = "variance" if task == "regression" else "margin"
        shape = (3, 1) if task == "segmentation" else (3,)
        options["predict_fn"] = lambda x, s=shape: (x[:, 0] + torch.tensor([2, -1, 3])).view(-1, *s)
        part.go(**options)
        part.annotate(part.tasks()[0], kind=kind, value=value)
        assert list(map(repr, part.go(**options)[0].values())) == [label]
        assert len(part.tasks()[1]["predictions"]) == (task != "segmentation")


def test_samples_may_have_differing_parts(team):
    visit(team.folder, "ab", team.oracle(show=lambda id: ["<b>", POOL[0], "$x"][: 1 + 2 * id]))
    data = {task["data"]["sample"]: task["data"] for task in team.tasks()}
    assert [(data[id]["text"], data[id]["text2"]) for id in (0, 1)] == [("<b>", ""), ("<b>", "$x")]


def test_an_import_whose_answer_is_lost_is_not_made_twice(team, monkeypatch, capsys):
    send, imports = requests.request, []

    def lossy(method, url, **options):
        response = send(method, url, **options)
        if url.endswith("import"):
            imports.append(url)
            team.annotate(team.tasks()[-1], "cat")
            raise requests.ConnectionError
        return response

    monkeypatch.setattr(requests, "request", lossy)
    monkeypatch.setattr(oracle_module, "_CHARACTERS_OF_AN_IMPORT", 1)
    assert list(team.oracle()([5, 6])) == [(5, 0), (6, 0)]
    assert len(imports) == len(team.tasks()) == 2
    assert "does not answer (ConnectionError); waiting" in capsys.readouterr().err


def test_a_server_that_is_down_is_awaited(tmp_path, capsys):
    team, said = Team(f"http://127.0.0.1:{(port := free_port())}", tmp_path), ""
    assert team.go() == ({}, 2)
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(list, team.oracle()([1]))
        while "; waiting for it" not in (said := said + capsys.readouterr().err):
            assert not answers.done()
            time.sleep(0.01)
        with mock(port):
            while "0 of 1 labels" not in (said := said + capsys.readouterr().err):
                assert not answers.done()
                time.sleep(0.01)
            team.annotate(team.tasks()[0], "cat")
            assert answers.result(60) == [(1, 0)]


def test_both_kinds_of_token_work_and_stay_secret(team, capsys):
    personal = team.call("POST", "token/")["token"]
    oracle = team.oracle(token=personal)
    visit(team.folder, POOL, oracle)
    oracle._api._authorization += "x"  # The server answers as it does to one that has expired.
    team.annotate(team.tasks()[0], "cat")
    assert len(visit(team.folder, POOL, oracle)[1]) == 1
    said = capsys.readouterr().err + (team.folder / "journal/journal.jsonl").read_text()
    for wrong in (personal[:-4], LEGACY_TOKEN[:-4]):
        with pytest.raises(instep.Error, match="refuses the token") as caught:
            team.go(token=wrong)
        assert wrong not in said + str(caught.value)


def test_bad_arguments_are_refused(team):
    for options, message in [
        ({"project": "x" * 51}, "3 to 50 characters"),
        ({"token": "two\nlines"}, "^token must be an access token"),
        ({"config": BOXES}, "without classes"),
        ({"classes": None}, "needs classes, or config"),
        ({"show": None}, "show must be callable"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            team.go(**options)
    with pytest.raises(ValueError, match="address alone"):
        Team("localhost:8080", team.folder).oracle()
    with pytest.raises(instep.Error, match=r"refuses a request: .*key is expected"):
        team.go(classes=None, config=BOXES, show=str)
