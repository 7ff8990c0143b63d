"""Microsoft's emulator of Azure Storage, on loopback. `make .venv-azure/.ready` installs it."""

import base64
import os
import secrets
from contextlib import contextmanager
from pathlib import Path

from seaweedfs import free_ports, listening

BLOB_SERVER = Path(__file__).parent.parent / ".venv-azure/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "tests", base64.b64encode(secrets.token_bytes(32)).decode()


@contextmanager
def serving(home):
    """Gives its port."""
    (port,) = free_ports(1)
    command = [BLOB_SERVER, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with listening(command, port, home, os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}):
        yield port


def connection_string(port, key=KEY):
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}"


def point_clients_at(port):
    """With a connection string, adlfs looks for no other credentials and asks no other host."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        del os.environ[name]
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection_string(port)
