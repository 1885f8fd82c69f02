"""What is stored for people to look at: all that matters of an image or scan, and nothing else."""

import gzip
import json
import os

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin

from instep.active import CsvOracle, Scan

SECRET = "patient 4711"


def stored(folder, value):
    """The picture, and of a scan its description, values and mask."""
    folder = folder / f"sheets {len(list(folder.iterdir()))}"
    CsvOracle(folder, show=lambda id: value)([0])
    (part,) = json.loads((folder / ".sheet-001.json").read_text())["samples"]["0"]["shown"]
    found = {"path": folder / "samples" / part["image"], **part.get("scan", {})}
    found["picture"] = np.array(Image.open(found["path"]))
    if "file" in found:
        data, shape = (
            gzip.decompress((folder / "scans" / found["file"]).read_bytes()),
            found["shape"],
        )
        assert SECRET.encode() not in data
        size = np.prod(shape) * np.dtype(found["dtype"]).itemsize
        found["values"] = np.frombuffer(data[-size:], found["dtype"]).reshape(shape)
        if found["mask"]:
            found["mask"] = np.frombuffer(data, found["mask"], np.prod(shape[1:])).reshape(
                shape[1:]
            )
    return found


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_a_copy_has_the_upright_pixels_and_no_metadata(tmp_path, suffix):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E], exif[0x0112] = SECRET, 6
    text.add_text("name", SECRET)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    extras = {"exif": exif, "comment": SECRET, "xmp": SECRET.encode(), "icc_profile": profile}
    Image.new("RGB", (8, 4), "red").save(path := tmp_path / f"a.{suffix}", pnginfo=text, **extras)
    for value in (path, Image.open(path)):
        copy = stored(tmp_path, value)
        assert copy["picture"].shape == (8, 4, 3)
        assert abs(copy["picture"] - np.array([255, 0, 0])).max() < 4
        assert SECRET.encode() not in copy["path"].read_bytes()
        assert not {"exif", "icc_profile", "xmp"} & Image.open(copy["path"]).info.keys()


def test_a_copy_is_no_more_readable_than_its_source(tmp_path):
    (private := tmp_path / "private").mkdir()
    Image.new("L", (2, 2)).save(photo := private / "a.png")
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 2, 2), "u1"), None), scan := private / "a.nii")
    umask = os.umask(0o022)
    try:
        for file, folder, wanted in [
            (0o644, 0o755, 0o644),
            (0o640, 0o755, 0o640),
            (0o644, 0o700, 0o600),
        ]:
            private.chmod(folder)
            for source in (photo, scan):
                source.chmod(file)
                copies = stored(tmp_path, source)["path"].parents[1].glob("s[ac]*/*")
                assert {each.stat().st_mode & 0o777 for each in copies} == {wanted}
    finally:
        os.umask(umask)


def test_a_ct_slice_a_mask_and_four_sequences_can_be_seen(tmp_path):
    ct = np.full((64, 64), -3024, "i2")
    ct[4:60, 4:60], ct[12:52, 12:52], ct[20:24, 20:24], ct[40:44, 40:44] = -1000, 40, 90, 1500
    seen = stored(tmp_path, ct)
    assert int(seen["picture"][22, 22]) - int(seen["picture"][30, 30]) > 30
    assert (seen["values"][0, 0] == ct).all()
    lesion = (ct == 90).astype("u1")
    for mask in (lesion, torch.tensor(lesion).bool(), Image.fromarray(lesion)):
        assert (stored(tmp_path, mask)["picture"] == 255 * lesion).all()
    for scale in (1.0, 900.0):
        sequences = torch.tensor(np.stack([lesion, lesion, lesion, 0 * lesion])) * scale
        assert (stored(tmp_path, sequences)["values"][:, 0] == sequences.numpy()).all()
    assert stored(tmp_path, torch.ones(4, 8, 8))["picture"].shape == (8, 8, 4)


def test_a_file_is_turned_upright_however_it_was_stored(tmp_path):
    values = np.arange(2 * 3 * 4, dtype="f4").reshape(2, 3, 4) - 0.5  # Towards R, A and S.
    image = nibabel.Nifti1Image(values, np.diag([1.0, 2, 3, 1]))
    image.header["descrip"] = SECRET
    upright = values[::-1, ::-1, ::-1].transpose(2, 1, 0)
    for turn in ([[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]):
        nibabel.save(turned := image.as_reoriented(np.array(turn)), path := tmp_path / "a.nii.gz")
        mask = turned.get_fdata() > 17
        nibabel.save(nibabel.Nifti1Image(mask.astype("u1"), turned.affine), tmp_path / "mask.nii")
        for each in (mask, tmp_path / "mask.nii"):
            seen = stored(tmp_path, Scan(path, mask=each))
            assert (seen["values"] == upright).all() and (seen["mask"] == (upright > 17)).all()
            assert (seen["spacing"], seen["sides"]) == ([3, 2, 1], ["SI", "AP", "RL"])
    assert (stored(tmp_path, str(path))["values"] == upright).all()


def test_an_array_lies_as_it_is(tmp_path):
    values = torch.rand(2, 5, 6, 7)
    for each in (values, values.permute(1, 2, 3, 0).numpy()):
        seen = stored(tmp_path, Scan(each, mask=torch.full((1, 5, 6, 7), 300), spacing=(3, 1, 1)))
        assert (seen["values"] == values.numpy()).all() and (seen["mask"] == 300).all()
        assert (seen["spacing"], seen["sides"]) == ([3, 1, 1], None)
    assert stored(tmp_path, Scan(values[0, 0].bfloat16(), spacing=[2, 3]))["spacing"] == [1, 2, 3]


def test_a_scan_that_does_not_fit_is_refused(tmp_path):
    cube = np.ones((2, 3, 4))
    for name, affine in [("a.nii", np.eye(4)), ("flipped.nii", np.diag([-1.0, 1, 1, 1]))]:
        nibabel.save(nibabel.Nifti1Image(cube, affine), tmp_path / name)
    (tmp_path / "text.nii.gz").write_text("no scan")
    for volume, options, message in [
        (5, {}, "volume must be a NIfTI path"),
        (np.ones(3), {}, "2, 3 or 4 axes"),
        (cube * 1j, {}, "real numbers"),
        (cube, {"spacing": [1, 2]}, "2 numbers for a Scan of 3 axes"),
        (cube, {"spacing": [1, 0, 1]}, "spacing"),
        (cube, {"mask": cube.T}, "the mask has shape"),
        (cube, {"mask": cube / 2}, "whole numbers"),
        (tmp_path / "a.nii", {"mask": tmp_path / "flipped.nii"}, "another grid"),
        (tmp_path / "text.nii.gz", {}, "text.nii.gz cannot be read"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            stored(tmp_path, Scan(volume, **options))
