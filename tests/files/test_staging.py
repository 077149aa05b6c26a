"""Staged files, and the renames that put them in place."""

import errno
import os
import sys
from pathlib import Path

import pytest

from lnfuse_onnx import LnfuseError
from lnfuse_onnx.files import commit
from lnfuse_onnx.files.staging import Staging, same_entry
from tests.support import listing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


def written(path, **options):
    with Staging() as staging:
        staging.write(path, [b"new"], **options)
        staging.commit()
    return path


def test_a_folder_is_refused_before_anything_is_written(tmp_path):
    with Staging() as staging, pytest.raises(LnfuseError, match="it is a folder"):
        staging.write(tmp_path, [b"new"])


def test_a_folder_that_appears_before_the_commit_stays(out):
    with Staging() as staging:
        staging.write(out, [b"new"])
        out.mkdir()
        with pytest.raises(LnfuseError, match="it is a folder"):
            staging.commit()
    assert out.is_dir()


def test_the_mode_is_that_of_the_original_and_not_of_a_links_target(tmp_path, out):
    private = written(tmp_path / "private")
    default = private.stat().st_mode
    private.chmod(0o500)
    out.symlink_to(private)
    assert written(out).stat().st_mode == default
    assert written(tmp_path / "copy", like=private).stat().st_mode & 0o777 == 0o500


def test_every_byte_is_written_before_the_sync(out, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    written(out)
    assert sizes == [3]


@pytest.mark.parametrize(("platform", "count"), [("linux", 2), ("win32", 0)])
def test_only_linux_gets_a_hint_after_each_part(platform, count, out, monkeypatch):
    hints = []
    monkeypatch.setattr("lnfuse_onnx.files.staging._HINTED_BYTES", 8)
    monkeypatch.setattr(os, "posix_fadvise", lambda *hint: hints.append(hint), raising=False)
    monkeypatch.setattr(sys, "platform", platform)
    with Staging() as staging:
        staging.write(out, [b"four"] * 5)
    assert len(hints) == count


def test_windows_takes_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with commit.locked(tmp_path):
        assert written(tmp_path / "file").exists()


def test_an_undone_rename_leaves_no_new_file(tmp_path, out):
    new = written(tmp_path / "new")
    with pytest.raises(KeyError), commit.Renames() as renames:
        renames.replace(out, new)
        raise KeyError
    assert not listing(tmp_path)


def test_a_new_file_that_cannot_be_removed_again_is_named(tmp_path, out, monkeypatch):
    def refuse(path):
        raise OSError(errno.EIO, "Input/output error")

    new = written(tmp_path / "new")
    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.raises(LnfuseError, match=r"out\.onnx .* Remove it$"), commit.Renames() as renames:
        renames.replace(out, new)
        raise KeyError


@pytest.mark.parametrize(
    ("other", "make", "same"),
    [
        ("a", None, True),
        ("sub/../a", None, True),
        ("A", os.link, True),  # as a file system that ignores case shows it
        ("A", None, False),
        ("A", os.symlink, False),
        ("b", os.link, False),
        ("sub/a", os.link, False),
    ],
)
def test_which_paths_are_one_entry(other, make, same, tmp_path):
    one, other = written(tmp_path / "a"), tmp_path / other
    (tmp_path / "sub").mkdir()
    if other.name == "A" and other.exists():
        pytest.skip("this file system ignores case")
    if make:
        make(one, other)
    assert same_entry(one, other) == same_entry(other, one) == same
