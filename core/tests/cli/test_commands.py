import json
import os
import shutil
import signal
import sys

import pexpect
import pytest
import tiny
from click.testing import CliRunner

from modelbay.cli import main
from modelbay.testing import write_example

GREEDY = ("-q", "q8", "--temperature", 0, "--max-tokens", 12)


def reply(engine, *texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    whole = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=12)
    return whole.choices[0].message.content


def heed_ctrl_c():
    """Tests that run in the background of a shell inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_list_imports_no_plugin():
    done = tiny.cli("list", "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    llama = {"name": "modelbay-llama", "version": "0.1.0", "model_types": ["llama", "mistral"]}
    assert llama | {"draft_heads": []} in json.loads(done.stdout)["plugins"]
    assert "modelbay_" not in done.stderr
    assert "numpy" not in done.stderr


def test_inspect_needs_only_the_config(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.LLAMA | {"quantization_config": {"bits": 4}})
    report = json.loads(tiny.cli("inspect", tmp_path, "--json").stdout)
    count = sum(tensor.size for tensor in tiny.llama_tensors(tiny.LLAMA).values())
    assert (report["parameters"], report["memory"]["q0f32"]) == (count, 4 * count)
    assert (report["kv_heads"], report["rope_theta"], report["rope_type"]) == (2, 10000, "default")
    assert f"{count:,}" in tiny.cli("inspect", tmp_path).stdout


def test_inspect_counts_both_kinds_of_state(tmp_path):
    def state(plugin, **changes):
        folder = write_example(f"modelbay-{plugin}", tmp_path / plugin)
        config = json.loads((folder / "config.json").read_text()) | changes
        tiny.write_json(folder / "config.json", config)
        report = json.loads(tiny.cli("inspect", folder, "--json").stdout)
        return report["layers"], report["state"], 2 * report["kv_heads"] * report["head_dim"] * 2

    layers, found, a_token = state("llama", model_type="mistral", sliding_window=16)
    assert found == {"kv_cache": layers * 16 * a_token, "recurrent": 0}

    # One layer attends to 512 tokens. The other keeps 2 rows of 64 floats for its convolution.
    _, found, a_token = state("lfm2")
    assert found == {"kv_cache": 512 * a_token, "recurrent": 2 * 64 * 4}


def test_run_takes_the_prompt_as_an_argument_or_on_stdin(smollm):
    expected = reply(smollm, "Héllo") + "\n"
    assert tiny.cli("run", tiny.SMOLLM, "Héllo", *GREEDY).stdout == expected
    assert tiny.cli("run", tiny.SMOLLM, *GREEDY, input="Héllo\n").stdout == expected


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_piped_prompt_may_be_saved_by_windows(engine, tiny_llama, command, encoding):
    arguments = [command, str(tiny_llama), *map(str, GREEDY), "--system", "Brief"]
    plain, saved = (
        CliRunner().invoke(main, arguments, input=data)
        for data in ("Héllo\n".encode(), "Héllo\r\n".encode(encoding))
    )
    assert (saved.exit_code, saved.stdout) == (0, plain.stdout)
    refused = CliRunner().invoke(main, arguments, input="Héllo".encode("cp1252"))
    assert (refused.exit_code, "UTF-8" in refused.stderr) == (1, True)


def test_without_a_template_run_completes_and_chat_refuses(engine, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base")
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    done = tiny.cli("run", folder, "abc", "--temperature", 0, "--max-tokens", 12, "--json")
    expected = engine.completions.create(prompt="abc", temperature=0, max_tokens=12)
    assert json.loads(done.stdout)["choices"][0]["text"] == expected.choices[0].text
    assert "Quantization: q8" in done.stderr
    refused = tiny.cli("chat", folder, *GREEDY)
    assert (refused.returncode, "--conv-template" in refused.stderr) == (1, True)


def test_errors_have_a_status_and_no_traceback_unless_asked_for(tmp_path):
    done = tiny.cli("run", tmp_path, "Hi")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "Traceback" in tiny.cli("run", tmp_path, "Hi", "--debug").stderr
    assert tiny.cli("run", tmp_path).returncode == 2
    assert tiny.cli("run", tmp_path, "Hi", "--overrides", "nonsense").returncode == 2


def test_chat_keeps_history_and_obeys_its_commands(smollm):
    lines = ["Hi", "Why?", "/reset", "/set temperature=hot", "/oops", "/image a.png", "Hi"]
    lines += ["/set max_tokens=0", "More", "/stats", "/metrics", "/help", "/exit", "Unread"]
    done = tiny.cli("chat", tiny.SMOLLM, *GREEDY, input="\n".join(lines))
    first = reply(smollm, "Hi")
    assert done.stdout.startswith(
        f"{first}\n{reply(smollm, 'Hi', first, 'Why?')}\n{first}\n\nprefill: "
    )
    assert ["sequences_total", "4"] in map(str.split, done.stdout.splitlines())
    for mistake in ("temperature must be a number", "no command /oops", "takes no pictures"):
        assert mistake in done.stderr
    assert done.returncode == 0


@pytest.mark.usefixtures("engine")
def test_on_a_terminal_lines_can_be_added_and_a_reply_stopped(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "endless")
    template = (
        "{% if messages[-1].content == 'a\nb' %}{{ raise_exception('two lines') }}{% endif %}"
        "{{ messages[-1].content }}"
    )
    tiny.write_json(folder / "tokenizer_config.json", {"chat_template": template})
    tiny.edit_json(folder / "config.json", eos_token_id=None)
    arguments = [
        "-m",
        "modelbay",
        "chat",
        str(folder),
        "-q",
        "q8",
        "--temperature=1",
        "--overrides",
        "attention_sink_size=4",
    ]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    terminal = pexpect.spawn(
        sys.executable, arguments, env=environment, timeout=60, preexec_fn=heed_ctrl_c
    )
    terminal.expect(">>>")
    terminal.send("a\x1b\rb\r")
    terminal.expect("two lines")
    terminal.expect(">>>")
    terminal.send("go\r")
    terminal.expect(b"(?s).{2000}")
    terminal.sendintr()
    terminal.expect(">>> *\x1b")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_bench_runs_from_a_config_alone(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.LLAMA)
    sizes = ("--rounds", 1, "--steps", 4, "--depth", 300, "--prompt-tokens", 64)
    done = tiny.cli(
        "bench", tmp_path, "-q", "q8", "--random-weights", "--profile", "--json", *sizes
    )
    report = json.loads(done.stdout)
    assert (
        list(report["tests"]) == list(report["profile"]) == ["prefill", "decode", "batch", "depth"]
    )
    decode = report["tests"]["decode"]
    products = sum(t.size for n, t in tiny.llama_tensors(tiny.LLAMA).items() if "embed" not in n)
    assert decode["gops"] * 1e9 / decode["tokens_per_s"] == pytest.approx(2 * products)
    assert {"attention", "matmul_320x96"} <= report["profile"]["prefill"]["kernel_ms"].keys()
    assert report["limits"].keys() == {"memory_gb_per_s", "int8_gops"}
