import pytest

from adjudge import InputError, Judge, StorageError
from tests.training_data import PRODUCTS_BY_CATEGORY, create_fixtures, is_flagged


def edit_manifest(directory, old_text, new_text):
    manifest = directory / "adjudge-model.json"
    manifest.write_text(manifest.read_text().replace(old_text, new_text))


def get_head_path(directory):
    return min(directory.glob("*.safetensors"))


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


CORRUPTIONS = {
    "truncated head": (
        lambda directory: get_head_path(directory).write_bytes(get_head_path(directory).read_bytes()[:99]),
        "is corrupt",
    ),
    "missing head": (lambda directory: get_head_path(directory).unlink(), "is corrupt"),
    "missing manifest": (lambda directory: (directory / "adjudge-model.json").unlink(), "is corrupt"),
    "edited question": (lambda directory: edit_manifest(directory, "Unit 7", "Unit 8"), "is corrupt"),
    "invalid JSON": (lambda directory: edit_manifest(directory, "{", "["), "not adjudge learned model"),
    "newer format": (lambda directory: edit_manifest(directory, '"version": 2', '"version": 3'), "Upgrade"),
    "other embedder": (lambda directory: edit_manifest(directory, "MiniLM", "Maxi"), "trained on the embedder"),
}


@pytest.mark.parametrize(("corrupt_directory", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_invalid_directory_is_rejected(copied_directory, corrupt_directory, message):
    corrupt_directory(copied_directory)

    with pytest.raises(InputError, match=message):
        Judge(f"local/{copied_directory}")


def test_newer_format_is_not_overwritten(copied_directory, base_judge):
    edit_manifest(copied_directory, '"version": 2', '"version": 3')
    original_files = read_files(copied_directory)

    with pytest.raises(InputError, match="Upgrade"):
        base_judge.learn(is_flagged, create_fixtures("flagged"), out=copied_directory)

    assert read_files(copied_directory) == original_files


def test_directory_contains_no_training_text(model_directory):
    content = b"".join(read_files(model_directory).values())

    assert [
        product for products in PRODUCTS_BY_CATEGORY.values() for product in products if product.encode() in content
    ] == []


def test_failed_write_preserves_previous_model(copied_directory, base_judge, monkeypatch):
    version, replace_file = Judge(f"local/{copied_directory}").engine.model.version(), type(copied_directory).replace

    def fail_manifest_replace(path, target):
        if target.suffix == ".json":
            raise OSError(28, "No space left on device")
        return replace_file(path, target)

    monkeypatch.setattr(type(copied_directory), "replace", fail_manifest_replace)
    with pytest.raises(StorageError, match="No space"):
        base_judge.learn(~is_flagged, create_fixtures("flagged"), out=copied_directory)

    assert Judge(f"local/{copied_directory}").engine.model.version() == version
