"""`run`."""

import sys
from typing import Any

import click

from modelbay.cli import options
from modelbay.progress import notice


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--image", "images", multiple=True, help="A picture's path or URL; repeatable.")
@options.sampling
@options.engine
@options.as_json
def run(
    model: str,
    prompt: str | None,
    images: tuple[str, ...],
    system: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Print MODEL's reply to PROMPT, or to standard input.

    A model without a chat template continues the text instead.
    """
    from modelbay.checkpoint.files import decode_text
    from modelbay.cli.conversation import user_message
    from modelbay.engine.api.sync import Engine

    if prompt in (None, "-"):
        piped = prompt == "-" or not sys.stdin.isatty()
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input") if piped else ""
        prompt = prompt.removesuffix("\n")
    if not prompt:
        raise click.UsageError("Give a PROMPT, as an argument or on standard input.")
    request: dict[str, Any] = options.take_sampling(flags) | {"stream": not as_json}
    with Engine(model, **{"mode": "interactive"} | options.engine_options(flags)) as engine:
        chatting = engine.tokenizer.has_chat_template or system is not None or images
        if chatting:
            messages = [{"role": "system", "content": system}] if system is not None else []
            messages.append(user_message(prompt, images))
            reply = engine.chat.completions.create(messages=messages, **request)
        else:
            reply = engine.completions.create(prompt=prompt, **request)
        if as_json:
            return options.print_json(reply.model_dump())
        for chunk in reply:
            choice = chunk.choices[0]
            click.echo(choice.delta.content if chatting else choice.text, nl=False)
        click.echo()
        if choice.finish_reason == "length" and request["max_tokens"] is None:
            notice("The reply was cut off: the context is full.")
    return None
