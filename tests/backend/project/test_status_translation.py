"""A stored status can be translated after loading, while its public JSON stays in English."""

from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Status, StatusStore, TaskNote, read_status
from tests.support.translation import CHINESE, get_photo_error_message


def test_read_status__messages_are_translatable_and_public_json_is_english(tmp_path):
    store, directory = StatusStore(1, "url"), ProjectDirectory(tmp_path / "1-1")
    reason = get_photo_error_message()
    store.open(directory)
    store.update(unreadable=[TaskNote(task=1, file="{a}.jpg", note=reason)], invite="secret")

    status = read_status(directory)
    assert CHINESE.translate(status.unreadable[0].note).startswith("这不是可识别格式（JPEG、PNG")
    assert "secret" not in directory.status_file.read_text("utf-8")
    assert "secret" not in str(store.status.to_public_json())
    public_json = status.to_public_json()
    assert public_json["unreadable"] == [{"task": 1, "file": "{a}.jpg", "note": reason}]
    assert reason.startswith("This is not a photo in a known format (JPEG, PNG")

    # Earlier releases stored the public JSON in status.json.
    assert Status.model_validate(public_json).unreadable[0].note == reason
    assert public_json["format"] == 1
