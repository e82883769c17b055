"""`raywake features`, the retrieval recipe's tool for pictures."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(rich_markup_mode=None)


@app.command()
def features(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Pictures, in subfolders too.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="Where to write.")],
    backbone: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face image model, by name or folder.")
    ] = "microsoft/resnet-50",
    grid: Annotated[int, typer.Option(min=1, max=32, metavar="N", help="Each picture gets N x N cells.")] = 3,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU, even if there is a GPU.")] = False,
) -> None:
    """Make region features of pictures, as a TSV file for the retrieval recipe."""
    from raywake.recipes.retrieval.pictures import write_features
    from raywake.storage.outputs import store_written
    from raywake_service.inference.evaluate import output_file
    from raywake_service.inference.session import device_session, task_session

    target, source = output_file(output), Path(os.path.abspath(folder))
    with (
        task_session("while making features") as display,
        device_session(not cpu, "--cpu", display.emit) as device,
    ):
        progress = partial(display.counted, "Making features")
        write = partial(
            write_features, source, backbone=backbone, grid=grid, device=device, progress=progress
        )
        store_written(target, "features", write)
    print(target)
