"""MONAI's MetaTensor in prepare, predict, predict_windows and top_k."""

import sys
import warnings

import numpy as np
import pytest
import torch

import instep
from harness import command, run

monai = pytest.importorskip("monai")
nibabel = pytest.importorskip("nibabel")


def scan(number, **meta):
    from monai.data import MetaTensor

    affine = torch.diag(torch.tensor([1.0, 2, 3 + number, 1]))
    values = torch.full((1, 2, 3, 4), float(number))
    return MetaTensor(values, affine, {"filename_or_obj": f"scan{number}", **meta})


def test_each_output_of_predict_has_its_own_metadata():
    def job():
        from monai.data import decollate_batch, list_data_collate

        scans = [scan(number) for number in range(5)]
        stacked = {"batch_size": 2, "collate_fn": torch.utils.data.default_collate}
        with pytest.raises(ValueError, match=r"cannot keep the metadata.*list_data_collate"):
            instep.predict(torch.neg, scans, root=None, **stacked)
        unlike = [scan(number, dim=torch.ones(number)) for number in range(3)]
        with pytest.raises(ValueError, match="cannot be collated"):
            instep.predict(abs, unlike, batch_size=1, root=None)

        warnings.simplefilter("error", UserWarning)
        for options in (
            {"batch_size": 1},
            {"batch_size": 2},
            {"batch_size": 2, "collate_fn": list_data_collate},
        ):
            found = instep.predict(lambda x: {"y": -x}, scans, root=None, **options)["y"]
            for source, output in zip(scans, decollate_batch(found), strict=True):
                assert torch.equal(output, -source) and torch.equal(output.affine, source.affine)
                assert output.meta["filename_or_obj"] == source.meta["filename_or_obj"]
        listed = instep.predict(decollate_batch, scans, root=None, **options)
        assert [float(each.affine[2, 2]) for each in listed] == [3, 4, 5, 6, 7]
        return instep.top_k(scan(instep.rank())[0, 0, 0, :1], [instep.rank()], 1)[1].tolist()

    assert run(job, 2) == [[1], [1]]


def test_a_prepared_scan_keeps_its_metadata_and_its_windows_can_be_inverted(tmp_path, monkeypatch):
    from monai import transforms

    def pipeline():
        load = transforms.LoadImage(ensure_channel_first=True)
        return transforms.Compose([load, transforms.Flip(0), transforms.SpatialPad((9, 9, 9))])

    paths = [tmp_path / f"{number}.nii" for number in (1, 2)]
    for number, path in enumerate(paths, 1):
        voxels = np.arange(60 * number, dtype="f4").reshape(3, 4, -1)
        nibabel.Nifti1Image(voxels, np.diag([number, -2, 3, 1])).to_filename(path)
    scans = instep.prepare(paths, lambda path: [pipeline()(path)], cache=tmp_path / "c")
    with monkeypatch.context() as patch:
        patch.setattr("pickle.loads", None)
        loaded = list(scans)
    for path, stored in zip(paths, loaded, strict=True):
        fresh = pipeline()(path)
        assert type(stored) is type(fresh) and torch.equal(stored, fresh)
        assert repr(stored.meta) == repr(fresh.meta)
    for index, output in instep.predict_windows(torch.neg, scans, size=4, overlap=0):
        back, source = pipeline().inverse(output), nibabel.load(paths[index])
        assert back.meta["filename_or_obj"] == str(paths[index])
        np.testing.assert_array_equal(back.affine, source.affine)
        np.testing.assert_array_equal(back[0], -source.get_fdata())
    assert index == 1

    reader = "import instep, sys; assert 'monai' not in sys.modules; from pathlib import Path\n"
    reader += "scans = instep.prepare([sys.argv[1]], id, cache=sys.argv[2], watch_fn=False)\n"
    reader += "print(float(scans[0].affine[0, 0]))"
    assert command(sys.executable, "-c", reader, paths[1], tmp_path / "c").stdout == "-2.0\n"


def test_inverting_an_output_keeps_its_values_and_finds_its_place():
    from monai import transforms
    from monai.data import MetaTensor

    steps = [transforms.NormalizeIntensityd("image"), transforms.Spacingd("image", 2)]
    pipeline, ramp = transforms.Compose(steps), torch.arange(31.0).expand(1, 31, 31, 31)
    sample = pipeline({"image": MetaTensor(100 * ramp)})

    def fn(windows):
        half = torch.nn.functional.avg_pool3d(windows, 2)
        return {"one": torch.ones_like(windows), "labels": 9 * (windows > 0).byte(), "half": half}

    ((_, heads),) = instep.predict_windows(fn, [sample], size=8, overlap=0)
    one, labels = (pipeline.inverse({"image": heads[key]})["image"] for key in ("one", "labels"))
    torch.testing.assert_close(one.as_tensor(), torch.ones_like(ramp))
    assert labels.shape == ramp.shape and labels.unique().tolist() == [0, 9]
    assert heads["half"].affine[0].tolist() == [4, 0, 0, 1]
