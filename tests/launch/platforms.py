"""The nodes of Kubernetes, Kubeflow and SkyPilot: each runs its manifest's command on one of two hosts."""

import contextlib
import copy
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import yaml

from tests.launch.network import HOSTS
from tests.launch.scripts import LAUNCH, ROOT, Script

INDEX = "batch.kubernetes.io/job-completion-index"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def manifest(platform):
    """The documents of a Kubernetes manifest, by kind."""
    return {it["kind"]: it for it in yaml.safe_load_all((LAUNCH / f"{platform}.yaml").read_text())}


def job_of(platform):
    """The platform's Job, and its headless Service."""
    documents = manifest(platform)
    if platform == "kubernetes":
        return documents["Job"], documents["Service"]
    return _as_kubeflow_builds(documents["TrainJob"], documents["TrainingRuntime"])


def _as_kubeflow_builds(train_job, runtime):
    """What Trainer 2.3's torch plugin and JobSet 0.12 make of a TrainJob, as their source says."""
    name, trainer = train_job["metadata"]["name"], train_job["spec"]["trainer"]
    assert train_job["spec"]["runtimeRef"] == {"kind": runtime["kind"], "name": runtime["metadata"]["name"]}
    assert runtime["spec"]["mlPolicy"] == {"torch": {}}
    [replicated] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    job = copy.deepcopy(replicated["template"]) | {"apiVersion": "batch/v1", "kind": "Job"}
    assert job["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    job["metadata"]["name"] = f"{name}-{replicated['name']}-0"
    job["spec"] |= dict.fromkeys(("completions", "parallelism"), trainer["numNodes"])
    selector = {"jobset.sigs.k8s.io/jobset-name": name}
    job["spec"]["template"]["metadata"] = {"labels": selector}
    pod = job["spec"]["template"]["spec"]
    pod["subdomain"] = name
    [container] = (it for it in pod["containers"] if it["name"] == "node")
    container |= {key: trainer[key] for key in ("image", "command", "args")}
    container["resources"] = trainer["resourcesPerNode"]
    container["env"] += [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": "auto"},
        {
            "name": "PET_NODE_RANK",
            "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}},
        },
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    headless = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True}
    return job, {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": headless}


def pod_of(job, index, uid):
    """A pod as the Job controller makes it. test_kubernetes.py takes them from the real one."""
    pod, name = copy.deepcopy(job["spec"]["template"]), job["metadata"]["name"]
    labels = {"batch.kubernetes.io/controller-uid": uid, "batch.kubernetes.io/job-name": name}
    pod["metadata"] = {"labels": pod.get("metadata", {}).get("labels", {}) | labels}
    pod["metadata"]["annotations"] = {INDEX: str(index)}
    pod["spec"]["hostname"] = f"{name}-{index}"
    pod["spec"]["containers"][0]["env"].append({"name": "JOB_COMPLETION_INDEX", "value": str(index)})
    return pod


class Node(Script):
    """A command as the first process of a container, which takes the others with it."""

    def __init__(self, network, index, folder, command, env):
        isolate = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        env = {"NPROC_PER_NODE": 1, "TMPDIR": network.private, **env}
        super().__init__(*network.on(HOSTS[index]), *isolate, "env", f"--chdir={folder}", *command, **env)
        self.index, self.disk = index, network.disk(HOSTS[index])

    def processes(self):
        """Those in the container, its first process first."""
        with contextlib.suppress(psutil.Error):
            outer = psutil.Process(self.process.pid)
            [isolating] = outer.children()
            return isolating.children(recursive=True)
        return []

    def send(self, number, *, to_all=False):
        for process in self.processes()[: None if to_all else 1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def vanish(self):
        self.send(signal.SIGKILL)
        self.process.wait()


def _fresh_disk(network, index):
    disk = network.disk(HOSTS[index])
    for path in disk.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return disk


def start_pod(network, pod, service, settings, flags=(), **env):
    """Do a kubelet's and the DNS's work for a pod. The image's and the volumes' paths are moved."""
    spec, metadata = pod["spec"], pod["metadata"]
    [container] = spec["containers"]
    index = int(metadata["annotations"][INDEX])
    disk, moved = _fresh_disk(network, index), {"/opt/qlora": ROOT}
    volumes = {it["name"]: it for it in spec["volumes"]}
    for mount in container["volumeMounts"]:
        (disk / mount["name"]).mkdir()
        moved[mount["mountPath"]] = network.private / mount["name"]
        if "configMap" in volumes[mount["name"]]:
            (disk / mount["name"] / "run.yaml").write_text(json.dumps(settings, default=str))

    def move(word):
        flag, equals, path = word.rpartition("=")
        old = next((it for it in moved if path.startswith(it)), None)
        return f"{flag}{equals}{moved[old]}{path.removeprefix(old)}" if old else word

    fields = {
        f"metadata.{kind}['{key}']": value
        for kind in ("labels", "annotations")
        for key, value in metadata[kind].items()
    }
    for it in container["env"]:
        env[it["name"]] = (
            move(it["value"]) if "value" in it else fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
        )

    assert service["spec"]["clusterIP"] == "None" and service["metadata"]["name"] == spec["subdomain"]
    assert service["spec"]["selector"].items() <= metadata["labels"].items()
    with (network.folder / "hosts").open("a") as hosts:
        for prefix in ("", "::ffff:"):
            hosts.write(f"{prefix}{ADDRESSES[index]} {spec['hostname']}.{spec['subdomain']}\n")
    command = [*map(move, container["command"] + container["args"]), *flags]
    return Node(network, index, move(container["workingDir"]), command, env)


def start_sky_node(network, index, task_id, settings, remote_dir, **env):
    """Run skypilot.yaml's `run` as SkyPilot does. This environment stands in for the one that `setup` makes."""
    task = yaml.safe_load((LAUNCH / "skypilot.yaml").read_text())
    home = _fresh_disk(network, index)
    shutil.copytree(LAUNCH, home / "sky_workdir" / "launch")
    (home / "sky_workdir" / "run.yaml").write_text(json.dumps(settings, default=str))
    (home / "qlora-venv" / "bin").mkdir(parents=True)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    (home / "qlora-venv" / "bin" / "activate").write_text(f"export PATH='{path}'; unset PYTHON\n")
    env |= task["envs"] | {
        "HOME": network.private,
        "REMOTE_DIR": remote_dir,
        "SKYPILOT_NUM_NODES": task["num_nodes"],
        "SKYPILOT_NODE_RANK": index,
        "SKYPILOT_NODE_IPS": "\n".join(ADDRESSES),
        "SKYPILOT_TASK_ID": task_id,
    }
    return Node(network, index, network.private / "sky_workdir", ["bash", "-c", task["run"]], env)
