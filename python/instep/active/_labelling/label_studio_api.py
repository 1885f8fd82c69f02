"""The few calls of Label Studio's REST interface that its oracle needs."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from instep._support import checks, limits
from instep._support.errors import Error
from instep.active._people import needs_extra

_PAGE_SIZE = 500
_SECONDS_TO_CONNECT_AND_TO_ANSWER = (10, 300)


class Unreachable(Exception):
    """The server is down or overloaded. What it was asked to do may or may not be done."""


class _Reply(NamedTuple):
    status_code: int
    body: bytearray


class Api:
    def __init__(self, url: str, token: str) -> None:
        parts = urlsplit(checks.instance("url", url, str, "a string"))
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search("[@?#]", url):
            raise ValueError("url must be the server's address alone, like http://localhost:8080")
        token = checks.instance("token", token, str, "a string").strip()
        if not re.fullmatch(r"[\w.-]+", token, re.ASCII):
            raise ValueError("token must be an access token from Label Studio's Account & Settings")
        with needs_extra("LabelStudioOracle"):
            import requests

        self.url = url.rstrip("/")
        self._reply_name = f"a reply of {self.url}"
        self._requests = requests
        self._token = token
        self._is_personal = token.count(".") == 2  # A JSON web token.
        self._authorization = "" if self._is_personal else f"Token {token}"

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Returns None for a 404."""
        response = self._authorization and self._send(method, path, body, query)
        if self._is_personal and (response == "" or response.status_code == 401):
            # It only buys access tokens, which last five minutes.
            self._authorization = ""
            bought = self._send("POST", "token/refresh/", {"refresh": self._token}, {})
            self._authorization = f"Bearer {self.found(self._content(bought))['access']}"
            response = self._send(method, path, body, query)
        return self._content(response)

    def items(self, path: str, key: str, **query: Any) -> Iterator[dict[str, Any]]:
        for number in itertools.count(1):
            page = self.call("GET", path, page=number, page_size=_PAGE_SIZE, **query)
            if page is None and number > 1:  # Past the end.
                return
            yield from (items := self.found(page)[key])
            if not items or number * len(items) >= page.get("total", page.get("count")):
                return

    def found(self, content: Any) -> Any:
        if content is None:
            raise Error(f"{self.url} answers 404; is it Label Studio, and is the project there?")
        return content

    def _send(self, method: str, path: str, body: Any, query: dict[str, Any]) -> Any:
        def authorize(request: Any) -> Any:  # As a mere header, ~/.netrc would replace it.
            if self._authorization:
                request.headers["Authorization"] = self._authorization
            return request

        try:
            response = self._requests.request(
                method,
                f"{self.url}/api/{path}",
                params=query,
                json=body,
                auth=authorize,
                timeout=_SECONDS_TO_CONNECT_AND_TO_ANSWER,
                allow_redirects=False,  # The token goes to this server alone.
                stream=True,
            )
            with response:
                reply = _Reply(response.status_code, self._body(response))
        except self._requests.exceptions.SSLError as error:
            raise Error(f"cannot connect securely to {self.url}: {error}") from None
        except self._requests.RequestException as error:
            raise Unreachable(type(error).__name__) from None
        if response.status_code >= 500 or response.status_code == 429:
            raise Unreachable(f"status {response.status_code}")
        return reply

    def _body(self, response: Any) -> bytearray:
        body, promised = bytearray(), response.headers.get("Content-Length", "")
        limits.REPLY.check(int(promised[:20]) if promised.isdecimal() else 0, self._reply_name)
        with limits.REPLY.guard(self._reply_name):
            for chunk in response.iter_content(64 * limits.KIB):
                body += chunk
                limits.REPLY.check(len(body), self._reply_name)
        return body

    def _content(self, response: Any) -> Any:
        if response.status_code == 404:
            return None
        try:
            content = limits.REPLY.loads(response.body, self._reply_name)
        except limits.Exceeded:
            raise
        except ValueError:
            raise Error(
                f"{self.url} does not answer as Label Studio does (status {response.status_code})"
            ) from None
        if response.status_code < 300:
            return content
        why = str(content.get("validation_errors") or content.get("detail"))
        what = "the token" if response.status_code in (401, 403) else "a request"
        raise Error(
            f"Label Studio at {self.url} refuses {what}: {why.replace(self._token, '...')[:500]}"
        )
