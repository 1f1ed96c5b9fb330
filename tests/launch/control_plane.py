"""Kubernetes' own API server and Job controller, on the loopback. The tests do the kubelets' work."""

import contextlib
import json
import secrets
import signal
import socket
import ssl
import subprocess
import urllib.request

from tests.launch.network import require_programs
from tests.launch.platforms import INDEX
from tests.launch.scripts import wait_until

PODS = "/api/v1/namespaces/default/pods"
JOBS = "/apis/batch/v1/namespaces/default/jobs"


class ControlPlane:
    def __init__(self, folder, url, token):
        self._folder, self._url, self._token = folder, url, token

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(
            self._url + path, body and json.dumps(body).encode(), headers, method=method
        )
        trust = ssl.create_default_context(cafile=self._folder / "apiserver.crt")
        with urllib.request.urlopen(request, context=trust) as response:
            return json.load(response)

    def kubectl(self, *arguments, given=None):
        command = [
            "kubectl",
            "--kubeconfig",
            self._folder / "config",
            "--cache-dir",
            self._folder,
            *arguments,
        ]
        return subprocess.run(command, input=given, capture_output=True, text=True)

    def is_ready(self):
        with contextlib.suppress(OSError):
            return bool(self.request("GET", "/api/v1/namespaces/default"))
        return False


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def control_plane(folder):
    require_programs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    etcd, peer, port, token = *(_free_port() for _ in range(3)), secrets.token_hex()
    url, etcd = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{etcd}"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    config = {
        "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": "apiserver.crt"}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    plane = ControlPlane(folder, url, token)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(program, **flags):
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            process = subprocess.Popen([program, *words], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        start(
            "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder,
            token_auth_file="tokens",
            service_account_issuer=url,
            service_account_key_file="key",
            service_account_signing_key_file="key",
            disable_admission_plugins="ServiceAccount",
        )
        wait_until(plane.is_ready, (folder / "log").read_text, pause=0.5, timeout=120)
        start(
            "kube-controller-manager",
            kubeconfig="config",
            controllers="job",
            leader_elect="false",
            secure_port=0,
        )
        yield plane


class RunningJob:
    """A submitted Job. `start` runs one of its pods, and `wait_until` reports on them as their kubelets would."""

    def __init__(self, plane, job, start):
        self._plane, self._start = plane, start
        self._metadata = plane.request("POST", f"{JOBS}?fieldValidation=Strict", job)["metadata"]
        self._signalled = set()
        self.uid = self._metadata["uid"]
        self.nodes = {}
        """Of every pod that has started, by its name."""
        self.codes = {}
        """Of every pod that has ended."""

    def newest(self, index):
        return [name for name, node in self.nodes.items() if node.index == index][-1]

    def exit_codes(self, index):
        return [self.codes[name] for name, node in self.nodes.items() if node.index == index]

    def evict(self, index):
        name = self.newest(index)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self._plane.request("POST", f"{PODS}/{name}/eviction", eviction)

    def delete_pod(self, index):
        self._plane.request("DELETE", f"{PODS}/{self.newest(index)}")

    def lose_machine(self, index):
        """The pod ends with no signal, and is marked as the pod garbage collector marks it."""
        name = self.newest(index)
        self.nodes[name].vanish()
        self.codes[name] = None
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
        self._set_status(name, phase="Failed", conditions=[condition])

    def wait_until(self, condition):
        def explain():
            return "\n".join(
                f"{name}: {self.codes.get(name)}\n{it.console}" for name, it in self.nodes.items()
            )

        wait_until(lambda: self._tend_pods() or condition() or self._ending(), explain, pause=0.2)
        assert condition(), explain()

    def ends(self):
        """Wait for the end, and return the reason that the controller gives."""
        self.wait_until(self._ending)
        return self._ending()

    def remove(self):
        self._plane.request("DELETE", f"{JOBS}/{self._metadata['name']}?propagationPolicy=Background")
        for node in self.nodes.values():
            node.vanish()

    def _ending(self):
        conditions = self._plane.request("GET", f"{JOBS}/{self._metadata['name']}")["status"].get(
            "conditions", []
        )
        return next((it["reason"] for it in conditions if it["type"] in ("Complete", "Failed")), None)

    def _set_status(self, name, **status):
        self._plane.request("PATCH", f"{PODS}/{name}/status", {"status": status})

    def _tend_pods(self):
        selector = f"labelSelector=batch.kubernetes.io/controller-uid%3D{self.uid}"
        for pod in self._plane.request("GET", f"{PODS}?{selector}")["items"]:
            name = pod["metadata"]["name"]
            if name in self.codes:
                continue
            if name not in self.nodes:
                target = {"name": f"node{pod['metadata']['annotations'][INDEX]}"}
                self._plane.request(
                    "POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": target}
                )
                self.nodes[name] = self._start(pod)
                self._set_status(name, phase="Running")
            elif (code := self.nodes[name].process.poll()) is not None:
                self.codes[name] = code
                container = {"name": "node", "state": {"terminated": {"exitCode": code}}}
                self._set_status(name, phase="Failed" if code else "Succeeded", containerStatuses=[container])
            elif "deletionTimestamp" in pod["metadata"] and name not in self._signalled:
                self._signalled.add(name)
                self.nodes[name].send(signal.SIGTERM)
