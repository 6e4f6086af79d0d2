"""The clip preset, on tiny random towers."""

import io
import json
import shutil
from pathlib import Path

import made
import numpy as np
import pytest
import torch
from support import NO_CHANCE, command_json, same_weights, without_cluster

import vqa
from vqa import VqaError
from vqa.app.serve import create_app
from vqa.runtime.backends import Cpu
from vqa.trainer.fitting.gradients import Backpropagation
from vqa.trainer.loader.examples import Shape
from vqa.trainer.model import clip
from vqa.trainer.pretrained import text_tower
from vqa.trainer.runs.run import Run
from vqa.trainer.settings import load_config

TINY = {
    "embedding_width": 32,
    "attention_width": 8,
    "fusion_width": 32,
    "batch_size": 16,
    "image_dropout": 0.1,
}
EXACT = {key: value for key, value in NO_CHANCE.items() if key != "word_dropout"}
COLOUR = "What color is the wall?"


def train(store, out, epochs=2, settings=(), **options):
    return vqa.train(store, "vqa2", set=TINY | dict(settings), epochs=epochs, out=out, **options)


@pytest.fixture(scope="module")
def trained(clip_store, data):
    train(clip_store, data / "clip-run", 30, {"weight_decay": 0, "learning_rate": 0.005})
    return data / "clip-run"


def test_it_learns_and_answers_a_picture_as_it_does_the_store(trained, photo):
    assert (
        vqa.evaluate(trained)["accuracy"] > 90 and vqa.evaluate(trained, dataset="vqa1-mc")["accuracy"] > 90
    )
    model = vqa.load_run(trained)
    assert [model.ask(photo, q)[0].answer for q, *_ in made.asked(0)] == ["red", "yes", "1"]
    (glimpse,) = model.attention(photo, COLOUR)
    assert glimpse.shape == (6, 6) and glimpse.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({}, "clip"),
        ({"config": "clip"}, "clip"),
        ({"config": "bare.toml"}, "clip"),
        ({"config": "whole.toml"}, "clip"),
        ({"config": "default"}, "hybrid"),
        ({"config": "paper.toml"}, "hybrid"),
        ({"model": "hybrid"}, "hybrid"),
    ],
    ids=str,
)
def test_the_store_picks_the_preset_unless_the_user_does(clip_store, options, model, capsys):
    Path("bare.toml").write_text("dropout = 0.1")
    Path("paper.toml").write_text('preset = "paper"\ngru_width = 8')
    Path("whole.toml").write_text(
        "\n".join(f"{k} = {json.dumps(v)}" for k, v in vqa.config("clip").items() if v is not None)
    )
    assert train(clip_store, "run", 1, **options)["model"] == model
    told = capsys.readouterr().err
    assert ("uses the clip preset" in told) == (
        options in ({}, {"config": "bare.toml"})
    ) and "Warning" not in told


def test_what_cannot_work_says_what_to_do(store, clip_store, capsys):
    for options in ({"config": "clip"}, {"model": "clip"}):
        with pytest.raises(VqaError, match="--backbone clip"):
            train(store, "run", **options)
    with pytest.raises(VqaError, match="--backbone clip"):
        vqa.open_store(store).read_pooled([])
    with pytest.raises(VqaError, match="--config default"):
        train(clip_store, "run", settings={"word_vectors": "glove.txt"})
    train(clip_store, "run", 1, {"answer": "decoder"})
    assert "clip ignores these settings of the hybrid model: answer" in capsys.readouterr().err


def test_a_later_run_encodes_nothing_and_a_resumed_one_is_the_same(clip_store, monkeypatch):
    text_tower._opened.cache_clear()
    train(clip_store, "a", 3, {"schedule": "constant", "average_weights": 0})
    text_tower._opened.cache_clear()
    monkeypatch.delattr(text_tower, "Tower")
    train(clip_store, "b", 1, {"schedule": "constant", "average_weights": 0})
    vqa.train(out="b", resume=True, epochs=3)
    assert same_weights("a/last.safetensors", "b/last.safetensors") and vqa.evaluate("b")["questions"] == 48


def test_a_run_names_its_weights_and_takes_only_those(data, photo):
    file, _ = made.towers("w")
    with without_cluster():
        vqa.extract(data / "photos", "s", backbone="clip", weights=file)
    file.rename("moved.safetensors")
    with pytest.raises(VqaError, match=r"no file of weights at .*open_clip_model\.safetensors.*SHA-256"):
        vqa.train("s", set=TINY, epochs=1, out="run")
    vqa.train("s", set=TINY, epochs=1, out="run", weights="moved.safetensors")
    assert vqa.evaluate("run", weights="moved.safetensors")["questions"] == 9
    shutil.rmtree("s")
    shutil.rmtree("cache")
    assert command_json("predict", "run", photo, "A new question?", "--weights=moved.safetensors")["answers"]
    other, _ = made.towers("other", made.TOWERS | {"embed_dim": 8})
    with pytest.raises(VqaError, match=Run.open("run").recipe.weights_sha256):
        vqa.load_run("run", other)


def test_an_unseen_choice_is_scored_by_its_text_whatever_else_is_asked(trained, photo):
    model, choices = vqa.load_run(trained), ["crimson", "a long and winding road", "green"]
    alone = dict(model.ask(photo, COLOUR, choices))
    assert (
        len(set(alone.values())) == 3 and min(alone.values()) > 0 and sum(alone.values()) == pytest.approx(1)
    )
    together = model.ask_many(photo, [COLOUR] * 3, [choices[::-1], None, ["mauve", "red"]])
    assert dict(together[0]) == pytest.approx(alone, rel=0.05)
    assert dict(together[1]) == pytest.approx(dict(model.ask(photo, COLOUR)), abs=1e-3)
    assert together[2][0].answer == "red"


def test_an_unseen_choice_counts_as_a_usual_right_answer(clip_store):
    model = clip.Clip(
        vqa.Loader(clip_store, "vqa2", set={"text_tower": True}).sizes, load_config("clip", TINY)
    )
    model.counts = torch.tensor([16.0, 4, 4, 4, 4])
    assert model.frequency(torch.tensor([16.0, 0.5, 0])).exp().tolist() == pytest.approx([16, 1, 8])


def test_text_that_is_cut_or_is_no_text_says_so(trained, photo, capsys):
    text_tower._opened.cache_clear()
    model = vqa.load_run(trained)
    model.ask(photo, COLOUR)
    assert "cuts" not in capsys.readouterr().err
    model.ask(photo, "very " * 30 + COLOUR)
    assert "reads 24 pieces" in capsys.readouterr().err
    for question, choices in [("caf\udce9?", None), (COLOUR, ["\ud800", "b"])]:
        with pytest.raises(VqaError, match="not valid UTF-8"):
            model.ask(photo, question, choices)


@pytest.mark.parametrize("typed", ["mauve|red", "mauve, red", '["mauve", "red"]', ["mauve", "red"]])
def test_choices_may_be_typed_as_one_list(trained, photo, typed):
    assert [a["answer"] for a in vqa.predict(trained, photo, COLOUR, choices=typed)["answers"]] == [
        "red",
        "mauve",
    ]


def test_words_that_training_never_saw_still_count(trained, photo):
    model = vqa.load_run(trained)
    first, second = (dict(model.ask(photo, f"What {word} is the wall?")) for word in ("colour", "zebra"))
    assert first != pytest.approx(second, rel=1e-3)


def test_a_blind_run_sees_nothing(clip_store, data):
    train(clip_store, "run", settings={"question_only": True})
    model, pictures = vqa.load_run("run"), sorted((data / "photos").glob("*.png"))
    assert model.ask(pictures[0], COLOUR) == model.ask(pictures[1], COLOUR)


def test_a_copy_of_its_file_is_a_model_of_ones_own(clip_store):
    shutil.copy(clip.__file__, "mine.py")
    train(clip_store, "a")
    train(clip_store, "b", model="mine.py:Clip")
    assert same_weights("a/last.safetensors", "b/last.safetensors")


@pytest.mark.parametrize("ingredient", clip.Ingredient.__args__)
def test_each_ingredient_can_be_left_out(clip_store, ingredient):
    train(clip_store, "all", 1)
    train(clip_store, "less", 1, {"model.without": ingredient})
    assert Run.open("all").history[0]["loss"] != Run.open("less").history[0]["loss"]


@pytest.mark.parametrize("changes", [{}, {"self_attention": True, "glimpses": 2}], ids=str)
def test_neither_padding_nor_fast_blocks_change_the_loss_or_gradients(clip_store, changes):
    config = load_config("clip", TINY | EXACT | changes)
    fast, plain = (vqa.Loader(clip_store, "vqa2", set={"text_tower": True}, plain=p) for p in (False, True))
    model, rows = clip.Clip(fast.sizes, config), np.arange(20)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)

    def results(batch):
        model.zero_grad()
        return [Backpropagation(model, Cpu(), "fp32")(batch, 20), *(w.grad for w in model.parameters())]

    padded = fast._examples.batch(rows, shape := Shape(23, 9, 8, 2, 12))
    assert Shape.of(padded) == shape
    torch.testing.assert_close(results(padded), results(plain._examples.batch(rows)), atol=1e-4, rtol=1e-3)


def test_a_batch_has_the_stores_vectors_and_each_questions_states(clip_store, store):
    opened, loader = (
        vqa.open_store(clip_store),
        vqa.Loader(clip_store, "vqa2", "val", set={"text_tower": True}),
    )
    batch, table = next(iter(loader)), opened.questions("vqa2").to_pydict()
    image = dict(zip(table["question_id"], table["image"], strict=True))
    np.testing.assert_array_equal(
        batch.vectors[batch.image_of], opened.read_pooled([image[n] for n in batch.question_ids])
    )
    assert batch.aligned.shape[1:] == (9, 24) and batch.states.shape[2] == loader.sizes.shared.state == 16
    assert batch.state_mask.sum(1).tolist() == [len(question.split()) + 3 for question in batch.questions]
    assert loader.sizes.shared.answers.counts.sum().item() == pytest.approx(144)
    plain = next(iter(vqa.Loader(store, "vqa2")))
    assert plain.vectors is plain.aligned is plain.states is None


def test_the_pointer_can_look_beside_what_the_question_names():
    pointer, match = clip.Pointer(1, 4, 1, True), torch.zeros(1, 1, 16)
    match[0, 0, 4 * 2 + 1] = 9  # row 2, column 1
    with torch.no_grad():
        pointer.there.bias.fill_(-1 / 3)
        pointer.offsets.bias.view(7, 7)[3 - 1, 3 + 2] = 1  # one up, and two to the right
    assert divmod(pointer(match, torch.zeros(1, 1)).argmax().item(), 4) == (1, 3)


def test_it_is_served_reported_and_joined_with_other_runs(trained, run, photo):
    client = create_app(vqa.load_run(trained)).test_client()
    reply = client.post(
        "/ask", data={"image": (io.BytesIO(photo.read_bytes()), "a.jpg"), "question": COLOUR}
    ).json
    assert reply["answers"][0]["answer"] == "red" and len(reply["attention"]) == 1
    assert [row["settings"]["model"] for row in vqa.report([trained, run])["runs"]] == ["clip", "hybrid"]
    assert vqa.evaluate([trained, run])["accuracy"] > 90
    both = vqa.predict([trained, run], photo, COLOUR, choice=["red", "mauve"], attention="a.png")["answers"]
    assert both[0]["answer"] == "red" and both[1]["probability"] > 0


def test_the_ablation_varies_the_clip_model(clip_store):
    with without_cluster():
        rows = vqa.ablate(clip_store, "vqa2", set=TINY, epochs=1, seeds=1)["rows"]
    runs = [Run.open(row["runs"][0]) for row in rows]
    assert {run.description.model.name for run in runs} == {"clip"}
    assert len({run.history[0]["loss"] for run in runs}) == 13
