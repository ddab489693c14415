import os
import stat
import sys

import pytest

from adjudge.storage.files import write_file_atomically


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize(("is_private", "expected_mode"), [(False, 0o640), (True, 0o600)])
def test_replacement_preserves_mode_unless_private(tmp_path, is_private, expected_mode):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(0o640)

    write_file_atomically(path, b"new", is_private=is_private)

    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", expected_mode)


def test_failed_write_leaves_directory_unchanged(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match="No space"):
        write_file_atomically(path, b"new")

    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
