"""`instep label`, as a person uses it in Chromium, and as other programs must not."""

import contextlib
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch
from playwright.sync_api import expect, sync_playwright

from active_kit import cells, fill, impatient, visit  # noqa: F401
from harness import free_port, torchrun
from instep._support import limits
from instep.active import CsvOracle, read_labels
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
    """Opens a page, which must load nothing from elsewhere, and raise nothing."""
    faults = []

    def opened(url):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda each: each.url.startswith(url) or faults.append(each.url))
        page.goto(url)
        return page

    with browser.new_context() as context:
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
    arguments = tmp_path, pool, oracle, lambda x: torch.tensor([0.0, 3, 0]).expand(len(x), 3)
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


def test_two_tabs_do_not_overwrite_each_other(tmp_path, url, tab):
    CsvOracle(tmp_path, classes=PETS)(range(3))
    one, other = ready(tab(url)), ready(tab(url))
    press(one, "1", 1)
    ready(other, "cat").keyboard.press("2")
    expect(other.locator("#error")).to_contain_text("sample 0 was changed elsewhere")
    assert typed(tmp_path)[0] == "cat"
    press(other, "2", 1)  # Now that it has been told.
    one.keyboard.press("u")
    expect(one.locator("#error")).to_contain_text("sample 0 was changed elsewhere")
    ready(one, "dog")
    assert typed(tmp_path) == ["dog", "", ""]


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
    options = "--data", FASHION_MNIST, "--label", tmp_path, "--per-round", 3, "--budget", 3
    assert torchrun("examples/active_learning.py", 2, *options, "--no-wait") == ""
    page = ready(tab(url))
    expect(page.locator("#sample img")).to_have_js_property("naturalWidth", 28)
    press(page, "190", 3)
    assert typed(tmp_path) == ["T-shirt/top", "Bag", "Ankle boot"]
    assert "With your 3 labels" in torchrun("examples/active_learning.py", 2, *options)
