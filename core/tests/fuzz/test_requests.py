"""Seeded requests, schemas, grammars and pictures, in this process and through a real server.

Each is answered, or refused as the sender's fault. Nothing crashes, hangs or returns 500.
"""

import http.client
import io
import json
import re
import resource

import nonsense
import numpy as np
import pytest
from PIL import Image
from served import Served

import modelbay
from modelbay.engine.api.pictures import read_picture

ASK = [{"role": "user", "content": "Hi"}]
SERVER_MEMORY = 4 << 30
MOST_USED = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
STREAM_FAILURE = r'^data: .*"(server|api)_error"|^{"error":".*a bug in modelbay'


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with modelbay.Engine(tiny_llama, quantization="q8", threads=1) as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny_llama):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (SERVER_MEMORY, SERVER_MEMORY))

    with Served(tiny_llama, "-q", "q8", "--threads", 1, preexec_fn=cap) as running:
        yield running


def answer(endpoint, fields):
    """The reply, or `None` for a refusal."""
    try:
        reply = endpoint.create(extra_body=fields)
        return list(reply) if fields.get("stream") else reply
    except modelbay.RequestError as error:
        assert len(str(error)) < 1200
        return None


def test_a_refusal_does_not_repeat_a_long_name(engine):
    assert answer(engine.completions, {"prompt": "a", "x" * 5000: 1}) is None


@pytest.mark.fuzz_share(8)
def test_requests(engine, fuzz):
    endpoints = {
        "/v1/chat/completions": engine.chat.completions,
        "/v1/completions": engine.completions,
        "/v1/embeddings": engine.embeddings,
    }
    answered = []

    def case(chance):
        route = chance.choices(list(endpoints), [3, 2, 1])[0]
        answered.append(bool(answer(endpoints[route], nonsense.request(route, chance))))

    fuzz(case, 250)
    assert 0.1 < np.mean(answered) < 0.9


@pytest.mark.fuzz_share(12)
def test_schemas_and_grammars(engine, fuzz):
    answered = []

    def case(chance):
        fields = nonsense.structure(chance)
        if "response_format" in fields and chance.random() < 0.2:
            function = {"name": "f", "parameters": fields["response_format"]["schema"]}
            fields = {"tools": [{"function": function}], "tool_choice": "required"}
        fields |= {"messages": ASK, "max_tokens": 24, "seed": 0, "n": chance.choice([1, 1, 3])}
        reply = answer(engine.chat.completions, fields)
        answered.append(bool(reply))
        for choice in reply.choices if reply and "response_format" in fields else ():
            if choice.finish_reason == "stop":
                json.loads(choice.message.content, strict=False)

    fuzz(case, 40)
    assert 0.1 < np.mean(answered) < 0.95


@pytest.mark.fuzz_share(3)
def test_pictures(fuzz):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    files = []
    for kind, options in [
        ("JPEG", {"exif": exif}),
        ("JPEG", {"progressive": True}),
        ("PNG", {"exif": exif, "transparency": (0, 0, 0)}),
        ("WEBP", {"exif": exif}),
        ("WEBP", {"lossless": True, "save_all": True, "append_images": [image.rotate(180)]}),
        ("GIF", {"transparency": 0}),
    ]:
        image.save(file := io.BytesIO(), kind, **options)
        files.append(file.getvalue())

    def case(chance):
        data = bytearray(nonsense.damaged_bytes(chance.choice(files), chance) or b"a")
        data[chance.randrange(len(data))] ^= chance.choice([0, 1, 128, 255])
        try:
            assert read_picture(bytes(data), "It", ()).mode == "RGB"
        except modelbay.RequestError as error:
            assert error.code == "invalid_image"

    fuzz(case, 200)


@pytest.mark.fuzz_share(12)
def test_the_server(server, fuzz):
    worker = server.worker()

    def case(chance):
        route = chance.choice([*nonsense.REQUESTS, *MOST_USED * 2])
        fields = nonsense.request(route, chance)
        if "completions" in route and chance.random() < 0.1:
            fields |= nonsense.structure(chance)
        if chance.random() < 0.1:
            fields[chance.choice(["model", "request_id"])] = chance.choice(nonsense.ODD)
        body, headers, method = json.dumps(fields).encode(), {}, "POST"
        match chance.randrange(20):
            case 0 | 1:
                body = nonsense.damaged_bytes(body, chance)
            case 2:
                body = body[:-1] + b', "metadata": %b}' % (b"[" * (n := 2**16) + b"]" * n)
            case 3:
                name = chance.choice(["x-request-id", "authorization", "content-type", "origin"])
                headers[name] = chance.choice(["", "a b", "\xff", "x" * 5000, "Bearer", "%s{0}"])
            case 4:
                method = chance.choice(["GET", "PUT", "HEAD", "OPTIONS"])
                route = chance.choice([route, "/v1/models/", "/ready?model=", "/", "/metrics"])
                route += chance.choice(["", "%00", "%ff", "..", "x" * 5000, "%ed%a0%80"])
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        try:
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        # A stream that fails has sent its status already, and ends with the error.
        failed = response.status >= 500 or re.search(STREAM_FAILURE, text, re.M)
        assert not failed, f"{route} {response.status}: {text[-300:]}"

    fuzz(case, 450)
    assert server.worker() == worker and "Traceback" not in server.log
    server.wait_until_idle()
