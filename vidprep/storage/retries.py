"""Repeat a request that failed, or whose reply was corrupt."""

import logging
import random
from collections.abc import Callable

import tenacity

from vidprep.errors import CorruptDataError, NetworkError, VidprepError, is_resource_error

# The delay before each retry. They sum to about 12 s.
BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
# The total time for which one request obeys a server's Retry-After headers.
MAX_RETRY_AFTER_SECONDS = 600
_MAX_ATTEMPTS_FOR_CORRUPT_REPLY = 3
_S3_TOKEN_ERROR_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_LOGIN_ADVICE = "Log in again, then repeat the command."
ACCESS_ADVICE = "Check the address, the connection and your credentials, then try again."


class RemoteFileNotFoundError(NetworkError):
    """The server says that it has no such file."""


class AccessDeniedError(NetworkError):
    """The server refuses this request. Some servers also do that for a file that does not exist."""


class IncompleteReplyError(Exception):
    """A reply has fewer bytes than were requested. The request is retried."""


def call_with_retries[T](request: Callable[[], T], url: object) -> T:
    """Raises `NetworkError`. A library's own error can quote credentials, so only its type and status are kept."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=lambda state: state.attempt_number > len(BACKOFF_SECONDS) or _exceeds_wait_limit(state),
        before_sleep=lambda state: _log_requested_wait(state, url),
        wait=_compute_delay,
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:
        if isinstance(error, VidprepError) or _is_local_failure(error):
            raise
        error_class = NetworkError
        cause = f"it failed {len(BACKOFF_SECONDS) + 1} times (last: {_describe_error(error)})"
        advice = ACCESS_ADVICE
        if _is_not_found(error):
            error_class, cause = RemoteFileNotFoundError, "the server has no such file"
        elif explanation := _explain_credentials_error(error):
            cause, advice = explanation
        elif _is_access_denied(error):
            error_class, cause = AccessDeniedError, f"access was refused ({_describe_error(error)})"
        elif isinstance(error, NotImplementedError):
            cause, advice = "its file system does not support this operation", "Use another kind of URL."
        elif wait_seconds := _get_retry_after_seconds(error):
            cause = f"the server asks for a wait of {wait_seconds} s ({_describe_error(error)})"
            advice = f"vidprep waits at most {MAX_RETRY_AFTER_SECONDS} s in total. Try again later."
        raise error_class(f"Cannot access {url}: {cause}. {advice}") from None


def retry_on_corruption[T](read: Callable[[], T]) -> T:
    """A reply can be corrupted in transit, so a `CorruptDataError` is raised only if it repeats."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(CorruptDataError),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS_FOR_CORRUPT_REPLY),
        reraise=True,
    )
    return retrying(read)


def _get_retry_after_seconds(error: BaseException | None) -> int:
    """0 if the reply has no Retry-After header, or gives it as a date."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    header = headers.get("Retry-After", "")
    return int(header) if header.isdecimal() else 0


def _get_last_error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _exceeds_wait_limit(state: tenacity.RetryCallState) -> bool:
    return state.idle_for + _get_retry_after_seconds(_get_last_error(state)) > MAX_RETRY_AFTER_SECONDS


def _log_requested_wait(state: tenacity.RetryCallState, url: object) -> None:
    if wait_seconds := _get_retry_after_seconds(_get_last_error(state)):
        logging.getLogger("vidprep").warning("Waiting %d s, as the server of %s requests.", wait_seconds, url)


def _compute_delay(state: tenacity.RetryCallState) -> float:
    if wait_seconds := _get_retry_after_seconds(_get_last_error(state)):
        return wait_seconds
    # tenacity also asks for the delay after the last attempt.
    delay = BACKOFF_SECONDS[min(state.attempt_number, len(BACKOFF_SECONDS)) - 1]
    # tenacity's own jitter would draw from the global generator, and so change a seeded program's results.
    return delay * random.SystemRandom().uniform(0.5, 1.5)


def _is_transient(error: BaseException) -> bool:
    is_refusal = _is_not_found(error) or _is_access_denied(error) or _explain_credentials_error(error) is not None
    is_final = is_refusal or isinstance(error, VidprepError | NotImplementedError)
    return isinstance(error, Exception) and not is_final and not _is_local_failure(error)


def _is_local_failure(error: BaseException) -> bool:
    """Such as a full disk during a download."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and is_resource_error(error))


def _is_not_found(error: BaseException) -> bool:
    """fsspec converts HTTP's status to `FileNotFoundError` in `cat_file`, but not when an open file is read."""
    return isinstance(error, FileNotFoundError) or _get_http_status(error) in (404, 410)


def _is_access_denied(error: BaseException) -> bool:
    return _get_http_status(error) in (400, 401, 403) or isinstance(error, PermissionError)


def get_s3_error_code(error: BaseException) -> str | None:
    """s3fs raises an `OSError` whose cause is botocore's error."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _get_http_status(error: BaseException) -> int | None:
    """aiohttp's errors have the status, and huggingface_hub's have the response."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _explain_credentials_error(error: BaseException) -> tuple[str, str] | None:
    """The cause and the next step, or None if `error` does not say that the credentials are at fault."""
    # botocore has a class for each way in which credentials or a single sign-on token can be absent or invalid.
    error_name = type(error).__name__
    if error_name == "NoCredentialsError":
        return "no AWS credentials were found", "Configure them, or for a public bucket set FSSPEC_S3_ANON=true."
    if "Token" in error_name or get_s3_error_code(error) in _S3_TOKEN_ERROR_CODES:
        return "the session token has expired or is invalid", _LOGIN_ADVICE
    if get_s3_error_code(error) == "400":  # The reply to a HEAD request has no body, so this is all that it says.
        return "status 400, most likely because the session token has expired or is invalid", _LOGIN_ADVICE
    if "Credential" in error_name:
        return f"access was refused ({error_name})", ACCESS_ADVICE
    return None


def _describe_error(error: BaseException) -> str:
    if isinstance(error, IncompleteReplyError):
        return str(error)
    status = _get_http_status(error)
    return f"{type(error).__name__}, status {status}" if status else type(error).__name__
