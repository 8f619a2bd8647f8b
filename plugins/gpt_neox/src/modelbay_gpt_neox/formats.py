"""Chat formats for `--conv-template`, under the names that MLC-LLM gives them."""

from modelbay.plugin import ChatFormat

FORMATS = {
    "redpajama_chat": ChatFormat(
        user="<human>: {content}\n",
        assistant="<bot>: {content}\n",
        reply="<bot>:",
        stops=["<|endoftext|>", "<human>"],
    ),
    "dolly": ChatFormat(
        default_system="Below is an instruction that describes a task. Write a response that "
        "appropriately completes the request.",
        user="### Instruction:\n{content}\n\n",
        assistant="### Response:\n{content}### End\n",
        reply="### Response:\n",
        stops=["### End"],
    ),
    "oasst": ChatFormat(
        user="<|prompter|>: {content}<|endoftext|>",
        assistant="<|assistant|>: {content}<|endoftext|>",
        reply="<|assistant|>: ",
        stops=["<|endoftext|>"],
    ),
    "stablelm": ChatFormat(
        default_system="<|SYSTEM|># StableLM Tuned (Alpha version)\n"
        "- StableLM is a helpful and harmless open-source AI language model developed by "
        "StabilityAI.\n"
        "- StableLM is excited to be able to help the user, but will refuse to do anything that "
        "could be considered harmful to the user.\n"
        "- StableLM is more than just an information source, StableLM is also able to write "
        "poetry, short stories, and make jokes.\n"
        "- StableLM will refuse to participate in anything that could harm a human.",
        user="<|USER|>: {content}",
        assistant="<|ASSISTANT|>: {content}",
        reply="<|ASSISTANT|>: ",
        stops=["<|SYSTEM|>", "<|USER|>", "<|ASSISTANT|>", "<|padding|>", "<|endoftext|>"],
    ),
}
