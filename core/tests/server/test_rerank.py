"""Reranking, through Cohere's client and as Jina's is called."""

import cohere
import encoders
import httpx
import pytest
from served import Served

DOCUMENTS = ["a fox", "the dog", "some words"]


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    folder = encoders.write_bert(tmp_path_factory.mktemp("models") / "ranker", reranker=True)
    with Served(tiny_llama, "--rerank-model", folder) as server:
        yield server


def test_every_route_gives_the_same_ranking(served):
    request = {"query": "fox", "documents": DOCUMENTS, "top_n": 2}
    plain = httpx.post(f"{served.url}/rerank", json=request | {"return_documents": True}).json()
    expected = [(each["index"], each["relevance_score"]) for each in plain["results"]]
    assert [each["document"]["text"] for each in plain["results"]] == [
        DOCUMENTS[i] for i, _ in expected
    ]
    assert len(expected) == 2 and plain["model"] == "ranker" and plain["usage"]["total_tokens"]
    with httpx.Client() as connection:
        for kind in (cohere.Client, cohere.ClientV2):
            client = kind("none", base_url=served.url, httpx_client=connection)
            results = client.rerank(model="ranker", **request).results
            assert [(each.index, each.relevance_score) for each in results] == expected


def test_each_model_says_what_it_is_for(served):
    listed = httpx.get(f"{served.url}/v1/models").json()["data"]
    assert [each["purpose"] for each in listed] == ["generation", "rerank"]
    for path, body, words in (
        ("rerank", {"model": served.model, "query": "a", "documents": ["b"]}, "--rerank-model"),
        ("completions", {"model": "ranker", "prompt": "a"}, "reranker"),
    ):
        reply = httpx.post(f"{served.url}/v1/{path}", json=body)
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]
