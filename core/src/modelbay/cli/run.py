"""`modelbay run`: prints one reply to one prompt."""

from typing import Any

import click

from modelbay.cli import options
from modelbay.cli.transcript import Transcript
from modelbay.progress import notice


@click.command()
@options.model()
@click.argument("prompt", required=False)
@click.option("--image", "images", multiple=True, help="A picture's path or URL; repeatable.")
@click.option(
    "--detail",
    type=click.Choice(["auto", "low", "high"]),
    default="auto",
    help="How closely a picture is looked at; low is the fastest.",
)
@options.sampling
@options.engine
@options.as_json
def run(
    model: str,
    prompt: str | None,
    images: tuple[str, ...],
    detail: str,
    system: str | None,
    as_json: bool,
    allow_control_tokens: bool,
    **flags: Any,
) -> None:
    """Print MODEL's reply to PROMPT, to standard input, or to both in one message.

    A model without a chat template continues the text instead.
    """
    from modelbay.cli import piped
    from modelbay.cli.conversation import cut_off, open_picture, user_message
    from modelbay.engine.api.sync import Engine

    from_argument = prompt not in (None, "-", "")
    if not from_argument:
        prompt = piped.read_input() if prompt == "-" or piped.is_piped() else ""
    if not prompt:
        raise click.UsageError("Give a PROMPT, as an argument or on standard input.")
    request: dict[str, Any] = options.take_sampling(flags) | {"stream": not as_json}
    request["stream_options"] = {"include_usage": True}
    pictures = [open_picture(place, f"Picture {n}") for n, place in enumerate(images, 1)]
    with Engine(model, **options.engine_options(flags, mode="interactive")) as engine:
        if from_argument and (document := piped.read_document()):
            prompt = f"{document}\n\n{prompt}"
        chatting = engine.tokenizer.has_chat_template or system is not None or images
        if chatting:
            messages = [{"role": "system", "content": system}] if system is not None else []
            messages.append(user_message(prompt, pictures, detail))
            request["allow_control_tokens"] = allow_control_tokens
            reply = engine.chat.completions.create(messages=messages, **request)
        else:
            reply = engine.completions.create(prompt=prompt, **request)
        if as_json:
            return options.print_json(reply.model_dump())
        transcript = Transcript()
        for chunk in reply:
            for choice in chunk.choices:
                if chatting:
                    transcript.add(choice.delta.content, choice.delta.reasoning_content)
                else:
                    transcript.add(choice.text)
        transcript.end()
        only_thought = transcript.thinking and not transcript.answer
        if choice.finish_reason == "length" and (request["max_tokens"] is None or only_thought):
            notice(cut_off(engine, chunk.usage.completion_tokens, request["max_tokens"]))
    return None
