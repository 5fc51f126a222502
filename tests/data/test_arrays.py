"""NumPy's and MATLAB's files."""

import numpy as np
import pytest
from scipy.io import savemat

from raykiln.errors import InputError
from raykiln.sdk import read_arrays

VALUES = np.random.default_rng(0).random((20, 30))
SAVERS = {
    "u.npy": lambda file: np.save(file, np.asfortranarray(VALUES).astype(">f8")),
    "a.npz": lambda file: np.savez_compressed(file, u=VALUES),
    "a.mat": lambda file: savemat(file, {"u": VALUES, "notes": {"by": "me"}}, do_compression=True),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_its_arrays_up_to_the_limit(tmp_path, name):
    SAVERS[name](file := tmp_path / name)
    [(found, values)] = read_arrays(file, 600).items()
    assert found == "u" and values.dtype == float and (values == VALUES).all()
    with pytest.raises(InputError, match=f"{name} holds 600 values, and the limit is 599"):
        read_arrays(file, 599)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("kept", [0, 5, 40, 130, 2000])
def test_a_file_that_was_cut_short_is_named(tmp_path, name, kept):
    SAVERS[name](file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_arrays(file, 1000)
