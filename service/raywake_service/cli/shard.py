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
        typer.Option(metavar="NAME=ENCODING", help="A column's encoding, or `skip`; else by its values."),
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
    from raywake.data.ingest.convert import plan_conversion
    from raywake_service.cli.shard_write import write_shards

    plan = plan_conversion(
        inputs,
        output,
        format=format,
        columns=column or (),
        compression=compression,
        hashes=hashes,
        size_limit=size_limit,
        overwrite=overwrite,
    )
    write_shards(plan, address)
    print(plan.folder)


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
    from raywake.streaming.inspection import read_samples
    from raywake_service.cli.shard_inspect import as_json_line

    try:
        for sample in read_samples(directory, start, limit, column, allow_pickle):
            print(as_json_line(sample))
        sys.stdout.flush()
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@app.command()
def info(
    directory: Directory, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Print what the index says: samples, shards, sizes and columns."""
    from raywake.streaming.inspection import describe
    from raywake_service.cli.shard_inspect import as_text

    facts = describe(directory)
    print(json.dumps(facts) if as_json else as_text(facts))


@app.command()
def verify(directory: Directory) -> None:
    """Check each shard's size and hash, and decode each sample. Nothing is unpickled."""
    from raywake_service.cli.shard_inspect import verify_with_progress

    print(verify_with_progress(directory))
