"""`modelbay chat`: an interactive chat in the terminal. `conversation` holds its logic."""

from typing import Any

import click

from modelbay.cli import options


@click.command()
@options.model()
@click.option(
    "--resume",
    metavar="FILE",
    type=click.Path(),
    help="Go on with a chat from /save or the page's Export, and keep saving to it.",
)
@click.option(
    "--markdown/--no-markdown", default=True, help="Render replies, on a terminal. Default: on."
)
@options.sampling
@options.engine
def chat(
    model: str,
    resume: str | None,
    markdown: bool,
    system: str | None,
    allow_control_tokens: bool,
    **flags: Any,
) -> None:
    """Talk with MODEL. Type /help there for the commands."""
    from modelbay.cli.chat_file import ChatFile
    from modelbay.cli.conversation import ChatSession, read_lines
    from modelbay.engine.api.sync import Engine

    settings = options.take_sampling(flags)
    if resume is not None:
        ChatFile(resume).read()  # A wrong file is reported before the wait for the model.
    with Engine(model, **options.engine_options(flags, mode="interactive")) as engine:
        # A model without a chat template is refused now, not after the first message.
        engine.tokenizer.apply_chat_template([{"role": "user", "content": "Is there a template?"}])
        conversation = ChatSession(
            engine, system, settings, allow_control_tokens, markdown=markdown
        )
        if resume is not None:
            conversation.resume(resume)
        for line in read_lines():
            if line.strip() == "/exit":
                break
            conversation.handle(line)
        conversation.close()
