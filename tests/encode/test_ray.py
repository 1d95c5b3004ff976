"""The Ray engine, on a real cluster that uses only the loopback interface."""

import os
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from helpers import build_command_line, read_result_files, requires_python_3_14

from encode.engines import isolate_ray
from launch.demo_data import write_demo_dataset

# Ray relies on garbage collection to close files and processes, which emits warnings.
pytestmark = [pytest.mark.filterwarnings("ignore"), requires_python_3_14]


@pytest.fixture(scope="module")
def address():
    with isolate_ray():
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
    del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # Users do not set it.
    yield cluster.address
    cluster.shutdown()


def list_worker_processes():
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # The process may have exited.
            if "MapWorker" in "".join(process.cmdline()[:1]):
                workers.append(process)
    return workers


def test_functions_that_query_cloud_metadata_are_replaced_only_inside_the_block():
    with isolate_ray():
        from ray._private import node
        from ray._private.accelerators import tpu

        # They are only inspected, since calling an original would make a network request.
        assert node.Node.start_api_server.__module__ == "encode.engines"
        assert tpu._get_tpu_metadata.__module__ == "encode.engines"
    assert node.Node.start_api_server.__module__ == node.__name__
    assert tpu._get_tpu_metadata.__module__ == tpu.__name__


def test_two_nodes_give_same_store_despite_killed_worker(cli, address, tiny_clip, tmp_path):
    write_demo_dataset(tmp_path / "data", {"train": 1000, "dev": 30})
    (tmp_path / "data/img/00300.png").write_bytes(b"broken")
    flags = (f"--data={tmp_path / 'data'}", f"--encoder={tiny_clip}")
    cli("export", *flags, f"--out={tmp_path / 'local'}")
    ray_flags = ("--engine=ray", f"--ray_address={address}", f"--out={tmp_path / 'ray'}")
    with subprocess.Popen(
        build_command_line("export", *flags, *ray_flags), stderr=subprocess.PIPE, text=True
    ) as export_process:
        # The ids accumulate, as a worker may exit before the first chunk is saved.
        worker_ids = set()
        while not list(tmp_path.glob(".ray.partial/**/*.npz")):
            assert export_process.poll() is None, export_process.stderr.read()
            worker_ids |= {process.pid for process in list_worker_processes()}
            time.sleep(0.05)
        list_worker_processes()[0].kill()
        assert not (tmp_path / "ray").exists()
        log = export_process.stderr.read()
    assert export_process.returncode == 0, log
    assert "Ray runs 2 workers" in log
    assert len(worker_ids) >= 2  # A replaced worker has a new process id.
    local, ray = (read_result_files(tmp_path / name) for name in ("local", "ray"))
    assert local.keys() == ray.keys()
    for name, content in local.items():
        if name.stem in ("image", "text", "prompts"):
            vectors = (np.load(tmp_path / store / name) for store in ("local", "ray"))
            np.testing.assert_allclose(*vectors, atol=2e-3)
        else:
            assert ray[name] == content


def test_predict_starts_local_cluster_and_preserves_order(cli, meme_run, memes, tmp_path):
    table = memes / ".all.jsonl"
    table.write_text("".join((memes / f"{n}.jsonl").read_text() for n in ("train", "dev", "test")))
    flags = (f"--run={meme_run}", f"--data={table}", "--format=hateful_memes", "--noocr")
    result = subprocess.run(
        build_command_line("predict", *flags, "--engine=ray"), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    ray, local = (
        np.loadtxt(out.splitlines()[1:], delimiter=",")
        for out in (result.stdout, cli("predict", *flags).out)
    )
    np.testing.assert_allclose(ray[:, :2], local[:, :2], atol=2e-3)


def test_user_error_in_worker_has_no_traceback(address, meme_run, memes):
    flags = (f"--run={meme_run}", f"--data={memes / 'dev.jsonl'}", f"--ray_address={address}")
    result = subprocess.run(
        build_command_line("predict", *flags, "--engine=ray", "--variant=nope"),
        capture_output=True,
        text=True,
    )
    assert "Ray runs 1 workers" in result.stderr
    assert "has no variant nope" in result.stderr
    assert "Traceback" not in result.stderr
