"""Starting Ray and Spark, which is refused unless loopback is the only network."""

import os
import subprocess
import sys


def require_loopback():
    links = subprocess.run(["ip", "-brief", "link", "show", "up"], capture_output=True, check=True)
    names = [line.split()[0] for line in links.stdout.decode().splitlines()]
    if names != ["lo"]:
        sys.exit(f"the networks here are {names}; run this through tests/ray_and_spark/isolated")


def start_ray(**options):
    require_loopback()
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
    sizes = {"num_cpus": 2, "object_store_memory": 500_000_000}
    return ray.init("local", _node_ip_address="127.0.0.1", **{**quiet, **sizes, **options})


def start_spark(settings=(), connect=False):
    require_loopback()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    from pyspark.sql import SparkSession

    builder = SparkSession.builder
    builder = builder.remote("local[2]") if connect else builder.master("local[2]")
    for name, value in {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "1g",
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": "2",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        **dict(settings),
    }.items():
        builder = builder.config(name, value)
    return builder.getOrCreate()
