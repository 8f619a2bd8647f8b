"""LangChain and lm-eval against a running server. lm-eval's scores must be transformers' own.

    modelbay serve HuggingFaceTB/SmolLM2-135M-Instruct -q q0f32
    python benchmarks/clients.py

This needs `torch`, `lm-eval[api,hf]` and `langchain-openai`, but not modelbay.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, Literal

import lm_eval
import pydantic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from lm_eval.tasks import TaskManager

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Australia": "Canberra", "Canada": "Ottawa",
    "Brazil": "Brasília", "Turkey": "Ankara", "Nigeria": "Abuja", "Morocco": "Rabat",
    "Switzerland": "Bern", "Vietnam": "Hanoi", "Kenya": "Nairobi", "Peru": "Lima",
    "Mongolia": "Ulaanbaatar", "Slovenia": "Ljubljana", "Ghana": "Accra", "Belize": "Belmopan",
    "Bhutan": "Thimphu", "Eritrea": "Asmara", "Suriname": "Paramaribo", "Malawi": "Lilongwe",
    "Moldova": "Chisinau", "Burundi": "Gitega", "Palau": "Ngerulmud", "Tuvalu": "Funafuti",
}  # fmt: skip
QUESTION = "Question: What is the capital of {{country}}?\nAnswer: The capital is"
TASKS: dict[str, dict[str, Any]] = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "predict": {
        "output_type": "loglikelihood",
        "doc_to_text": QUESTION,
        "doc_to_target": " {{capital}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_text": QUESTION,
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Tokyo"]


def try_langchain(url: str, model: str) -> None:
    where: dict[str, Any] = {"base_url": f"{url}/v1", "api_key": "none", "model": model}
    chat = ChatOpenAI(**where, temperature=0, max_completion_tokens=64, stream_usage=True)
    question = "What is the capital of France?"
    reply = chat.invoke(question)
    assert "Paris" in reply.content, reply
    first, *others = chat.stream(question)
    streamed = sum(others, first)
    assert streamed.content == reply.content
    assert streamed.usage_metadata["total_tokens"] == reply.usage_metadata["total_tokens"]
    assert [each.content for each in chat.batch([question] * 3)] == [reply.content] * 3

    asking = HumanMessage("What is the weather in Paris?")
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            chat.with_structured_output(Weather, method=method).invoke([asking]), Weather
        )
    with_tool = chat.bind_tools([Weather], tool_choice="required", parallel_tool_calls=False)
    first, *others = with_tool.stream([asking])
    (call,) = (calling := sum(others, first)).tool_calls
    Weather(**call["args"])
    result = ToolMessage("Sunny, 21 degrees", tool_call_id=call["id"])
    assert chat.bind_tools([Weather], tool_choice="none").invoke([asking, calling, result]).content

    # Otherwise LangChain sends the ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(**where, check_embedding_ctx_length=False)
    assert embeddings.embed_documents(["a", "b"])[1] == embeddings.embed_query("b")
    print("LangChain: replies, streams, batches, structured output, tools and embeddings work")


def write_tasks(folder: Path) -> None:
    capitals = list(CAPITALS.values())
    with (data := folder / "capitals.jsonl").open("w", encoding="utf-8") as file:
        for number, (country, capital) in enumerate(CAPITALS.items()):
            choices = sorted(capitals[number - step] for step in range(4))
            row = {"country": country, "capital": capital, "choices": choices}
            print(json.dumps(row | {"answer": choices.index(capital)}), file=file)
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        frame = {"task": name, "dataset_path": "json", "dataset_kwargs": source}
        (folder / f"{name}.yaml").write_text(json.dumps(frame | {"test_split": "test"} | task))


def evaluate(folder: Path, backend: str, **arguments: Any) -> dict[str, float]:
    report = lm_eval.simple_evaluate(
        backend,
        arguments,
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )
    return {
        f"{name} {entry['metric']}": report["results"][name][f"{entry['metric']},none"]
        for name, task in TASKS.items()
        for entry in task["metric_list"]
    }


def compare_scores(url: str, model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(folder := Path(scratch))
        served = evaluate(
            folder, "local-completions", model=model, base_url=f"{url}/v1/completions"
        )
        expected = evaluate(folder, "hf", pretrained=model, dtype="float32")
    print(f"{'lm-eval':<22}{'modelbay':>12}{'transformers':>14}")
    for name, score in expected.items():
        print(f"{name:<22}{served[name]:>12.5f}{score:>14.5f}")
    assert all(abs(served[name] - score) <= 1e-4 * score for name, score in expected.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    try_langchain(flags.url, flags.model)
    compare_scores(flags.url, flags.model)


if __name__ == "__main__":
    main()
