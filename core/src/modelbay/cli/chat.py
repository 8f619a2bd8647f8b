"""`chat`."""

from typing import Any

import click

from modelbay.cli import options


@click.command()
@options.model()
@options.sampling
@options.engine
def chat(model: str, system: str | None, allow_control_tokens: bool, **flags: Any) -> None:
    """Talk with MODEL. Type /help there for the commands."""
    from modelbay.cli.conversation import Conversation, read_lines
    from modelbay.engine.api.sync import Engine

    settings = options.take_sampling(flags)
    with Engine(model, **options.engine_options(flags, mode="interactive")) as engine:
        engine.tokenizer.apply_chat_template([{"role": "user", "content": "Is there a template?"}])
        conversation = Conversation(engine, system, settings, allow_control_tokens)
        for line in read_lines():
            if line.strip() == "/exit":
                break
            conversation.handle(line)
