"""The fsspec clients of this process. Their own retries are off, since `retries.py` has a clock."""

import os
import sys
import weakref
from functools import partial
from typing import Any

from orchestrator.errors import CheckpointError

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
EXTRAS |= dict.fromkeys(("abfs", "abfss", "az"), "azure")
STREAMS = 8  # for one file

# By process, since a client dies in a fork. The parent's are kept: closing them would cut it off.
_clients: dict[tuple[int, str], Any] = {}


def root_of(uri: str) -> str:
    """Return a URI's scheme and host, which decide on its client."""
    return "/".join(uri.split("/")[:3])


def client_for(uri: str) -> Any:
    key = os.getpid(), root_of(uri)
    return _clients.get(key) or _clients.setdefault(key, _connect(uri))


def forget_client(uri: str) -> None:
    """Have the next request make a new client, which reads the credentials anew."""
    _clients.pop((os.getpid(), root_of(uri)), None)


def _connect(uri: str) -> Any:
    import fsspec

    protocol, _, host = root_of(uri).partition("://")
    # Other ranks and jobs write here too, so a cached listing is a wrong one.
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if (extra := EXTRAS.get(protocol)) == "s3":  # botocore would allow ten connections
        own = {"max_pool_connections": 8 * STREAMS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = own | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        if not extra:
            usual = "S3, GCS and Azure are written s3://, gs:// and abfs://"
            raise CheckpointError(f"{protocol}:// cannot be used ({error}). {usual}") from None
        advice = f'In your clone, run: pip install ".[{extra}]"'
        raise CheckpointError(f"{protocol}:// needs an extra. {advice}") from None
    try:
        client, _ = fsspec.url_to_fs(uri, **options)
    except (FileNotFoundError, ValueError) as error:  # which must not pass for a missing object
        raise PermissionError(f"the client lacks its settings or credentials: {error!r}") from error
    if extra == "s3":
        client.retries = 1
    elif extra == "gcs":  # gcsfs has no setting for its retries, and would wait for ever
        from aiohttp import ClientTimeout

        client._request = partial(type(client)._request.__wrapped__, weakref.proxy(client))
        client.requests_timeout = client.requests_timeout or ClientTimeout(None, 60, 60)
    elif extra == "azure":
        client.service_client._config.retry_policy.total_retries = 0
        # adlfs drops the URI's account if it has a connection string, or does not know the domain.
        named, used = host.rpartition("@")[2].partition(".")[0], client.service_client.account_name
        if {"@", "."} & {*host} and named != used:
            raise CheckpointError(
                f"{uri} names the account {named!r}, but the credentials are for {used!r}. Correct "
                "the URI, AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT_NAME."
            )
    return client


def _after_fork() -> None:
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()  # older versions would keep the parent's event loop, which has no thread
    # The child must not close the parent's clients as it exits: adlfs would wait for ever.
    for reference in (each for client in _clients.values() for each in weakref.getweakrefs(client)):
        if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
            finalizer.detach()


os.register_at_fork(after_in_child=_after_fork)
