"""Opening a URI, and keeping its credentials out of all text."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.errors import FileError

# A secret key may hold slashes. After a host's port, an @ belongs to the path.
_USER = re.compile(r"(?:(?<=s3://)[^/:@]+:|(?<=://)[^/:@]+:(?!\d+/))(.*?)@")
_QUERY = re.compile(r"\?\w+=.*", re.DOTALL)


def without_credentials(uri: str) -> str:
    """The URI without its user and secret, and without its query, which may hold a token."""
    return _QUERY.sub("", _USER.sub("", uri, count=1)) if "://" in uri else uri


def open_uri(uri: str) -> tuple[pafs.FileSystem, str]:
    """The file system and the path of a URI.

    A path may hold spaces and wildcards. Only `?name=` starts the file system's options.
    """
    scheme = uri.partition("://")[0]
    quoted = uri
    if not scheme.startswith("fsspec+") and scheme != "hf":  # these take the path as it is
        quoted = _quoted(uri)
    try:
        filesystem, path = pafs.FileSystem.from_uri(quoted)
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        shown = without_credentials(uri)
        reason = str(error).replace(quoted, shown).replace(quoted.removeprefix("fsspec+"), shown)
        if user := _USER.search(uri):
            reason = reason.replace(user[1] or "***", "***")
        raise FileError(f"Can't open {shown}: {reason}") from None
    return filesystem, path


def _quoted(uri: str) -> str:
    if user := _USER.search(uri):
        uri = uri[: user.start(1)] + quote(unquote(user[1]), safe="") + uri[user.end(1) :]
    scheme, _, rest = uri.partition("://")
    address = _QUERY.sub("", rest)
    host, slash, path = address.partition("/")
    return f"{scheme}://{host}{slash}{quote(unquote(path), safe='/:=')}{rest[len(address) :]}"
