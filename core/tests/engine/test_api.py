import base64
import concurrent.futures
import json
import shutil

import numpy as np
import pytest
import tiny
from served import wait_for

import modelbay

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_real_model_answers(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = smollm.chat.completions.create(messages=messages, temperature=0, max_tokens=8)
    assert reply.choices[0].message.content.startswith("The capital of France is Paris")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 8)


def test_a_stream_adds_up_to_the_whole_reply(engine):
    fields = {"messages": HELLO, "seed": 3, "n": 3, "max_tokens": 30, "logprobs": True}
    fields["temperature"] = 1
    whole = engine.chat.completions.create(**fields)
    *chunks, last = engine.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **fields
    )
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [entry for each in own for entry in each.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_stop_string_is_never_sent_even_in_logprobs(engine):
    stream = engine.completions.create(
        prompt="x", regex="abEcENDz", stop="END", logprobs=0, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == "abEc"
    assert [token for choice in choices for token in choice.logprobs.tokens] == list("abEc")
    assert choices[-1].finish_reason == "stop"


def test_stop_tokens(engine):
    def finish(token, **fields):
        reply = engine.completions.create(
            prompt="x", max_tokens=3, logit_bias={token: 100}, **fields
        )
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert finish(tiny.END) == ("", "stop", 1)
    assert finish(tiny.END, ignore_eos=True) == ("", "length", 3)
    assert finish(ord("a"), stop_token_ids=[ord("a")]) == ("", "stop", 1)
    assert finish(299) == ("", "length", 3)  # The model has this output; the tokenizer does not.


def test_echo_scores_the_prompt_too(engine):
    fields = {"echo": True, "logprobs": 2, "max_tokens": 1, "logit_bias": {ord("!"): 100}}
    [choice] = engine.completions.create(prompt="hé y", **fields).choices
    scores = choice.logprobs
    assert choice.text == "hé y!"
    assert scores.tokens == ["h", "bytes:\\xc3", "bytes:\\xa9", " ", "y", "!"]
    assert scores.text_offset == [0, 1, 1, 2, 3, 4]
    assert scores.token_logprobs == [None, *tiny.prompt_logprobs(engine, list("hé y!".encode()))]
    assert scores.top_logprobs[0] is None
    assert scores.top_logprobs[-1]["!"] == scores.token_logprobs[-1] < -1  # Before the bias.


def test_a_reply_ends_where_the_context_does(engine):
    reply = engine.completions.create(prompt=[1] * 1020, ignore_eos=True)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [1] * 1024}, "1024 tokens, but the context holds 1024"),
        ({"prompt": [1, 300]}, "id 300 is out of range.* 0 to 299"),
        ({"prompt": [-1]}, "id -1 is out of range"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1.5]}, "list of token ids"),
        ({"prompt": "\ud83d"}, "half a character"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"top_p": 2}, "top_p must be a number from 0 to 1"),
        ({"n": 0}, "n must be a whole number"),
        ({"max_tokens": True}, "max_tokens must be a whole number"),
        ({"logit_bias": {"300": 1}}, "ids run from 0 to 299"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"suffix": "x"}, "Leave out suffix"),
        ({"stop": [1]}, "stop must be a string"),
    ],
)
def test_bad_requests_are_explained(engine, fields, message):
    with pytest.raises(modelbay.RequestError, match=message):
        engine.completions.create(**{"prompt": "x"} | fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "q7"}, "no quantization 'q7'.*q4"),
        ({"device": "tpu"}, "device 'tpu'"),
        ({"threads": 0}, "threads must be"),
        ({"context_window_size": 2048}, "2048, but this model's context is 1024"),
        ({"max_total_seq_length": 10**12}, "KV cache of .* takes"),
        ({"speculative_mode": "small_draft"}, "draft_model"),
        ({"dataset": "x.txt"}, "q8 uses no dataset"),
    ],
)
def test_bad_options_are_explained(tiny_llama, options, message):
    with pytest.raises(modelbay.ModelbayError, match=message):
        modelbay.Engine(tiny_llama, **{"quantization": "q8"} | options)


@pytest.mark.parametrize(("mode", "pages"), [("interactive", 4), ("local", 16), ("server", 512)])
def test_the_cache_follows_the_mode_and_the_context(tiny_llama, mode, pages):
    with modelbay.Engine(tiny_llama, quantization="q8", mode=mode, context_window_size=256) as e:
        assert e.metrics()["kv_pages"] == pages


def test_ending_a_request_early_frees_its_place(tiny_llama):
    options = {"mode": "interactive", "attention_sink_size": 4}
    endless = {"prompt": "x", "ignore_eos": True, "stream": True, "return_token_ids": True}
    with modelbay.Engine(tiny_llama, quantization="q8", **options) as engine:
        with engine.completions.create(**endless) as stream:
            next(stream)
        stream = engine.completions.create(request_id="mine", **endless)
        next(stream)
        engine.abort("mine")
        with pytest.raises(modelbay.ModelbayError, match="aborted"):
            list(stream)
        stream = engine.completions.create(**endless)
        next(stream)
    with pytest.raises(modelbay.ModelbayError, match="closed"):
        list(stream)
    with pytest.raises(modelbay.ModelbayError, match="closed"):
        engine.completions.create(prompt="x")


def test_another_thread_can_close_a_stream_that_is_being_read(tiny_llama):
    endless = {"prompt": "x", "ignore_eos": True, "stream": True}
    with modelbay.Engine(tiny_llama, quantization="q8", attention_sink_size=4) as engine:
        stream = engine.completions.create(logit_bias={tiny.END: 100}, **endless)  # No text comes.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reading = pool.submit(next, stream)
            wait_for(lambda: engine.metrics()["sequences_running"])
            stream.close()
            assert "aborted" in str(reading.exception())


def test_a_role_that_the_template_would_skip_is_refused(tiny_llama, tmp_path):
    (tmp_path / "t").write_text(
        "x{% for m in messages if m.role in 'user critic' %}{{ m.content }}{% endfor %}"
    )
    with modelbay.Engine(
        tiny_llama, quantization="q8", conv_template=str(tmp_path / "t")
    ) as engine:
        critic, wrong = ([{"role": role, "content": "abc"}] for role in ("critic", "User"))
        assert (
            engine.chat.completions.create(messages=critic, max_tokens=1).usage.prompt_tokens == 4
        )
        with pytest.raises(modelbay.RequestError, match="no role 'User'"):
            engine.chat.completions.create(messages=wrong)


def test_embeddings_of_a_headless_checkpoint_match_transformers(tiny_llama, tmp_path):
    import torch
    import transformers

    bare = transformers.AutoModel.from_pretrained(tiny_llama)
    bare.save_pretrained(tmp_path)
    shutil.copyfile(tiny_llama / "config.json", tmp_path / "config.json")
    tiny.edit_json(tmp_path / "config.json", architectures=["LlamaModel"])
    tiny.write_tokenizer(tmp_path)
    ids = tiny.random_ids(100)
    states = bare(torch.tensor([ids])).last_hidden_state[0].detach().numpy()

    with modelbay.Engine(tmp_path, quantization="q0f32") as engine:
        last = engine.embeddings.create(input=["other", ids]).data[1].embedding
        with pytest.raises(modelbay.RequestError, match="embedding model"):
            engine.completions.create(prompt="x")
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    with modelbay.Engine(tmp_path, quantization="q0f32", prefill_chunk_size=30) as engine:
        reply = engine.embeddings.create(input=ids, encoding_format="base64", dimensions=10)
    mean = np.frombuffer(base64.b64decode(reply.data[0].embedding), "<f4")
    for got, vector in ((last, states[-1]), (mean, states.mean(0)[:10])):
        np.testing.assert_allclose(got, vector / np.linalg.norm(vector), atol=1e-5)
