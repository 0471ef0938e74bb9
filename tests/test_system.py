import sys

import pytest

from add_package import system


@pytest.mark.skipif(sys.platform == "win32", reason="counts POSIX blocks")
@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_reserved_file_is_not_sparse(tmp_path, monkeypatch, platform):
    with (tmp_path / "file").open("w+b") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        system.reserve(file, 3_000_000)
    status = (tmp_path / "file").stat()
    assert status.st_blocks * 512 >= status.st_size == 3_000_000
