"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI repository), written as Parquet."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raywake import InputError
from raywake.recipes.common.files import resolve


def write_digits(directory: str) -> None:
    """`train.parquet` with 1,437 images, and `val.parquet` with every fifth."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise InputError(
            "The digits need scikit-learn: pip install scikit-learn, or set task.train."
        ) from None
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    table = pa.table(
        {"image": pa.array(pixels.tolist(), pa.list_(pa.list_(pa.uint8()))), "label": digits.target}
    )
    held = np.arange(len(table)) % 5 == 0
    filesystem, path = resolve(directory)
    filesystem.create_dir(path)
    for split, rows in {"train": ~held, "val": held}.items():
        pq.write_table(table.filter(rows), f"{path}/{split}.parquet", filesystem=filesystem)
