"""Posts an alert as JSON. The URL is a password, so no message holds more of it than its host."""

import base64
import html
import json
import re
import urllib.request
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit

from tuiwatch import __version__
from tuiwatch.masking import mask_urls
from tuiwatch.notify.alert import Alert


class Webhook:
    def __init__(self, url: str, timeout_s: float) -> None:
        """Raises ValueError."""
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not re.fullmatch(r"[!-~]+", url):
            raise ValueError("expected a URL such as https://host/path, in ASCII and with no spaces")
        self.name, self._timeout_s = mask_urls(url), timeout_s
        login, _, place = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=place).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": f"tuiwatch/{__version__}"}
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"

    def post(self, alert: Alert) -> None:
        body = json.dumps(alert.document() | {"text": chat_text(alert)}).encode()
        request = urllib.request.Request(self._url, body, self._headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=self._timeout_s).close()
        except HTTPError as error:
            error.close()
            raise OSError(f"it answered with HTTP status {error.code}") from None
        except URLError as error:
            raise OSError(getattr(error.reason, "strerror", None) or str(error.reason)) from None
        except (HTTPException, ValueError):
            raise OSError("it gave no HTTP answer") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """urllib would follow with a GET, which drops the alert and looks like success."""


def chat_text(alert: Alert) -> str:
    """A job's words go in a code block that they cannot close. A zero-width space keeps @channel from pinging."""
    headline, *rest = (html.escape(line, quote=False).replace("`", "'").replace("@", "@\u200b") for line in alert.lines)
    return "\n".join([headline, "```", *rest, "```"]) if rest else headline
