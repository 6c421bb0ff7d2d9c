"""The `openai` client for a server that the user names, and its failures as Tenor's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from openai import APIConnectionError, APIStatusError, DefaultHttpxClient, OpenAI

from tenor.runtime.errors import TenorError, first_line, shortened

# An engine may load its model on the first request.
_TIMEOUT_SECONDS = 300


def openai_client(url: str, api_key: str | None = None) -> OpenAI:
    """A client for `url`, with or without /v1. It sends no credential but `api_key`, and follows no redirect."""

    def set_headers(request: Any) -> None:
        # The client fills headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like, which are meant for OpenAI.
        for name in set(request.headers) - {"host", "content-length"}:
            del request.headers[name]
        request.headers["Content-Type"] = "application/json"
        if api_key:
            request.headers["Authorization"] = f"Bearer {api_key}"

    base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    try:
        http = DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [set_headers]})
        # The client insists on a key, and given none would read OPENAI_API_KEY.
        return OpenAI(base_url=base_url, api_key="unused", http_client=http, timeout=_TIMEOUT_SECONDS, max_retries=0)
    # A malformed address raises an error of the client's HTTP library, which differs between its releases.
    except Exception as error:
        raise TenorError(f"Cannot reach {base_url} ({first_line(error)}). Check the address.") from error


@contextmanager
def api_errors(client: OpenAI, key_setting: str = "--api-key") -> Iterator[None]:
    """Wrap a request and the reading of its reply, so that a failure of either is a `TenorError`."""
    try:
        yield
    except APIStatusError as error:
        response = error.response
        target = response.headers.get("location")
        reason = f"it redirects to {target}. Give the final address." if target else response.text.strip()
        mend = f" Give its key with {key_setting}." if error.status_code == 401 else ""
        raise TenorError(f"{error.request.url} answered {error.status_code}: {shortened(reason, 300)}{mend}") from error
    except APIConnectionError as error:
        reason = first_line(error.__cause__ or error)
        raise TenorError(f"Cannot reach {error.request.url} ({reason}). Is the engine running?") from error
    # The client does not validate a reply, so one of another shape fails only as it is read.
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TenorError(f"{client.base_url} did not answer as the OpenAI API does. Check the address.") from error
