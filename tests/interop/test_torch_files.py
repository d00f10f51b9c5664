"""What `torch.save` writes, in both of its formats."""

import collections
import io
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from fastdt._util import pickles
from fastdt.interop.reading import read_file


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def saved(request, tmp_path):
    def save(content, **options):
        file = tmp_path / "model.pt"
        torch.save(content, file, _use_new_zipfile_serialization=request.param, **options)
        return file

    return save


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_come_back_the_same(saved, protocol):
    base = torch.arange(24.0).reshape(4, 6)
    marked = torch.ones(2)
    marked.note = "an attribute"
    dtypes = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    tensors = torch.nn.BatchNorm1d(3).state_dict() | {str(kind): base.to(kind) for kind in dtypes}
    tensors |= {"base": base, "transposed": base.T, "part": base[1:3, 2::2], "empty": base[:0] + 1}
    tensors |= {"parameter": torch.nn.Parameter(base + 1), "marked": marked}
    tensors |= {"long": torch.arange(100_000.0)}
    torch.testing.assert_close(read_file(saved(tensors, pickle_protocol=protocol)), tensors)


@pytest.mark.filterwarnings("ignore")
def test_other_values_may_lie_beside_the_weights(saved):
    beside = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.device("cpu")]
    beside += [torch.float16, collections.Counter("ab"), bytearray(b"a"), 1j, torch.Size([2])]
    beside += [torch.ones(2).to(torch.uint16)]
    content = read_file(saved({"weight": torch.ones(2), "mean": np.arange(3.0), "x": beside}))
    assert content["weight"].tolist() == [1, 1] and content["mean"].tolist() == [0, 1, 2]


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    whole = (file := saved({"a": torch.ones(9), "b": torch.ones(3)})).read_bytes()
    for size in range(0, len(whole), 5):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            read_file(file)


def test_damage_gives_a_message(saved):
    whole = (file := saved(torch.nn.Linear(3, 2).state_dict())).read_bytes()
    rng, n_refused = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        file.write_bytes(damaged)
        try:
            read_file(file)
        except ValueError:
            n_refused += 1
    assert n_refused > 50


@pytest.mark.parametrize("opcode", ["FRAME", "BINBYTES8", "BINUNICODE8", "BYTEARRAY8"])
def test_a_damaged_length_asks_for_no_memory(tmp_path, opcode):
    (file := tmp_path / "model.pt").write_bytes(b"\x80\x05" + getattr(pickle, opcode) + b"\x0f" * 8)
    with pytest.raises(ValueError, match="its pickle"):
        read_file(file)


def test_a_tensor_cannot_reach_past_its_storage(saved):
    class TooLong:
        def __reduce__(self):
            rebuild, (storage, offset, _, *rest) = torch.ones(4).__reduce_ex__(2)
            return rebuild, (storage, offset, (2**20,), *rest)

    with pytest.raises(ValueError, match="damaged"):
        read_file(saved({"weight": TooLong()}))


def test_a_changed_weight_fails_its_checksum(tmp_path):
    torch.save({"weight": torch.full([4], 3.0)}, file := tmp_path / "model.pt")
    old, new = (np.float32(value).tobytes() for value in (3, 4))
    file.write_bytes(file.read_bytes().replace(old * 4, new * 4))
    with pytest.raises(ValueError, match="damaged"):
        read_file(file)


def test_a_file_without_checksums(tmp_path):
    with config.patch("save.compute_crc32", False):
        torch.save({"weight": torch.ones(2)}, file := tmp_path / "model.pt")
    with pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(file).read("model/data/0")
    assert read_file(file)["weight"].tolist() == [1, 1]


def test_a_pickle_cannot_change_what_later_loads_use():
    attribute = pickle.dumps({"changed": 1}, 0).removesuffix(pickle.STOP)
    with pytest.raises(ValueError, match="sets the state of a function"):
        pickles.load(io.BytesIO(b"ccollections\nOrderedDict\n" + attribute + b"b."))


@pytest.mark.parametrize("module", ["foreign", "state_dict"])
def test_without_torch_an_import_names_the_extra(module):
    script = f"import sys; sys.modules['torch'] = None; import fastdt.interop.{module}"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.endswith("torch is not installed: pip install 'fastdt[torch]'\n")
