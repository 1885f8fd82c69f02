"""LabelStudioOracle against a mock or, by `make test-label-studio`, against the real server."""

import base64
import contextlib
import io
import json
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
from instep.active._labelling import brush, label_studio_api, votes
from instep.active._labelling import label_studio as oracle_module
from label_studio_mock import LEGACY_TOKEN, label_studio

POOL = torch.arange(8.0)[:, None, None].expand(8, 2, 3) / 255
CLASSES = ["cat", '<dog & "co">', "$5"]
BOXES = """<View><Image name="i" value="$image"/>
<RectangleLabels name="box" toName="i"><Label value="car"/></RectangleLabels></View>"""


@contextlib.contextmanager
def mock(port, queued=None):
    server = make_server("127.0.0.1", port, label_studio(queued))
    thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        thread.join()  # It is this thread that frees the port.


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

    def annotate(self, task, *choices, kind="choices", value=None, result=None, **fields):
        names = {"from_name": "label", "to_name": "image", "type": kind}
        result = (
            result
            if result is not None
            else [{**names, "value": value or {"choices": list(choices)}}]
        )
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
        return torch.tensor([0.0, 0, 2]) + batch[:, 0] * torch.tensor([1e-3, 0, 0])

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


@pytest.mark.parametrize(
    ("given", "quorum", "outcome"),
    [
        ("1cat 2cat 3cat 4dog", 1, "cat"),
        ("1cat* 2dog 3dog", 3, "cat"),
        ("1cat 2dog", 1, "tie"),
        ("1cat* 2dog* 3dog", 1, "tie"),
        ("1cat 1cat 2dog 1dog", 1, "dog"),
        ("1cat 2dog! 3dog!", 1, "cat"),
        ("1cat*!", 1, "open"),
        ("1cat 2cat", 3, "open"),
        ("1cat 2skip 3skip", 3, "cat"),
        ("1skip", 1, None),
    ],
)
def test_who_decides(given, quorum, outcome):
    """A digit is a person, * the ground truth, and ! a rejection."""
    annotations = [
        {"id": at, "task": 1, "updated_at": at, "completed_by": int(word[0]), "result": word[1:4]}
        | {"ground_truth": "*" in word, "was_cancelled": "skip" in word}
        | {"last_action": "rejected" if "!" in word else None}
        for at, word in enumerate(given.split())
    ]
    found = votes.verdict(annotations, lambda each: each["result"], quorum)
    assert (found.label if found.annotation else "tie" if found.is_tie else "open") == outcome


def test_a_tie_is_reported_and_awaited(tmp_path, capsys):
    with mock(port := free_port()):
        team, loop = Team(f"http://127.0.0.1:{port}", tmp_path), {"budget": 1}
        team.go(loop=loop)
        (task,) = team.tasks()
        team.annotate(task, "cat")
        assert team.go(loop=loop) == ({grey(task): 0}, 0)
        team.annotate(task, "$5", completed_by=2)
        assert team.go(loop=loop) == ({}, 1)
        assert "its annotations are in a tie" in capsys.readouterr().err
        when = team.annotate(task, "$5", completed_by=3)["updated_at"]
        assert team.go(loop=loop) == ({grey(task): 2}, 0)
    last = json.loads((tmp_path / "journal/journal.jsonl").read_text().splitlines()[-1])
    assert (last["by"], last["at"]) == ("user 3", when)


def test_a_queued_import_is_awaited_and_a_failed_one_is_an_error(tmp_path):
    with mock(port := free_port(), ["created", "in_progress", "completed"]):
        team = Team(f"http://127.0.0.1:{port}", tmp_path)
        assert team.go() == team.go() == ({}, 2) and len(team.tasks()) == 2
    with mock(port, ["in_progress", "failed"]), pytest.raises(instep.Error, match="too large"):
        team.go()


def test_masks_are_painted_corrected_and_come_back_as_tensors(team):
    pool = torch.rand(4, 200, 300, generator=torch.Generator().manual_seed(0))
    guess = torch.zeros(100, 150, dtype=torch.int64)
    guess[10:30, 20:90], guess[60:, :] = 1, 2

    def go():
        def logits(batch):  # At half the resolution.
            return torch.eye(3)[guess].permute(2, 0, 1) * (2 + batch[:, None, :1, :1])

        oracle = team.oracle(pool, classes=["none", "$liver", "spleen"])
        options = {"task": "segmentation", "budget": 2, "per_round": 1}
        return visit(team.folder, pool, oracle, logits, **options)[0]

    go()
    labels = ElementTree.fromstring(team.project()["label_config"]).find("BrushLabels")
    assert [each.get("alias", each.get("value")) for each in labels] == ["$liver", "spleen"]
    assert team.project()["show_collab_predictions"] is True
    team.annotate(team.tasks()[0], result=[])
    go()
    one, two = team.tasks()
    team.annotate(two, result=two["predictions"][0]["result"][:1])  # The spleen is rubbed out.
    masks = dict(zip((last := go()).ids, last.labels, strict=True))
    liver = (guess == 1).long().repeat_interleave(2, 0).repeat_interleave(2, 1)
    torch.testing.assert_close(masks[one["data"]["sample"]], 0 * liver)
    torch.testing.assert_close(masks[two["data"]["sample"]], liver)


def test_a_brushs_code_may_spell_out_its_bytes_and_must_fit():
    def region(bits):
        bits += "0" * (-len(bits) % 8)
        value = {"brushlabels": ["a"], "rle": list(int(bits, 2).to_bytes(len(bits) // 8, "big"))}
        return [{"original_height": 1, "original_width": 3, "value": value}]

    head = f"{12:032b}00111" + "0010" + "0011" + "0111" + "1111"
    pixels = "".join(f"{byte:08b}" for byte in [9, 0, 0, 200, 9, 0, 0, 60])
    code = head + "1" + "00" + "011" + "0" * 8 + "0" + "00" + "111" + pixels
    assert brush.mask_of(region(code), (1, 3), ["none", "a"]).tolist() == [[0, 1, 0]]
    for bits, size, message in [(code[:-20], (1, 3), "cut short"), (code, (3, 1), "another size")]:
        with pytest.raises(ValueError, match=message):
            brush.mask_of(region(bits), size, ["none", "a"])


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
        ({"classes": ["liver"], "loop": {"task": "segmentation"}}, "'background', 'liver'"),
        ({"show": lambda id: instep.active.Scan(torch.ones(5, 5, 5))}, "cannot show a volume"),
        ({"show": None}, "show must be callable"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            team.go(**options)
    with pytest.raises(ValueError, match="address alone"):
        Team("localhost:8080", team.folder).oracle()
    with pytest.raises(instep.Error, match=r"refuses a request: .*key is expected"):
        team.go(classes=None, config=BOXES, show=str)
