"""Data for the examples: (train_x, train_y, test_x, test_y), with flat float32 pixels in [0, 1]."""

import gzip
from pathlib import Path

import torch

Split = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def digits() -> Split:
    """scikit-learn's 8x8 digits (Alpaydin and Kaynak), which need no download."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    is_test = torch.arange(len(y)) % 5 == 0
    return x[~is_test], y[~is_test], x[is_test], y[is_test]


def fashion_mnist(folder: Path | str) -> Split:
    """Fashion-MNIST (Zalando Research), from its four IDX files, gzipped or not."""

    def read(name: str, header_bytes: int) -> torch.Tensor:
        plain, packed = Path(folder, name), Path(folder, f"{name}.gz")
        if not plain.exists() and not packed.exists():
            raise SystemExit(f"{folder} has neither {plain.name} nor {packed.name}")
        data = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)

    def part(name: str) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = read(f"{name}-images-idx3-ubyte", 16).view(-1, 28 * 28)
        return pixels / 255, read(f"{name}-labels-idx1-ubyte", 8).long()

    return (*part("train"), *part("t10k"))
