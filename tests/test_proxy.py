"""Small uploads that Serve's proxy sends along with their requests."""

import asyncio
import pickle

import pytest

from deployments import proxy

BODY = [b"one", b"", b"two"]
MESSAGES = [{"type": "http.request", "body": chunk, "more_body": chunk != BODY[-1]} for chunk in BODY]


def request(path="/v1/audio/transcriptions", size=6):
    return {"type": "http", "method": "POST", "path": path, "headers": [(b"content-length", b"%d" % size)]}


def passed_on(scope, early, late=()):
    """Whether the body was enclosed, then the messages that the Ingress gets, and those of another application."""

    async def app(scope, receive, _):
        async def fetch():
            return fetched.pop(0)

        for message in late:
            sent.put_nowait(message)
        fetched = [await receive() for _ in [*early, *late]]
        others, ours = list(fetched), proxy.with_enclosed(pickle.loads(pickle.dumps(scope)), fetch)
        seen.extend([ours is not fetch, [await ours() for _ in others], others])

    sent, seen = asyncio.Queue(), []
    for message in early:
        sent.put_nowait(message)
    asyncio.run(proxy.Enclose(app)(scope, sent.get, None))
    return seen


def test_a_small_upload_is_enclosed_and_other_applications_still_get_it():
    assert passed_on(request(), MESSAGES) == [True, MESSAGES, MESSAGES]


@pytest.mark.parametrize("scope", [request(size=2**20), request(path="/other")], ids=["large", "elsewhere"])
def test_other_requests_are_left_alone(scope):
    assert passed_on(scope, MESSAGES) == [False, MESSAGES, MESSAGES]


def test_a_slow_upload_goes_on_whole():
    assert passed_on(request(), MESSAGES[:1], MESSAGES[1:]) == [False, MESSAGES, MESSAGES]


def test_an_upload_that_breaks_off_does_not_pass_for_a_whole_one():
    broken = [MESSAGES[0], {"type": "http.disconnect"}]
    assert passed_on(request(), broken) == [False, broken, broken]


def test_past_its_bound_the_proxy_encloses_no_more(monkeypatch):
    monkeypatch.setattr(proxy, "_MOST_ENCLOSED", 0)
    assert passed_on(request(), MESSAGES) == [False, MESSAGES, MESSAGES]
