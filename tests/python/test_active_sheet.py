"""CsvOracle, and the sheets that people give back to it."""

import csv
import io
import queue
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from active_kit import impatient  # noqa: F401
from instep._support import limits
from instep.active import CsvOracle
from instep.active._labelling.sheet import SPARE_ROWS, read_sheet
from instep.active._labelling.vocabulary import Vocabulary

CLASSES = ["cat", "Ankle boot", "café", "cattle"]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
IDS = {7, 1234, 58}
CLEAN = "id,label\n7,cattle\n1234,Ankle boot\n58,café\n"
LABELS = {7: 3, 1234: 1, 58: 2}


def read(data, classes=CLASSES, ids=IDS, parse=None, task="classification"):
    data = data.encode() if isinstance(data, str) else data
    return read_sheet(data, ids, Vocabulary(classes, "skip", parse, task))


SAVED = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ENCODINGS},
    "a million blank rows": CLEAN + ",\r\n" * 1_000_000,
    "a run of returns": CLEAN.replace("\n", "\r" * 200_000),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "old mac": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "upper case": CLEAN.upper(),
    "spaces": ' id , "label"\n 7 , cattle\xa0\n1234,  Ankle   boot\n58, "cafe\u0301" \n',
    "blank and reordered rows": "\nid,label\n\n58,café\n,\n7,cattle\n \n1234,Ankle boot\n,\n",
    "extra columns": 'by,label,,id\n"a,\nb",cattle,,7\nc;d,Ankle boot,,1234,sure\n,café,,58\n',
    "title": 'The "label, id sheet,,\nround 3\n\n' + CLEAN + "done on Monday\n",
    "formatted ids": 'id,label\n7.0,cattle\n"1,234",Ankle boot\n0058,café\n',
    "German ids": "id;label\n7,00;cattle\n1.234;Ankle boot\n5,8E+01;café\n",
    "kept as text": 'id,label\n\'7,cattle\n="1234",Ankle boot\n58,café\n',
    "pasted twice": CLEAN + CLEAN.lower(),
    "a row added for a blank one": "id,label\n7,\n" + CLEAN,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_sheet_reads_like_a_clean_one(form):
    sheet = read(SAVED[form])
    assert (sheet.labels, sheet.problems) == (LABELS, [])


@pytest.mark.parametrize(
    ("typed", "options", "label"),
    [
        ("3.0", {}, 3),
        ("3,0", {}, 3),
        ("-2,5", {}, -2.5),
        ("0,125", {}, 0.125),
        ("12.345,75", {}, 12345.75),
        ("9007199254740993", {}, 9007199254740993),
        ("Good dog", {}, "Good dog"),
        (" SKIP", {}, None),
        ("007", {"parse": str}, "007"),
        ("3.0", {"classes": [5, 3]}, 1),
        ("7", {"classes": ["001", "007"]}, 1),
        ("A", {"classes": ["a", "A"]}, 1),
        ("skip", {"classes": ["hop", "skip"]}, 1),
        ("'+ve", {"classes": ["-ve", "+ve"]}, 1),
        ("men\u2019s T\u2013shirt", {"classes": ["Men's T-shirt"]}, 0),
        ("3", {"task": "regression"}, 3.0),
        *((saved, {"classes": ["0-1", "1-2"]}, 1) for saved in ("2-Jan", "01/02/26", "01. Feb")),
        ("2026-03-01", {"classes": ["MARCH1"]}, 0),
        ("Oct-20", {"classes": ["10-20"]}, 0),
        ("2-1", {"classes": ["1-2", "2-1"]}, 1),
        ("50,00 %", {"classes": ["50", "50%"]}, 1),
        ("$5.00", {"classes": ["$5"]}, 0),
        ("01:30:00 PM", {"classes": ["1:30", "13:30"]}, 1),
        ("1.10", {"classes": ["1.1", "1.10"]}, 1),
        ("[1.1]", {"classes": ["1.1", "1.10"]}, 0),
        ("'1", {"classes": ["01", "1"]}, 1),
        ('"c; A"', {"classes": ["a", "b", "c"], "task": "multilabel"}, [0, 2]),
        ("(None)", {"classes": ["a"], "task": "multilabel"}, []),
    ],
)
def test_what_a_typed_label_means(typed, options, label):
    sheet = read(f"id;label\n7;{typed}\n", **{"classes": None, **options})
    assert repr(sheet.labels) == repr({7: label})


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("99,cat", {}, "row 4: the id '99' is not one of this sheet's"),
        ("7.5,cat", {}, "row 4: the id '7.5' is not"),
        ("7;cat", {}, "row 4: the id '7;cat' is not"),
        (",cat", {}, "row 4: there is no id"),
        ("1.000,cat", {"ids": {1, 1000}}, "row 4: the id '1.000' could be 1 or 1000"),
        ("7,dgo", {}, "row 4: 'dgo' is not a class; type one of: cat, Ankle boot"),
        ("7,0", {}, "row 4: '0' is not a class"),
        ("7,AB", {"classes": ["ab", "Ab"]}, "row 4: 'AB' is not a class"),
        ("7,1.1", {"classes": ["1.1", "1.10"]}, "row 4: '1.1' is not a class that can be told"),
        ("7,1", {"classes": ["+1", "1"]}, "row 4: '1' is not a class that can be told"),
        ("7,TRUE", {"classes": ["true", "TRUE"]}, "row 4: 'TRUE' is not a class that can be told"),
        ("7,2-Jan", {"classes": ["1-2", "2-1"]}, "row 4: '2-Jan' is not a class that can be told"),
        ("7,2-1", {"classes": ["1-2"]}, "row 4: '2-1' is not a class; type"),
        ("7,cat,café", {"task": "multilabel"}, "row 4: the label 'cat,café' is split in two"),
        ("7,big", {"classes": None, "task": "regression"}, "row 4: 'big' is not a number"),
        ("7,cat\n\n7,café", {}, "row 6: id 7 has the label 'café', but row 4 gives it 'cat'"),
        ('7,"cat\n58,cat', {}, "row 4: a quotation mark is opened and never closed"),
        ("7,x", {"classes": None, "parse": float}, "row 4: 'x' is not a label"),
        ("7,#DIV/0!", {"classes": None}, "row 4: '#DIV/0!' stands for a missing value"),
        ("7,ca\0", {"classes": None}, "row 4: 'ca\\x00' is no label, or the file's encoding"),
        ("7,NaN", {"classes": None}, "row 4: 'NaN' stands for a missing value"),
        ("7,(1)", {"classes": None}, "row 4: if '(1)' is a negative number"),
        ('7,"1,234"', {"classes": None}, "row 4: '1,234' could be 1.2340 or 1234"),
        ("7,2,5", {"classes": None}, "row 4: the label '2,5' is split at its comma"),
        ("7,3q\n0,1\n1,1\n2,1", {"classes": None, "ids": range(8)}, "row 4: '3q' is not a number"),
    ],
)
def test_a_fault_is_named_with_its_row(rows, options, message):
    sheet = read(f"Round 2\n\nid,label\n{rows}\n", **options)
    assert 7 not in sheet.labels
    assert [problem[: len(message)] for problem in sheet.problems] == [message]


def test_a_file_that_is_no_sheet_is_named():
    for data, message in [
        (b"", "no row has the column names"),
        (b"id,label,Label\n", "row 1: two columns are called label"),
        (b"PK\x03\x04\x14\x00", "save it as CSV"),
        (CLEAN.encode("cp1252") + b"\x1a", "save it as CSV in UTF-8"),
        (b"id,label\n" + b"\n" * limits.SHEET.size, "limit of 16 MiB"),
        (b"id,label\n" + b"note\n" * 2 * SPARE_ROWS, "more than 10006 rows"),
        (b"id,label\n7," + b"x" * 200_000, "row 2: field larger"),
    ]:
        assert message in read(data).problems[0]


@pytest.mark.parametrize(
    ("words", "code"),
    [("猫 狗", "gbk"), ("кошка пёс", "cp1251"), ("żaba źrebię", "cp1250"), ("犬 猫", "shift_jis")],
)
def test_no_code_page_gives_a_garbled_label(words, code):
    names = words.split()
    text = f"id,label\n7,{names[0]}\n58,{names[1]}\n1234,plain\n"
    for data in (text.encode(code), text.encode("cp1252", "replace")):
        for options, plain in [({"classes": [*names, "plain"]}, 2), ({"classes": None}, "plain")]:
            sheet = read(data, **options)
            assert sheet.labels == {1234: plain}
            assert len(sheet.problems) == 2 and all("UTF-8" in each for each in sheet.problems)


def test_question_marks_that_are_meant_stay():
    for cell, label in [("why??", "why??"), ("a.org/?q=1", "a.org/?q=1"), ("'???'", "???")]:
        assert read(f"id,label\n7,{cell}\n", None, parse=str).labels == {7: label}
    assert read("id,label\n7,???\n".encode("utf-8-sig"), None, parse=str).labels == {7: "???"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_no_half_written_file_gives_a_wrong_label(encoding):
    for text, classes, labels in [
        (CLEAN, CLASSES, LABELS),
        ('id,label\n58,"né, là"\n7,15\n1234,thé\n', None, {58: "né, là", 7: 15, 1234: "thé"}),
    ]:
        data = text.encode(encoding)
        for size in range(len(data)):
            sheet = read(data[:size], classes)
            trusted = {id: sheet.labels.get(id) for id in sheet.rows.keys() - sheet.maybe_cut}
            assert trusted.items() <= labels.items() or sheet.problems, data[:size]
            assert all(trusted[id] == labels[id] for id in trusted.keys() & sheet.labels.keys())


@given(
    st.lists(st.text("aé€ñ\u2019ßÅ½ 猫я😀", min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from(["utf-8", *ENCODINGS]),
)
def test_every_encoding_is_told_from_the_others(words, encoding):
    text = "id,label\n" + "".join(f"{id},x{word}x\n" for id, word in enumerate(words))
    data = text.encode(encoding, errors="ignore")
    assert read(data).text == data.decode(encoding)


@given(st.binary(max_size=30) | st.text(",;\"\n\r\0 7.e-#'cat", max_size=30).map(str.encode))
def test_no_bytes_make_the_reader_raise(tail):
    for classes in (None, CLASSES):
        assert read(b"id,label\n" + tail, classes).labels.keys() <= IDS


class Watched:
    """Runs an oracle's call in a thread, while the test plays the person."""

    def __init__(self, answers, capsys):
        self._answers, self._capsys, self.said = queue.Queue(), capsys, ""

        def drain():
            for answer in answers:
                self._answers.put(answer)
            self._answers.put("end")

        threading.Thread(target=drain, daemon=True).start()

    def take(self, count):
        return [self._answers.get(timeout=20) for _ in range(count)]

    def says_and_waits(self, text):
        deadline = time.monotonic() + 20
        while text not in self.said:
            assert time.monotonic() < deadline, self.said
            time.sleep(0.01)
            self.said += self._capsys.readouterr().err
        assert self._answers.empty()


def test_labels_are_taken_as_the_file_is_saved_and_faults_are_waited_out(tmp_path, capsys):
    oracle = Watched(CsvOracle(tmp_path / "sheets", classes=CLASSES)([58, 7, 1234]), capsys)
    sheet = tmp_path / "sheets" / "sheet-001.csv"
    oracle.says_and_waits(f"waiting for 3 labels in {sheet}")
    assert sheet.read_bytes() == b"id,label\r\n58,\r\n7,\r\n1234,\r\n"
    sheet.write_text("id,label\n58,cat\n7,dgo\n1234,\n")
    assert oracle.take(1) == [(58, 0)]
    oracle.says_and_waits("row 3: 'dgo' is not a class")
    sheet.rename(sheet.with_suffix(".xlsx"))
    oracle.says_and_waits("sheet-001.xlsx is not read")
    oracle.says_and_waits("cannot read")
    sheet.with_suffix(".xlsx").rename(sheet.with_name("Copy of sheet-001 (2).csv"))
    oracle.says_and_waits("Copy of sheet-001 (2).csv is not read")
    sheet.write_text("id,label\n58,café\n7,skip\n")
    assert oracle.take(2) == [(58, 2), (7, None)]
    oracle.says_and_waits("no row for the ids 1234")
    sheet.write_text("id,label\n1234,cat\n99,cat\n")
    assert oracle.take(1) == [(1234, 0)]
    oracle.says_and_waits("row 3: the id '99'")
    sheet.write_text("id,label\n1234,cat\n")
    assert oracle.take(1) == ["end"]


def test_a_stalled_save_is_not_misread_and_a_last_line_needs_no_end(tmp_path, capsys):
    oracle = Watched(CsvOracle(tmp_path)([1, 2, 3]), capsys)
    with (tmp_path / "sheet-001.csv").open("wb", buffering=0) as file:
        file.write(b"id,label\n1,4\n2,1")
        assert oracle.take(1) == [(1, 4)]
        time.sleep(0.5)
        oracle.says_and_waits("no row for the ids 3")
        file.write(b"5\n3,6")
    assert oracle.take(3) == [(2, 15), (3, 6), "end"]


def test_a_restart_finds_its_sheet_with_what_was_typed_meanwhile(tmp_path):
    (tmp_path / "sheet-001.csv").write_text("somebody else's")
    CsvOracle(tmp_path)([1, 2, 3])
    CsvOracle(tmp_path)([4])
    (tmp_path / "sheet-002.csv").write_text("id,label\n1,5\n2,6\n3,7\n")
    assert list(CsvOracle(tmp_path)([2, 3])) == [(2, 6), (3, 7)]
    assert (tmp_path / "sheet-001.csv").read_text() == "somebody else's"
    (tmp_path / "sheet-003.csv").unlink()
    CsvOracle(tmp_path)([4])
    assert (tmp_path / "sheet-003.csv").read_text() == "id,label\n4,\n"
    (tmp_path / ".sheet-003.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match="format version 3"):
        CsvOracle(tmp_path)([4])


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+x", "-x", "@x", "\t=x", "007", "1-2", "1e5", "TRUE", "MARCH1", "3 Dec"]
    plain = ["scan 7.png", "a;=1", "thé"]
    texts = risky + plain
    CsvOracle(tmp_path, describe=lambda id: {"=name": texts[id], "x": -1})(range(len(texts)))
    text = (tmp_path / "sheet-001.csv").read_bytes().decode()
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["\ufeffid", "label", "'=name", "x"]
    assert [row[2] for row in rows] == [f"'{each}" for each in risky] + plain
    assert {row[3] for row in rows} == {"-1"}
    assert '"a;=1"' in text


def test_bad_arguments_are_refused(tmp_path):
    for options, message in [
        ({"classes": "abc"}, "list of names"),
        ({"classes": []}, "at least one name"),
        ({"classes": ["a", "a "]}, "'a' twice"),
        ({"classes": ["a"], "parse": str}, "without classes"),
        ({"describe": lambda id: {"Label": 1}}, "column 'Label'"),
        ({"describe": lambda id: torch.zeros(2, 2)}, "pass that function as show"),
        ({"show": lambda id: 5}, r"show\(1\) must return an image"),
        ({"show": lambda id: torch.zeros(5, 5, 5)}, r"shape \(5, 5, 5\)"),
        ({"describe": lambda id: dict.fromkeys(range(200), "x" * 30_000)}, "limit of 4 MiB"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            CsvOracle(tmp_path, **options)([1])
    assert not list(tmp_path.iterdir())
