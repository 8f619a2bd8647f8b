"""Codex and Claude Code each read a file with a tool, against a server of a scripted model.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    python benchmarks/agents.py /tmp/agents

The model gives its answer only once the file's text is in its prompt. The server and the programs
run in a network namespace with loopback alone, and each program gets an empty home folder and no
environment but its settings. This needs Linux, `unshare` and `ip`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from scripted import END, write_scripted
from served import Served

KEY, NOTE, ANSWER = "a-key", "(the note's text)", "It is sunny."
CODEX_SETTINGS = """
model = "scripted"
model_provider = "modelbay"
model_context_window = 131072

[model_providers.modelbay]
name = "modelbay"
base_url = "{url}/v1"
env_key = "MODELBAY_KEY"
"""


def calling(name: str, **arguments: str) -> list[str]:
    call = f'\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n'
    return ["<think>", "I will read it.", "</think>", "<tool_call>", call, "</tool_call>", END]


def codex(modules: Path, url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_SETTINGS.format(url=url))
    program = next(modules.glob("@openai/codex-linux-*/vendor/**/bin/codex"))
    return [str(program), "exec", "--skip-git-repo-check", "(to Codex)"], {"MODELBAY_KEY": KEY}


def claude(modules: Path, url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    program = next(modules.glob("@anthropic-ai/claude-code-linux-*/claude"))
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "scripted",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return [str(program), "--print", "(to Claude Code)"], settings


def enter_namespace() -> None:
    if os.environ.pop("IN_NAMESPACE", None) is None:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"IN_NAMESPACE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The namespace has an interface besides loopback, so nothing was run.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where npm installed the programs")
    modules = parser.parse_args().prefix.resolve() / "node_modules"
    enter_namespace()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(scratch, "work")).mkdir()
        (note := work / "note.txt").write_text(NOTE)
        cues = {
            "(to Codex)": calling("exec_command", cmd=f"cat {note}"),
            "(to Claude Code)": calling("Read", file_path=str(note)),
            "<tool_response>": ["The tool failed.", END],
            NOTE: [ANSWER, END],
        }
        model = write_scripted(Path(scratch, "scripted"), ["Hello.", END], cues=cues)
        with Served(model, "-q", "q0f32", "--api-key", KEY) as server:
            for agent in (codex, claude):
                (home := Path(scratch, agent.__name__)).mkdir()
                command, settings = agent(modules, server.url, home)
                done = subprocess.run(
                    command,
                    cwd=work,
                    env={"HOME": str(home), **settings},
                    input="",
                    capture_output=True,
                    text=True,
                    timeout=900,
                )
                passed = done.returncode == 0 and done.stdout.strip() == ANSWER
                print(f"{agent.__name__}: {'passed' if passed else done.stdout + done.stderr}")
                failed |= not passed
            print(server.log)
    sys.exit(failed)


if __name__ == "__main__":
    main()
