"""`orchestrator consolidate`."""

import click

from orchestrator.cli.output import say


@click.command()
@click.argument("src")
@click.argument("dst")
def consolidate(src: str, dst: str) -> None:
    """Turn the checkpoint SRC into a Hugging Face folder DST.

    \b
    Example:
      orchestrator consolidate /mnt/runs/demo /mnt/models/demo
    """
    from orchestrator.export.layout import Options, lay_out
    from orchestrator.export.staging import Staging, new_token
    from orchestrator.formats.detect import open_source
    from orchestrator.storage import locate, locate_for_writing

    source = open_source(locate(src))
    export = lay_out(next(iter(source.models.values())), Options())
    staging = Staging(locate_for_writing(dst), new_token())
    staging.begin()
    try:
        for name, chunks in export.share(0, 1, workers=2).items():
            staging.write(name, chunks)
        staging.delete_stale(export.names)
        staging.publish(export.names)
    finally:
        staging.discard()
    say(f"wrote {staging.destination}")
