"""The HTTP side of the page. Every address starts with a secret."""

import contextlib
import logging
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flask
from flask import abort, request
from waitress.server import TcpWSGIServer
from werkzeug.exceptions import HTTPException

from instep._support import limits
from instep.active._labelling.cells import CellError
from instep.active._labelling.page.editor import Change, Conflict, Editor
from instep.active._labelling.sheet_folder import Folder

_LONGEST_STATUS = 1 << 16
_LONGEST_NAME = 60
_MOST_CONNECTIONS = 200
_STATIC = Path(__file__).with_name("static")
# Any port, since `ssh -L` may give the browser another.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listen(path: Path, port: int) -> tuple[Any, str]:
    """A server to `run()`, and its secret."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A grid's images always queue.
    server = _Server(
        _Page(Folder(path), token).app,
        host="127.0.0.1",
        port=port,
        connection_limit=_MOST_CONNECTIONS,
        asyncore_use_poll=True,
        max_request_body_size=limits.PAGE_REQUEST.size,
        max_request_header_size=limits.PAGE_REQUEST.size >> 4,
    )
    return server, token


class _Server(TcpWSGIServer):
    def handle_accept(self) -> None:
        """Browsers and tunnels keep connections open. The longest idle makes room for a new one."""
        super().handle_accept()
        channels: list[Any] = list(self.active_channels.values())  # type: ignore[attr-defined]
        idle = [each for each in channels if not each.requests]
        if idle and len(channels) > _MOST_CONNECTIONS * 3 // 4:
            # One that is still sending a reply is the last to go.
            min(
                idle, key=lambda each: (each.total_outbufs_len > 0, each.last_activity)
            ).handle_close()


class _Page:
    def __init__(self, folder: Folder, token: str) -> None:
        self._folder, self._token = folder, token
        self._editors: dict[int, Editor] = {}
        self._lock = threading.Lock()
        self.app = app = flask.Flask(__name__, static_folder=None)
        app.before_request(self._admit)
        app.after_request(_with_headers)
        app.get(f"/{token}/")(_static)
        app.get(f"/{token}/<name>")(_static)
        app.get(f"/{token}/images/<name>")(self._image)
        app.get(f"/{token}/scans/<name>")(self._scan)
        app.get(f"/{token}/sheets")(self._sheets)
        app.get(f"/{token}/sheets/<int:number>")(self._sheet)
        app.post(f"/{token}/sheets/<int:number>")(self._write)
        app.post(f"/{token}/sheets/<int:number>/claim")(self._claim)
        for kind, status in [(Conflict, 409), (CellError, 400), (ValueError, 500), (OSError, 500)]:
            app.register_error_handler(kind, lambda error, s=status: ({"error": str(error)}, s))
        app.register_error_handler(HTTPException, lambda e: ({"error": e.description}, e.code))

    def _admit(self) -> None:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            abort(403, "this page answers only as localhost")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "this page answers no other site")
        given = request.path[1:].partition("/")[0]
        if not secrets.compare_digest(given.encode(), self._token.encode()):
            abort(403, "open the whole address that instep label printed when it last started")

    def _image(self, name: str) -> flask.Response:
        if not re.fullmatch(r"[\w-]+\.(png|jpeg)", name):
            abort(404)
        path = self._inside(self._folder.images / name)
        return flask.send_from_directory(path.parent, path.name, max_age=86400)

    def _scan(self, name: str) -> flask.Response:
        if not re.fullmatch(r"[\w-]+\.gz", name):
            abort(404)
        path = self._inside(self._folder.scans / name)
        reply = flask.send_from_directory(
            path.parent, path.name, mimetype="application/octet-stream"
        )
        reply.headers["Content-Encoding"] = "gzip"
        return reply

    def _inside(self, path: Path) -> Path:
        if not path.resolve().is_relative_to(self._folder.path.resolve()):
            abort(404, f"{path.name} is a link that leads out of the folder")
        return path

    def _editor(self, number: int) -> Editor:
        self._inside(self._folder.record_path(number))
        self._inside(self._folder.log_path(number))
        self._inside(self._folder.claims_path(number))
        record = self._folder.record(number)
        if record is None or not self._inside(self._folder.sheet(number)).exists():
            abort(404, f"there is no sheet {number}")
        if number not in self._editors or self._editors[number].record is not record:
            self._editors[number] = Editor(self._folder, number, record)
        return self._editors[number]

    def _sheets(self) -> dict[str, Any]:
        sheets, problems, status, curves = [], [], "", []
        for number in self._folder.numbers():
            try:
                with self._lock, contextlib.suppress(HTTPException):
                    sheets.append({"number": number, **self._editor(number).summary()})
            except (ValueError, OSError) as error:
                problems.append(str(error))
        with contextlib.suppress(OSError, HTTPException):
            path = self._inside(self._folder.status)
            with path.open(encoding="utf-8", errors="replace") as file:
                status = file.read(_LONGEST_STATUS)
        with contextlib.suppress(HTTPException):
            self._inside(self._folder.curve)
            curves = self._folder.read_curve()
        job = status.partition("\n\n")[0]
        return {"sheets": sheets, "problems": problems, "job": job, "curves": curves}

    def _sheet(self, number: int) -> dict[str, Any]:
        with self._lock:
            editor = self._editor(number)
            state = editor.state()
            return (
                state if request.args.get("edition") == editor.edition else state | editor.samples()
            )

    def _write(self, number: int) -> dict[str, Any]:
        with _body("a list of changes") as body:
            changes = [
                Change(int(each["id"]), each["was"], each["answer"], each.get("replaces") is True)
                for each in body
            ]
        with self._lock:
            return self._editor(number).write(changes, _name() or None)

    def _claim(self, number: int) -> dict[str, Any]:
        with _body("a claim") as body:
            tab = str(body["tab"])[:_LONGEST_NAME]
            id, start = (None if body.get(x) is None else int(body[x]) for x in ("id", "start"))
        with self._lock:
            return self._editor(number).claim(tab, _name(), id, start)


def _name() -> str:
    return request.args.get("by", "").strip()[:_LONGEST_NAME]


@contextlib.contextmanager
def _body(wanted: str) -> Iterator[Any]:
    """For the block that takes it apart."""
    if not request.is_json:  # Another site's form cannot send that type.
        abort(415, "the body must be JSON")
    try:
        yield limits.PAGE_REQUEST.loads(request.get_data(), "the request")
    except (TypeError, KeyError, ValueError, OverflowError, AttributeError):
        abort(400, f"the body must be {wanted}")


def _static(name: str = "index.html") -> flask.Response:
    return flask.send_from_directory(_STATIC, name)


def _with_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
