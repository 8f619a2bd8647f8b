"""Saving and resuming in the terminal chat."""

import errno
import json
import os

import pytest
from PIL import Image

from modelbay.cli.chat_file import ChatFile, SavedChat, Turn
from modelbay.cli.conversation import ChatSession
from modelbay.engine.api.pictures import read_picture

GREEDY = {"temperature": 0, "max_tokens": 4}
EMPTY = {"format": "modelbay-chat", "version": 1, "messages": []}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def talk(engine, *lines, system=None, settings=GREEDY):
    conversation = ChatSession(engine, system, settings)
    for line in lines:
        conversation.handle(line)
    return conversation


def questions(name):
    return [turn.text for turn in ChatFile(name).read().turns]


def test_a_resumed_chat_goes_on_as_if_it_had_never_stopped(engine, tiny_llama, command):
    talk(engine, "One", "Two", "Three", "/save whole.json", system="Be brief.")
    talk(engine, "One", "/save 'a b.json'", "Two", "/reset", "Other", system="Be brief.")
    command("chat", tiny_llama, "-q", "q8", "--resume", "a b.json", input="Three\n")
    assert ChatFile("a b.json").read() == ChatFile("whole.json").read()
    assert sorted(os.listdir()) == ["a b.json", "whole.json"]
    assert os.name == "nt" or os.stat("a b.json").st_mode & 0o777 == 0o600

    talk(engine, "/resume whole.json", "Four", system="Be long.", settings={"max_tokens": 1})
    chat = ChatFile("whole.json").read()
    assert chat.model == tiny_llama.name
    assert (chat.system, chat.settings) == ("Be long.", {"temperature": 0, "max_tokens": 1})


def test_turns_that_the_model_has_forgotten_are_saved(engine, capsys):
    talk(engine, "a" * 600, "b" * 600, "/save long.json")
    assert "forgotten" in capsys.readouterr().err
    assert questions("long.json") == ["a" * 600, "b" * 600]


def test_pictures_are_saved_and_a_text_model_goes_on_without_them(engine, capsys):
    image = Image.effect_noise((8, 6), 50).convert("RGB")
    ChatFile("seen.json").write(SavedChat(turns=[Turn("What?", [image], "Noise.", "Hm.")]))
    talk(engine, "/resume seen.json", "Sure?")
    assert "not shown the chat's pictures" in capsys.readouterr().err
    first, second = ChatFile("seen.json").read().turns
    assert read_picture(first.pictures[0], "It", ()).tobytes() == image.tobytes()
    assert (first.thinking, second.text) == ("Hm.", "Sure?")


def test_nothing_is_overwritten(engine, capsys):
    first = talk(engine, "One", "/save chat.json")
    talk(engine, "Other", "/save chat.json", "/resume chat.json")
    errors = capsys.readouterr().err
    assert "chat.json exists already" in errors and "/save it or /reset it first" in errors

    talk(engine, "/resume chat.json", "There")
    first.handle("Here")
    assert "changed by another program" in capsys.readouterr().err
    first.close()
    assert (questions("chat.json"), questions("chat-2.json")) == (["One", "There"], ["One", "Here"])


def test_a_full_disk_leaves_the_last_save_whole(engine, capsys, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    conversation = talk(engine, "One", "/save chat.json")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        conversation.handle("Two")
        conversation.handle("/reset")
    assert capsys.readouterr().err.count("not saved") == 2
    assert (os.listdir(), questions("chat.json")) == (["chat.json"], ["One"])
    conversation.handle("Three")
    assert questions("chat.json") == ["One", "Two", "Three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "modelbay-', "is not valid JSON"),
        ([], "is not a chat"),
        (EMPTY | {"version": 2}, "newer modelbay"),
        (EMPTY | {"messages": [{"role": "assistant", "content": "Hi"}]}, "message 1 cannot have"),
        (
            EMPTY | {"messages": [{"role": "user", "content": [{"image_url": {"url": "a.png"}}]}]},
            "neither text nor a picture's data URI",
        ),
        (EMPTY | {"settings": {"allow_control_tokens": True}}, "unknown setting"),
        (EMPTY | {"settings": {"top_p": "most"}}, "top_p must be a number"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(engine, tmp_path, capsys, content, message):
    text = content if type(content) is str else json.dumps(content)
    (tmp_path / "bad.json").write_text(text)
    talk(engine, "/resume bad.json", "Hi").close()
    assert message in capsys.readouterr().err
    assert (tmp_path / "bad.json").read_text() == text


def test_a_missing_file_is_reported_before_the_model_is_loaded(command):
    assert "Cannot read none.json" in command("chat", "no/model", "--resume", "none.json", status=1)
