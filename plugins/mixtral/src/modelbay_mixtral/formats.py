"""Chat formats for `--conv-template`, under the names that MLC-LLM gives them."""

from modelbay.plugin import ChatFormat

FORMATS = {
    "mistral_default": ChatFormat(
        prefix=["<s>"],
        system="[INST] {content}",
        default_system="Always assist with care, respect, and truth. Respond with utmost utility "
        "yet securely. Avoid harmful, unethical, prejudiced, or negative content. Ensure replies "
        "promote fairness and positivity.",
        first_user="{content} ",
        user="[INST] {content} ",
        assistant="[/INST] {content} ",
        reply="[/INST]",
        stops=["</s>"],
    )
}
