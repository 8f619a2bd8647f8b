"""A model whose template has rules of its own."""

import openai
import pytest
import tiny
from served import Served, wait_for

TEMPLATE = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}"
    "{{ raise_exception('Roles must alternate') }}{% elif m.content == 'Veto' %}"
    "{{ raise_exception('No vetoes') }}{% endif %}{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tiny.write_llama(tmp_path_factory.mktemp("strict"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Served(folder, "-q", "q8") as running:
        yield running


def ask(server, *texts, **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    with server.client() as client:
        return client.chat.completions.create(model="any", messages=messages, **fields)


def test_a_prompt_goes_through_in_chunks_so_that_scratch_memory_is_bounded(strict):
    before = strict.metric("steps_total") or 0
    ask(strict, "a" * 1000, max_tokens=1)
    wait_for(lambda: strict.metric("steps_total") == before + 2)


def test_two_user_turns_become_one_where_roles_must_alternate(strict):
    apart, joined = ask(strict, "One", "Two", max_tokens=1), ask(strict, "One\n\nTwo", max_tokens=1)
    assert apart.usage.prompt_tokens == joined.usage.prompt_tokens


def test_a_templates_own_refusal_reaches_the_client(strict):
    with pytest.raises(openai.BadRequestError, match="No vetoes"):
        ask(strict, "Veto")


def test_max_completion_tokens_limits_the_reply(strict):
    reply = ask(strict, "Hi", max_completion_tokens=5, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
