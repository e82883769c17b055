"""Makes region features of a folder of pictures: a Hugging Face backbone's last map, pooled to a grid."""

import gzip
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raywake import InputError
from raywake.files.images import read_image
from raywake.recipes.common import hub
from raywake.recipes.common.images import image_files
from raywake.recipes.common.parsing import is_text
from raywake.recipes.retrieval.regions import as_line

BATCH = 16


class Backbone:
    def __init__(self, name: str, grid: int, device: torch.device) -> None:
        library = hub.transformers("--backbone")
        with hub.loading(f"--backbone: {name} is not a Hugging Face model that loads"):
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = hub.load_model(library.AutoModel, name, config, True, "--backbone")
        self._model: Any = getattr(model, "vision_model", model)  # of CLIP and its like
        if self._model.main_input_name != "pixel_values" and self._model is model:
            raise InputError(f"--backbone: {name} is a {config.model_type} model, which takes no pictures.")
        self._device = device
        self._model.to(self._device).eval()
        self._inputs = hub.image_inputs(name, getattr(config, "vision_config", config))
        self._grid = grid

    def read(self, path: Path) -> tuple[tuple[int, int], Tensor]:
        """The picture's size, and all of it as a square: a crop would move the cells off their boxes."""
        inputs = self._inputs
        image = read_image(path, str(path))
        size, mode = image.size, "L" if inputs.channels == 1 else "RGB"
        if image.mode != mode:  # or else `convert` would copy it
            image = image.convert(mode)
        square = image.resize((inputs.size, inputs.size))
        pixels = (np.atleast_3d(np.asarray(square)) / 255 - inputs.mean) / inputs.std
        return size, torch.from_numpy(pixels).float().permute(2, 0, 1)

    @torch.no_grad()
    def cells(self, pixels: Sequence[Tensor]) -> np.ndarray:
        """[pictures, cells, width], row by row."""
        states = self._model(pixel_values=torch.stack(list(pixels)).to(self._device)).last_hidden_state
        if states.ndim == 3:  # patches, after a few tokens such as the class's
            side = math.isqrt(states.shape[1])
            states = states[:, -side * side :].mT.unflatten(2, (side, side))
        return F.adaptive_avg_pool2d(states, self._grid).flatten(2).mT.cpu().numpy()


def write_features(
    folder: Path,
    output: Path,
    backbone: str,
    grid: int,
    device: torch.device,
    progress: Callable[[int, float], None],
) -> None:
    """Write a TSV line for each picture, whose id is its path in the folder.

    `progress` gets the number of pictures that are done, and their share.
    """
    if not (paths := image_files(folder)):
        raise InputError(f"{folder} is not a folder that holds pictures.")
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    for name in names.values():
        if not is_text(name) or set(name) & set("\t\r\n") or name != name.strip():
            raise InputError(f"The name {name!r} in {folder} cannot be an id in a TSV file. Rename it.")
    model = Backbone(backbone, grid, device)
    corners = np.array([(x, y, x + 1, y + 1) for y in range(grid) for x in range(grid)]) / grid
    packs = output.suffix == ".gz"
    with gzip.open(output, "wb", 1) if packs else output.open("wb") as file, ThreadPoolExecutor(4) as pool:
        for start in range(0, len(paths), BATCH):
            some = paths[start : start + BATCH]
            sizes, pixels = zip(*pool.map(model.read, some), strict=True)
            for path, size, cells in zip(some, sizes, model.cells(pixels), strict=True):
                file.write(as_line(names[path], size, corners * (*size, *size), cells).encode())
            progress(start + len(some), (start + len(some)) / len(paths))
