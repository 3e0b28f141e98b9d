"""The manifests fit their published schemas, and their commands take a replaced pod back.

No cluster runs. A pod is a network namespace, and the cluster's DNS is a hosts file.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from kubeflow_trainer_api import models
from support.hosts import address_of, make_hosts
from support.processes import Processes

ROOT = Path(__file__).parents[2]
PODS, PATIENCE = 3, 300


def documents(name):
    return list(yaml.safe_load_all((ROOT / "examples/cluster" / name).read_text()))


def test_the_job_fits_the_schema_of_kubernetes():
    for document in documents("job.yaml"):
        kubernetes_validate.validate(document, "1.33", strict=True)


def test_the_train_job_fits_the_schema_of_kubeflow():
    for document in documents("trainjob.yaml"):
        model = getattr(models, "TrainerV1alpha1" + document["kind"])
        assert model.from_dict(document).to_dict() == document  # Unknown fields would be dropped.


def indexed_pod(index):
    """The pod's name, its container, and the variables that the cluster gives it."""
    container = documents("job.yaml")[1]["spec"]["template"]["spec"]["containers"][0]
    return f"train-{index}.train", container, {"NODE_RANK": str(index)}


def kubeflow_pod(index):
    job = documents("trainjob.yaml")[0]["spec"]["template"]["spec"]["replicatedJobs"][0]
    container = job["template"]["spec"]["template"]["spec"]["containers"][0]
    variables = {"NNODES": str(PODS), "NODE_RANK": str(index), "NPROC_PER_NODE": "auto"}
    variables |= {"MASTER_ADDR": "train-node-0-0.train", "MASTER_PORT": "29500"}
    return f"train-node-0-{index}.train", container, {f"PET_{k}": v for k, v in variables.items()}


@pytest.mark.parametrize(("pod", "victim"), [(indexed_pod, 0), (kubeflow_pod, 1)])
def test_a_replaced_pod_rejoins(pod, victim, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, __file__]
    subprocess.run([*isolated, pod.__name__, str(victim), tmp_path], check=True, timeout=PATIENCE)
    logs = [path.read_text() for path in tmp_path.glob("*.log")]
    results = re.findall(r"test accuracy (8\d).* weights (\w+)", "".join(logs))
    assert len(results) == PODS and len(set(results)) == 1, logs
    assert len(logs) == PODS + 1


def run_cluster(pod, victim, folder):
    """The replacement has the victim's name, but another address."""
    make_hosts(count=PODS + 1)
    hosts, places = folder / "hosts", {}
    hosts.touch()
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)

    def start(index, host):
        name, container, variables = pod(index)
        places[name] = address_of(host)
        hosts.write_text("".join(f"{address} {name}\n" for name, address in places.items()))
        command = [
            re.sub(r"\$\((\w+)\)", lambda x: variables[x[1]], w) for w in container["command"]
        ]
        with open(folder / f"{host}.log", "w") as log:
            variables["RINGMEND_TOKEN"] = "the secret of the test's own cluster"
            netns = ["ip", "netns", "exec", f"host{host}"]
            return pods.start([*netns, *command], variables, cwd=ROOT, stdout=log, stderr=log)

    def wait_for(text):
        deadline = time.monotonic() + PATIENCE
        while not any(text in path.read_text() for path in folder.glob("*.log")):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with Processes() as pods:
        running = [start(index, index) for index in range(PODS)]
        wait_for("step 100 ")
        running[victim].kill()
        wait_for("ranks 2")
        running[victim] = start(victim, PODS)
        assert [each.wait() for each in running] == [0] * PODS


if __name__ == "__main__":
    run_cluster(globals()[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
