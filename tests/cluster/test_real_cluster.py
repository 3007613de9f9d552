"""These tests run the chart and the plugin on a real cluster, over a fake driver and NVML.

The node has two GPUs, with a pool of 3 GiB on each. `make test-cluster` runs this.
"""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.cluster import images
from tests.cluster.one_node import NAME, Cluster, run
from tests.support.backends import ROOT
from tests.support.daemon_on_the_fake import uuid_of

RESOURCE = "overspill.dev/gpu-memory"
MIB = 1 << 20
FEATURES = Path("/var/lib/features")
SYSTEM = "--namespace=kube-system"


def render(*settings):
    chart = ["overspill", ROOT / "deploy/chart", SYSTEM, "--kube-version=1.34"]
    settings = ("image.repository=localhost/overspill", *settings)
    text = run("helm", "template", *chart, *(f"--set={setting}" for setting in settings))
    return list(filter(None, yaml.safe_load_all(text)))


def container(gibibytes, mebibytes=0, mode="stay", name="main", memory="4Gi"):
    resources = {"limits": {RESOURCE: gibibytes, "memory": memory}, "requests": {"memory": "16Mi"}}
    arguments = [str(mebibytes), mode]
    return {"name": name, "image": images.TENANT, "args": arguments, "resources": resources}


class Node(Cluster):
    def install(self):
        """Install the chart as it is, but for mounts of the Python that its image would have."""
        images.FAULTS.mkdir()
        manifests = render("pool=3GiB", f"hostPaths.features={FEATURES}")
        pod = next(m for m in manifests if m["kind"] == "DaemonSet")["spec"]["template"]["spec"]
        for number, path in enumerate(images.BORROWED):
            pod["volumes"].append({"name": f"host-{number}", "hostPath": {"path": path}})
            mount = {"name": f"host-{number}", "mountPath": path}
            mount["readOnly"] = path != str(images.FAULTS)
            pod["containers"][0]["volumeMounts"].append(mount)
        self.kubectl("label", "node", NAME, "nvidia.com/gpu.present=true")
        self.kubectl("apply", manifests=manifests)

    def offers(self, gibibytes):
        self.until(lambda: self.node()["status"]["allocatable"].get(RESOURCE) == str(gibibytes))

    def plugin(self):
        def ready():
            pods = self.get("pods", SYSTEM)["items"]
            statuses = [(p, s) for p in pods for s in p["status"].get("containerStatuses", ())]
            return next((pod for pod, status in statuses if status["ready"]), None)

        return self.until(ready)

    def replace_plugin(self):
        self.kubectl("delete", "pod", SYSTEM, self.plugin()["metadata"]["name"])
        self.plugin()

    def tenants(self):
        asking = ("daemonset/overspill", "--", "overspill", "status", "--json")
        status = json.loads(self.kubectl("exec", SYSTEM, *asking))
        return {tenant["name"]: tenant for tenant in status["tenants"]}

    def shows(self, pod, **mebibytes):
        wanted = {f"{key}_bytes": value * MIB for key, value in mebibytes.items()}
        name = f"default/{pod}/main"
        self.until(lambda: wanted.items() <= self.tenants().get(name, {}).items())

    def create(self, name, main, **others):
        """It runs as nobody, with no capability, on a read-only image."""
        spec = {"restartPolicy": "Never", "automountServiceAccountToken": False} | others
        main["securityContext"] = {
            "runAsUser": 65534,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        self.kubectl("create", manifests=[pod | {"spec": spec | {"containers": [main]}}])

    def reaches(self, pod, phase):
        self.until(lambda: self.get("pod", pod)["status"]["phase"] == phase)
        return self.get("pod", pod)["status"]

    def stays_pending(self, pod):
        """Return why the pod cannot be scheduled."""
        conditions = self.until(lambda: self.get("pod", pod)["status"].get("conditions"))
        assert conditions[0].get("reason") == "Unschedulable"
        return conditions[0]["message"]

    def output(self, pod):
        self.reaches(pod, "Running")
        return self.until(lambda: self.kubectl("logs", pod))


@pytest.fixture(scope="module")
def cluster():
    if "CLUSTER_STATE" not in os.environ:
        pytest.exit("These tests take over /var/lib and /run. Start them with make test-cluster.")
    cluster = Node()
    try:
        cluster.start()
        cluster.install()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def node(cluster):
    cluster.offers(6)
    cluster.plugin()
    yield cluster
    cluster.kubectl("delete", "pods", "--all")
    cluster.until(lambda: not cluster.tenants())


def test_the_charts_plugin_is_accepted_and_advertises_the_pools(node):
    assert node.node()["status"]["capacity"][RESOURCE] == "6"
    address = node.plugin()["status"]["podIP"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = direct.open(f"http://{address}:9477/metrics", timeout=30).read().decode()
    assert f'overspill_device_pool_bytes{{device="{uuid_of(1)}"}} 3.221225472e+09' in metrics
    labels = (FEATURES / "overspill").read_text().split()
    node.kubectl("label", "node", NAME, *labels)  # Node Feature Discovery would do this.
    assert node.node()["metadata"]["labels"]["overspill.dev/largest-request-gib"] == "3"


def test_the_api_server_accepts_the_charts_variants_and_the_example(node):
    check = ("create", "--dry-run=server", "--validate=strict")
    variants = [
        ["cdi.enabled=true", "runtimeClassName=nvidia", "hostLimit=8GiB", "podAnnotations.a=b: c"],
        ["metrics.enabled=false", "nodeLabels.enabled=false", "imagePullSecrets[0].name=mine"],
    ]
    for settings in variants:
        manifests = render(*settings)
        for manifest in manifests:
            manifest["metadata"]["name"] = "variant"
        assert node.kubectl(*check, manifests=manifests).count("created") == 2
    assert "created" in node.kubectl(*check, f"--filename={ROOT}/deploy/example-pod.yaml")


@pytest.mark.parametrize("setting", ["policy=fair", "hostLimit=50%", "pol=1", "image.repository="])
def test_the_chart_names_a_wrong_value(setting):
    command = ["helm", "template", ROOT / "deploy/chart", "--set=image.repository=x"]
    done = subprocess.run([*command, f"--set={setting}"], capture_output=True, text=True)
    assert done.returncode
    assert setting.partition("=")[0] in done.stderr


def test_the_scheduler_fills_the_node_and_the_next_pod_waits(node):
    for number, gibibytes in enumerate((2, 1, 3)):
        node.create(f"pod-{number}", container(gibibytes))
    for number in range(3):
        node.reaches(f"pod-{number}", "Running")
    node.shows("pod-2", quota=3072)
    gpus = [tenant["device"] for _, tenant in sorted(node.tenants().items())]
    assert gpus[0] == gpus[1] != gpus[2]
    node.create("next", container(1))
    assert f"Insufficient {RESOURCE}" in node.stays_pending("next")
    node.kubectl("delete", "pod", "pod-1")
    node.reaches("next", "Running")
    node.shows("next", quota=1024)
    assert "default/pod-1/main" not in node.tenants()


def test_a_pod_with_an_old_glibc_and_no_python_borrows_and_then_spills(node):
    node.create("borrower", container(1, 1536))
    assert node.output("borrower") == "holds 1536 MiB on glibc 2.28\n"
    node.shows("borrower", quota=1024, resident=1536, borrowed=512)
    node.create("owner", container(2, 2048))
    node.shows("owner", quota=2048, resident=2048)
    node.shows("borrower", resident=1024, spilled=512)
    node.kubectl("delete", "pod", "owner")
    node.shows("borrower", resident=1536)
    assert node.get("pod", "borrower")["status"]["phase"] == "Running"


def test_allocating_fails_before_the_pods_memory_limit_is_passed(node):
    """This holds even for a process that has lost its environment."""
    node.create("greedy", container(1, 4096, "bare", memory="520Mi"))
    beyond_the_quota = 512 - 128  # This is in whole pieces, less the reserve.
    assert f"holds {1024 + beyond_the_quota} MiB" in node.output("greedy")
    node.shows("greedy", pinned=beyond_the_quota)


def test_tenants_outlast_the_plugin_and_the_plugin_the_kubelet(node):
    node.create("job", container(2, 512))
    node.shows("job", quota=2048, resident=512)
    node.replace_plugin()
    node.shows("job", quota=2048, resident=512, traffic=0)
    node.restart_kubelet()
    (log,) = Path("/var/log/pods").glob(f"*{node.plugin()['metadata']['uid']}/daemon/*.log")
    node.until(lambda: log.read_text().count("registered") == 2)
    node.offers(6)
    node.create("later", container(1, 64))
    node.shows("later", quota=1024, resident=64)
    node.shows("job", quota=2048, resident=512, traffic=0)
    assert node.get("pod", "job")["status"]["phase"] == "Running"


def test_an_init_container_is_a_tenant_and_a_finished_pod_is_none(node):
    first = container(2, 2048, "once", name="first", memory="130Mi")  # Nothing can spill.
    node.create("job", container(1, 64, "once"), initContainers=[first])
    node.reaches("job", "Succeeded")
    assert node.kubectl("logs", "job", "--container=first") == "holds 2048 MiB on glibc 2.28\n"
    node.until(lambda: not node.tenants())


def test_a_fatal_xid_takes_a_gpu_out(node):
    (images.FAULTS / "xid-0").write_text("79")
    node.offers(3)
    node.create("job", container(1))
    node.shows("job", quota=1024)
    assert node.tenants()["default/job/main"]["device"] == uuid_of(1)
    node.replace_plugin()


def test_a_pod_whose_init_container_took_too_full_a_gpu_runs_when_it_is_replaced(node):
    node.create("filler", container(2))
    node.reaches("filler", "Running")
    first = [container(1, 0, "once", name="first")]
    node.create("split", container(3), initContainers=first)
    assert "init container took" in node.reaches("split", "Failed")["message"]
    node.offers(5)
    node.create("again", container(3), initContainers=first)
    node.reaches("again", "Running")
    node.shows("again", quota=3072)
    node.replace_plugin()


def test_a_request_never_spans_two_gpus_and_its_replacement_waits(node):
    for name in ("left", "right"):
        node.create(name, container(2))
        node.reaches(name, "Running")
    node.create("split", container(2))
    assert "no one GPU has 2 GiB free" in node.reaches("split", "Failed")["message"]
    node.offers(5)
    node.create("again", container(2))
    assert f"Insufficient {RESOURCE}" in node.stays_pending("again")
    node.kubectl("delete", "pod", "left")
    node.reaches("again", "Running")
