import os
import stat
import subprocess
import sys

import pytest

from stm.files import atomic_write, check_writable


def test_target_is_replaced_only_on_exit(tmp_path):
    target = tmp_path / "a.txt"
    target.write_text("old")
    with atomic_write(target) as temporary:
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".txt")
        temporary.write_text("new")
        assert target.read_text() == "old"
    assert target.read_text() == "new"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("before", [{}, {"a.txt": "old"}])
def test_failure_leaves_directory_unchanged(tmp_path, error_type, before):
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(error_type), atomic_write(tmp_path / "a.txt") as temporary:
        temporary.write_text("half")
        raise error_type
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before


def test_permissions_match_builtin_open(tmp_path):
    (tmp_path / "old").touch(0o600)
    previous = os.umask(0o027)
    try:
        for name in ("new", "old"):
            with atomic_write(tmp_path / name) as temporary:
                temporary.unlink()
                temporary.touch(0o700)
    finally:
        os.umask(previous)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"new": 0o640, "old": 0o600}


def test_symlink_to_long_name_is_followed(tmp_path):
    link, target = tmp_path / "link", tmp_path / ("n" * 255)
    link.symlink_to(target)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"


@pytest.mark.parametrize(
    ("name", "message"),
    [("none/a", "no directory"), ("", "is a directory"), ("pipe", "regular"), ("n" * 300, "long")],
)
def test_unwritable_path_error_includes_path(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=f"cannot write {tmp_path / name}: .*{message}"):
        check_writable(tmp_path / name)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_read_only_files_and_directories_are_rejected(tmp_path):
    (tmp_path / "file").touch(0o444)
    (tmp_path / "directory").mkdir(0o555)
    for name in ("file", "directory/a"):
        with pytest.raises(ValueError, match="cannot write"):
            check_writable(tmp_path / name)


def test_check_writable_creates_no_file_and_does_not_import_torch(tmp_path):
    code = "import sys, stm.files; stm.files.check_writable(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)
    assert not list(tmp_path.iterdir())
