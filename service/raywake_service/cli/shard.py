"""The arguments of `raywake shard`. Each command imports what it needs."""

import json
import os
import sys
from typing import Annotated

import typer

app = typer.Typer(help="Write, read and check MDS shards.", no_args_is_help=True, rich_markup_mode=None)

Directory = Annotated[str, typer.Argument(metavar="DIR", help="A directory, URI or URL that holds an index.")]


@app.command()
def write(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or URIs.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A directory or URI.")],
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="jsonl, csv, parquet, text or images; else by suffix.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=ENCODING", help="A column's encoding, or `skip`; else by its first rows."),
    ] = None,
    compression: Annotated[
        str | None, typer.Option(metavar="NAME[:LEVEL]", help="zstd, gz, bz2, br or snappy.")
    ] = None,
    hashes: Annotated[
        list[str] | None, typer.Option("--hash", metavar="NAME", help="For the index; else xxh3_64.")
    ] = None,
    size_limit: Annotated[str, typer.Option(metavar="SIZE", help="Of a shard, uncompressed.")] = "64MB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in DIR.")] = False,
    address: Annotated[str | None, typer.Option(help="A Ray cluster to use in place of a local one.")] = None,
) -> None:
    """Convert JSONL, CSV, Parquet, text or image folders to shards, in parallel on Ray Data."""
    from raywake.data.ingest.discovery import Inputs
    from raywake.data.ingest.schema import Conversion
    from raywake.streaming.destination import open_destination
    from raywake.streaming.mds.packing import ShardEncoder
    from raywake_service.cli.shard_write import convert

    folder, found = open_destination(output, overwrite), Inputs.find(inputs, format)
    conversion = Conversion.of(found, column or [])
    convert(
        found,
        conversion,
        ShardEncoder.of(conversion.columns, compression, hashes, size_limit),
        folder,
        address,
    )
    print(folder)


@app.command()
def cat(
    directory: Directory,
    start: Annotated[int, typer.Option(min=0, metavar="INDEX", help="The first sample to print.")] = 0,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=0, metavar="N", help="How many.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these columns.")] = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Read pickled columns, which can run any code.")
    ] = False,
) -> None:
    """Print samples as JSON lines, in stored order."""
    from raywake_service.cli.shard_inspect import json_lines

    try:
        for line in json_lines(directory, start, limit, column, allow_pickle):
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@app.command()
def info(
    directory: Directory, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Print what the index says: samples, shards, sizes and columns."""
    from raywake_service.cli.shard_inspect import as_text, describe

    facts = describe(directory)
    print(json.dumps(facts) if as_json else as_text(facts))


@app.command()
def verify(directory: Directory) -> None:
    """Check each shard's size and hash, and decode each sample. Nothing is unpickled."""
    from raywake_service.cli.shard_inspect import verify

    print(verify(directory))
