"""`manifest.json`, with the checkpoint's lineage. It is written last, so it is the commit."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.ours.shard import FileDigest, checksum
from orchestrator.storage import Location
from orchestrator.storage.pooled import from_any_copy
from orchestrator.tensors.dtypes import parse_float_type
from orchestrator.tensors.info import ParameterCount

MANIFEST = "manifest.json"
FORMAT = "ray-checkpoint-orchestrator"
VERSION = 3
# The run and the branch of all commits of formats 1 and 2, which therefore form one line.
UNRECORDED = ""

Metric = bool | int | float | str | None
NonFinite = dict[str, str]  # by key: "nan" if it holds one, and otherwise "inf"

_STORED_AS = {"generation": "epoch"}

# The manifest's own checksum is its first field, and covers every byte after that field.
_OPENING = re.compile(rb'\{"checksum": "([0-9a-f]{16})",')
_VERSION_FIELD = re.compile(rb'(?<="version": )[0-9]+')


@dataclass(frozen=True)
class Fork:
    """Where a line begins: at a warm start, or at a checkpoint that was not the run's last."""

    path: str
    step: int | None
    id: str | None  # if that checkpoint is ours
    branch: str  # the first of the line

    @classmethod
    def decode(cls, document: Mapping[str, Any]) -> "Fork":
        step, id = document["step"], document["id"]
        step, id = None if step is None else int(step), None if id is None else str(id)
        return cls(str(document["path"]), step, id, str(document["branch"]))


@dataclass(frozen=True)
class Lineage:
    """A checkpoint's identity and ancestry. A branch is what a job saves between two restores.

    `forks` is a version vector. Unlike a chain of parents, it still tells an ancestor once the
    commits in between have been pruned.
    """

    id: str
    parent: str | None = field(compare=False)
    run: str  # the same for all that descend from one fresh start
    branch: str
    number: int  # counts the branch's saves and snapshots
    forks: Mapping[str, int] = field(default_factory=dict, compare=False)  # the last numbers
    forked_from: Fork | None = field(default=None, compare=False)  # the latest of its ancestry

    @classmethod
    def start(cls, branch: str) -> "Lineage":
        """Return the lineage of a job that has restored nothing. `branch` is random."""
        return cls("", None, branch, branch, 0)

    @classmethod
    def unrecorded(cls, id: str, generation: int, sequence: int) -> "Lineage":
        """Return the lineage of a commit of format 1 or 2, which recorded none."""
        return cls(id, None, UNRECORDED, UNRECORDED, generation << 32 | sequence)

    @classmethod
    def decode(cls, document: Mapping[str, Any]) -> "Lineage":
        id, run, branch = (str(document[name]) for name in ("id", "run", "branch"))
        parent = None if document["parent"] is None else str(document["parent"])
        forks = {str(name): int(number) for name, number in document["forks"].items()}
        fork = Fork.decode(document["forked_from"]) if document.get("forked_from") else None
        return cls(id, parent, run, branch, int(document["number"]), forks, fork)

    def fork(self, branch: str) -> "Lineage":
        """Return the lineage of a job that has restored this checkpoint."""
        return replace(
            self, branch=branch, number=0, forks={**self.forks, self.branch: self.number}
        )

    def child(self, parent: str | None) -> "Lineage":
        """Return the lineage of the next save or snapshot. Every rank derives the same id."""
        number = self.number + 1
        id = checksum(f"{self.branch}-{number}".encode())
        return replace(self, id=id, parent=parent, number=number)

    def descends_from(self, other: "Lineage") -> bool:
        """Return whether `other` is this checkpoint or one of its ancestors."""
        last = self.number if other.branch == self.branch else self.forks.get(other.branch, -1)
        return other.number <= last


class Uptime(NamedTuple):
    """The running time and the failures of the jobs that have led to a checkpoint."""

    seconds: float = 0.0
    failures: int = 0


class Origin(NamedTuple):
    """How a snapshot on a node's disk stands to its run, since it outlives the job that knows."""

    newest_commit: tuple[int, int]  # at the time: its generation and sequence number, or zeros
    is_save: bool  # whether it was to be uploaded


class Published(NamedTuple):
    """How a published version stores the files that its manifest lists."""

    dtype: str | None  # as it was asked for
    is_full: bool  # whether it has every file whole
    base: str | None  # the name of the version that it is a patch on. A full one may be both.
    patches: dict[str, FileDigest]  # by the name of the file that each changes
    replaced: list[str]  # the files that it has whole in place of a patch. The rest are unchanged.


@dataclass(frozen=True)
class Manifest:
    step: int
    generation: int
    sequence: int
    created: str
    metrics: dict[str, Metric]
    nodes: list[str]  # of each rank
    parameters: ParameterCount
    models: dict[str, dict[str, str]]  # for each model, the files of its export and their paths
    # For each entry of the state files, one rank for each value that it had. None for an entry
    # that means something only to the rank that saved it.
    state_ranks: dict[str, list[int]]
    shards: dict[str, FileDigest]
    files: dict[str, FileDigest]
    # By DAG step: when it began, and each rank that finished it and when, in milliseconds.
    timeline: dict[str, tuple[int, list[tuple[int, int]]]]
    per_rank: list[str] = field(default_factory=list)  # optimizers and models; see docs/format.md
    non_finite: list[str] = field(default_factory=list)  # the first few keys that have diverged
    expected_non_finite: NonFinite = field(default_factory=dict)  # since they were first saved
    omitted: dict[str, str] = field(default_factory=dict)  # digests of frozen weights, by key
    lacks_gradients: bool = False  # that were being accumulated, so it does not resume exactly
    uptime: Uptime = field(default=Uptime())
    lineage: Lineage = field(default_factory=lambda: Lineage.start(UNRECORDED))
    link_group: str = UNRECORDED  # only commits of one group may share a file
    link_depth: int = 0  # how many commits of the group have handed its files on
    origin: Origin | None = None
    # With `workers=`: the ranks that attached each name. Rank 0 is then the driver.
    workers: dict[str, list[int]] = field(default_factory=dict)
    published: Published | None = None
    version: int = VERSION

    @property
    def size(self) -> int:
        return sum(digest.size for digest in (*self.shards.values(), *self.files.values()))

    def encode(self) -> bytes:
        document = {
            "format": FORMAT,
            "version": VERSION,
            **{_STORED_AS.get(name, name): value for name, value in vars(self).items()},
            "metrics": {name: encode_metric(value) for name, value in self.metrics.items()},
            "parameters": self.parameters._asdict(),
            "lineage": asdict(self.lineage),
            "published": self.published and self.published._asdict(),
        }
        for optional in ("origin", "workers", "published"):
            if not document[optional]:
                del document[optional]
        fields = (f"\n {json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
        body = (",".join(fields) + "\n}\n").encode()
        return f'{{"checksum": "{checksum(body)}",'.encode() + body

    @classmethod
    def read(cls, folder: Location, name: str = MANIFEST) -> "Manifest":
        return from_any_copy(folder / name, cls._read)

    @classmethod
    def _read(cls, file: Location) -> "Manifest":
        folder, text = file.parent, limits.read_small(file)
        with parsing(file):
            document = limits.parse_json(text)
            if document["format"] != FORMAT:
                raise ValueError("it names another format")
            if document["version"] > VERSION and not _has_a_changed_version(text):
                raise CheckpointError(
                    f"{folder} has format version {document['version']}, newer than version "
                    f"{VERSION} that this release reads. Upgrade ray-checkpoint-orchestrator."
                )
            if not _passes_checksum(text):
                raise DamageError(f"{file} is damaged: it fails its checksum")
            step, generation, sequence = limits.integers(
                document[name] for name in ("step", "epoch", "sequence")
            )
            seconds, failures = document.get("uptime", Uptime())
            return cls(
                step=step,
                generation=generation,
                sequence=sequence,
                created=str(document["created"]),
                metrics={name: decode_metric(v) for name, v in document["metrics"].items()},
                nodes=[str(node) for node in document["nodes"]],
                parameters=ParameterCount(**document["parameters"]),
                models={name: dict(files) for name, files in document["models"].items()},
                state_ranks=_state_ranks(document),
                shards={name: FileDigest(*digest) for name, digest in document["shards"].items()},
                files={name: FileDigest(*digest) for name, digest in document["files"].items()},
                timeline={
                    name: (int(start), [(int(rank), int(end)) for rank, end in ends])
                    for name, (start, ends) in document.get("timeline", {}).items()
                },
                per_rank=[str(name) for name in document.get("per_rank", ())],
                non_finite=[str(key) for key in document.get("non_finite", ())],
                expected_non_finite={
                    str(k): str(v) for k, v in document.get("expected_non_finite", {}).items()
                },
                omitted={str(k): str(v) for k, v in document.get("omitted", {}).items()},
                lacks_gradients=bool(document.get("lacks_gradients")),
                uptime=Uptime(float(seconds), int(failures)),
                lineage=_lineage(document),
                link_group=str(document.get("link_group", UNRECORDED)),
                link_depth=int(document.get("link_depth", 0)),
                origin=_origin(*document["origin"]) if "origin" in document else None,
                workers=_workers(document),
                published=_published(**document["published"]) if "published" in document else None,
                version=document["version"],
            )


def parse_metrics(metrics: Any) -> dict[str, Metric]:
    """Check the `metrics` argument of `save`, and turn its values into plain ones."""
    if metrics is None or (isinstance(metrics, list | tuple) and not metrics):
        return {}
    if not hasattr(metrics, "items"):
        raise CheckpointError(
            f"metrics must be a dict, not a {type(metrics).__name__}; write {{'loss': loss}}"
        )
    return {str(name): _parse_metric(name, value) for name, value in metrics.items()}


def _parse_metric(name: str, value: Any) -> Metric:
    with suppress(AttributeError, RuntimeError, ValueError):
        value = value.item()  # a tensor or a NumPy number
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise CheckpointError(
        f"metrics[{name!r}] must be one number or text, not {type(value).__name__}"
    )


def _passes_checksum(text: bytes) -> bool:
    opening = _OPENING.match(text)
    return bool(opening and opening[1].decode() == checksum(text[opening.end() :]))


def _has_a_changed_version(text: bytes) -> bool:
    """Return whether damage has changed only the version number.

    A later version may be checksummed otherwise, so failing our checksum proves nothing.
    """
    return any(
        _passes_checksum(_VERSION_FIELD.sub(b"%d" % version, text, count=1))
        for version in range(1, VERSION + 1)
    )


def _lineage(document: dict[str, Any]) -> Lineage:
    if document["version"] >= 3:
        return Lineage.decode(document["lineage"])
    # These fields are the same in each node's copy of the manifest.
    contents = [document[name] for name in ("step", "epoch", "sequence", "shards")]
    id = checksum(json.dumps(contents, sort_keys=True).encode())
    return Lineage.unrecorded(id, document["epoch"], document["sequence"])


def _origin(newest_commit: Any, is_save: Any) -> Origin:
    generation, sequence = limits.integers(newest_commit)
    return Origin((generation, sequence), bool(is_save))


def _published(dtype: Any, is_full: Any, base: Any, patches: Any, replaced: Any) -> Published:
    return Published(
        None if dtype is None else parse_float_type(dtype),
        bool(is_full),
        None if base is None else str(base),
        {name: FileDigest(*digest) for name, digest in patches.items()},
        [str(name) for name in replaced],
    )


def _workers(document: dict[str, Any]) -> dict[str, list[int]]:
    workers = {str(n): [*limits.integers(r)] for n, r in document.get("workers", {}).items()}
    if any(not 0 < rank < len(document["nodes"]) for ranks in workers.values() for rank in ranks):
        raise ValueError("a worker is none of its ranks")
    return workers


def _state_ranks(document: dict[str, Any]) -> dict[str, list[int]]:
    if document["version"] == 1:
        return {name: [0] for name in document["shared_state"]}
    return {name: [*limits.integers(ranks)] for name, ranks in document["state_ranks"].items()}


def encode_metric(value: Metric) -> Any:
    """Encode a metric. JSON has no NaN or infinity, but a diverged loss is worth recording."""
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode_metric(value: Any) -> Metric:
    return float(value["float"]) if isinstance(value, dict) else value
