import pytest

from tests.formats.helpers import fitted, read, write
from tfio.data.formats.files import Files
from tfio.data.indexes import Indexes
from tfio.fs.storage import Storage


@pytest.fixture
def tree(tmp_path):
    return lambda *names: [write(tmp_path / name, name) for name in names]


def test_labels_number_the_sorted_class_folders(tree):
    paths = tree("dog/1.jpg", "cat/images/2.PNG", "cats/3.jpg")
    assert fitted(*paths).classes == ["cat", "cats", "dog"]
    assert read(*paths) == [
        {"path": "dog/1.jpg", "data": b"dog/1.jpg", "label": 2},
        {"path": "cat/images/2.PNG", "data": b"cat/images/2.PNG", "label": 0},
        {"path": "cats/3.jpg", "data": b"cats/3.jpg", "label": 1},
    ]


def test_files_in_one_folder_have_no_label(tree):
    assert read(*tree("a/1.txt"), format="files") == [{"path": "1.txt", "data": b"a/1.txt"}]


def test_given_classes_keep_their_numbers_when_some_are_absent(tree):
    format = Files(["dog", "bird", "cat"])
    assert read(*tree("cat/1.jpg"), format=format, columns=["label"]) == [{"label": 2}]
    assert [row["label"] for row in read(*tree("a/cat/1.jpg", "b/dog/1.jpg"), format=format)] == [2, 0]
    with pytest.raises(ValueError, match=r"fox/ are in none of the class folders 'dog', 'bird', 'cat'"):
        fitted(*tree("fox/1.jpg", "cat/1.jpg"), format=format)


def test_a_file_outside_the_class_folders_is_refused_unless_labels_are_left_out(tree):
    paths = tree("cat/1.jpg", "logo.png")
    with pytest.raises(ValueError, match="none of the class folders"):
        fitted(*paths)
    assert read(*paths, columns=["path"]) == [{"path": "cat/1.jpg"}, {"path": "logo.png"}]


def test_counting_makes_no_request(store):
    store.put("b/cat/1.jpg", b"")
    entry = Storage().stat("s3://b/cat/1.jpg")
    store.counts.clear()
    assert Indexes(Storage(), Files()).known(entry).count == 1
    assert not +store.counts
