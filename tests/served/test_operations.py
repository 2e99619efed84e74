"""What an operator relies on, with the torch manifest's Serve config on a real Ray cluster."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import hypothesis
import pytest
import requests
import schemathesis
import yaml
from hypothesis import strategies
from manifests import CLUSTER, on_a_cpu, serve_config
from prometheus_client.parser import text_string_to_metric_families
from speech import AUDIO, encode, silence
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from deployments.launch import free_port, serving
from served.processes import assert_on_loopback, tree

KEY = "key-that-no-log-may-hold"
BEARER = {"Authorization": f"Bearer {KEY}"}
MARK = "confidential"
MODEL = "openai/whisper-tiny"
SPEECH = encode(AUDIO[1])
UUID = r"[0-9a-f-]{36}"


@pytest.fixture(scope="module")
def server():
    """All that it writes goes to one folder, whose path is short enough for Ray's sockets."""
    config = on_a_cpu(serve_config("rayservice.yaml"))
    config["http_options"]["port"] = free_port()
    with TemporaryDirectory() as folder, open(Path(folder, "output.log"), "w") as log:
        (path := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config))
        env = {
            "RAYSCRIBE_API_KEY": KEY,
            "TMPDIR": folder,
            "RAY_TMPDIR": folder,
            "RAY_metrics_report_interval_ms": "1000",
        }
        with serving(path, log, env) as running:
            yield SimpleNamespace(**vars(running), folder=Path(folder))


def post(server, file=SPEECH, headers=None, **fields):
    url = f"{server.url}/v1/audio/transcriptions"
    return requests.post(url, fields, files={"file": file}, headers=BEARER | (headers or {}))


def written(server):
    return {path: path.read_bytes() for path in server.folder.rglob("*") if path.is_file()}


def exported(server):
    families = text_string_to_metric_families(requests.get(server.metrics_url).text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    matching = (each for each in samples if each.name == f"ray_rayscribe_{name}")
    return sum(each.value for each in matching if labels.items() <= each.labels.items())


def eventually(check):
    """Ray writes logs and exports metrics a while after the event."""
    for _ in range(240):
        try:
            return check()
        except AssertionError:
            time.sleep(0.5)
    return check()


def test_the_metrics_count_what_happened(server):
    assert "young man" in post(server).json()["text"]
    assert "text.done" in post(server, stream="true").text
    assert [post(server, b"junk").status_code, post(server, model="made-up").status_code] == [400, 404]
    assert post(server, headers={"Authorization": ""}).status_code == 401

    def check():
        samples = exported(server)
        assert total(samples, "refusals_total", reason="unauthorized") == 1
        assert total(samples, "requests_total", model=MODEL, status="200") == 2
        assert total(samples, "requests_total", model=MODEL, status="400") == 1
        assert total(samples, "requests_total", model="none", status="404") == 1
        assert total(samples, "audio_seconds_total", model=MODEL) == pytest.approx(2 * 2.99)
        assert total(samples, "request_seconds_count") == 2
        for stage in ("features", "encoder", "decoder"):
            assert total(samples, "stage_seconds_count", stage=stage) == 2
            assert total(samples, "batch_size_sum", stage=stage) == 2

    eventually(check)


@pytest.mark.parametrize(
    ("path", "status"),
    [("/health", 200), ("/ready", 200), ("/docs", 200), ("/openapi.json", 200), ("/v1/models", 401), ("/new", 401)],
)
def test_what_is_open_without_the_key(server, path, status):
    response = requests.get(server.url + path)
    assert response.status_code == status
    assert re.fullmatch(UUID, response.headers["x-request-id"])


def test_a_websocket_without_the_key_is_refused(server):
    with pytest.raises(InvalidStatus, match="403"), connect(f"ws{server.url[4:]}/v1/realtime", proxy=None):
        pass


def test_a_plain_request_id_is_kept_and_any_other_is_replaced(server):
    assert post(server, b"junk", {"X-Request-ID": "trace-7.a"}).headers["x-request-id"] == "trace-7.a"
    for odd in ("forged -- 200 in 1 ms", "forged\xff", "forged" * 30):
        response = post(
            server, b"junk", {"X-Request-ID": odd, "X-Request-Timeout-Seconds": "1e-9", "X-Session-ID": odd}
        )
        assert response.status_code == 400
        made = response.headers["x-request-id"]
        assert re.fullmatch(UUID, made)

    def check():
        logs = b"".join(written(server).values())
        assert b"trace-7.a -- 400 in" in logs
        assert f"{made} -- 400 in".encode() in logs
        assert b"forged" not in logs

    eventually(check)


def test_no_request_gets_a_server_error(server):
    """Generated requests, valid and not. Random bytes are never audio, so most of their files are replaced."""
    files = [encode(AUDIO[1][8000:24000]), encode(silence(1), "flac", "flac"), SPEECH[:50]]
    schema, statuses = schemathesis.openapi.from_url(f"{server.url}/openapi.json"), set()
    cases = [schema.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.settings(max_examples=50, phases=["generate"], suppress_health_check=hypothesis.HealthCheck)
    @hypothesis.given(strategies.one_of(cases), strategies.sampled_from([*files, None]), strategies.booleans())
    def send(case, file, named):
        if isinstance(case.body, dict) and file:
            names = () if named else ("model", "language", "languages")  # Random ones are refused before the rest.
            case.body = {name: value for name, value in case.body.items() if name not in names} | {"file": file}
        response = case.call_and_validate(headers=BEARER, checks=[schemathesis.checks.not_a_server_error])
        assert b'data: {"error"' not in response.content
        statuses.add((case.method, response.status_code))

    send()
    assert {("POST", 200), ("POST", 400), ("GET", 200), ("GET", 404)} <= statuses


def test_nothing_listens_beyond_loopback(server):
    """The config has no host."""
    assert_on_loopback(server.process.pid)


@pytest.fixture(scope="module")
def retried(server):
    """The response to a request whose Features replica died while the Decoder, which was paused, had its window."""
    decoder, features = (
        next(each for each in tree(server.process.pid) if each.name().endswith(f":{name}"))
        for name in ("Decoder", "Features")
    )

    def is_held():
        samples = exported(server)
        assert total(samples, "cache_used_slots", stage="encoder", cache="handoff") == 1
        assert total(samples, "queue_depth", stage="ingress") == 1

    def is_idle():
        samples = exported(server)
        assert total(samples, "cache_slots", stage="encoder") > 0 == total(samples, "cache_used_slots")

    eventually(is_idle)
    with ThreadPoolExecutor(1) as pool:
        decoder.suspend()
        try:
            response = pool.submit(post, server, prompt=MARK)
            eventually(is_held)
            features.kill()
        finally:
            decoder.resume()
        return response.result()


def test_a_retry_is_counted_and_logged_under_its_request(server, retried):
    assert "young man" in retried.json()["text"]

    def check():
        assert total(exported(server), "retries_total", model=MODEL, stage="features") >= 1
        assert f"{retried.headers['x-request-id']} -- The features".encode() in b"".join(written(server).values())

    eventually(check)


def test_nothing_that_a_client_sent_or_said_is_logged_or_left_on_disk(server, retried):
    private = {"prompt": MARK, "keywords[]": MARK}
    padded = SPEECH + b"LIST" + (3_000_000).to_bytes(4, "little") + MARK.encode() * 250_000
    for file in (SPEECH, padded):
        assert "young man" in post(server, (f"{MARK}.wav", file), **private).text
    assert "young man" in post(server, stream="true", response_format="text", **private).text
    for refused in (
        post(server, (f"{MARK}.wav", MARK.encode() * 250_000), **private),
        post(server, (f"{MARK}.mp3", b"ID3\4\0\0\0\0\0\x20" + MARK.encode() * 99), stream="true"),
        *(post(server, **{field: MARK}) for field in ("model", "language", "temperature", "chunking_strategy", MARK)),
        post(server, headers={"Authorization": f"Bearer {MARK}"}),
        requests.get(f"{server.url}/v1/models/{MARK}?key={KEY}", headers=BEARER),
        requests.post(
            f"{server.url}/v1/audio/translations",
            f"--{MARK}",
            headers=BEARER | {"Content-Type": "multipart/form-data; boundary=x"},
        ),
    ):
        assert 400 <= refused.status_code < 500
    post(server, b"junk", {"X-Request-ID": "last-one"})

    def check():
        assert b"last-one -- 400" in b"".join(written(server).values())

    eventually(check)
    for path, content in written(server).items():
        for secret in (KEY.encode(), MARK.encode(), b"young man", SPEECH[20_000:20_032], b"RIFF"):
            assert secret not in content, path
    assert not list(server.folder.rglob("ray_spilled_objects*")), "Ray may spill uploads to disk"


def test_the_dashboard_asks_only_for_what_is_exported(server, retried):
    dashboard = json.loads((CLUSTER / "grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [f"{target['expr']} {target['legendFormat']}" for target in targets]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    post(server)
    post(server, headers={"Authorization": ""})

    samples = []

    def check():
        samples.extend(exported(server))  # At this short report interval, Ray's own gauges come and go.
        for query in queries:
            groups = re.findall(r"by \(([^)]*)\)|(\w+)=~|{{(\w+)}}|^label_values.*, (\w+)", query)
            labels = set(re.findall(r"\w+", str(groups))) - {"instance"}  # Prometheus adds that one.
            names = re.findall(r"\bray_\w+", query)
            assert names
            for name in names:
                assert any(each.name == name and labels <= each.labels.keys() for each in samples), (name, labels)
        for name in {each.name for each in samples if each.name.startswith("ray_rayscribe_")}:
            assert re.sub("_(bucket|count|sum)$", "", name) in str(queries), "exported, but on no panel"

    eventually(check)
