import gzip
import struct
import tarfile

import numpy as np
import pytest

from ulr_array.datasets import load_dataset, read_cifar10, read_idx, read_mnist

INT32 = b"\0\0\x0c\x02" + struct.pack(">2I6i", 2, 3, 1, 2, 258, -3, 70000, 0)
X = np.random.default_rng(0).integers(256, size=(20, 2, 3), dtype="uint8")
LABELS = np.arange(20, dtype="uint8") % 2 * 5 + 2


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_values_are_exact_and_gzip_is_found_by_content(tmp_path, pack):
    (tmp_path / "data").write_bytes(pack(INT32))
    assert read_idx(tmp_path / "data").tolist() == [[1, 2, 258], [-3, 70000, 0]]


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (INT32[:-1], "expected 36 bytes, found 35"),
        (INT32 + b"\0", "expected 36 bytes, found 37"),
        (INT32[:6], "expected at least 12 bytes, found 6"),
        (b"", "expected at least 4 bytes, found 0"),
        (b"<html>", "not an IDX file"),
        (gzip.compress(INT32, mtime=0)[:-5], "damaged gzip"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "does not match its header"),
    ],
)
def test_damaged_idx(tmp_path, data, match):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(ValueError, match=match):
        read_idx(tmp_path / "data")


def test_a_folder_of_idx_files(tmp_path):
    for name, array in {
        "train-images.idx3-ubyte": X,
        "train-labels-idx1-ubyte": LABELS,
        "t10k-images-idx3-ubyte": X[:4],
    }.items():
        (tmp_path / name).write_bytes(idx_bytes(array))
    with pytest.raises(ValueError, match="no IDX file with a name like t10k-labels"):
        load_dataset(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(LABELS[:4])))
    (images, labels), (test_images, _) = read_mnist(str(tmp_path))
    assert (images.tolist(), labels.tolist(), len(test_images)) == (X.tolist(), LABELS.tolist(), 4)
    data = load_dataset(tmp_path)
    assert data.labels == (2, 7)
    assert data.test[1].tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(
        data.test[0] * data.scale + data.shift, X[:4].reshape(4, 6), atol=1e-4
    )
    (tmp_path / "other-train-images").touch()
    with pytest.raises(ValueError, match="several files for train-images"):
        load_dataset(tmp_path)


def write_cifar10(folder):
    """Two images a file, each lit only at row 1, column 2 of the green plane."""
    folder.mkdir()
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        records = np.zeros((2, 3073), np.uint8)
        records[:, 0], records[:, 1 + 1024 + 32 + 2] = (number, 9), 200
        records.tofile(folder / f"{name}.bin")
    with tarfile.open(folder.with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(folder, folder.name)
    return folder


@pytest.mark.parametrize("name", ["cifar-10-batches-bin", ".", "cifar-10-batches-bin.tar.gz"])
def test_cifar10(tmp_path, name):
    write_cifar10(tmp_path / "cifar-10-batches-bin")
    (images, labels), (test_images, test_labels) = read_cifar10(tmp_path / name)
    assert (labels.tolist(), test_labels.tolist()) == ([0, 9, 1, 9, 2, 9, 3, 9, 4, 9], [5, 9])
    assert (images.shape, np.argwhere(test_images[1]).tolist()) == ((10, 3, 32, 32), [[1, 1, 2]])
    assert load_dataset(tmp_path / name).train[0].shape == (10, 3072)


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (bytes(3072), "data_batch_3.bin has 3072 bytes"),
        (b"", "data_batch_3.bin has 0 bytes"),
        (b"\x0a" + bytes(3072), "holds the label 10"),
        (None, "lacks data_batch_3.bin.*binary version"),
    ],
    ids=["short", "empty", "label", "missing"],
)
def test_damaged_cifar10(tmp_path, data, match):
    path = write_cifar10(tmp_path / "cifar") / "data_batch_3.bin"
    path.unlink() if data is None else path.write_bytes(data)
    with pytest.raises(ValueError, match=match):
        read_cifar10(path.parent)


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (LABELS[:, None], (2, 7)),
        (np.eye(3, dtype=int)[np.arange(20) % 3], (0, 1, 2)),
        (np.array(["no", "yes"] * 10), ("no", "yes")),
        (np.array([b"no", b"yes"] * 10), ("no", "yes")),
        (LABELS.astype(">f8"), None),
    ],
)
def test_kinds_of_targets(tmp_path, y, labels):
    np.savez(tmp_path / "data.npz", X=X, y=y)
    data = load_dataset(tmp_path / "data.npz")
    assert (data.labels, len(data.train[1]), len(data.test[1])) == (labels, 16, 4)


def test_columns_are_standardised_before_they_are_rounded(tmp_path):
    x = np.stack([1.7e9 + np.arange(20), np.full(20, 0.1)], axis=1)
    np.savez(tmp_path / "data.npz", x=x, y=LABELS)
    np.testing.assert_allclose(
        load_dataset(tmp_path / "data.npz").train[0].std(axis=0), [1, 0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("arrays", "match"),
    [
        ({"a": X}, "holds a; it needs x and y"),
        ({"x": X, "y": LABELS[1:]}, "same number of rows"),
        ({"x": X[:3], "y": LABELS[:3]}, "too few"),
        ({"x": X * np.nan, "y": LABELS}, "x_train holds NaN"),
        ({"x": X.astype(str), "y": LABELS}, "not a real number"),
        ({"x": X, "y": X}, "not one label a row"),
        ({"x_train": X, "y_train": LABELS, "x_test": X[:, :1], "y_test": LABELS}, "test inputs"),
        ({"x_train": X, "y_train": LABELS, "x_test": X, "y_test": LABELS / 1}, "test targets"),
    ],
)
def test_wrong_npz(tmp_path, arrays, match):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=match):
        load_dataset(tmp_path / "data.npz")
