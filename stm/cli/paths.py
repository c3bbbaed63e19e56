"""Resolve and validate a command's input and output paths before processing starts."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from stm.cli.terminal import INPUT_ERRORS, print_error, print_warning
from stm.files import AnyPath, check_writable

if TYPE_CHECKING:
    from stm.images import Picture

_MAX_LISTED_NAMES = 5  # Skipped entries that a warning names.


class OutputPathRegistry:
    """Tracks a command's files by identity, so that no output overwrites an input or another output."""

    def __init__(self, inputs: Iterable[AnyPath | None]) -> None:
        self.descriptions = {
            _get_file_identity(path): f"the input {path}" for path in inputs if path is not None
        }

    def reserve_path(self, path: Path, description: str) -> Path:
        """Reserve `path`, which must be writable. `description` names it in error messages."""
        if other := self.descriptions.get(_get_file_identity(path)):
            raise ValueError(f"cannot write {path}: it would overwrite {other}")
        check_writable(path)
        self.descriptions[_get_file_identity(path)] = description
        return path

    def reserve_outputs(
        self,
        source: Path,
        files: list[Path],
        target: str,
        output_kind: str = "result",
        get_name: Callable[[Path], str] = lambda file: file.name,
    ) -> dict[Path, Path]:
        """Map each of `files` to a reserved output: `target` itself, or a file in that directory.

        The subdirectories of `source` are mirrored in the directory.
        """
        outputs = {}
        for file in files:
            path = Path(target)
            if is_directory_target(source, target):
                path = path / get_relative_path(file, source).with_name(get_name(file))
                create_directory(path.parent)
            outputs[file] = self.reserve_path(path, f"the {output_kind} for {file}")
        return outputs

    def reserve_tiff(self, output: Path, may_replace: bool) -> Path:
        """Reserve a TIFF path beside `output`. Unless `may_replace`, no file exists there."""
        suffixes = (f"-{number}.tif" if number else ".tif" for number in itertools.count())
        paths = (output.with_name(output.stem + suffix) for suffix in suffixes)
        unreserved = (path for path in paths if _get_file_identity(path) not in self.descriptions)
        path = next(path for path in unreserved if may_replace or not os.path.lexists(path))
        return self.reserve_path(path, f"the result for {output}")


class FileMatcher:
    """Finds the file under `path` that matches another, by name or else by stem.

    If `path` is a file, it matches every file. If `source` is given, subdirectories are searched too, and a
    file in a subdirectory of `source` matches one in the same subdirectory of `path`.
    """

    def __init__(self, path: Path, source: Path | None = None, include_arrays: bool = True) -> None:
        recursive = source is not None
        self.path, self.source = path, source
        self.files = _list_input_files(path, recursive)[0] if include_arrays else find_images(path, recursive)
        if not self.files:
            raise ValueError(f"there are no images in {path}")
        self.by_stem: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for file in self.files:
            self.by_stem[file.parent, file.stem].append(file)

    def find_match(self, file: Path) -> Path:
        if not self.path.is_dir():
            return self.path
        directory = self.path / get_relative_path(file, self.source or file).parent
        # a.jpg.png is the mask of a.jpg.
        candidates = self.by_stem[directory, file.name] or self.by_stem[directory, file.stem]
        matches = [other for other in candidates if other.name == file.name] or candidates
        if len(matches) != 1:
            quantifier = "more than one image" if matches else "no image"
            raise ValueError(f"{self.path} has {quantifier} named like {file}")
        return matches[0]


def find_images(path: Path, recursive: bool = False) -> list[Path]:
    from stm import images

    if files := images.find(path, recursive):
        return files
    raise ValueError(f"there are no images in {path}")


def find_input_files(
    source: Path, recursive: bool, excluded: Iterable[AnyPath | None] = ()
) -> tuple[list[Path], str]:
    """Return the images and arrays of `source`, and a warning that names any skipped entries.

    Args:
        source: A file or a directory.
        recursive: Whether to search subdirectories.
        excluded: The command's other paths. In a directory, those arrays and subdirectories are no inputs.
    """
    files, skipped = _list_input_files(source, recursive, excluded)
    groups = {
        "not an image": [path for path in skipped if not path.is_dir()],
        "linked directory" if recursive else "subdirectory; see --recursive": list(
            filter(Path.is_dir, skipped)
        ),
    }
    report = "; ".join(
        f"{_list_names(paths, source)} ({reason})" for reason, paths in groups.items() if paths
    )
    if not files:
        raise ValueError(f"there are no images in {source}" + (f": skipped {report}" if report else ""))
    return files, report and f"skipped in {source}: {report}"


def _list_input_files(
    source: Path, recursive: bool, excluded: Iterable[AnyPath | None] = ()
) -> tuple[list[Path], list[Path]]:
    """Return the input files of `source`, and its other entries."""
    from stm.images.npy import is_image_array
    from stm.images.reading import is_image_file, iter_entries
    from stm.images.writing import ARRAY_SUFFIX

    if not source.is_dir():
        return find_images(source), []
    identities = {_get_file_identity(path) for path in excluded if path is not None}
    files: list[Path] = []
    skipped: list[Path] = []
    for path in sorted(iter_entries(source, recursive)):
        directories = (source / parent for parent in path.relative_to(source).parents[:-1])
        if any(_get_file_identity(directory) in identities for directory in directories):
            continue
        if is_image_file(path):
            files.append(path)
        elif _get_file_identity(path) not in identities:
            is_array = path.is_file() and path.suffix.lower() == ARRAY_SUFFIX and is_image_array(path)
            (files if is_array else skipped).append(path)
    return files, skipped


def _list_names(paths: list[Path], source: Path) -> str:
    names = ", ".join(str(path.relative_to(source)) for path in paths[:_MAX_LISTED_NAMES])
    return names + (f" and {len(paths) - _MAX_LISTED_NAMES} more" if len(paths) > _MAX_LISTED_NAMES else "")


def get_relative_path(file: Path, source: Path) -> Path:
    """Return the path of `file` within the directory `source`, or its name if it is `source`."""
    return Path(file.name) if file == source else file.relative_to(source)


def is_directory_target(source: Path, target: str) -> bool:
    return source.is_dir() or Path(target).is_dir() or target.endswith(("/", os.sep))


def write_image(path: Path, picture: Picture) -> None:
    """Write `picture`, and list any dropped metadata on stderr."""
    from stm import images

    images.write(path, picture)
    if dropped := images.losses(path, picture):
        print_warning(f"{path} does not keep: {'; '.join(dropped)}")


def create_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"cannot write to the directory {path}: {reason}") from error


def process_files(files: list[Path], process: Callable[[Path], None]) -> None:
    """Call `process` on every file. Report each failure, and exit with code 1 at the end if any failed."""
    import torch

    failed = False
    for file in files:
        try:
            process(file)
        except BrokenPipeError:
            raise
        except (*INPUT_ERRORS, torch.OutOfMemoryError) as error:
            names_file = str(error).startswith(f"cannot read {file}:")
            print_error(error if names_file else f"{file}: {error}")
            failed = True
    if failed:
        raise typer.Exit(1)


def process_outputs(outputs: dict[Path, Path], write: Callable[[Path, Path], None]) -> None:
    """Call `write(file, output)` for each item of `outputs`, with the error handling of `process_files`."""
    # On a case-insensitive file system, a name collision is detectable only after the first write.
    written: dict[Hashable, Path] = {}

    def process(file: Path) -> None:
        output = outputs[file]
        if other := written.get(_get_file_identity(output)):
            raise ValueError(f"cannot write {output}: it would overwrite the result for {other}")
        write(file, output)
        written[_get_file_identity(output)] = file

    process_files(list(outputs), process)


def _get_file_identity(path: AnyPath) -> Hashable:
    """Return a key that is equal for all links to a file and all spellings of its path."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
