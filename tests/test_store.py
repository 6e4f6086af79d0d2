"""The store through a folder's life. Extraction runs in this process; test_faults.py has real ones."""

import json
import os
import pickle
import random
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import made
import numpy as np
import pytest
import support
import xarray
import zarr
from support import chunk_bytes, extract, train
from torch.utils.data import DataLoader

import vqa
from vqa import VqaError, open_store


@pytest.fixture
def folder(tmp_path):
    made.own(tmp_path / "in", 40)
    extract("in", "s")
    return tmp_path / "in"


def counts(result):
    return result["images"], result["extracted"], result["reused"]


@pytest.mark.filterwarnings("error")
def test_zarr_and_xarray_read_what_the_store_reads(store):
    ours = open_store(store)
    row, expected = ours.find(ours.names[-1:])[0].row, ours.read(ours.names[-1:])[0]
    group, labelled = zarr.open_group(store, mode="r"), xarray.open_zarr(store, consolidated=False)
    assert np.array_equal(group["features"][row] * group["scale"][row] + group["offset"][row], expected)
    assert np.array_equal((labelled.features * labelled.scale + labelled.offset)[row], expected)


def test_the_pytorch_dataset_serves_workers_without_copying_the_store(store):
    dataset = vqa.FeatureDataset(store, "cocoqa", "test")
    batch = next(iter(DataLoader(pickle.loads(pickle.dumps(dataset)), 4)))
    assert np.array_equal(batch["features"], open_store(store).read(batch["image"]))
    assert (len(dataset), len(pickle.dumps(dataset.store)) < 500) == (16, True)


def test_a_rerun_does_nothing_and_takes_the_recipe_from_the_store(folder):
    assert counts(vqa.extract("in", "s")) == (40, 0, 40)


def test_new_images_go_to_new_chunks_under_an_open_reader(folder):
    before, reader = chunk_bytes(Path("s")), open_store("s")
    expected = open_store("s").read(reader.names)
    made.pictures(folder / "0", 3, start=50)
    assert counts(extract("in", "s")) == (43, 3, 40)
    assert before.items() <= chunk_bytes(Path("s")).items()
    assert np.array_equal(reader.read(reader.names), expected)


def test_changed_renamed_and_removed_images(folder):
    old = open_store("s").read(["0000.png", "0001.png", "0002.png"])
    made.picture(folder / "0000.png", 77)
    (folder / "0001.png").rename(folder / "renamed.png")
    (folder / "0002.png").rename("away.png")
    assert counts(extract("in", "s")) == (39, 1, 38)
    store = open_store("s")
    assert np.array_equal(store.read(["renamed.png"])[0], old[1])
    assert not np.array_equal(store.read(["0000.png"])[0], old[0])
    with pytest.raises(VqaError, match=r"0002.png \(removed"):
        store.read(["0002.png"])
    Path("away.png").rename(folder / "0002.png")
    assert counts(extract("in", "s")) == (40, 0, 40)


def test_a_moved_folder_is_reused(folder):
    shutil.copytree(folder, "moved", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    assert counts(extract("moved", "s")) == (40, 0, 40)
    assert open_store("s").info()["datasets"]["questions"]["without_features"] == 0


def test_a_second_folder_adds_to_the_store_unless_its_names_clash(folder, tmp_path):
    made.pictures(tmp_path / "second", 2, start=90)
    assert counts(extract("second", "s")) == (42, 2, 40)
    made.picture(tmp_path / "third/0001.png", 99)
    with pytest.raises(VqaError, match=r"same names: 0001\.png"):
        extract("third", "s")


@pytest.mark.parametrize(
    ("flag", "message"), [({"size": 64}, "size 96, not 64"), ({"dtype": "float32"}, "dtype uint8")]
)
def test_another_recipe_is_refused(folder, flag, message):
    with pytest.raises(VqaError, match=message):
        extract("in", "s", **flag)


def test_a_folder_that_is_no_store_is_left_alone(folder):
    with pytest.raises(VqaError, match="is not a feature store"):
        extract("in", "in")
    assert not (folder / "tables").exists()


def test_unreadable_images_are_named_and_done_after_repair(tmp_path):
    made.pictures(tmp_path / "in", 3)
    whole = made.picture(tmp_path / "in/cut.jpg", 5, (200, 200)).read_bytes()
    (tmp_path / "in/cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "in/empty.jpg").touch()
    result = support.command_json("extract", "--images", "in", "--out", "s", *support.TINY_FLAGS, status=1)
    assert (result["images"], result["failed"]) == (3, ["cut.jpg", "empty.jpg"])
    made.picture(tmp_path / "in/cut.jpg", 5)
    made.picture(tmp_path / "in/empty.jpg", 6)
    assert counts(extract("in", "s")) == (5, 2, 3)


def test_folders_as_people_have_them(tmp_path):
    root = tmp_path / "my pictures"
    for name in ("a/b/ÉTÉ 1.PNG", "a/x.png", "c/x.png", ".ipynb_checkpoints/x.png", "__MACOSX/x.png"):
        made.picture(root / name, len(name))
    made.picture(root / "really.png", 1).rename(root / "really.jpg")
    made.picture(tmp_path / "elsewhere/far.png", 2)
    for name in ("a/._x.png", "Thumbs.db", "labels.csv"):
        (root / name).write_bytes(b"\0\xff")
    for link, target in [
        ("a/loop", root),
        ("a/up", tmp_path),
        ("0alias", root / "c"),
        ("linked", tmp_path / "elsewhere"),
        ("self", "self"),
    ]:
        (root / link).symlink_to(target)
    result = extract(root, root / "s")
    assert open_store(root / "s").names == [
        "a/b/ÉTÉ 1.PNG",
        "a/x.png",
        "c/x.png",
        "linked/far.png",
        "really.jpg",
    ]
    assert (result["failed"], result["datasets"]) == ([], [])


def test_an_ambiguous_image_name_lists_both_files(tmp_path):
    for number, name in enumerate(["a/x.png", "b/x.png"]):
        made.picture(tmp_path / "in" / name, number)
    made.table(tmp_path / "in/q.csv", [("x.png", "q", "a")])
    with pytest.raises(VqaError, match=r"a/x\.png, b/x\.png"):
        extract("in", "s")


def test_questions_attach_with_no_backbone_pass(data, tmp_path):
    made.vqa_files(made.coco(tmp_path / "coco"), version=1)
    extract("coco", "s")
    shutil.rmtree("coco")
    result = vqa.extract(out="s", questions=made.vqa_files(tmp_path / "v2"))
    assert (result["extracted"], result["datasets"]) == (0, ["vqa1", "vqa1-mc", "vqa2"])
    assert open_store("s").info()["datasets"]["vqa2"]["without_features"] == 0


def test_an_edited_table_is_read_again_but_a_namesake_does_not_replace_it(folder, tmp_path):
    other = made.table(tmp_path / "other/questions.csv", [("0001.png", "Else?", "x")])
    with pytest.raises(VqaError, match="--name"):
        vqa.extract(out="s", questions=other)
    assert vqa.extract(out="s", questions=other, name="mine")["datasets"] == ["mine", "questions"]
    shutil.copy(other, folder)
    extract("in", "s")
    assert open_store("s").questions("questions")["question"].to_pylist() == ["Else?"]


def test_a_question_without_its_image_stops_training_until_the_image_comes(folder, tmp_path):
    table = made.table(
        tmp_path / "q.csv", [(name, "q", "a") for name in ("0001.png", "0002.png", "late.png")]
    )
    vqa.extract(out="s", questions=table)
    with pytest.raises(VqaError, match=r"late.png \(not found\)"):
        train("s", "run", "q")
    assert not Path("run").exists()
    assert train("s", "skipping", "q", skip_missing=True)["training_questions"] == 1
    made.picture(folder / "new/late.png", 60)
    extract("in", "s")
    assert train("s", "run", "q")["training_questions"] == 2


def test_limit_gives_a_store_that_trains_and_can_be_completed(data):
    assert counts(extract(data / "coco", "s", limit=30)) == (30, 30, 0)
    assert set(open_store("s").questions("vqa2")["image"].to_pylist()) == set(open_store("s").names)
    assert train("s", "run", "vqa2")["training_questions"] < 90
    assert counts(extract(data / "coco", "s")) == (72, 42, 30)


def flip_a_bit(file):
    """As a failing disk would: the size and the time stay."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 100), flip_a_bit])
@pytest.mark.parametrize("file", ["features/c/1/0/0/0", "scale/c/1/0"])
def test_damage_is_found_refused_and_repaired(folder, harm, file):
    before = chunk_bytes(Path("s"))
    harm(Path("s", file))
    assert open_store("s").info(verify=True)["damaged_chunks"] == [1]
    with pytest.raises(VqaError, match="chunk 1"):
        train("s", "run")
    assert counts(extract("in", "s")) == (40, 8, 32)
    assert chunk_bytes(Path("s")) == before


def test_reading_and_training_write_nothing_to_a_store(own_store):
    def listing():
        return {file: file.stat().st_mtime_ns for file in own_store.rglob("*")}

    before = listing()
    train(own_store, "run", "vqa2")
    open_store(own_store).info(verify=True)
    assert listing() == before


def test_too_little_disk_is_refused_up_front(tmp_path, monkeypatch):
    made.pictures(tmp_path / "in", 10)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(VqaError, match="10 images need 4 MB"):
        extract("in", "s", backbone="resnet50", size=448)


def test_a_newer_format_asks_for_an_upgrade(own_store):
    root = json.loads((own_store / "zarr.json").read_text())
    root["attributes"]["format_version"] += 1
    (own_store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(VqaError, match="Upgrade vqa"):
        open_store(own_store)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_append_kill_and_resume_ends_as_one_clean_run(tmp_path, seed):
    chance, recipe = random.Random(seed), support.TINY_RECIPE | {"size": 32, "precision": "fp32"}

    def killed_midway(client, function, calls, slots):
        done = [function(*call) for call in islice(calls, chance.randint(0, 3))]
        chance.shuffle(done)
        yield from done[chance.randint(0, 1) :]  # a chunk may be on disk and yet unrecorded
        raise KeyboardInterrupt

    for step in range(5):
        made.pictures(tmp_path / "in" / str(chance.randrange(9)), chance.randint(1, 50), start=100 * step)
        changed, renamed = (chance.choice(sorted(Path("in").rglob("*.png"))) for _ in range(2))
        made.picture(changed, 900 + step)
        renamed.rename(renamed.with_stem(f"renamed{step}"))
        with support.without_cluster(killed_midway), suppress(KeyboardInterrupt):
            vqa.extract("in", "s", **recipe)
        with Path("s/tables/journal.jsonl").open("ab") as journal:
            journal.write(b"[[3,12"[: chance.randrange(7)])
        assert not open_store("s").info(verify=True)["damaged_chunks"]
    extract("in", "s", **recipe)
    extract("in", "clean", **recipe)
    store, clean = open_store("s"), open_store("clean")
    assert (store.names, store.info(verify=True)["complete"]) == (clean.names, True)
    np.testing.assert_allclose(store.read(clean.names), clean.read(clean.names), atol=1e-4)
