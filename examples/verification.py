"""Scores an ensemble weather forecast for each lead time, on xarray and Dask.

The data is generated, one chunk at a time, so none of it is ever in memory whole.
`python examples/verification.py --days 390` scores 1 GB of it.
"""

import argparse

import dask.array as da
import numpy as np
import xarray as xr

import xploss

OVER = ["time", "lat", "lon"]


def generated(days):
    """Twenty members whose error grows with the lead time, and what was observed."""
    coords = {
        "time": np.datetime64("2026-01-01") + np.arange(days),
        "lead": [24, 72, 120, 240],
        "lat": np.linspace(-88, 88, 64),
        "lon": np.arange(0, 360, 360 / 128),
        "member": np.arange(20),
    }
    rng = da.random.default_rng(0)

    def noise(*dims):
        shape = [len(coords[dim]) for dim in dims]
        numbers = rng.standard_normal(shape, chunks=[2, *shape[1:]], dtype="float32")
        return xr.DataArray(numbers, {dim: coords[dim] for dim in dims})

    observed, spread = (
        3 * noise(*OVER),
        xr.DataArray(np.float32([1, 2, 3, 5]), {"lead": coords["lead"]}),
    )
    centre = observed + spread * noise("time", "lead", "lat", "lon")
    return centre + spread * noise(*coords), observed


def scores(forecast, observed):
    """Each point counts with the area of its cell. Nothing is computed yet."""
    area = np.cos(np.deg2rad(forecast.lat))
    crps = xploss.EnsembleCRPSLoss(axis="member", reduction="none")
    rmse = xploss.RMSELoss(axis=OVER, reduction="none")
    return xr.Dataset(
        {
            "CRPS": crps(forecast, observed).weighted(area).mean(OVER),
            "RMSE": rmse(forecast.mean("member"), observed, sample_weight=area),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    print(scores(*generated(parser.parse_args().days)).compute().to_dataframe())
