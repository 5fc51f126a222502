"""Run a kind on data frames, in this process."""

import pandas as pd
import pytest

import raykiln


def job_on(folder, kind, data, **keys):
    """The frames among `data` become CSV files that are named after their keys."""
    files = {key: folder / f"{key}.csv" for key, each in data.items() if isinstance(each, pd.DataFrame)}
    for key, file in files.items():
        data[key].to_csv(file, index=False)
    return {"kind": kind, "data": data | {key: str(file) for key, file in files.items()}, **keys}


def run_on(folder, kind, data, **keys):
    return raykiln.run(job_on(folder, kind, data, **keys), local=True, storage=folder / "runs")


def refusal(folder, kind, data, **keys):
    """What `check --deep` says of the job."""
    with pytest.raises(raykiln.InputError) as raised:
        raykiln.check(job_on(folder, kind, data, **keys), deep=True)
    return str(raised.value)


def with_cell(frame, row, column, value):
    """In its file, the cell is on line `row` + 2."""
    changed = frame.astype({column: object})
    changed.loc[row, column] = value
    return changed
