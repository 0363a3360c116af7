"""Verification of TLS certificates, including those of a private certificate authority."""

import os
import ssl

import httpx

from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg


def create_ssl_context() -> ssl.SSLContext:
    """Create a context that trusts the authorities in SSL_CERT_FILE, or else the public ones.

    Raises:
        WsmialError: SSL_CERT_FILE does not name a readable PEM file.
    """
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise WsmialError(
            msg(
                "SSL_CERT_FILE is {path}, which is not a readable file of certificates in PEM "
                "format. Correct it, or unset it.",
                path=os.environ.get("SSL_CERT_FILE"),
            )
        ) from error
    if os.environ.get("SSL_CERT_FILE"):
        # Strict mode rejects an authority without the key usage extension, which
        # `openssl req -x509` omits. The chain, the dates and the host name are still verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def explain_certificate_error(error: BaseException) -> str | None:
    """Return the cause and the fix if a rejected certificate caused `error`, and otherwise None."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return msg(
            "The server's certificate was rejected ({reason}). If a private certificate authority "
            "issued it, set SSL_CERT_FILE to a PEM file that contains the authority's certificate.",
            reason=error.verify_message,
        )
    cause = error.__cause__ or error.__context__
    return explain_certificate_error(cause) if cause else None
