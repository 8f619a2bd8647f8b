"""Chat formats for `--conv-template`, under the names that MLC-LLM gives them."""

import attrs

from modelbay.plugin import ChatFormat

_QWEN = ChatFormat.chatml("You are a helpful assistant.", stops=["<|im_end|>", "<|endoftext|>"])

FORMATS = {
    "qwen2": _QWEN,
    "qwen3": attrs.evolve(_QWEN, drops_reasoning=True),
    "deepseek_r1_qwen": ChatFormat(
        system="<｜begin▁of▁sentence｜>{content}",
        default_system="You are Deepseek-R1, an AI assistant created exclusively by the Chinese "
        "Company DeepSeek. You'll provide helpful, harmless, and detailed responses to all user "
        "inquiries.",
        user="<｜User｜>{content}",
        assistant="<｜Assistant｜>{content}<｜end▁of▁sentence｜>",
        reply="<｜Assistant｜>",
        stops=["<｜end▁of▁sentence｜>"],
    ),
}
