"""Saves that are concurrent with reads or other saves, or that follow a killed save."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from adjudge import InputError
from adjudge.core.questions import NoulQuestion
from adjudge.models.learned.storage import (
    HEAD_FILE_PATTERN,
    LOCK_FILE,
    MANIFEST_FILE,
    BaseModelConfig,
    read_contents,
    save_heads,
    validate_output_directory,
)

QUESTION = NoulQuestion("It is spam.")


def save_head(directory, data, question=QUESTION, base=None):
    """Run the two steps of `learn` that access the directory. They treat a head as opaque bytes."""
    save_heads(directory, base or validate_output_directory(directory, BaseModelConfig()), [(question, data)])


def read_heads(directory):
    return sorted(head.data for head in read_contents(directory).heads.values())


def test_read_during_saves_returns_complete_model(tmp_path):
    save_head(tmp_path, b"old")
    results = set()
    with ThreadPoolExecutor(1) as pool:
        save_futures = [pool.submit(save_head, tmp_path, data) for data in [b"new", b"old"] * 50]
        while not save_futures[-1].done():
            results.add(tuple(read_heads(tmp_path)))

    assert [future.result() for future in save_futures] == [None] * 100
    assert results <= {(b"old",), (b"new",)}


def test_save_between_manifest_and_head_reads(tmp_path, monkeypatch):
    save_head(tmp_path, b"old")
    read_bytes = type(tmp_path).read_bytes

    def save_head_then_read_bytes(path):
        if path.match(HEAD_FILE_PATTERN):
            monkeypatch.undo()
            save_head(tmp_path, b"new")
        return read_bytes(path)

    monkeypatch.setattr(type(tmp_path), "read_bytes", save_head_then_read_bytes)

    assert read_heads(tmp_path) == [b"new"]


def test_read_waits_for_first_save(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        for index in range(20):
            directory = tmp_path / str(index)
            save_future = pool.submit(save_head, directory, b"first")
            while not (save_future.done() or any(directory.glob(HEAD_FILE_PATTERN))):
                pass

            assert read_heads(directory) == [b"first"]


def test_concurrent_saves_preserve_every_head(tmp_path):
    directory, heads = tmp_path / "model", [b"head %d" % index for index in range(8)]
    with ThreadPoolExecutor(len(heads)) as pool:
        list(pool.map(lambda data: save_head(directory, data, NoulQuestion(data.decode())), heads))

    assert read_heads(directory) == heads


def test_concurrent_save_with_other_base_is_rejected(tmp_path):
    base = validate_output_directory(tmp_path, BaseModelConfig())
    save_head(tmp_path, b"fp32", base=BaseModelConfig(precision="fp32"))

    with pytest.raises(InputError, match="different embedded model"):
        save_head(tmp_path, b"int8", base=base)

    assert read_heads(tmp_path) == [b"fp32"]


@pytest.mark.parametrize("has_model", [False, True])
def test_save_removes_files_of_killed_saves(tmp_path, has_model):
    if has_model:
        save_head(tmp_path, b"old")
    for name in (".adjudge-0123456789abcdef.tmp", HEAD_FILE_PATTERN.replace("*", "0" * 32)):
        (tmp_path / name).write_bytes(b"partial")

    save_head(tmp_path, b"new")

    other_files = [file for file in tmp_path.iterdir() if file.name not in (MANIFEST_FILE, LOCK_FILE)]
    assert [file.read_bytes() for file in other_files] == [b"new"]
