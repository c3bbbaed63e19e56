"""Time, depth, channel and position axes are preserved in each TIFF dialect."""

import struct

import numpy as np
import pytest
import tifffile

from stm import images

SIZES = {"T": 2, "Z": 5, "C": 3, "H": 4, "Y": 6, "X": 7, "S": 3}
DIALECTS = {"imagej": {"imagej": True}, "ome": {"ome": True}, "shaped": {}}
LAYOUTS = [
    (dialect, axes) for dialect in DIALECTS for axes in ("TYX", "CYX", "ZCYX", "TZYX", "TZCYX", "TYXS")
]
LAYOUTS += [("ome", axes) for axes in ("CZYX", "ZTYX", "CTZYX", "ZSYX", "TCYXS", "THYX", "ZHYX")]
LAYOUTS += [("shaped", "CZTYX"), ("imagej", "ZCYXS")]


def get_counts(picture):
    return (picture.pixels * picture.peak).round().numpy()


def get_ome_images(file):
    actual = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    return actual if isinstance(actual, list) else [actual]


@pytest.mark.parametrize(("dialect", "axes"), LAYOUTS)
def test_axes_round_trip_and_only_depth_makes_a_volume(tiff_path, make_samples, rewrite_tiff, dialect, axes):
    samples = make_samples("uint8", *(SIZES[axis] for axis in axes))
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(
        tiff_path, samples, photometric=photometric, metadata={"axes": axes}, **DIALECTS[dialect]
    )
    picture = images.read(tiff_path)
    channel = "S" if "S" in axes else "C" * ("C" in axes)
    spatial = "Z" * ("Z" in axes) + "YX"
    assert set(picture.batch_axes) == set(axes) - set(channel + spatial)
    assert picture.is_rgb == ("S" in axes)
    expected = np.einsum(f"{axes}->{''.join(picture.batch_axes)}{channel}{spatial}", samples)
    shape = -1, SIZES.get(channel, 1), *(SIZES[axis] for axis in spatial)
    np.testing.assert_array_equal(get_counts(picture), expected.reshape(shape))

    [series] = rewrite_tiff(tiff_path, zoom=2).series
    for axis in spatial:
        samples = samples.repeat(2, axes.index(axis))
    assert (series.kind, series.axes) == (dialect, axes)
    np.testing.assert_array_equal(series.asarray(), samples)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("axes", "shape"), [("ZYX", (1, 1, 4)), ("CYX", (1, 4)), ("TYX", (4, 1))])
def test_axis_labels_override_rgba_detection(tiff_path, make_samples, axes, shape):
    samples = make_samples("uint16", 4, 6, 7)
    tifffile.imwrite(tiff_path, samples, metadata={"axes": axes})
    np.testing.assert_array_equal(get_counts(images.read(tiff_path)), samples.reshape(*shape, 6, 7))


def test_imagej_settings_are_kept_or_reported(tiff_path, make_samples, rewrite_tiff):
    tables = list(make_samples("uint8", 2, 3, 256))
    kept = {"mode": "composite", "cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value", "min": 7.0}
    kept |= {"finterval": 1.5, "tunit": "min", "unit": "nm", "Ranges": (1.0, 2.0, 3.0, 4.0)}
    metadata = {
        "axes": "TZCYX",
        "spacing": 0.5,
        "zunit": "micron",
        "xorigin": 3,
        "LUTs": tables,
        "ROI": b"Iout",
    }
    metadata |= {"Info": "GPS 52.5 N", "Labels": [f"{i}\nPatient's Name: Doe" for i in range(12)]}
    samples = make_samples("uint16", 2, 3, 2, 6, 7)
    tifffile.imwrite(
        tiff_path, samples, imagej=True, byteorder=">", resolution=(0.01, 0.01), metadata=kept | metadata
    )
    assert images.read(tiff_path).voxel_size == (500, 100, 100)

    same = rewrite_tiff(tiff_path, name="same.tif")
    assert same.imagej_metadata["Labels"] == list(map(str, range(12))) and "Info" not in same.imagej_metadata
    assert same.imagej_metadata["ROI"] == b"Iout"
    assert same.losses == ["ImageJ's Info text", "the text under ImageJ's slice labels"]
    larger = rewrite_tiff(tiff_path, zoom=2)
    actual = larger.imagej_metadata
    assert {key: actual[key] for key in kept} == kept
    assert (actual["spacing"], actual["xorigin"], actual.get("zunit")) == (250, 6, None)
    np.testing.assert_array_equal(actual["LUTs"], tables)
    assert not {"ROI", "Labels"} & set(actual) and {"ImageJ's ROI", "ImageJ's Labels"} < set(larger.losses)


def test_micro_manager_centimetre_resolution_matches_imagej(tiff_path, make_samples):
    options = {"resolution": (1e5, 1e5), "resolutionunit": "centimeter", "metadata": None}
    tifffile.imwrite(
        tiff_path, make_samples("uint16", 6, 7), description="ImageJ=1.51s\nunit=um\n", **options
    )
    picture = images.read(tiff_path)
    assert (picture.voxel_size, picture.unit) == (pytest.approx((0.1, 0.1)), "um")


def test_ome_positions_keep_names_spacing_and_stage_coordinates(tiff_path, make_samples, rewrite_tiff):
    stacks = make_samples("uint16", 3, 2, 2, 6, 7)
    with tifffile.TiffWriter(tiff_path, ome=True) as writer:
        for i, stack in enumerate(stacks):
            metadata = {"axes": "CZYX", "Name": f"Brünn {i}", "Channel": {"Name": ["DAPI", "GFP"]}}
            metadata |= {"PhysicalSizeX": 100 * (i + 1), "PhysicalSizeXUnit": "nm", "PhysicalSizeZ": 0.5}
            metadata |= {"Plane": {"PositionX": [9.0 * i] * 4, "PositionZ": [0.0, 0.5] * 2}}
            writer.write(stack, metadata=metadata | {"Experimenter": {"LastName": "Doe"}})
    picture = images.read(tiff_path)
    assert (picture.batch_axes, picture.voxel_size[0], picture.unit) == ({"I": 3}, 500, "nm")
    np.testing.assert_array_equal(get_counts(picture), stacks)

    file = rewrite_tiff(tiff_path, zoom=2)
    assert file.losses == ["OME's experimenters"] and "Experimenter" not in file.ome_metadata
    for i, (series, image) in enumerate(zip(file.series, get_ome_images(file), strict=True)):
        np.testing.assert_array_equal(series.asarray()[:, ::2, ::2, ::2], stacks[i])
        pixels = image["Pixels"]
        assert (image["Name"], pixels["Channel"][1]["Name"]) == (f"Brünn {i}", "GFP")
        steps = [pixels.get(f"PhysicalSize{key}") for key in ("X", "XUnit", "Z", "ZUnit", "Y")]
        assert steps == [50 * (i + 1), "nm", 250, "nm", None]
        planes = [(plane["TheZ"], plane["PositionZ"], plane["PositionX"]) for plane in pixels["Plane"]]
        assert planes == [(0, 0, 9 * i), (2, 0.5, 9 * i)] * 2


@pytest.mark.parametrize("present", [(0, 1), (1,)])
def test_multi_file_ome_member_reads_only_its_position(tmp_path, make_samples, rewrite_tiff, present):
    frames = make_samples("uint16", 2, 3, 6, 7)
    image_elements = "".join(
        f'<Image ID="Image:{i}" Name="Pos{i}"><Pixels ID="Pixels:{i}" DimensionOrder="XYCZT" Type="uint16" '
        'SizeX="7" SizeY="6" SizeZ="1" SizeC="1" SizeT="3" TimeIncrement="250" TimeIncrementUnit="ms">'
        f'<TiffData IFD="0" PlaneCount="3"><UUID FileName="{i}.ome.tif">urn:uuid:{i}</UUID></TiffData>'
        "</Pixels></Image>"
        for i in range(2)
    )
    for i in present:
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{image_elements}</OME>'
        options = {"description": xml, "metadata": None, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"{i}.ome.tif", frames[i], **options)
    file = rewrite_tiff(tmp_path / "1.ome.tif")
    [image], [series] = get_ome_images(file), file.series
    assert (image["Name"], series.axes, file.losses) == ("Pos1", "TYX", [])
    assert (image["Pixels"]["TimeIncrement"], image["Pixels"]["TimeIncrementUnit"]) == (250, "ms")
    np.testing.assert_array_equal(series.asarray(), frames[1])


def test_micro_manager_index_does_not_merge_files(tmp_path, make_samples):
    planes = make_samples("uint16", 2, 6, 7)
    summary = b'{"MicroManagerVersion": "2", "Frames": 1, "Positions": 2}'
    for i, plane in enumerate(planes):
        tiff_path = tmp_path / f"a_MMStack_Pos{i}.ome.tif"
        tifffile.imwrite(tiff_path, plane, byteorder="<", extratags=[(51123, "s", 0, '{"Camera": "A"}')])
        data = bytearray(tiff_path.read_bytes())
        # Move the IFD to the end: the summary and the index offset are stored at the start.
        directory, end = data[8 : 14 + 12 * data[8]], len(data)
        index = end + len(directory)
        head = struct.pack("<9I", end, 54773648, index, 483765892, 0, 99384722, 0, 2355492, len(summary))
        data[4 : 40 + len(summary)] = head + summary
        tiff_path.write_bytes(data + directory + struct.pack("<7I", 3453623, 1, 0, 0, 0, i, end))
    assert tifffile.imread(tiff_path).shape == planes.shape
    np.testing.assert_array_equal(get_counts(images.read(tiff_path)), planes[None, 1:])


def test_ome_tif_suffix_selects_ome_dialect(tiff_path, make_samples, rewrite_tiff):
    samples = make_samples("uint16", 2, 5, 2, 6, 7)
    metadata = {"axes": "TZCYX", "unit": "micron", "spacing": 2, "finterval": 3, "tunit": "min", "cf": 0}
    tifffile.imwrite(tiff_path, samples, imagej=True, resolution=(4, 4), metadata=metadata)
    file = rewrite_tiff(tiff_path, name="copy.ome.tif")
    pixels = get_ome_images(file)[0]["Pixels"]
    keys = "PhysicalSizeX", "PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit"
    assert [pixels[key] for key in keys] == [0.25, 2, "µm", 3, "min"]
    assert (file.series[0].axes, file.losses) == ("TZCYX", ["ImageJ's calibration"])
    np.testing.assert_array_equal(file.asarray(), samples)


def test_ome_metadata_is_dropped_when_channels_change(tiff_path, make_samples):
    tifffile.imwrite(
        tiff_path, make_samples("uint16", 2, 6, 7), ome=True, metadata={"axes": "CYX", "PhysicalSizeX": 3}
    )
    picture = images.read(tiff_path)
    first = picture.with_pixels(picture.pixels[:, :1])
    images.write(tiff_path, first)
    assert images.losses(tiff_path, first) == ["the OME metadata"]
    with tifffile.TiffFile(tiff_path) as file:
        assert (file.series[0].shape, get_ome_images(file)[0]["Pixels"]["PhysicalSizeX"]) == ((6, 7), 3)
