"""Amazon MSK's IAM sign-in, through AWS's own signer and its usual sources of credentials."""

from collections.abc import Callable
from functools import partial
from typing import Any

from worker.errors import StopError, UsageError

# MSK limits new IAM connections a second, so leave a second between tries. While it has no broker,
# librdkafka bootstraps again after half of the first figure, and does not back off further.
MSK_BACKOFF = {"reconnect.backoff.ms": 2000, "reconnect.backoff.max.ms": 8000}


def msk_properties(region: str) -> dict[str, Any]:
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise UsageError(
            "--msk-iam-region needs AWS's signer. In the project's folder, run "
            'pip install ".[msk]".'
        ) from None
    # A client that cannot get its first token waits ten seconds, and then hides the reason.
    _token(generate_auth_token, region, "")
    return {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "OAUTHBEARER",
        "oauth_cb": partial(_token, generate_auth_token, region),
    }


def _token(sign: Callable[[str], tuple[str, int]], region: str, _: str) -> tuple[str, float]:
    """A token and the time, in epoch seconds, before which librdkafka asks for the next."""
    try:
        token, expiry_ms = sign(region)
    except Exception as error:
        raise StopError(
            f"Cannot sign in to MSK ({type(error).__name__}). Check that this process has AWS "
            "credentials: `aws sts get-caller-identity` shows them."
        ) from None
    return token, expiry_ms / 1000
