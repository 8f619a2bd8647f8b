"""Embeddings of encoders, and reranking, against transformers."""

import json
import random
import re
import shutil

import encoders
import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers

import modelbay

TEXTS = ["a", "the quick brown fox", "word " * 30, ""]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@pytest.fixture(scope="module")
def states(bert):
    model = transformers.AutoModel.from_pretrained(bert)
    tokenizer = tokenizers.Tokenizer.from_file(str(bert / "tokenizer.json"))

    def of(text, longest=1000):
        tokenizer.enable_truncation(longest)
        return model(torch.tensor([tokenizer.encode(text).ids]))[0][0].detach().numpy()

    return of


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = encoders.write_bert(tmp_path_factory.mktemp("reranker"), reranker=True)
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        yield folder, engine


def vectors(folder, texts=TEXTS, quantization="q0f32", **fields):
    with modelbay.Engine(folder, quantization=quantization) as engine:
        return [each.embedding for each in engine.embeddings.create(input=texts, **fields).data]


def assert_same_direction(got, expected):
    expected = np.array(expected)
    np.testing.assert_allclose(got, expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-5)


def test_several_poolings_are_joined_in_their_order(folder, states):
    modes = ("cls_token", "max_tokens", "mean_tokens", "weightedmean_tokens", "lasttoken")
    encoders.add_modules(folder, **{f"pooling_mode_{mode}": True for mode in reversed(modes)})
    expected = [
        np.concatenate([x[0], x.max(0), x.mean(0), np.average(x, 0, np.arange(len(x)) + 1), x[-1]])
        for x in map(states, TEXTS)
    ]
    assert_same_direction(vectors(folder), expected)


def test_a_dense_layer_applies_and_goes_into_a_converted_folder(folder, states, tmp_path):
    weight, bias = encoders.add_modules(folder, dense=20, pooling_mode="cls")
    expected = [np.tanh(weight @ states(text)[0] + bias)[:12] for text in TEXTS]
    assert tiny.cli("convert", folder, "-q", "q0f32", "-o", tmp_path / "out").returncode == 0
    for each in (folder, tmp_path / "out"):
        assert_same_direction(vectors(each, dimensions=12), expected)
    tiny.edit_json(folder / "2_Dense/config.json", out_features=21)
    with pytest.raises(modelbay.CheckpointError, match="does not fit"):
        vectors(folder)


def test_a_module_that_would_change_the_vectors_is_refused(folder):
    encoders.add_modules(folder)
    modules = json.loads((folder / "modules.json").read_text())
    tiny.write_json(folder / "modules.json", [*modules, {"path": "2_LSTM", "type": "x.LSTM"}])
    with pytest.raises(modelbay.CheckpointError, match="LSTM"):
        vectors(folder)


def test_prompts_and_the_length_limit_are_the_checkpoints(folder, states):
    encoders.add_modules(folder, include_prompt=False)
    prompts = {"prompts": {"query": "ask ", "passage": "p "}, "default_prompt_name": "passage"}
    tiny.write_json(folder / "config_sentence_transformers.json", prompts)
    tiny.write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    long = "abc " * 4
    assert_same_direction(vectors(folder, "fox"), [states("p fox")[2:].mean(0)])
    got = vectors(folder, long, prompt_name="query", truncate=True)
    assert_same_direction(got, [states("ask " + long, 12)[4:].mean(0)])
    with pytest.raises(modelbay.RequestError, match=r"input\[1\] has 15 tokens.*truncate"):
        vectors(folder, ["fox", long])
    with pytest.raises(modelbay.RequestError, match="query, passage"):
        vectors(folder, prompt_name="question")


def test_by_default_a_vector_is_near_the_floats_whichever_texts_go_with_it(bert, states):
    chance = random.Random(0)
    texts = ["".join(chance.choices("abcdef  ", k=chance.randrange(150))) for _ in range(40)]
    with modelbay.Engine(bert) as engine:
        assert engine._model.manifest.state_bytes(512) == 0
        together = engine.embeddings.create(input=texts).data
        for text, each in zip(texts, together, strict=True):
            assert engine.embeddings.create(input=text).data[0].embedding == each.embedding
            expected = states(text).mean(0)
            assert each.embedding @ expected / np.linalg.norm(expected) > 0.999
        with pytest.raises(modelbay.RequestError, match="cannot rerank"):
            engine.rerank.create(query="a", documents=["b"])


@pytest.mark.parametrize("query", ["which fox", "long " * 30, "longer " * 40])
def test_scores_are_transformers_for_pairs_that_are_cut_as_it_cuts(reranker, query):
    folder, engine = reranker
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(encoders.LONGEST)
    documents = [*TEXTS, "text " * 50]
    expected = [
        model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids]))[0]
        .sigmoid()
        .item()
        for pair in (tokenizer.encode(query, text) for text in documents)
    ]
    results = engine.rerank.create(query=query, documents=documents).results
    scores = [each.relevance_score for each in results]
    assert scores == sorted(scores, reverse=True) and len(scores) == len(documents)
    np.testing.assert_allclose(scores, [expected[each.index] for each in results], atol=1e-5)


def test_the_fields_of_reranking(reranker):
    create = reranker[1].rerank.create
    best = create(query="q", documents=TEXTS).results[:2]
    documents = [{"text": text, "id": 1} for text in TEXTS]
    got = create(query="q", documents=documents, top_n=2, return_documents=True).results
    assert [(each.index, each.document.text) for each in got] == [
        (b.index, TEXTS[b.index]) for b in best
    ]
    assert create(query="q", documents=[]).results == []
    for fields, words in (
        ({"documents": [{"title": "a"}]}, r"documents\[0\]"),
        ({"documents": "a"}, "list"),
        ({"documents": ["a", "b " * 200], "truncate": False}, r"documents\[1\] has 204 tokens"),
    ):
        with pytest.raises(modelbay.RequestError, match=words):
            create(query="q", **fields)
    with pytest.raises(modelbay.RequestError, match="a reranker"):
        reranker[1].completions.create(prompt="a")


@pytest.mark.parametrize(
    "saved",
    [
        b"a b\nfox\n",
        b"\xef\xbb\xbfa b\r\n\r\nfox",
        b'{"text": "a b"}\n{"id": 7, "text": "fox"}\n',
    ],
)
def test_the_command_writes_a_vector_for_each_line(command, bert, tmp_path, saved):
    (tmp_path / "in").write_bytes(saved)
    command("embed", bert, tmp_path / "in", "-q", "q0f32", "-o", tmp_path / "out")
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [line["text"] for line in lines] == ["a b", "fox"]
    assert [line["embedding"] for line in lines] == vectors(bert, ["a b", "fox"])
    assert lines[1].get("id") == (7 if b"id" in saved else None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\n" + "b " * 200, "Line 2.*--truncate"),
        ('{"text": "a"}\n{"body": "b"}', "line 2.*--field"),
    ],
)
def test_a_bad_line_is_named_and_leaves_the_old_output(command, bert, tmp_path, text, words):
    (out := tmp_path / "out").write_text("old")
    (tmp_path / "in").write_text(text)
    flags = ["embed", bert, tmp_path / "in", "-q", "q0f32", "-o", out]
    assert "--overwrite" in command(*flags, status=2)
    assert re.search(words, command(*flags, "--overwrite", status=1))
    assert out.read_text() == "old" and len(list(tmp_path.iterdir())) == 2
