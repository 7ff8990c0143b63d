"""Retries a request to an object store, and translates the clients' many errors into ours."""

import errno
import re
import time
from collections.abc import Callable
from concurrent.futures import wait
from random import SystemRandom
from typing import Any, NamedTuple, TypeVar

from orchestrator.errors import CheckpointError, describe
from orchestrator.storage.clients import EXTRAS, client_for, forget_client, root_of
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import NOTICE_SECONDS, current_retries, log, report_progress

T = TypeVar("T")

_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 5.0  # before the first notice
_CLEAN_UP_SECONDS = 2.0  # for the requests that follow one that was given up

_MISSING = FileNotFoundError, NotADirectoryError
# By name, so that no client is imported. Any of an error's causes may have one as a base class.
_BROKEN_TRANSFERS = {"ConnectionError", "TimeoutError", "HTTPClientError", "ResponseParserError"}
_BROKEN_TRANSFERS |= {"ClientConnectionError", "ClientPayloadError", "IncompleteReadError"}
_BROKEN_TRANSFERS |= {
    "ServiceRequestError",
    "ServiceResponseError",
    "TransportError",
    "ChecksumError",
}
# S3 gives these with the status 400 or 409.
_TRY_AGAIN = re.compile(
    r"\((RequestTimeout|SlowDown|Throttling\w*|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch"
    r"|OperationAborted|ConditionalRequestConflict)\)"
)
# The answer to a HEAD has no body, so there an expired token shows as a bare 400.
_LAPSED = re.compile(
    r"[Cc]redentials\b|Credentials?\w*Error|ExpiredToken|InvalidToken|InvalidAccessKeyId"
    r"|AuthenticationFailed|\(400\) when calling the Head"
)

# botocore counts retries that are ours to make, and Azure repeats its message as XML.
_NOISE = re.compile(r" \(reached max retries: 0\)|Content: <\?xml.*", re.DOTALL)

_have_answered: set[str] = set()  # the stores that have accepted this process's credentials


class _Failure(NamedTuple):
    error: Exception  # to raise
    cause: BaseException | None
    text: str  # what the store said
    is_transient: bool = False
    is_denied: bool = False


def request(uri: str, call: Callable[[Any, str], T], is_writing: bool = False) -> T:
    """Return `call(client, path)`, which is tried again for as long as `retrying_for` allows."""

    def attempt() -> T:
        client = client_for(uri)
        return call(client, client._strip_protocol(uri))

    retries, began = current_retries(), time.monotonic()
    is_cleaning_up = began < retries.gave_up_at + _CLEAN_UP_SECONDS
    end = deadline = began + (_CLEAN_UP_SECONDS if is_cleaning_up else retries.limit)
    failure, was_denied, pause = None, False, 0.05
    while True:
        # On a thread, since no client bounds an upload to a server that has stopped reading.
        outcome = spawn(attempt, is_endless=True)
        if not wait([outcome], max(end - time.monotonic(), 1)).done:
            failure = failure or _interpret(TimeoutError("no answer"), uri, is_writing)
        elif error := outcome.exception():
            failure = _interpret(error, uri, is_writing)
        else:
            _have_answered.add(root_of(uri))
            return outcome.result()
        if failure.is_denied:
            forget_client(uri)
        if not (failure.is_transient or (failure.is_denied and not was_denied)):
            break
        now, was_denied = time.monotonic(), was_denied or failure.is_denied
        deadline = min(deadline, now + retries.seconds)
        if now >= deadline or began < retries.gave_up_at + _CLEAN_UP_SECONDS:
            retries.gave_up_at = now
            break
        if now - began > _QUIET_SECONDS and now - retries.logged_at > NOTICE_SECONDS:
            retries.logged_at = now
            log.warning("retrying %s for %.0f s more (%s)", uri, deadline - now, failure.text)
        report_progress()  # so that the store's words end the call, and not the coordinator's
        pause = min(2 * pause, _LONGEST_PAUSE, retries.limit / 10)
        time.sleep(min(pause * SystemRandom().uniform(0.5, 1), deadline - now))
    try:
        raise failure.error from failure.cause
    finally:
        del failure  # or a cycle would keep the callers' frames, and their tensors, alive


def _interpret(error: BaseException, uri: str, is_writing: bool) -> _Failure:
    if isinstance(error, CheckpointError):
        return _Failure(error, None, str(error))
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    status, said = next(((s, each) for each in causes if (s := _status(each))), (0, error))
    text = " ".join(_NOISE.sub("", describe(said)).split())
    text += f", status {status}" if status and str(status) not in text else ""
    kinds = {kind.__name__ for each in causes for kind in type(each).__mro__}
    failure = _Failure(OSError(errno.EIO, f"The object store failed ({text})", uri), error, text)

    is_broken = kinds & _BROKEN_TRANSFERS and "SSLCertVerificationError" not in kinds
    if is_broken or status in (408, 429) or 500 <= status != 501 or _TRY_AGAIN.search(text):
        return failure._replace(is_transient=True)
    # A client that misses a file on this machine is after a token, and not after the object.
    lacks_token = uri.partition(":")[0] in EXTRAS and str(getattr(error, "filename", ""))[:1] == "/"
    if status == 404 or (isinstance(error, _MISSING) and not lacks_token):
        if is_writing or re.search("NoSuchBucket|ContainerNotFound", text):
            missing = (
                f"the bucket of {uri} does not exist ({text}). Create it, or correct its name."
            )
            return failure._replace(error=CheckpointError(missing))
        return failure._replace(error=OSError(errno.ENOENT, f"No such object ({text})", uri))
    if isinstance(error, FileExistsError) or status == 412:
        return failure._replace(error=OSError(errno.EEXIST, text, uri))
    has_lapsed = status == 401 or lacks_token or bool(_LAPSED.search(text))
    if has_lapsed or status == 403 or isinstance(error, PermissionError):
        denial = f"no access to {uri} ({text}). Give every node credentials that allow this."
        may_be_renewed = has_lapsed and root_of(uri) in _have_answered
        return _Failure(CheckpointError(denial), error, text, may_be_renewed, is_denied=True)
    if status == 501 or (status == 400 and re.search("(?i)match|condition|header", text)):
        return failure._replace(error=OSError(errno.ENOTSUP, text, uri))
    return failure


def _status(error: BaseException) -> int:
    """Return the HTTP status in an error of botocore, gcsfs or Azure, or else 0."""
    if isinstance(response := getattr(error, "response", None), dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 403 * str(error).startswith("Forbidden: ")
