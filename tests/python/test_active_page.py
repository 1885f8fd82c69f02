"""`instep label`, as a person uses it in Chromium, and as other programs must not."""

import base64
import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from active_kit import cells, fill, impatient, visit  # noqa: F401
from harness import free_port, torchrun
from instep._support import limits
from instep.active import CsvOracle, Loop, Scan, read_labels
from instep.active._labelling.page.server import listen

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PETS = ["cat", "dog", "fish"]
CAT, DOG = ({"classes": [name]} for name in PETS[:2])

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    """Opens a page in a person's own browser. It must load nothing from elsewhere, nor raise."""
    faults, people = [], {}

    def opened(url, name="Ann", program=browser):
        is_new = name not in people
        if is_new:
            people[name] = contexts.enter_context(program.new_context())
        page = people[name].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda each: each.url.startswith(url) or faults.append(each.url))
        page.goto(url)
        if is_new:
            page.get_by_label("Your name").fill(name)
            page.keyboard.press("Enter")
        return page

    with contextlib.ExitStack() as contexts:
        yield opened
    assert faults == []


@contextlib.contextmanager
def served(folder):
    server, token = listen(folder, 0)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    yield f"http://127.0.0.1:{server.effective_port}/{token}/"
    server.task_dispatcher.shutdown()
    server.trigger.pull_trigger(lambda: [each.close() for each in list(server._map.values())])
    thread.join(10)


@pytest.fixture
def url(tmp_path):
    with served(tmp_path) as address:
        yield address


@contextlib.contextmanager
def command_serving(folder, port):
    words = [sys.executable, "-m", "instep", "label", folder, "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [process.stdout.readline().strip() for _ in range(4)]
            assert lines[3].startswith(f"ssh -N -L {port}:127.0.0.1:{port} ")
            yield lines[1]
        finally:
            process.kill()


def press(page, keys, until_done):
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#progress")).to_contain_text(f"{until_done} of")
    expect(page.locator("#saved")).to_contain_text("Saved")


def ready(page, text="no label"):
    expect(page.locator("#single")).to_be_visible()
    expect(page.locator("#caption")).to_contain_text(text)
    return page


def typed(folder, number=1):
    return list(cells(folder / f"sheet-{number:03}.csv").values())


def post(url, id, answer, was=None, **options):
    body = [{"id": id, "was": was, "answer": answer}]
    return requests.post(f"{url}sheets/1", json=body, timeout=60, **options)


def test_a_person_labels_rounds_while_the_job_waits(tmp_path, url, tab):
    pool = torch.rand(9, 8, 8)
    oracle = CsvOracle(tmp_path, classes=PETS, show=lambda id: [pool[id], f"pet {id}"])
    options = {"budget": 4, "per_round": 3, "wait": True}
    arguments = tmp_path, pool, oracle, lambda x: torch.tensor([0.0, 3, 0]) + x[:, 0, :3] / 1e4
    page = tab(url)
    expect(page.get_by_text("No sheet yet")).to_be_visible()
    (job := threading.Thread(target=visit, args=arguments, kwargs=options, daemon=True)).start()
    expect(ready(page).locator("#sample img")).to_have_js_property("naturalWidth", 8)
    press(page, "12", 2)
    assert typed(tmp_path) == ["cat", "dog", ""]
    press(page, "u", 1)
    assert typed(tmp_path) == ["cat", "", ""]
    page.get_by_role("button", name="fish").click()
    page.keyboard.press("s")
    expect(page.locator("#guess")).to_have_text("Model's guess: dog (91%)")
    expect(page.locator("#classes [aria-pressed=true]")).to_have_count(0)
    press(page, ["Enter", "1"], 1)
    page.select_option("#sheets", "1")
    expect(page.locator("#tiles span")).to_have_text(["cat", "fish", "skipped"])
    page.select_option("#filter", "fish")
    page.locator("#tiles button").click()
    ready(page, "fish").keyboard.press("2")
    press(ready(page, "2 of 2"), "3", 2)
    job.join(60)
    ids = [id for number in (1, 2) for id in cells(tmp_path / f"sheet-{number:03}.csv")]
    assert read_labels(tmp_path / "journal") == dict(zip(ids, [0, 1, None, 0, 2], strict=True))


def test_many_classes_are_searched_and_text_stays_text(tmp_path, url, tab):
    markup = '<img src="x" onerror="document.title=1"> & "more"'
    classes = [f"bird {n}" for n in range(2000, 0, -1)] + [markup, "=1+1", "1.1", "1.10"]
    answers = CsvOracle(tmp_path, classes=classes, show=lambda id: markup)(range(4))
    page = ready(tab(url))
    expect(page.locator("#sample")).to_have_text(markup)
    for done, sought in enumerate(["Bird 12", "onerror", "=1", "1.1"], 1):
        page.keyboard.type(f"/{sought}")
        expect(page.locator("img")).to_have_count(0)
        press(page, ["Enter"], done)
    assert typed(tmp_path) == ["bird 12", markup, "'=1+1", "'1.1"]
    assert list(answers) == list(enumerate([1988, 2000, 2001, 2002]))


def test_numbers_and_several_classes(tmp_path, tab):
    for task, classes, keys, expected in [
        ("regression", None, [*"-2.50", "Enter", "Enter", *"1.234", "Enter"], [-2.5, 1.234]),
        ("multilabel", PETS, ["3", "2", "1", "2", "Enter", "Enter"], [[1, 0, 1], [0, 0, 0]]),
    ]:
        folder = tmp_path / task
        script = folder, "ab", CsvOracle(folder, classes=classes, describe="ab".__getitem__)
        _, ids = visit(*script, task=task)
        (folder / "sheet-001.csv").write_text(f"id;label;x\n{ids[0]};;first\n{ids[1]};;second\n")
        with served(folder) as url:
            page = ready(tab(url))
            expect(page.locator("#sample")).to_have_text("first")
            press(page, keys, 2)
            page.close()
        visit(*script, task=task)
        labels = read_labels(folder / "journal")
        assert [labels[id].tolist() if classes else labels[id] for id in ids] == expected


@pytest.mark.slow
def test_two_people_in_two_browsers_share_a_sheet(tmp_path, url, tab, browser):
    script = tmp_path, range(9), CsvOracle(tmp_path, classes=PETS)
    _, ids = visit(*script, per_round=4)
    second = browser.browser_type.launch(executable_path=shutil.which("chromium"))
    with served(tmp_path) as own_url:
        ann = ready(tab(url), "1 of 4")
        bob = ready(tab(own_url, "Bob <b>", second), "4 of 4")
        ann.keyboard.press("1")
        ready(ann, "2 of 4")
        bob.keyboard.press("2")
        ready(bob, "3 of 4")
        ann.keyboard.press("1")
        expect(ann.locator("#waiting-title")).to_have_text("The open samples are with Bob <b>")
        bob.keyboard.press("ArrowLeft")
        expect(bob.locator("#taken-text")).to_have_text("Ann has answered: cat")
        for key in ["3", "3", "Enter", "s"]:
            bob.keyboard.press(key)
        ready(ann, "3 of 4").keyboard.press("1")  # Bob has let go of it.
        expect(bob.locator("#progress")).to_have_text("4 of 4 done")
        assert typed(tmp_path) == ["cat", "cat", "cat", "dog"]
        bob.click("#replace")
        press(bob, "3", 4)
        press(ann, "u", 3)
        ann.keyboard.press("u")
        expect(ann.locator("#error")).to_contain_text(f"sample {ids[1]} was changed")
        assert typed(tmp_path) == ["cat", "fish", "", "dog"]
        bob.close()
    visit(*script, per_round=4)
    lines = map(json.loads, (tmp_path / "journal/journal.jsonl").read_text().splitlines())
    given = {each["id"]: (each["by"], each["at"]) for each in lines if "id" in each}
    assert [given[ids[at]][0] for at in (0, 1, 3)] == ["Ann", "Bob <b>", "Bob <b>"]
    assert abs(datetime.fromisoformat(given[ids[0]][1]).timestamp() - time.time()) < 300


def test_the_server_replaces_anothers_answer_only_when_told_to(tmp_path, url):
    CsvOracle(tmp_path, classes=PETS)([0])
    assert post(url, 0, CAT, params={"by": "Ann"}).ok
    assert "an answer of Ann" in post(url, 0, DOG, CAT, params={"by": "Bob"}).json()["error"]
    assert post(url, 0, DOG, CAT, params={"by": "Ann"}).ok
    fill(tmp_path / "sheet-001.csv", "")
    assert post(url, 0, DOG, params={"by": "Bob"}).ok  # He only restores hers.
    assert requests.get(f"{url}sheets/1", timeout=60).json()["authors"] == {"0": "Ann"}


def test_idle_connections_lock_nobody_out(tmp_path, url):
    CsvOracle(tmp_path, classes=PETS)([0])
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), 60))
        assert post(url, 0, CAT).ok


def test_any_text_can_be_shown_and_given(tmp_path, url):
    texts = [
        "می\u200cروم",
        "👩\u200d💻",
        "'quoted'",
        '="x"',
        " two\nlines ",
        "skip",
        "???",
        "\0\x1a\x7f",
    ]
    texts += ["\ud800", "\ufffd", "\u200b", "''", "a,b;c", "007"]
    shown = [*texts[:-1], "x" * 200_000]
    oracle = CsvOracle(tmp_path, parse=str, describe=shown.__getitem__)
    script = tmp_path, range(len(texts)), oracle
    options = {"budget": len(texts), "per_round": len(texts)}
    visit(*script, **options)
    state = requests.get(f"{url}sheets/1", timeout=60).json()
    for id, text in enumerate(texts):
        parts = state["samples"][str(id)]["shown"] or [{"text": state["details"][str(id)]}]
        assert parts == [{"text": shown[id]}]
        assert post(url, id, {"text": text}).json()["answers"] == {str(id): {"text": text}}
    assert visit(*script, **options)[0].labels == texts
    assert post(url, 4, {"text": "two  lines"}, {"text": texts[4]}).ok  # The same cell.
    assert visit(*script, **options)[0].labels[4] == "two  lines"


def test_the_page_does_not_make_garbled_labels_look_sound(tmp_path, url):
    CsvOracle(tmp_path, parse=str)(range(2))
    (tmp_path / "sheet-001.csv").write_bytes(data := "id,label\n0,żaba\n1,\n".encode("cp1250"))
    assert "UTF-8" in post(url, 1, {"text": "x"}).json()["error"]
    assert (tmp_path / "sheet-001.csv").read_bytes() == data


def test_the_curve_is_drawn_and_the_guess_can_be_hidden(tmp_path, url, tab):
    def study(**options):
        oracle = CsvOracle(tmp_path, classes=PETS, **options)
        options = {"budget": 9, "per_round": 2, "initial": {0: 0}, "wait": False}
        for round in Loop(torch.eye(9, 3) * 2, journal=tmp_path / "j", oracle=oracle, **options):
            round.log(**{"<b>accuracy": len(round.ids) / 4})
            round.query(torch.clone)

    study()
    fill(tmp_path / "sheet-001.csv", "cat", "cat")
    study()
    page = ready(tab(url))
    expect(page.locator("#guess")).to_contain_text("Model's guess")
    page.keyboard.press("h")
    page.reload()
    expect(ready(page).locator("#guess")).to_have_text("The guess is hidden")
    page.keyboard.press("c")
    expect(page.locator("figcaption")).to_have_text("<b>accuracy: 0.75 with 3 labels")
    expect(page.locator("#curves circle")).to_have_count(2)
    study(guesses=False)
    samples = requests.get(f"{url}sheets/2", timeout=60).json()["samples"]
    assert [each["guess"] for each in samples.values()] == [None, None]


@pytest.mark.slow
def test_a_scan_is_scrolled_windowed_and_zoomed(tmp_path, url, tab):
    volume = 100.0 * torch.arange(6)[:, None, None].expand(6, 12, 12)
    mask = torch.zeros(6, 12, 12).index_fill(0, torch.tensor(4), 1)
    scan = Scan(torch.stack([volume, -volume]), mask=mask, spacing=(4, 1, 1))
    names = ["Hippocampus_L", "ParaHippocampal_R", "Hippocampus_R"]
    CsvOracle(tmp_path, classes=names, show=[scan, list(volume / 500) * 4].__getitem__)([0, 1])
    page = ready(tab(url))
    panes, readout = page.locator("canvas"), page.locator(".readout")

    def pixels(pane):
        address = panes.nth(pane).evaluate("canvas => canvas.toDataURL()")
        return np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))))

    def colour():
        drawn = pixels(0)
        return drawn[len(drawn) // 3, drawn.shape[1] // 3, :3].tolist()

    expect(readout).to_have_text("Value 300, mask 0")
    page.get_by_label("Level").fill("350")
    page.get_by_label("Width").fill("200")
    page.keyboard.press("1")  # It belongs to the field.
    page.keyboard.press("Backspace")
    page.keyboard.press("Enter")
    assert colour() == [64] * 3
    panes.first.hover()
    page.mouse.wheel(0, 100)
    expect(readout).to_have_text("Value 400, mask 1")
    assert colour() == [217, 139, 139]
    page.get_by_label("Mask").click()
    assert colour() == [191] * 3
    is_drawn = pixels(1)[..., 3] == 255
    height, width = (np.median(each[each > 40]) for each in (is_drawn.sum(0), is_drawn.sum(1)))
    assert height / width == pytest.approx(2, 0.03)
    page.get_by_label("Zoom").fill("1")
    assert (pixels(1)[..., 3] == 255).sum() > 1.5 * is_drawn.sum()
    page.get_by_label("Channel").select_option(index=1)
    page.evaluate("document.activeElement.blur()")
    panes.first.hover()
    page.keyboard.press("ArrowUp")
    expect(readout).to_have_text("Value -300, mask 0")
    assert typed(tmp_path) == ["", ""]
    page.keyboard.type("/hippocampus r")
    press(page, ["Enter"], 1)
    assert typed(tmp_path) == ["Hippocampus_R", ""]
    expect(page.locator(".thumbs img")).to_have_count(24)
    assert page.locator(".thumbs img").first.bounding_box()["width"] > 150
    page.locator(".thumbs button").nth(7).click()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".gallery nav")).to_contain_text("Image 9 of 24")
    assert page.locator(".large img").bounding_box()["height"] > 400


@pytest.mark.slow
def test_a_spreadsheets_stale_save_is_noticed_after_a_kill_and_undone(tmp_path, tab):
    CsvOracle(tmp_path, classes=PETS)(range(4))
    with command_serving(tmp_path, port := free_port()) as url:
        press(page := ready(tab(url)), "12", 2)
    page.keyboard.press("3")
    expect(page.locator("#error")).to_contain_text("Not saved: id 2, fish")
    ready(page, "id 2 · no label").close()
    assert typed(tmp_path) == ["cat", "dog", "", ""]
    fill(tmp_path / "sheet-001.csv", "", "", "", "FISH")
    with command_serving(tmp_path, port) as url:
        page = tab(url)
        expect(page.locator("#overwritten")).to_contain_text("saved over 2 of the answers")
        page.click("#restore")
        expect(page.locator("#overwritten")).to_be_hidden()
        assert typed(tmp_path) == ["cat", "dog", "", "FISH"]
        fill(tmp_path / "sheet-001.csv", "fish", "dog", "brid")
        page.click("#keep")
        expect(page.locator("#overwritten")).to_be_hidden()
        expect(page.locator("#problems")).to_contain_text("row 4: 'brid' is not a class")
        assert typed(tmp_path) == ["fish", "dog", "brid", "FISH"]


def test_an_answer_changes_nothing_else_in_a_spreadsheets_sheet(tmp_path, url):
    CsvOracle(tmp_path, classes=PETS)(range(3))
    sheet = tmp_path / "sheet-001.csv"
    sheet.write_text('Thé\n\nnote;Label;id\n"a\nb";;0\n;;\nsure;FISH;1', encoding="utf-16")
    assert post(url, 1, CAT).status_code == 409
    assert post(url, 0, {"classes": ["bird"]}).status_code == post(url, 9, CAT).status_code == 400
    assert post(url, 0, CAT).ok and post(url, 2, DOG).ok
    after = 'Thé\n\nnote;Label;id\n"a\nb";"cat";0\n;;\nsure;FISH;1\n"";"dog";2\n'
    assert sheet.read_text("utf-8-sig") == after
    sheet.write_text('id,label\n0,"ca')
    assert "never closed" in post(url, 1, CAT).json()["error"]


def test_of_answers_at_the_same_moment_through_two_servers_one_wins(tmp_path, url):
    CsvOracle(tmp_path, classes=PETS)(range(20))
    with served(tmp_path) as other, ThreadPoolExecutor(4) as pool:
        tries = [(to, id, pet) for id in range(20) for to, pet in [(url, CAT), (other, DOG)]]
        replies = list(pool.map(lambda each: post(*each), tries))
    assert sorted(reply.status_code for reply in replies) == [200] * 20 + [409] * 20
    winners = [pet for (_, _, pet), reply in zip(tries, replies, strict=True) if reply.ok]
    assert typed(tmp_path) == [pet["classes"][0] for pet in winners]


def test_only_the_page_itself_is_answered_and_only_from_the_folder(tmp_path):
    folder, outside = tmp_path / "sheets", tmp_path / "outside.png"
    CsvOracle(folder, classes=PETS, show=lambda id: torch.eye(2))([0])
    outside.write_text("private")
    (folder / "samples/link.png").symlink_to(outside)
    with served(folder) as url:
        root = url.rsplit("/", 2)[0]
        for address in (f"{root}/", f"{root}/é/", f"{url[:-2]}/"):
            assert post(address, 0, CAT).status_code == 403
        for headers in ({"Host": "localhost.test"}, {"Origin": "http://127.0.0.1:1"}):
            assert post(url, 0, CAT, headers=headers).status_code == 403
        for path in ("images/link.png", "images/..%2f..%2foutside.png", "..%2fserver.py"):
            assert requests.get(url + path, timeout=60).status_code == 404
        large = {"Content-Length": str(limits.PAGE_REQUEST.size + 1)}
        assert requests.get(f"{url}sheets", headers=large, timeout=60).status_code == 413
        for body in ("{", "5", '[{"id": null}]', json.dumps([{"id": 0, "was": None, "answer": 5}])):
            headers = {"Content-Type": "application/json"}
            reply = requests.post(f"{url}sheets/1", data=body, headers=headers, timeout=60)
            assert reply.status_code == 400
        assert typed(folder) == [""]
        tunnelled = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
        assert post(url, 0, CAT, headers=tunnelled).ok


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.slow
def test_the_example_has_fashion_mnist_labelled_in_the_page(tmp_path, url, tab):
    options = "--data", FASHION_MNIST, "--label", tmp_path, "--strategies", "margin"
    options += "--per-round", 1, "--budget", 3, "--validation", 2, "--no-wait"
    page = tab(url)
    for number, keys in [(1, "19"), (2, "0")]:
        assert torchrun("examples/active_learning.py", 2, *options) == ""
        expect(ready(page).locator("#sheets")).to_have_value(str(number))
        expect(page.locator("#sample img")).to_have_js_property("naturalWidth", 28)
        press(page, keys, len(keys))
    assert typed(tmp_path) + typed(tmp_path, 2) == ["T-shirt/top", "Bag", "Ankle boot"]
    assert "With your 1 labels: 0.0%" in torchrun("examples/active_learning.py", 2, *options)
    expect(page.locator("figcaption")).to_have_text("accuracy: 0 with 1 labels")
