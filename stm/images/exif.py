"""The EXIF tags that are preserved. All others may identify a location, a person or a device."""

from collections.abc import Mapping
from typing import Any

ORIENTATION, RESOLUTION, EXIF_IFD = 274, 282, 34665
MAIN_IFD_TAGS = {"DateTime": 306, "Copyright": 33432}
EXIF_IFD_TAGS = {"DateTimeOriginal": 36867, "DateTimeDigitized": 36868}
PRESERVED_TAGS = MAIN_IFD_TAGS | EXIF_IFD_TAGS


def read_pillow_tags(exif: Any) -> tuple[dict[str, bytes], bool]:
    """Return the preserved tags of Pillow's `exif` by name, and whether it has other tags."""
    entries = {**exif, **exif.get_ifd(EXIF_IFD)}
    # Pillow decodes text as Latin-1, so this encoding recovers the file's bytes.
    tags = _encode_text({name: entries.get(code) for name, code in PRESERVED_TAGS.items()}, "latin-1")
    return tags, bool(set(entries) - {ORIENTATION, EXIF_IFD, *PRESERVED_TAGS.values()})


def read_tiff_tags(page: Any) -> dict[str, bytes]:
    """Return the preserved tags of tifffile's `page` by name."""
    exif_ifd = page.tags.valueof(EXIF_IFD) or {}
    values = {name: page.tags.valueof(code) or exif_ifd.get(name) for name, code in PRESERVED_TAGS.items()}
    return _encode_text(values, "utf-8")


def encode_exif(tags: Mapping[str, bytes]) -> bytes:
    """Return the EXIF block that Pillow's writers accept, which is empty if `tags` is."""
    from PIL import Image

    exif = Image.Exif()
    exif.update({code: tags[name] for name, code in MAIN_IFD_TAGS.items() if name in tags})
    if dates := {code: tags[name].decode("latin-1") for name, code in EXIF_IFD_TAGS.items() if name in tags}:
        exif[EXIF_IFD] = dates
    return exif.tobytes() if tags else b""


def build_tiff_tags(tags: Mapping[str, bytes]) -> list[Any]:
    """Return tifffile's `extratags`. As in TIFF/EP, the dates are stored in the main IFD."""
    return [(PRESERVED_TAGS[name], "s", 0, value, True) for name, value in tags.items()]


def _encode_text(values: Mapping[str, Any], encoding: str) -> dict[str, bytes]:
    return {
        name: value.encode(encoding, "replace")
        for name, value in values.items()
        if isinstance(value, str) and value.strip("\0 ")
    }
