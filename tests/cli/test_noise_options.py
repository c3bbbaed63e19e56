"""The options of the restoring commands that describe the noise, its posterior and time-lapses."""

import re

import numpy as np
import pytest
import tifffile
import torch

import stm
from tests.helpers import load_photo


def test_gain_offset_and_sigma_are_in_file_units(run_cli):
    np.save("clean.npy", (100 + 400 * load_photo(24)[0, 0].numpy()).astype("uint16"))
    options = "--gain 2 --offset 100 --sigma 3"
    run_cli(f"degrade clean.npy y.npy {options}")
    assert run_cli(f"denoise y.npy x.npy {options} --dtype float32").stdout == "y.npy -> x.npy\n"
    y = torch.tensor(np.load("y.npy").astype("float32"))[None, None]
    np.testing.assert_allclose(np.load("x.npy"), stm.denoise(y, stm.Noise(3, 2, 100))[0, 0], atol=0.3)


@pytest.mark.parametrize(
    ("offset", "sigma", "options"),
    [(0, 0, ""), (500, 0, ""), (500, 20, "--offset 500"), (500, 5, "--sigma 5")],
)
def test_parameters_omitted_beside_gain_are_estimated(run_cli, monkeypatch, offset, sigma, options):
    monkeypatch.setattr("stm.restoration.Restorer.restore", lambda self, measurement: measurement.y)
    generator, photons = np.random.default_rng(0), np.linspace(5, 100, 96) * np.ones((96, 1))
    np.save("y.npy", generator.normal(offset + 4 * generator.poisson(photons), sigma))
    report = run_cli(f"denoise y.npy x.npy --gain 4 {options}").stdout
    actual_sigma, actual_offset = map(float, re.search(r"sigma (\S+), gain 4 above (\S+),", report).groups())
    assert actual_sigma == pytest.approx(sigma, rel=0.2) and actual_offset == pytest.approx(offset, rel=0.06)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--sigma kernel.npy", "does not fit"),
        ("--sigma kernel.npy --gain 1", "does not apply"),
        ("--std s.png", "cannot hold float32"),
        ("--std x.png", "would overwrite"),
        ("--offset 3", "needs --gain"),
        ("--gain 0", "--gain must be"),
        ("--gain 1 --offset nan", "--offset"),
    ],
)
def test_invalid_noise_option_is_rejected(assert_fails, options, reason):
    assert_fails(f"denoise clean.png x.png {options}", reason)


def test_sigma_map_and_std_are_in_file_units(run_cli):
    sigma_map = np.linspace(20, 200, 16, dtype="float32") * np.ones((16, 1), "float32")
    y = (
        np.random.default_rng(0)
        .normal(1000 + 2000 * load_photo(16)[0, 0].numpy(), sigma_map)
        .astype("uint16")
    )
    tifffile.imwrite("y.tif", y, photometric="miniswhite")
    np.save("sigma.npy", sigma_map)
    run_cli("denoise y.tif x.tif --sigma sigma.npy --std std.tif")
    x, std = stm.denoise(
        torch.tensor(y.astype("float32"))[None, None], torch.tensor(sigma_map), return_std=True
    )
    np.testing.assert_allclose(tifffile.imread("x.tif"), x[0, 0], atol=1.5)
    np.testing.assert_allclose(tifffile.imread("std.tif"), std[0, 0], rtol=0.03)


def test_frames_are_combined_but_positions_are_not(run_cli, prior_path):
    clean = load_photo(24)[0, 0].numpy()
    y = np.random.default_rng(0).normal(clean, 0.1, (2, 4, 24, 24)).astype("float32")
    with tifffile.TiffWriter("y.ome.tif") as file:
        for position in y:
            file.write(position, photometric="minisblack", metadata={"axes": "TYX"})
    np.save("positions.npy", y[1][:, None])
    options = f"--sigma 0.1 --prior {prior_path}"
    run_cli(f"denoise y.ome.tif both.npy {options}")
    run_cli(f"denoise positions.npy separate.npy {options}")
    run_cli(f"denoise positions.npy combined.npy {options} --temporal")
    both, separate, combined = (np.load(f"{name}.npy").squeeze() for name in ("both", "separate", "combined"))
    np.testing.assert_allclose(both[1], combined, atol=1e-5)
    assert np.std(combined - clean) < 0.85 * np.std(separate - clean)
