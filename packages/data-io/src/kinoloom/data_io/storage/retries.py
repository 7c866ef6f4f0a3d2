"""Retries a request whose failure may pass, and explains one that will not, whatever driver raised it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kinoloom.runtime.terminal import say

from ..errors import StorageError

PAUSES_S = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15)
"""The pause before each retry of a request."""
FIRST_PAUSES_S = (0.05, 0.2, 0.5, 1)
"""The pauses for the first request to an address, where a wrong address is likelier than an outage."""
LONGEST_WAIT_S = 900
"""The most that a server may ask to be waited for at a time. The Hub's quotas last five minutes."""

_ASKED_WAITS = 12
_QUOTA_PAUSES = 10
"""How much longer the pauses are after a 429 that names no time, so that together they outlast a quota."""
_TRANSIENT_STATUSES = (408, 429)
_NETWORK_ERRORS = re.compile(
    "Connect|Timeout|Payload|IncompleteRead|Streaming|HTTPClientError|TransportError|ProtocolError|"
    "ClientOSError|ResponseParser"
)
"""Matches the class names of network errors in Python, aiohttp, botocore, httpx and requests."""
_CREDENTIAL_ADVICE = {
    "s3": "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket set "
    "FSSPEC_S3_ANON=true",
    "gs": "check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "hf": "check its name, run `hf auth login`, and accept the dataset's terms on its page",
}

_T = TypeVar("_T")


class RequestRefused(StorageError):
    """A request failed in such a way that a retry would change nothing."""


class AccessDenied(RequestRefused):
    """A request lacks the credentials that the storage asks for."""


def with_retries(url: str, request: Callable[[], _T], pauses: Sequence[float] | None = None) -> _T | None:
    """What `request` gives, or None where there is no such object."""
    waits = iter(PAUSES_S if pauses is None else pauses)
    quota_waits, asked_waits = (_QUOTA_PAUSES * pause for pause in PAUSES_S), 0
    while True:
        try:
            return request()
        except StorageError:
            raise
        except Exception as error:  # Each driver has its own kinds of error.
            chain = list(_causes(error))
        status = next((code for code in map(_status, chain) if code), 0)
        kinds = " ".join(kind.__name__ for each in chain for kind in type(each).__mro__)
        cause = f"HTTP {status}" if status else _describe(chain)
        if status in (401, 403) or re.search("PermissionError|Credential|Token", kinds):
            remedy = _CREDENTIAL_ADVICE.get(
                url.partition(":")[0], "check the credentials that fsspec has for it"
            )
            raise AccessDenied(f"access to {url} is denied ({cause}); {remedy}")
        disconnected = not status and _NETWORK_ERRORS.search(kinds) and "Certificate" not in kinds
        if status >= 500 or status in _TRANSIENT_STATUSES or disconnected:
            if (pause := _asked_wait_s(chain, status)) is None:
                pause = next(quota_waits if status == 429 else waits, None)
            elif pause > LONGEST_WAIT_S or (asked_waits := asked_waits + 1) > _ASKED_WAITS:
                raise StorageError(
                    f"{url} asks for a wait of another {pause:.0f} s ({cause}); run the command again later"
                )
            else:
                say(f"waiting {pause:.0f} s, as the server of {url} asks ({cause})")
            if pause is None:
                raise StorageError(
                    f"{url} cannot be reached ({cause}), also after several tries; check the network and the "
                    "endpoint, and run the command again"
                )
            time.sleep(pause)
        elif status in (404, 410) or (not status and isinstance(chain[-1], FileNotFoundError)):
            return None
        else:
            raise RequestRefused(
                f"{url} cannot be read ({cause}); check the address and fsspec's configuration"
            )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes. fsspec's HTTP driver wraps even a refused connection as a missing file."""
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int:
    """The HTTP status that an error carries, or 0."""
    if type(error).__module__ == "aiohttp.http_exceptions":  # It calls a reply that is cut off a 400.
        return 0
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        found = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        found = (
            getattr(response, "status_code", 0) or getattr(error, "status", 0) or getattr(error, "code", 0)
        )
    return found if isinstance(found, int) and 300 <= found < 600 else 0


def _asked_wait_s(chain: list[BaseException], status: int) -> float | None:
    """The wait that a reply asks for, by Retry-After or the IETF's RateLimit, which the Hub sends."""
    from email.utils import parsedate_to_datetime

    headers = {name.lower(): str(value) for each in chain for name, value in _headers(each).items()}
    quota = headers.get("ratelimit", "") if status == 429 else ""  # Other replies carry it too.
    asked = [float(seconds) for seconds in re.findall(r";\s*t\s*=\s*([0-9]+)", quota)]
    if (after := headers.get("retry-after", "").strip()).isdecimal():
        asked.append(float(after))
    elif after:
        with suppress(ValueError, OverflowError):
            asked.append(parsedate_to_datetime(after).timestamp() - time.time())
    return max(0, *asked) + 1 if asked else None  # Servers round the seconds down.


def _headers(error: BaseException) -> Any:
    response = getattr(error, "response", error)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return getattr(response, "headers", None) or {}


def _describe(chain: list[BaseException]) -> str:
    """One line without a URL's password or query, since a redirect may have signed it."""
    error = next((each for each in chain if not isinstance(each, FileNotFoundError)), chain[0])
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']+", "", text)[:200]
