"""CIFTI, GIFTI, AFNI, MINC and scaled or microscopic NIfTI, against nibabel's own arrays."""

import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel import cifti2, gifti

import dcq_dask as dcq
from tests.io.commands import assert_commands_succeed

VALUES = dcq.datasets.chain(40, 12).astype("f4")
NIBABEL_DATA = Path(nibabel.__file__).parent / "tests" / "data"
CORTEX = cifti2.BrainModelAxis.from_surface(np.arange(2, 12), 20, "CortexLeft")
THALAMUS = cifti2.BrainModelAxis.from_mask(np.ones((1, 1, 2)), "ThalamusLeft", np.eye(4))
DENSE_AXIS = CORTEX + THALAMUS
PARCEL_AXIS = cifti2.ParcelsAxis.from_brain_models(
    [(f"parcel{index}", DENSE_AXIS[index : index + 1]) for index in range(12)]
)
SERIES_AXIS = cifti2.SeriesAxis(0, 2, 40)
SURFACES = {
    "rest.dtseries.nii": (nibabel.Cifti2Image(VALUES, (SERIES_AXIS, DENSE_AXIS)), "THALAMUS_LEFT_0_0_1"),
    "rest.ptseries.nii": (nibabel.Cifti2Image(VALUES, (SERIES_AXIS, PARCEL_AXIS)), "parcel11"),
    "rest.nii": (nibabel.Cifti2Image(VALUES, (SERIES_AXIS, PARCEL_AXIS)), "parcel11"),
    "rest.func.gii": (nibabel.GiftiImage(darrays=[gifti.GiftiDataArray(row) for row in VALUES]), 11),
    "matrix.func.gii": (nibabel.GiftiImage(darrays=[gifti.GiftiDataArray(VALUES.T)]), 11),
}


@pytest.mark.parametrize("name", SURFACES)
def test_surface_series_is_a_table(tmp_path, name):
    image, last_name = SURFACES[name]
    path = tmp_path / name
    image.to_filename(path)
    for source in (path, image):
        table = dcq.read(source)
        np.testing.assert_array_equal(table, VALUES)
        assert table.columns[-1] == last_name
    assert_commands_succeed(path, VALUES, tmp_path)


def test_surface_without_samples_is_rejected():
    with pytest.raises(dcq.InputError, match=r"CIFTI.*holds no samples"):
        dcq.read(nibabel.Cifti2Image(VALUES[:12], (PARCEL_AXIS, PARCEL_AXIS)))
    with pytest.raises(dcq.InputError, match="GIFTI image holds a mesh"):
        dcq.read(nibabel.GiftiImage(darrays=[gifti.GiftiDataArray(VALUES[:, :3], "pointset")]))


@pytest.mark.parametrize(
    ("name", "time_axis"),
    [
        ("example4d+orig.HEAD", 3),
        ("example4d+orig.BRIK.gz", 3),
        ("scaled+tlrc.HEAD", 3),
        ("minc1_4d.mnc", 0),
        ("minc2_4d.mnc", 0),
        ("functional.nii", 3),
    ],
)
def test_volume_formats_match_nibabel(name, time_axis):
    image = nibabel.load(NIBABEL_DATA / name)
    volumes = np.moveaxis(image.get_fdata(), time_axis, 0)
    mask = np.random.default_rng(0).random(volumes.shape[1:]) < 0.5
    for source in (NIBABEL_DATA / name, image):
        field = dcq.read(source, mask=mask)
        np.testing.assert_allclose(field, volumes[:, mask], rtol=1e-12)
        expected = nibabel.affines.apply_affine(image.affine, np.argwhere(mask))
        np.testing.assert_allclose(np.column_stack([field.x, field.y, field.z]), expected, atol=1e-3)


def test_mask_without_a_unit_takes_the_unit_of_the_scan():
    affine = np.diag([0.5, 0.5, 2, 1])
    scan = nibabel.Nifti1Image(VALUES.T.reshape(3, 2, 2, 40), affine)
    scan.header.set_xyzt_units("micron")
    mask_values = (np.arange(12) > 1).astype("u1").reshape(3, 2, 2)
    field = dcq.read(scan, mask=nibabel.Nifti1Image(mask_values, affine))
    np.testing.assert_array_equal(field, VALUES[:, 2:])
    np.testing.assert_allclose(np.unique(field.x), [0, 0.0005, 0.001])
    shifted = nibabel.Nifti1Image(mask_values, affine + np.eye(4, k=3), scan.header)
    with pytest.raises(dcq.InputError, match="not on the scan's grid"):
        dcq.read(scan, mask=shifted)


def test_scaled_image_is_masked_before_it_is_scaled(tmp_path, rng):
    volumes = rng.normal(100, 5, (30, 30, 30, 50))
    path = tmp_path / "scaled.nii"
    nibabel.Nifti1Image(volumes, np.eye(4), dtype="i2").to_filename(path)
    mask = rng.random((30, 30, 30)) < 0.05
    expected = nibabel.load(path).get_fdata()[mask].T
    np.testing.assert_array_equal(dcq.read(path, mask=mask), expected)
    tracemalloc.start()
    dcq.read(path, mask=mask)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * volumes.size
