"""The images and manifests. served/test_operations.py serves the torch manifest's config."""

import json
import os
import re
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
import yaml
from manifests import CLUSTER, DOCKERFILES, ROOT, pod_templates, serve_config, spec
from ray.serve.schema import ServeDeploySchema

from deployments import privacy
from deployments.hops import PROXY_ENVIRONMENT
from engines.lineup import Lineup
from engines.machine import Gpu

each_manifest = pytest.mark.parametrize("name", DOCKERFILES)


@each_manifest
def test_the_serve_config_is_valid_wherever_it_is_built_and_fits_its_pods(name):
    config = serve_config(name)
    assert config.keys() - {"controller_options"} <= ServeDeploySchema.model_fields.keys()
    assert config["controller_options"]["runtime_env"]["env_vars"] == PROXY_ENVIRONMENT
    (application,) = ServeDeploySchema.model_validate(config).applications
    lineup = Lineup.resolve(application.args, gpu=None, cpus=1)
    assert lineup == Lineup.resolve(application.args, gpu=Gpu(80, gains_by_fp8=True), cpus=64)

    (group,) = spec(name)["rayClusterConfig"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    settings, pods = lineup.default, group["maxReplicas"]
    assert settings.gpus_per_node == gpus
    assert gpus - 1 < lineup.least_gpus <= gpus * group["minReplicas"]
    stages = (settings.features, settings.encoder, settings.decoder)
    assert sum(settings.gpus_of(stage) * stage.max_replicas for stage in stages) <= gpus * pods
    for deployment in application.deployments:
        scaling = getattr(settings, deployment.name.lower())
        assert scaling.min_replicas <= deployment.max_replicas_per_node * group["minReplicas"]
        assert scaling.max_replicas <= deployment.max_replicas_per_node * pods


@each_manifest
def test_the_image_and_the_manifest_keep_ray_private(name):
    dockerfile = (CLUSTER / DOCKERFILES[name]).read_text().replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:ENV|ARG) (.*)", dockerfile)
    variables = dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))
    cluster = spec(name)["rayClusterConfig"]
    assert privacy.ENVIRONMENT.items() <= variables.items()
    assert f"{variables['HOME']}/ray_bootstrap_config.yaml" in dockerfile
    assert variables["RAY_VERSION"] == cluster["rayVersion"]
    if cluster["rayVersion"].startswith("2.55"):
        assert PROXY_ENVIRONMENT.items() <= variables.items()
    (system_config,) = shlex.split(cluster["headGroupSpec"]["rayStartParams"]["system-config"])
    assert json.loads(system_config) == privacy.SYSTEM_CONFIG

    claim, policy = yaml.safe_load_all((CLUSTER / "common.yaml").read_text())
    for pod in pod_templates(name):
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert pod["spec"]["containers"][0]["volumeMounts"][0]["mountPath"] == f"{variables['HOME']}/.cache"


def test_the_manual_gives_serve_run_the_same_settings():
    manual = (ROOT / "docs/deployment.md").read_text()
    for variable, value in (privacy.ENVIRONMENT | privacy.ONE_MACHINE).items():
        assert f"{variable}={value}" in manual
    assert json.dumps(privacy.RUNTIME_ENV) in manual


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Of a real API server on loopback that has the CRD, and admits only pods of the `restricted` standard."""
    if not (crd := os.environ.get("KUBERAY_CRD")):
        pytest.skip("needs KUBERAY_CRD, the path of ray.io_rayservices.yaml, and etcd, kube-apiserver and kubectl")
    folder = tmp_path_factory.mktemp("kubernetes")
    with ExitStack() as probes:
        store, peer, port = (
            probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        )
    (folder / "tokens").write_text(f"{(token := os.urandom(16).hex())},test,test,system:masters")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    commands = (
        f"etcd --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store}"
        f" --listen-peer-urls=http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers=http://127.0.0.1:{store} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens"
        " --authorization-mode=RBAC --service-account-issuer=test --service-account-key-file=key"
        " --service-account-signing-key-file=key --disable-admission-plugins=ServiceAccount",
    )

    def run(*arguments, text=None):
        access = f"-s https://127.0.0.1:{port} --certificate-authority=apiserver.crt --token={token} --cache-dir=cache"
        command = ["kubectl", f"--kubeconfig={os.devnull}", *access.split(), *arguments]
        return subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)

    with ExitStack() as servers:
        for command in commands:
            process = servers.enter_context(subprocess.Popen(command.split(), cwd=folder))
            servers.callback(process.kill)
        while run("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted").returncode:
            assert process.poll() is None
            time.sleep(0.5)
        run("create", "-f", os.path.abspath(crd)).check_returncode()
        while run("get", "rayservices").returncode:
            time.sleep(0.5)
        yield lambda text: run("create", "--dry-run=server", "-f", "-", text=text)


@pytest.mark.parametrize("name", [*DOCKERFILES, "common.yaml"])
def test_kubernetes_accepts_the_manifest(kubectl, name):
    result = kubectl((CLUSTER / name).read_text())
    assert (result.returncode, result.stderr) == (0, "")


@each_manifest
def test_kubernetes_accepts_the_pods(kubectl, name):
    """The CRD knows a pod's fields, but not its rules, such as that a mount needs its volume."""
    for pod in pod_templates(name):
        pod["metadata"]["name"] = "pod"
        result = kubectl(json.dumps({"apiVersion": "v1", "kind": "Pod", **pod}))
        assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("field", ["authOptions", "idleTimeoutSeconds", "readinessProbe"])
def test_kubernetes_refuses_a_misspelt_field(kubectl, field):
    result = kubectl((CLUSTER / "rayservice.yaml").read_text().replace(field, field[:-1]))
    assert result.returncode
    assert re.search(rf'unknown field "[^"]*\.{field[:-1]}"', result.stderr)
