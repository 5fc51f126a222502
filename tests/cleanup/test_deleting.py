from raykiln.storage import s3
from raykiln.storage.store import Store


def test_a_link_to_a_folder_is_removed_and_the_folder_stays(tmp_path):
    (store := Store(tmp_path)).write("folder/file", b"mine")
    store.path("link").symlink_to(store.path("folder"))
    store.remove("link")
    assert store.names() == ["folder"] and store.read("folder/file") == b"mine"


def test_more_files_than_one_request_takes_go_and_those_of_a_longer_name_stay(anywhere, monkeypatch):
    monkeypatch.setattr(s3, "_DELETED_AT_ONCE", 2)
    for name in ("run/a", "run/.hidden", "run/deep/<é> & b", "file", "run-2/a", "file.json"):
        anywhere.write(name, b"1")
    anywhere.remove_all(["run", "file", "absent"])
    assert sorted(anywhere.usage()) == ["file.json", "run-2/a"]
