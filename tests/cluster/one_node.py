"""This rig is a real cluster. It runs under scripts/isolated.sh, so it takes the usual paths."""

import json
import secrets
import subprocess
import time
from pathlib import Path

from tests.cluster import images

NAME = "node"
ADDRESS = "198.18.0.1"
"""It is on the loopback interface. The kubelet refuses one from 127.0.0.0/8."""

_STATE, _LOGS = Path("/var/lib/cluster"), Path("/var/log")
_KUBECONFIG = _STATE / "kubeconfig"
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.TENANT}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{_STATE}/cni" }}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.18.1.0/24"}}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "evictionHard": {"memory.available": "100Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": f"{_STATE}/volume-plugins",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert done.returncode == 0, f"{command}: {done.stderr.decode()}"
    return done.stdout.decode()


def succeeds(*command):
    return subprocess.run(command, capture_output=True, timeout=120).returncode == 0


def write(name, content):
    (path := _STATE / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


class Cluster:
    def __init__(self):
        self._programs = {}

    def start(self):
        run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
        self._start_control_plane()
        write("cni/pods.conflist", _NETWORK)
        self._spawn("containerd", config=write("containerd.toml", _CONTAINERD))
        self.until(lambda: succeeds("ctr", "version"))
        for archive in images.archives(_STATE):
            run("ctr", "--namespace", "k8s.io", "images", "import", "-", input=archive)
        self._start_kubelet()
        self.until(lambda: self.get("nodes")["items"] and not self.node()["spec"].get("taints"))
        self.until(lambda: self.get("serviceaccounts")["items"])

    def stop(self):
        for process in self._programs.values():
            process.kill()
            process.wait()

    def restart_kubelet(self):
        self._programs["kubelet"].terminate()
        self._programs["kubelet"].wait()
        self._start_kubelet()

    def kubectl(self, *words, manifests=None):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        command = ["kubectl", f"--kubeconfig={_KUBECONFIG}", f"--cache-dir={_STATE}/cache", *words]
        if manifests:
            return run(*command, "--filename=-", input=json.dumps(listed).encode())
        return run(*command)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def node(self):
        return self.get("node", NAME)

    def until(self, condition, seconds=120):
        """Return what made it true."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            ended = [name for name, process in self._programs.items() if process.poll() is not None]
            assert not ended, (_LOGS / f"{ended[0]}.log").read_text()[-4000:]
            assert time.monotonic() < deadline, self._diagnosis()
            time.sleep(0.5)
        return result

    def _diagnosis(self):
        logs = [_LOGS / "kubelet.log", *_LOGS.glob("pods/*/*/*.log")]
        tails = [f"{path}:\n{path.read_text()[-2000:]}" for path in logs if path.exists()]
        return "\n".join(["it never happened", self.kubectl("events", "-A")[-3000:], *tails])

    def _spawn(self, program, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with (_LOGS / f"{program}.log").open("a") as log:
            self._programs[program] = subprocess.Popen([program, *flags], stdout=log, stderr=log)

    def _start_control_plane(self):
        token, etcd, server = secrets.token_hex(), "http://127.0.0.1:2379", "https://127.0.0.1:6443"
        key = write("accounts.key", run("openssl", "genrsa", "2048"))
        self._spawn(
            "etcd",
            data_dir=_STATE / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls="http://127.0.0.1:2380",
        )
        self._spawn(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address=ADDRESS,
            cert_dir=_STATE,
            authorization_mode="RBAC",
            token_auth_file=write("tokens", f"{token},admin,admin,system:masters\n"),
            service_account_issuer=server,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="198.18.2.0/24",
            kubelet_preferred_address_types="InternalIP",
        )
        where = {"server": server, "certificate-authority": f"{_STATE}/apiserver.crt"}
        access = {
            "clusters": [{"name": "it", "cluster": where}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        write(
            "kubeconfig", {"apiVersion": "v1", "kind": "Config", "current-context": "it"} | access
        )
        self.until(
            lambda: succeeds("kubectl", f"--kubeconfig={_KUBECONFIG}", "get", "--raw=/readyz")
        )
        client = {"kubeconfig": _KUBECONFIG, "leader_elect": "false", "secure_port": 0}
        self._spawn("kube-scheduler", **client)
        controllers = "daemonset,garbagecollector,nodelifecycle,serviceaccount"
        self._spawn("kube-controller-manager", controllers=controllers, **client)

    def _start_kubelet(self):
        self._spawn(
            "kubelet",
            config=write("kubelet.json", _KUBELET),
            kubeconfig=_KUBECONFIG,
            hostname_override=NAME,
            node_ip=ADDRESS,
        )
