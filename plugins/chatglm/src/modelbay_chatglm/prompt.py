"""The chat formats of ChatGLM2, ChatGLM3 and GLM-4."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

from modelbay.plugin import (
    ChatTemplate,
    Conversation,
    Message,
    Prompt,
    RequestError,
    Tool,
    ToolSyntax,
    Vocabulary,
)
from modelbay_chatglm.config import NAME_THE_BASE, GLMConfig
from modelbay_chatglm.tokenizer import PREFIX, ROLES

_STOPS = ("</s>", "<|endoftext|>", "<|user|>", "<|observation|>")
_GLM4_TOOLS = ToolSyntax(start="", end="", form="line", separator=None)
# The text around the list of tools that GLM-4 was trained with.
_TOOLS_HEADING = (
    "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"
    "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
)
_TOOL_FOOTER = "在调用上述函数时，请使用 Json 格式表示调用的参数。"


def choose_conversation(
    config: GLMConfig, vocabulary: Vocabulary, template: ChatTemplate | None
) -> Conversation:
    if any(vocabulary.token_id(name) is None for name in (*PREFIX, *ROLES)):
        return Conversation(render=template, stop_tokens=_STOPS)
    if template and "<|user|>" not in template([{"role": "user", "content": "Hi"}], None):
        return Conversation(render=partial(_fine_tuned, template), stop_tokens=_STOPS)
    if vocabulary.token_id("<|endoftext|>") is not None:  # Only GLM-4's vocabulary has it.
        render = partial(_glm4, template or _glm4_template)
        return Conversation(
            render=render, stop_tokens=_STOPS, reply_prefix="\n", tool_syntax=_GLM4_TOOLS
        )
    if config.chatglm2 is None:
        return Conversation(render=_refuse, stop_tokens=_STOPS)
    if config.chatglm2:
        return Conversation(render=partial(_chatglm2, vocabulary), stop_tokens=_STOPS)
    # A ChatGLM3 reply opens with an empty metadata line, then SentencePiece's leading space.
    return Conversation(
        render=partial(_chatglm3, vocabulary), stop_tokens=_STOPS, reply_prefix="\n "
    )


def _refuse(messages: Sequence[Message], tools: Sequence[Tool] | None) -> Prompt:
    raise RequestError(
        "The files do not say whether this is a ChatGLM2 or a ChatGLM3, whose prompts differ. "
        f"{NAME_THE_BASE}."
    )


def _fine_tuned(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> str:
    """Render a fine-tune's own template, with `sop` respelled as the token `<sop>`."""
    return template(messages, tools).replace("[gMASK]sop", "".join(PREFIX))


def _chatglm2(
    vocabulary: Vocabulary, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> Prompt:
    text, rounds = "", 0
    for message in messages:
        if _role(message) in ("user", "observation"):
            rounds += 1
            text += f"[Round {rounds}]\n\n问：{message['content']}\n\n答："
        else:
            text += f"{message['content']}\n\n"
    return [*PREFIX, *vocabulary.encode(text, literal=True)]


def _chatglm3(
    vocabulary: Vocabulary, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> Prompt:
    """Encode each piece separately, as the publisher's `chat` does. The checkpoint's template gives
    different ids."""
    prompt: list[str | int] = [*PREFIX]
    for message in messages:
        prompt += [f"<|{_role(message)}|>", *vocabulary.encode(f"{message.get('metadata', '')}\n")]
        prompt += vocabulary.encode(message["content"], literal=True)
    return [*prompt, "<|assistant|>"]


def _glm4(template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
    """GLM-4's template looks for the tools in a message, and for a call's name in `metadata`."""
    listing = [{"role": "system", "content": "", "tools": tools}] if tools else []
    return template([*listing, *(turn for each in messages for turn in _glm4_turns(each))], None)


def _glm4_turns(message: Message) -> Iterator[Message]:
    yield {**message, "role": _role(message)}
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        yield {"role": "assistant", "metadata": call["function"]["name"], "content": arguments}


def _glm4_template(turns: Sequence[Message], tools: Sequence[Tool] | None) -> str:
    """A fallback for GLM-4's first revision, which has no chat template."""
    text = "".join(PREFIX)
    for turn in turns:
        if turn.get("tools"):
            text += f"<|system|>\n{_TOOLS_HEADING}"
            for function in (tool["function"] for tool in turn["tools"]):
                schema = json.dumps(function, ensure_ascii=False, indent=4)
                text += f"\n\n## {function['name']}\n\n{schema}\n{_TOOL_FOOTER}"
        if turn["content"]:
            text += f"<|{turn['role']}|>{turn.get('metadata', '')}\n{turn['content']}"
    return text + "<|assistant|>"


def _role(message: Message) -> str:
    role = "observation" if message["role"] == "tool" else message["role"]
    if f"<|{role}|>" not in ROLES:
        raise RequestError(
            f"This model knows no role {role!r}. Use system, user, assistant or tool."
        )
    return role
