"""The choice among replicas."""

from modelbay.server.routing import AFFINITY, Router, prefix_keys


def chat(*turns):
    return prefix_keys({"messages": [{"role": "user", "content": turn} for turn in turns]})


def test_new_prompts_go_to_the_least_busy_and_equals_take_turns():
    router = Router()
    assert [router.choose({"a": 0, "b": 0}, chat(str(n) * 999)) for n in range(4)] == list("abab")
    assert router.choose({"a": 2, "b": 1}, chat("new")) == "b"


def test_a_conversation_stays_until_its_replica_is_much_busier():
    router, first, second = Router(), chat("x" * 5000), chat("x" * 5000, "And then?")
    assert router.choose({"a": 1, "b": 0}, first) == "b"
    assert router.choose({"a": 0, "b": AFFINITY - 1}, second) == "b"
    assert router.choose({"a": 0, "b": AFFINITY + 1}, second) == "a"


def test_a_short_shared_beginning_does_not_outweigh_a_request():
    router = Router()
    router.choose({"a": 0}, chat("s" * 300, "x" * 5000))
    assert router.choose({"a": 1, "b": 0}, chat("s" * 300, "y" * 5000)) == "b"


def test_a_restarted_replica_has_seen_nothing():
    router, keys = Router(), chat("x" * 999)
    router.choose({"a": 0}, keys)
    router.forget("a")
    assert router.choose({"a": 1, "b": 0}, keys) == "b"


def test_a_replica_does_not_tell_what_another_client_has_sent():
    request = {"prompt": "x" * 999}
    others = [prefix_keys(request | {name: "b"}, "key") for name in ("user", "cache_salt")]
    for keys in (prefix_keys(request, "another key"), *others):
        assert not set(keys) & set(prefix_keys(request, "key"))
