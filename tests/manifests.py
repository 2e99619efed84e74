"""The RayService manifests in cluster/."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent
CLUSTER = ROOT / "cluster"
DOCKERFILES = {"rayservice.yaml": "Dockerfile", "rayservice-tensorrt.yaml": "Dockerfile.tensorrt"}


def spec(name):
    return yaml.safe_load((CLUSTER / name).read_text())["spec"]


def serve_config(name):
    return yaml.safe_load(spec(name)["serveConfigV2"])


def pod_templates(name):
    cluster = spec(name)["rayClusterConfig"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def on_a_cpu(config):
    """The config with what one small machine forces: the device, a small model, and one replica of each kind."""
    args = config["applications"][0]["args"]
    args.update(device="cpu", model="openai/whisper-tiny", precision="fp32")
    for stage in ("ingress", "features", "encoder", "decoder"):
        args[stage].update(min_replicas=1, max_replicas=1)
    args["decoder"]["batch_size"] = 16
    del config["http_options"]["host"]
    return config
