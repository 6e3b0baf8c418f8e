"""Fits on `dask scheduler` and `dask worker` processes started by deploy/node.sh, with a mock S3 server."""

import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import s3fs
from distributed import Client, Security

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import parse_summary, run_command
from workflows.processes import DCQ, Processes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("remote")]

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRET = "a-secret-that-must-not-leak"
UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


class Site:
    """A TLS cluster of two workers. Where Linux allows it, they cannot access `private_directory`."""

    def __init__(self, processes, root):
        self.processes = processes
        self.private_directory = root / "private"
        self.shared_directory = root / "shared"
        self.private_directory.mkdir()
        self.shared_directory.mkdir()
        subprocess.run([DEPLOY / "make-certificates.sh", root / "tls"], check=True, capture_output=True)
        self.is_isolated = shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0
        worker_command = [DEPLOY / "node.sh", root / "tls" / "worker", "worker"]
        if self.is_isolated:
            mount_script = 'mount -t tmpfs none "$0" && exec "$@"'
            worker_command = [*UNSHARE, "sh", "-c", mount_script, self.private_directory, *worker_command]
        self.scheduler = processes.start_scheduler(
            command=[DEPLOY / "node.sh", root / "tls" / "scheduler", "scheduler"]
        )
        self.start_worker = lambda **environment: processes.start_worker(worker_command, **environment)
        self.workers = [self.start_worker(), self.start_worker()]
        ca, cert, key = (str(root / "tls" / "client" / f"{name}.pem") for name in ("ca", "cert", "key"))
        self.tls_options = ["--tls-ca-file", ca, "--tls-cert", cert, "--tls-key", key]
        self.options = ["--scheduler", processes.address, *self.tls_options]
        security = Security(tls_ca_file=ca, tls_client_cert=cert, tls_client_key=key)
        self.client = Client(processes.address, security=security, set_as_default=False)
        self.client.wait_for_workers(2)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    s3_environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with Processes(root / "logs", **s3_environment) as processes, pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment.items():
            patch.setenv(name, value)
        server = processes.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
        site = Site(processes, root)
        wait_until(lambda: "Running on" in processes.read_log(server))
        s3fs.S3FileSystem().mkdir("results")
        with site.client:
            yield site


@pytest.fixture
def source(site, samples):
    np.save(site.private_directory / "samples.npy", samples)
    return site.private_directory / "samples.npy"


def assert_solved(store, samples):
    oracle.assert_optimal(
        dcq.open_result(store), oracle.compute_covariance(samples), oracle.make_weights(0.3, 40)
    )


def test_fit_works_when_workers_cannot_access_the_input_or_store(site, source, samples):
    if not site.is_isolated:
        pytest.skip("This system does not let a user hide a directory from a process.")
    assert not any(site.client.run(source.exists).values())
    store = site.private_directory / "run.zarr"
    outcome = run_command("fit", source, "--alpha", 0.3, "--levels", 1, "--out", store, *site.options)
    assert outcome.exit_code == 0
    assert_solved(store, samples)
    assert run_command("check", store, source, *site.options).exit_code == 0

    outcome = run_command(
        "fit", source, "--alpha", 0.3, "--out", site.private_directory / "new", "--detach", *site.options
    )
    assert outcome.exit_code == 2
    assert "cannot reach" in outcome.stderr
    assert not (site.private_directory / "new").exists()


def test_dashboard_shows_a_fit_on_a_tls_cluster(site, source, tmp_path, browser_page):
    browser_page.goto(site.client.dashboard_link.replace("status", "dcq"))
    rows = parse_summary(
        run_command("fit", source, "--alpha", 0.31, "--out", tmp_path / "s", *site.options).stdout
    )
    browser_page.get_by_role("row", name=f"Proven gap {rows['Proven gap']}").wait_for()


def test_scheduler_address_is_read_from_a_file_or_dask_config(site, source, tmp_path):
    arguments = ["fit", source, "--alpha", 0.3, "--overwrite", "--out", tmp_path / "s"]
    link = site.client.dashboard_link.replace("status", "dcq")
    outcome = run_command(*arguments, "--scheduler-file", site.processes.scheduler_file, *site.tls_options)
    assert link in outcome.stderr
    files = dict(zip(["ca-file", "client.cert", "client.key"], site.tls_options[1::2], strict=True))
    configuration = {f"distributed.comm.tls.{name}": file for name, file in files.items()}
    with dask.config.set(configuration | {"scheduler-address": site.processes.address}):
        outcome = run_command(*arguments)
    assert outcome.exit_code == 0
    assert link in outcome.stderr
    assert "no scheduler file" in run_command(*arguments, "--scheduler-file", tmp_path / "absent.json").stderr


@pytest.mark.parametrize(
    "credentials", ["unencrypted", "no certificate", "only the CA", "untrusted certificate"]
)
def test_client_without_a_valid_certificate_is_rejected(site, source, tmp_path, monkeypatch, credentials):
    monkeypatch.setattr("dcq_dask.execution.client.CONNECT_TIMEOUT_SECONDS", 1)
    subprocess.run([DEPLOY / "make-certificates.sh", tmp_path / "other"], check=True, capture_output=True)
    untrusted = tmp_path / "other" / "client"
    address = site.processes.address.replace("tls", "tcp" if credentials == "unencrypted" else "tls")
    options = {
        "only the CA": site.tls_options[:2],
        "untrusted certificate": [
            *site.tls_options[:2],
            "--tls-cert",
            untrusted / "cert.pem",
            "--tls-key",
            untrusted / "key.pem",
        ],
    }.get(credentials, [])
    outcome = run_command(
        "fit", source, "--alpha", 0.3, "--out", tmp_path / "s", "--scheduler", address, *options
    )
    assert outcome.exit_code == 2
    assert "Cannot reach the scheduler" in outcome.stderr


def test_s3_store_works_without_leaking_credentials(site, source, samples):
    store = "s3://results/attached.zarr"
    arguments = ["fit", source, "--alpha", 0.3, "--levels", 1, "--out", store, *site.options]
    assert run_command(*arguments).exit_code == 0
    assert "exists" in run_command(*arguments).stderr
    outcome = run_command(*arguments, "--overwrite")
    assert outcome.exit_code == 0
    assert_solved(store, samples)
    s3 = s3fs.S3FileSystem(skip_instance_cache=True)
    files = s3.cat(s3.find(store))
    assert not any("/job/" in name for name in files)
    texts = [outcome.output, repr(files), repr(site.client.get_events())]
    texts += [site.processes.read_log(process) for process in (site.scheduler, *site.workers)]
    texts.append(urllib.request.urlopen(site.client.dashboard_link.replace("status", "dcq")).read().decode())
    assert not any(SECRET in text for text in texts)


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@absent/run", f"nonsense://host/run?token={SECRET}"])
def test_credentials_in_a_url_are_redacted(site, source, url):
    for outcome in (
        run_command("fit", source, "--alpha", 0.3, "--out", url, *site.options),
        run_command("show", url),
    ):
        assert outcome.exit_code == 2
        assert "***" in outcome.stderr
        assert SECRET not in outcome.output


def test_detached_job_survives_loss_of_its_client_and_driver(site, tmp_path):
    samples = datasets.smooth_field(80, 5000)
    store = "s3://results/detached.zarr"
    np.save(tmp_path / "field.npy", samples)
    command = [*DCQ, "fit", tmp_path / "field.npy", "--alpha", 0.4, "--out", store, "--detach", *site.options]
    command += ["--levels", 1]
    assert site.processes.start(*command).wait() == 0
    files = s3fs.S3FileSystem(use_listings_cache=False)
    wait_until(lambda: files.glob(f"{store}/job/block-*"))
    show_outcome = run_command("show", store)
    assert show_outcome.exit_code == 4
    assert "running" in show_outcome.stdout

    driver_pid = json.loads(files.cat(f"{store}/job/claim-2.json"))["process"][1]
    (driver_worker,) = (worker for worker in site.workers if worker.pid == driver_pid)
    driver_worker.kill()
    site.workers[site.workers.index(driver_worker)] = site.start_worker()
    result = dcq.Submission(store).result(timeout=120)
    assert any(event.stage == "resume" for event in result.history)
    assert result.objective == pytest.approx(dcq.fit(samples, 0.4).objective, abs=5000e-6)
    assert run_command("show", store).exit_code == 0


def test_detached_failure_is_reported_and_preserves_the_earlier_result(site, samples):
    store = site.shared_directory / "failed.zarr"
    dcq.fit(samples, 0.3, store=store)
    job = dcq.submit(
        np.where(samples > 2, np.nan, samples), 0.3, client=site.client, store=store, overwrite=True
    )
    with pytest.raises(dcq.JobError, match="missing values"):
        job.result(timeout=60)
    show_outcome = run_command("show", store)
    assert show_outcome.exit_code == 1
    assert all(phrase in show_outcome.stdout for phrase in ("failed", "missing values", "previous"))
    assert_solved(store, samples)


def test_concurrent_jobs_share_a_cluster(site):
    inputs = [datasets.chain(100, 30, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: dcq.fit(x, 0.3, levels=1, client=site.client), inputs))
    for samples, result in zip(inputs, results, strict=True):
        oracle.assert_optimal(result, oracle.compute_covariance(samples), oracle.make_weights(0.3, 30))


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [("__version__ = '0.0.9'", "has 0.0.9"), ("raise ModuleNotFoundError", "cannot import")],
)
def test_worker_version_mismatch_gives_a_single_error(site, source, tmp_path, code, expected_message):
    (tmp_path / "dcq_dask.py").write_text(code)
    mismatched_worker = site.start_worker(PYTHONPATH=str(tmp_path))
    site.client.wait_for_workers(3)
    outcome = run_command("fit", source, "--alpha", 0.3, "--out", tmp_path / "s", *site.options)
    mismatched_worker.kill()
    wait_until(lambda: len(site.client.nthreads()) == 2)
    assert outcome.exit_code == 2
    assert outcome.stderr.count("Error") == 1
    assert expected_message in outcome.stderr
    assert "Reading" not in outcome.stderr
    assert not (tmp_path / "s").exists()


def test_only_unencrypted_port_of_a_node_is_on_loopback(site, tmp_path):
    """Start a worker with the defaults of node.sh, except for the address that TLS listens on."""
    command = [
        DEPLOY / "node.sh",
        site.private_directory.parent / "tls" / "worker",
        "worker",
        site.processes.address,
    ]
    with Processes(tmp_path) as processes:
        worker = psutil.Process(processes.start(*command, "--no-nanny", "--host", "127.0.0.2").pid)

        def get_listening_addresses():
            return [
                connection.laddr.ip
                for connection in worker.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]

        wait_until(lambda: len(get_listening_addresses()) >= 2)
        assert sorted(get_listening_addresses()) == ["127.0.0.1", "127.0.0.2"]
    wait_until(lambda: len(site.client.nthreads()) == 2)
