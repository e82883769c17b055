"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI repository), written as Parquet."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raywake import InputError
from raywake.files import StoragePath


def write_digits(directory: str) -> None:
    """Write `train.parquet` with 1,437 images, and `val.parquet` with every fifth."""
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
    folder = StoragePath.at(directory)
    for split, rows in {"train": ~held, "val": held}.items():
        file = io.BytesIO()
        pq.write_table(table.filter(rows), file)
        folder.write(f"{split}.parquet", file.getvalue())
