"""Flags from the command line, the environment and a file; and the models' names."""

import re
import shutil
import subprocess

import click
import pytest

from modelbay.cli.serve import read_settings, serve
from modelbay.server.names import hide_paths


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(flags="", file=None, **variables):
        arguments = flags.split()
        if file is not None:
            (tmp_path / "serve.toml").write_bytes(file.encode() if type(file) is str else file)
            arguments += ["--config", "serve.toml"]
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"MODELBAY_{name}", value)
            return read_settings(serve.make_context("serve", arguments))

    return settings


def test_the_command_line_beats_the_environment_which_beats_the_file(read):
    file = '\ufeffmodel = "org/m"\r\nport = 1\r\nmax-queue = 1\r\nhang_timeout = 1.5\r\n'
    settings = read("--port 3", file, PORT="2", MAX_QUEUE="2", HOST="")
    assert (settings.port, settings.max_queue, settings.hang_timeout) == (3, 2, 1.5)
    assert (settings.host, settings.models[0].name) == ("127.0.0.1", "org/m")
    assert read(CONFIG="serve.toml", PORT="tcp://10.0.0.1:8000").port == 1


def test_every_kind_of_flag_is_the_same_from_each_place(read):
    typed = read(
        'org/m -q q8 --api-key a --api-key b --additional-models org/x org/y --allow-hosts ["h"] '
        "--allow-picture-urls --overrides max_num_sequence=2 --served-model-name n"
    )
    file = """
        model = "org/m"
        quantization = "q8"
        api-key = ["a", "b"]
        additional-models = ["org/x", "org/y"]
        allow-hosts = ["h"]
        allow-picture-urls = true
        allow-private-picture-urls = false
        overrides = { max_num_sequence = 2 }
        served-model-name = "n"
    """
    variables = {"MODEL": "org/m", "QUANTIZATION": "q8", "API_KEY": '["a", "b"]'}
    variables |= {"ADDITIONAL_MODELS": '["org/x", "org/y"]', "ALLOW_HOSTS": '["h"]'}
    variables |= {"ALLOW_PICTURE_URLS": "1", "ALLOW_PRIVATE_PICTURE_URLS": "0"}
    variables |= {"OVERRIDES": "max_num_sequence=2", "SERVED_MODEL_NAME": "n"}
    assert typed == read(file=file) == read(**variables)
    assert typed.api_keys == ("a", "b")


def test_a_key_with_spaces_or_commas_stays_one_key(read):
    assert read("m", API_KEY="open, sesame").api_keys == ("open, sesame",)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"API_KEY": ""}, "MODELBAY_API_KEY: .* not empty"),
        ({"API_KEY": " \t"}, "MODELBAY_API_KEY: .* not empty"),
        ({"API_KEY": "[]"}, "at least one key"),
        ({"API_KEY": "", "file": 'api-key = "k"'}, "not empty"),
        ({"flags": "--api-key="}, "--api-key.* not empty"),
        ({"file": 'api-key = ["k", ""]'}, "api-key in serve.toml: .* not empty"),
        ({"file": "api-key = []"}, "at least one key"),
        ({"file": "api-key = true"}, "give a string"),
        ({"file": 'apikey = "k"'}, "Did you mean api-key?"),
        ({"file": "port = 80.5"}, "port in serve.toml"),
        ({"file": "host = 0"}, "give a string"),
        ({"file": "port ="}, "not valid TOML"),
        ({"file": "port = 1".encode("utf-16")}, "not in UTF-8"),
        ({"CONFIG": "absent.toml"}, "Cannot read absent.toml"),
        ({"MODE": "fast"}, "MODELBAY_MODE"),
        ({"flags": "--allow-origins *"}, "JSON list"),
        ({"flags": "--overrides picture_sources=file"}, "never reads local pictures"),
        ({"flags": "--embedding-model-lib e.so"}, "together with --embedding-model"),
        ({"flags": "--additional-models ./a b,b.so ./a/"}, "a is given twice"),
        ({"flags": "--additional-models a --served-model-name a"}, "answer to the name a"),
        ({"flags": "--served-model-name n=other"}, "other is not served"),
    ],
)
def test_a_bad_setting_is_refused_and_its_place_named(read, given, words):
    with pytest.raises(click.UsageError) as caught:
        read(MODEL="m", **given)
    assert re.search(words, caught.value.format_message())


def test_a_folders_id_is_its_name_and_two_of_one_name_differ(read, tmp_path):
    for name in ("a/final", "b/final", "c/smol"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "c/smol/config.json").touch()
    a, b, c, hub = read("a/final --additional-models b/final/ c/smol/config.json org/final").models
    assert (c.name, hub.name) == ("smol", "org/final")
    assert a.name != b.name and a.name.startswith("final-") and b.name.startswith("final-")
    assert a.aliases == {"a/final", str(tmp_path / "a/final")}
    assert [m.name for m in read("b/final --additional-models a/final").models] == [b.name, a.name]


def test_served_names_go_to_the_first_model_or_to_the_one_after_the_equals_sign(read):
    flags = "org/m --embedding-model org/e --served-model-name ada=org/e"
    assert not read(flags).exact_names
    settings = read(f"{flags} --served-model-name main --served-model-name gpt-4o")
    assert [(m.name, m.aliases) for m in settings.models] == [
        ("main", {"gpt-4o", "org/m"}),
        ("ada", {"org/e"}),
    ]
    assert settings.exact_names


def test_a_message_shows_no_path_that_the_server_was_given(read, tmp_path):
    (folder := tmp_path / "my models" / "smol").mkdir(parents=True)
    (model,) = read(MODEL=str(folder), CONV_TEMPLATE=str(tmp_path / "chat.jinja")).models
    message = f"{folder} lacks {folder}/vocab.json; {tmp_path}/chat.jinja fails at #/$defs/a."
    assert (
        hide_paths(message, model) == "smol lacks smol/vocab.json; chat.jinja fails at #/$defs/a."
    )


def test_the_example_file_is_valid(read, pytestconfig):
    settings = read(file=(pytestconfig.rootpath / "deploy/serve.toml").read_text())
    assert (settings.host, settings.models[0].options["mode"]) == ("127.0.0.1", "server")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(pytestconfig):
    command = ["systemd-analyze", "verify", pytestconfig.rootpath / "deploy/modelbay.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "modelbay.service" not in done.stderr  # An unknown key is only a warning.
