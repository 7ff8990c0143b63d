"""Storage back ends, and `locate`, which picks one for a path or a URI."""

import os
import re
import secrets
import socket
from typing import Any
from urllib.parse import unquote

from orchestrator.errors import CheckpointError
from orchestrator.storage.base import Location
from orchestrator.storage.clients import EXTRAS
from orchestrator.storage.local import LocalPath
from orchestrator.storage.objects import ObjectPath
from orchestrator.storage.services import AzurePath, GcsPath, S3Path

Address = str | os.PathLike[str]

_STORES: dict[str, type[ObjectPath]] = {"s3": S3Path, "gcs": GcsPath, "azure": AzurePath}
# pathlib turns every run of slashes into one.
_STORES_SCHEME = re.compile(rf"^({'|'.join(EXTRAS)}):/+", re.IGNORECASE)
_FILE_URI = re.compile(r"(?:file:|local:(?=/))(/*)(.*)", re.IGNORECASE | re.DOTALL)
_RAYS_OWN = re.compile(r"/runtime_resources/working_dir_files/|/session_[0-9_-]+/(artifacts)/")


def locate(address: Address) -> Location:
    """Return the location that a user means by a path or a URI."""
    is_path = isinstance(address, str | os.PathLike) and not hasattr(address, "filesystem")
    if not is_path and hasattr(address, "path"):
        address = _path_of(address)
    if not isinstance(address, str | os.PathLike):
        advice = " To name a step, pass step=." if isinstance(address, int) else ""
        raise CheckpointError(f"{address!r} is not a path or a URI.{advice}")
    text = os.fspath(address)
    if uri := _FILE_URI.fullmatch(text):
        text = _path_in_uri(uri)
    if not text.strip():
        raise CheckpointError("the path is empty; name a folder")
    # pathlib drops one slash of a URI, which must not become a local folder called "s3:".
    protocol, is_uri, rest = _STORES_SCHEME.sub(r"\1://", text).partition("://")
    if is_uri:
        if re.match(r"[^/]*:[^/]*@", rest):
            raise CheckpointError(
                f"this {protocol}:// URI has a password, which logs and metrics would show. Put "
                "it into fsspec's configuration instead."
            )
        key, protocol = "/".join(filter(None, rest.split("/"))), protocol.lower()
        if mark := re.search("[?#]", text):  # a client would take it for a version
            raise CheckpointError(
                f"a URI cannot have the {mark[0]!r} after {text[: mark.start()]!r}. Credentials, "
                "such as a SAS token, belong in the client's variables."
            )
        if not key or not protocol.isalnum() or "::" in key:
            raise CheckpointError(f"{text!r} is not understood; write it like s3://bucket/folder")
        key = f"/{key}" if rest.startswith("/") else key  # hdfs:///run names no host
        return _STORES.get(EXTRAS.get(protocol, ""), ObjectPath)(key, protocol)
    if ":/" in text:
        import fsspec

        if (scheme := text.partition(":/")[0]) in fsspec.available_protocols():
            raise CheckpointError(
                f"{text!r} has one slash where a URI has two; write {scheme}://, as a string"
            )
    return LocalPath(os.path.realpath(os.path.expanduser(text)))


def _path_of(checkpoint: Any) -> Any:
    """Take one of our commits, or a `Checkpoint` of Ray's, whose path lacks its store's scheme."""
    kind = getattr(getattr(checkpoint, "filesystem", None), "type_name", "local")
    return checkpoint.path if kind == "local" else f"{kind}://{checkpoint.path}"


def _path_in_uri(uri: re.Match[str]) -> str:
    slashes, rest = uri.groups()
    host, _, on_host = rest.partition("/")
    is_this_host = host.lower() in ("localhost", socket.gethostname().lower())
    if is_this_host and len(slashes) < 3 and not os.path.exists(f"/{host}"):
        path = f"/{on_host}"
    elif slashes not in ("", "//") and host != "~":
        path = f"/{rest}"
    elif host in ("", ".", "..", "~") or os.path.exists(rest):
        path = rest
    else:
        raise CheckpointError(
            f"{uri[0]!r} names the host {host!r}. Write file:///{rest} with three slashes, or a "
            "plain path."
        )
    # A URI that was pasted together has no escapes, so its percent signs stand for themselves.
    literal, decoded = os.path.expanduser(path), unquote(path, errors="surrogateescape")
    if literal != decoded and "%" in path and os.path.exists(literal):
        if os.path.exists(decoded) and not os.path.samefile(literal, decoded):
            raise CheckpointError(f"{uri[0]!r} may mean {path!r} or {decoded!r}; give a plain path")
        return literal
    return decoded


def path_on_other_nodes(address: Address) -> str:
    """Return the path for other nodes. Their home folders differ, so `~` stays as typed."""
    return os.fspath(address) if os.fspath(address).startswith("~") else str(locate(address))


def new_token() -> str:
    """Return random text for the name of a temporary file or folder."""
    return secrets.token_hex(6)


def locate_for_writing(address: Address) -> Location:
    location = locate(address)
    if match := _RAYS_OWN.search(str(location)):
        place = "Ray Train's working folder" if match[1] else "the job's --working-dir"
        raise CheckpointError(
            f"{os.fspath(address)!r} lies inside {place} ({location}), a per-node cache that does "
            "not outlast the job. Give an absolute path on durable storage."
        )
    return location
