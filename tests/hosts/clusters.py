"""Real dask clusters on loopback, for the scripts that the dask tests run."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time

from distributed import Client, LocalCluster

SCHEDULER_FILE = "scheduler.json"


@contextlib.contextmanager
def local(**options):
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR, **options}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, local_directory=".", **options) as c,
        Client(c) as client,
    ):
        yield client


class Commands(contextlib.ExitStack):
    """`dask scheduler` and `dask worker`, which cannot import the modules beside the script."""

    def start(self, *arguments, python=sys.executable, env=None):
        os.makedirs("elsewhere", exist_ok=True)
        shared = ["--scheduler-file", os.path.abspath(SCHEDULER_FILE), "--host", "127.0.0.1"]
        quiet = {"DASK_LOGGING__DISTRIBUTED": "error", "DASK_TEMPORARY_DIRECTORY": os.getcwd()}
        process = subprocess.Popen(
            [python, "-m", "dask", *arguments, *shared, "--no-dashboard"],
            cwd="elsewhere",
            env={**os.environ, **quiet, **(env or {})},
        )
        self.callback(process.wait)
        self.callback(process.terminate)

    def scheduler(self, *arguments, **options):
        web = ("--dashboard-address", "127.0.0.1:0")
        self.start("scheduler", "--port", "0", *web, *arguments, **options)

    def worker(self, *arguments, **options):
        self.start("worker", "--nthreads", "1", "--death-timeout", "60", *arguments, **options)

    def client(self, workers):
        while not os.path.exists(SCHEDULER_FILE) or not os.path.getsize(SCHEDULER_FILE):
            time.sleep(0.1)
        with open(SCHEDULER_FILE) as file:
            client = self.enter_context(Client(json.load(file)["address"]))
        client.wait_for_workers(workers, timeout=60)
        return client
