"""A real API server and Job controller on loopback, and a stand-in for the kubelet that runs pods as processes."""

import base64
import json
import os
import re
import subprocess
import time
from contextlib import ExitStack

from support.jobs import COMMAND
from support.programs import free_ports, program

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
LONG_AGO = "2020-01-01T00:00:00Z"  # for a pod's end, so that the controller does not back off


def wait_for(find, what):
    give_up = time.monotonic() + 180
    while not (found := find()):
        assert time.monotonic() < give_up, f"waited in vain for {what}"
        time.sleep(0.3)
    return found


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def start(self):
        folder, (client, peer, port) = self._folder, free_ports(3)
        subprocess.run([program("openssl"), "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
        (folder / "tokens").write_text("token,admin,admin,system:masters\n")
        config = {
            "clusters": [
                {"name": "c", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "u", "user": {"token": "token"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        }
        (folder / "config").write_text(
            json.dumps(config | {"apiVersion": "v1", "kind": "Config", "current-context": "x"})
        )
        store = f"http://127.0.0.1:{client}"
        self._serve(
            f"etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store} "
            f"--listen-peer-urls=http://127.0.0.1:{peer}"
        )
        self._serve(
            f"kube-apiserver --etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1 --cert-dir=certs "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount "
            "--token-auth-file=tokens --service-account-key-file=key --service-account-signing-key-file=key "
            "--service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.0.0.0/24"
        )
        wait_for(lambda: self.kubectl("get", "namespace", "default", check=False), "the API server")
        self._serve(
            "kube-controller-manager --kubeconfig=config --controllers=job --leader-elect=false "
            "--bind-address=127.0.0.1 --secure-port=0"
        )
        self.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *arguments, input=None, check=True):
        command = [
            program("kubectl"),
            f"--kubeconfig={self._folder / 'config'}",
            f"--cache-dir={self._folder / 'cache'}",
        ]
        done = subprocess.run([*command, *map(str, arguments)], input=input, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def waiting_pods(self, job, count):
        def find():
            pods = self.get("pods", "-l", f"job-name={job}", "--field-selector=status.phase=Pending")["items"]
            return pods if len(pods) == count else None

        pods = (
            Pod(self, pod, self._folder / pod["metadata"]["name"]) for pod in wait_for(find, f"{count} pods of {job}")
        )
        return sorted(pods, key=lambda pod: pod.index)

    def ending(self, job):
        def find():
            status = self.get("job", job)["status"]
            ends = [
                own for own in status.get("conditions", []) if own["type"] in ("Complete", "Failed", "FailureTarget")
            ]
            return ends and (ends[-1], status)

        return wait_for(find, f"the end of {job}")

    def _serve(self, line):
        name, *flags = line.split()
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        process = self.enter_context(
            subprocess.Popen([program(name), *flags], cwd=self._folder, stdout=log, stderr=log)
        )
        self.callback(process.kill)


class Pod:
    """Its mounts are folders below `root`, and paths in its arguments and variables are turned to those."""

    def __init__(self, cluster, pod, root):
        self._cluster, self._pod, self._root = cluster, pod, root
        (self._container,) = pod["spec"]["containers"]
        self.index = int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])

    def start(self, **environment):
        container, volumes = self._container, {own["name"]: own for own in self._pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            (folder := self._root / mount["mountPath"][1:]).mkdir(parents=True)
            if source := volumes[mount["name"]].get("configMap"):
                for name, text in self._cluster.get("configmap", source["name"])["data"].items():
                    (folder / name).write_text(text)
        own = {}
        for source in container.get("envFrom", []):
            own |= {
                name: base64.b64decode(data).decode()
                for name, data in self._cluster.get("secret", source["secretRef"]["name"])["data"].items()
            }
        for variable in container["env"]:
            if "value" in variable:
                own[variable["name"]] = self._local(variable["value"])
            elif field := variable["valueFrom"].get("fieldRef"):
                part, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
                own[variable["name"]] = self._pod["metadata"][part][key]
            else:
                assert variable["valueFrom"]["secretKeyRef"]["optional"]
        self._env = (
            {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | own | environment
        )
        command = [COMMAND, *map(self._local, container["args"])]
        self.process = self._cluster.enter_context(subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE))
        self._cluster.callback(self.process.kill)
        self.events = map(json.loads, self.process.stdout)
        return self

    def passes_its_probe(self):
        return subprocess.run(self._container["livenessProbe"]["exec"]["command"], env=self._env).returncode == 0

    def finish(self, disrupted=False):
        """Reports the process's own exit code. Returns the rest of its events, and its termination message."""
        events, log = list(self.events), self._root / self._container["terminationMessagePath"][1:]
        self.report(self.process.wait(), disrupted)
        return events, log.read_text() if log.exists() else ""

    def report(self, code, disrupted=False):
        state = {"terminated": {"exitCode": code, "startedAt": LONG_AGO, "finishedAt": LONG_AGO}}
        container = {
            "name": self._container["name"],
            "state": state,
            "image": "",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
        }
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True"}] * disrupted
        self._cluster.kubectl(
            "patch", "pod", self._pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status})
        )

    def _local(self, text):
        places = (
            *(mount["mountPath"] + "/" for mount in self._container["volumeMounts"]),
            self._container["terminationMessagePath"],
        )
        return f"{self._root}{text}" if text.startswith(places) else text
